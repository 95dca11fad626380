"""Works out the kind of problem that the labels pose, their names, and each row's target as numbers.

`number_labels` does so for training, and `number_by` for a model whose labels are fixed.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.console import notice
from bert_recipes.errors import UserError, suggest
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.row_labels import (
    SEPARATORS,
    LocatedLabel,
    all_rows,
    check_minus_one,
    check_spellings_of_numbers,
    items_of,
    one_label,
    several_labels,
    tags_are_entities,
    word_tags,
)
from bert_recipes.labelled.rows import FASTTEXT, Row, Sheet, list_of, number_of
from bert_recipes.labelled.spans import OUTSIDE, parse_tag


@dataclass(frozen=True)
class FileWords:
    """A file's tagged words, beside those that a tagger finds. A place is a start and an end in all texts together."""

    tags: NDArray[np.int64]
    places: NDArray[np.int64]
    rows: NDArray[np.int64]
    found_at: NDArray[np.int64]  # The number of the found word that each begins in.
    found_places: NDArray[np.int64]
    found_rows: NDArray[np.int64]


@dataclass(frozen=True)
class Labels:
    problem: str  # single_label, multi_label, regression or tagging.
    names: list[str]
    targets: NDArray[Any]  # For all sheets end to end: an entry for each row, or in tagging for each word.
    are_entities: bool = False  # Whether tags mark spans, which are then scored whole.
    file_words: FileWords | None = None  # It is set once the targets are those of a tagger's own words.


def _is_list(row: Row) -> bool:
    return list_of(row.labels[0], of_labels=True) is not None


def _guess_problem(options: LabelledOptions, train: Sheet) -> str:
    if len(train.columns.labels) > 1 or options.label_separator:
        return "multi_label"
    if all(map(_is_list, train.rows[:20])):
        if all(len(list_of(row.labels[0], of_labels=True) or ()) == 1 for row in train.rows):
            notice(f"Each row of {train.name} lists one label. If none can have more, set problem_type=single_label.")
        return "multi_label"
    if options.labels or train.label_names:
        return "single_label"
    located = [one_label(options, train, row.labels[0], row.where) for row in train.rows]
    counts = Counter(label for label, _ in located)
    numbers = {label: number_of(label, train.decimal_comma) for label in counts}
    words = [(label, where) for label, where in located if numbers[label] is None]
    parts = {label: [part.strip() for part in re.split(f"[{SEPARATORS}]", label)] for label in counts}
    uses = Counter(part for pieces in parts.values() for part in {*pieces})
    # Beside whole numbers, 8,20 may be two. A spreadsheet that writes semicolons and 3,8 does not write 3,80.
    is_spreadsheet = train.delimiter == ";" and not any(re.search(r",\d*0$", label) for label in counts)
    is_decimal = not words and (is_spreadsheet or all("," in str(row.labels[0]) for row in train.rows))
    for label, where in [] if is_decimal else located:  # "a,b" beside "a" and "b,c".
        if len(parts[label]) > 1 and (not words or all(uses[part] > 1 for part in parts[label])):
            raise UserError(
                f"{where} has the label '{label}', which may be several. "
                "Set problem_type to multi_label, single_label or regression."
            )
    has_fractions = any(number is not None and number % 1 for number in numbers.values())
    if words and len(words) < len(located) / (2 if has_fractions else 10):
        raise UserError(
            f"{words[0][1]} has the label '{words[0][0]}', where the others are numbers. "
            "Mend it. If it is a class of its own, set problem_type=single_label."
        )
    if not words and has_fractions:
        return "regression"
    if len(counts) > max(len(located) / 2, 20):
        raise UserError(
            f"{train.name} has {len(counts):,} different labels in {len(located):,} rows, with {train.columns}. "
            "Check label_column, or set problem_type to regression, multi_label or single_label."
        )
    return "single_label"


def spelling(label: str) -> str:
    folded = "".join(unicodedata.normalize("NFKC", label).casefold().split())
    return folded.rstrip(".,;") if any(map(str.isalnum, folded)) else folded  # Some tags are punctuation marks.


def _natural(label: str) -> tuple[Any, ...]:
    entity, number = parse_tag(label), number_of(label)
    return label not in OUTSIDE, number is None, number or 0, (entity and entity[1]) or label, label


def _name_classes(
    declared: list[str], train: list[LocatedLabel], others: list[LocatedLabel], tagging: bool
) -> list[str]:
    """Returns the classes' names. They are sorted, unless the recipe or the source gives an order."""
    first: dict[str, str] = {}
    for label, where in (*train, *others):
        first.setdefault(label, where)
    spellings: dict[str, str] = {}
    for label in (label for label in first if label not in declared):
        if (other := spellings.setdefault(spelling(label), label)) != label:
            raise UserError(
                f"{first[label]} has the label '{label}', and {first[other]} has '{other}'. "
                "Spell them alike. If they are two classes, list all in labels=[...]."
            )
    seen = {label for label, _ in train}
    if tagging:  # An entity type may happen to have no I- tag in training.
        kinds = {entity[1] for entity in map(parse_tag, seen) if entity}
        seen |= {label for label in first if (entity := parse_tag(label)) and entity[1] in kinds}
    if label := next((label for label in first if label not in (declared or seen)), ""):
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


def numbers_of(options: LabelledOptions, sheets: Sequence[Sheet]) -> list[float]:
    values = []
    for sheet, row in all_rows(sheets):
        label, where = one_label(options, sheet, row.labels[0], row.where)
        if (number := number_of(label, sheet.decimal_comma or options.problem_type == "regression")) is None:
            raise UserError(f"{where} has the label '{label}', which is no number. Mend it, or check problem_type.")
        if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", label) and not sheet.decimal_comma:
            raise UserError(f"{where} has the label '{label}', whose comma may mark thousands. Write it without.")
        values.append(number)
    return values


