"""Either kind of model as Composer wants it, and the masked-LM objective."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from composer import ComposerModel, DataSpec
from composer.core import get_precision_context
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric

from bert_recipes.data.loader import BatchLoader
from bert_recipes.data.masking import Batch
from bert_recipes.model.modeling import IGNORED_LABEL, MosaicBertPreTrainedModel
from bert_recipes.training.hardware.precision import adapt_to_cpu_bf16, autocast

_ROWS_OF_LOGITS = 256
_CPU = torch.device("cpu")


class PerMaskedToken(Metric):
    """The mean of one of `eval_forward`'s sums."""

    total: Tensor
    count: Tensor

    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key
        for name in ("total", "count"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, sums: dict[str, Tensor], masked: int) -> None:
        self.total += sums[self.key]
        self.count += masked

    def compute(self) -> Tensor:
        return self.total / self.count


def _flat(states: Tensor, places: Tensor) -> Tensor:
    return states.flatten(0, 1).index_select(0, places)


def logits_at(model: Any, inputs: dict[str, Tensor], places: Tensor, sparse: bool, take: Any = _flat) -> Tensor:
    """A `transformers` model's logits at `places` of its flattened batch. With `sparse`, its head sees only those."""
    if not sparse:
        return take(model(**inputs).logits, places)

    def keep_places(module: Any, arguments: Any, output: Any) -> None:
        states = take(output["last_hidden_state"], places)
        output["last_hidden_state"] = states[None] if states.ndim == 2 else states

    with model.base_model.register_forward_hook(keep_places):
        logits = model(**inputs, return_dict=True).logits
    return logits[0] if places.ndim == 1 else logits


