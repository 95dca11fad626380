"""The request for a managed spot job, with its volume and its time limit from `plan`."""

import json
import math
import re
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bert_recipes.checkpoints.folder import step_of
from bert_recipes.config.files import find_recipe, shipped_recipes
from bert_recipes.config.load import keys_of, load_recipe, read_values
from bert_recipes.config.parsing import flatten, to_plain
from bert_recipes.config.schema import PretrainingRecipe, Recipe
from bert_recipes.config.yaml_text import to_text
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.planning.estimate import estimate
from bert_recipes.sagemaker.contract import PATH_KEYS, RECIPE_FILE, recipe_and_overrides
from bert_recipes.stores.buckets import open_bucket
from bert_recipes.stores.location import Store, reaching
from bert_recipes.stores.s3 import S3Bucket
from bert_recipes.training.hardware.gpus import Gpu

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
    environment: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def checkpoints(self) -> str:
        return f"{self.output.rstrip('/')}/checkpoints/"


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
    """The newest of each run that the job will find restored, so that `plan` sees what it will go on from."""
    store, newest = Store(uri), {}
    for name in sorted(store.names(), key=lambda name: step_of(name.rpartition("/")[2])):
        if step_of(name.rpartition("/")[2]) >= 0 and ".." not in name:
            newest[name.rpartition("/")[0]] = name
    for name in newest.values():
        store.download(name, folder / name)


def _check_paths(recipe: Recipe, root: Path) -> None:
    for key, value in flatten(to_plain(recipe)).items():
        for path in map(str, value if isinstance(value, list) else [value]):
            is_read = value and key.rpartition(".")[2] in (*PATH_KEYS, "remote", "pretrained_model_name")
            if is_read and Path(path).expanduser().exists() and not Path(path).absolute().is_relative_to(root):
                raise UserError(
                    f"{key}={path} is on this machine, and the job has no such path. "
                    "Upload it, and name it with --data or --channel."
                )


def _plan(order: Order, hyperparameters: dict[str, str], own_recipe: str | None) -> dict[str, Any]:
    """In a stand-in for the container's folders, so that the job's own reading of them is tried too."""
    is_pretraining = issubclass(keys_of(read_values(order.recipe, order.overrides)[0]), PretrainingRecipe)
    with tempfile.TemporaryDirectory() as scratch:
        root, inputs = Path(scratch), Path(scratch, "input/data")
        (root / "input/config").mkdir(parents=True)
        (root / "input/config/hyperparameters.json").write_text(json.dumps(hyperparameters))
        if own_recipe:
            (inputs / "recipe").mkdir(parents=True)
            (inputs / "recipe" / RECIPE_FILE).write_text(own_recipe, "utf-8")
        _stage_checkpoints(order.checkpoints, root / "checkpoints")
        channels = order.channels.items()
        remote = [_stage(name, uri, inputs / name, is_pretraining and name == "data") for name, uri in channels]
        name, settings = recipe_and_overrides(root, root)
        recipe = load_recipe(name, [*(f"{key}={value}" for key, value in settings.items()), *filter(None, remote)])
        _check_paths(recipe, root)
        if recipe.loggers.wandb and not {"WANDB_API_KEY", "WANDB_MODE"} & {*order.environment}:
            notice("The recipe logs to wandb. Unless the image has a key, pass --env WANDB_API_KEY.")
        plan = estimate(recipe, order.gpu, order.gpus)
    if not plan["data_checked"]:
        raise UserError("The job would have no corpus. Upload it, and name it with --data.")
    return plan


def _channel(name: str, uri: str) -> dict[str, Any]:
    source = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}, "InputMode": "File"}


def build_request(order: Order) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    """The arguments of `create_training_job`, the plan, and the texts to upload first, by their addresses."""
    path, values = find_recipe(order.recipe), read_values(order.recipe, order.overrides)[0]
    shipped = next((name for name, own in shipped_recipes().items() if own.read_bytes() == path.read_bytes()), None)
    own_recipe = None if shipped else to_text(read_values(order.recipe)[0])
    hyperparameters = {"recipe": shipped or f"recipe/{RECIPE_FILE}", **dict(o.split("=", 1) for o in order.overrides)}
    plan = _plan(order, hyperparameters, own_recipe)

    name = re.sub(r"[^A-Za-z0-9]+", "-", str(values.get("run_name") or "bert"))[:40].strip("-") or "bert"
    name, output = f"{name}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}", order.output.rstrip("/")
    uploads = {f"{output}/{name}/recipe/{RECIPE_FILE}": own_recipe} if own_recipe else {}
    # Without the slash, a folder's prefix would also match its neighbours whose names begin like it.
    channels = {key: uri.rstrip("/") + "/" * bool(Store(uri).names()) for key, uri in order.channels.items()}
    copied = [entry for uri in (*channels.values(), order.checkpoints) for entry in _sizes(uri).items()]
    channels |= {"recipe": f"{output}/{name}/recipe/"} if own_recipe else {}
    # The image has a disk of its own. Compressed shards are unpacked beside themselves, and the export has an archive.
    disk, is_unpacked = plan["disk"], "data" in channels and not any(".mds." in key for key, _ in copied)
    needed = (
        sum(size for _, size in copied) + disk["data"] * (not is_unpacked) + disk["checkpoints"] + 2 * disk["export"]
    )
    slowness = _HEADROOM * (_OVER_A_NETWORK if order.instances > 1 else 1)
    hours = order.max_hours or slowness * plan["hours"]["high"] + 1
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
        **({"Environment": order.environment} if order.environment else {}),
        "OutputDataConfig": {"S3OutputPath": output},
        "CheckpointConfig": {"S3Uri": order.checkpoints, "LocalPath": "/opt/ml/checkpoints"},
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
