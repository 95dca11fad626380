"""The keywords that several commands share, and what they are turned into."""

import dataclasses
import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import TypedDict

from bert_recipes.api.signatures import LineNumber, PathLike, PathLikes
from bert_recipes.errors import UserError, suggest

if TYPE_CHECKING:
    from bert_recipes.readers.inputs import HubOptions, Source
    from bert_recipes.training.hardware.gpus import Gpu

Documents = Literal["auto", "line", "block", "file"]


class TableOptions(TypedDict, total=False):
    """How tables are read. They are needed only where a file can be read in two ways.

    Args:
        delimiter: What separates a table's cells.
        header_line: A table's header, counted from 1. 0 means that there is none.
        quotes: Whether a table's quote marks enclose cells, or are text.
        sheet: The sheet of an .xlsx file.
    """

    delimiter: Literal["tab", "semicolon", "comma", "bar"]
    header_line: LineNumber
    quotes: Literal["csv", "text"]
    sheet: str


class ScoredFileOptions(TableOptions, total=False):
    """How the rows that a model is scored on are read. These are keys of a fine-tuning recipe too.

    Args:
        text_column: The texts' column in tables and JSON files.
        text_pair_column: The second texts' column.
        label_column: The labels' column.
        tag_kind: What is scored. The default is what the tags show.
        span_offsets: How character spans count. The default is the way by which they fit the words.
        encoding: That of the files. The default is UTF-8.
    """

    text_column: str
    text_pair_column: str
    label_column: str
    tag_kind: Literal["entities", "words"]
    span_offsets: Literal["characters", "utf-16", "crlf", "utf-16-crlf", "lf", "utf-8"]
    encoding: str


READER_KEYS = tuple(ScoredFileOptions.__annotations__)


class DatasetOptions(TableOptions, total=False):
    """How `dataset` is read.

    Args:
        data_subset: The subset of a hub data set, such as en.
        data_revision: The branch, tag or commit of a hub data set. The default is the newest, and then the same again.
        split_by_name: Whether names with train, val, dev or test are splits. By default they are where that is clear.
        documents: What a document is in a .txt.
        text_column: The JSON key or column that holds the text.
        encoding: That of files with no byte-order mark. The default is UTF-8.
    """

    data_subset: str
    data_revision: str
    split_by_name: Literal["yes", "no"]
    documents: Documents
    text_column: str
    encoding: str


def path_text(location: PathLike | None) -> str | None:
    return os.fspath(location) if location else None


def path_texts(locations: PathLikes | None) -> list[str]:
    listed = [locations] if isinstance(locations, str | os.PathLike) else locations or ()
    return [os.fspath(location) for location in listed]


def changed_options(options: Mapping[str, Any]) -> list[str]:
    """Returns the names of the `DatasetOptions` that are not at their defaults."""
    from bert_recipes.readers.options import ReadOptions

    return [name for name, value in options.items() if value != getattr(ReadOptions, name, None)]


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """Spells the `DatasetOptions` among `options`, for a command that reads the text in the same way."""
    return [f"--{name}={options[name]}" for name in DatasetOptions.__annotations__ if options.get(name) is not None]


def open_dataset(dataset: PathLikes, options: DatasetOptions, out: Path, hub: "HubOptions | None" = None) -> "Source":
    """Opens the text that `dataset` names. The folder `out` is skipped if it lies inside an input folder."""
    from bert_recipes.readers.inputs import HubOptions
    from bert_recipes.readers.options import ReadOptions
    from bert_recipes.readers.sources import open_source

    settings: dict[str, Any] = {**options}
    subset, revision = settings.pop("data_subset", None), settings.pop("data_revision", None)
    split_by_name = settings.pop("split_by_name", "auto")
    reading = ReadOptions(**settings)
    try:
        io.TextIOWrapper(io.BytesIO(), reading.encoding)
    except LookupError:
        raise UserError(f"--encoding {reading.encoding} is unknown. Use a name such as utf-8 or cp1252.") from None
    hub = dataclasses.replace(hub or HubOptions(), revision=revision)
    return open_source(path_texts(dataset), subset, reading, out, hub, split_by_name)


def chosen_gpu(name: str | None, gib: float | None, tflops: float | None) -> "Gpu | None":
    """Returns the GPU of that name or of that memory and speed, if any is given."""
    from bert_recipes.training.hardware.gpus import GPUS, Gpu, gpu_key

    if name is None:
        if bool(gib) != bool(tflops):
            raise UserError("Give both --gpu_memory and --gpu_tflops, or name a --gpu.")
        return Gpu(gib, tflops, tflops / 2) if gib and tflops else None
    if (gpu := GPUS.get(gpu_key(name))) is None:
        raise UserError(
            f"There is no GPU '{name}' in the table. {suggest(name, GPUS, 'names')} "
            "For another, give --gpu_memory and --gpu_tflops."
        )
    return dataclasses.replace(gpu, gib=gib or gpu.gib, tflops=tflops or gpu.tflops)


def override_text(key: str, value: Any) -> str:
    """Spells a recipe key's value from Python as it is typed after `key=`."""
    from bert_recipes.config.merging import as_changes, read_override

    (change,) = as_changes({key: value})
    plain = change
    for part in key.split("."):
        plain = plain[part]
    is_word = isinstance(plain, str) and re.fullmatch(r"[\w.~/][\w./:+-]*", plain)
    if is_word and read_override(f"{key}={plain}") == change:  # `true` and `1e3` would not come back as texts.
        return str(plain)
    return json.dumps(plain, ensure_ascii=False)


def as_overrides(keys: Mapping[str, Any]) -> list[str]:
    """Spells recipe keys from Python as `key=value`, for runs in other processes."""
    return [f"{key}={override_text(key, value)}" for key, value in keys.items()]
