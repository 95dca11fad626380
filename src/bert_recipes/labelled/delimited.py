"""Reads labelled tables, with a header or without."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bert_recipes.errors import UserError
from bert_recipes.labelled.cells import NUMBER
from bert_recipes.labelled.columns import Columns, MissingColumns, Wanted, choose_columns, count_found
from bert_recipes.labelled.rows import NoRows, Sheet, pick
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.tables import Table, open_table

_SCORES_CHECKED = 10  # A word further down gets a better message later, which names its row.


def labelled_table(path: Path, options: ReadOptions, wanted: Wanted) -> Table:
    table = open_table(path, options, lambda cells: not wanted.by_position and count_found(cells, wanted)[0])
    usual = replace(wanted, text=None, pair=None, labels=())
    if wanted.by_position and options.header_line is None and count_found(table.first, usual)[0]:
        as_data = options.setting("header_line", 0)
        raise UserError(f"{path} has a header, so give its columns by name. If it is data, set {as_data}.")
    return table


def cells_of(table: Table) -> Iterator[tuple[str, list[str]]]:
    """Yields each row's place and cells. Every named column must have a cell."""
    return table.rows(max((index + 1 for index, name in enumerate(table.header) if name.strip()), default=0))


def _by_content(table: Table, wanted: Wanted) -> Columns | None:
    """Returns the columns of a table whose first row is plainly data. The label is the one with the least text."""
    rows = (tuple(map(str.strip, cells)) for _, cells in table.rows(0) if len(cells) >= len(table.first))
    cells = zip(*dict.fromkeys(rows), strict=False)  # A header that joined files repeat must count once.
    columns = {name: own for name, own in zip(table.numbers, cells, strict=False) if any(own)}
    first, numbers = next(iter(columns.items()))
    if len(columns) > 2 and all(map(str.isdigit, numbers)) and len({*numbers}) == len(numbers) > 3:
        del columns[first]  # Row numbers.
    label, *texts = sorted(columns, key=lambda name: sum(map(len, {*columns[name]})))
    first_label, *labels = columns[label]
    first_texts = [columns[name][0] for name in texts]
    are_names = count_found(first_texts, wanted)[1] or all(map(NUMBER.fullmatch, first_texts))
    are_scores = bool(NUMBER.fullmatch(first_label)) and all(map(NUMBER.fullmatch, labels[:_SCORES_CHECKED]))
    is_data = table.options.header_line == 0 or (not are_names and (are_scores or first_label in labels))
    is_pair = len(texts) == 2 and all(any(" " in own or not own.isascii() for own in columns[name]) for name in texts)
    if wanted.usual and not (is_pair and wanted.usual.seconds and are_scores):
        return None  # Of a task with columns of its own, only two texts and a score can be told by their content.
    return Columns(tuple(sorted(texts, key=int)), (label,)) if is_data and (is_pair or len(texts) == 1) else None


def _columns(table: Table, wanted: Wanted) -> Columns:
    if wanted.by_position:
        needs_label = not wanted.unlabelled and (wanted.usual is None or wanted.usual.labels)
        if not wanted.text or (needs_label and not wanted.labels):
            raise UserError(f"For {table.path}, which has no header, number both text_column and label_column.")
        return choose_columns(str(table.path), table.numbers, wanted)
    if table.header_line:
        return choose_columns(str(table.path), table.header, wanted)
    if not wanted.named and wanted.unlabelled and table.options.header_line == 0 and len(table.header) == 1:
        return Columns(("1",), ())
    if not (wanted.named or wanted.unlabelled) and (columns := _by_content(table, wanted)):
        return columns
    numbers = f"{wanted.text_setting}1" + ("" if wanted.unlabelled else " label_column=2")
    try:  # This names the columns that the first row lacks as a header.
        choose_columns(str(table.path), [" ".join(cell.split())[:40] for cell in table.first], wanted)
    except MissingColumns as error:
        raise MissingColumns(f"{error} If it has no header, number them, as in {numbers}.", error.listed) from None
    as_header = table.options.setting("header_line", "N")
    raise UserError(f"{table.path} is read with no header. Number its columns, as in {numbers}, or set {as_header}.")


def read_delimited(table: Table, wanted: Wanted) -> Sheet:
    if not table.first:
        raise NoRows(table.path)
    columns = _columns(table, wanted)
    keeps_empty = wanted.unlabelled and len(table.header) == 1  # Predictions must line up with such a file's rows.
    filled = [(where, row or [""]) for where, row in cells_of(table) if row or keeps_empty]
    while filled and filled[-1][1] == [""]:
        filled.pop()
    names = table.numbers if wanted.by_position else table.header
    rows = pick(((where, dict(zip(names, row, strict=False))) for where, row in filled), columns)
    if not wanted.named and any(row.labels[0] == name for name in columns.labels[:1] for row in rows):
        table.require_stated_header()  # Its name for the label is a label too.
    return Sheet(str(table.path), str(table), columns, rows, delimiter=table.delimiter)
