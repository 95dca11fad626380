"""Reads a row's label, labels or tags, each with its place in the file."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.labelled.cells import NUMBER, label_of, list_of, number_of
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.rows import Row, Sheet

Marked = tuple[str, str]  # A label, and where it stands.
_NO_VALUE = re.compile(r"#?n/a|#[a-z/0]+[!?]|[-?]|-?inf", re.IGNORECASE)  # With a spreadsheet's errors.
SEPARATORS = ",;|"
_YES = ("1", "true", "yes")
_NO = ("0", "false", "no")


def all_rows(sheets: Sequence[Sheet]) -> Iterator[tuple[Sheet, Row]]:
    return ((sheet, row) for sheet in sheets for row in sheet.rows)


@functools.cache
def _declared(names: tuple[str, ...]) -> tuple[dict[str, str], tuple[str, ...]]:
    """Returns the recipe's labels by how a cell would be read, and by number unless any of them is a number."""
    by_reading = {reading: name for name in names if (reading := label_of(name, "labels"))}
    return by_reading, () if any(map(NUMBER.fullmatch, by_reading)) else names


def _named(options: LabelledOptions, sheet: Sheet, label: str) -> str:
    """Returns the label's name. A number stands for one of the source's class names, or else of the recipe's."""
    declared, by_number = _declared(tuple(options.labels or ()))
    names = sheet.label_names or by_number
    label = names[int(label)] if label.isdecimal() and int(label) < len(names) else label
    return declared.get(label, label)


def one_label(options: LabelledOptions, sheet: Sheet, value: Any, where: str) -> Marked:
    where = getattr(value, "where", where)
    if isinstance(value, list) and len(value) == 1:  # Annotation tools store one class as a list too.
        (value,) = value
    if isinstance(value, str) and not sheet.label_names and value.strip() in (options.labels or ()):
        return value.strip(), where
    label = _named(options, sheet, label_of(value, where, sheet.decimal_comma))
    if not label or (_NO_VALUE.fullmatch(label) and label not in (*(options.labels or ()), *sheet.label_names)):
        unless = f" If '{label}' is a class, list all in labels=[...]." if label else ""
        raise UserError(f"{where} has no label. Give it one, or remove the row.{unless}")
    return label, where


def _flags(cells: list[Any], where: str, names: Sequence[str]) -> list[Marked]:
    flags = [label_of(cell, where).lower() for cell in cells]
    for name, flag in zip(names, flags, strict=True):
        if flag not in (*_YES, *_NO):
            raise UserError(f"{where} has '{flag}' for the label '{name}'. Write 0 or 1.")
    return [(name, where) for name, flag in zip(names, flags, strict=True) if flag in _YES]


def _as_declared(cell: Any, where: str, declared: list[str]) -> str:
    return cell.strip() if isinstance(cell, str) and cell.strip() in declared else label_of(cell, where)


def several_labels(options: LabelledOptions, sheets: Sequence[Sheet]) -> tuple[list[list[Marked]], list[str]]:
    """Returns each row's labels, and the names of all labels if the source or the recipe gives them."""
    declared = options.labels or sheets[0].label_names
    if len(names := sheets[0].columns.labels) > 1:
        return [_flags(row.labels, row.where, names) for _, row in all_rows(sheets)], [*names]
    marks = re.escape(options.label_separator) if options.label_separator else f"[{SEPARATORS}]"
    rows = [*all_rows(sheets)]
    lists = []
    for _, row in rows:
        cells = list_of(row.labels[0], of_labels=True)
        cells = re.split(marks, label_of(row.labels[0], row.where)) if cells is None else cells
        lists.append([_as_declared(cell, row.where, declared) for cell in cells if str(cell).strip()])
        if fractions := [cell for cell in lists[-1] if (number_of(cell) or 0) % 1 and cell not in declared]:
            raise UserError(f"{row.where} has the fraction {fractions[0]} among its labels. Write names, or 0 and 1.")
    width = len(lists[0])
    if width > 1 and all(len(cells) == width and {*map(str.lower, cells)} <= {*_YES, *_NO} for cells in lists):
        declared = declared or [*map(str, range(width))]
        if len(declared) != width:
            raise UserError(f"{sheets[0].name} has {width} flags a row, and labels has {len(declared)} names.")
        return [_flags(cells, row.where, declared) for (_, row), cells in zip(rows, lists, strict=True)], declared
    marked = [
        [one_label(options, sheet, cell, row.where) for cell in cells]
        for (sheet, row), cells in zip(rows, lists, strict=True)
    ]
    if bare := [row.where for (_, row), labels in zip(rows, marked, strict=True) if not labels]:
        notice(f"{len(bare):,} row(s) have none of the labels, and are learnt as such. {bare[0]} is the first.")
    return marked, declared


def items_of(value: Any) -> list[Any]:
    """Returns a sentence's words or tags, from a list or from a text with spaces between them."""
    listed = list_of(value)
    return str("" if value is None else value).split() if listed is None else listed


def word_tags(options: LabelledOptions, sheet: Sheet, row: Row) -> list[Marked]:
    words = len(items_of(row.texts[0]))
    tags = items_of(row.labels[0])
    if words != len(tags):
        raise UserError(f"{row.where} has {words} words and {len(tags)} tags. Give each word one tag.")
    return [one_label(options, sheet, tag, row.where) for tag in tags]
