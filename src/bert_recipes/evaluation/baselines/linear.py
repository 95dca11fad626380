"""A fitted linear model of texts or of tagged words. It predicts with NumPy alone."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.evaluation.baselines.features import TfIdf, text_features, word_features
from bert_recipes.evaluation.baselines.sparse import Sparse, with_bias
from bert_recipes.labelled.row_labels import items_of

Cells = Sequence[Sequence[Any]]  # Each row's text, pair of texts or words, as its file has them.

LONGEST_TEXT = 5000  # In characters.
_ROWS_AT_ONCE = 2000
_BARRED = 1e4


def reordered(outputs: NDArray[Any], own: Sequence[str], names: Sequence[str]) -> NDArray[np.float32]:
    """Returns a column for each of `names`. A label that the training rows lack is never predicted."""
    numbers = {name: number for number, name in enumerate(own)}
    padded = np.pad(outputs.astype(np.float32), ((0, 0), (0, 1)), constant_values=-1e9)
    return padded[:, [numbers.get(name, -1) for name in names]]


def decided(outputs: NDArray[Any], problem: str) -> NDArray[Any]:
    return outputs > 0 if problem == "multi_label" else outputs.argmax(1)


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


def read_cells(cells: Cells, problem: str) -> list[list[str]]:
    if problem == "tagging":
        return [[*map(str, items_of(row[0]))] for row in cells]
    return [["" if text is None else str(text)[:LONGEST_TEXT] for text in row] for row in cells]


def features_of(rows: Sequence[Sequence[str]], tf_idf: TfIdf | None) -> Sparse:
    return text_features(tf_idf, rows) if tf_idf else word_features(rows)


@dataclass(frozen=True)
class LinearModel:
    problem: str
    names: list[str]
    row_count: int  # Those that it was fitted to.
    columns: NDArray[np.int64]  # The features that have weights, in ascending order.
    weights: NDArray[np.float32]  # (columns + 1, outputs). The last row is the bias.
    tf_idf: TfIdf | None  # A tagger has none.
    may_follow: NDArray[np.bool_] | None  # For entities: whether tag b followed a in training. Row -1 is for the start.

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays: dict[str, NDArray[Any]] = {"columns": self.columns, "weights": self.weights}
        arrays |= {} if self.may_follow is None else {"may_follow": self.may_follow}
        return arrays | (self.tf_idf.arrays() if self.tf_idf else {})

    @classmethod
    def from_arrays(
        cls, problem: str, names: list[str], row_count: int, arrays: Mapping[str, NDArray[Any]]
    ) -> "LinearModel":
        tf_idf = None if problem == "tagging" else TfIdf.from_arrays(arrays)
        return cls(problem, names, row_count, arrays["columns"], arrays["weights"], tf_idf, arrays.get("may_follow"))

    def outputs(self, rows: Sequence[Sequence[str]]) -> NDArray[np.float32]:
        """Returns the logits or the number of each row, or of each word."""
        parts = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            features = features_of(rows[start : start + _ROWS_AT_ONCE], self.tf_idf)
            owners, places, values = with_bias(features, self.columns)
            sums = [np.bincount(owners, values * weights[places], features.count) for weights in self.weights.T]
            parts.append(np.stack(sums, 1).astype(np.float32))
        return np.concatenate(parts)

    def tags(self, outputs: NDArray[Any]) -> list[int]:
        """Returns one sentence's tags. One follows another only if it did in training, so entities stay whole."""
        if self.may_follow is None:
            return outputs.argmax(1).tolist()
        return _best_path(outputs, np.where(self.may_follow, 0, _BARRED).astype(np.float32))

    def predict(self, cells: Cells, names: Sequence[str]) -> NDArray[Any]:
        """Returns a prediction for each row or word, numbered by `names`."""
        rows = read_cells(cells, self.problem)
        if self.problem == "regression":
            return self.outputs(rows)
        if self.may_follow is None:
            parts = (self.outputs(rows[start : start + _ROWS_AT_ONCE]) for start in range(0, len(rows), _ROWS_AT_ONCE))
            return np.concatenate([decided(reordered(own, self.names, names), self.problem) for own in parts])
        sentences = np.split(self.outputs(rows), np.cumsum([*map(len, rows)])[:-1])
        tags = [tag for sentence in sentences for tag in self.tags(sentence)]
        return reordered(np.eye(len(self.names)), self.names, names).argmax(1)[tags]
