"""A fine-tuning recipe's data: the training sheet first, then those for evaluation."""

import dataclasses
import math
import random
from pathlib import Path

from bert_recipes.config.finetuning import as_list
from bert_recipes.console import notice, say
from bert_recipes.errors import UserError
from bert_recipes.labelled.cells import label_of, number_of
from bert_recipes.labelled.columns import Usual, Wanted
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.rows import Sheet
from bert_recipes.labelled.sources import read_file, read_hub
from bert_recipes.readers.files import check_table_settings

_HELD_OUT = 0.1
_FEWEST_ROWS_SUMMED = 10  # Among fewer, a label may be such a sum by chance.


def _wanted(options: LabelledOptions, tagging: bool, usual: Usual | None) -> Wanted:
    labels = tuple(as_list(options.label_column))
    return Wanted(options.text_column, options.text_pair_column, labels, tagging, usual=usual)


def read_sheet(options: LabelledOptions, name: str, tagging: bool = False, usual: Usual | None = None) -> Sheet:
    """Reads one file, with the recipe's columns and encoding."""
    sheet = read_file(name, options.read_options, _wanted(options, tagging, usual))
    _refuse_total(sheet)
    _drop_unlabelled(options, sheet)
    return sheet


def _read(options: LabelledOptions, tagging: bool, usual: Usual | None) -> list[Sheet]:
    if not options.dataset:
        files = (str(options.train_file), *as_list(options.eval_file))
        check_table_settings(map(Path, files), options.read_options)
        return [read_sheet(options, name, tagging, usual) for name in files]
    splits = [options.train_split or "train", *as_list(options.eval_split)]
    finds_validation = len(splits) < 2 and not options.eval_fraction
    sheets = read_hub(options.dataset, options.data_subset, splits, _wanted(options, tagging, usual), finds_validation)
    for sheet in sheets:
        _refuse_total(sheet)
        _drop_unlabelled(options, sheet)
    return sheets


def _drop_unlabelled(options: LabelledOptions, sheet: Sheet) -> None:
    """Data sets mark a row without a label as -1. Such rows are left out if the recipe's labels lack it."""
    if not options.labels or "-1" in (label_of(name, "labels") for name in options.labels):
        return
    kept = [row for row in sheet.rows if str(row.labels[0]).strip() not in ("-1", "-1.0")]
    if not kept:
        raise UserError(f"All labels in {sheet.name} are -1, as is usual for a test split. Use another file.")
    if len(kept) < len(sheet.rows):
        notice(f"{len(sheet.rows) - len(kept):,} row(s) of {sheet.name} have the label -1, and are left out.")
        sheet.rows = kept


def _refuse_total(sheet: Sheet) -> None:
    """A spreadsheet's sum would be learnt as one more class, or as a score that outweighs all the others."""
    if len(sheet.rows) < _FEWEST_ROWS_SUMMED or not sheet.columns.labels:
        return
    numbers = [number_of(str(row.labels[0]).strip(), decimal_comma=True) for row in sheet.rows]
    *others, last = [math.nan if number is None else number for number in numbers]
    if last > max(others) and math.isclose(last, sum(others), rel_tol=1e-3):
        raise UserError(f"{sheet.rows[-1].where} has the sum of the labels above it, so it is a total. Remove it.")


def _hold_out(sheet: Sheet, fraction: float, kept_together: slice) -> list[Sheet]:
    """Holds out the same rows for any seed, so that runs compare. Rows that share those texts stay on one side."""
    texts = sorted({str(row.texts[kept_together]) for row in sheet.rows})
    if len(texts) < 2:
        raise UserError(f"{sheet.name} has too few rows to hold some out. Add more, or pass eval_file.")
    held = set(random.Random(0).sample(texts, min(max(round(len(texts) * fraction), 1), len(texts) - 1)))
    train, evaluation = (
        [row for row in sheet.rows if (str(row.texts[kept_together]) in held) == side] for side in (False, True)
    )
    notice(f"No evaluation data is named, so {len(evaluation):,} rows of {sheet.name} are held out for it.")
    return [dataclasses.replace(sheet, rows=train), dataclasses.replace(sheet, rows=evaluation, lines=None)]


def load_sheets(options: LabelledOptions, tagging: bool = False, usual: Usual | None = None) -> list[Sheet]:
    sheets = _read(options, tagging, usual)
    together = slice(-1, None) if usual else slice(None)  # All questions on a context are then held out together.
    sheets = sheets if len(sheets) > 1 else _hold_out(sheets[0], options.eval_fraction or _HELD_OUT, together)
    train, seen = sheets[0], {str(row.texts) for row in sheets[0].rows}
    for sheet in sheets:
        role = "train" if sheet is train else "eval"
        say(f"{role}: {sheet}")
        if len(sheet.columns.texts) != len(train.columns.texts):
            raise UserError(
                f"{train.name} has {train.columns}, but {sheet.name} has {sheet.columns}. Give both the same columns."
            )
        if empty := [row.where for row in sheet.rows if any(not str(text or "").strip() for text in row.texts)]:
            if len(empty) == len(sheet.rows):
                raise UserError(f"Every row of {sheet.name} has an empty text, with {sheet.columns}. Set text_column.")
            notice(f"{len(empty):,} row(s) have an empty text. {empty[0]} is the first.")
        if sheet is not train and (shared := sum(str(row.texts) in seen for row in sheet.rows)) > len(sheet.rows) / 100:
            notice(f"{shared:,} rows of {sheet.name} are also in the training data, which flatters its scores.")
    return sheets
