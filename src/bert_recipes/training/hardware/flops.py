"""A model's FLOPs, counted by PyTorch on the model itself, and the FLOP/s that a device has."""

import functools
import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from bert_recipes.model.products import product
from bert_recipes.training.hardware.device import Hardware
from bert_recipes.training.hardware.gpus import by_device_name
from bert_recipes.training.objective import Objective

_PROBE_LENGTHS = (2, 3, 4)


@dataclass(frozen=True)
class Flops:
    """The FLOPs of the forward and backward passes together, with the backward pass at twice the forward one."""

    per_token: float
    per_pair: float  # Of tokens in one sequence.
    per_target: float

    def of(self, lengths: list[int], targets: int) -> float:
        return self.per_token * sum(lengths) + self.per_pair * sum(n * n for n in lengths) + self.per_target * targets


def _cpu_attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return sdpa_flop_count(query, key, value)  # The counter knows only the GPU's kernels.


def count_flops(objective: Objective) -> Flops:
    """Three sequences of a few tokens settle the three terms. The objective must be on the CPU, and probing."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    counts = []
    for length in _PROBE_LENGTHS:
        counter = FlopCounterMode(display=False, custom_mapping={kernel: _cpu_attention})
        with torch.no_grad(), counter:
            objective(objective.probe_batch(length))
        counts.append(3.0 * counter.get_total_flops())
    return Flops(*map(float, np.linalg.solve([[n, n * n, 1] for n in _PROBE_LENGTHS], counts)))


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
