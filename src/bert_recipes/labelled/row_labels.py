"""Reads a row's label, labels or tags, each with its place in the file.

Where labels can be read in two ways, the checks here raise an error that names the key which chooses.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.rows import FASTTEXT, NUMBER, Row, Sheet, label_of, list_of, number_of
from bert_recipes.labelled.spans import OUTSIDE, has_entities, parse_tag

LocatedLabel = tuple[str, str]  # A label, and where it stands.
_NO_VALUE = re.compile(r"#?n/a|#[a-z/0]+[!?]|[-?]|-?inf", re.IGNORECASE)  # With a spreadsheet's errors.
SEPARATORS = ",;|"
_YES = ("1", "true", "yes")
_NO = ("0", "false", "no")
_RARE = 0.1  # Of the rows.


def all_rows(sheets: Sequence[Sheet]) -> Iterator[tuple[Sheet, Row]]:
    return ((sheet, row) for sheet in sheets for row in sheet.rows)


@functools.cache
def _declared(names: tuple[str, ...]) -> tuple[dict[str, str], tuple[str, ...]]:
    """Returns the recipe's labels by how a cell would be read, and by number unless any of them is a number."""
    by_reading = {reading: name for name in names if (reading := label_of(name.removeprefix(FASTTEXT), "labels"))}
    return by_reading, () if any(map(NUMBER.fullmatch, by_reading)) else names


def _named(options: LabelledOptions, sheet: Sheet, label: str) -> str:
    """Returns the label's name. A number stands for one of the source's class names, or else of the recipe's."""
    declared, by_number = _declared(tuple(options.labels or ()))
    names = sheet.label_names or by_number
    label = names[int(label)] if label.isdecimal() and int(label) < len(names) else label
    return declared.get(label, label)


def one_label(options: LabelledOptions, sheet: Sheet, value: Any, where: str) -> LocatedLabel:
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


def _flags(cells: list[Any], where: str, names: Sequence[str]) -> list[LocatedLabel]:
    flags = [label_of(cell, where).lower() for cell in cells]
    for name, flag in zip(names, flags, strict=True):
        if flag not in (*_YES, *_NO):
            raise UserError(f"{where} has '{flag}' for the label '{name}'. Write 0 or 1.")
    return [(name, where) for name, flag in zip(names, flags, strict=True) if flag in _YES]


def _as_declared(cell: Any, where: str, declared: list[str]) -> str:
    return cell.strip() if isinstance(cell, str) and cell.strip() in declared else label_of(cell, where)


def several_labels(options: LabelledOptions, sheets: Sequence[Sheet]) -> tuple[list[list[LocatedLabel]], list[str]]:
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
    located = [
        [one_label(options, sheet, cell, row.where) for cell in cells]
        for (sheet, row), cells in zip(rows, lists, strict=True)
    ]
    if bare := [row.where for (_, row), labels in zip(rows, located, strict=True) if not labels]:
        notice(f"{len(bare):,} row(s) have none of the labels, and are learnt as such. {bare[0]} is the first.")
    return located, declared


def items_of(value: Any) -> list[Any]:
    """Returns a sentence's words or tags, from a list or from a text with spaces between them."""
    listed = list_of(value)
    return str("" if value is None else value).split() if listed is None else listed


def word_tags(options: LabelledOptions, sheet: Sheet, row: Row) -> list[LocatedLabel]:
    words = len(items_of(row.texts[0]))
    tags = items_of(row.labels[0])
    if words != len(tags):
        raise UserError(f"{row.where} has {words} words and {len(tags)} tags. Give each word one tag.")
    return [one_label(options, sheet, tag, row.where) for tag in tags]


def check_spellings_of_numbers(options: LabelledOptions, sheets: Sequence[Sheet], is_regression: bool) -> None:
    """Raises at two spellings of a number, such as 250.0 and 250.00, which may be two classes.

    In a table, 2.0 beside 2 is only how programs write a number.
    """
    first: dict[float | str, LocatedLabel] = {}
    for sheet, row in all_rows(sheets):
        for cell in row.labels[0] if isinstance(row.labels[0], list) else row.labels[:1]:
            label = cell.strip().removeprefix("+") if isinstance(cell, str) else ""
            number = number_of(label, sheet.decimal_comma)
            if number is None or label in (options.labels or ()) or (sheet.delimiter and is_regression):
                continue
            plain = label.removesuffix(".0").removesuffix(",0") if sheet.delimiter else label
            reading = number if is_regression else label_of(label, row.where, sheet.decimal_comma)
            other, where = first.setdefault(reading, (plain, row.where))
            if other != plain:
                raise UserError(
                    f"{row.where} has the label '{label}', and {where} has the same number spelt otherwise. "
                    "If they are two classes, list all in labels=[...]. "
                    "If not, spell them alike, or set problem_type=regression."
                )


def check_minus_one(train: list[LocatedLabel]) -> None:
    """Raises if the label -1 may mark a row without a label. It passes in a scale such as -1, 0 and 1."""
    counts = Counter(label for label, _ in train)
    others = sorted(counts.keys() - {"-1"})
    is_scale = any(label.startswith("-") for label in others) or (
        {*others} <= {"0", "1"} and (len(others) < 2 or counts["-1"] >= _RARE * len(train))
    )
    if counts["-1"] and not is_scale:
        where = next(where for label, where in train if label == "-1")
        listed = ",".join(others) if len(others) < 10 else "..."
        raise UserError(
            f"{where} has the label -1, which may mark a row without a label. To leave the {counts['-1']:,} such "
            f"row(s) out, set labels=[{listed}]. If it is a class, set labels=[-1,{listed}]."
        )


def tags_are_entities(options: LabelledOptions, names: list[str], train: list[LocatedLabel]) -> bool:
    """Returns whether the tags mark entities. `O` suggests so, but some sets of parts of speech have it too."""
    if options.tag_kind or not has_entities(names):
        return options.tag_kind == "entities"
    counts = Counter(label for label, _ in train)
    outside = sum(counts[name] for name in OUTSIDE)
    roles = [parse_tag(name) for name in names if name not in OUTSIDE]
    if all(roles) or any(role and role[0] == "B" and role[1] for role in roles) or outside > len(train) / 2:
        return True
    if outside < max(counts.values()):
        notice("O is not the commonest tag, so each word is scored. If the tags are entities, set tag_kind=entities.")
        return False
    raise UserError(
        f"The tags ({', '.join(names[:8])}) are entities with O between them, or classes of words such as parts of "
        "speech. For the first, set tag_kind=entities, and for the second tag_kind=words."
    )
