"""Reads files of records with named fields: JSON Lines, JSON arrays, Parquet and Arrow."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ijson
import numpy as np

from bert_recipes.errors import UserError, first_line
from bert_recipes.readers import decoding
from bert_recipes.readers.decoding import unreadable
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.plain import without_markup

_SURROGATE = re.compile("[\ud800-\udfff]")
_NO_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder(strict=False, parse_int=lambda digits: int(digits[:99]))  # Python refuses long ones.
_SMALL_FILE = decoding.LONGEST_RECORD  # Characters. `json` parses such a file at once, and unlike ijson takes NaN.
_WIKI_KEYS = {"id", "revid", "url", "title"}  # Of WikiExtractor's --json.
_ROWS_PER_BATCH = 256


def find_column(names: Iterable[str], wanted: str) -> str | None:
    """Returns the name that matches `wanted`, or None. Case and outer spaces matter only to tell two names apart."""
    alike = [name for name in names if name.strip().lower() == wanted.strip().lower()]
    return wanted if wanted in alike else next(iter(alike), None)


def column_in(where: str, names: list[str], wanted: str, advice: str = "") -> str:
    """Returns the name of the column that --text_column means."""
    if (name := find_column(names, wanted)) is None:
        listed = ", ".join(names)[:300]
        raise UserError(f"{where} has no '{wanted}', only {listed}. Name the right one with --text_column.{advice}")
    if names.count(name) > 1:
        raise UserError(f"{where} has two columns named '{name}'. Rename one.")
    return name


def text_of(row: Any, column: str, where: str, is_wiki: bool = False) -> str:
    """Returns the text in a JSON object or a data set's row. A null counts as an empty document."""
    if not isinstance(row, dict):
        raise UserError(f'{where} is not a JSON object. Each record must look like {{"{column}": "..."}}.')
    name = column if column in row else column_in(where, [*row], column)
    if not isinstance(row[name], str | None):
        raise UserError(f"{where} has {type(row[name]).__name__} in '{name}', not text. See --text_column.")
    text = row[name] or ""
    return storable(without_markup(text) if is_wiki or row.keys() >= _WIKI_KEYS else text)


def storable(text: str) -> str:
    """Replaces lone surrogates, which JSON can escape but UTF-8 cannot store."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def first_characters(path: Path, options: ReadOptions) -> str:
    return next(filter(None, map(str.strip, decoding.pieces(path, options))), "")[:2]


def _values(path: Path, text: str, line: int) -> Iterator[Any]:
    """Yields the JSON values of a text that starts on `line`. Files that were joined leave several in a row."""
    end = 0
    try:
        while start := _NO_SPACE.search(text, end):
            value, end = _DECODER.raw_decode(text, start.start())
            yield value
    except (ValueError, RecursionError) as error:
        line += text.rstrip().count("\n", 0, getattr(error, "pos", end))
        reason = getattr(error, "msg", error)
        raise UserError(f"{path}, line {line}, is not JSON ({reason}). Mend it, or copy it again.") from None


def _streamed(path: Path, options: ReadOptions) -> Iterator[Any]:
    """Yields the records of a file in constant memory. A value that is in no array counts as an item too."""
    data = ijson.from_iter(piece.encode() for piece in decoding.pieces(path, options) if piece)
    events = ijson.parse(data, multiple_values=True)
    events = ((place if place or "array" in kind else "item", kind, value) for place, kind, value in events)
    number = 1
    try:
        for row in ijson.items(events, "item"):
            yield row
            number += 1
    except (ijson.JSONError, ValueError) as error:
        raise UserError(
            f"{path}, record {number}, is not JSON ({first_line(error)}). Mend it, or copy it again. "
            "If Python wrote it, with NaN or half an emoji, save it as JSON Lines."
        ) from None


def json_records(path: Path, options: ReadOptions, column: str, whole: bool = True) -> Iterator[tuple[str, Any]]:
    """Yields the place and value of each record, at the top level or in an array. A bare string becomes `column`."""
    is_array = first_characters(path, options).startswith("[")
    if not is_array and next(filter(str.strip, decoding.record_lines(path, options)), "}").rstrip().endswith("}"):
        for line, text in enumerate(decoding.record_lines(path, options), 1):
            yield from ((f"{path}, line {line},", row) for row in _values(path, text, line))
        return
    if whole or all(size <= _SMALL_FILE for size in itertools.accumulate(map(len, decoding.pieces(path, options)))):
        values = _values(path, "".join(decoding.pieces(path, options)), 1)
        rows: Iterator[Any] = (row for value in values for row in (value if isinstance(value, list) else [value]))
    else:
        rows = _streamed(path, options)
    for number, row in enumerate(rows, 1):
        yield f"{path}, record {number},", {column: row} if is_array and isinstance(row, str | None) else row


def _squad_paragraphs(row: Any) -> list[Any]:
    articles = row.get("data") if isinstance(row, dict) else None
    lists = (own.get("paragraphs") for own in articles if isinstance(own, dict)) if isinstance(articles, list) else ()
    return [paragraph for own in lists if isinstance(own, list) for paragraph in own]


def read_json(path: Path, options: ReadOptions) -> Iterator[str]:
    is_wiki = bool(re.match(r"wiki_\d+", path.name))
    for where, row in json_records(path, options, options.text_column, whole=False):
        if options.text_column in ("text", "context") and (paragraphs := _squad_paragraphs(row)):
            yield from (text_of(paragraph, "context", where) for paragraph in paragraphs)
        else:
            yield text_of(row, options.text_column, where, is_wiki)


@contextlib.contextmanager
def opened(path: Path, is_parquet: bool) -> Iterator[Any]:
    """Yields pyarrow's reader of the file."""
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        with pyarrow.OSFile(str(path)) as file:
            yield parquet.ParquetFile(file, buffer_size=1 << 20) if is_parquet else ipc.open_stream(file)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise unreadable(path, error) from None


def share_of_first_rows(path: Path, rows: int, is_parquet: bool) -> float:
    """Returns the part of a Parquet or Arrow file that its first rows take, going by the sizes of its row groups."""
    with opened(path, is_parquet) as reader:
        if is_parquet:
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            sizes = [(group.num_rows, group.total_byte_size) for group in groups]
        else:
            sizes = [(batch.num_rows, batch.nbytes) for batch in reader]
    row_ends, byte_ends = np.cumsum([(0, 0), *sizes], axis=0).T
    return float(np.interp(rows, row_ends, byte_ends) / byte_ends[-1])


def read_columnar(path: Path, column: str, is_parquet: bool) -> Iterator[str]:
    with opened(path, is_parquet) as reader:
        name = column_in(str(path), (reader.schema_arrow if is_parquet else reader.schema).names, column)
        for batch in reader.iter_batches(_ROWS_PER_BATCH, columns=[name]) if is_parquet else reader:
            yield from (text_of(row, name, str(path)) for row in batch.select([name]).to_pylist())
