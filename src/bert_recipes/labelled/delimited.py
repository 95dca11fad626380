"""Reads labelled CSV and TSV files, with a header or without."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import Columns, MissingColumns, Wanted, choose_columns, count_found
from bert_recipes.labelled.rows import NoRows, Sheet, pick
from bert_recipes.readers.decoding import record_lines
from bert_recipes.readers.tables import DELIMITERS, LINES_ABOVE_HEADER, NO_DELIMITER, Table, split_line, with_quoting

NUMBER = re.compile(r"\s*[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_SAMPLED_LINES = 200


def _top(path: Path, encoding: str) -> list[str]:
    return list(itertools.islice(record_lines(path, encoding), _SAMPLED_LINES))


def table_with_header(path: Path, encoding: str, wanted: Wanted) -> Table | None:
    """Returns the table whose header is the first line that names all the wanted columns, or None."""
    for number, line in enumerate(_top(path, encoding)[:LINES_ABOVE_HEADER], 1):
        for mark in DELIMITERS:
            if count_found(cells := split_line(line, mark), wanted)[0]:
                others = [other for other in DELIMITERS if len(split_line(line, other)) > 1]
                if len(cells) > 1 or not others:
                    return with_quoting(Table(path, encoding, cells, number, mark if others else NO_DELIMITER))
    return None


def _bare_table(path: Path, encoding: str) -> Table:
    """Returns a table with numbered columns, split by the delimiter that gives the most lines the same width."""
    lines = [line for line in _top(path, encoding) if line.strip(" \n" + "".join(DELIMITERS))]

    def fit(mark: str) -> tuple[int, int]:
        widths = Counter(line.count(mark) + 1 if mark == "\t" else len(split_line(line, mark)) for line in lines)
        return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 1))

    mark = max(DELIMITERS, key=lambda mark: fit(mark)[0])
    header = [str(number + 1) for number in range(fit(mark)[1])]
    return with_quoting(Table(path, encoding, header, 0, mark if len(header) > 1 else NO_DELIMITER))


def cells_of(table: Table) -> Iterator[tuple[str, list[str]]]:
    """Yields each row's place and cells. An empty row, or a repeated header, has no cells."""
    width = len(table.header)
    least = max(index + 1 for index, name in enumerate(table.header) if name.strip())
    for line, row in table.rows():
        where = f"{table.path}, line {line},"
        if not any(map(str.strip, row)) or (table.header_line and row == table.header):  # Joined files repeat it.
            yield where, []
        elif len(row) < least or any(map(str.strip, row[width:])):
            raise UserError(
                f"{where} has {len(row)} cell(s), and the table has {width} columns. "
                "Put cells that hold the delimiter or a line break in quotes, fill in what is missing, or remove it."
            )
        else:
            yield where, row


def _guess_columns(table: Table, rows: list[list[str]], wanted: Wanted) -> Columns:
    """Guesses the columns from their content. It raises if the first line could be a header with unusual names."""
    columns = {name: [row[index].strip() for row in rows] for index, name in enumerate(table.header)}
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    for name, cells in list(columns.items())[:1]:
        if len(columns) > 2 and all(map(str.isdigit, cells)) and len({*cells}) == len(cells) > 3:
            del columns[name]  # Row numbers.
    by_size = sorted(columns, key=lambda name: sum(map(len, {*columns[name]})))
    first_line = ", ".join(f"'{cell[:40]}'" for cell in rows[0])
    ask = MissingColumns(
        f"{table.path} begins with {first_line}, which are not the usual column names. If that is its header, set "
        "text_column=NAME and label_column=NAME. If it has none, number them, as in text_column=2 label_column=1.",
        first_line,
    )
    if wanted.unlabelled:
        raise UserError(
            f"{table.path} begins with {first_line}, which is no usual name for a column of texts. "
            f"Set {wanted.text_setting}NAME, or for a file with no header {wanted.text_setting}1."
        )
    if len(columns) not in (2, 3):
        raise ask
    label = columns[by_size[0]]
    texts = sorted(by_size[1:], key=int)
    is_text = [any(" " in cell or not cell.isascii() for cell in columns[name]) for name in texts]
    is_data = (
        not label[0]
        or label[0] in label[1:]
        or (NUMBER.fullmatch(label[0]) and not all(map(NUMBER.fullmatch, rows[0])))
    )
    # Of a task with columns of its own, only two texts and a score can be told by their content.
    is_scored = len(texts) == 2 and all(map(NUMBER.fullmatch, label))
    if wanted.usual and not (is_scored and wanted.usual.seconds):
        raise ask
    if not is_data or (len(texts) > 1 and not all(is_text)):
        raise ask
    return Columns(tuple(texts), (by_size[0],))


def _recurs(path: Path, encoding: str, table: Table, names: list[str]) -> bool:
    """Returns whether a name is in several rows. A label such as "quality" is also a column's usual name."""
    rows = [split_line(line, table.delimiter) for line in _top(path, encoding)]
    return any(sum(name in row for row in rows) > 1 for name in names if name)


def _rows_of(table: Table, keep_empty: bool) -> list[tuple[str, list[str]]]:
    """Returns the rows. `keep_empty` is for a file of texts alone, whose predictions must line up with its rows."""
    rows = [(where, row or [""]) for where, row in cells_of(table) if row or keep_empty]
    while rows and rows[-1][1] == [""]:
        rows.pop()
    return rows


def read_delimited(path: Path, encoding: str, wanted: Wanted) -> Sheet:
    table = (not wanted.by_position and table_with_header(path, encoding, wanted)) or _bare_table(path, encoding)
    if not table.header_line and not wanted.by_position:  # A header that lacks a column is no data.
        for line in _top(path, encoding)[:LINES_ABOVE_HEADER]:
            names = split_line(line, table.delimiter)
            if len(names) == len(table.header) and any(names):
                if wanted.named or (count_found(names, wanted)[1] and not _recurs(path, encoding, table, names)):
                    choose_columns(str(path), names, wanted)
                break
    filled = _rows_of(table, keep_empty=wanted.unlabelled and len(table.header) == 1)
    if wanted.by_position and filled and count_found(filled[0][1], Wanted(unlabelled=wanted.unlabelled))[0]:
        raise UserError(f"{filled[0][0]} is a header, so give its columns by name and not by number.")
    if not filled:
        raise NoRows(path)
    if table.header_line or wanted.by_position:
        columns = _numbered(table, wanted) if wanted.by_position else choose_columns(str(path), table.header, wanted)
    else:
        columns = _guess_columns(table, [row for _, row in filled], wanted)
    records = ((where, dict(zip(table.header, row, strict=False))) for where, row in filled)
    return Sheet(str(path), str(table), columns, pick(records, columns), delimiter=table.delimiter)


def _numbered(table: Table, wanted: Wanted) -> Columns:
    if not wanted.text or not (wanted.labels or wanted.unlabelled or (wanted.usual and not wanted.usual.labels)):
        raise UserError(f"For {table.path}, which has no header, number both text_column and label_column.")
    return choose_columns(str(table.path), table.header, wanted)
