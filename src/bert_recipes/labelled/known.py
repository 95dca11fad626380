"""Numbers the labels of a file by those of a model that is already trained."""

import numpy as np

from bert_recipes.console import notice
from bert_recipes.errors import UserError, suggest
from bert_recipes.labelled.labels import Labels, numbers_of, spelling
from bert_recipes.labelled.marked import Marked, items_of, one_label, several_labels, word_tags
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.rows import Sheet


def _unknown_labels(marked: list[Marked], known: list[str], sheet: Sheet) -> list[str]:
    """Returns the labels that the model lacks. Where they look like a mistake, it raises an error instead."""
    unknown = [(label, where) for label, where in marked if label not in known]
    spellings = {*map(spelling, known)}
    misspelt = [(label, where) for label, where in unknown if spelling(label) in spellings]
    if misspelt or len(unknown) >= len(marked) / 2 > 0:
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
    if len(sheet.columns.labels) == 1 and cells and all(map(str.isdecimal, cells)) and not cells & {*known}:
        pairs = ", ".join(f"{number} is {name}" for number, name in enumerate(known[:5]))
        notice(f"The labels of {sheet.name} are numbers, and are read in the model's order: {pairs}.")


def number_by(options: LabelledOptions, sheet: Sheet, problem: str) -> Labels:
    """`options.labels` are the model's. The result's names begin with them, and go on with any that the model lacks."""
    known = options.labels or []
    if problem == "regression":
        return Labels(problem, known, np.array(numbers_of(options, [sheet]), np.float32)[:, None])
    if problem == "multi_label":
        rows, _ = several_labels(options, [sheet])
    elif problem == "tagging":
        rows = [word_tags(options, sheet, row) for row in sheet.rows]
    else:
        rows = [[one_label(options, sheet, row.labels[0], row.where)] for row in sheet.rows]
    marked = [label for row in rows for label in row]
    names = [*known, *_unknown_labels(marked, known, sheet)]
    _report_numbering(sheet, known)
    number = {name: index for index, name in enumerate(names)}
    if problem != "multi_label":
        return Labels(problem, names, np.array([number[label] for label, _ in marked], np.int64))
    targets = np.zeros((len(rows), len(names)), np.float32)
    for index, row in enumerate(rows):
        targets[index, [number[label] for label, _ in row]] = 1
    return Labels(problem, names, targets)
