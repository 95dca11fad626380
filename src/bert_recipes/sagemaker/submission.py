"""Builds the request for a managed spot job, with its volume and its time limit from `plan`, and sends it.

The values of a job's variables may be secrets, so no message shows one.
"""

import itertools
import json
import math
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from bert_recipes.config.files import find_recipe, shipped_recipes, to_text
from bert_recipes.config.load import keys_of, load_recipe, read_values
from bert_recipes.config.schema import PretrainingRecipe, Recipe
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.options import flatten, to_plain
from bert_recipes.sagemaker.container import PATH_KEYS, RECIPE_FILE, recipe_and_overrides
from bert_recipes.stores.buckets import open_bucket
from bert_recipes.stores.location import Store, reaching
from bert_recipes.stores.s3 import S3Bucket
from bert_recipes.training.hardware.gpus import Gpu

# Each family has one kind of GPU. The sizes that are not listed have a single one.
_FAMILIES = {
    "g4dn": ("t4", {"12xlarge": 4}),
    "p3": ("v100-16gb", {"8xlarge": 4, "16xlarge": 8}),
    "p3dn": ("v100-32gb", {"24xlarge": 8}),
    "g5": ("a10g", {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}),
    "g6": ("l4", {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}),
    "p4d": ("a100-40gb", {"24xlarge": 8}),
    "p4de": ("a100-80gb", {"24xlarge": 8}),
    "p5": ("h100", {"48xlarge": 8}),
    "p5e": ("h200", {"48xlarge": 8}),
    "p5en": ("h200", {"48xlarge": 8}),
    "p6-b200": ("b200", {"48xlarge": 8}),
}
_BLACKWELL = ("ml.p6", "ml.g7")
_VOLTA = "ml.p3"
# SageMaker's limits are checked here, since its own error message could quote the values.
_MOST_VARIABLES = 100
_LONGEST_VARIABLE = 512
_NUMBER = r"([-+0-9.e]+)"
METRICS = {
    "train:loss": rf"step \S+  loss {_NUMBER}",
    "train:lr": rf"  lr {_NUMBER}",
    "train:grad_norm": rf"  grad {_NUMBER}",
    "train:mfu_percent": rf"  MFU {_NUMBER}%",
    "validation:loss": rf"validation loss {_NUMBER}",
    "validation:accuracy_percent": rf"validation .*  accuracy {_NUMBER}%",
    "validation:f1": rf"validation .*  f1 {_NUMBER}",
}
_LEAST_VOLUME_GB, _HEADROOM = 30, 1.25
_OVER_A_NETWORK = 2  # The image has no EFA, so hosts exchange gradients over TCP.
_LONGEST_RUN, _LONGEST_WAIT = 28 * 86400, 30 * 86400  # SageMaker's limits.
_LONGEST_LIFE = timedelta(days=60)  # A job may wait 28 days for capacity, and then last 30.
_LARGEST_PAGE = 100
_ATTEMPTS = 10  # SageMaker throttles its listings.


def only_stack_for(instance_type: str) -> str | None:
    """Returns the stack that has kernels for the instance's GPUs, if the other has none."""
    return "latest" if instance_type.startswith(_BLACKWELL) else "locked" if instance_type.startswith(_VOLTA) else None


def gpus_of(instance_type: str) -> tuple[str, int] | None:
    """Returns the key in `GPUS` and the number of the instance's GPUs, or None for an unknown family."""
    family, _, size = instance_type.removeprefix("ml.").partition(".")
    if family not in _FAMILIES:
        return None
    name, counts = _FAMILIES[family]
    return name, counts.get(size, 1)


def named_variables(flags: Sequence[str]) -> dict[str, str]:
    """Parses the `--env` flags. Each is NAME=VALUE, or a NAME whose value comes from this process's environment."""
    variables = {}
    for number, flag in enumerate(flags, 1):
        name, has_value, value = flag.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or len(name) > _LONGEST_VARIABLE:
            raise UserError(f"--env number {number} does not begin with a variable's name. Write NAME or NAME=VALUE.")
        if not has_value and not os.environ.get(name):
            raise UserError(f"--env {name} has no value in this shell. Export it, or write --env {name}=VALUE.")
        variables[name] = value if has_value else os.environ[name]
        if len(variables[name]) > _LONGEST_VARIABLE:
            raise UserError(f"The value of --env {name} is over SageMaker's limit of {_LONGEST_VARIABLE} characters.")
    if len(variables) > _MOST_VARIABLES:
        raise UserError(f"--env names {len(variables)} variables, and SageMaker takes {_MOST_VARIABLES}. Name fewer.")
    return variables


def without_values(request: dict[str, Any]) -> dict[str, Any]:
    """Returns the request with the variables' values hidden, so that it can be printed."""
    if "Environment" not in request:
        return request
    return {**request, "Environment": dict.fromkeys(request["Environment"], "(hidden)")}