def _numbers(options: LabelledOptions, sheets: Sequence[Sheet]) -> Labels:
    values = numbers_of(options, sheets)
    spread = float(np.std(values[: len(sheets[0].rows)]))
    if not spread:
        raise UserError(f"All labels in {sheets[0].name} are {values[0]:g}, so there is nothing to learn.")
    if not 0.05 < spread < 10:
        notice(f"The labels' standard deviation is {spread:.3g}. A model learns best if they are scaled to about 1.")
    name = sheets[0].columns.labels[0]
    return Labels(
        "regression", ["score" if name.isdigit() or name == FASTTEXT else name], np.array(values, np.float32)[:, None]
    )


def number_labels(
    options: LabelledOptions, sheets: Sequence[Sheet], known: Sequence[str] = (), tagging: bool = False
) -> Labels:
    """Numbers the labels of all sheets, of which the first is for training.

    `known` are the source model's labels, whose order is kept if they are these.
    """
    problem: str = "tagging" if tagging else options.problem_type
    problem = _guess_problem(options, sheets[0]) if problem == "auto" else problem
    if not tagging and options.problem_type != "regression" and len(sheets[0].columns.labels) == 1:
        check_spellings_of_numbers(options, sheets, problem == "regression")
    if problem == "regression":
        return _numbers(options, sheets)
    declared = options.labels or sheets[0].label_names
    if problem == "multi_label":
        rows, declared = several_labels(options, sheets)
    elif problem == "tagging":
        rows = [word_tags(options, sheet, row) for sheet, row in all_rows(sheets)]
    else:
        rows = [[one_label(options, sheet, row.labels[0], row.where)] for sheet, row in all_rows(sheets)]
    count = len(sheets[0].rows)
    train, others = ([label for row in part for label in row] for part in (rows[:count], rows[count:]))
    if problem == "single_label" and not declared:
        check_minus_one(train)
    names = _name_classes(declared, train, others, problem == "tagging")
    names = [*known] if sorted(known) == sorted(names) and not options.labels else names
    number = {name: index for index, name in enumerate(names)}
    if problem != "multi_label":
        numbers = np.array([number[label] for label, _ in (*train, *others)], np.int64)
        return Labels(problem, names, numbers, tagging and tags_are_entities(options, names, train))
    targets = np.zeros((len(rows), len(names)), np.float32)
    for index, row in enumerate(rows):
        targets[index, [number[label] for label, _ in row]] = 1
    if (targets[:count] == targets[0]).all():
        raise UserError(f"All rows of {sheets[0].name} have the same labels. Check label_column.")
    return Labels(problem, names, targets)


def _unknown_labels(located: list[LocatedLabel], known: list[str], sheet: Sheet) -> list[str]:
    """Returns the labels that the model lacks. Where they look like a mistake, it raises an error instead."""
    unknown = [(label, where) for label, where in located if label not in known]
    spellings = {*map(spelling, known)}
    misspelt = [(label, where) for label, where in unknown if spelling(label) in spellings]
    if misspelt or len(unknown) >= len(located) / 2 > 0:
        label, where = (misspelt or unknown)[0]
        hint = suggest(label, known, "labels")[:300]
        raise UserError(f"{where} has the label '{label}', which the model does not have. {hint} Mend the file.")
    names = [*dict.fromkeys(label for label, _ in unknown)]
    if names:
        notice(
            f"{sheet.name} has {len(unknown):,} label(s) that the model cannot predict, which count as its mistakes "
            f"and are left out of its loss: {', '.join(names[:10])}. {unknown[0][1]} has the first."
        )
    return names


def _report_numbering(sheet: Sheet, known: list[str]) -> None:
    cells = {str(item).strip() for row in sheet.rows for item in items_of(row.labels[0])}
    are_numbers = cells and all(map(str.isdecimal, cells)) and not sheet.label_names
    if len(sheet.columns.labels) == 1 and are_numbers and not cells & {*known}:
        pairs = ", ".join(f"{number} is {name}" for number, name in enumerate(known[:5]))
        notice(f"The labels of {sheet.name} are numbers, and are read in the model's order: {pairs}.")


def number_by(options: LabelledOptions, sheet: Sheet, problem: str) -> Labels:
    """Numbers a sheet's labels by a trained model's, which are `options.labels`.

    The result's names begin with them, and go on with any that the model lacks.
    """
    known = options.labels or []
    if problem == "regression":
        return Labels(problem, known, np.array(numbers_of(options, [sheet]), np.float32)[:, None])
    if problem == "multi_label":
        rows, _ = several_labels(options, [sheet])
    elif problem == "tagging":
        rows = [word_tags(options, sheet, row) for row in sheet.rows]
    else:
        rows = [[one_label(options, sheet, row.labels[0], row.where)] for row in sheet.rows]
    located = [label for row in rows for label in row]
    names = [*known, *_unknown_labels(located, known, sheet)]
    _report_numbering(sheet, known)
    number = {name: index for index, name in enumerate(names)}
    if problem != "multi_label":
        return Labels(problem, names, np.array([number[label] for label, _ in located], np.int64))
    targets = np.zeros((len(rows), len(names)), np.float32)
    for index, row in enumerate(rows):
        targets[index, [number[label] for label, _ in row]] = 1
    return Labels(problem, names, targets)
