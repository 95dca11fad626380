"""Metrics of the predictions of a whole evaluation, on any number of ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric

Score = Callable[[NDArray[Any], NDArray[Any]], dict[str, float]]


class Gathered(Metric):
    """Puts each prediction in the row of its index, so that every one counts once on any number of ranks.

    Args:
        rows: The indices of its predictions.
        width: The numbers in one prediction.
        score: Takes the table of predictions, and which of its rows the evaluation has reached.
        name: The one of its scores that this metric gives.
    """

    table: Tensor
    seen: Tensor

    def __init__(self, rows: range, width: int, score: Score, name: str) -> None:
        super().__init__()
        self._first = rows.start
        self._score = score
        self._name = name
        self.add_state("table", torch.zeros(len(rows), width), dist_reduce_fx="sum")
        self.add_state("seen", torch.zeros(len(rows)), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, indices: Tensor) -> None:
        indices = indices - self._first
        own = (indices >= 0) & (indices < len(self.seen))
        self.table[indices[own]] = predictions[own].to(self.table)
        self.seen[indices[own]] = 1

    def compute(self) -> Tensor:
        seen = self.seen.cpu().numpy() > 0
        value = self._score(self.table.cpu().numpy(), seen)[self._name] if seen.any() else torch.nan
        return torch.tensor(value, dtype=torch.float64)


def gathered_metrics(files: Sequence[tuple[int, Sequence[str], Score]], first: int, width: int) -> dict[str, Metric]:
    """Returns the metrics of all evaluation files. Those of the second file end in `_2`, and so on.

    Each file has its number of predictions, the names of its scores, and the function that gives those.
    `first` is the index of the first file's first prediction.
    """
    metrics: dict[str, Metric] = {}
    for number, (count, names, score) in enumerate(files, 1):
        for name in names:
            metrics[name if number == 1 else f"{name}_{number}"] = Gathered(
                range(first, first + count), width, score, name
            )
        first += count
    return metrics


class MeanOfRows(Metric):
    """The mean over all predictions of a function of a prediction and its target."""

    total: Tensor
    count: Tensor

    def __init__(self, each: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._each = each
        for name in ("total", "count"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        self.total += self._each(predictions, targets).sum()
        self.count += len(targets)

    def compute(self) -> Tensor:
        return self.total / self.count
