"""The microbatch and the peak memory of a rank, from the model's own step on fake tensors."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from bert_recipes.console import notice
from bert_recipes.data.batch import Batch
from bert_recipes.data.loader import BatchLoader
from bert_recipes.errors import UserError
from bert_recipes.model import attention, backends, cpu
from bert_recipes.planning.rehearsal import Rehearsal
from bert_recipes.training.hardware import microbatch
from bert_recipes.training.hardware.disk import state_bytes
from bert_recipes.training.hardware.gpus import Gpu
from bert_recipes.training.hardware.memory import HEAP_OVER_TENSORS, PeakTracker, on_fake_tensors
from bert_recipes.training.optimizer import state_copies

_CUDA_CONTEXT = 2**30  # With the kernels' scratch and NCCL's buffers.
_TRAINER_BYTES = 60 * 2**20


@dataclass(frozen=True)
class Memory:
    microbatch: int
    largest: int  # That fits, up to a rank's share of the batch.
    peak: int
    operations: int  # In a microbatch's forward and backward pass.


@contextlib.contextmanager
def _gpu_kernels(gpu: Gpu) -> Iterator[None]:
    """On a GPU, dropout keeps a byte for each element, and attention with dropout does not keep its matrix.

    The functions themselves are replaced, since gradient checkpointing calls them again in the backward pass.
    """
    attend = F.scaled_dot_product_attention

    def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(x, p, True)[0] if p and training else x

    def without_dropout(*arguments: Any, **options: Any) -> Tensor:
        return attend(*arguments[:4], **{**options, "dropout_p": 0.0})

    functions = {"dropout": dropout, "scaled_dot_product_attention": without_dropout}
    own_functions = {name: getattr(F, name) for name in functions}
    own_backend, own_products = backends.BACKENDS["sdpa"], cpu.attention_by_products
    vars(F).update(functions)
    vars(cpu).update(attention_by_products=without_dropout)
    if not gpu.has_bf16:  # Cards older than Ampere have neither flash-attn nor FlexAttention, and take the padded form.
        backends.BACKENDS["sdpa"] = attention.sdpa_padded
    try:
        yield
    finally:
        vars(F).update(own_functions)
        vars(cpu).update(attention_by_products=own_products)
        backends.BACKENDS["sdpa"] = own_backend


def _trial(rehearsal: Rehearsal, gpu: Gpu | None, batch: Batch) -> PeakTracker:
    step = functools.partial(microbatch.trial_step, rehearsal.objective, rehearsal.plan.hardware.precision, batch)
    with _gpu_kernels(gpu) if gpu else contextlib.nullcontext():
        return on_fake_tensors(step)


class _OnGpu:
    """Which microbatches of a loader fit."""

    def __init__(self, rehearsal: Rehearsal, gpu: Gpu, ranks: int, loader: BatchLoader) -> None:
        self._rehearsal = rehearsal
        self._gpu = gpu
        self._dataset = loader.dataset
        self._trials: dict[int, PeakTracker] = {}
        self._room = (1 - microbatch.SPARE_GPU_MEMORY) * gpu.gib * 2**30 - _CUDA_CONTEXT
        self._room -= rehearsal.objective.weight_bytes
        self._room -= microbatch.reserved_bytes(rehearsal.objective, ranks, state_copies(rehearsal.plan.recipe))

    def trial(self, size: int) -> PeakTracker:
        if size not in self._trials:
            self._trials[size] = _trial(self._rehearsal, self._gpu, self._dataset.worst_case(size))
        return self._trials[size]

    def fits(self, size: int) -> bool:
        """The peak is convex in the size, so a line through two trials often settles it without a third."""
        peaks = {size: tracker.peak for size, tracker in self._trials.items()}
        for a, b in itertools.combinations(sorted(peaks), 2):
            on_line = peaks[a] + (peaks[b] - peaks[a]) * (size - a) / (b - a)
            if (on_line <= self._room) == (a <= size <= b):
                return on_line <= self._room
        return self.trial(size).peak <= self._room

    def largest(self, rows: int) -> int:
        most = max(microbatch.MOST_TOKENS // self._dataset.max_seq_len, 1)
        return microbatch.largest_that_fits(rows, lambda size: size <= most and self.fits(size))


def _check_evaluation(rehearsal: Rehearsal, gpu: Gpu, ranks: int) -> None:
    """A training step stands in for it, as in a run. That takes more, so only the hopeless is refused."""
    plan, loader = rehearsal.plan, rehearsal.plan.eval_loader
    asked = plan.recipe.device_eval_batch_size
    if loader is None or (asked == "auto" and loader.dataset.max_seq_len <= plan.train_loader.dataset.max_seq_len):
        return
    size = 1 if isinstance(asked, str) else min(asked, -(-loader.batching.batch_size // ranks))
    if not _OnGpu(rehearsal, gpu, ranks, loader).fits(size):
        if size == 1:
            raise UserError(f"An evaluation sequence is estimated not to fit in {gpu.gib:g} GiB. Use shorter ones.")
        notice(f"device_eval_batch_size={asked} would not fit as a training step, and may not fit. auto is safe.")


def estimate_memory(rehearsal: Rehearsal, gpu: Gpu | None, ranks: int) -> Memory:
    plan, objective = rehearsal.plan, rehearsal.objective
    rows = plan.recipe.global_train_batch_size // ranks
    asked = plan.recipe.device_train_microbatch_size
    if gpu:
        sizes = _OnGpu(rehearsal, gpu, ranks, plan.train_loader)
        largest = sizes.largest(rows)
        size = min(asked, rows) if isinstance(asked, int) else largest
        if not size or not sizes.fits(size):
            fix = f"device_train_microbatch_size={largest} or auto" if largest else "model.gradient_checkpointing=true"
            raise UserError(f"A microbatch of {size or 1} is estimated not to fit in {gpu.gib:g} GiB. Pass {fix}.")
        _check_evaluation(rehearsal, gpu, ranks)
        tracker = sizes.trial(size)
        passing: float = _CUDA_CONTEXT + tracker.peak
    else:
        worst_case = plan.train_loader.dataset.worst_case
        largest, _ = microbatch.settle_microbatch(objective, plan.hardware, rows, worst_case, state_copies(plan.recipe))
        size = min(asked, rows) if isinstance(asked, int) else largest
        if size > largest:
            notice(f"device_train_microbatch_size={asked} may not fit in this machine's memory. {largest} would.")
        # The heap grows to what the heaviest batch needs, and full rows may never come.
        heaviest = max((batch.split(size)[0] for batch in rehearsal.batches), key=lambda part: len(part.input_ids))
        tracker = _trial(rehearsal, None, replace(heaviest, candidates=None))  # The last steps score all tokens.
        passing = rehearsal.process_bytes + _TRAINER_BYTES + HEAP_OVER_TENSORS * tracker.peak
    # Beside the step's own gradient, there are that of earlier microbatches and DistributedDataParallel's copy.
    gradients = microbatch.trained_bytes(objective) * ((size < rows) + (ranks > 1))
    unsaved = objective.weight_bytes - sum(parameter.nbytes for parameter in objective.saved_parameters())
    held = state_bytes(plan.recipe, objective, rehearsal.optimizer) + unsaved + gradients
    return Memory(size, largest, int(held + passing), tracker.operations)
