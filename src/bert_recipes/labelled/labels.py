"""The kind of problem that the labels pose, their names, and each row's target as numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.config.schema import Finetuning
from bert_recipes.console import notice
from bert_recipes.errors import UserError, suggest
from bert_recipes.labelled.cells import label_of, list_of, number_of
from bert_recipes.labelled.delimited import NUMBER
from bert_recipes.labelled.rows import Row, Sheet
from bert_recipes.labelled.spans import OUTSIDE, parse_tag

Marked = tuple[str, str]  # A label, and where it stands.
_NO_VALUE = re.compile(r"#?n/a|#[a-z/0]+[!?]|[-?]|-?inf", re.IGNORECASE)  # With a spreadsheet's errors.
_SEPARATORS = ",;|"
_YES, _NO = ("1", "true", "yes"), ("0", "false", "no")


@dataclass(frozen=True)
class Labels:
    problem: str  # single_label, multi_label, regression or tagging.
    names: list[str]
    targets: NDArray[Any]  # For all sheets end to end: an entry for each row, or in tagging for each word.


def _rows(sheets: Sequence[Sheet]) -> Iterator[tuple[Sheet, Row]]:
    return ((sheet, row) for sheet in sheets for row in sheet.rows)


def _named(recipe: Finetuning, sheet: Sheet, label: str) -> str:
    """Numbers stand for the source's class names, and for the recipe's unless those are numbers themselves."""
    declared = {label_of(name, "labels"): name for name in recipe.labels or []}
    names = sheet.label_names or ([] if any(map(NUMBER.fullmatch, declared)) else recipe.labels or [])
    label = names[int(label)] if label.isdecimal() and int(label) < len(names) else label
    return declared.get(label, label)


def _one(recipe: Finetuning, sheet: Sheet, value: Any, where: str) -> Marked:
    where = getattr(value, "where", where)
    label = _named(recipe, sheet, label_of(value, where, sheet.decimal_comma))
    if not label or (_NO_VALUE.fullmatch(label) and label not in (*(recipe.labels or ()), *sheet.label_names)):
        unless = f" If '{label}' is a class, list all in labels=[...]." if label else ""
        raise UserError(f"{where} has no label. Give it one, or remove the row.{unless}")
    return label, where


def _is_list(row: Row) -> bool:
    return list_of(row.labels[0], of_labels=True) is not None


def _guess_problem(recipe: Finetuning, train: Sheet) -> str:
    if len(train.columns.labels) > 1 or recipe.label_separator or all(map(_is_list, train.rows[:20])):
        return "multi_label"
    marked = [_one(recipe, train, row.labels[0], row.where) for row in train.rows]
    if recipe.labels or train.label_names:
        return "single_label"
    counts = Counter(label for label, _ in marked)
    numbers = {label: number_of(label, train.decimal_comma) for label in counts}
    words = [(label, where) for label, where in marked if numbers[label] is None]
    parts = {label: [part.strip() for part in re.split(f"[{_SEPARATORS}]", label)] for label in counts}
    uses = Counter(part for pieces in parts.values() for part in {*pieces})
    # Beside whole numbers, 8,20 may be two. A spreadsheet that writes semicolons and 3,8 does not write 3,80.
    is_spreadsheet = train.delimiter == ";" and not any(re.search(r",\d*0$", label) for label in counts)
    is_decimal = not words and (is_spreadsheet or all("," in str(row.labels[0]) for row in train.rows))
    for label, where in [] if is_decimal else marked:  # "a,b" beside "a" and "b,c".
        if len(parts[label]) > 1 and (not words or all(uses[part] > 1 for part in parts[label])):
            raise UserError(
                f"{where} has the label '{label}', which may be several. "
                "Set problem_type to multi_label, single_label or regression."
            )
    if words and len(words) < len(marked) / 10:
        raise UserError(
            f"{words[0][1]} has the label '{words[0][0]}', where the others are numbers. "
            "Mend it. If it is a class of its own, set problem_type=single_label."
        )
    if not words and any(number is not None and number % 1 for number in numbers.values()):
        return "regression"
    if len(counts) > max(len(marked) / 2, 20):
        raise UserError(
            f"{train.name} has {len(counts):,} different labels in {len(marked):,} rows, with {train.columns}. "
            "Check label_column, or set problem_type to regression, multi_label or single_label."
        )
    return "single_label"


def _spelling(label: str) -> str:
    return "".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".,;")


def _natural(label: str) -> tuple[Any, ...]:
    entity, number = parse_tag(label), number_of(label)
    return label not in OUTSIDE, number is None, number or 0, (entity and entity[1]) or label, label


def _name_classes(declared: list[str], train: list[Marked], others: list[Marked], tagging: bool) -> list[str]:
    """Sorted, unless the recipe or the source gives an order."""
    first: dict[str, str] = {}
    for label, where in (*train, *others):
        first.setdefault(label, where)
    spellings: dict[str, str] = {}
    for label in (label for label in first if label not in declared):
        if (other := spellings.setdefault(_spelling(label), label)) != label:
            raise UserError(
                f"{first[label]} has the label '{label}', and {first[other]} has '{other}'. "
                "Spell them alike. If they are two classes, list all in labels=[...]."
            )
    seen = {label for label, _ in train}
    if tagging:  # An entity type may happen to have no I- tag in training.
        kinds = {entity[1] for entity in map(parse_tag, seen) if entity}
        seen |= {label for label in first if (entity := parse_tag(label)) and entity[1] in kinds}
    for label in (label for label in first if label not in (declared or seen)):
        reason = "is not among labels" if declared else "no training row has"
        raise UserError(
            f"{first[label]} has the label '{label}', which {reason}. "
            f"{suggest(label, declared or seen, 'labels')[:300]} Mend the row, or list all in labels=[...]."
        )
    if unused := [label for label in declared if label not in seen]:
        notice(f"No training row has the label {', '.join(unused[:10])}, so it cannot be learnt.")
    counts = Counter(label for label, _ in train)
    if not tagging and len(train) > 30 * len(counts):
        for label in [label for label, count in counts.items() if count == 1][:3]:
            notice(f"{first[label]} is the only training row with the label '{label}'. Check that it is a class.")
    if len(seen) < 2:
        raise UserError(f"The training data has only the label '{next(iter(seen), '')}'. It needs two at least.")
    return declared or sorted(seen, key=_natural)


def _numbers(recipe: Finetuning, sheets: Sequence[Sheet]) -> Labels:
    values = []
    for sheet, row in _rows(sheets):
        label, where = _one(recipe, sheet, row.labels[0], row.where)
        if (number := number_of(label, sheet.decimal_comma or recipe.problem_type == "regression")) is None:
            raise UserError(f"{where} has the label '{label}', which is no number. Mend it, or check problem_type.")
        if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", label) and not sheet.decimal_comma:
            raise UserError(f"{where} has the label '{label}', whose comma may mark thousands. Write it without.")
        values.append(number)
    spread = float(np.std(values[: len(sheets[0].rows)]))
    if not spread:
        raise UserError(f"All labels in {sheets[0].name} are {values[0]:g}, so there is nothing to learn.")
    if not 0.05 < spread < 10:
        notice(f"The labels' standard deviation is {spread:.3g}. A model learns best if they are scaled to about 1.")
    name = sheets[0].columns.labels[0]
    return Labels("regression", ["score" if name.isdigit() else name], np.array(values, np.float32)[:, None])


def _flags(cells: list[Any], where: str, names: Sequence[str]) -> list[Marked]:
    flags = [label_of(cell, where).lower() for cell in cells]
    for name, flag in zip(names, flags, strict=True):
        if flag not in (*_YES, *_NO):
            raise UserError(f"{where} has '{flag}' for the label '{name}'. Write 0 or 1.")
    return [(name, where) for name, flag in zip(names, flags, strict=True) if flag in _YES]


def _several(recipe: Finetuning, sheets: Sequence[Sheet]) -> tuple[list[list[Marked]], list[str]]:
    """Each row's labels, and their names if the source gives them."""
    declared = recipe.labels or sheets[0].label_names
    if len(names := sheets[0].columns.labels) > 1:
        return [_flags(row.labels, row.where, names) for _, row in _rows(sheets)], [*names]
    marks, rows = re.escape(recipe.label_separator) if recipe.label_separator else f"[{_SEPARATORS}]", [*_rows(sheets)]
    lists = []
    for _, row in rows:
        cells = list_of(row.labels[0], of_labels=True)
        cells = re.split(marks, label_of(row.labels[0], row.where)) if cells is None else cells
        lists.append([label_of(cell, row.where) for cell in cells if str(cell).strip()])
        if fractions := [cell for cell in lists[-1] if (number_of(cell) or 0) % 1]:
            raise UserError(f"{row.where} has the fraction {fractions[0]} among its labels. Write names, or 0 and 1.")
    width = len(lists[0])
    if width > 1 and all(len(cells) == width and {*map(str.lower, cells)} <= {*_YES, *_NO} for cells in lists):
        declared = declared or [*map(str, range(width))]
        if len(declared) != width:
            raise UserError(f"{sheets[0].name} has {width} flags a row, and labels has {len(declared)} names.")
        return [_flags(cells, row.where, declared) for (_, row), cells in zip(rows, lists, strict=True)], declared
    marked = [
        [_one(recipe, sheet, cell, row.where) for cell in cells]
        for (sheet, row), cells in zip(rows, lists, strict=True)
    ]
    if bare := [row.where for (_, row), labels in zip(_rows(sheets), marked, strict=True) if not labels]:
        notice(f"{len(bare):,} row(s) have none of the labels, and are learnt as such. {bare[0]} is the first.")
    return marked, declared