class Objective(ComposerModel):
    """Predicts at the positions that have a label. Batches stay on the host until here, where indices are worked out
    without waiting for the device.
    """

    def __init__(self, model: Any, pad_id: int, pin_memory: bool = False) -> None:
        super().__init__()
        self.model, self._pad_id, self._pin_memory = model, pad_id, pin_memory
        self._is_flat = isinstance(model, MosaicBertPreTrainedModel)
        self._dtype_on_cpu = torch.float32

    def compute_on_cpu_in(self, dtype: torch.dtype) -> None:
        """On other devices Composer sets the precision."""
        self._dtype_on_cpu = dtype
        if dtype == torch.bfloat16 and not self._is_flat:
            adapt_to_cpu_bf16(self.model)

    def forward(self, batch: Batch) -> Tensor:
        with autocast(_CPU, self._dtype_on_cpu):
            return self._loss(batch)

    def eval_forward(self, batch: Batch, outputs: Any = None) -> dict[str, Tensor]:
        with autocast(_CPU, self._dtype_on_cpu):
            return self._scores(batch)

    @abstractmethod
    def _loss(self, batch: Batch) -> Tensor:
        """The mean over the batch's labels."""

    @abstractmethod
    def _scores(self, batch: Batch) -> dict[str, Tensor]:
        """What the metrics are updated with."""

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters())

    def _to_device(self, array: NDArray[Any]) -> Tensor:
        tensor, device = torch.from_numpy(array), self.model.device
        pin = self._pin_memory and device.type == "cuda"
        return (tensor.pin_memory() if pin else tensor).to(device, non_blocking=True)

    def split(self, batch: Batch, rows: int) -> list[Batch]:
        return batch.split(rows)

    def _usable(self, batch: Batch) -> Batch:
        if not batch.lengths:  # A rank that the last batch did not reach must still join in the gradient sum.
            return Batch(np.array([self._pad_id]), np.array([IGNORED_LABEL]), [1])
        return batch if getattr(self.model.config, "type_vocab_size", 0) > 1 else replace(batch, segments=None)

    def _flat_states(self, batch: Batch) -> Tensor:
        """MosaicBERT's final states at the labelled positions."""
        types = None if batch.segments is None else self._to_device(batch.segments)
        positions = self._to_device(batch.positions)
        return self.model._states_at(self._to_device(batch.input_ids), batch.lengths, positions, types)

    def _padded(self, batch: Batch, width: int | None = None) -> tuple[dict[str, Tensor], NDArray[np.int64]]:
        """A `transformers` model's inputs, and the labelled places in them. With `width`, rows are cut into pieces."""
        longest = max(batch.lengths)
        width = min(width or longest, longest)
        real = np.arange(-(-longest // width) * width) < np.array(batch.lengths)[:, None]
        real = real.reshape(-1, width)
        real = real[real[:, 0]]
        grid = np.full(real.shape, self._pad_id)
        grid[real] = batch.input_ids
        inputs = {"input_ids": self._to_device(grid), "attention_mask": self._to_device(real.astype(np.int64))}
        # Under Composer's ALiBi, the model's own zeros would end with its original position table.
        if batch.segments is not None or self.model.config.model_type == "bert":
            types = np.zeros_like(grid)
            types[real] = 0 if batch.segments is None else batch.segments
            inputs["token_type_ids"] = self._to_device(types)
        return inputs, np.flatnonzero(real)[batch.positions]

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return outputs

    def update_metric(self, batch: Batch, outputs: dict[str, Tensor], metric: Metric) -> None:
        metric.update(outputs, batch.target_count)


class MaskedLM(Objective):
    """With `training_length`, a padded model trains on pieces of that length, as Composer's ALiBi does."""

    def __init__(
        self,
        model: Any,
        pad_id: int,
        pin_memory: bool = False,
        training_length: int | None = None,
        sparse: bool = False,
    ) -> None:
        super().__init__(model, pad_id, pin_memory)
        self._sparse, self._training_length = sparse, training_length

    def _predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """At the masked positions: MosaicBERT's final states or a baseline's logits, and the targets."""
        batch = self._usable(batch)
        targets = self._to_device(batch.labels[batch.positions])
        if self._is_flat:
            return self._flat_states(batch), targets
        inputs, places = self._padded(batch, self._training_length if self.training else None)
        return logits_at(self.model, inputs, self._to_device(places), self._sparse), targets

    def _loss(self, batch: Batch) -> Tensor:
        """The mean loss of the masked tokens, or 0 if there are none."""
        predicted, targets = self._predict(batch)
        if self._is_flat:
            return self.model._head.loss(predicted, targets)
        return F.cross_entropy(predicted.float(), targets, reduction="sum") / max(len(targets), 1)

    def _logits_in_chunks(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        predicted, targets = self._predict(batch)
        for chunk, target in zip(predicted.split(_ROWS_OF_LOGITS), targets.split(_ROWS_OF_LOGITS), strict=True):
            yield self.model._head(chunk) if self._is_flat else chunk, target

    def _scores(self, batch: Batch) -> dict[str, Tensor]:
        sums = {name: torch.zeros((), dtype=torch.float64, device=self.model.device) for name in ("loss", "accuracy")}
        for logits, targets in self._logits_in_chunks(batch):
            sums["loss"] += F.cross_entropy(logits.float(), targets, reduction="sum")
            sums["accuracy"] += (logits.argmax(1) == targets).sum()
        return sums

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        return {} if is_train else {name: PerMaskedToken(name) for name in ("loss", "accuracy")}


def trial_step(objective: Objective, precision: str, batch: Batch) -> None:
    """Leaves the model's own gradients alone."""
    with get_precision_context(precision):
        loss = objective(batch)
    torch.autograd.grad(loss, [p for p in objective.parameters() if p.requires_grad], allow_unused=True)


def data_spec(loader: BatchLoader, objective: Objective) -> DataSpec:
    return DataSpec(
        loader,
        split_batch=objective.split,
        get_num_samples_in_batch=lambda batch: batch.samples,
        # Composer weights each microbatch by its share of the global batch's masked tokens, and divides by their
        # number, which therefore must not be 0.
        get_num_tokens_in_batch=lambda batch: {
            "total": len(batch.input_ids),
            "loss_generating": float(batch.target_count) or 1e-12,
        },
    )
