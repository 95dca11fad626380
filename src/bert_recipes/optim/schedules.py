"""Computes how the learning rate decays after warm-up."""

import math

from bert_recipes.config.schema import Scheduler


def decay_factor(scheduler: Scheduler, done: float) -> float:
    """Returns the learning rate as a share of its peak. `done` goes from 0 at the decay's start to 1 at its end."""
    match scheduler.name:
        case "constant_with_warmup":
            return 1.0
        case "cosine_with_warmup":
            shape = (1 + math.cos(math.pi * done)) / 2
        case _:
            shape = (1 - done) ** (scheduler.power or 1)
    return scheduler.alpha_f + (1 - scheduler.alpha_f) * shape
