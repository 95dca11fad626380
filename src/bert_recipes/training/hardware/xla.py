"""TPUs, through torch-xla. One process drives all cores of a machine, with each microbatch's rows spread over them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from composer import Callback, Logger, State
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.data.masking import Batch
from bert_recipes.errors import UserError, first_line
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.training.objective import MaskedLM, logits_at

_SIGMAS = 5


def open_xla() -> tuple[torch.device, str, int]:
    """The device, the runtime's name, and its number of cores."""
    try:
        import torch_xla
        from torch_xla import runtime

        runtime.use_spmd()
        return torch_xla.device(), runtime.device_type(), runtime.global_runtime_device_count()
    except (ImportError, RuntimeError) as error:
        raise UserError(
            f"device=tpu, but torch-xla does not start ({first_line(error)[:300]}). Install the `tpu` extra, "
            "and put the folder of libpython on LD_LIBRARY_PATH."
        ) from None


class StaticMaskedLM(MaskedLM):
    """XLA compiles a program for each shape, so every microbatch gets the same rows, length and masked slots."""

    def __init__(self, dynamic: MaskedLM, cores: int) -> None:
        from torch_xla.distributed import spmd

        super().__init__(dynamic.model, dynamic._pad_id, sparse=dynamic._sparse)
        self._cores, self._mesh = cores, spmd.Mesh(np.arange(cores), (cores,), ("rows",))
        self._shapes: dict[bool, tuple[int, int, int]] = {}

    def fix_shape(self, training: bool, rows: int, length: int, mask_rate: float) -> None:
        slots = math.ceil(length * mask_rate + _SIGMAS * math.sqrt(length * mask_rate * (1 - mask_rate)))
        self._shapes[training] = (-(-rows // self._cores) * self._cores, length, min(slots, length))

    def to(self, *arguments: Any, **options: Any) -> "StaticMaskedLM":
        """A move to XLA makes new parameters, which would untie the embedding table from the decoder."""
        first: dict[Tensor, str] = {}
        ties = {name: first.setdefault(value, name) for name, value in self.named_parameters(remove_duplicate=False)}
        super().to(*arguments, **options)
        for name, source in ties.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(owner), attribute, self.get_parameter(source))
        return self

    def split(self, batch: Batch, rows: int) -> list[Batch]:
        return replace(batch, packing=None).split(rows)  # Each packed sequence takes a whole row.

    def _spread(self, array: NDArray[Any]) -> Tensor:
        from torch_xla.distributed import spmd

        tensor = self._to_device(array)
        spmd.mark_sharding(tensor, self._mesh, ("rows", None))
        return tensor

    def _logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        batch, (rows, length, slots) = self._usable(batch), self._shapes[self.training]
        real = np.arange(length) < np.array([*batch.lengths, *[0] * (rows - len(batch.lengths))])[:, None]

        def grid(values: NDArray[np.int64] | int, padding: int) -> NDArray[np.int64]:
            filled = np.full(real.shape, padding)
            filled[real] = values
            return filled

        labels = grid(batch.labels, IGNORED_LABEL)
        is_free = labels == IGNORED_LABEL
        # The rare row with more masks than slots gets one more program, and no target is dropped.
        places = np.argsort(is_free, axis=1, kind="stable")[:, : slots if (~is_free).sum(1).max() <= slots else length]
        inputs = {"input_ids": grid(batch.input_ids, self._pad_id), "attention_mask": grid(1, 0)}
        inputs["attention_mask"][:, 0] = 1  # A filler row attends to something.
        if batch.segments is not None:
            inputs["token_type_ids"] = grid(batch.segments, 0)
        spread = {name: self._spread(array) for name, array in inputs.items()}
        targets = self._spread(np.take_along_axis(labels, places, 1))
        if self._is_flat:
            logits = self.model._head(_at(self.model.bert(**spread).last_hidden_state, self._spread(places)))
        else:
            logits = logits_at(self.model, spread, self._spread(places), self._sparse, _at)
        return logits.flatten(0, 1).float(), targets.flatten()

    def _loss(self, batch: Batch) -> Tensor:
        logits, targets = self._logits(batch)
        return F.cross_entropy(logits, targets, reduction="sum") / (targets != IGNORED_LABEL).sum().clamp(min=1)

    def _scores(self, batch: Batch) -> dict[str, Tensor]:
        logits, targets = self._logits(batch)
        return {
            "loss": F.cross_entropy(logits, targets, reduction="sum"),
            "accuracy": (logits.argmax(1) == targets).sum(),
        }


def _at(states: Tensor, places: Tensor) -> Tensor:
    """Within each row, so that no core needs another's."""
    return states.gather(1, places[:, :, None].expand(-1, -1, states.shape[2]))


class Programs(Callback):
    """Ends XLA's lazy graph at the same points of every step. Composer does so only after a backward pass."""

    def __init__(self, optimizer: Any) -> None:
        import torch_xla

        self._xla = torch_xla
        optimizer.register_step_post_hook(lambda *_: torch_xla.sync())

    def batch_start(self, state: State, logger: Logger) -> None:
        self._xla.manual_seed(torch.default_generator.initial_seed() >> 1)  # It is the step's own.

    def eval_before_forward(self, state: State, logger: Logger) -> None:
        self._xla.sync()

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        self._xla.sync()

    def batch_end(self, state: State, logger: Logger) -> None:
        from torch_xla.debug import metrics

        logger.log_metrics({"xla_compilations": (metrics.metric_data("CompileTime") or [0])[0]})
