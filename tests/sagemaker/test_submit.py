import json
import os
import re
from pathlib import Path

import boto3
import pytest
from botocore.validate import validate_parameters
from helpers import command, finetune, refusal, train
from moto.sagemaker.models import sagemaker_backends

from bert_recipes.sagemaker.request import METRICS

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
    ):
        assert message in refusal(capsys, submit, "test/main", *arguments)


def test_each_metric_is_found_in_what_a_run_prints(data, trained, capsys):
    train(*data, "max_duration=1ba")
    finetune("runs/test", f"train_file={trained}/train.csv", "max_duration=1ba", "log_to_console=true")
    output = capsys.readouterr().out
    assert all(float(re.search(pattern, output)[1]) >= 0 for pattern in METRICS.values())
