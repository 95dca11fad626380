"""The learning rate after warm-up, as a share of its peak."""

import math
from collections.abc import Callable

# Each goes from 1 at the end of the warm-up to 0 at the end of the run, apart from the constant one.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear_decay_with_warmup": lambda done: 1 - done,
    "cosine_with_warmup": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant_with_warmup": lambda done: 1.0,
}


def decay_factor(name: str, done: float, final: float) -> float:
    return final + (1 - final) * _SHAPES[name](done)
