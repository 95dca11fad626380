"""A run's clock. Every duration in a recipe becomes a step number here, before training starts."""

import bisect
import dataclasses
import functools
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from bert_recipes.data.order import Batching, Cursor
from bert_recipes.options import Duration


@dataclass(frozen=True)
class Progress:
    """How far a run has come, in each unit. Each is counted up, so it survives a change of batch size or length."""

    step: int = 0
    samples: int = 0
    slots: int = 0  # Tokens, padding included.
    epochs: Fraction = Fraction(0)
    cursor: Cursor = field(default_factory=Cursor)

    def value(self, unit: str) -> Fraction:
        counts = {"ba": self.step, "sp": self.samples, "tok": self.slots}
        return self.epochs if unit == "ep" else Fraction(counts[unit])

    def to_plain(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "epochs": str(self.epochs)}

    @classmethod
    def from_plain(cls, values: dict[str, Any]) -> "Progress":
        return cls(**{**values, "epochs": Fraction(values["epochs"]), "cursor": Cursor(**values["cursor"])})


@dataclass(frozen=True)
class Timeline:
    """The steps that follow `start`."""

    batching: Batching
    max_seq_len: int
    start: Progress
    max_duration: Duration  # It is never a time.
    stop_at: Duration | None = None
    ended_at: int | None = None  # The step at which a callback has ended the run.
    cooldown_end: int | None = None  # The last step of a cooldown. A share of the run is still one of max_duration.

    @functools.cached_property
    def total_steps(self) -> int:
        if self.ended_at is not None:
            return self.ended_at
        return self.cooldown_end or self.first_step_at(self.max_duration)

    @functools.cached_property
    def last_step(self) -> int:
        """The step after which this attempt ends."""
        if self.stop_at is None or self.ended_at is not None:
            return self.total_steps
        return min(self.first_step_at(self.stop_at), self.total_steps)

    @property
    def has_steps(self) -> bool:
        return self.last_step > self.start.step

    @property
    def is_finished(self) -> bool:
        """Whether the run is over at `last_step`, and not only stopped."""
        return self.last_step == self.total_steps

    @property
    def steps_an_epoch(self) -> int:
        return self.batching.steps()

    def at(self, step: int) -> Progress:
        """Returns the progress once `step` is done."""
        start, steps = self.start, step - self.start.step
        cursor, samples = self.batching.advance(start.cursor, steps)
        epochs = start.epochs + Fraction(steps, self.steps_an_epoch)
        return Progress(step, start.samples + samples, start.slots + samples * self.max_seq_len, epochs, cursor)

    def absolute(self, duration: Duration) -> Duration:
        """Returns a share of the run, such as 0.1dur, in the unit of max_duration. Other durations stay as they are."""
        whole = self.max_duration
        return Duration(duration.value * whole.value, whole.unit) if duration.unit == "dur" else duration

    def first_step_at(self, duration: Duration) -> int:
        duration = self.absolute(duration)
        steps = range(self.start.step, 2**60)
        return steps[bisect.bisect_left(steps, duration.value, key=lambda step: self.at(step).value(duration.unit))]

    def crosses(self, interval: Duration, step: int) -> bool:
        """Returns whether `step` completes one more `interval`."""
        interval = self.absolute(interval)
        before, after = (self.at(n).value(interval.unit) // interval.value for n in (step - 1, step))
        return after > before

    def times_due(self, interval: Duration) -> int | None:
        """Returns how many checkpoints or evaluations are still to come, or None if that depends on the clock."""
        interval = self.absolute(interval)
        first, last = self.start.step, self.last_step
        if last == first or not interval.value:
            return min(last - first, 1)
        if interval.unit == "sec":
            return None
        before, after = (self.at(step).value(interval.unit) // interval.value for step in (first, last - 1))
        return min(after - before + 1, last - first)
