import json
import os
import re
import time
from pathlib import Path

import boto3
import botocore.session
import pytest
from botocore.validate import validate_parameters
from helpers import command, finetune, refusal, train
from moto.sagemaker.models import sagemaker_backends
from stores.servers import serving
from werkzeug import Response

from bert_recipes.errors import UserError
from bert_recipes.sagemaker.submission import METRICS, gpus_of, send
from bert_recipes.training.hardware.gpus import GPUS

ROLE = "arn:aws:iam::123456789012:role/training"


@pytest.fixture
def submit(bucket, corpus, trained, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["S3_ENDPOINT_URL"])
    files = {f"corpus/{path.relative_to(corpus)}": path for path in corpus.rglob("*") if path.is_file()}
    files |= {
        "labelled/train.csv": trained / "train.csv",
        "run/ep0-ba2-rank0.pt": trained / "pretrained/latest-rank0.pt",
    }
    for key, path in files.items():
        bucket.upload_file(str(path), key)
    flags = ["--image", "registry/image:1", "--role", ROLE, "--output", f"s3://{bucket.name}/out"]

    def run(*arguments):
        arguments = [argument.replace("BUCKET", f"s3://{bucket.name}") for argument in arguments]
        command("sagemaker", "submit", *flags, "--instance_type", "ml.g5.12xlarge", *arguments)

    return run


def test_a_request_fits_the_service_model_and_its_volume_follows_the_plan(submit, capsys):
    submit(
        "test/main",
        "save_num_checkpoints_to_keep=-1",
        "save_interval=1ba",
        "max_duration=200000ba",
        "--data",
        "BUCKET/corpus",
        "--dry_run",
    )
    request = json.loads(capsys.readouterr().out)
    shape = boto3.client("sagemaker").meta.service_model.operation_model("CreateTrainingJob").input_shape
    validate_parameters(request, shape)
    assert re.fullmatch(shape.members["TrainingJobName"].metadata["pattern"], request["TrainingJobName"])
    assert request["ResourceConfig"]["InstanceType"] in shape.members["ResourceConfig"].members["InstanceType"].enum
    assert 200_000 * 380e3 < 1e9 * request["ResourceConfig"]["VolumeSizeInGB"] < 200_000 * 380e3 * 1.4
    assert request["StoppingCondition"]["MaxWaitTimeInSeconds"] >= request["StoppingCondition"]["MaxRuntimeInSeconds"]
    assert request["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"].endswith("/corpus/")


def test_a_recipe_of_ones_own_is_uploaded_and_submitted_once(submit, bucket, capsys):
    Path("mine.yaml").write_text("extends: classification\nrun_name: Türkçe run\nmax_duration: 7ep\n", "utf-8")
    job_of_mine = [
        "mine.yaml",
        "seed=3",
        "--channel",
        "train=BUCKET/labelled/train.csv",
        "--channel",
        "model=BUCKET/run",
    ]
    submit(*job_of_mine)
    client = boto3.client("sagemaker")
    name = next(job["TrainingJobName"] for job in client.list_training_jobs()["TrainingJobSummaries"])
    job = client.describe_training_job(TrainingJobName=name)
    assert job["EnableManagedSpotTraining"]
    assert job["HyperParameters"] == {"recipe": "recipe/recipe.yaml", "seed": "3"}
    assert b"max_duration: 7ep" in bucket.Object(f"out/{name}/recipe/recipe.yaml").get()["Body"].read()
    sagemaker_backends["123456789012"]["us-east-1"].training_jobs[name].training_job_status = "InProgress"
    assert f"The job {name} is using" in refusal(capsys, submit, *job_of_mine)


def test_a_job_gets_only_the_named_variables_and_no_value_is_printed(submit, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "first secret")
    monkeypatch.setenv("WANDB_API_KEY", "not named")
    job = ["test/main", "run_name=variables", "--data", "BUCKET/corpus", "--env", "HF_TOKEN", "--env", "A=a=secret"]
    job += ["--output", "BUCKET/variables"]
    submit(*job, "loggers.wandb.project=mine", "--instance_type", "ml.p6-b200.48xlarge", "--dry_run")
    printed = capsys.readouterr()
    assert json.loads(printed.out)["Environment"] == {"HF_TOKEN": "(hidden)", "A": "(hidden)"}
    assert "secret" not in printed.out + printed.err
    assert "pass --env WANDB_API_KEY" in printed.err
    assert "STACK=latest" in printed.err
    with serving(service := History(0)) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER", address)
        submit(*job)
    assert service.created["Environment"] == {"HF_TOKEN": "first secret", "A": "a=secret"}
    assert "secret" not in "".join(capsys.readouterr())


