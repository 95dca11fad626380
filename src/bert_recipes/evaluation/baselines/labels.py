"""The baselines of classification, regression and tagging: the commonest answer, and a linear model."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.evaluation.baselines.features import TfIdf, text_features, word_features
from bert_recipes.evaluation.baselines.sparse import LinearModel, Sparse
from bert_recipes.labelled.labels import Labels
from bert_recipes.labelled.row_labels import items_of

Cells = Sequence[Sequence[Any]]  # Each row's text, pair of texts or words, as its file has them.

MOST_CHARACTERS = 1_500_000  # A larger file is sampled, so that the fit takes seconds.
_LONGEST_TEXT = 5000
_ROWS_AT_ONCE = 2000
_PENALTIES = {"single_label": 0.2, "multi_label": 0.2, "regression": 2.0, "tagging": 0.1}


def majority(labels: Labels, names: Sequence[str], count: int) -> NDArray[Any]:
    """Returns `count` times the commonest class, the labels that most rows have, or the mean, numbered by `names`."""
    if labels.problem == "regression":
        return np.full((count, 1), labels.targets.mean())
    if labels.problem == "multi_label":
        usual = labels.targets.mean(0) - 0.5
    else:
        usual = np.bincount(labels.targets, minlength=len(labels.names))
    return _decided(np.tile(_reordered(usual[None], labels.names, names), (count, 1)), labels.problem)


def _reordered(outputs: NDArray[Any], own: Sequence[str], names: Sequence[str]) -> NDArray[np.float32]:
    """Returns a column for each of `names`. A label that the training rows lack is never predicted."""
    numbers = {name: number for number, name in enumerate(own)}
    padded = np.pad(outputs.astype(np.float32), ((0, 0), (0, 1)), constant_values=-1e9)
    return padded[:, [numbers.get(name, -1) for name in names]]


def _decided(outputs: NDArray[Any], problem: str) -> NDArray[Any]:
    return outputs > 0 if problem == "multi_label" else outputs.argmax(1)


def _loss(problem: str, answers: NDArray[Any], classes: int) -> Callable[[Tensor], Tensor]:
    """Rare classes weigh more, as macro-F1 asks. Tags do not, since that would find too many entities."""
    targets = torch.from_numpy(answers)
    if problem == "regression":
        return lambda outputs: (outputs - targets).square().sum()
    if problem == "multi_label":
        positive = targets.sum(0)
        odds = (len(targets) - positive).clamp(min=1) / positive.clamp(min=1)
        return lambda outputs: F.binary_cross_entropy_with_logits(outputs, targets, reduction="sum", pos_weight=odds)
    counts = torch.bincount(targets, minlength=classes).clamp(min=1)
    weights = None if problem == "tagging" else len(targets) / classes / counts
    return lambda outputs: F.cross_entropy(outputs, targets, weights, reduction="sum")


def _best_path(outputs: NDArray[Any], costs: NDArray[Any]) -> list[int]:
    """Returns a sentence's tags by Viterbi's algorithm. `costs[a, b]` is for b after a, and row -1 for b first."""
    if not len(outputs):
        return []
    totals, choices = outputs[0] - costs[-1], []
    for row in outputs[1:]:
        options = totals[:, None] - costs[:-1]
        choices.append(options.argmax(0))
        totals = options.max(0) + row
    backwards = itertools.accumulate(reversed(choices), lambda tag, before: before[tag], initial=totals.argmax())
    return [*backwards][::-1]


class LinearBaseline:
    """Logistic or ridge regression on TF-IDF, or for tagging on each word's window."""

    def __init__(self, cells: Cells, labels: Labels, most_characters: int = MOST_CHARACTERS) -> None:
        self._problem, self._names, self._are_entities = labels.problem, labels.names, labels.are_entities
        rows = self._read(cells)
        order = np.random.RandomState(0).permutation(len(rows))
        characters = np.cumsum([sum(map(len, rows[number])) for number in order])
        is_taken = np.isin(np.arange(len(rows)), order[: np.searchsorted(characters, most_characters) + 1])
        sizes = [len(row) if self._problem == "tagging" else 1 for row in rows]
        rows, answers = [*itertools.compress(rows, is_taken)], labels.targets[np.repeat(is_taken, sizes)]
        self.row_count = len(rows)

        self._features: Callable[[Sequence[Sequence[str]]], Sparse] = word_features
        if self._problem == "tagging":
            before = np.roll(answers, 1)
            before[np.cumsum([0, *filter(None, map(len, rows))])[:-1]] = -1
            self._successions = {*zip(before.tolist(), answers.tolist(), strict=True)}
        else:
            self._features = functools.partial(text_features, TfIdf([text for row in rows for text in row]))
        outputs = 1 if self._problem == "regression" else len(self._names)
        loss = _loss(self._problem, answers, outputs)
        self._model = LinearModel(self._features(rows), outputs, loss, _PENALTIES[self._problem])

    def _read(self, cells: Cells) -> list[list[str]]:
        if self._problem == "tagging":
            return [[*map(str, items_of(row[0]))] for row in cells]
        return [["" if text is None else str(text)[:_LONGEST_TEXT] for text in row] for row in cells]

    def _entity_tags(self, outputs: NDArray[Any], rows: list[list[str]], names: Sequence[str]) -> NDArray[np.int64]:
        """A tag follows another only if it did so in training, so that an entity holds together."""
        costs = np.full((len(self._names) + 1, len(self._names)), 1e4, np.float32)
        costs[tuple(zip(*self._successions, strict=True))] = 0
        sentences = np.split(outputs, np.cumsum([*map(len, rows)])[:-1])
        tags = [tag for sentence in sentences for tag in _best_path(sentence, costs)]
        return _reordered(np.eye(len(self._names)), self._names, names).argmax(1)[tags]

    def predict(self, cells: Cells, names: Sequence[str]) -> NDArray[Any]:
        """Returns a prediction for each row or word, numbered by `names`."""
        rows = self._read(cells)
        parts = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
        outputs = np.concatenate([self._model(self._features(part)) for part in parts])
        if self._problem == "regression":
            return outputs
        if self._are_entities:
            return self._entity_tags(outputs, rows, names)
        return _decided(_reordered(outputs, self._names, names), self._problem)
