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
    """The mean of one of the sums that `Objective.evaluate` returns, over all data or over one stream."""

    total: Tensor
    count: Tensor

    def __init__(self, key: str, stream: str | None = None) -> None:
        super().__init__()
        self.key = key
        self.stream = stream
        for name in ("total", "count"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, sums: dict[str, Tensor], batch: Batch) -> None:
        if self.stream is None or self.stream in (batch.streams or ()):
            self.total += sums[self.key]
            self.count += batch.target_count

    def compute(self) -> Tensor:
        return self.total / self.count


class ObjectiveModel(ComposerModel):
    """It has the objective's own submodules, so that weights have the same names in both."""

    objective: Objective

    def __init__(self, objective: Objective, means: Sequence[str], streams: Sequence[str] = ()) -> None:
        super().__init__()
        shared = {name: vars(objective)[name] for name in ("_modules", "_parameters", "_buffers")}
        self.__dict__.update(shared, objective=objective)
        self._means = means
        self._streams = streams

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
        if is_train:
            return {}
        means = {name: MeanPerTarget(name) for name in self._means}
        by_stream = {f"loss/{stream}": MeanPerTarget("loss", stream) for stream in self._streams}
        return {**means, **self.objective.metrics(), **by_stream}

    def update_metric(self, batch: Batch, outputs: dict[str, Tensor], metric: Metric) -> None:
        has_sentence_labels = batch.sentence_labels is not None and len(batch.sentence_labels) > 0
        if not (batch.target_count or has_sentence_labels):
            return
        if isinstance(metric, MeanPerTarget):
            metric.update(outputs, batch)
        else:
            metric.update(outputs["predictions"], outputs["targets"])


def data_spec(loader: BatchLoader, objective: Objective, by_stream: bool = False) -> DataSpec:
    """With `by_stream`, no microbatch mixes streams, so that each stream's loss can be told from the sums."""

    def split(batch: Batch, rows: int) -> list[Batch]:
        return [
            micro for part in (batch.by_stream() if by_stream else [batch]) for micro in objective.split(part, rows)
        ]

    return DataSpec(
        loader,
        split_batch=split,
        get_num_samples_in_batch=lambda batch: batch.samples,
        # Composer weights each microbatch by its share of the global batch's targets.
        # It divides by their number, which therefore must not be 0.
        get_num_tokens_in_batch=lambda batch: {
            "total": len(batch.input_ids),
            "loss_generating": float(batch.target_count) or 1e-12,
        },
    )
