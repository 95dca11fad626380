"""The metrics of classes, sets of labels and numbers. They are those of scikit-learn.

A score that would divide by zero is 0.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.data.inputs import Encoded
from bert_recipes.encoders.interface import Encoder
from bert_recipes.evaluation.estimates import Estimate, mean_loss, proportion
from bert_recipes.evaluation.scorer import Bootstrapped, Measurement, TaskScorer
from bert_recipes.inference.running import Progress, scoring, token_count
from bert_recipes.labelled.labels import Labels
from bert_recipes.runlog import COLLAPSED, DISTINCT_PREDICTIONS
from bert_recipes.tasks.classification.documents import windows_of
from bert_recipes.tasks.classification.windows import pooled
from bert_recipes.tasks.collapse import is_collapsed, is_collapsed_regression

_MOST_IN_A_MATRIX = 256
Weights = NDArray[np.int64]  # How often each row or sentence counts.
Events = tuple[NDArray[np.int64], NDArray[np.int64]]  # For each occurrence of a class: its unit, and the class.


def _ratio(numerator: Any, denominator: Any) -> Any:
    return numerator / np.where(denominator == 0, 1, denominator)


def rates(counts: NDArray[np.float64]) -> dict[str, Any]:
    """Returns F1, precision and recall from the three counts of `ClassCounts`."""
    right, predicted, true = counts
    return {
        "f1": _ratio(2 * right, predicted + true),
        "precision": _ratio(right, predicted),
        "recall": _ratio(right, true),
    }


class ClassCounts:
    """How often each class is predicted rightly, is predicted, and is true."""

    def __init__(self, names: Sequence[str], right: Events, predicted: Events, true: Events) -> None:
        self.names = names
        self._events = (right, predicted, true)

    def by_class(self, weights: Weights) -> NDArray[np.float64]:
        """Returns the three counts: (3, classes)."""
        return np.array([np.bincount(kinds, weights[units], len(self.names)) for units, kinds in self._events])

    def per_class(self, units: int) -> dict[str, dict[str, float]]:
        return {
            name: {**{rate: float(value) for rate, value in rates(counts).items()}, "support": int(counts[2])}
            for name, counts in zip(self.names, self.by_class(np.ones(units, np.int64)).T, strict=True)
        }


def confusion(names: Sequence[str], predicted: Any, true: Any) -> dict[str, Any]:
    """Returns the confusion matrix. A row is a true class, and a column a predicted one.

    With many classes, it has only the `cells` that are not 0, each as its row, its column and its count.
    """
    if len(names) > _MOST_IN_A_MATRIX:
        cells, uses = np.unique(np.array([true, predicted], np.int64).T, axis=0, return_counts=True)
        return {"labels": [*names], "cells": np.column_stack([cells, uses]).tolist()}
    counts = np.zeros((len(names), len(names)), np.int64)
    np.add.at(counts, (np.asarray(true, np.int64), np.asarray(predicted, np.int64)), 1)
    return {"labels": [*names], "counts": counts.tolist()}


class LabelComparison(Bootstrapped):
    """Predicted against true labels, at least one. `unit_of` numbers each target's row or sentence, from 0."""

    metric_names: ClassVar[tuple[str, ...]]  # The first picks the best checkpoint. A constant answer scores low on it.

    def __init__(
        self, names: Sequence[str], predicted: NDArray[Any], true: NDArray[Any], unit_of: NDArray[Any]
    ) -> None:
        self.units = int(unit_of[-1]) + 1
        self._names, self._predicted, self._true, self._unit_of = names, predicted, true, unit_of
        self._is_right = (predicted == true).reshape(len(true), -1).all(1)

    def _accuracy(self, weights: Weights) -> float:
        return float(np.average(self._is_right, weights=weights[self._unit_of]))

    def estimates(self, names: Sequence[str]) -> dict[str, Estimate]:
        estimates = super().estimates(names)
        if "accuracy" in names:  # Resampling would give no width where all rows are right.
            estimates["accuracy"] = proportion(self._is_right, 1, self._unit_of)
        return estimates


class Classes(LabelComparison):
    """One class for each row, or for each word."""

    metric_names = ("macro_f1", "accuracy", "f1", "matthews")

    def __init__(
        self, names: Sequence[str], predicted: NDArray[Any], true: NDArray[Any], unit_of: NDArray[Any]
    ) -> None:
        super().__init__(names, predicted.astype(np.int64), true, unit_of)
        right = (unit_of[self._is_right], true[self._is_right])
        self._counts = ClassCounts(names, right, (unit_of, self._predicted), (unit_of, true))

    def weighted_scores(self, weights: Weights) -> dict[str, float]:
        right, predicted, true = counts = self._counts.by_class(weights)
        total = true.sum()
        f1 = rates(counts)["f1"]
        macro_f1 = f1[predicted + true > 0].mean()  # A class that neither side has does not count.
        spread = np.sqrt((total**2 - predicted @ predicted) * (total**2 - true @ true))
        return {
            "accuracy": self._accuracy(weights),
            "f1": float(f1[1] if len(f1) == 2 else macro_f1),
            "macro_f1": float(macro_f1),
            "matthews": float(_ratio(right.sum() * total - predicted @ true, spread)),
        }

    def breakdown(self) -> dict[str, Any]:
        return {
            "per_class": self._counts.per_class(self.units),
            "confusion": confusion(self._names, self._predicted, self._true),
        }


