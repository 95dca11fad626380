"""Reads a search's labelled files once, and writes the rows that every route then trains and is chosen on."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.checkpoints.metadata import ModelMetadata
from bert_recipes.console import say
from bert_recipes.durable import write_durably
from bert_recipes.errors import UserError
from bert_recipes.evaluation.baselines.linear import Cells
from bert_recipes.evaluation.estimates import Estimate
from bert_recipes.labelled.columns import MissingColumns
from bert_recipes.labelled.labels import Labels, number_by, number_labels
from bert_recipes.labelled.load import has_a_tag_a_word, load_sheets
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.overlap import TRAINED_ON, KeyedFile, SeenRows, only_training_rows, separate
from bert_recipes.labelled.rows import Sheet, text_of
from bert_recipes.labelled.sentences import spaces_of, words_of
from bert_recipes.tasks.classification.metrics import LabelScorer
from bert_recipes.tasks.classification.task import Classification, check_pairs
from bert_recipes.tasks.distilled.unlabelled import Texts, texts_in
from bert_recipes.tasks.tagging import Tagging, word_metadata

_HELD_OUT = 0.15  # More than a single run holds out, since these rows choose among close routes.


@dataclass(frozen=True)
class Rows:
    """The rows of one split, with their numbered labels."""

    task: Classification
    sheet: Sheet
    labels: Labels
    metadata: ModelMetadata  # How every route's model reads them, as the training rows decide.

    def __len__(self) -> int:
        return len(self.sheet.rows)

    @cached_property
    def as_read(self) -> tuple[Sheet, Labels]:
        return self.task.as_read(self.sheet, self.labels, self.metadata)

    @cached_property
    def cells(self) -> Cells:
        return [row.texts for row in self.as_read[0].rows]

    @cached_property
    def texts(self) -> list[Texts]:
        return [texts_in(row, self.task.labels_each_word) for row in self.sheet.rows]

    @cached_property
    def characters(self) -> int:
        return sum(len(text) for texts in self.texts for text in texts)

    @cached_property
    def _targets_by_row(self) -> list[NDArray[Any]]:
        return np.split(self.labels.targets, np.cumsum(self.task.target_counts(self.sheet))[:-1])

    def only(self, numbers: Sequence[int]) -> "Rows":
        targets = np.concatenate([self._targets_by_row[number] for number in numbers])
        sheet = replace(self.sheet, rows=[self.sheet.rows[number] for number in numbers])
        return replace(self, sheet=sheet, labels=replace(self.labels, targets=targets))

    @cached_property
    def scorer(self) -> LabelScorer:
        return self.task.scorer(self.as_read[0], (), self.as_read[1])

    @property
    def metric(self) -> str:
        """The task's first metric. A higher value is better."""
        return self.scorer.metric_names[0]

    def score(self, predictions: NDArray[Any]) -> Estimate:
        return self.scorer.compare(predictions, np.ones(len(predictions), bool)).estimates([self.metric])[self.metric]

    def _records(self) -> Iterator[dict[str, Any]]:
        names, problem = self.labels.names, self.labels.problem
        spaces = iter(spaces_of(self.sheet, self.labels.are_entities) if problem == "tagging" else ())
        for row, targets in zip(self.sheet.rows, self._targets_by_row, strict=True):
            if problem == "tagging":
                yield {"tokens": words_of(row), "tags": [names[number] for number in targets], "spaces": next(spaces)}
                continue
            if problem == "multi_label":
                label: Any = [names[number] for number in np.flatnonzero(targets[0])]
            else:
                label = float(targets[0, 0]) if problem == "regression" else names[targets[0]]
            texts = (text_of(text, row.where) for text in row.texts)
            yield {**dict(zip(("text", "text_pair"), texts, strict=False)), "label": label}

    @cached_property
    def json_lines(self) -> str:
        return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in self._records())

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.json_lines.encode()).hexdigest()


