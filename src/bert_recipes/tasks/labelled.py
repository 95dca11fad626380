"""What classification and tagging share: labelled files, their objective, and their scores."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from transformers import PretrainedConfig

from bert_recipes.checkpoints.metadata import ModelMetadata, read_metadata, write_metadata
from bert_recipes.config.schema import LabelledRecipe, Loader
from bert_recipes.console import notice, say
from bert_recipes.data.batch import Batch
from bert_recipes.data.examples import Examples
from bert_recipes.data.inputs import Encoded
from bert_recipes.encoders.interface import HEADS, Encoder
from bert_recipes.errors import UserError
from bert_recipes.labelled.class_weights import class_weights
from bert_recipes.labelled.labels import Labels, number_labels
from bert_recipes.labelled.rows import Sheet
from bert_recipes.labelled.spans import has_entities
from bert_recipes.model.heads import sequence_loss
from bert_recipes.tasks.finetuning import Finetuning
from bert_recipes.tokenization.tokenizer import Tokenizer, show_first
from bert_recipes.training.objective import Objective
from bert_recipes.training.start import NEW_RUN, Start
from bert_recipes.training.task import Feed, Scores, check_best_metric

if TYPE_CHECKING:
    from torchmetrics import Metric

    from bert_recipes.evaluation.running import FileScorer

_MANY_UNKNOWN = 0.05
_LABELS_SHOWN = 30
_SINGLE_LABEL = "single_label_classification"
# The names that `transformers` has for our kinds of problem. It has none for tagging.
_PROBLEM_TYPES = {
    "single_label": _SINGLE_LABEL,
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


class LabelledObjective(Objective):
    """The loss and the predictions of a classifier or a tagger. A batch's labels are indices into `answers`."""

    def __init__(
        self,
        encoder: Encoder,
        answers: NDArray[Any],
        metrics: "dict[str, Metric]",
        class_weights: NDArray[np.float32] | None = None,
    ) -> None:
        super().__init__(encoder)
        self.class_weights = class_weights
        self.answers = answers
        self._metrics = metrics
        self._problem_type = encoder.config.problem_type or _SINGLE_LABEL

    def loss_of(self, logits: Tensor, answers: Tensor) -> Tensor:
        """Returns the mean loss. There is at least one answer. Class weights count in training only."""
        if self.class_weights is None or not self.training:
            return sequence_loss(logits, answers, self._problem_type)
        weights = self.encoder.to_device(self.class_weights)
        if self._problem_type == _SINGLE_LABEL:
            return F.cross_entropy(logits.float(), answers, weights, reduction="none").mean()
        return F.binary_cross_entropy_with_logits(logits.float(), answers, pos_weight=weights)

    def _mean_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        if not batch.target_count:
            return logits.float().sum()
        return self.loss_of(logits, self.encoder.to_device(self.answers[batch.targets]))

    def loss(self, batch: Batch) -> Tensor:
        return self._mean_loss(self.encoder.logits(batch), batch)

    def _decide(self, logits: Tensor) -> Tensor:
        if self._problem_type == "regression":
            return logits
        return logits.argmax(1) if self._problem_type == _SINGLE_LABEL else logits > 0

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.encoder.logits(batch).float()
        return {
            "loss": self._mean_loss(logits, batch) * batch.target_count,
            "predictions": self._decide(logits),
            "targets": torch.from_numpy(batch.targets),  # The metrics look these indices up on the host.
        }

    def metrics(self) -> "dict[str, Metric]":
        return self._metrics


def _problem_of(config: PretrainedConfig) -> str:
    """Returns a trained classifier's kind of problem. Other people's configs often leave it unset."""
    stated = [problem for problem, name in _PROBLEM_TYPES.items() if name == config.problem_type]
    return stated[0] if stated else "regression" if config.num_labels == 1 else "single_label"


def marks_entities(config: PretrainedConfig, names: Sequence[str]) -> bool:
    """Returns whether a trained tagger's tags mark entities. Its config says so where their names would mislead."""
    return bool(read_metadata(config).get("entities", has_entities(names)))


def _report_losses_of_text(sheet: Sheet, sequences: Sequence[Encoded], tokenizer: Tokenizer, longest: int) -> None:
    if cut := sum(sequence.is_cut for sequence in sequences):
        notice(f"{cut:,} of the {len(sequences):,} rows of {sheet.name} are cut to max_seq_len={longest} tokens.")
    ids = np.concatenate([[], *(sequence.ids for sequence in sequences)])
    if (unknown := np.count_nonzero(ids == tokenizer.unknown_id)) > _MANY_UNKNOWN * len(ids):
        notice(f"{unknown / len(ids):.0%} of the tokens of {sheet.name} are unknown to {tokenizer.name}.")


