"""Judges from its losses whether a run is healthy, has non-finite values, or has diverged."""

import math
from dataclasses import dataclass

BAD_STEPS_ALLOWED = 4
HIGH_STEPS_BEFORE_WARNING = 20
RISE = 0.5  # In nats. A collapse to word frequencies raises the loss by several times this, and noise by less.
_DECAY = 0.95  # The moving average of the loss decays by this factor at each step.


@dataclass
class Health:
    """Tracks the loss. It is stored in checkpoints, so that a restart does not forget how low the loss has been."""

    sound_step: int = 0  # The last step with an ordinary loss, which shows that the weights before it were good.
    bad_steps: int = 0  # How many steps in a row have had a loss or gradient that is not finite.
    high_steps: int = 0  # How many steps `average` has been far above `lowest`, since it was last near it.
    average: float = 0.0  # The exponential moving average of the loss.
    weight: float = 0.0  # The total weight of the losses in `average`.
    lowest: float = math.inf  # The lowest that `average` has been.
    watches_level: bool = True  # If false, only non-finite values count, and a rising loss does not.

    def forget_level(self) -> None:
        self.high_steps = 0
        self.average = self.weight = 0.0
        self.lowest = math.inf

    def observe(self, step: int, loss: float, finite_gradient: bool) -> None:
        self.bad_steps = 0 if math.isfinite(loss) and finite_gradient else self.bad_steps + 1
        if self.bad_steps:
            return
        if loss and self.watches_level:  # A step with no masked token says nothing about the level.
            self.weight = _DECAY * self.weight + 1
            capped = min(loss, self.lowest + 3 * RISE)  # The cap keeps a short spike from looking like a lasting rise.
            self.average += (capped - self.average) / self.weight
            if self.weight > 0.5 / (1 - _DECAY):  # Before this, the average covers too few steps.
                self.lowest = min(self.lowest, self.average)
        if self.average > self.lowest + RISE:
            self.high_steps += 1
        elif self.average <= self.lowest + RISE / 2 and loss <= self.lowest + RISE:
            self.sound_step = step
            self.high_steps = 0
