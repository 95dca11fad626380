"""Reads documents from JSON Lines and JSON arrays, and finds a record's text column."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bert_recipes.errors import UserError
from bert_recipes.readers import decoding
from bert_recipes.readers.plain import without_markup

_SURROGATE = re.compile("[\ud800-\udfff]")
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False, parse_int=lambda digits: int(digits[:99]))  # Python refuses long ones.
_READ_AHEAD = 1 << 16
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


def first_characters(path: Path, encoding: str) -> str:
    return next(filter(None, map(str.strip, decoding.pieces(path, encoding))), "")[:2]


def is_array(path: Path, encoding: str) -> bool:
    return first_characters(path, encoding).startswith("[")


class _Window:
    """The part of a file that has been read and not yet parsed."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._path = path
        self._pieces = decoding.pieces(path, encoding)
        self._text = ""
        self._at = 0
        self._line = 1

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._line},"

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        """At least doubles the window, so that a long record is parsed few times. Returns False at the file's end."""
        held = [self._text[self._at :]]
        if len(held[0]) > decoding.LONGEST_RECORD:
            raise decoding.too_long(self.where)
        wanted = max(len(held[0]), _READ_AHEAD)
        while wanted > 0 and (piece := next(self._pieces, None)) is not None:
            held.append(piece)
            wanted -= len(piece)
        self._text = "".join(held)
        self._at = 0
        return len(held) > 1

    def peek(self) -> str:
        """Returns the next character that is not white space, or an empty string at the file's end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (json.JSONDecodeError, RecursionError) as error:
                reason = getattr(error, "msg", "nested too deeply")
                # `json` has one exception for all faults, and only its message tells that a string ran out of text.
                may_go_on = reason.startswith("Unterminated") or len(self._text) - getattr(error, "pos", 0) < 16
                if not (may_go_on and self._extend()):
                    raise UserError(
                        f"{self.where} is not JSON ({reason}). Mend the record that starts there."
                    ) from None
            else:
                self._advance(end)
                return value


def json_records(path: Path, encoding: str, column: str) -> Iterator[tuple[str, Any]]:
    """Yields the place and value of each record, at the top level or in an array. A bare string becomes `column`."""
    window = _Window(path, encoding)
    while window.peek():
        if not window.take("["):
            yield window.where, window.value()
            continue
        while not window.take("]"):
            if not window.peek():
                raise UserError(f"{window.where} ends inside a JSON array. The file is cut short: copy it again.")
            where = window.where
            row = window.value()
            yield where, {column: row} if isinstance(row, str | None) else row
            if not window.take(",") and window.peek() not in ("]", ""):
                raise UserError(f"{window.where} is not JSON (a comma is missing). Mend it.")


def read_json(path: Path, encoding: str, column: str) -> Iterator[str]:
    is_wiki = bool(re.match(r"wiki_\d+", path.name))
    return (text_of(row, column, where, is_wiki) for where, row in json_records(path, encoding, column))