class History:
    """SageMaker with two jobs for each past day. Like the real one, it filters a page after reading it."""

    def __init__(self, jobs, active=None, throttled=0):
        self.jobs, self.active, self.throttled, self.pages, self.created = jobs, active or {}, throttled, 0, None

    def __call__(self, request):
        action, body = request.headers["X-Amz-Target"].partition(".")[2], json.loads(request.get_data())
        if self.throttled:
            self.throttled -= 1
            return Response(json.dumps({"__type": "ThrottlingException", "message": "Rate exceeded"}), 400)
        return Response(json.dumps(getattr(self, action)(body)))

    def ListTrainingJobs(self, body):
        self.pages += 1
        first = int(body.get("NextToken", 0))
        stop = min(first + body.get("MaxResults", 10), self.jobs)
        jobs = [
            {
                "TrainingJobName": f"job-{number}",
                "CreationTime": time.time() - number * 43200,
                "TrainingJobStatus": self.active.get(number, "Completed"),
            }
            for number in range(first, stop)
        ]
        jobs = [job for job in jobs if body.get("StatusEquals") in (None, job["TrainingJobStatus"])]
        return {"TrainingJobSummaries": jobs, **({"NextToken": str(stop)} if stop < self.jobs else {})}

    def DescribeTrainingJob(self, body):
        return {"CheckpointConfig": {"S3Uri": f"s3://bucket/{body['TrainingJobName']}"}}

    def CreateTrainingJob(self, body):
        self.created = body
        return {"TrainingJobArn": "the ARN"}


def test_a_long_history_is_read_once_as_far_as_a_job_can_live_and_through_throttling(monkeypatch):
    def send_for(folder):
        required = {"TrainingJobName": "new", "RoleArn": ROLE, "OutputDataConfig": {"S3OutputPath": "s3://bucket"}}
        return send({**required, "CheckpointConfig": {"S3Uri": f"s3://bucket/{folder}/"}}, {})

    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with serving(service := History(5000, {3: "Stopping", 110: "InProgress"}, throttled=6)) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER", address)
        assert (send_for("job-4"), service.pages) == ("the ARN", 2)
        for name in ("job-3", "job-110"):
            with pytest.raises(UserError, match=f"The job {name} is using"):
                send_for(name)


def test_the_instance_table_has_eight_b200s_under_sagemakers_name_for_them():
    shape = botocore.session.get_session().get_service_model("sagemaker").shape_for("TrainingInstanceType")
    known = {name: gpus for name in shape.enum if (gpus := gpus_of(name))}
    assert known["ml.p6-b200.48xlarge"] == ("b200", 8)
    assert {gpu for gpu, _ in known.values()} <= GPUS.keys()


def test_a_mistake_is_found_before_submitting(submit, capsys, corpus, bucket):
    bucket.Object("old/checkpoints/ep0-ba2-rank0.pt").copy({"Bucket": bucket.name, "Key": "run/ep0-ba2-rank0.pt"})
    for arguments, message in (
        (["--data", "BUCKET/nothing"], "The channel data is empty"),
        (["--data", "./corpus"], "must be an s3:// address"),
        (["global_train_batch_size=6", "--data", "BUCKET/corpus"], "does not divide among 4"),
        (["--instance_type", "ml.m5.large"], "not in the table"),
        ([f"data_local={corpus}"], "is on this machine"),
        (["data_local=absent"], "would have no corpus"),
        (["max_seq_len=512", "--data", "BUCKET/corpus", "--output", "BUCKET/old"], "holds a run at max_seq_len 128"),
        ([], "no channel `data`"),
        (["--env", "NEVER_SET"], "--env NEVER_SET has no value in this shell"),
        (["--env", "A=1", "--env", "not-a-name=1"], "--env number 2 does not begin with a variable's name"),
        (["--env", "A=" + "x" * 513], "limit of 512 characters"),
    ):
        assert message in refusal(capsys, submit, "test/main", *arguments)


def test_each_metric_is_found_in_what_a_run_prints(data, trained, capsys):
    train(*data, "max_duration=1ba")
    finetune("runs/test", f"train_file={trained}/train.csv", "max_duration=1ba", "log_to_console=true")
    output = capsys.readouterr().out
    assert all(float(re.search(pattern, output)[1]) >= 0 for pattern in METRICS.values())
