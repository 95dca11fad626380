"""Opens what `--dataset` names: local files and folders, or a data set on the Hugging Face hub."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.paths import is_hub_id, other_readings, path_or_hub_id
from bert_recipes.readers.decoding import PACKED_ENDINGS
from bert_recipes.readers.files import (
    Document,
    check_table_settings,
    content_kind,
    describe,
    file_kind,
    read_documents,
)
from bert_recipes.readers.folders import expand, files_in, note_left_out
from bert_recipes.readers.hdf5 import sequence_length
from bert_recipes.readers.inputs import File, HubOptions, Input, Sample, Source, sample_file
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.splits import SplitByName, splits_by_name
from bert_recipes.readers.tables import is_spreadsheet

_MOVED = {"c4": "allenai/c4"}
_DESCRIPTION = re.compile(r"(readme|licen[cs]e|copying|citation|changelog|(md5|sha\d+)sums?)(\.\w+)?", re.IGNORECASE)


class _LocalFile(File):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path = path
        self._options = options
        status = path.stat()
        self.size, self.modified = status.st_size, status.st_mtime_ns
        packing = path.suffix.lower() if path.suffix.lower() in PACKED_ENDINGS else ""
        self.kind = f"{file_kind(path, named=True)}{packing}"

    def documents(self) -> Iterator[Document]:
        return read_documents(self._path, self._options)

    def fill(self, sample: Sample) -> None:
        sample_file(self._path, self._options, sample)


def open_source(
    names: Sequence[str],
    subset: str | None,
    options: ReadOptions,
    out_root: Path,
    hub: HubOptions | None = None,
    split_by_name: SplitByName | None = None,
) -> Source:
    hub = hub or HubOptions()
    paths = [path for name in names for path in expand(name, options)]
    missing = [path for path in paths if not path.exists()]
    if hub.revision and not missing:
        raise UserError("--data_revision is for a data set on the hub, not for local files. Leave it out.")
    if not missing and not subset:
        return Source(_local_splits(paths, options, out_root, split_by_name), is_hub=False)
    if len(names) == 1 and (paths[0].is_dir() or is_hub_id(names[0])):
        if options.documents != "auto" or options.encoding != ReadOptions.encoding:
            raise UserError("--documents and --encoding are for local files, not for a hub data set. Leave them out.")
        if split_by_name in ("yes", "no"):
            raise UserError("--split_by_name is for local files. A hub data set states its splits. Leave it out.")
        check_table_settings([], options)
        from bert_recipes.readers.hub import open_hub  # It imports `datasets`, which takes seconds.

        name = path_or_hub_id(names[0] if missing else str(paths[0]))
        return open_hub(_MOVED.get(name, name) if missing else name, subset, options, hub)
    if missing:
        raise UserError(
            f"--dataset: {missing[0]} does not exist. Give files, folders or the id of one hub data set."
            + other_readings(names[0] if len(names) == 1 else f"./{missing[0]}")
        )
    raise UserError("--data_subset is for one hub data set, or one folder laid out like it. Leave it out for files.")


def _local_files(paths: Sequence[Path], options: ReadOptions, out_root: Path) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        for file in files_in(path, options, out_root) if path.is_dir() else [path]:
            if file.exists() and not file.is_file():
                raise UserError(f"{file} is a pipe or a device, and inputs are read more than once. Save it as a file.")
            if files.setdefault(file.resolve(), file) is not file:
                notice(f"{file} is named twice, and is read once.")
    return list(files.values())


def _descriptions(files: Sequence[Path]) -> list[Path]:
    """Returns the files that would only describe a data set, such as its README.md, or any text beside HDF5 shards."""
    has_shards = any(file_kind(file) == "HDF5" for file in files)
    return [file for file in files if not file_kind(file) and (has_shards or _DESCRIPTION.fullmatch(file.name))]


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


def _local_splits(
    paths: Sequence[Path], options: ReadOptions, out_root: Path, split_by_name: SplitByName | None
) -> dict[str, list[Input]]:
    files = _local_files(paths, options, out_root)
    descriptions = {*_descriptions(files)} - {*paths}
    data = [file for file in files if file not in descriptions]
    named = splits_by_name(data, split_by_name) if data else {}
    if named or (data and all(file_kind(file, named=True) != "text" for file in data)):
        note_left_out(sorted(descriptions), "describe the data set")
        files = data
    _check_options_apply(files, options)
    alone = set(paths) if len(files) == 1 or options.documents != "file" else set()
    splits: dict[str, list[Input]] = {}
    for file in files:
        entry = _local_input(file, options, may_be_short=file not in alone)
        splits.setdefault(named.get(file, "train"), []).append(entry)
    if len(splits) > 1:
        listed = (f"{len(inputs)} in {name} (such as {inputs[0].name})" for name, inputs in splits.items())
        notice("Files are split by their names: " + ", ".join(listed) + ".")
    return splits
