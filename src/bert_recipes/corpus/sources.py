"""What `--dataset` names: local files and folders, or a data set on the Hugging Face hub."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bert_recipes.console import notice
from bert_recipes.corpus.files import ReadOptions, describe, file_kind, read_documents, text_of
from bert_recipes.errors import UserError, first_line, suggest

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MOVED = {"c4": "allenai/c4"}
_VALIDATION_NAMES = ("validation", "valid", "val", "dev")


@dataclass(frozen=True)
class Input:
    """A file, or a split of a hub data set."""

    name: str
    form: Callable[[], str]
    documents: Callable[[], Iterator[str]]


@dataclass(frozen=True)
class Source:
    splits: dict[str, list[Input]]  # The source's own splits, with its validation split called `val`.
    is_hub: bool


def open_source(names: Sequence[str], subset: str | None, options: ReadOptions, out_root: Path) -> Source:
    paths = [Path(name).expanduser() for name in names]
    missing = [path for path in paths if not path.exists()]
    if not missing and not subset:
        return Source(_local_splits(paths, options, out_root), is_hub=False)
    if len(names) == 1 and (paths[0].is_dir() or _looks_like_hub_id(names[0])):
        if options.documents != "auto" or options.encoding != ReadOptions.encoding:
            raise UserError("--documents and --encoding are for local files, not for a hub data set. Leave them out.")
        return Source(_hub_splits(_MOVED.get(names[0], names[0]) if missing else str(paths[0]), subset, options), True)
    if missing:
        raise UserError(f"--dataset: {missing[0]} does not exist. Give files, folders or the id of one hub data set.")
    raise UserError("--data_subset is for one hub data set, or one folder laid out like it. Leave it out for files.")


def _looks_like_hub_id(name: str) -> bool:
    path = Path(name)
    in_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    return bool(_HUB_ID.fullmatch(name)) and not file_kind(path) and not in_local_folder


def _files_in(folder: Path, out_root: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [n for n in folders if n[0] != "." and Path(parent, n).resolve() != out_root.resolve()]
        found += [Path(parent, name) for name in names if name[0] != "."]
    readable = sorted(filter(file_kind, found))
    if not readable:
        raise UserError(f"{folder} holds no .txt, .jsonl or .json file, gzipped or not. Give a folder that does.")
    if others := sorted(path for path in found if not file_kind(path)):
        notice(f"{len(others)} file(s) in {folder} are not text or JSON Lines and are left out, such as {others[0]}.")
    return readable


def _local_files(paths: Sequence[Path], out_root: Path) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir() and not file_kind(path):
            raise UserError(f"{path} is of no kind that can be read. Use .txt or .jsonl files, gzipped or not.")
        for file in _files_in(path, out_root) if path.is_dir() else [path]:
            if files.setdefault(file.resolve(), file) is not file:
                notice(f"{file} is named twice, and is read once.")
    return list(files.values())


def _named_split(path: Path) -> str | None:
    """The split that the innermost part of `path` to name one stands for."""
    for part in reversed(path.parts):
        words = set(re.split("[^a-z]+", part.lower()))
        for split, names in (("train", {"train"}), ("val", set(_VALIDATION_NAMES)), ("test", {"test"})):
            if words & names:
                return split
    return None


def _local_splits(paths: Sequence[Path], options: ReadOptions, out_root: Path) -> dict[str, list[Input]]:
    files = _local_files(paths, out_root)
    common = os.path.commonpath([file.absolute().parent for file in files])
    names = [_named_split(file.absolute().relative_to(common)) for file in files]
    # Names count as splits only beside a `train`, so that `web_dev_notes.txt` alone stays training text.
    by_name = "train" in names
    splits: dict[str, list[Input]] = {}
    for file, name in zip(files, names, strict=True):
        entry = Input(str(file), partial(describe, file, options), partial(read_documents, file, options))
        splits.setdefault(name if by_name and name else "train", []).append(entry)
    if len(splits) > 1:
        notice("Files are split by their names: " + ", ".join(f"{len(v)} in {k}" for k, v in splits.items()) + ".")
    return splits


def _hub_splits(name: str, subset: str | None, options: ReadOptions) -> dict[str, list[Input]]:
    import datasets

    try:
        arguments = {"name": subset}
        if Path(name).is_dir() and subset not in (configs := datasets.get_dataset_config_names(name)):
            if not Path(name, str(subset)).is_dir():
                raise UserError(f"{name} has no subset '{subset}'. {suggest(str(subset), configs, 'subsets')}")
            arguments = {"data_dir": subset}  # A partial copy of a hub data set, without its card.
        loaded = datasets.load_dataset(name, streaming=True, **arguments)
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on whatever its many back ends raise.
        raise UserError(
            f"'{name}' cannot be opened as a data set: {first_line(error)}. "
            "Check --dataset and --data_subset, and that the hub can be reached."
        ) from None
    validation = next((split for split in _VALIDATION_NAMES if split in loaded), None)
    return {
        "val" if split == validation else str(split): [
            Input(f"{name} ({split})", lambda: "streamed", partial(_rows, rows, f"{name} ({split})", options))
        ]
        for split, rows in loaded.items()
    }


def _rows(rows: Any, name: str, options: ReadOptions) -> Iterator[str]:
    number = 0
    try:
        for number, row in enumerate(rows, 1):
            yield text_of(row, options.text_column, f"{name}, row {number},")
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{name} broke off after row {number}: {first_line(error)}. Run the command again.") from None