def items_of(value: Any) -> list[Any]:
    """A sentence's words or tags."""
    listed = list_of(value)
    return str("" if value is None else value).split() if listed is None else listed


def _tags(recipe: Finetuning, sheet: Sheet, row: Row) -> list[Marked]:
    words, tags = len(items_of(row.texts[0])), items_of(row.labels[0])
    if words != len(tags):
        raise UserError(f"{row.where} has {words} words and {len(tags)} tags. Give each word one tag.")
    return [_one(recipe, sheet, tag, row.where) for tag in tags]


def number_labels(recipe: Finetuning, sheets: Sequence[Sheet], known: Sequence[str] = ()) -> Labels:
    """The first sheet is for training. `known` are the source model's labels, whose order is kept if they are these."""
    problem: str = "tagging" if recipe.task == "token_classification" else recipe.problem_type
    problem = _guess_problem(recipe, sheets[0]) if problem == "auto" else problem
    if problem == "regression":
        return _numbers(recipe, sheets)
    declared = recipe.labels or sheets[0].label_names
    if problem == "multi_label":
        rows, declared = _several(recipe, sheets)
    elif problem == "tagging":
        rows = [_tags(recipe, sheet, row) for sheet, row in _rows(sheets)]
    else:
        rows = [[_one(recipe, sheet, row.labels[0], row.where)] for sheet, row in _rows(sheets)]
    count = len(sheets[0].rows)
    train, others = ([label for row in part for label in row] for part in (rows[:count], rows[count:]))
    names = _name_classes(declared, train, others, problem == "tagging")
    names = [*known] if sorted(known) == sorted(names) and not recipe.labels else names
    number = {name: index for index, name in enumerate(names)}
    if problem != "multi_label":
        return Labels(problem, names, np.array([number[label] for label, _ in (*train, *others)], np.int64))
    targets = np.zeros((len(rows), len(names)), np.float32)
    for index, row in enumerate(rows):
        targets[index, [number[label] for label, _ in row]] = 1
    if (targets[:count] == targets[0]).all():
        raise UserError(f"All rows of {sheets[0].name} have the same labels. Check label_column.")
    return Labels(problem, names, targets)
