"""An objective and its data, in the forms that Composer's Trainer takes."""

from collections.abc import Sequence
from typing import Any

import torch
from composer import ComposerModel, DataSpec
from torch import Tensor
from torchmetrics import Metric

from bert_recipes.data.batch import Batch
from bert_recipes.data.loader import BatchLoader
from bert_recipes.training.objective import Objective


class MeanPerTarget(Metric):
    """The mean of one of the sums that `Objective.evaluate` returns."""

    total: Tensor
    count: Tensor

    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key
        for name in ("total", "count"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, sums: dict[str, Tensor], targets: int) -> None:
        self.total += sums[self.key]
        self.count += targets

    def compute(self) -> Tensor:
        return self.total / self.count


class ObjectiveModel(ComposerModel):
    """It has the objective's own submodules, so that weights have the same names in both."""

    objective: Objective

    def __init__(self, objective: Objective, means: Sequence[str]) -> None:
        super().__init__()
        shared = {name: vars(objective)[name] for name in ("_modules", "_parameters", "_buffers")}
        self.__dict__.update(shared, objective=objective)
        self._means = means

    def train(self, mode: bool = True) -> "ObjectiveModel":
        self.training = mode
        self.objective.train(mode)
        return self

    def to(self, *arguments: Any, **options: Any) -> "ObjectiveModel":
        self.objective.to(*arguments, **options)
        return self

    def forward(self, batch: Batch) -> Tensor:
        return self.objective(batch)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return outputs

    def eval_forward(self, batch: Batch, outputs: object = None) -> dict[str, Tensor]:
        return self.objective.evaluation_forward(batch)

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        return {} if is_train else {**{name: MeanPerTarget(name) for name in self._means}, **self.objective.metrics()}

    def update_metric(self, batch: Batch, outputs: dict[str, Tensor], metric: Metric) -> None:
        if not batch.target_count:
            return
        if isinstance(metric, MeanPerTarget):
            metric.update(outputs, batch.target_count)
        else:
            metric.update(outputs["predictions"], outputs["targets"])


def data_spec(loader: BatchLoader, objective: Objective) -> DataSpec:
    return DataSpec(
        loader,
        split_batch=objective.split,
        get_num_samples_in_batch=lambda batch: batch.samples,
        # Composer weights each microbatch by its share of the global batch's targets.
        # It divides by their number, which therefore must not be 0.
        get_num_tokens_in_batch=lambda batch: {
            "total": len(batch.input_ids),
            "loss_generating": float(batch.target_count) or 1e-12,
        },
    )
