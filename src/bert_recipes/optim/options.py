"""A recipe's `optimizer`, `scheduler` and gradient clipping, and the decay that each schedule names."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.options import (
    AboveZero,
    BelowOne,
    Component,
    Count,
    Duration,
    Options,
    Positive,
    Share,
    Span,
    UpToOne,
    with_defaults,
)

LAMB_DECAY = 0.01
LEAST_USUAL_LAMB_DECAY = 1e-4
_USUAL_WARMUP = Duration.parse("0.06dur")


@dataclass
class Optimizer(Options):
    name: Literal["decoupled_adamw", "muon", "lamb"] = "decoupled_adamw"
    """`muon` takes the blocks' weight matrices, scaled to AdamW's update size, and leaves the rest to AdamW.
    In place of a name, give any class as `_target_`."""
    lr: Positive = 5e-4
    """The peak learning rate"""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.98)
    """As in AdamW"""
    eps: Positive = 1e-6
    """As in AdamW"""
    weight_decay: BelowOne = 1e-5
    """The fraction by which weights shrink in a step at the peak rate. Divide it by `lr` for `torch.optim.AdamW`'s.
    `lamb` has that scale itself and a default of 0.01, and inherits no value below 1e-4 from another optimizer."""
    decay_biases_and_norms: bool | None = None
    """Unset, it is true, except for `lamb`"""
    momentum: BelowOne | None = None
    """For `muon`. Unset, it is 0.95."""
    lr_width: Count | None = None
    """The `hidden_size` that `lr` is stated for. All rates are multiplied by the root of `lr_width / hidden_size`."""
    embedding_lr_scale: Positive | None = None
    """A factor on the rate of the embedding tables"""
    vector_lr_scale: Positive | None = None
    """A factor on the rate of biases and normalization weights"""
    layer_lr_decay: UpToOne | None = None
    """Each block has this factor on the rate of the one above. The head has the full rate."""


@dataclass
class CustomOptimizer(Component):
    lr: Positive = 5e-4


@dataclass
class GradientClipping(Options):
    clipping_threshold: Positive
    clipping_type: Literal["norm", "value", "adaptive"] = "norm"


@dataclass
class Scheduler(Options):
    name: Literal[
        "linear_decay_with_warmup",
        "cosine_with_warmup",
        "constant_with_warmup",
        "polynomial_with_warmup",
        "warmup_stable_decay",
    ] = "linear_decay_with_warmup"
    """In place of a name, give any class as `_target_`."""
    t_warmup: Span = _USUAL_WARMUP
    """The first step has a learning rate of 0."""
    alpha_f: Share = 0.0
    """The final learning rate, as a fraction of the peak"""
    power: Positive | None = None
    """The decay's exponent. Unset, it is 0.5 for `polynomial_with_warmup` and 1 for `warmup_stable_decay`."""
    t_decay: Annotated[Span, AboveZero] | None = None
    """For `warmup_stable_decay`: the length of the decay, which ends with the run. Unset, it is `0.1dur`."""
    decay_from_start: bool = False
    """Count the decay from step 0, as NVIDIA does. The rate then drops when the warm-up ends."""


@dataclass
class CustomScheduler(Component):
    t_warmup: Span | None = None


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


def complete_optimizer(optimizer: Optimizer) -> Optimizer:
    """Fills in what depends on the optimizer's name, and warns of values that do not suit it."""
    if optimizer.momentum is not None and optimizer.name != "muon":
        notice(f"optimizer.momentum is Muon's, and has no effect on {optimizer.name}.")
    if optimizer.name == "lamb" and not optimizer.weight_decay:
        notice("With no weight decay, NVIDIA's LAMB applies no trust ratio, and is Adam.")
    elif optimizer.name == "lamb" and optimizer.weight_decay < LEAST_USUAL_LAMB_DECAY:
        notice(f"optimizer.weight_decay={optimizer.weight_decay:g} is next to nothing on LAMB's scale.")
    return with_defaults(optimizer, decay_biases_and_norms=optimizer.name != "lamb")


def complete_scheduler(scheduler: Scheduler, max_duration: Duration) -> Scheduler:
    """Fills in what depends on the schedule's name, and refuses the keys that it does not read."""
    if scheduler.name == "constant_with_warmup" and scheduler.alpha_f:
        notice("scheduler.alpha_f has no effect: constant_with_warmup does not decay.")
    if scheduler.name == "polynomial_with_warmup":
        scheduler = with_defaults(scheduler, power=0.5)
    if scheduler.name == "warmup_stable_decay":
        scheduler = with_defaults(scheduler, t_decay=Duration.parse("0.1dur"))
    applies = {
        "power": scheduler.name in ("polynomial_with_warmup", "warmup_stable_decay"),
        "t_decay": scheduler.name == "warmup_stable_decay",
        "decay_from_start": scheduler.name not in ("constant_with_warmup", "warmup_stable_decay"),
    }
    for key in applies:
        if getattr(scheduler, key) and not applies[key]:
            raise UserError(f"scheduler.{key} has no effect on {scheduler.name}. Pass scheduler.{key}=null.")
    unit = "ba" if max_duration.unit == "sec" else max_duration.unit  # A time becomes a number of steps.
    if scheduler.t_decay and scheduler.t_decay.unit not in ("dur", unit):
        raise UserError(f"scheduler.t_decay must be in dur, or in {unit} as max_duration is.")
    return scheduler
