"""Finds a table's header and its delimiter, and asks where the file allows two answers."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.readers.decoding import record_lines
from bert_recipes.readers.options import DELIMITERS, ReadOptions
from bert_recipes.readers.spreadsheets import is_spreadsheet, spreadsheet_rows
from bert_recipes.readers.tables import NO_DELIMITER, Table

Rows = list[list[str]]
_SAMPLED_LINES = 200
_LINES_ABOVE_HEADER = 20
_MOST_TITLES = 2  # Of lines above the header that have as many cells as it has.


def split_line(line: str, delimiter: str) -> list[str]:
    line = line.replace("\0", "")[:100_000].rstrip("\n")
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return line.split("\t") if delimiter == "\t" and len(cells) <= line.count("\t") else cells  # A stray quote mark.


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _usual_width(rows: Rows) -> tuple[int, int]:
    """Returns how many rows have the commonest width above 1, and that width."""
    widths = Counter(len(row) for row in rows if len(row) > 1 and _filled(row))
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _delimiter(path: Path, options: ReadOptions, readings: dict[str, Rows]) -> str:
    """Returns the delimiter that gives the most rows the same width. Tabs and decimal commas leave no doubt."""
    most = max(_usual_width(rows)[0] for rows in readings.values())
    best = [mark for mark, rows in readings.items() if _usual_width(rows)[0] == most]
    has_decimals = best == [";", ","] and not re.search(r"\D,|,\D", " ".join(map(" ".join, readings[";"])))
    if most and len(best) > 1 and best[0] != "\t" and not has_decimals:
        choices = " or ".join(options.setting("delimiter", name) for name, mark in DELIMITERS.items() if mark in best)
        raise UserError(f"{path} has no known header, and splits evenly in several ways. Set {choices}.")
    return best[0]


def _heads_several_columns(row: list[str], rows: Rows) -> bool:
    return _filled(row) > 1 and not any(map(str.isdigit, row)) and _usual_width(rows)[0] >= sum(map(any, rows)) / 2


def header_or_row(path: Path, options: ReadOptions, line: int) -> UserError:
    return options.doubt(f"{path}, line {line}, is", "header_line", {line: "a header", 0: "a row like the others"})


def _is_data(path: Path, options: ReadOptions, rows: Rows, line: int) -> bool:
    """Returns whether the line with the columns' names is only a row among others. It raises if that is unclear."""
    above = [row for row in rows[: line - 1] if _filled(row) == _filled(rows[line - 1])]
    below = {cell for row in rows[line:] for cell in enumerate(row) if cell[1].strip()}
    alike = sum(not below.isdisjoint(enumerate(row)) for row in above)
    if len(above) > _MOST_TITLES and alike > len(above) / 2:
        return True
    if len(above) > _MOST_TITLES or alike:
        raise header_or_row(path, options, line)
    if above:
        notice(f"{path} is read below its line {line}. If that is no header, set {options.setting('header_line', 0)}.")
    return False


def open_table(path: Path, options: ReadOptions, is_header: Callable[[list[str]], bool]) -> Table:
    """Returns the table. Unless the user states a line, its header is one near the top that `is_header` accepts."""
    stated = options.header_line
    if is_spreadsheet(path):
        readings = {",": [*itertools.islice(spreadsheet_rows(path, options), _SAMPLED_LINES)]}
    else:
        lines = [*itertools.islice(record_lines(path, options), _SAMPLED_LINES)]
        marks = [DELIMITERS[options.delimiter]] if options.delimiter else DELIMITERS.values()
        readings = {mark: [split_line(line, mark) for line in lines] for mark in marks}
    found = [
        (_heads_several_columns(row, rows), -line, len(row), mark)  # A title may be a column's name too.
        for mark, rows in readings.items()
        for line, row in enumerate(rows[: stated or _LINES_ABOVE_HEADER], 1)
        if is_header(row) and stated in (line, None)
    ]
    line, mark = (-max(found)[1], max(found)[3]) if found else (0, "")
    if not line or (not stated and _is_data(path, options, readings[mark], line)):
        line, mark = stated or 0, _delimiter(path, options, readings)
    rows = readings[mark]
    if line and not any(map(_filled, rows[line - 1 : line])):
        raise UserError(f"{path} has no header on line {line}. Check {options.setting('header_line', line)}.")
    header = rows[line - 1] if line else [str(number + 1) for number in range(_usual_width(rows)[1])]
    top = [row for row in rows if _filled(row) and (len(row) == len(header) or is_spreadsheet(path))]
    return Table(path, options, header, line, mark if len(header) > 1 else NO_DELIMITER, top)