@dataclass(frozen=True)
class Job:
    """What the user asks of SageMaker."""

    recipe: str
    overrides: list[str]
    channels: dict[str, str]
    output: str
    image: str
    role: str
    instance_type: str
    instances: int
    gpu: Gpu
    gpus: int  # On all instances.
    max_hours: float | None = None
    environment: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def checkpoints(self) -> str:
        return f"{self.output.rstrip('/')}/checkpoints/"


def _step_of(name: str) -> int:
    from bert_recipes.checkpoints.folder import step_of

    return step_of(name)


def _stage(name: str, uri: str, folder: Path, is_corpus: bool) -> str | None:
    """Copies a channel for `plan`. A corpus or a run is read where it is, by the override that is returned."""
    parent, _, leaf = uri.rstrip("/").rpartition("/")
    store = Store(uri)
    folder.mkdir(parents=True)
    names = store.names()
    if is_corpus and names:
        return f"data_remote={uri}"
    if name == "model" and any(_step_of(entry) >= 0 for entry in names):
        return f"load_path={uri}"
    for entry in (entry for entry in names if not entry.endswith("/") and ".." not in entry):
        store.download(entry, folder / entry)
    if not names and (is_corpus or parent == "s3:/" or not Store(parent).download(leaf, folder / leaf)):
        raise UserError(f"The channel {name} is empty: there is nothing under {uri}. Upload it, or check the address.")
    return None


def _sizes(uri: str) -> dict[str, int]:
    """Returns the bytes of each object that SageMaker would copy: all those whose address begins with `uri`."""
    with reaching(uri):
        bucket, prefix = open_bucket(uri)
        assert isinstance(bucket, S3Bucket)
        return bucket.sizes(prefix)


def _stage_checkpoints(uri: str, folder: Path) -> None:
    """Downloads each run's newest checkpoint, so that `plan` sees what the job will go on from."""
    from bert_recipes.checkpoints.folder import RunFolder

    store = Store(uri)
    runs = {name.rpartition("/")[0] for name in store.names() if _step_of(name.rpartition("/")[2]) >= 0}
    for run in (run for run in runs if ".." not in run):
        for name in RunFolder(f"{store}/{run}").checkpoints()[-1:]:  # It passes over those that are superseded.
            store.download(f"{run}/{name}".lstrip("/"), folder / run / name)


def _check_paths(recipe: Recipe, root: Path) -> None:
    for key, value in flatten(to_plain(recipe)).items():
        for path in map(str, value if isinstance(value, list) else [value]):
            is_read = value and key.rpartition(".")[2] in (*PATH_KEYS, "remote", "pretrained_model_name")
            if is_read and Path(path).expanduser().exists() and not Path(path).absolute().is_relative_to(root):
                raise UserError(
                    f"{key}={path} is on this machine, and the job has no such path. "
                    "Upload it, and name it with --data or --channel."
                )


def _plan(job: Job, hyperparameters: dict[str, str], recipe_text: str | None) -> dict[str, Any]:
    """Plans the run in a stand-in for the container's folders, so that the job's reading of them is tried too."""
    is_pretraining = issubclass(keys_of(read_values(job.recipe, job.overrides)[0]), PretrainingRecipe)
    with tempfile.TemporaryDirectory() as scratch:
        root, inputs = Path(scratch), Path(scratch, "input/data")
        (root / "input/config").mkdir(parents=True)
        (root / "input/config/hyperparameters.json").write_text(json.dumps(hyperparameters))
        if recipe_text:
            (inputs / "recipe").mkdir(parents=True)
            (inputs / "recipe" / RECIPE_FILE).write_text(recipe_text, "utf-8")
        channels = job.channels.items()
        remote = [_stage(name, uri, inputs / name, is_pretraining and name == "data") for name, uri in channels]
        name, settings = recipe_and_overrides(root, root)
        recipe = load_recipe(name, [*(f"{key}={value}" for key, value in settings.items()), *filter(None, remote)])
        _check_paths(recipe, root)
        _stage_checkpoints(job.checkpoints, root / "checkpoints")
        if recipe.loggers.wandb and not {"WANDB_API_KEY", "WANDB_MODE"} & {*job.environment}:
            notice("The recipe logs to wandb. Unless the image has a key, pass --env WANDB_API_KEY.")

        from bert_recipes.planning.estimate import estimate

        plan = estimate(recipe, job.gpu, job.gpus)
    if not plan["data_checked"]:
        raise UserError("The job would have no corpus. Upload it, and name it with --data.")
    return plan


def _channel(name: str, uri: str) -> dict[str, Any]:
    source = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}, "InputMode": "File"}


