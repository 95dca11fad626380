"""The one interface for scoring a model. `evaluate`, a recipe's `probes` and its `test_file` all call `Scorer.score`.

A fine-tuning task defines its metrics once, as a `TaskScorer`. The evaluation during training gathers its objective's
predictions and hands them to the same scorer, so every way to score a file gives the same numbers.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bert_recipes.encoders.interface import Encoder
from bert_recipes.evaluation.estimates import Estimate, Resamples, is_loss, proportion
from bert_recipes.inference.running import Progress
from bert_recipes.tokenization.tokenizer import MANY_UNKNOWN, Tokenizer

_RESAMPLES = 1000


@dataclass
class Measurement:
    scores: dict[str, Estimate]
    details: dict[str, Any] = field(default_factory=dict)  # Further values for the JSON, such as `confusion`.


class Premise(NamedTuple):
    """What two models must have in common for their scores to be compared."""

    value: Hashable
    otherwise: str  # It completes "not comparable, since".


class Scorer(ABC):
    """Data that is prepared once for a tokenizer, and then scores any number of encoders."""

    counts: dict[str, int]  # How much data the scores rest on.
    premises: Mapping[str, Premise] = MappingProxyType({})  # By the scores' names.
    doubt: str | None = None  # Why the scores mean little, if they do. They are then not published.
    # From the model's scores, it gives those of the baselines and the model's lead over each.
    judge: Callable[[Mapping[str, Estimate]], dict[str, Any]] | None = None

    @abstractmethod
    def score(self, encoder: Encoder, progress: Progress | None = None) -> Measurement:
        """Scores the encoder, and leaves it and the random generators as they were."""


class Comparison(ABC):
    """A model's predictions against the right answers."""

    @abstractmethod
    def scores(self) -> dict[str, float]:
        """Returns the scores by name."""

    @abstractmethod
    def estimates(self, names: Sequence[str]) -> dict[str, Estimate]:
        """Returns some of the scores with their intervals, which may take far longer."""

    def breakdown(self) -> dict[str, Any]:
        """Returns the scores `per_class` and the `confusion` matrix, where the problem has them."""
        return {}


@dataclass
class Means(Comparison):
    """Scores that are means over rows. Only a score from 0 to 1 has an interval."""

    columns: Mapping[str, NDArray[Any]]  # Each score has a value for each row.
    units: ArrayLike  # Rows with the same number succeed and fail together, so they count as one draw.
    factor: float = 1  # With 100, the scores are in percent.

    def scores(self) -> dict[str, float]:
        return {name: self.factor * float(column.mean(dtype=float)) for name, column in self.columns.items()}

    def estimates(self, names: Sequence[str]) -> dict[str, Estimate]:
        return {name: proportion(self.columns[name], 1, self.units).scaled(self.factor) for name in names}


class Bootstrapped(Comparison):
    """Scores that are no means, such as F1. An interval is the middle 95% of a score when the units are drawn again."""

    units: int  # The number of rows or sentences.

    @abstractmethod
    def weighted_scores(self, weights: NDArray[np.int64]) -> dict[str, float]:
        """Returns the scores when each unit counts as often as its weight says."""

    def scores(self) -> dict[str, float]:
        return self.weighted_scores(np.ones(self.units, np.int64))

    def estimates(self, names: Sequence[str]) -> dict[str, Estimate]:
        generator = np.random.RandomState(0)
        draws = [
            self.weighted_scores(np.bincount(generator.randint(self.units, size=self.units), minlength=self.units))
            for _ in range(_RESAMPLES)
        ]
        scores, estimates = self.scores(), {}
        for name in names:
            values = np.array([draw[name] for draw in draws])
            low, high = np.percentile(values, [2.5, 97.5]).tolist()
            noise = Resamples(self.units, values, 0 if is_loss(name) else 1 / self.units)
            estimates[name] = Estimate(scores[name], min(low, scores[name]), max(high, scores[name]), noise)
        return estimates


class TaskScorer(Scorer):
    """The metrics of a fine-tuning task on one file."""

    metric_names: Sequence[str]
    training_only: Sequence[str] = ()  # Further values of `training_scores`, which have no interval.
    prediction_count: int

    @abstractmethod
    def predict(self, encoder: Encoder, progress: Progress | None) -> NDArray[Any]:
        """Returns the predictions for the whole file, in the form that the task's `Objective.evaluate` gives them."""

    @abstractmethod
    def compare(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> Comparison:
        """Compares the predictions that `seen` marks, at least one. An evaluation in training may stop early."""

    def training_scores(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> dict[str, float]:
        """Returns the values of `metric_names` and `training_only`."""
        return self.compare(predictions, seen).scores()

    def measure(self, predictions: NDArray[Any]) -> Measurement:
        """Scores the predictions for the whole file."""
        comparison = self.compare(predictions, np.ones(len(predictions), bool))
        return Measurement(comparison.estimates(self.metric_names), {**self.counts, **comparison.breakdown()})

    def score(self, encoder: Encoder, progress: Progress | None = None) -> Measurement:
        return self.measure(self.predict(encoder, progress))


def unknown_tokens_doubt(sequences: Iterable[NDArray[Any]], tokenizer: Tokenizer) -> str | None:
    """Returns a scorer's `doubt` if the tokenizer does not know many of these sequences' tokens."""
    ids = np.concatenate([[], *sequences])
    ids = ids[~np.isin(ids, [*tokenizer.prefix, *tokenizer.suffix])]
    share = np.count_nonzero(ids == tokenizer.unknown_id) / max(len(ids), 1)
    return f"{share:.0%} of the tokens are unknown to the model" if share > MANY_UNKNOWN else None


def overlap_f1(predicted: Sequence[Hashable], reference: Sequence[Hashable]) -> float:
    """Returns the F1 of the items that two bags share, as SQuAD's F1 and ROUGE-N do."""
    shared = (Counter(predicted) & Counter(reference)).total()
    return 2 * shared / (len(predicted) + len(reference)) if shared else 0.0
