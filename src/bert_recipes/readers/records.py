"""Reads documents from JSON Lines and JSON arrays, and finds a record's text column."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ijson

from bert_recipes.errors import UserError, first_line
from bert_recipes.readers import decoding
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.plain import without_markup

_SURROGATE = re.compile("[\ud800-\udfff]")
_FILLED = re.compile(r"\S")
_DECODER = json.JSONDecoder(strict=False, parse_int=lambda digits: int(digits[:99]))  # Python refuses long ones.
_SMALL_FILE = 4_000_000  # Characters. Such a file is parsed at once by `json`, which also takes NaN.
_WIKI_KEYS = {"id", "revid", "url", "title"}  # Of WikiExtractor's --json.


def find_column(names: Iterable[str], wanted: str) -> str | None:
    """Returns the name that matches `wanted`, or None. Case and outer spaces matter only to tell two names apart."""
    alike = [name for name in names if name.strip().lower() == wanted.strip().lower()]
    return wanted if wanted in alike else next(iter(alike), None)


def no_column(where: str, names: Iterable[str], wanted: str) -> UserError:
    return UserError(
        f"{where} has no '{wanted}', only {', '.join(names)[:300]}. Name the right one with --text_column."
    )


def text_of(row: Any, column: str, where: str, is_wiki: bool = False) -> str:
    """Returns the text in a JSON object or a data set's row. A null counts as an empty document."""
    if not isinstance(row, dict):
        raise UserError(f'{where} is not a JSON object. Each record must look like {{"{column}": "..."}}.')
    name = column if column in row else find_column(row, column)
    if name is None:
        raise no_column(where, row, column)
    if not isinstance(row[name], str | None):
        raise UserError(f"{where} has {type(row[name]).__name__} in '{name}', not text. See --text_column.")
    text = row[name] or ""
    return storable(without_markup(text) if is_wiki or row.keys() >= _WIKI_KEYS else text)


def storable(text: str) -> str:
    """Replaces lone surrogates, which JSON can escape but UTF-8 cannot store."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def first_characters(path: Path, options: ReadOptions) -> str:
    return next(filter(None, map(str.strip, decoding.pieces(path, options))), "")[:2]


def _not_json(path: Path, line: int, reason: str) -> UserError:
    return UserError(f"{path}, line {line}, is not JSON ({reason}). Mend it, or copy the file again if it is cut.")


def _parsed(path: Path, text: str, line: int) -> Iterator[tuple[str, Any]]:
    """Yields the values in `text`, which begins on that line of the file. An array gives its items."""
    start = end = 0
    while filled := _FILLED.search(text, end):
        line += text.count("\n", start, filled.start())
        start = filled.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _not_json(path, line + text[start : error.pos + 1].rstrip().count("\n"), error.msg) from None
        except RecursionError:
            raise _not_json(path, line, "nested too deeply") from None
        if isinstance(value, list):
            yield from ((f"{path}, record {number},", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line},", value


def _streamed(path: Path, pieces: Iterable[str], is_array: bool) -> Iterator[tuple[str, Any]]:
    """Yields the records of a large file that is not JSON Lines, and holds one at a time."""
    ready = ijson.sendable_list()
    parser = ijson.items_coro(ready, "item" if is_array else "", multiple_values=True)
    number = line = 1
    held = 0
    try:
        for piece in filter(None, pieces):
            parser.send(piece.encode())
            line += piece.count("\n")
            held = 0 if ready else held + len(piece)
            if held > decoding.LONGEST_RECORD:
                raise decoding.too_long(f"{path}, record {number},")
            while ready:
                yield f"{path}, record {number},", ready.pop(0)
                number += 1
        parser.close()
    except (ijson.JSONError, ValueError) as error:
        raise _not_json(path, line, first_line(error)) from None


def json_records(path: Path, options: ReadOptions, column: str) -> Iterator[tuple[str, Any]]:
    """Yields the place and value of each record, at the top level or in an array. A bare string becomes `column`."""
    is_array = first_characters(path, options).startswith("[")
    if not is_array and next(filter(str.strip, decoding.record_lines(path, options)), "").rstrip().endswith("}"):
        lines = enumerate(decoding.record_lines(path, options), 1)
        records: Iterable[tuple[str, Any]] = (
            record for number, line in lines for record in _parsed(path, line, number)
        )
    elif all(size < _SMALL_FILE for size in itertools.accumulate(map(len, decoding.blocks(path, options)))):
        records = _parsed(path, "".join(decoding.pieces(path, options)), 1)
    else:
        records = _streamed(path, decoding.pieces(path, options), is_array)
    return ((where, {column: row} if is_array and isinstance(row, str | None) else row) for where, row in records)


def _squad_paragraphs(row: Any) -> list[Any]:
    articles = row.get("data") if isinstance(row, dict) else None
    lists = (own.get("paragraphs") for own in articles if isinstance(own, dict)) if isinstance(articles, list) else ()
    return [paragraph for own in lists if isinstance(own, list) for paragraph in own]


def read_json(path: Path, options: ReadOptions) -> Iterator[str]:
    is_wiki = bool(re.match(r"wiki_\d+", path.name))
    for where, row in json_records(path, options, options.text_column):
        if options.text_column in ("text", "context") and (paragraphs := _squad_paragraphs(row)):
            yield from (text_of(paragraph, "context", where) for paragraph in paragraphs)
        else:
            yield text_of(row, options.text_column, where, is_wiki)
