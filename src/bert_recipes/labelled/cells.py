"""Turns the lists and objects that other tools put in a cell into plain texts and labels."""

from typing import Any

from bert_recipes.errors import UserError
from bert_recipes.labelled.rows import FASTTEXT, Row, Sheet, label_of, structure_of

_FLAGS = {"1": True, "true": True, "0": False, "false": False}


def unwrap_single_labels(rows: list[Row]) -> None:
    if all(len(row.labels[0]) == 1 for row in rows):
        for row in rows:
            row.labels = row.labels[0]


def _marked(flags: dict[str, Any], where: str) -> list[str]:
    for name, flag in flags.items():
        is_absent = flag is None and any(flags.values())  # Parquet gives each row all names.
        if not is_absent and label_of(flag, where) not in _FLAGS:
            raise UserError(f"{where} has '{flag}' for the label '{name}'. Write 0 or 1.")
    return [name for name, flag in flags.items() if _FLAGS.get(label_of(flag, where))]


def plain_labels(sheet: Sheet) -> None:
    """Reads spaCy's `{"BUG": 1.0, "QUESTION": 0.0}` as the labels that it marks, and drops fastText's prefix."""
    if len(sheet.columns.labels) != 1:
        return
    if all(isinstance(structure_of(row.labels[0]), dict) for row in sheet.rows):
        names = {name for row in sheet.rows for name in structure_of(row.labels[0])}
        otherwise = [f"not {name}" for name in names if len(names) == 1]
        for row in sheet.rows:
            row.labels = [_marked(structure_of(row.labels[0]), row.where) or otherwise]
        unwrap_single_labels(sheet.rows)
    elif all(isinstance(row.labels[0], str) and row.labels[0].startswith(FASTTEXT) for row in sheet.rows):
        for row in sheet.rows:
            row.labels = [[label.strip(" ,") for label in row.labels[0].split(FASTTEXT)[1:]]]
        unwrap_single_labels(sheet.rows)


def joined(cell: Any) -> Any:
    """Returns a list of sentences as one text, and any other cell as it is."""
    items = structure_of(cell) if isinstance(cell, str) and cell.lstrip()[:2] in ("['", '["') else cell
    is_text = isinstance(items, list) and all(isinstance(item, str) for item in items)
    return " ".join(map(str.strip, items)) if is_text else cell


def join_sentences(sheet: Sheet, also_labels: bool) -> None:
    """A column is joined only if all of its cells are lists, since a text may look like one. Tagged words are not."""
    has_tags = not also_labels and all(
        isinstance(row.texts[0], list)
        and [len(cell) for cell in row.labels if isinstance(cell, list)] == [len(row.texts[0])]
        for row in sheet.rows
    )
    for side in () if has_tags else ("texts", "labels")[: 1 + also_labels]:
        for column in range(len(getattr(sheet.columns, side))):
            cells = [getattr(row, side)[column] for row in sheet.rows]
            are_spelt = all(joined(cell) is not cell for cell in cells)
            for row, cell in zip(sheet.rows, cells, strict=True):
                if are_spelt or isinstance(cell, list):
                    getattr(row, side)[column] = joined(cell)
