"""Reads CSV, TSV and .xlsx tables, for corpora, labelled data and prediction alike.

`open_table` finds the header and the delimiter, and `Table.rows` gives the rows. Where a file can be read in two ways,
they raise an error that names the setting which chooses.
"""

import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bert_recipes.console import notice
from bert_recipes.errors import UserError, suggest
from bert_recipes.readers.decoding import LONGEST_RECORD, record_lines, too_long, unreadable
from bert_recipes.readers.options import DELIMITERS, ReadOptions

Parsed = tuple[int, list[str] | None, list[str]]
TopRows = dict[int, list[str]]  # A file's first rows that are not empty, by line number.
_NO_DELIMITER = "\x1f"
_SAMPLED_ROWS = 60
ROWS_SEARCHED = 20
_MOST_TITLES = 2  # Of the lines above the header that have as many cells as it has.


def is_spreadsheet(path: Path) -> bool:
    return path.suffix.lower() == ".xlsx"


def _chosen_sheet(path: Path, names: list[str], filled: list[str], options: ReadOptions) -> str:
    if options.sheet and options.sheet not in names:
        raise UserError(f"{path} has no sheet '{options.sheet}'. {suggest(options.sheet, names, 'sheets')}")
    if not options.sheet and len(filled) > 1:
        raise UserError(f"{path} has the sheets {', '.join(filled)}. Name one with {options.setting('sheet', 'NAME')}.")
    return options.sheet or (filled or names)[0]


def spreadsheet_rows(path: Path, options: ReadOptions) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's number and its cells as text, for empty rows too. A formula gives its saved value."""
    import openpyxl
    from openpyxl.utils.escape import unescape

    try:
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for sheet in book:
                sheet.reset_dimensions()  # Some programs store too small a size, which would hide rows.
            filled = [sheet.title for sheet in book if sheet.sheet_state == "visible" and any(map(any, sheet.values))]
            for number, row in enumerate(book[_chosen_sheet(path, book.sheetnames, filled, options)].values, 1):
                yield number, ["" if cell is None else unescape(str(cell)) for cell in row]
    except UserError:
        raise
    except Exception as error:  # The archive, the XML parser and openpyxl each raise their own kinds.
        raise unreadable(path, error) from None


def parsed_rows(path: Path, options: ReadOptions, delimiter: str, skipped: int, quoting: bool) -> Iterator[Parsed]:
    """Yields each row's line number, its cells and its lines. The cells are None if its quote marks are not CSV's."""
    if is_spreadsheet(path):
        yield from ((line, cells, []) for line, cells in spreadsheet_rows(path, options) if line > skipped)
        return
    lines: list[str] = []

    def noted_lines() -> Iterator[str]:
        for text in itertools.islice(record_lines(path, options), skipped, None):
            lines.append(text)
            yield text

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
    line = line[:100_000].rstrip("\n")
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
        """Whether quote marks are text, by the whole file. Spreadsheets quote TSV cells, and most scripts do not."""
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

    def rows(self, least: int, keeps_header: bool = False) -> Iterator[tuple[str, list[str]]]:
        """Yields each row's place and its cells, of which there are at least `least`. An empty row has none.

        Nor has a row that repeats the header, as joined files do, unless `keeps_header`.
        """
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
            drops_header = self.header_line and not keeps_header
            if not any(map(str.strip, cells)) or (drops_header and cells == self.first):
                cells = []
            elif drops_header and len(cells) == width and sorted(cells) == sorted(self.first):
                raise UserError(f"{where} is a header with another order of columns. Split the file there.")
            elif len(cells) < least or any(map(str.strip, cells[width:])):
                raise UserError(
                    f"{where} has {len(cells)} cell(s), and the table has {width} columns. "
                    "Put cells that hold the delimiter or a line break in quotes, add what is missing, or remove it."
                )
            yield where, cells


