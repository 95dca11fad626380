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
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _usual_width(rows: Rows) -> tuple[int, int]:
    """Returns how many rows have the commonest width above 1, and that width."""
    widths = Counter(len(row) for row in rows if len(row) > 1 and _filled(row))
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _delimiter(path: Path, options: ReadOptions, readings: dict[str, Rows]) -> str:
    """Returns the delimiter that gives the most rows the same width."""
    fits = {mark: _usual_width(rows)[0] for mark, rows in readings.items()}
    best = [mark for mark in readings if fits[mark] == max(fits.values())]
    if best == [";", ","] and not any(re.search(r"\D,|,\D", cell) for row in readings[";"] for cell in row):
        return ";"  # The commas are decimal ones.
    if len(best) > 1 and fits[best[0]] and best[0] != "\t":
        choices = " or ".join(options.setting("delimiter", name) for name, mark in DELIMITERS.items() if mark in best)
        raise UserError(f"{path} has no known header, and splits evenly in several ways. Set {choices}.")
    return best[0]


def _is_data(path: Path, options: ReadOptions, rows: Rows, line: int) -> bool:
    """Returns whether the line with the columns' names is only a row among others. It raises if that is unclear."""
    above = [row for row in rows[: line - 1] if _filled(row) == _filled(rows[line - 1])]
    below = {cell for row in rows[line:] for cell in enumerate(row) if cell[1].strip()}
    alike = sum(not below.isdisjoint(enumerate(row)) for row in above)
    as_header, as_row = (options.setting("header_line", number) for number in (line, 0))
    if len(above) > _MOST_TITLES and alike > len(above) / 2:
        return True
    if len(above) > _MOST_TITLES or alike:
        raise UserError(
            f"{path}, line {line}, is a header below titles, or a row of a table that has no header. "
            f"For the first, set {as_header}, and for the second {as_row}."
        )
    if above:
        notice(f"{path} is read from its header on line {line}. If the lines above are data, set {as_row}.")
    return False


def _header(readings: dict[str, Rows], is_header: Callable[[list[str]], bool], stated: int | None) -> tuple[int, str]:
    """Returns the line and the delimiter of the first header, or line 0. A title may be a column's name too."""
    found = [
        (line, -len(rows[line - 1]), mark)
        for mark, rows in readings.items()
        for line in ([stated] if stated else range(1, _LINES_ABOVE_HEADER + 1))
        if line <= len(rows) and is_header(rows[line - 1])
    ]
    found.sort(key=lambda own: own[:2])
    for line, _, mark in found:
        names, *below = filter(_filled, readings[mark][line - 1 :])
        if _filled(names) > 1 and (line == found[0][0] or sum(len(row) > 1 for row in below) > len(below) / 2):
            return line, mark
    return (found[0][0], found[0][2]) if found else (0, "")


def open_table(path: Path, options: ReadOptions, is_header: Callable[[list[str]], bool]) -> Table:
    """Returns the table. Unless the user states a line, its header is the first whose cells `is_header` accepts."""
    sampled = _SAMPLED_LINES + (options.header_line or 0)
    lines = []
    if is_spreadsheet(path):
        rows = [*itertools.islice(spreadsheet_rows(path, options), sampled)]
        readings = {",": [row + [""] * (max(map(len, rows)) - len(row)) for row in rows]}
    else:
        lines = [*itertools.islice(record_lines(path, options), sampled)]
        marks = [DELIMITERS[options.delimiter]] if options.delimiter else DELIMITERS.values()
        readings = {mark: [split_line(line, mark) for line in lines] for mark in marks}
    line, mark = (0, "") if options.header_line == 0 else _header(readings, is_header, options.header_line)
    if not line or (options.header_line is None and _is_data(path, options, readings[mark], line)):
        if "\t" in readings:  # A stray quote mark must not hide a tab.
            readings["\t"] = [own.rstrip("\n").split("\t") for own in lines]
        line = options.header_line or 0
        mark = _delimiter(path, options, {mark: rows[max(line - 1, 0) :] for mark, rows in readings.items()})
    rows = readings[mark]
    if line > len(rows) or (line and not _filled(rows[line - 1])):
        raise UserError(f"{path} has nothing on line {line}. Check {options.setting('header_line', line)}.")
    header = rows[line - 1] if line else [str(number + 1) for number in range(_usual_width(rows)[1])]
    is_spaced = all(f"{mark} " in own for own in lines[max(line - 1, 0) :][:3])
    return Table(path, options, header, line, mark if len(header) > 1 else NO_DELIMITER, is_spaced)
