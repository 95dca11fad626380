"""What SageMaker gives its containers and expects of them: a training job's folders, and an endpoint's variables."""

import contextlib
import json
import os
import shlex
import socket
import sys
import tarfile
import time
from pathlib import Path
from typing import Any

from bert_recipes.config.load import keys_of, read_values
from bert_recipes.config.schema import FinetuningRecipe
from bert_recipes.console import notice
from bert_recipes.errors import UserError, first_line
from bert_recipes.stores import is_remote

GRACE_PERIOD = "100s"  # Of SageMaker's 120. The rest is for its upload of the checkpoint.
RECIPE_FILE = "recipe.yaml"
_WAIT_FOR_HOSTS_SECONDS = 600
PATH_KEYS = (
    *("train_file", "eval_file", "test_file", "dataset", "data_local", "data_remote", "local"),
    *("load_path", "tokenizer_name", "teacher", "unlabelled"),
)
_EVALUATION = ("eval", "validation", "valid", "val", "dev")
_SYNC_SECONDS = 300
SERVE_FLAGS = "BERT_RECIPES_SERVE_FLAGS"
_DEFAULT_PAYLOAD_MB = 6
_MOST_CONCURRENT_TRANSFORMS = 100


def ml_root() -> Path:
    return Path(os.environ.get("BERT_RECIPES_ML_ROOT", "/opt/ml")).absolute()


def _config(root: Path, name: str) -> dict[str, Any]:
    path = root / "input/config" / f"{name}.json"
    try:
        values = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}. Submit the job again.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return values


def _decoded(value: Any) -> str:
    """Returns a hyper-parameter as a text. SageMaker's Python SDK may have put a text in JSON's quotes."""
    text = value if isinstance(value, str) else json.dumps(value)
    with contextlib.suppress(ValueError):
        text = decoded if isinstance(decoded := json.loads(text), str) else text
    return "null" if text == "None" else text


def _unpacked(channel: Path, scratch: Path) -> Path:
    """Returns the model in a channel. An earlier job's arrives as an archive, which is unpacked."""
    files = [path for path in channel.iterdir() if not path.name.startswith(".")]
    if len(files) != 1 or not files[0].name.endswith((".tar.gz", ".pt")):
        return channel
    if files[0].suffix == ".pt":
        return files[0]
    try:
        with tarfile.open(files[0]) as archive:
            archive.extractall(scratch / channel.name, filter="data")
    except (tarfile.TarError, OSError, EOFError) as error:
        raise UserError(f"{files[0]} cannot be unpacked: {first_line(error)}. Upload it again.") from None
    return scratch / channel.name


def _labelled_file(channels: dict[str, Path], names: tuple[str, ...]) -> tuple[str, Path] | None:
    """Finds the one file of a channel with one of these names, or a file with such a name in the channel `data`."""
    for name, channel in channels.items():
        if name in names and (channel / "qrels").is_dir():  # A BEIR folder counts as one file.
            return name, channel
        files = sorted(path for path in channel.rglob("[!.]*") if path.is_file()) if name in (*names, "data") else []
        files = [path for path in files if name != "data" or path.name.lower().partition(".")[0] in names]
        if len(files) > 1:
            raise UserError(f"The channel {name} has {files[0].name} and {files[1].name}. Set {names[0]}_file to one.")
        if files:
            return name, files[0]
    return None


def _under(root: Path, path: Path) -> Path:
    return root / path.relative_to("/opt/ml") if path.is_relative_to("/opt/ml") else path


def _quoted(path: Path | str) -> str:
    return json.dumps(str(path), ensure_ascii=False)


def recipe_and_overrides(root: Path, scratch: Path) -> tuple[str, dict[str, str]]:
    """Returns the job's recipe, and the overrides that its hyper-parameters and channels stand for."""
    given = _config(root, "hyperparameters")
    settings = {key: _decoded(value) for key, value in given.items() if not key.startswith(("sagemaker_", "_tuning"))}
    inputs = root / "input/data"
    channels = {path.name: path for path in sorted(inputs.glob("*")) if path.is_dir()}
    used = set()

    def in_channel(name: str) -> Path | None:
        for path in (inputs / name, inputs / "data" / name) if name.strip("./") else ():
            if inputs in path.parents and os.path.lexists(path):
                used.add(path.relative_to(inputs).parts[0])
                return path
        return None

    recipe = settings.pop("recipe", None) or (f"recipe/{RECIPE_FILE}" if "recipe" in channels else None)
    if recipe is None:
        raise UserError("There is no hyper-parameter `recipe`. Set it to a shipped recipe, such as mosaic-bert-base.")
    recipe = str(in_channel(recipe) or recipe) if recipe.endswith((".yaml", ".yml")) else recipe
    for key, value in settings.items():
        if key.rpartition(".")[2] in PATH_KEYS and (path := in_channel(value)):
            settings[key] = _quoted(path)
        elif value.startswith("/opt/ml/"):
            settings[key] = _quoted(_under(root, Path(value)))
            used.update(name for name in channels if f"/data/{name}" in value)
    values = read_values(recipe)[0]
    found: dict[str, tuple[str, Path] | None] = {}
    if "tasks" in values:
        raise UserError("A GLUE suite is many runs and no one model. Run it with `bert-recipes glue` in the image.")
    task = [f"{key}={value}" for key, value in settings.items() if key.partition(".")[0] == "task"]
    if issubclass(keys_of(read_values(recipe, task)[0]), FinetuningRecipe):
        for key, names in (("train_file", ("train",)), ("eval_file", _EVALUATION)):
            found[key] = None if {key, "dataset"} & {*settings} else _labelled_file(channels, names)
    elif "data" in channels:
        found["data_local"] = ("data", channels["data"])
    elif not {"data_local", "data_remote"} & {*settings} and not values.get("data_remote") and not used:
        raise UserError("There is no channel `data`. Add one with the corpus, or set data_remote.")
    for key, name in (("load_path", "model"), ("tokenizer_name", "tokenizer")):
        found[key] = (name, _unpacked(channels[name], scratch)) if name in channels and key not in settings else None
    for key, (name, path) in ((key, place) for key, place in found.items() if place and key not in settings):
        settings[key] = _quoted(path)
        used.add(name)
    if unused := [name for name in channels if name not in used and f"/{name}" not in str(values)]:
        notice(f"Nothing reads the channel {', '.join(unused)}. See docs/cloud.md for the names that have a meaning.")
    return recipe, _with_saving(root, settings)


