"""The `torchmetrics` objects that an evaluation during training updates, on any number of ranks.

Importing torchmetrics takes seconds, so tasks import this module only where they train.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from bert_recipes.evaluation.scorer import TaskScorer


class Gathered(Metric):
    """One of a scorer's metrics. Each prediction goes into the row of its index, so it counts once on any rank count.

    Args:
        first: The index of the scorer's first prediction.
        shape: That of one prediction.
    """

    predictions: Tensor
    seen: Tensor

    def __init__(self, scorer: TaskScorer, name: str, first: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._first = first
        # Composer deep-copies its metrics. A closure keeps the scorer's data from being copied with them.
        self._score = lambda predictions, seen: scorer.training_scores(predictions, seen)[name]
        self.add_state("predictions", torch.zeros(scorer.prediction_count, *shape), dist_reduce_fx="sum")
        self.add_state("seen", torch.zeros(scorer.prediction_count), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, indices: Tensor) -> None:
        rows = indices - self._first
        is_in_file = (rows >= 0) & (rows < len(self.seen))
        self.predictions[rows[is_in_file]] = predictions[is_in_file].to(self.predictions)
        self.seen[rows[is_in_file]] = 1

    def compute(self) -> Tensor:
        seen = self.seen.cpu().numpy() > 0
        value = self._score(self.predictions.cpu().numpy(), seen) if seen.any() else np.nan
        return torch.from_numpy(np.asarray(value))  # A float keeps its 64 bits, and a count stays an integer.


def gathered_metrics(scorers: Sequence[TaskScorer], first: int, shape: tuple[int, ...]) -> dict[str, Metric]:
    """Returns the metrics of all evaluation files. Those of the second file end in `_2`, and so on.

    `first` is the index of the first file's first prediction, and `shape` is that of one prediction.
    """
    metrics: dict[str, Metric] = {}
    for number, scorer in enumerate(scorers, 1):
        for name in (*scorer.metric_names, *scorer.training_only):
            metrics[name if number == 1 else f"{name}_{number}"] = Gathered(scorer, name, first, shape)
        first += scorer.prediction_count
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
