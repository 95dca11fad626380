"""A model's FLOPs, counted by PyTorch on the model itself, and the FLOP/s that a device has."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from bert_recipes.data.batch import Batch, Candidates
from bert_recipes.encoders.interface import Encoder
from bert_recipes.model.cpu import product
from bert_recipes.training.hardware.device import Hardware
from bert_recipes.training.hardware.gpus import by_device_name
from bert_recipes.training.objective import Objective

_TRIAL_LENGTHS = (2, 3, 4)


@dataclass(frozen=True)
class Flops:
    """The FLOPs of the forward and backward passes together, with the backward pass at twice the forward one."""

    per_token: float
    per_pair: float  # Of tokens in one sequence.
    per_target: float
    per_candidate: float = 0  # For each target, in a sampled softmax. It is 0 if the objective has none.

    def of(self, lengths: list[int], targets: int, unscored_tokens: int = 0) -> float:
        per_target = self.per_target - self.per_candidate * unscored_tokens
        return self.per_token * sum(lengths) + self.per_pair * sum(n * n for n in lengths) + per_target * targets


def _cpu_attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return sdpa_flop_count(query, key, value)  # The counter knows only the GPU's kernels.


@torch.no_grad()
def _forward_flops(run: Callable[[Batch], object], batch: Batch) -> int:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    with FlopCounterMode(display=False, custom_mapping={kernel: _cpu_attention}) as counter:
        run(batch)
    return counter.get_total_flops()


def _per_candidate(objective: Objective) -> float:
    batch = objective.probe_batch(_TRIAL_LENGTHS[0])
    choices = (Candidates(np.arange(count), np.zeros(count, np.float32)) for count in (2, 3))
    fewer, more = (_forward_flops(objective, replace(batch, candidates=choice)) for choice in choices)
    return 3.0 * (more - fewer)


def count_flops(objective: Objective, has_sampled_softmax: bool = False) -> Flops:
    """Three sequences of a few tokens settle the three terms. The objective must be on the CPU, and probing."""
    teachers = [part for name in objective.frozen if isinstance(part := getattr(objective, name), Encoder)]
    counts = []
    for batch in map(objective.probe_batch, _TRIAL_LENGTHS):
        without_backward = sum(_forward_flops(teacher.states, batch) for teacher in teachers)
        counts.append(3.0 * _forward_flops(objective, batch) - 2 * without_backward)
    per_token, per_pair, per_target = np.linalg.solve([[n, n * n, 1] for n in _TRIAL_LENGTHS], counts).tolist()
    return Flops(per_token, per_pair, per_target, _per_candidate(objective) if has_sampled_softmax else 0)


@functools.cache
def peak_flops(hardware: Hardware) -> float:
    """Returns one rank's FLOP/s: a known GPU's rating, or else the best of a few square products."""
    if hardware.xla_cores:  # Unknown.
        return math.nan
    device = hardware.device
    on_gpu = device.type == "cuda"
    if on_gpu and (gpu := by_device_name(torch.cuda.get_device_name(device))):
        return gpu.peak(hardware.precision)
    side = 4096 if on_gpu else 768
    matrix = torch.ones(side, side, device=device, dtype=hardware.dtype)
    seconds = []
    for _ in range(16):
        began = time.perf_counter()
        float((matrix @ matrix if on_gpu else product(matrix, matrix))[0, 0])  # By the library that the model uses.
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 / min(seconds)
