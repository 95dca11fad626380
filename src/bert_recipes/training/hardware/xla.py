"""TPUs, through torch-xla. One process drives all cores of a machine, with each microbatch's rows spread over them."""

import math

import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from torch import Tensor

from bert_recipes.data.batch import Batch
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError, first_line
from bert_recipes.model.modeling import IGNORED_LABEL

_SIGMAS = 5


def open_xla() -> tuple[torch.device, str, int]:
    """Returns the device, the runtime's name, and its number of cores."""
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


class FixedGrid:
    """XLA compiles a program for each shape, so every microbatch gets the same rows, length and masked slots."""

    def __init__(self, encoder: Encoder, cores: int, rows: int, length: int, mask_rate: float) -> None:
        from torch_xla.distributed import spmd

        self._encoder = encoder
        self._mesh = spmd.Mesh(np.arange(cores), (cores,), ("rows",))
        self._rows = math.ceil(rows / cores) * cores
        self._length = length
        slots = math.ceil(length * mask_rate + _SIGMAS * math.sqrt(length * mask_rate * (1 - mask_rate)))
        self._slots = min(slots, length)

    def _spread(self, array: NDArray[np.int64]) -> Tensor:
        """Moves an array to the device, with its rows spread over the cores."""
        from torch_xla.distributed import spmd

        tensor = self._encoder.to_device(array)
        spmd.mark_sharding(tensor, self._mesh, ("rows", None))
        return tensor

    def logits_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns a row for each slot. A slot without a mask has `IGNORED_LABEL` as its target."""
        batch = self._encoder.usable(batch)
        lengths = np.pad(batch.lengths, (0, self._rows - len(batch.lengths)))
        real = np.arange(self._length) < lengths[:, None]

        def grid(values: NDArray[np.int64] | int, padding: int) -> NDArray[np.int64]:
            filled = np.full(real.shape, padding)
            filled[real] = values
            return filled

        labels = grid(batch.labels, IGNORED_LABEL)
        is_masked = labels != IGNORED_LABEL
        # The causal stage, and the rare row with more masks than slots, get one more program, and no target is dropped.
        slots = self._slots if is_masked.sum(1).max() <= self._slots else self._length
        places = np.argsort(~is_masked, axis=1, kind="stable")[:, :slots]
        inputs = {"input_ids": grid(batch.input_ids, self._encoder.pad_id), "attention_mask": grid(1, 0)}
        inputs["attention_mask"][:, 0] = 1  # A filler row attends to something.
        if batch.segments is not None:
            inputs["token_type_ids"] = grid(batch.segments, 0)
        spread = {name: self._spread(array) for name, array in inputs.items()}
        targets = self._spread(np.take_along_axis(labels, places, 1))
        logits = self._encoder.grid_logits(spread, self._spread(places), batch.is_causal)
        return rearrange(logits, "rows slots vocabulary -> (rows slots) vocabulary").float(), targets.flatten()
