"""A fine-tuned model's scores on a labelled file, with their intervals and their breakdown by class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from bert_recipes.data.inputs import Encoded
from bert_recipes.encoders.interface import Encoder
from bert_recipes.evaluation.comparisons import Comparison, compare, first_targets
from bert_recipes.evaluation.estimates import Estimate, mean_loss, proportion
from bert_recipes.evaluation.running import Progress, Query, Runner, evaluating, token_count
from bert_recipes.labelled.labels import Labels

_RESAMPLES = 1000


def resampled(comparison: Comparison) -> dict[str, Estimate]:
    """Returns each score with the middle 95% of its values when the rows or sentences are drawn again."""
    generator = np.random.RandomState(0)
    units = comparison.units
    draws = [
        comparison.weighted_scores(np.bincount(generator.randint(units, size=units), minlength=units))
        for _ in range(_RESAMPLES)
    ]
    estimates = {}
    for name, value in comparison.scores().items():
        low, high = np.percentile([draw[name] for draw in draws], [2.5, 97.5])
        estimates[name] = Estimate(value, min(float(low), value), max(float(high), value))
    return estimates


class LabelledFile:
    """Gives `loss` and the metrics that fine-tuning reports. `labels` may name classes beyond the model's."""

    def __init__(self, sequences: Sequence[Encoded], labels: Labels) -> None:
        self._queries = [Query(sequence.ids, sequence.places, segments=sequence.segments) for sequence in sequences]
        self._labels = labels
        self._begins = first_targets([len(sequence.places) for sequence in sequences])
        self.counts = {"samples": len(sequences)}

    def _losses_and_predictions(self, logits: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns a loss for each target, which is NaN where the model lacks the class, and the predictions."""
        targets, classes = self._labels.targets, logits.shape[1]
        if self._labels.problem == "regression":
            return ((logits - targets) ** 2).mean(1), logits
        if self._labels.problem == "multi_label":
            outputs, wanted = (torch.from_numpy(side) for side in (logits, targets[:, :classes]))
            losses = F.binary_cross_entropy_with_logits(outputs, wanted, reduction="none").mean(1).numpy()
            return losses, np.pad(logits > 0, ((0, 0), (0, targets.shape[1] - classes)))
        is_known = targets < classes
        losses = F.cross_entropy(
            torch.from_numpy(logits), torch.from_numpy(targets * is_known), reduction="none"
        ).numpy()
        return np.where(is_known, losses, np.nan), logits.argmax(1)

    def judge(self, encoder: Encoder, progress: Progress | None = None) -> tuple[dict[str, Estimate], dict[str, Any]]:
        """Returns the scores, and their breakdown by class."""
        with evaluating(encoder):
            logits = np.concatenate([*Runner(encoder, token_count(self._queries), progress).logits(self._queries)])
        labels = self._labels
        losses, predicted = self._losses_and_predictions(logits)
        units = np.cumsum(self._begins) - 1
        has_loss = ~np.isnan(losses) | np.isnan(logits).any(1)
        comparison = compare(labels.problem, labels.names, predicted, labels.targets, self._begins, labels.are_entities)
        scores = {"loss": mean_loss(losses[has_loss], 1, units[has_loss]), **resampled(comparison)}
        if "accuracy" in scores:  # Resampling would give no width where all rows are right.
            is_right = (predicted == labels.targets).reshape(len(units), -1).all(1)
            scores["accuracy"] = proportion(is_right, 1, units)
        return scores, comparison.breakdown()

    def score(self, encoder: Encoder, progress: Progress | None = None) -> dict[str, Estimate]:
        return self.judge(encoder, progress)[0]
