"""The request for a managed spot job, with its volume and its time limit from `plan`."""

import json
import math
import os
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3
import yaml

from bert_recipes.checkpoints.folder import step_of
from bert_recipes.config.files import find_recipe, shipped_recipes
from bert_recipes.config.load import load_recipe, read_values
from bert_recipes.errors import UserError
from bert_recipes.gpus import Gpu
from bert_recipes.planning.estimate import estimate
from bert_recipes.sagemaker.contract import RECIPE_FILE, recipe_and_overrides
from bert_recipes.stores.store import Store, reaching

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
_LONGEST_RUN, _LONGEST_WAIT = 28 * 86400, 30 * 86400  # SageMaker's limits.


@dataclass(frozen=True)
class Order:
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


def _stage(name: str, uri: str, folder: Path, is_corpus: bool) -> str | None:
    """Copies a channel for `plan`. A corpus or a run is read where it is, by the override that is returned."""
    parent, _, leaf = uri.rstrip("/").rpartition("/")
    store = Store(uri)
    folder.mkdir(parents=True)
    names = store.names()
    if is_corpus and names:
        return f"data_remote={uri}"
    if name == "model" and any(step_of(entry) >= 0 for entry in names):
        return f"load_path={uri}"
    for entry in (entry for entry in names if not entry.endswith("/") and ".." not in entry):
        (folder / entry).parent.mkdir(parents=True, exist_ok=True)
        store.download(entry, folder / entry)
    if not names and (is_corpus or parent == "s3:/" or not Store(parent).download(leaf, folder / leaf)):
        raise UserError(f"The channel {name} is empty: there is nothing under {uri}. Upload it, or check the address.")
    return None


def _plan(order: Order, hyperparameters: dict[str, str], own_recipe: str | None) -> dict[str, Any]:
    """In a stand-in for the container's folders, so that the job's own reading of them is tried too."""
    is_pretraining = "task" not in read_values(order.recipe, order.overrides)[0]
    with tempfile.TemporaryDirectory() as scratch:
        root, inputs = Path(scratch), Path(scratch, "input/data")
        (root / "input/config").mkdir(parents=True)
        (root / "input/config/hyperparameters.json").write_text(json.dumps(hyperparameters))
        if own_recipe:
            (inputs / "recipe").mkdir(parents=True)
            (inputs / "recipe" / RECIPE_FILE).write_text(own_recipe, "utf-8")
        channels = order.channels.items()
        remote = [_stage(name, uri, inputs / name, is_pretraining and name == "data") for name, uri in channels]
        recipe, settings = recipe_and_overrides(root, root)
        overrides = [*(f"{key}={value}" for key, value in settings.items()), *filter(None, remote)]
        return estimate(load_recipe(recipe, overrides), order.gpu, order.gpus)


def _bytes_under(uri: str) -> int:
    bucket, _, prefix = uri.removeprefix("s3://").partition("/")
    with reaching(uri):
        objects = boto3.resource("s3", endpoint_url=os.environ.get("S3_ENDPOINT_URL")).Bucket(bucket).objects
        return sum(entry.size for entry in objects.filter(Prefix=prefix))


def _channel(name: str, uri: str) -> dict[str, Any]:
    source = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}, "InputMode": "File"}


def build_request(order: Order) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    """The arguments of `create_training_job`, the plan, and the texts to upload first, by their addresses."""
    path, values = find_recipe(order.recipe), read_values(order.recipe, order.overrides)[0]
    shipped = next((name for name, own in shipped_recipes().items() if own.read_bytes() == path.read_bytes()), None)
    own_recipe = None if shipped else yaml.safe_dump(read_values(order.recipe)[0], sort_keys=False, allow_unicode=True)
    hyperparameters = {"recipe": shipped or f"recipe/{RECIPE_FILE}", **dict(o.split("=", 1) for o in order.overrides)}
    plan = _plan(order, hyperparameters, own_recipe)

    name = re.sub(r"[^A-Za-z0-9]+", "-", str(values.get("run_name") or "bert"))[:40].strip("-") or "bert"
    name, output = f"{name}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}", order.output.rstrip("/")
    uploads = {f"{output}/{name}/recipe/{RECIPE_FILE}": own_recipe} if own_recipe else {}
    # Without the slash, a folder's prefix would also match its neighbours whose names begin like it.
    channels = {key: uri.rstrip("/") + "/" * bool(Store(uri).names()) for key, uri in order.channels.items()}
    channels |= {"recipe": f"{output}/{name}/recipe/"} if own_recipe else {}
    # The image has a disk of its own. Channels are copied whole, and the export is there twice, with its archive.
    disk, copied = plan["disk"], sum(map(_bytes_under, order.channels.values()))
    needed = disk["checkpoints"] + max(copied, disk["data"]) + 2 * disk["export"]
    hours = order.max_hours or _HEADROOM * plan["hours"]["high"] + 1
    if hours * 3600 > _LONGEST_RUN:
        raise UserError(
            f"The job may take {hours / 24:.0f} days, and SageMaker allows 28. Use more GPUs, "
            "or pass --max_hours 672 and submit it again when that is up."
        )
    request = {
        "TrainingJobName": name,
        "RoleArn": order.role,
        "AlgorithmSpecification": {
            "TrainingImage": order.image,
            "TrainingInputMode": "File",
            "MetricDefinitions": [{"Name": metric, "Regex": pattern} for metric, pattern in METRICS.items()],
        },
        "HyperParameters": hyperparameters,
        **({"InputDataConfig": [_channel(*entry) for entry in channels.items()]} if channels else {}),
        "OutputDataConfig": {"S3OutputPath": output},
        "CheckpointConfig": {"S3Uri": f"{output}/checkpoints/", "LocalPath": "/opt/ml/checkpoints"},
        "ResourceConfig": {
            "InstanceType": order.instance_type,
            "InstanceCount": order.instances,
            "VolumeSizeInGB": max(math.ceil(_HEADROOM * needed / 1e9), _LEAST_VOLUME_GB),
        },
        "EnableManagedSpotTraining": True,
        "StoppingCondition": {
            "MaxRuntimeInSeconds": math.ceil(hours * 3600),
            "MaxWaitTimeInSeconds": min(2 * math.ceil(hours * 3600) + 86400, _LONGEST_WAIT),
        },
    }
    return request, plan, uploads
