"""Reads the rows of a CSV, TSV or .xlsx table, for corpora, labelled data and prediction alike."""

import csv
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bert_recipes.errors import UserError
from bert_recipes.readers.decoding import LONGEST_RECORD, record_lines, too_long
from bert_recipes.readers.options import DELIMITERS, ReadOptions
from bert_recipes.readers.spreadsheets import is_spreadsheet, spreadsheet_rows

Parsed = tuple[int, list[str] | None, list[str]]


def parsed_rows(path: Path, options: ReadOptions, delimiter: str, skipped: int, quoting: bool) -> Iterator[Parsed]:
    """Yields each row's line number, its cells and its lines. The cells are None if its quote marks are not CSV's."""
    if is_spreadsheet(path):
        yield from ((line, cells, []) for line, cells in spreadsheet_rows(path, options) if line > skipped)
        return
    lines: list[str] = []

    def noted_lines() -> Iterator[str]:
        for text in itertools.islice(record_lines(path, options), skipped, None):
            lines.append(text)
            yield text.replace("\0", "")  # Python 3.10's reader stops at a NUL.

    csv.field_size_limit(LONGEST_RECORD)
    mark = '"' if quoting else None
    reader = csv.reader(
        noted_lines(), delimiter=delimiter, quotechar=mark, strict=True, skipinitialspace=delimiter != "\t"
    )
    while True:
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = None
        if not lines:
            return
        yield skipped + reader.line_num - len(lines) + 1, cells, lines
        lines = []


def split_line(line: str, delimiter: str) -> list[str]:
    """Returns the cells of one line, even if its quote marks do not pair up."""
    line = line.replace("\0", "")[:100_000].rstrip("\n")
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return line.split("\t") if delimiter == "\t" and len(cells) <= line.count("\t") else cells  # A stray quote mark.


@dataclass(frozen=True)
class Table:
    path: Path
    options: ReadOptions
    delimiter: str
    header_line: int  # Counted from 1. It is 0 for a table with no header.
    first: list[str]  # The header, or else the first row that has a cell for each column.

    @property
    def numbers(self) -> list[str]:
        return [str(number + 1) for number in range(len(self.first))]

    @property
    def header(self) -> list[str]:
        return self.first if self.header_line else self.numbers

    def __str__(self) -> str:
        header = f"its header on line {self.header_line}" if self.header_line else "no header"
        if is_spreadsheet(self.path):
            return f"a spreadsheet with {header}"
        marks = next((f"{name}s" for name, mark in DELIMITERS.items() if mark == self.delimiter), "one column")
        return f"a table with {marks} and {header}" + (", whose quote marks are text" if self._quotes_are_text else "")

    def require_stated_header(self) -> None:
        """Raises if the table has a header that the user did not state. Callers use it where that may be a row."""
        if self.header_line and self.options.header_line is None:
            readings = {self.header_line: "a header", 0: "a row like the others"}
            raise self.options.doubt(f"{self.path}, line {self.header_line}, is", "header_line", readings)

    def _parsed(self, quoting: bool) -> Iterator[Parsed]:
        return parsed_rows(self.path, self.options, self.delimiter, self.header_line, quoting)

    def _are_rows(self, lines: list[str]) -> bool:
        """Returns whether the lines of one quoted row could each be a row. A comma before a space is only prose."""
        is_spaced = self.delimiter == "\t" or f'{self.delimiter} "' in lines[0]
        prose = "\n\n" if is_spaced else f"{self.delimiter} "  # No line has two line feeds.
        counts = [line.count(self.delimiter) - line.replace('""', "").count(prose) for line in lines if line.strip()]
        return len(counts) > 1 and {*counts} == {len(self.first) - 1}

    @functools.cached_property
    def _quotes_are_text(self) -> bool:
        """Spreadsheets quote the cells of a TSV file, and most scripts do not. The whole file shows which it is."""
        if self.options.quotes or not (self.delimiter == "\t" or ".tsv" in self.path.name.lower()):
            return self.options.quotes == "text"
        return any(
            cells is None
            or (len(self.first) > 1 and self._are_rows(lines) and not self._shows_quoting)
            or any('"' in cell and cell in lines[0].rstrip("\n").split("\t") for cell in cells)
            for _, cells, lines in self._parsed(quoting=True)
        )

    @functools.cached_property
    def _shows_quoting(self) -> bool:
        """Whether some row doubles a quote mark or holds a line break, as only a program that quotes cells does."""
        rows = (lines for _, _, lines in self._parsed(quoting=True))
        return any('""' in "".join(lines) or (len(lines) > 1 and not self._are_rows(lines)) for lines in rows)

    def rows(self, least: int) -> Iterator[tuple[str, list[str]]]:
        """Yields each row's place and its cells, of which there are at least `least`. An empty row has none."""
        path, options, width = self.path, self.options, len(self.first)
        for line, cells, lines in self._parsed(quoting=not self._quotes_are_text):
            where = f"{path}, line {line},"
            if cells is None and sum(map(len, lines)) > LONGEST_RECORD:
                raise too_long(where)
            if cells is None:
                raise UserError(
                    f"{where} has a quote mark that is not closed or not doubled. Put that cell in quotes, and write "
                    f'its own quote marks as "". If no cell is quoted, set {options.setting("quotes", "text")}.'
                )
            is_doubtful = len(lines) > 1 and not options.quotes and self._are_rows(lines)
            if is_doubtful and ((len(lines) > 2 and width > 1) or not self._shows_quoting):
                readings = {"csv": "one row with a quoted cell", "text": f"{len(lines)} rows with stray quote marks"}
                raise options.doubt(f"{path}, lines {line} to {line + len(lines) - 1}, are", "quotes", readings)
            if not lines:  # A spreadsheet's row ends with its last value.
                cells += [""] * (width - len(cells))
            if not any(map(str.strip, cells)) or (self.header_line and cells == self.first):  # Joined files repeat it.
                cells = []
            elif self.header_line and len(cells) == width and sorted(cells) == sorted(self.first):
                raise UserError(f"{where} is a header with another order of columns. Split the file there.")
            elif len(cells) < least or any(map(str.strip, cells[width:])):
                raise UserError(
                    f"{where} has {len(cells)} cell(s), and the table has {width} columns. "
                    "Put cells that hold the delimiter or a line break in quotes, add what is missing, or remove it."
                )
            yield where, cells
