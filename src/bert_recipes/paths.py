"""Refuses local paths that lead nowhere, without torch, so that a command can do so before its slow imports.

Remote places and hub ids pass. Whoever opens them finds out whether they exist. `hub_id` alone decides what is one,
since a path may name a client or a project, and must not reach the hub because of a typing mistake.
"""

import os
import re
from pathlib import Path

from bert_recipes.errors import UserError, nearest
from bert_recipes.stores import is_remote

_HUB_PREFIX = "hub:"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# Only the hub's oldest models and data sets have ids without an owner.
_OWNERLESS = re.compile(
    r"(distil|al|camem)?(bert|roberta|xlm-roberta|xlm-mlm|xlnet|t5)(-(small|base|x*large|(un)?cased|multilingual"
    r"|chinese|german|dbmdz|whole-word-masking|finetuned|distilled|squad|mrpc|mnli|sst-2|english|conll0[23]|dutch"
    r"|spanish|openai-detector|en|\d+b?|v[12]))+|(distil)?gpt2(-(medium|large|xl))?"
    r"|m?c4|cc100|oscar|wikipedia|wikitext|bookcorpus|openwebtext|(super_)?glue|squad(_v2)?|imdb|sst2|ag_news|emotion"
    r"|rotten_tomatoes|yelp_(polarity|review_full)|tweet_eval|banking77|(s|x|multi_)nli|conll2003|wikiann|xsum"
    r"|cnn_dailymail"
)
_USUAL_FOLDERS = re.compile(r"(run|checkpoint|model|export|tokenizer|dataset|out|output|result)s?|data|corpus|tmp")
_FILE_ENDING = re.compile(
    r"\.(pt|pth|ckpt|bin|safetensors|model|te?xt|md|raw|jsonl?|ndjson|[ct]sv|xlsx|parquet|arrow|conll|fa|fasta|h5|hdf5?"
    r"|gz|bz2|xz|zstd?|zip)$",
    re.IGNORECASE,
)
CHECKPOINTS = "*-rank0.pt*"  # It also matches the links to the latest and the best.


class DataAbsent(UserError):
    """The corpus is not on this machine. `plan` catches this, since it can work without the data."""


class NoSuchModel(UserError):
    """Nothing is at the location, or it cannot be reached."""


def _similar_path(location: str, start: Path = Path()) -> Path | None:
    """Returns a path that exists, and that `location` may be a misspelling of."""
    path = start
    for part in Path(location).parts:
        try:
            name = part if (path / part).exists() else nearest(part, (entry.name for entry in path.iterdir()))
        except OSError:
            return None
        if name is None:
            return None
        path /= name
    return path


def hub_id(location: str, start: Path = Path()) -> str | None:
    """Returns the id by which a model, tokenizer or data set is looked up on the hub, or None if it may be a path.

    `hub:ID` is always an id. Relative paths lead from `start`.
    """
    name = location.removeprefix(_HUB_PREFIX)
    if not _HUB_ID.fullmatch(name):
        return None
    if name != location:
        return name
    owner, slash, _ = name.partition("/")
    if os.path.lexists(start / owner):  # A broken link counts, as its disk may just not be mounted.
        return None
    if not slash:
        return name if _OWNERLESS.fullmatch(name) else None
    is_above = any(os.path.lexists(folder / name) for folder in start.absolute().parents)
    is_path = is_above or _USUAL_FOLDERS.fullmatch(owner) or _FILE_ENDING.search(name) or _similar_path(name, start)
    return None if is_path else name


def is_hub_id(location: str) -> bool:
    return hub_id(location) is not None


def other_readings(location: str) -> str:
    """Returns the end of a message about a missing path: a similar one, and how to ask the hub for that name."""
    path = Path(location).expanduser()
    if path.exists() or is_remote(location):
        return ""
    similar = _similar_path(str(path))
    may_be_id = _HUB_ID.fullmatch(location) and not _FILE_ENDING.search(location) and not is_hub_id(location)
    on_hub = f" If it is on the hub, write {_HUB_PREFIX}{location}." if may_be_id else ""
    return (f" Did you mean {similar}?" if similar else "") + on_hub


def path_or_hub_id(location: str) -> str:
    """Returns the name to give `transformers` or `datasets`, which ask the hub for any that is no folder."""
    if name := hub_id(location):
        if Path(name).exists():
            raise UserError(f"The local {name} would be read in place of {location}. Run this from another folder.")
        return name
    path = Path(location).expanduser()
    if not path.exists():
        raise UserError(f"{location} does not exist: there is no such folder.{other_readings(location)}")
    return str(path if path.is_dir() else path.absolute())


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
        f"Give a checkpoint, a run's folder, a model folder or a hub id.{other_readings(location)}"
    )


def no_such_load_path(load_path: str) -> UserError:
    """Returns the error for a pre-training run's `load_path`."""
    return UserError(
        f"load_path {load_path} does not exist or holds no checkpoint. "
        "Give a checkpoint, a run's folder, a model folder, or the id of a model that the hub gives."
        + other_readings(load_path)
    )


def no_such_tokenizer(name: str, cause: str) -> UserError:
    return UserError(
        f"The tokenizer '{name}' cannot be loaded: {cause}. "
        f"Give the id of a model on the Hugging Face hub, or a folder written by save_pretrained.{other_readings(name)}"
    )


def check_model(location: str) -> None:
    if not is_hub_id(location) and lacks_model(location):
        raise no_such_model(location)


def check_tokenizer(name: str | None) -> None:
    if name and not is_hub_id(name) and not Path(name).expanduser().exists():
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
