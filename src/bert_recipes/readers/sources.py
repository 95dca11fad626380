"""Opens what `--dataset` names: local files and folders, or a data set on the Hugging Face hub."""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.paths import HUB_ID
from bert_recipes.readers.decoding import PACKED_ENDINGS
from bert_recipes.readers.files import (
    READABLE,
    Document,
    check_table_settings,
    content_kind,
    describe,
    file_kind,
    read_documents,
)
from bert_recipes.readers.hdf5 import sequence_length
from bert_recipes.readers.inputs import VALIDATION_NAMES, File, HubOptions, Input, Sample, Source, sample_file
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.tables import is_spreadsheet

_MOVED = {"c4": "allenai/c4"}


class _LocalFile(File):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path = path
        self._options = options
        self.size = path.stat().st_size
        packing = path.suffix.lower() if path.suffix.lower() in PACKED_ENDINGS else ""
        self.kind = f"{file_kind(path, named=True)}{packing}"

    def documents(self) -> Iterator[Document]:
        return read_documents(self._path, self._options)

    def fill(self, sample: Sample) -> None:
        sample_file(self._path, self._options, sample)


def _expand(name: str) -> list[Path]:
    """Returns the path `name`, or its matches if it is a pattern that the shell did not expand."""
    path = Path(name).expanduser()
    if path.exists() or not re.search(r"[*?[]", name):
        return [path]
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches:
        raise UserError(f"--dataset: nothing matches {name}. Check the pattern and the current folder.")
    folders = {match for match in matches if match.is_dir()}
    outermost = [match for match in matches if not any(parent in folders for parent in match.parents)]
    kept = [match for match in outermost if match.is_dir() or _is_data(match.name)]
    is_named = bool(re.fullmatch(r"\.\w+", path.suffix))  # `*.raw` names that ending, and `*` names none.
    readable = [match for match in kept if match.is_dir() or file_kind(match, is_named or not match.suffix)]
    _note_left_out(kept, readable, name)
    return readable


def _is_data(name: str) -> bool:
    """Returns False for a hidden file, the description of a saved data set, or a spreadsheet's lock file."""
    return name != "dataset_dict.json" and not name.startswith((".", "~$"))


def open_source(
    names: Sequence[str], subset: str | None, options: ReadOptions, out_root: Path, hub: HubOptions | None = None
) -> Source:
    hub = hub or HubOptions()
    paths = [path for name in names for path in _expand(name)]
    missing = [path for path in paths if not path.exists()]
    if hub.revision and not missing:
        raise UserError("--data_revision is for a data set on the hub, not for local files. Leave it out.")
    if not missing and not subset:
        return Source(_local_splits(paths, options, out_root), is_hub=False)
    if len(names) == 1 and (paths[0].is_dir() or _looks_like_hub_id(names[0])):
        if options.documents != "auto" or options.encoding != ReadOptions.encoding:
            raise UserError("--documents and --encoding are for local files, not for a hub data set. Leave them out.")
        check_table_settings([], options)
        from bert_recipes.readers.hub import open_hub  # It imports `datasets`, which takes seconds.

        return open_hub(_MOVED.get(names[0], names[0]) if missing else str(paths[0]), subset, options, hub)
    if missing:
        raise UserError(f"--dataset: {missing[0]} does not exist. Give files, folders or the id of one hub data set.")
    raise UserError("--data_subset is for one hub data set, or one folder laid out like it. Leave it out for files.")


def _looks_like_hub_id(name: str) -> bool:
    path = Path(name)
    in_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    return bool(HUB_ID.fullmatch(name)) and not file_kind(path) and not in_local_folder