class Labelled(Finetuning):
    """Reads a training sheet and one or more evaluation sheets. A subclass turns their rows into sequences."""

    keys = LabelledRecipe
    lower_is_better = ("loss", "mse")
    labels_each_word: ClassVar[bool] = False
    training_examples: ClassVar[type[Examples]] = Examples

    recipe: LabelledRecipe
    # These are known once `data` has been called.
    labels: Labels
    _noted: ModelMetadata  # It goes with the model, for its predictor to read.
    metrics: "dict[str, Metric]"
    training_answers: NDArray[Any]
    class_weights: NDArray[np.float32] | None = None

    @abstractmethod
    def encode(self, sheet: Sheet, tokenizer: Tokenizer) -> list[Encoded]:
        """Returns sequences with a place for each of the sheet's answers, in their order."""

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        from bert_recipes.evaluation.metrics import metrics_for
        from bert_recipes.labelled.load import load_sheets

        recipe = self.recipe
        sheets = load_sheets(self.data_options, self.labels_each_word)
        labels = self.labels = number_labels(
            self.data_options, sheets, self.source_labels(start.checkpoint), self.labels_each_word
        )
        more = " ..." if len(labels.names) > _LABELS_SHOWN else ""
        say(f"labels: {labels.problem}, {', '.join(labels.names[:_LABELS_SHOWN])}{more}")
        self._noted = {"pairs": len(sheets[0].columns.texts) == 2, **self._usage(sheets[0])}
        if start.own_record and start.checkpoint and "unspaced" not in read_metadata(start.checkpoint.model_config):
            self._noted.pop("unspaced", None)  # A run goes on encoding its words as it began to.
        self._describe_in(config)

        encoded = [self.encode(sheet, tokenizer) for sheet in sheets]
        for sheet, sequences in zip(sheets, encoded, strict=True):
            _report_losses_of_text(sheet, sequences, tokenizer, recipe.max_seq_len)
        self._show_first(encoded[0], tokenizer)
        meaning = (labels.problem, labels.names)
        train = self.training_examples(encoded[0], labels.targets, 0, recipe.seed, meaning)
        held_out = [sequence for sequences in encoded[1:] for sequence in sequences]
        evaluation = Examples(held_out, labels.targets, train.end, None, meaning)
        train.fingerprint += evaluation.fingerprint  # The best checkpoint is the best on that data.
        if start.own_record and start.own_record.data_fingerprint != train.fingerprint:
            raise UserError(f"{recipe.save_folder} holds a run on other data or labels. Restore them. {NEW_RUN}")

        self.training_answers = labels.targets[: train.end]
        if recipe.class_weights:
            self.class_weights = class_weights(recipe.class_weights, labels, self.trained_answers(train))
        target_counts = [[len(sequence.places) for sequence in sequences] for sequences in encoded[1:]]
        self.metrics = metrics_for(labels, target_counts, train.end)
        check_best_metric(self.best_metric, ["loss", *self.metrics])  # Here, the run's folder does not exist yet.
        loader = Loader(drop_last=False, num_workers=0)
        return Feed(train, loader), Feed(evaluation, loader)

    def file_scorer(self, file: str, tokenizer: Tokenizer, config: PretrainedConfig) -> "FileScorer":
        from bert_recipes.evaluation.labelled_file import LabelledFile
        from bert_recipes.labelled.known import number_by
        from bert_recipes.labelled.load import read_sheet

        problem = "tagging" if self.labels_each_word else _problem_of(config)
        names = [str(config.id2label[number]) for number in range(config.num_labels)]
        recipe = self.recipe
        options = dataclasses.replace(self.data_options, labels=None if problem == "regression" else names)
        sheet = read_sheet(options, file, self.labels_each_word)
        say(f"scoring on: {sheet}")
        self._noted = read_metadata(config)
        if (pairs := self._noted.get("pairs")) not in (None, len(sheet.columns.texts) == 2):
            kind = "pairs of texts" if pairs else "single texts"
            raise UserError(
                f"The model takes {kind}, but {sheet.name} has {sheet.columns}. Give it the training data's columns."
            )
        labels = number_by(options, sheet, problem)
        if self.labels_each_word:
            are_entities = recipe.tag_kind == "entities" if recipe.tag_kind else marks_entities(config, labels.names)
            labels = dataclasses.replace(labels, are_entities=are_entities)
        sequences = self.encode(sheet, tokenizer)
        if not sequences:
            raise UserError(f"{sheet.name} has no words. Give a file with sentences and their tags.")
        _report_losses_of_text(sheet, sequences, tokenizer, recipe.max_seq_len)
        return LabelledFile(sequences, labels)

    def trained_answers(self, train: Examples) -> NDArray[Any]:
        """Returns the answer of every target that an epoch trains on."""
        return self.training_answers

    def check_objective(self, objective: Objective) -> None:
        if self.class_weights is not None and getattr(objective, "class_weights", None) is None:
            raise UserError(
                f"class_weights would have no effect on {type(objective).__name__}. "
                "Leave it out, or give that objective the task's `class_weights`."
            )

    def _describe_in(self, config: PretrainedConfig) -> None:
        config.id2label = dict(enumerate(self.labels.names))
        config.label2id = {name: number for number, name in enumerate(self.labels.names)}
        config.problem_type = _PROBLEM_TYPES.get(self.labels.problem)
        config.architectures = [HEADS[self.head].suffix]
        write_metadata(config, self._noted)

    def _usage(self, train: Sheet) -> ModelMetadata:
        """Returns what the model's predictor must know about the training data."""
        return {}

    def _show_first(self, sequences: Sequence[Encoded], tokenizer: Tokenizer) -> None:
        names = self.labels.names
        for first in sequences[:1]:
            targets = self.labels.targets[: min(len(first.places), _LABELS_SHOWN)]
            if self.labels.problem == "regression":
                answer = " ".join(f"{score:g}" for score in targets.flat)
            else:
                numbers = targets.nonzero()[1] if self.labels.problem == "multi_label" else targets
                answer = " ".join(names[number] for number in numbers)
            show_first(tokenizer, first.ids, answer or "no label")

    @property
    def best_metric(self) -> str:
        return self.recipe.best_metric or next(iter(self.metrics))

    def results(self) -> dict[str, Any]:
        return {"labels": self.labels.names, "problem_type": self.labels.problem}

    def warnings(self, best: Scores) -> Sequence[str]:
        if best.get("distinct_predictions") != 1 or best["samples"] == 1:
            return []
        what = "value" if self.labels.problem == "regression" else "class"
        return [
            f"The model predicts a single {what} for all of the evaluation data, so it has learnt nothing useful. "
            "Try another optimizer.lr or a longer max_duration, and check the labels."
        ]
