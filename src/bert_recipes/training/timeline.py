"""A run's clock. Every duration in a recipe becomes a step number here, before training starts."""

import bisect
import dataclasses
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from bert_recipes.config.durations import Duration
from bert_recipes.config.schema import Recipe
from bert_recipes.data.order import Batching, Cursor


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


class Timeline:
    """The steps that follow `start`."""

    def __init__(self, recipe: Recipe, batching: Batching, max_seq_len: int, start: Progress) -> None:
        self._recipe = recipe
        self._batching = batching
        self._max_seq_len = max_seq_len
        self.start = start
        self.ended_early = False
        self.awaits_clock = False  # The length is a stand-in, until the steps have been timed.
        self.follow_recipe()

    def follow_recipe(self) -> None:
        recipe = self._recipe
        self.total_steps = self.first_step_at(recipe.max_duration)
        self.last_step = min(self.first_step_at(recipe.stop_at or recipe.max_duration), self.total_steps)

    @property
    def steps_an_epoch(self) -> int:
        return self._batching.steps()

    def end_at(self, step: int) -> None:
        """Makes `step` the run's last, because a callback has ended the run there."""
        self.last_step = self.total_steps = step
        self.ended_early = True

    def at(self, step: int) -> Progress:
        """Returns the progress once `step` is done."""
        start, steps = self.start, step - self.start.step
        cursor, samples = self._batching.advance(start.cursor, steps)
        epochs = start.epochs + Fraction(steps, self.steps_an_epoch)
        return Progress(step, start.samples + samples, start.slots + samples * self._max_seq_len, epochs, cursor)

    def absolute(self, duration: Duration) -> Duration:
        """Returns a share of the run, such as 0.1dur, in the unit of max_duration. Other durations stay as they are."""
        whole = self._recipe.max_duration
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
