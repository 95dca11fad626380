"""Predictions against the true labels, for each kind of problem. The scores are those of scikit-learn and seqeval.

Every score takes a weight for each row or sentence, so that resampling them is only a change of weights.
A score that would divide by zero is 0.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.labelled.spans import spans

Weights = NDArray[np.int64]  # How often each row or sentence counts.
Events = tuple[
    NDArray[np.int64], NDArray[np.int64]
]  # For each occurrence of a class: its row or sentence, and the class.


def _ratio(numerator: Any, denominator: Any) -> Any:
    return numerator / np.where(denominator == 0, 1, denominator)


class Comparison(ABC):
    units: int  # The number of rows or sentences.

    @abstractmethod
    def weighted_scores(self, weights: Weights) -> dict[str, float]:
        """Returns the scores by name. The first one picks the best checkpoint."""

    def scores(self) -> dict[str, float]:
        return self.weighted_scores(np.ones(self.units, np.int64))

    def breakdown(self) -> dict[str, Any]:
        """Returns the scores `per_class` and the `confusion` matrix, where the problem has them."""
        return {}


class _Counts:
    """How often each class is predicted rightly, is predicted, and is true."""

    def __init__(self, names: Sequence[str], right: Events, predicted: Events, true: Events) -> None:
        self.names = names
        self._events = (right, predicted, true)

    def by_class(self, weights: Weights) -> NDArray[np.float64]:
        """Returns the three counts: (3, classes)."""
        return np.array([np.bincount(kinds, weights[units], len(self.names)) for units, kinds in self._events])

    @staticmethod
    def rates(counts: NDArray[np.float64]) -> dict[str, Any]:
        right, predicted, true = counts
        return {
            "f1": _ratio(2 * right, predicted + true),
            "precision": _ratio(right, predicted),
            "recall": _ratio(right, true),
        }

    def per_class(self, units: int) -> dict[str, dict[str, float]]:
        counts = self.by_class(np.ones(units, np.int64))
        return {
            name: {**{rate: float(value) for rate, value in self.rates(own).items()}, "support": int(own[2])}
            for name, own in zip(self.names, counts.T, strict=True)
        }


def _confusion(names: Sequence[str], predicted: Any, true: Any) -> dict[str, Any]:
    """A row is a true class, and a column a predicted one."""
    counts = np.zeros((len(names), len(names)), np.int64)
    np.add.at(counts, (np.asarray(true, np.int64), np.asarray(predicted, np.int64)), 1)
    return {"labels": [*names], "counts": counts.tolist()}


class Classes(Comparison):
    """One class for each row, or for each word. `unit_of` numbers the rows or sentences, from 0."""

    def __init__(
        self, names: Sequence[str], predicted: NDArray[Any], true: NDArray[Any], unit_of: NDArray[Any]
    ) -> None:
        self.units = int(unit_of[-1]) + 1
        self._pairs = (predicted, true)
        is_right = predicted == true
        self._counts = _Counts(names, (unit_of[is_right], true[is_right]), (unit_of, predicted), (unit_of, true))

    def weighted_scores(self, weights: Weights) -> dict[str, float]:
        right, predicted, true = counts = self._counts.by_class(weights)
        total = true.sum()
        f1 = _Counts.rates(counts)["f1"]
        macro_f1 = f1[predicted + true > 0].mean()  # A class that neither side has does not count.
        spread = np.sqrt((total**2 - predicted @ predicted) * (total**2 - true @ true))
        return {
            "accuracy": float(right.sum() / total),
            "f1": float(f1[1] if len(f1) == 2 else macro_f1),
            "macro_f1": float(macro_f1),
            "matthews": float(_ratio(right.sum() * total - predicted @ true, spread)),
        }

    def breakdown(self) -> dict[str, Any]:
        return {
            "per_class": self._counts.per_class(self.units),
            "confusion": _confusion(self._counts.names, *self._pairs),
        }


class Entities(Comparison):
    """Tags that mark entities. An entity is right only if its type, its first word and its last word are."""

    def __init__(
        self, names: Sequence[str], predicted: NDArray[Any], true: NDArray[Any], unit_of: NDArray[Any]
    ) -> None:
        self._words = Classes(names, predicted, true, unit_of)
        self.units = self._words.units
        starts = {*np.flatnonzero(np.diff(unit_of, prepend=-1)).tolist()}
        self._found, self._true = (
            {*spans([names[tag] for tag in tags.tolist()], starts)} for tags in (predicted, true)
        )
        kinds = sorted({kind for kind, _, _ in self._found | self._true})

        def events(entities: set[tuple[str, int, int]]) -> Events:
            rows = np.array([(unit_of[start], kinds.index(kind)) for kind, start, _ in entities], np.int64).reshape(
                -1, 2
            )
            return rows[:, 0], rows[:, 1]

        self._counts = _Counts(kinds, events(self._found & self._true), events(self._found), events(self._true))

    def weighted_scores(self, weights: Weights) -> dict[str, float]:
        rates = _Counts.rates(self._counts.by_class(weights).sum(1))
        return {
            **{name: float(rate) for name, rate in rates.items()},
            "accuracy": self._words.weighted_scores(weights)["accuracy"],
        }

    def breakdown(self) -> dict[str, Any]:
        """In the matrix, `O` stands for there being no entity with just those words."""
        names = [*self._counts.names, "O"]
        found, true = (
            {(start, stop): names.index(kind) for kind, start, stop in side} for side in (self._found, self._true)
        )
        places = sorted({*found, *true})
        sides = ([side.get(place, len(names) - 1) for place in places] for side in (found, true))
        return {"per_class": self._counts.per_class(self.units), "confusion": _confusion(names, *sides)}


class LabelSets(Comparison):
    """Any number of labels for each row. Both sides are (rows, labels)."""

    def __init__(self, names: Sequence[str], predicted: NDArray[Any], true: NDArray[Any]) -> None:
        self.units = len(true)
        self._is_exact = (predicted == true).all(1)
        right, found, wanted = (np.nonzero(flags) for flags in (predicted * true, predicted, true))
        self._counts = _Counts(names, (right[0], right[1]), (found[0], found[1]), (wanted[0], wanted[1]))

    def weighted_scores(self, weights: Weights) -> dict[str, float]:
        counts = self._counts.by_class(weights)
        return {
            "f1": float(_Counts.rates(counts.sum(1))["f1"]),
            "macro_f1": float(_Counts.rates(counts)["f1"].mean()),
            "accuracy": float(np.average(self._is_exact, weights=weights)),
        }

    def breakdown(self) -> dict[str, Any]:
        """Each label has a matrix of its own, [[neither, only predicted], [only true, both]]."""
        per_class: dict[str, Any] = self._counts.per_class(self.units)
        counts = self._counts.by_class(np.ones(self.units, np.int64)).astype(int).T.tolist()
        for own, (right, predicted, true) in zip(per_class.values(), counts, strict=True):
            own["confusion"] = [[self.units - predicted - true + right, predicted - right], [true - right, right]]
        return {"per_class": per_class}


def _ranks(values: NDArray[Any]) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[which]


def _correlation(first: NDArray[Any], second: NDArray[Any]) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


class Numbers(Comparison):
    """One number for each row."""

    def __init__(self, predicted: NDArray[Any], true: NDArray[Any]) -> None:
        self.units = len(true)
        self._sides = np.array([predicted.ravel(), true.ravel()], np.float64)

    def weighted_scores(self, weights: Weights) -> dict[str, float]:
        predicted, true = np.repeat(self._sides, weights, axis=1)
        if not np.isfinite(predicted).all():
            return dict.fromkeys(("spearman", "pearson", "mse"), np.nan)
        return {
            "spearman": _correlation(_ranks(predicted), _ranks(true)),
            "pearson": _correlation(predicted, true),
            "mse": float(np.mean((predicted - true) ** 2)),
        }


def first_targets(counts: Sequence[int]) -> NDArray[np.bool_]:
    """Returns for each target whether it begins a sequence. `counts` has the number of targets in each sequence."""
    begins = np.zeros(sum(counts), bool)
    begins[np.cumsum([0, *counts[:-1]])] = True
    return begins


def compare(
    problem: str,
    names: Sequence[str],
    predicted: NDArray[Any],
    true: NDArray[Any],
    begins: NDArray[Any],
    are_entities: bool = False,
) -> Comparison:
    """`begins` says of each target whether it is the first of its row or sentence. There is at least one target."""
    if problem == "regression":
        return Numbers(predicted, true)
    if problem == "multi_label":
        return LabelSets(names, predicted, true)
    kind = Entities if are_entities else Classes
    return kind(names, predicted.astype(np.int64), true, np.cumsum(begins) - 1)