class LabelSets(LabelComparison):
    """Any number of labels for each row. Both sides are (rows, labels)."""

    metric_names = ("macro_f1", "f1", "accuracy")

    def __init__(
        self, names: Sequence[str], predicted: NDArray[Any], true: NDArray[Any], unit_of: NDArray[Any]
    ) -> None:
        super().__init__(names, predicted, true, unit_of)
        events = (np.nonzero(flags) for flags in (predicted * true, predicted, true))
        self._counts = ClassCounts(names, *((rows, labels) for rows, labels in events))

    def weighted_scores(self, weights: Weights) -> dict[str, float]:
        counts = self._counts.by_class(weights)
        return {
            "f1": float(rates(counts.sum(1))["f1"]),
            "macro_f1": float(rates(counts)["f1"].mean()),
            "accuracy": self._accuracy(weights),
        }

    def breakdown(self) -> dict[str, Any]:
        """Gives each label a matrix of its own, [[neither, only predicted], [only true, both]]."""
        per_class: dict[str, Any] = self._counts.per_class(self.units)
        counts = self._counts.by_class(np.ones(self.units, np.int64)).astype(int).T.tolist()
        for entry, (right, predicted, true) in zip(per_class.values(), counts, strict=True):
            entry["confusion"] = [[self.units - predicted - true + right, predicted - right], [true - right, right]]
        return {"per_class": per_class}


def _ranks(values: NDArray[Any]) -> NDArray[np.float64]:
    """Ranks the values from 1. Equal ones share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[which]


def _correlation(first: NDArray[Any], second: NDArray[Any]) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


class Numbers(LabelComparison):
    """One number for each row."""

    metric_names = ("spearman", "pearson", "mse")

    def weighted_scores(self, weights: Weights) -> dict[str, float]:
        predicted, true = (np.repeat(side.astype(np.float64), weights) for side in (self._predicted, self._true))
        if not np.isfinite(predicted).all():
            return dict.fromkeys(self.metric_names, np.nan)
        return {
            "spearman": _correlation(_ranks(predicted), _ranks(true)),
            "pearson": _correlation(predicted, true),
            "mse": float(np.mean((predicted - true) ** 2)),
        }


COMPARISONS: dict[str, type[LabelComparison]] = {
    "single_label": Classes,
    "multi_label": LabelSets,
    "regression": Numbers,
}


def decide(logits: Tensor, problem: str) -> Tensor:
    """Turns logits into predictions: numbers, a flag for each label, or classes."""
    if problem == "regression":
        return logits
    return logits > 0 if problem == "multi_label" else logits.argmax(1)


def logits_of(encoder: Encoder, sequences: Sequence[Encoded], problem: str, progress: Progress | None = None) -> Tensor:
    """Returns a row for each target, without dropout or gradients."""
    windows = [window for sequence in sequences for window in windows_of(sequence)]
    with scoring(encoder, token_count(windows), progress) as runner:
        logits = torch.from_numpy(np.concatenate([*runner.outputs(windows, encoder.logits)]))
    if len(windows) == len(sequences):
        return logits
    return pooled(logits, [len(windows_of(sequence)) for sequence in sequences], problem == "regression")


class LabelScorer(TaskScorer):
    """Scores a classifier or a tagger. `labels` has the file's targets, and may name classes beyond the model's."""

    def __init__(self, sequences: Sequence[Encoded], labels: Labels, comparison: type[LabelComparison]) -> None:
        self._sequences = sequences
        self.labels = labels
        self._comparison = comparison
        self._unit_of = np.repeat(np.arange(len(sequences)), [len(sequence.places) for sequence in sequences])
        self.metric_names = comparison.metric_names
        self.prediction_count = len(labels.targets)
        self.counts = {"samples": len(sequences)}

    def _logits(self, encoder: Encoder, progress: Progress | None) -> Tensor:
        return logits_of(encoder, self._sequences, self.labels.problem, progress)

    def _predictions(self, logits: Tensor) -> NDArray[Any]:
        predictions = decide(logits, self.labels.problem).numpy()
        if self.labels.problem == "multi_label":  # The model never predicts the labels that it lacks.
            return np.pad(predictions, ((0, 0), (0, len(self.labels.names) - logits.shape[1])))
        return predictions

    def _loss(self, logits: Tensor) -> Estimate:
        """Returns the mean loss, without the labels that the model lacks."""
        targets, classes = torch.from_numpy(self.labels.targets), logits.shape[1]
        is_known = torch.ones(len(targets), dtype=torch.bool)
        if self.labels.problem == "regression":
            losses = (logits - targets).square().mean(1)
        elif self.labels.problem == "multi_label":
            losses = F.binary_cross_entropy_with_logits(logits, targets[:, :classes], reduction="none").mean(1)
        else:
            is_known = targets < classes
            losses = F.cross_entropy(logits, targets * is_known, reduction="none")
        return mean_loss(losses[is_known].numpy(), 1, self._unit_of[is_known.numpy()])

    def predict(self, encoder: Encoder, progress: Progress | None) -> NDArray[Any]:
        return self._predictions(self._logits(encoder, progress))

    def compare(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> LabelComparison:
        _, unit_of = np.unique(self._unit_of[seen], return_inverse=True)
        return self._comparison(self.labels.names, predictions[seen], self.labels.targets[seen], unit_of)

    def training_scores(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> dict[str, float]:
        judge = is_collapsed_regression if self.labels.problem == "regression" else is_collapsed
        return {
            **super().training_scores(predictions, seen),
            COLLAPSED: int(judge(predictions[seen], self.labels.targets[seen])),
            DISTINCT_PREDICTIONS: len(np.unique(predictions[seen].round(4), axis=0)),
        }

    def score(self, encoder: Encoder, progress: Progress | None = None) -> Measurement:
        logits = self._logits(encoder, progress)
        measurement = self.measure(self._predictions(logits))
        return Measurement({"loss": self._loss(logits), **measurement.scores}, measurement.details)
