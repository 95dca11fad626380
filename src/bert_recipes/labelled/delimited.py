"""Reads labelled tables, with a header or without."""

from collections.abc import Iterator
from pathlib import Path

from bert_recipes.errors import UserError
from bert_recipes.labelled.cells import NUMBER
from bert_recipes.labelled.columns import Columns, MissingColumns, Wanted, choose_columns, count_found
from bert_recipes.labelled.rows import NoRows, Sheet, pick
from bert_recipes.readers.headers import header_or_row, open_table
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.tables import Table


def labelled_table(path: Path, options: ReadOptions, wanted: Wanted) -> Table:
    return open_table(path, options, lambda cells: not wanted.by_position and count_found(cells, wanted)[0])


def cells_of(table: Table) -> Iterator[tuple[str, list[str]]]:
    """Yields each row's place and cells. Every named column must have a cell."""
    return table.rows(max(index + 1 for index, name in enumerate(table.header) if name.strip()))


def _by_content(table: Table, rows: list[list[str]], wanted: Wanted) -> Columns | None:
    """Returns the columns of a table whose first row is plainly data. The label is the one with the least text."""
    cells = zip(*(map(str.strip, row) for row in rows), strict=False)
    columns = {name: own for name, own in zip(table.header, cells, strict=False) if any(own)}
    first, numbers = next(iter(columns.items()))
    if len(columns) > 2 and all(map(str.isdigit, numbers)) and len({*numbers}) == len(numbers) > 3:
        del columns[first]  # Row numbers.
    label, *texts = sorted(columns, key=lambda name: sum(map(len, {*columns[name]})))
    labels = columns[label]
    is_number = NUMBER.fullmatch(labels[0]) and not all(map(NUMBER.fullmatch, rows[0]))
    is_data = table.options.header_line == 0 or labels[0] in ("", *labels[1:]) or is_number
    is_pair = len(texts) == 2 and all(any(" " in own or not own.isascii() for own in columns[name]) for name in texts)
    if wanted.usual:  # Of a task with columns of its own, only two texts and a score can be told by their content.
        is_clear = is_pair and bool(wanted.usual.seconds) and all(map(NUMBER.fullmatch, labels))
    else:
        is_clear = is_pair or len(texts) == 1
    return Columns(tuple(sorted(texts, key=int)), (label,)) if is_data and is_clear else None


def _without_names(table: Table, rows: list[list[str]], wanted: Wanted) -> Columns:
    if wanted.unlabelled and table.options.header_line == 0 and len(table.header) == 1:
        return Columns(("1",), ())
    if not wanted.unlabelled and (columns := _by_content(table, rows, wanted)):
        return columns
    listed = ", ".join(f"'{cell[:40]}'" for cell in rows[0])
    by_name, by_number = "text_column=NAME and label_column=NAME", "text_column=2 label_column=1"
    if wanted.unlabelled:
        by_name, by_number = f"{wanted.text_setting}NAME", f"{wanted.text_setting}1"
    finding = f"{table.path} begins with {listed}, which are not the usual column names."
    raise MissingColumns(f"{finding} Set {by_name}, or for a file with no header {by_number}.", listed)


def _check_first_row(table: Table, wanted: Wanted) -> None:
    """Raises if the first row of a table with no known header seems to be one, which lacks a wanted column."""
    first, *others = table.top
    if wanted.by_position and count_found(first, Wanted(unlabelled=wanted.unlabelled))[0]:
        as_data = table.options.setting("header_line", 0)
        raise UserError(f"{table.path} has a header, so give its columns by name. If it is data, set {as_data}.")
    recurs = any(cell and cell in row for row in others for cell in first)  # A label may be "quality" too.
    if not wanted.by_position and (wanted.named or (count_found(first, wanted)[1] and not recurs)):
        choose_columns(str(table.path), first, wanted)


def read_delimited(table: Table, wanted: Wanted) -> Sheet:
    is_guessed = table.options.header_line is None
    if is_guessed and not table.header_line and table.top:
        _check_first_row(table, wanted)
    keeps_empty = wanted.unlabelled and len(table.header) == 1  # Predictions must line up with such a file's rows.
    filled = [(where, row or [""]) for where, row in cells_of(table) if row or keeps_empty]
    while filled and filled[-1][1] == [""]:
        filled.pop()
    if not filled:
        raise NoRows(table.path)
    needs_label = not wanted.unlabelled and (wanted.usual is None or wanted.usual.labels)
    if wanted.by_position and (not wanted.text or (needs_label and not wanted.labels)):
        raise UserError(f"For {table.path}, which has no header, number both text_column and label_column.")
    names = [str(number + 1) for number in range(len(table.header))] if wanted.by_position else table.header
    if table.header_line or wanted.named:
        columns = choose_columns(str(table.path), names, wanted)
    else:
        columns = _without_names(table, [row for _, row in filled], wanted)
    rows = pick(((where, dict(zip(names, row, strict=False))) for where, row in filled), columns)
    name_is_a_label = any(row.labels[0] == name for name in columns.labels[:1] for row in rows)
    if is_guessed and table.header_line and not wanted.named and name_is_a_label:
        raise header_or_row(table.path, table.options, table.header_line)
    return Sheet(str(table.path), str(table), columns, rows, delimiter=table.delimiter)
