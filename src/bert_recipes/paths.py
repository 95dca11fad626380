"""Refuses local paths that lead nowhere, without torch, so that a command can do so before its slow imports.

Remote places and hub ids pass. Whoever opens them finds out whether they exist.
"""

import re
from pathlib import Path

from bert_recipes.errors import UserError
from bert_recipes.stores import is_remote

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
CHECKPOINTS = "*-rank0.pt*"  # It also matches the links to the latest and the best.


class DataAbsent(UserError):
    """The corpus is not on this machine. `plan` catches this, since it can work without the data."""


class NoSuchModel(UserError):
    """Nothing is at the location, or it cannot be reached."""


def is_hub_id(location: str) -> bool:
    """Returns whether a model's location is looked up on the hub, and not on this machine."""
    path = Path(location)
    return bool(HUB_ID.fullmatch(location)) and path.suffix != ".pt" and not Path(path.parts[0]).exists()


def lacks_model(location: str) -> bool:
    """Returns whether `location` is a local path at which no checkpoint or model folder can be."""
    if is_remote(location):
        return False
    path = Path(location).expanduser()
    if path.name.startswith("latest-rank0.pt"):  # It stands for its folder, even where the link is lost.
        path = path.parent
    return not (path.is_file() or (path / "config.json").exists() or any(path.glob(CHECKPOINTS)))


def no_such_model(location: str) -> NoSuchModel:
    return NoSuchModel(
        f"{location} does not exist or holds no checkpoint. "
        "Give a checkpoint, a run's folder, a model folder or a hub id."
    )


def no_such_load_path(load_path: str) -> UserError:
    """Returns the error for a pre-training run's `load_path`."""
    return UserError(
        f"load_path {load_path} does not exist or holds no checkpoint. "
        "Give a checkpoint, a run's folder, a model folder, or the id of a model that the hub gives."
    )


def no_such_tokenizer(name: str, cause: str) -> UserError:
    return UserError(
        f"The tokenizer '{name}' cannot be loaded: {cause}. "
        "Give the id of a model on the Hugging Face hub, or a folder written by save_pretrained."
    )


def check_model(location: str) -> None:
    if not is_hub_id(location) and lacks_model(location):
        raise no_such_model(location)


def check_tokenizer(name: str | None) -> None:
    if name and not HUB_ID.fullmatch(name) and not Path(name).expanduser().exists():
        raise no_such_tokenizer(name, "there is no such folder")


def check_corpus(local: str | None, remote: str | None = None) -> None:
    """Checks the folder that shards are read from. That is `remote` if there is one, and `local` is then a cache."""
    if is_remote(local or ""):
        raise UserError(f"{local} is not a local folder. Pass it as data_remote, not data_local.")
    if is_remote(remote or ""):
        return
    origin = Path(remote or local or "").expanduser()
    if not origin.is_dir():
        is_local = local and origin.resolve() == Path(local).expanduser().resolve()
        raise DataAbsent(
            f"The data folder {origin} does not exist. Make it with `bert-recipes convert`, "
            f"or set {'data_local' if is_local else 'data_remote'} to where it is."
        )


def check_file(name: str) -> Path:
    """Checks a file of labelled rows or of inputs, and returns its path."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name} is no file. Give a CSV, TSV, .xlsx, JSON, Parquet or CoNLL file on this machine.")
    return path


def check_labelled_data(name: str) -> None:
    """Checks a labelled file, where a folder may stand for one, as BEIR's does."""
    if not Path(name).expanduser().is_dir():
        check_file(name)


def check_text(name: str) -> Path:
    """Checks a file, folder or corpus of text to be scored, and returns its path."""
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(f"--text: {name} does not exist. Give a file, a folder or a corpus on this machine.")
    return path
