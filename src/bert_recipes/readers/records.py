"""Reads files of records with named fields: JSON Lines, JSON arrays, Parquet and Arrow."""

import contextlib
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bert_recipes.errors import UserError
from bert_recipes.readers import decoding
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.plain import without_markup

_SURROGATE = re.compile("[\ud800-\udfff]")
_NO_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder(strict=False, parse_int=lambda digits: int(digits[:99]))  # Python refuses long ones.
_CHARACTERS_READ_AHEAD = 1 << 16
_LONGEST_LITERAL = len("\\ud83d\\ude00")  # `json` reports a literal or an escape that is cut short at its start.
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


def _not_json(where: str, reason: object) -> UserError:
    return UserError(f"{where} is not JSON ({reason}). Mend it, or copy it again.")


def _json_lines(path: Path, options: ReadOptions) -> Iterator[tuple[int, Any]]:
    """Yields each record of JSON Lines with its line number. Files that were joined can leave two on a line."""
    for line, text in enumerate(decoding.record_lines(path, options), 1):
        end = 0
        while start := _NO_SPACE.search(text, end):
            try:
                record, end = _DECODER.raw_decode(text, start.start())
            except (ValueError, RecursionError) as error:
                raise _not_json(f"{path}, line {line},", getattr(error, "msg", error)) from None
            yield line, record


class _JsonFile:
    """Reads JSON whose records may span lines, and holds little more than one record in memory.

    Python's `json` parses each record. Streaming parsers refuse the NaN and the lone surrogates that it writes.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path = path
        self._pieces = decoding.pieces(path, options)
        self._text = ""
        self._position = 0  # In `_text`, of the first character that is not parsed yet.
        self._line = 1  # On which `_text` begins.
        self._records = 0

    def records(self) -> Iterator[Any]:
        """Yields the items of each array at the top level, and any other value there."""
        while first := self._next_character():
            if first != "[":
                yield self._value()
                continue
            self._position += 1
            if self._skip("]"):
                continue
            yield self._value()
            while not self._skip("]"):
                if not self._skip(","):
                    raise self._error("Expecting ',' delimiter", self._position)
                yield self._value()

    def _read_more(self) -> bool:
        """Drops the parsed text, and at least doubles the rest. Returns False at the end of the file."""
        rest = self._text[self._position :]
        more = io.StringIO()
        for piece in self._pieces:
            more.write(piece)
            if more.tell() > max(len(rest), _CHARACTERS_READ_AHEAD):
                break
        if more.tell():
            self._line += self._text.count("\n", 0, self._position)
            self._text, self._position = rest + more.getvalue(), 0
        return bool(more.tell())

    def _next_character(self) -> str:
        """Moves past white space. Returns the character there, or an empty string at the end of the file."""
        while not (found := _NO_SPACE.search(self._text, self._position)):
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def _skip(self, character: str) -> bool:
        is_next = self._next_character() == character
        self._position += is_next
        return is_next

    def _value(self) -> Any:
        self._next_character()
        while True:
            try:
                value, self._position = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_LITERAL
                if not (may_be_cut and self._read_more()):
                    raise self._error(error.msg, error.pos) from None
            except RecursionError as error:
                raise self._error(error, self._position) from None
            else:
                self._records += 1
                return value

    def _error(self, reason: object, position: int) -> UserError:
        line = self._line + self._text.rstrip().count("\n", 0, position)
        return _not_json(f"{self._path}, line {line}, record {self._records + 1},", reason)


def json_records(path: Path, options: ReadOptions, column: str) -> Iterator[tuple[str, Any]]:
    """Yields the place and value of each record, at the top level or in an array. A bare string becomes `column`."""
    is_array = first_characters(path, options).startswith("[")
    if not is_array and next(filter(str.strip, decoding.record_lines(path, options)), "}").rstrip().endswith("}"):
        yield from ((f"{path}, line {line},", row) for line, row in _json_lines(path, options))
        return
    for number, row in enumerate(_JsonFile(path, options).records(), 1):
        yield f"{path}, record {number},", {column: row} if is_array and isinstance(row, str | None) else row


def _squad_paragraphs(row: Any) -> list[Any]:
    articles = row.get("data") if isinstance(row, dict) else None
    if not isinstance(articles, list):
        return []
    lists = (article.get("paragraphs") for article in articles if isinstance(article, dict))
    return [paragraph for listed in lists if isinstance(listed, list) for paragraph in listed]


def read_json(path: Path, options: ReadOptions) -> Iterator[str]:
    is_wiki = bool(re.match(r"wiki_\d+", path.name))
    for where, row in json_records(path, options, options.text_column):
        if options.text_column in ("text", "context") and (paragraphs := _squad_paragraphs(row)):
            yield from (text_of(paragraph, "context", where) for paragraph in paragraphs)
        else:
            yield text_of(row, options.text_column, where, is_wiki)


@contextlib.contextmanager
def open_columnar(path: Path, is_parquet: bool) -> Iterator[Any]:
    """Yields pyarrow's reader of the file."""
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        with pyarrow.OSFile(str(path)) as file:
            yield parquet.ParquetFile(file, buffer_size=1 << 20) if is_parquet else ipc.open_stream(file)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise decoding.unreadable(path, error) from None


def share_of_first_rows(path: Path, rows: int, is_parquet: bool) -> float:
    """Returns the part of a Parquet or Arrow file that its first rows take, going by the sizes of its row groups."""
    with open_columnar(path, is_parquet) as reader:
        if is_parquet:
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            sizes = [(group.num_rows, group.total_byte_size) for group in groups]
        else:
            sizes = [(batch.num_rows, batch.nbytes) for batch in reader]
    row_ends, byte_ends = np.cumsum([(0, 0), *sizes], axis=0).T
    return float(np.interp(rows, row_ends, byte_ends) / byte_ends[-1])


def read_columnar(path: Path, column: str, is_parquet: bool) -> Iterator[str]:
    with open_columnar(path, is_parquet) as reader:
        name = column_in(str(path), (reader.schema_arrow if is_parquet else reader.schema).names, column)
        for batch in reader.iter_batches(_ROWS_PER_BATCH, columns=[name]) if is_parquet else reader:
            yield from (text_of(row, name, str(path)) for row in batch.select([name]).to_pylist())
