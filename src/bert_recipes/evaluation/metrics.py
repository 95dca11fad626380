"""The scores of labelled data, as the `torchmetrics` objects that an evaluation during training updates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric

from bert_recipes.evaluation.comparisons import compare, first_targets
from bert_recipes.labelled.labels import Labels

_DISTINCT = "distinct_predictions"


class Collected(Metric):
    """Puts each prediction at its target's index, so that every row counts once and in order on any rank count."""

    predicted: Tensor
    seen: Tensor

    def __init__(self, name: str, labels: Labels, first: int, begins: NDArray[Any]) -> None:
        """`labels` has the targets of one sheet, the first of which has the index `first` in a batch."""
        super().__init__()
        self._name = name
        self._labels = labels
        self._first = first
        self._begins = begins
        self.add_state("predicted", torch.zeros(labels.targets.shape), dist_reduce_fx="sum")
        self.add_state("seen", torch.zeros(len(labels.targets)), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, indices: Tensor) -> None:
        indices = indices - self._first
        own = (indices >= 0) & (indices < len(self.seen))
        self.predicted[indices[own]] = predictions[own].to(self.predicted.dtype)
        self.seen[indices[own]] = 1

    def compute(self) -> Tensor:
        seen = self.seen.cpu().numpy() > 0
        if not seen.any():
            return torch.tensor(torch.nan)
        predicted, labels = self.predicted.cpu().numpy()[seen], self._labels
        if self._name == _DISTINCT:
            return torch.tensor(len(np.unique(predicted.round(4), axis=0)))
        true = labels.targets[seen]
        comparison = compare(labels.problem, labels.names, predicted, true, self._begins[seen], labels.are_entities)
        return torch.tensor(comparison.scores()[self._name], dtype=torch.float64)


def metrics_for(labels: Labels, sheets: Sequence[Sequence[int]], first: int) -> dict[str, Metric]:
    """Returns the metrics of all evaluation sheets. Those of the second sheet end in `_2`, and so on.

    `sheets` has the number of targets in each sequence of each sheet. `first` is the index of the first of them all.
    """
    one = labels.targets[:1]
    names = compare(labels.problem, labels.names, one, one, np.ones(1, bool), labels.are_entities).scores()
    metrics: dict[str, Metric] = {}
    for number, counts in enumerate(sheets, 1):
        own = replace(labels, targets=labels.targets[first : first + sum(counts)])
        begins = first_targets(counts)
        for name in names:
            metrics[name if number == 1 else f"{name}_{number}"] = Collected(name, own, first, begins)
        metrics.setdefault(_DISTINCT, Collected(_DISTINCT, own, first, begins))
        first += sum(counts)
    return metrics
