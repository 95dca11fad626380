"""Reads labelled tables, which have an example in each row, with a header or without."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import Columns, ColumnSpec, MissingColumns, choose_columns, count_found
from bert_recipes.labelled.rows import FASTTEXT, NUMBER, NoRows, Sheet, pick, verdict_columns
from bert_recipes.readers.files import file_kind
from bert_recipes.readers.options import ReadOptions
from bert_recipes.readers.tables import Table, open_table
from bert_recipes.tokenization.word_breaks import word_spans

_SCORES_CHECKED = 10  # A word further down gets a better message later, which names its row.
_LONGEST_NAME = 4  # In words.


def labelled_table(path: Path, options: ReadOptions, spec: ColumnSpec) -> Table:
    table = open_table(path, options, lambda cells: not spec.by_position and count_found(cells, spec)[0])
    unnamed = replace(spec, text=None, pair=None, labels=())
    if spec.by_position and options.header_line is None and count_found(table.first, unnamed)[0]:
        as_data = options.setting("header_line", 0)
        raise UserError(f"{path} has a header, so give its columns by name. If it is data, set {as_data}.")
    return table


def cells_of(table: Table, keeps_header: bool = False) -> Iterator[tuple[str, list[str]]]:
    """Yields each row's place and cells. Every named column must have a cell."""
    least = max((index + 1 for index, name in enumerate(table.header) if name.strip()), default=0)
    return table.rows(least, keeps_header)


def _by_content(table: Table, spec: ColumnSpec) -> Columns | None:
    """Returns the columns of a table whose first row is plainly data. The label is the one with the least text."""
    rows = (tuple(map(str.strip, cells)) for _, cells in table.rows(0) if len(cells) >= len(table.first))
    cells = zip(*dict.fromkeys(rows), strict=False)  # A header that joined files repeat must count once.
    columns = {name: column for name, column in zip(table.numbers, cells, strict=False) if any(column)}
    first, numbers = next(iter(columns.items()))
    if len(columns) > 2 and all(map(str.isdigit, numbers)) and len({*numbers}) == len(numbers) > 3:
        del columns[first]  # Row numbers.
    label, *texts = sorted(columns, key=lambda name: sum(map(len, {*columns[name]})))
    if marked := [name for name in columns if all(cell.startswith(FASTTEXT) for cell in columns[name])]:
        label, texts = marked[0], [name for name in columns if name != marked[0]]
    first_label, *labels = columns[label]
    first_texts = [columns[name][0] for name in texts]
    are_names = count_found(first_texts, spec)[1] or all(map(NUMBER.fullmatch, first_texts))
    are_scores = bool(NUMBER.fullmatch(first_label)) and all(map(NUMBER.fullmatch, labels[:_SCORES_CHECKED]))
    is_data = table.options.header_line == 0 or (
        not are_names and (are_scores or bool(marked) or first_label in labels)
    )
    prose = [name for name in columns if any(" " in cell or not cell.isascii() for cell in columns[name])]
    is_pair = len(texts) == 2 and {*texts} <= {*prose}
    if spec.defaults and not spec.defaults.labels and len(prose) == len(columns) > 1:
        # A query, its positive and its negatives, as in MS MARCO. A header has no sentence, and queries are short.
        has_sentence = any(len(word_spans(cell)) > _LONGEST_NAME for cell in table.first)
        sizes = [sum(map(len, columns[name])) for name in prose]
        is_data = (table.options.header_line == 0 or has_sentence) and sizes[0] == min(sizes)
        is_table = table.delimiter == "\t" or table.options.delimiter or file_kind(table.path) == "table"
        return Columns(tuple(prose[:2]), tuple(prose[2:])) if is_data and is_table else None
    if spec.defaults and not (is_pair and spec.defaults.seconds and are_scores):
        return None  # Of a task with columns of its own, only two texts and a score can be told by their content.
    return Columns(tuple(sorted(texts, key=int)), (label,)) if is_data and (is_pair or len(texts) == 1) else None


def _by_number(spec: ColumnSpec, width: int) -> str:
    """Returns the settings that number a task's columns in their usual order."""
    settings = [spec.text_setting]
    if spec.defaults and spec.defaults.seconds:
        settings.append(spec.text_setting.replace("text_", "text_pair_"))
    if not spec.unlabelled and (width > len(settings) or not spec.defaults or spec.defaults.labels):
        settings.append("label_column=")
    return " ".join(f"{setting}{number}" for number, setting in enumerate(settings, 1))


def _columns(table: Table, spec: ColumnSpec) -> Columns:
    if spec.by_position:
        needs_label = not spec.unlabelled and (spec.defaults is None or spec.defaults.labels)
        needs_pair = spec.defaults and spec.defaults.seconds
        if not spec.text or (needs_label and not spec.labels) or (needs_pair and not spec.pair):
            numbers = _by_number(spec, len(table.first))
            raise UserError(f"For {table.path}, which has no header, number all of its columns, as in {numbers}.")
        return choose_columns(str(table.path), table.numbers, spec)
    if table.header_line:
        return choose_columns(str(table.path), table.header, spec)
    if not spec.named and spec.unlabelled and table.options.header_line == 0 and len(table.header) == 1:
        return Columns(("1",), ())
    if not (spec.named or spec.unlabelled) and (columns := _by_content(table, spec)):
        return columns
    numbers = _by_number(spec, len(table.first))
    try:  # This names the columns that the first row lacks as a header.
        choose_columns(str(table.path), [" ".join(cell.split())[:40] for cell in table.first], spec)
    except MissingColumns as error:
        raise MissingColumns(f"{error} If it has no header, number them, as in {numbers}.", error.listed) from None
    as_header = table.options.setting("header_line", "N")
    raise UserError(f"{table.path} is read with no header. Number its columns, as in {numbers}, or set {as_header}.")


def read_delimited(table: Table, spec: ColumnSpec) -> Sheet:
    if not table.first:
        raise NoRows(table.path)
    columns = _columns(table, spec)
    keeps_empty = spec.unlabelled and len(table.header) == 1  # Predictions must line up with such a file's rows.
    filled = [(where, row or [""]) for where, row in cells_of(table, keeps_empty) if row or keeps_empty]
    while filled and filled[-1][1] == [""]:
        filled.pop()
    names = table.numbers if spec.by_position else table.header
    records = [(where, dict(zip(names, row, strict=False))) for where, row in filled]
    rows = pick(records, columns)
    if not spec.named and any(row.labels[0] == name for name in columns.labels[:1] for row in rows):
        table.require_stated_header()  # Its name for the label is a label too.
    verdicts = verdict_columns(records, columns) if spec.defaults else []
    return Sheet(str(table.path), str(table), columns, rows, delimiter=table.delimiter, verdicts=verdicts)
