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

NO_DELIMITER = "\x1f"
Parsed = tuple[int, list[str], list[str]]  # A row's first line's number, its cells, and its lines.


class _BadQuotes(UserError):
    """The file cannot be read with CSV's quoting."""


@dataclass(frozen=True)
class Table:
    path: Path
    options: ReadOptions
    header: list[str]  # Without a header, the columns are named by their numbers.
    header_line: int  # Counted from 1. It is 0 for a table with no header.
    delimiter: str
    top: list[list[str]]  # Those of the file's first lines that have a cell for each column.

    def __str__(self) -> str:
        header = f"its header on line {self.header_line}" if self.header_line else "no header"
        if is_spreadsheet(self.path):
            return f"a spreadsheet with {header}"
        marks = next((f"{name}s" for name, mark in DELIMITERS.items() if mark == self.delimiter), "one column")
        return f"a table with {marks} and {header}" + (", whose quote marks are text" if self._quotes_are_text else "")

    def _parsed(self, quoting: bool) -> Iterator[Parsed]:
        line = self.header_line + 1
        lines: list[str] = []

        def noted_lines() -> Iterator[str]:
            for text in itertools.islice(record_lines(self.path, self.options), self.header_line, None):
                lines.append(text)
                yield text.replace("\0", "")  # Python 3.10's reader stops at a NUL.

        csv.field_size_limit(LONGEST_RECORD)
        reader = csv.reader(
            noted_lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=self.delimiter != "\t",
        )
        try:
            for cells in reader:
                yield line, cells, lines
                line += len(lines)
                lines = []
        except csv.Error as error:
            if sum(map(len, lines)) > LONGEST_RECORD:
                raise too_long(f"{self.path}, line {line},") from None
            raise _BadQuotes(
                f"{self.path}, line {line}, has a quote mark that is not closed or not doubled ({error}). "
                'Put that cell in quotes, and write its own quote marks as "". '
                f"If no cell is quoted, set {self.options.setting('quotes', 'text')}."
            ) from None

    def _are_rows(self, lines: list[str]) -> bool:
        """Returns whether the lines of one quoted row could each be a row. A comma before a space is only prose."""
        is_spaced = self.delimiter == "\t" or f'{self.delimiter} "' in lines[0]
        prose = "\n\n" if is_spaced else f"{self.delimiter} "
        counts = [line.count(self.delimiter) - line.count(prose) for line in lines if line.strip()]
        return len(counts) > 1 and all(count == len(self.header) - 1 for count in counts)

    @functools.cached_property
    def _quotes_are_text(self) -> bool:
        """Spreadsheets quote the cells of a TSV file, and most scripts do not. The whole file shows which it is."""
        if self.options.quotes or not (self.delimiter == "\t" or ".tsv" in self.path.name.lower()):
            return self.options.quotes == "text"
        try:
            return any(
                (len(self.header) > 1 and self._are_rows(lines))
                or any('"' in cell and cell in lines[0].rstrip("\n").split("\t") for cell in cells)
                for _, cells, lines in self._parsed(quoting=True)
            )
        except _BadQuotes:
            return True

    @functools.cached_property
    def _shows_quoting(self) -> bool:
        """Whether some row doubles a quote mark or holds a line break, as only a program that quotes cells does."""
        return any(
            not self._are_rows(lines) and (len(lines) > 1 or any('"' in cell and '""' in lines[0] for cell in cells))
            for _, cells, lines in self._parsed(quoting=True)
        )

    def _cells(self) -> Iterator[tuple[int, list[str]]]:
        if is_spreadsheet(self.path):
            numbered = itertools.islice(enumerate(spreadsheet_rows(self.path, self.options), 1), self.header_line, None)
            yield from ((line, cells + [""] * (len(self.header) - len(cells))) for line, cells in numbered)
            return
        for line, cells, lines in self._parsed(not self._quotes_are_text):
            is_doubtful = len(lines) > 1 and not self.options.quotes and self._are_rows(lines)
            if is_doubtful and ((len(lines) > 2 and len(self.header) > 1) or not self._shows_quoting):
                where = f"{self.path}, lines {line} to {line + len(lines) - 1}, are"
                bare = f"{len(lines)} rows with stray quote marks"
                raise self.options.doubt(where, "quotes", {"csv": "one row with a quoted cell", "text": bare})
            yield line, cells

    def rows(self, least: int) -> Iterator[tuple[str, list[str]]]:
        """Yields each row's place and its cells, of which there are at least `least`. An empty row has none."""
        width = len(self.header)
        for line, cells in self._cells():
            where = f"{self.path}, line {line},"
            if not any(map(str.strip, cells)) or (self.header_line and cells == self.header):  # Joined files repeat it.
                cells = []
            elif self.header_line and len(cells) == width > 1 and sorted(cells) == sorted(self.header):
                raise UserError(f"{where} is a header with another order of columns. Split the file there.")
            elif len(cells) < least or any(map(str.strip, cells[width:])):
                raise UserError(
                    f"{where} has {len(cells)} cell(s), and the table has {width} columns. "
                    "Put cells that hold the delimiter or a line break in quotes, add what is missing, or remove it."
                )
            yield where, cells
