"""Finds a table's header and its delimiter, and asks where the file allows two answers."""

import itertools
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.readers.decoding import record_lines
from bert_recipes.readers.options import DELIMITERS, ReadOptions
from bert_recipes.readers.spreadsheets import is_spreadsheet
from bert_recipes.readers.tables import Table, parsed_rows, split_line

Sample = dict[int, list[str]]  # A file's first rows that are not empty, by line number.
_NO_DELIMITER = "\x1f"
_SAMPLED_ROWS = 60
ROWS_SEARCHED = 20
_MOST_TITLES = 2  # Of the lines above the header that have as many cells as it has.


def _sample(path: Path, options: ReadOptions, delimiter: str) -> Sample:
    """If the quote marks at the top are not CSV's, no cell spans lines, so each line is split alone."""
    skipped = max((options.header_line or 0) - 1, 0)
    parsed = parsed_rows(path, options, delimiter, skipped, quoting=True)
    top = dict(itertools.islice(((line, own) for line, own, _ in parsed if own is None or _filled(own)), _SAMPLED_ROWS))
    if top and not is_spreadsheet(path) and (options.quotes == "text" or None in top.values()):
        lines = itertools.islice(enumerate(record_lines(path, options), 1), skipped, min(top) + _SAMPLED_ROWS)
        top = {line: split_line(text, delimiter) for line, text in lines}
    return {line: cells for line, cells in top.items() if cells and _filled(cells)}


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _usual_width(sample: Sample) -> tuple[float, int]:
    """Returns the share of the rows that have the commonest width above 1, and that width."""
    widths = Counter(len(cells) for cells in sample.values() if len(cells) > 1)
    return max(((count / len(sample), width) for width, count in widths.items()), default=(0, 1))


def _delimiter(path: Path, options: ReadOptions, samples: dict[str, Sample]) -> str:
    """Returns the delimiter that gives the most rows the same width. Tabs and decimal commas leave no doubt."""
    most = max(_usual_width(sample)[0] for sample in samples.values())
    best = [mark for mark, sample in samples.items() if _usual_width(sample)[0] == most]
    has_decimals = best == [";", ","] and not re.search(r"\D,|,\D", " ".join(map(" ".join, samples[";"].values())))
    if most and len(best) > 1 and best[0] != "\t" and not has_decimals:
        choices = " or ".join(options.setting("delimiter", name) for name, mark in DELIMITERS.items() if mark in best)
        raise UserError(f"{path} has no known header, and splits evenly in several ways. Set {choices}.")
    return best[0]


def _is_data(table: Table, sample: Sample) -> bool:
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


def _heads_several_columns(cells: list[str], sample: Sample) -> bool:
    """A title may be a column's name too, but it fills only the first cell."""
    return any(cells[1:]) and not any(map(str.isdigit, cells)) and _usual_width(sample)[0] >= 0.5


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
    _, width = _usual_width(samples[mark])
    line, first = next((row for row in samples[mark].items() if stated or len(row[1]) == width), (0, []))
    if stated and stated != line:
        raise UserError(f"{path} has no header on line {stated}. Check {options.setting('header_line', stated)}.")
    return _table(path, options, mark, line if stated or (stated is None and is_header(first)) else 0, first)


def _table(path: Path, options: ReadOptions, delimiter: str, header_line: int, first: list[str]) -> Table:
    return Table(path, options, delimiter if len(first) > 1 else _NO_DELIMITER, header_line, first)
