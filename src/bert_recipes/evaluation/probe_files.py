"""Reads a probe's two files, as fine-tuning reads them."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

from bert_recipes.console import held_notices
from bert_recipes.errors import UserError
from bert_recipes.evaluation.probe import Example, ProbeData
from bert_recipes.labelled.cells import text_of
from bert_recipes.labelled.columns import MissingColumns, Wanted
from bert_recipes.labelled.labels import number_labels
from bert_recipes.labelled.load import load_sheets
from bert_recipes.labelled.marked import items_of
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.sources import read_file
from bert_recipes.readers.options import ReadOptions

_LONGEST_USUAL_SENTENCE = 100  # Words. Longer runs of lines are a table of texts with a stray empty line.


def _has_a_tag_a_word(name: str, options: ReadOptions, wanted: Wanted) -> bool:
    """Returns whether the reader for tagging finds sentences of several words, with a tag for each."""
    if ".conll" in Path(name).name.lower():
        return True
    try:
        with held_notices():
            rows = read_file(name, options, replace(wanted, tagging=True)).rows
    except UserError:
        return False
    sizes = [(len(items_of(row.texts[0])), len(items_of(row.labels[0]))) for row in rows]
    return sum(1 < words == tags <= _LONGEST_USUAL_SENTENCE for words, tags in sizes) > max(len(rows) / 2, 1)


def _are_single_words(rows: list[list[str]]) -> bool:
    """Such rows may be a tagging file with a mistake in it. Whole texts have spaces, unless their script has none."""
    texts = [text for row in rows for text in row]
    return not any(" " in text for text in texts) and sum(map(str.isascii, texts)) > len(texts) / 2


def read_probe_data(
    train: str,
    dev: str,
    tagging: bool | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    labels: list[str] | None = None,
    task_setting: str = "--probe_task ",
    **keys: Any,
) -> ProbeData:
    """Reads both files. Unless `tagging` is given, the training file shows whether it has a tag for each word.

    `task_setting` is what the user writes before `tag` or `classify`. Messages quote it.
    `keys` are further fields of `LabelledOptions`, such as `encoding`.
    """
    options = LabelledOptions(
        problem_type="auto" if tagging is None else "single_label",
        train_file=train,
        eval_file=dev,
        text_column=text_column,
        text_pair_column=text_pair_column,
        label_column=label_column,
        labels=labels,
        **keys,
    )
    is_guessed = tagging is None
    if tagging is None:
        wanted = Wanted(text_column, labels=(label_column,) if label_column else ())
        tagging = not text_pair_column and _has_a_tag_a_word(train, options.read_options, wanted)
    if not tagging:
        options.refuse("on a class for each text", "tag_kind")
    if tagging and text_pair_column:
        raise UserError("Tagging takes no pairs of texts. Leave out text_pair_column.")
    try:
        sheets = load_sheets(options, tagging)
    except MissingColumns as error:
        if is_guessed and not tagging:
            raise UserError(f"{error} For a tag on each word, set {task_setting}tag.") from None
        raise
    texts = [
        [text_of(text, row.where) for text in (items_of(row.texts[0]) if tagging else row.texts)]
        for sheet in sheets
        for row in sheet.rows
    ]
    if is_guessed and not tagging and _are_single_words(texts):
        raise UserError(f"{train} has one word a row. Say how to read it, with {task_setting}tag or classify.")
    numbered = number_labels(options, sheets, tagging=tagging)
    if numbered.problem not in ("single_label", "tagging"):
        what = "numbers on a scale" if numbered.problem == "regression" else "several for each row"
        raise UserError(f"The labels of {train} are {what}. A probe needs one class for each text or word.")
    targets = iter(numbered.targets.tolist())
    examples = [Example(row, [*itertools.islice(targets, len(row) if tagging else 1)]) for row in texts]
    sides = examples[: len(sheets[0].rows)], examples[len(sheets[0].rows) :]
    train_rows, dev_rows = ([row for row in side if row.labels] for side in sides)
    if not dev_rows:
        raise UserError(f"{dev} has no words. Give a file with sentences and their tags.")
    return ProbeData(train_rows, dev_rows, numbered.names, tagging, numbered.are_entities)