@dataclass(frozen=True)
class Splits:
    train: Rows
    validation: Rows
    test: Rows | None
    keys: dict[str, Any]  # What a recipe needs in order to read the written rows as these were read.

    @property
    def recipe(self) -> str:
        return "token-classification" if self.train.task.labels_each_word else "classification"

    def write(self, folder: Path) -> dict[str, Any]:
        """Returns the keys of a recipe that trains on the files."""
        files = {"train_file": folder / "train.jsonl", "eval_file": folder / "validation.jsonl"}
        for path, rows in zip(files.values(), (self.train, self.validation), strict=True):
            write_durably(path, rows.json_lines)
        return {**files, **self.keys}


def _recipe_keys(options: LabelledOptions, train: Rows) -> dict[str, Any]:
    labels, keys = train.labels, dict[str, Any]()
    if labels.problem == "tagging":
        keys |= {"tag_kind": options.tag_kind} if options.tag_kind else {}
    else:
        keys["problem_type"] = labels.problem
    if labels.problem != "regression":
        found = np.flatnonzero(labels.targets.any(0)) if labels.problem == "multi_label" else np.unique(labels.targets)
        if (
            options.labels
            or train.sheet.label_names
            or len(train.sheet.columns.labels) > 1
            or len(found) < len(labels.names)
        ):
            keys["labels"] = labels.names
    return keys


def _test_rows(options: LabelledOptions, file: str, train: Rows) -> Rows:
    task, labels = train.task, train.labels
    options = replace(options, labels=None if labels.problem == "regression" else labels.names)
    sheet = task.sheet_to_score(file, options)
    if (
        task.scored_files[file].selection.doubt == TRAINED_ON
        or task.seen.validated >= KeyedFile.of(sheet, task.row_keys).all_keys()
    ):
        raise UserError(f"All rows of {file} are training or validation rows. Give other rows as --test_file.")
    check_pairs(sheet, {"pairs": len(train.sheet.columns.texts) == 2})
    own = replace(number_by(options, sheet, labels.problem), are_entities=labels.are_entities)
    return replace(train, sheet=sheet, labels=own)


def read_splits(options: LabelledOptions, test_file: str | None, task_name: str | None) -> Splits:
    """Without `task_name`, the training file shows whether it has a tag for each word."""
    options.check()
    tagging = task_name == "tag" if task_name else has_a_tag_a_word(options)
    task = Tagging() if tagging else Classification()
    task.check_data_options(options)
    splitting = options if options.eval_file else replace(options, eval_fraction=_HELD_OUT)
    try:
        sheets = load_sheets(splitting, tagging, in_blocks=task.holds_out_blocks)
    except MissingColumns as error:
        hint = "" if task_name or tagging else " For a tag on each word, pass --task tag."
        raise UserError(f"{error}{hint}") from None
    files = [KeyedFile.of(sheet, task.row_keys) for sheet in sheets]
    selections, task.seen = separate(files[0], files[1:], SeenRows())
    if selections[1].doubt:
        raise only_training_rows(sheets[1].name)
    train, validation = (selection.applied_to(sheet) for selection, sheet in zip(selections, sheets, strict=True))

    whole = replace(train, rows=[*train.rows, *validation.rows])
    # A rare label may have all of its rows among those that were held out.
    labels = number_labels(options, [train, validation] if options.eval_file else [whole], tagging=tagging)
    say(f"labels: {labels.problem}, {', '.join(labels.names)[:300]}")
    metadata: ModelMetadata = {"pairs": len(train.columns.texts) == 2}
    if tagging:
        metadata |= {"entities": labels.are_entities, **word_metadata(train, labels)}
    both, count = Rows(task, whole, labels, metadata), len(train.rows)
    training, held_out = both.only(range(count)), both.only(range(count, len(both)))
    test = _test_rows(options, test_file, training) if test_file else None
    return Splits(training, held_out, test, _recipe_keys(options, training))
