"""The microbatch and the peak memory of a rank, from the model's own step on fake tensors."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.gpus import Gpu
from bert_recipes.planning.rehearsal import Rehearsal
from bert_recipes.tensor_memory import PeakTracker, on_fake_tensors
from bert_recipes.training import microbatch
from bert_recipes.training.disk import state_bytes
from bert_recipes.training.objective import trial_step

_CUDA_CONTEXT = 2**30  # With the kernels' scratch and NCCL's buffers.
# A CPU's heap cannot reuse every freed block, as batches differ in size. `benchmark plan` checks this figure.
_HEAP_OVER_TENSORS = 1.5


@dataclass(frozen=True)
class Memory:
    microbatch: int
    largest: int  # That fits.
    peak: int
    operations: int  # In a microbatch's forward and backward pass.


class _GpuKernels(TorchFunctionMode):
    """On a GPU, dropout keeps a byte for each element, and attention with dropout does not keep its matrix."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["p"] and kwargs["training"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func is F.scaled_dot_product_attention:
            return func(*args[:4], **{**kwargs, "dropout_p": 0.0})
        return func(*args, **kwargs)


@contextlib.contextmanager
def _as_on_a_gpu(precision: str) -> Iterator[None]:
    with _GpuKernels(), torch.autocast("cpu", torch.bfloat16, enabled=precision != "fp32"):
        yield


def estimate_memory(rehearsal: Rehearsal, gpu: Gpu | None, ranks: int) -> Memory:
    plan, objective = rehearsal.plan, rehearsal.objective
    hardware, dataset, rows = plan.hardware, plan.train_loader.dataset, plan.recipe.global_train_batch_size // ranks
    weights, on_gpu = sum(p.nbytes for p in objective.parameters()), bool(gpu) or hardware.device.type == "cuda"

    trials: dict[int, PeakTracker] = {}

    def trial(size: int) -> PeakTracker:
        if size not in trials:
            arguments = (objective, hardware.precision, dataset.worst_case(size), _as_on_a_gpu if gpu else None)
            trials[size] = on_fake_tensors(functools.partial(trial_step, *arguments))
        return trials[size]

    def fits(size: int) -> bool:
        """The peak is convex in the size, so a line through two trials often settles it without a third."""
        for a, b in itertools.combinations(sorted(trials), 2):
            on_line = trials[a].peak + (trials[b].peak - trials[a].peak) * (size - a) / (b - a)
            if (on_line <= room) == (a <= size <= b):
                return on_line <= room
        return trial(size).peak <= room

    if gpu:
        room = (1 - microbatch.SPARE_GPU_MEMORY) * gpu.gib * 2**30 - _CUDA_CONTEXT
        room -= weights + microbatch.reserved_bytes(objective, ranks)
        most = max(microbatch.MOST_TOKENS // dataset.max_seq_len, 1)
        largest = microbatch.largest_that_fits(rows, lambda size: size <= most and fits(size))
    else:
        largest = microbatch.settle_microbatch(objective, hardware, rows, dataset.worst_case)[0]
    asked = plan.recipe.device_train_microbatch_size
    size = min(asked, rows) if isinstance(asked, int) else largest
    if gpu and (not size or trial(size).peak > room):
        fix = f"device_train_microbatch_size={largest} or auto" if largest else "model.gradient_checkpointing=true"
        raise UserError(f"A microbatch of {size or 1} is estimated not to fit in {gpu.gib:g} GiB. Pass {fix}.")
    if not gpu and size > largest:
        notice(f"device_train_microbatch_size={asked} may not fit in this machine's memory. {largest} would.")
    tracker = trial(size)
    # Beside the step's own gradient: that of earlier microbatches, and DistributedDataParallel's copy.
    held = state_bytes(objective, rehearsal.optimizer) + weights * ((size < rows) + (ranks > 1))
    passing = _CUDA_CONTEXT + tracker.peak if on_gpu else rehearsal.process_bytes + _HEAP_OVER_TENSORS * tracker.peak
    return Memory(size, largest, int(held + passing), tracker.operations)