def _sample(path: Path, options: ReadOptions, delimiter: str) -> TopRows:
    """Returns the top rows as `delimiter` splits them. If their quote marks are not CSV's, each line is a row."""
    skipped = max((options.header_line or 0) - 1, 0)
    parsed = parsed_rows(path, options, delimiter, skipped, quoting=True)
    top = dict(itertools.islice(((line, row) for line, row, _ in parsed if row is None or _filled(row)), _SAMPLED_ROWS))
    if top and not is_spreadsheet(path) and (options.quotes == "text" or None in top.values()):
        lines = itertools.islice(enumerate(record_lines(path, options), 1), skipped, min(top) + _SAMPLED_ROWS)
        top = {line: split_line(text, delimiter) for line, text in lines}
    return {line: cells for line, cells in top.items() if cells and _filled(cells)}


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _commonest_width(sample: TopRows) -> tuple[float, int]:
    """Returns the share of the rows that have the commonest width above 1, and that width."""
    widths = Counter(len(cells) for cells in sample.values() if len(cells) > 1)
    return max(((count / len(sample), width) for width, count in widths.items()), default=(0, 1))


def _delimiter(path: Path, options: ReadOptions, samples: dict[str, TopRows]) -> str:
    """Returns the delimiter that gives the most rows the same width. Tabs and decimal commas leave no doubt."""
    most = max(_commonest_width(sample)[0] for sample in samples.values())
    best = [mark for mark, sample in samples.items() if _commonest_width(sample)[0] == most]
    has_decimals = best == [";", ","] and not re.search(r"\D,|,\D", " ".join(map(" ".join, samples[";"].values())))
    if most and len(best) > 1 and best[0] != "\t" and not has_decimals:
        choices = " or ".join(options.setting("delimiter", name) for name, mark in DELIMITERS.items() if mark in best)
        raise UserError(f"{path} has no known header, and splits evenly in several ways. Set {choices}.")
    return best[0]


def _is_data(table: Table, sample: TopRows) -> bool:
    """Returns whether the line with the columns' names is only a row among others. It raises if that is unclear."""
    line = table.header_line
    above = [cells for number, cells in sample.items() if number < line and _filled(cells) == _filled(table.first)]
    below = {cell for number, cells in sample.items() if number > line for cell in enumerate(cells) if cell[1].strip()}
    alike = sum(not below.isdisjoint(enumerate(cells)) for cells in above)
    if alike > _MOST_TITLES:
        return True
    if alike > len(above) / 4 or (len(above) > _MOST_TITLES and line - 1 in sample):
        table.require_stated_header()
    if above:
        as_data = table.options.setting("header_line", 0)
        notice(f"{table.path} is read below its line {line}. If that is no header, set {as_data}.")
    return False


def _heads_several_columns(cells: list[str], sample: TopRows) -> bool:
    """Returns whether the cells span the table. A title may be a column's name too, but fills only the first cell."""
    return any(cells[1:]) and not any(map(str.isdigit, cells)) and _commonest_width(sample)[0] >= 0.5


def open_table(path: Path, options: ReadOptions, is_header: Callable[[list[str]], bool]) -> Table:
    """Returns the table. Unless the user states a line, its header is one near the top that `is_header` accepts."""
    marks = [DELIMITERS[options.delimiter]] if options.delimiter else DELIMITERS.values()
    samples = {mark: _sample(path, options, mark) for mark in ([","] if is_spreadsheet(path) else marks)}
    stated = options.header_line
    found = [
        (not _heads_several_columns(cells, sample), line, -len(cells), mark)
        for mark, sample in samples.items()
        for line, cells in itertools.islice(sample.items(), ROWS_SEARCHED)
        if stated in (line, None) and is_header(cells)
    ]
    if found:
        _, line, _, mark = min(found)
        table = _table(path, options, mark, line, samples[mark][line])
        if not _is_data(table, samples[mark]):
            return table
    mark = _delimiter(path, options, samples)
    _, width = _commonest_width(samples[mark])
    line, first = next((row for row in samples[mark].items() if stated or len(row[1]) == width), (0, []))
    if stated and stated != line:
        raise UserError(f"{path} has no header on line {stated}. Check {options.setting('header_line', stated)}.")
    return _table(path, options, mark, line if stated or (stated is None and is_header(first)) else 0, first)


def _table(path: Path, options: ReadOptions, delimiter: str, header_line: int, first: list[str]) -> Table:
    return Table(path, options, delimiter if len(first) > 1 else _NO_DELIMITER, header_line, first)