def build_request(job: Job) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    """Returns the arguments of `create_training_job`, the plan, and the texts to upload first, by their addresses."""
    path, values = find_recipe(job.recipe), read_values(job.recipe, job.overrides)[0]
    shipped = next((name for name, file in shipped_recipes().items() if file.read_bytes() == path.read_bytes()), None)
    recipe_text = None if shipped else to_text(read_values(job.recipe)[0])
    hyperparameters = {"recipe": shipped or f"recipe/{RECIPE_FILE}", **dict(o.split("=", 1) for o in job.overrides)}
    plan = _plan(job, hyperparameters, recipe_text)

    name = re.sub(r"[^A-Za-z0-9]+", "-", str(values.get("run_name") or "bert"))[:40].strip("-") or "bert"
    name, output = f"{name}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}", job.output.rstrip("/")
    uploads = {f"{output}/{name}/recipe/{RECIPE_FILE}": recipe_text} if recipe_text else {}
    # Without the slash, a folder's prefix would also match its neighbours whose names begin like it.
    channels = {key: uri.rstrip("/") + "/" * bool(Store(uri).names()) for key, uri in job.channels.items()}
    copied = [entry for uri in (*channels.values(), job.checkpoints) for entry in _sizes(uri).items()]
    channels |= {"recipe": f"{output}/{name}/recipe/"} if recipe_text else {}
    # The image has a disk of its own. Compressed shards are unpacked beside themselves, and the export has an archive.
    disk, is_unpacked = plan["disk"], "data" in channels and not any(".mds." in key for key, _ in copied)
    needed = (
        sum(size for _, size in copied) + disk["data"] * (not is_unpacked) + disk["checkpoints"] + 2 * disk["export"]
    )
    slowness = _HEADROOM * (_OVER_A_NETWORK if job.instances > 1 else 1)
    hours = job.max_hours or slowness * plan["hours"]["high"] + 1
    if hours * 3600 > _LONGEST_RUN:
        raise UserError(
            f"The job may take {hours / 24:.0f} days, and SageMaker allows 28. Use more GPUs, "
            "or pass --max_hours 672 and submit it again when that is up."
        )
    request = {
        "TrainingJobName": name,
        "RoleArn": job.role,
        "AlgorithmSpecification": {
            "TrainingImage": job.image,
            "TrainingInputMode": "File",
            "MetricDefinitions": [{"Name": metric, "Regex": pattern} for metric, pattern in METRICS.items()],
        },
        "HyperParameters": hyperparameters,
        **({"InputDataConfig": [_channel(*entry) for entry in channels.items()]} if channels else {}),
        **({"Environment": job.environment} if job.environment else {}),
        "OutputDataConfig": {"S3OutputPath": output},
        "CheckpointConfig": {"S3Uri": job.checkpoints, "LocalPath": "/opt/ml/checkpoints"},
        "ResourceConfig": {
            "InstanceType": job.instance_type,
            "InstanceCount": job.instances,
            "VolumeSizeInGB": max(math.ceil(_HEADROOM * needed / 1e9), _LEAST_VOLUME_GB),
        },
        "EnableManagedSpotTraining": True,
        "StoppingCondition": {
            "MaxRuntimeInSeconds": math.ceil(hours * 3600),
            "MaxWaitTimeInSeconds": min(2 * math.ceil(hours * 3600) + 86400, _LONGEST_WAIT),
        },
    }
    return request, plan, uploads


def _active_jobs(client: Any) -> Iterator[str]:
    """Yields the names of the jobs that are running or stopping."""
    # SageMaker filters each page after reading it, so its status filter would walk through every job ever run.
    pages = client.get_paginator("list_training_jobs").paginate(
        SortBy="CreationTime", SortOrder="Descending", PaginationConfig={"PageSize": _LARGEST_PAGE}
    )
    earliest = datetime.now(timezone.utc) - _LONGEST_LIFE
    jobs = (job for page in pages for job in page["TrainingJobSummaries"])
    for job in itertools.takewhile(lambda job: job["CreationTime"] >= earliest, jobs):
        if job["TrainingJobStatus"] in ("InProgress", "Stopping"):
            yield job["TrainingJobName"]


def send(request: dict[str, Any], uploads: dict[str, str]) -> str:
    """Uploads the texts to their addresses, creates the job, and returns its ARN."""
    folder = request["CheckpointConfig"]["S3Uri"]
    attempts = {} if "AWS_MAX_ATTEMPTS" in os.environ else {"total_max_attempts": _ATTEMPTS}
    try:
        client = boto3.client("sagemaker", config=Config(retries={"mode": "standard", **attempts}))
        for name in _active_jobs(client):
            other = client.describe_training_job(TrainingJobName=name)
            if other.get("CheckpointConfig", {}).get("S3Uri", "").rstrip("/") == folder.rstrip("/"):
                raise UserError(f"The job {name} is using {folder}. Wait, or name another --output.")
        for uri, text in uploads.items():
            parent, _, file_name = uri.rpartition("/")
            Store(parent).write_text(file_name, text)
        return client.create_training_job(**request)["TrainingJobArn"]
    except (BotoCoreError, ClientError) as error:
        raise UserError(f"The job is not submitted: {' '.join(str(error).split())}") from None