def _saved_data_set(folder: Path) -> list[Path] | None:
    """Returns the data files if `datasets` saved this folder, or else None. Its caches are left out."""
    try:
        return [folder / file["filename"] for file in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _files_in(folder: Path, out_root: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be listed: {error.strerror}. Mend that, or move it away.")

    found = []
    visited = {out_root.resolve(), folder.resolve()}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = {Path(parent, name).resolve(): name for name in sorted(folders, reverse=True) if name[0] != "."}
        folders[:] = sorted(name for path, name in real.items() if path not in visited)
        visited |= real.keys()
        found += _saved_data_set(Path(parent)) or [Path(parent, name) for name in filter(_is_data, names)]
    readable = sorted(filter(file_kind, found))
    _note_left_out(found, readable, str(folder))
    return readable


def _note_left_out(found: Sequence[Path], readable: Sequence[Path], where: str) -> None:
    if not readable:
        raise UserError(f"{where} has no file that can be read. Give {READABLE} files, or name text files one by one.")
    if others := sorted({*found} - {*readable}):
        notice(f"{len(others)} file(s) in {where} are of no kind that is read and are left out, such as {others[0]}.")


def _local_files(paths: Sequence[Path], out_root: Path) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        for file in _files_in(path, out_root) if path.is_dir() else [path]:
            if file.exists() and not file.is_file():
                raise UserError(f"{file} is a pipe or a device, and inputs are read more than once. Save it as a file.")
            if files.setdefault(file.resolve(), file) is not file:
                notice(f"{file} is named twice, and is read once.")
    return list(files.values())


def _named_split(path: Path) -> str | None:
    """Returns the split that `path` names, or None. The innermost part that names one decides."""
    meanings = {"train": {"train"}, "val": {*VALIDATION_NAMES}, "test": {"test"}}
    if file_kind(path) == "HDF5":  # NVIDIA calls them training and test, and MLPerf has eval.
        meanings = {"train": {"train", "training"}, "val": {*VALIDATION_NAMES, "test", "eval"}}
    for part in reversed(path.parts):
        words = set(re.split(r"[\W\d_]+", part.lower()))
        for split, names in meanings.items():
            if words & names:
                return split
    return None


def _local_input(file: Path, options: ReadOptions, may_be_short: bool) -> Input:
    try:
        stored = _LocalFile(file, options)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}. Replace the file, or leave it out.") from None
    length = sequence_length(file) if file_kind(file) == "HDF5" else None
    identity = f"{file.name} {stored.size} {options}"
    return Input(str(file), partial(describe, file, options), [stored], identity, length, may_be_short=may_be_short)


def _check_options_apply(files: Sequence[Path], options: ReadOptions) -> None:
    kinds = {file_kind(file, named=True) for file in files}
    if "HDF5" in kinds and len(kinds) > 1:
        raise UserError("HDF5 shards and text cannot go into one corpus. Convert each, and mix them as streams.")
    if options.documents != "auto" and "text" not in kinds:
        raise UserError("--documents is for plain text, and there is none among the files. Leave it out.")
    has_columns = (content_kind(file, options) not in ("text", "FASTA", "HDF5") for file in files)
    if options.text_column != ReadOptions.text_column and not any(has_columns):
        raise UserError("--text_column is for JSON and tables, and there are none among the files. Leave it out.")
    decoded = {file_kind(file, named=True) for file in files if not is_spreadsheet(file)} - {"Parquet", "Arrow", "HDF5"}
    if options.encoding != ReadOptions.encoding and not decoded:
        raise UserError("--encoding has no effect on Parquet, Arrow, HDF5 and .xlsx files. Leave it out.")
    check_table_settings((file for file in files if file_kind(file) == "table"), options)


def _local_splits(paths: Sequence[Path], options: ReadOptions, out_root: Path) -> dict[str, list[Input]]:
    files = _local_files(paths, out_root)
    _check_options_apply(files, options)
    common = os.path.commonpath([file.absolute().parent for file in files])
    names = [_named_split(file.absolute().relative_to(common)) for file in files]
    alone = set(paths) if len(files) == 1 or options.documents != "file" else set()
    # Names count as splits only beside a `train`, so that `web_dev_notes.txt` alone stays training text.
    by_name = "train" in names or (None in names and file_kind(files[0]) == "HDF5")
    splits: dict[str, list[Input]] = {}
    for file, name in zip(files, names, strict=True):
        entry = _local_input(file, options, may_be_short=file not in alone)
        splits.setdefault(name if by_name and name else "train", []).append(entry)
    if len(splits) > 1:
        listed = (f"{len(inputs)} in {name} (such as {inputs[0].name})" for name, inputs in splits.items())
        notice("Files are split by their names: " + ", ".join(listed) + ".")
    return splits