def _with_saving(root: Path, settings: dict[str, str]) -> dict[str, str]:
    synced = _under(root, Path(_config(root, "checkpointconfig").get("LocalPath") or "/opt/ml/checkpoints"))
    folder = settings.setdefault("save_folder", _quoted(synced)).strip('"')
    if not is_remote(folder) and not Path(folder).is_relative_to(synced):
        raise UserError(
            "That save_folder would be lost with the machine. Leave it out, or use one in /opt/ml/checkpoints."
        )
    if settings.get("autoresume", "true").lower() != "true":
        raise UserError("With autoresume=false, a restarted job could not go on. Leave it out.")
    return {"grace_period": GRACE_PERIOD, "autoresume": "true", **settings}


def join_hosts(root: Path) -> tuple[int, int, str]:
    """Returns the number of hosts, this one's place among them, and the first one's address."""
    resources = _config(root, "resourceconfig")
    hosts = sorted(resources.get("hosts") or [])
    if len(hosts) < 2:
        return 1, 0, "127.0.0.1"
    if resources.get("current_host") not in hosts:
        raise UserError(f"resourceconfig.json's current_host is not among its hosts, {', '.join(hosts)}.")
    if (interface := resources.get("network_interface_name")) in [name for _, name in socket.if_nameindex()]:
        for library in ("NCCL", "GLOO"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)
    deadline = time.monotonic() + _WAIT_FOR_HOSTS_SECONDS
    while True:
        try:
            return len(hosts), hosts.index(resources["current_host"]), socket.gethostbyname(hosts[0])
        except OSError as error:  # Names may not resolve until all hosts are up.
            if time.monotonic() > deadline:
                raise UserError(f"The first host, {hosts[0]}, cannot be found: {first_line(error)}.") from None
            time.sleep(1)


class CheckpointSync:
    """SageMaker's copying of the checkpoint folder to S3."""

    ignored_suffix = "sagemaker-ignore"

    def may_lack(self, path: Path) -> bool:
        """SageMaker's marker files tell whether it has uploaded a file. Where there are none, the file's age does."""
        begun, done = (path.with_name(f"{path.name}.sagemaker-{state}").exists() for state in ("uploading", "uploaded"))
        return not done and (begun or time.time() - path.stat().st_mtime < _SYNC_SECONDS)


def _batch_transform_flags() -> list[str]:
    """Lifts the limits, as Batch Transform fills each request up to its payload, and fails the job on a refusal."""
    text = os.environ.get("SAGEMAKER_MAX_PAYLOAD_IN_MB", str(_DEFAULT_PAYLOAD_MB))
    if not text.isdecimal():
        raise UserError(f"SAGEMAKER_MAX_PAYLOAD_IN_MB is '{text}'. Set it to a whole number of megabytes.")
    size = int(text) * 2**20 or sys.maxsize  # SageMaker's 0 stands for no limit.
    sizes = [f"--max_body_bytes={size}", f"--max_batch={size}", f"--max_answer_bytes={sys.maxsize}"]
    return [*sizes, f"--max_waiting={_MOST_CONCURRENT_TRANSFORMS}"]


def serve_arguments() -> list[str]:
    """Returns the arguments of `serve` from an endpoint's variables. The user's flags come last, and win."""
    host, port = os.environ.get("BERT_RECIPES_HOST", "0.0.0.0"), os.environ.get("SAGEMAKER_BIND_TO_PORT", "8080")
    arguments = [str(ml_root() / "model"), "--host", host, "--port", port]
    if os.environ.get("SAGEMAKER_BATCH", "").lower() == "true":
        arguments += _batch_transform_flags()
    try:
        return arguments + shlex.split(os.environ.get(SERVE_FLAGS, ""))
    except ValueError as error:
        raise UserError(
            f"{SERVE_FLAGS} cannot be read: {error}. Write it as you would write flags in a shell."
        ) from None


def check_hosted_gpu(device: str | None) -> None:
    """Checks the GPU, and adds advice for SageMaker to the error, since no driver can be installed there."""
    from bert_recipes.training.hardware.cards import usable_device

    try:
        usable_device(device)
    except UserError as error:
        raise UserError(
            f"{error} On SageMaker, the endpoint's InferenceAmiVersion or the transform job's TransformAmiVersion "
            f"chooses the driver, and flags go in the variable {SERVE_FLAGS}. See docs/serving.md."
        ) from None
