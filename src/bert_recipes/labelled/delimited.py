"""Reads labelled tables, with a header or without."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from bert_recipes.errors import UserError
from bert_recipes.labelled.cells import NUMBER
from bert_recipes.labelled.columns import Columns, MissingColumns, Wanted, choose_columns, count_found
from bert_recipes.labelled.rows import NoRows, Sheet, pick
from bert_recipes.readers.headers import open_table
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.tables import Table

_SAMPLED_ROWS = 200


def labelled_table(path: Path, options: ReadOptions, wanted: Wanted) -> Table:
    return open_table(path, options, lambda cells: not wanted.by_position and count_found(cells, wanted)[0])


def cells_of(table: Table) -> Iterator[tuple[str, list[str]]]:
    """Yields each row's place and cells. Every named column must have a cell."""
    return table.rows(max(index + 1 for index, name in enumerate(table.header) if name.strip()))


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
    if wanted.unlabelled and table.options.header_line == 0 and len(table.header) == 1:
        return Columns(("1",), ())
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
        table.options.header_line == 0
        or not label[0]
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


def _check_first_row(table: Table, rows: list[list[str]], wanted: Wanted) -> None:
    """Raises if the first row of a table with no known header seems to be one, which lacks a wanted column."""
    if wanted.by_position and count_found(rows[0], Wanted(unlabelled=wanted.unlabelled))[0]:
        raise UserError(
            f"{table.path} has a header, so give its columns by name and not by number. "
            f"If it is data, set {table.options.setting('header_line', 0)}."
        )
    recurs = any(cell and cell in row for row in rows[1:] for cell in rows[0])  # A label may be "quality" too.
    if not wanted.by_position and (wanted.named or (count_found(rows[0], wanted)[1] and not recurs)):
        choose_columns(str(table.path), rows[0], wanted)


def _check_header(table: Table, rows: list[list[str]], columns: Columns) -> None:
    """Raises if the label column's name is also one of its labels, since the header may then be a row."""
    for name in columns.labels[:1]:
        if any(row[table.header.index(name)] == name for row in rows):
            choices = [table.options.setting("header_line", line) for line in (table.header_line, 0)]
            raise UserError(
                f"{table.path}, line {table.header_line}, is a header, or a row with the label '{name}', which other "
                f"rows have. For the first, set {choices[0]}, and for the second {choices[1]}."
            )


def _numbered(table: Table, numbers: list[str], wanted: Wanted) -> Columns:
    if not wanted.text or not (wanted.labels or wanted.unlabelled or (wanted.usual and not wanted.usual.labels)):
        raise UserError(f"For {table.path}, which has no header, number both text_column and label_column.")
    return choose_columns(str(table.path), numbers, wanted)


def read_delimited(table: Table, wanted: Wanted) -> Sheet:
    is_guessed = table.options.header_line is None
    if is_guessed and not table.header_line:
        top = (row for _, row in table.unchecked_rows() if len(row) == len(table.header) and any(row))
        if first := [*itertools.islice(top, _SAMPLED_ROWS)]:
            _check_first_row(table, first, wanted)
    keeps_empty = wanted.unlabelled and len(table.header) == 1  # Predictions must line up with such a file's rows.
    filled = [(where, row or [""]) for where, row in cells_of(table) if row or keeps_empty]
    while filled and filled[-1][1] == [""]:
        filled.pop()
    if not filled:
        raise NoRows(table.path)
    rows = [row for _, row in filled]
    names = [str(number + 1) for number in range(len(table.header))] if wanted.by_position else table.header
    if wanted.by_position:
        columns = _numbered(table, names, wanted)
    elif table.header_line or wanted.named:
        columns = choose_columns(str(table.path), names, wanted)
    else:
        columns = _guess_columns(table, rows, wanted)
    if is_guessed and table.header_line and not wanted.named:
        _check_header(table, rows, columns)
    records = ((where, dict(zip(names, row, strict=False))) for where, row in filled)
    return Sheet(str(table.path), str(table), columns, pick(records, columns), delimiter=table.delimiter)
