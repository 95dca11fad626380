"""How long a step takes: from a GPU's rating, or from timing the model on this machine."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from bert_recipes.console import notice
from bert_recipes.data.batch import Batch
from bert_recipes.planning.memory import Memory
from bert_recipes.planning.rehearsal import Rehearsal, trial_batches
from bert_recipes.training.hardware.device import Hardware
from bert_recipes.training.hardware.flops import peak_flops
from bert_recipes.training.hardware.gpus import Gpu

# The original implementation's run comes to about 30%. Each pair is the slow end, then the fast end.
_GPU_UTILISATION = (0.22, 0.55)
# The host's time bounds a small model. It includes Python's and the Trainer's share, as timed on the mock GPU.
_SECONDS_AN_OPERATION = (75e-6, 25e-6)
_EXCHANGED_BYTES_A_SECOND = (10e9, 25e9)
_CPU_UTILISATION = (0.45, 0.85)
_AROUND_A_TIMING = (1.25, 0.8)
_TRAINER_SECONDS = 0.015  # A step, for its loader, events and log.
_SECONDS_A_TRIAL = 2.5
_TRIALS = 4
_FEWEST_TOKENS = 256


@dataclass(frozen=True)
class Speed:
    slow: float  # Seconds a step.
    fast: float
    flops: float  # Of a step, on all ranks.
    basis: str


def own_gpus() -> tuple[Gpu, int] | None:
    """Returns this machine's first GPU, by its memory and its peak, and how many it has."""
    if not torch.cuda.is_available():
        return None
    device, card = torch.device("cuda", 0), torch.cuda.get_device_properties(0)
    half, full = (peak_flops(Hardware(device, precision, "")) / 1e12 for precision in ("amp_fp16", "fp32"))
    notice(f"This plans for the GPU here: {card.name}, {card.total_memory / 2**30:.0f} GiB, {half:.0f} TFLOP/s")
    return Gpu(card.total_memory / 2**30, half, full, card.major >= 8), torch.cuda.device_count()


def _work(rehearsal: Rehearsal, batch: Batch, microbatch: int) -> float:
    """Returns the FLOPs that are really done, with a padded model's padding and any recomputation."""
    total = 0.0
    for part in batch.split(microbatch):
        lengths = [max(part.lengths)] * len(part.lengths) if rehearsal.objective.encoder.pads_batches else part.lengths
        total += rehearsal.flops.of(lengths, part.target_count, part.unscored_tokens(rehearsal.plan.config.vocab_size))
    return total * (4 / 3 if rehearsal.plan.recipe.model.gradient_checkpointing else 1)


def _timed(work: Callable[[int], object]) -> float:
    """Returns the mean seconds of some trials, each of which is told its number. The first only warms up."""
    seconds = []
    for trial in range(_TRIALS):
        began = time.perf_counter()
        work(trial)
        seconds.append(time.perf_counter() - began)
    return statistics.mean(seconds[1:])


def _time_a_step(rehearsal: Rehearsal, count: int, microbatch: int, work: float) -> float:
    """Times a step on batches of `count` samples whose work is the most typical. `work` is a rank's in a step."""
    batch_count = min(len(rehearsal.sample_ids) // count, 32)
    batches = trial_batches(rehearsal.plan, rehearsal.sample_ids[: batch_count * count], count)
    works = [_work(rehearsal, batch, microbatch) for batch in batches]
    order = sorted(range(len(batches)), key=lambda index: abs(works[index] - statistics.mean(works)))
    chosen = [order[trial % len(order)] for trial in range(_TRIALS)]

    def passes(trial: int) -> None:
        rehearsal.objective.zero_grad()
        for part in batches[chosen[trial]].split(microbatch):
            rehearsal.objective(part).backward()

    scale = work / statistics.mean(works[index] for index in chosen[1:])
    return scale * _timed(passes) + _timed(lambda _: rehearsal.optimizer.step()) + _TRAINER_SECONDS


def estimate_speed(rehearsal: Rehearsal, memory: Memory, gpu: Gpu | None, ranks: int) -> Speed:
    plan, samples = rehearsal.plan, len(rehearsal.sample_ids)
    rows = plan.recipe.global_train_batch_size / ranks
    per_sample = sum(_work(rehearsal, batch, memory.microbatch) for batch in rehearsal.batches) / samples
    work = rows * per_sample
    if gpu:
        peak, launches = gpu.peak(plan.hardware.precision), memory.operations * -(-rows // memory.microbatch)
        exchanged = 2 * rehearsal.objective.weight_bytes * (ranks > 1)
        ends = zip(_GPU_UTILISATION, _SECONDS_AN_OPERATION, _EXCHANGED_BYTES_A_SECOND, strict=True)
        slow, fast = (max(work / peak / share, launches * each, exchanged / rate) for share, each, rate in ends)
        basis = (
            f"The GPUs reach {_GPU_UTILISATION[0]:.0%} to {_GPU_UTILISATION[1]:.0%} of {peak / 1e12:g} TFLOP/s, unless "
            "launching kernels or exchanging gradients takes longer. No run of this package on a GPU has checked that."
        )
        return Speed(slow, fast, work * ranks, basis)
    peak = peak_flops(plan.hardware)
    count = int(min(_SECONDS_A_TRIAL * peak * _CPU_UTILISATION[1] / per_sample, rows, samples))
    if count < min(rows, samples) and count * rehearsal.tokens_a_sample < _FEWEST_TOKENS:
        slow, fast = (work / peak / share for share in _CPU_UTILISATION)
        shares = f"{_CPU_UTILISATION[0]:.0%} to {_CPU_UTILISATION[1]:.0%}"
        basis = f"The model is too large to time here. It reaches {shares} of this machine's {peak / 1e9:.0f} GFLOP/s."
        return Speed(slow, fast, work * ranks, basis)
    seconds = _time_a_step(rehearsal, count, memory.microbatch, work)
    basis = f"The model was timed here on {count} sequences at a time, and the machine keeps about that speed."
    return Speed(seconds * _AROUND_A_TIMING[0], seconds * _AROUND_A_TIMING[1], work * ranks, basis)
