"""How long a step takes: from a GPU's rating, or from timing the model on this machine."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from composer.core import get_precision_context

from bert_recipes.data.masking import Batch
from bert_recipes.gpus import Gpu
from bert_recipes.planning.memory import Memory
from bert_recipes.planning.rehearsal import Rehearsal
from bert_recipes.training.flops import peak_flops

# The original implementation's run comes to about 30%. Each pair is the slow end, then the fast end.
_GPU_UTILISATION = (0.22, 0.55)
_SECONDS_AN_OPERATION = (12.5e-6, 5e-6)  # For the host to launch. This bounds a small model.
_EXCHANGED_BYTES_A_SECOND = (10e9, 25e9)
_CPU_UTILISATION = (0.45, 0.85)
_AROUND_A_TIMING = (1.25, 0.8)
_SECONDS_A_TRIAL, _TRIALS, _FEWEST_TOKENS = 2.5, 4, 256


@dataclass(frozen=True)
class Speed:
    slow: float  # Seconds a step.
    fast: float
    flops: float  # Of a step, on all ranks.
    basis: str


def _work(rehearsal: Rehearsal, batch: Batch, microbatch: int) -> float:
    """The FLOPs that are really done, with a padded model's padding and any recomputation."""
    recipe, total = rehearsal.plan.recipe, 0.0
    for part in batch.split(microbatch):
        is_padded = recipe.model.name == "hf_bert"
        total += rehearsal.flops.of([max(part.lengths)] * len(part.lengths) if is_padded else part.lengths, part.masked)
    return total * (4 / 3 if recipe.model.gradient_checkpointing else 1)


def _timed(work: Callable[[], object], device: torch.device) -> float:
    """The first time only warms up."""
    seconds = []
    for _ in range(_TRIALS):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def _time_a_step(rehearsal: Rehearsal, batch: Batch, microbatch: int, scale: float) -> float:
    """`scale` such batches make a rank's step."""
    objective, hardware = rehearsal.objective, rehearsal.plan.hardware

    def passes() -> None:
        objective.zero_grad()
        for part in batch.split(microbatch):
            with get_precision_context(hardware.precision):
                loss = objective(part)
            loss.backward()

    return scale * _timed(passes, hardware.device) + _timed(rehearsal.optimizer.step, hardware.device)


def estimate_speed(rehearsal: Rehearsal, memory: Memory, gpu: Gpu | None, ranks: int) -> Speed:
    plan, batch = rehearsal.plan, rehearsal.batch
    rows = plan.recipe.global_train_batch_size / ranks
    per_sample = _work(rehearsal, batch, memory.microbatch) / batch.samples
    work = rows * per_sample
    if gpu:
        peak, launches = gpu.peak(plan.hardware.precision), memory.operations * -(-rows // memory.microbatch)
        exchanged = 2 * sum(parameter.nbytes for parameter in rehearsal.objective.parameters()) * (ranks > 1)
        ends = zip(_GPU_UTILISATION, _SECONDS_AN_OPERATION, _EXCHANGED_BYTES_A_SECOND, strict=True)
        slow, fast = (max(work / peak / share, launches * each, exchanged / rate) for share, each, rate in ends)
        basis = (
            f"The GPUs reach {_GPU_UTILISATION[0]:.0%} to {_GPU_UTILISATION[1]:.0%} of {peak / 1e12:g} TFLOP/s, unless "
            "launching kernels or exchanging gradients takes longer. No run of this package on a GPU has checked that."
        )
        return Speed(slow, fast, work * ranks, basis)
    peak = peak_flops(plan.hardware)
    count = int(min(_SECONDS_A_TRIAL * peak * _CPU_UTILISATION[1] / per_sample, rows, batch.samples))
    if count < min(rows, batch.samples) and count * len(batch.input_ids) / batch.samples < _FEWEST_TOKENS:
        slow, fast = (work / peak / share for share in _CPU_UTILISATION)
        shares = f"{_CPU_UTILISATION[0]:.0%} to {_CPU_UTILISATION[1]:.0%}"
        basis = f"The model is too large to time here. It reaches {shares} of this machine's {peak / 1e9:.0f} GFLOP/s."
        return Speed(slow, fast, work * ranks, basis)
    request = dataclasses.replace(rehearsal.request, sample_ids=rehearsal.request.sample_ids[:count])
    few = plan.train_loader.dataset.batch(request)
    seconds = _time_a_step(rehearsal, few, memory.microbatch, work / _work(rehearsal, few, memory.microbatch))
    basis = f"The model was timed here on {count} sequences, uncompiled, and the machine keeps about that speed."
    return Speed(seconds * _AROUND_A_TIMING[0], seconds * _AROUND_A_TIMING[1], work * ranks, basis)
