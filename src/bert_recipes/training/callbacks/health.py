"""What the losses so far say about a run: sound, not finite, or risen for good."""

import math
from dataclasses import dataclass

BAD_STEPS_ALLOWED = 4
HIGH_STEPS_BEFORE_WARNING = 20
RISE = 0.5  # In nats. A collapse to word frequencies is several times this, and a step's noise is below it.
_MEMORY = 0.95


@dataclass
class Health:
    """It is stored in checkpoints, so a restart does not forget how low the loss has been."""

    sound_step: int = 0  # The last step with an ordinary loss, which vouches for the weights before it.
    bad_steps: int = 0  # In a row, with a loss or gradient that is not finite.
    high_steps: int = 0  # With `average` far above `lowest`, since it was last near it.
    average: float = 0.0
    weight: float = 0.0
    lowest: float = math.inf
    watches_level: bool = True

    def observe(self, step: int, loss: float, finite_gradient: bool) -> None:
        self.bad_steps = 0 if math.isfinite(loss) and finite_gradient else self.bad_steps + 1
        if self.bad_steps:
            return
        if loss and self.watches_level:  # A step with no masked token says nothing about the level.
            self.weight = _MEMORY * self.weight + 1
            capped = min(loss, self.lowest + 3 * RISE)  # So that a short spike, however high, is no lasting rise.
            self.average += (capped - self.average) / self.weight
            if self.weight > 0.5 / (1 - _MEMORY):  # Until then it is an average of too few.
                self.lowest = min(self.lowest, self.average)
        if self.average > self.lowest + RISE:
            self.high_steps += 1
        elif self.average <= self.lowest + RISE / 2 and loss <= self.lowest + RISE:
            self.sound_step, self.high_steps = step, 0
