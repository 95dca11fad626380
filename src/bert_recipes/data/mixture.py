"""A run's streams and their shares from step to step, as its checkpoints store them.

A run's first period goes epoch by epoch, as `order.Mix` does. A later one takes up each stream at the position where
the period before left it, and reads on without regard to epochs. An epoch keeps the length that it first had.
"""

import dataclasses
import math
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from bert_recipes.data.order import Cursor, Mix, interleaved


@dataclass(frozen=True)
class KnownStream:
    name: str
    identity: str  # A hash of its content.
    size: int


@dataclass(frozen=True)
class Period:
    """Steps with the same shares. Its lists have an entry for each stream that the run has had until its end."""

    step: int  # The steps before it.
    samples: int  # The samples before it.
    positions: list[int]  # How far each stream had been read before it.
    weights: list[int]  # In billionths.


@dataclass(frozen=True)
class Mixture:
    order: str  # A hash of the keys that decide the order within a stream.
    # In the order in which the run took them up. A stream's place here seeds its shuffling and its masks.
    streams: list[KnownStream]
    epoch_shares: list[int]  # The samples of each stream in an epoch of the first period.
    periods: list[Period]  # With those that are still to come.
    # For each of the recipe's `mix_phases`, its `start` and the step that this came to.
    phases: dict[str, tuple[str, int]] = field(default_factory=dict)

    def to_plain(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_plain(cls, values: dict[str, Any]) -> "Mixture":
        streams = [KnownStream(**stream) for stream in values["streams"]]
        return cls(**{**values, "streams": streams, "periods": [Period(**period) for period in values["periods"]]})

    def up_to(self, step: int) -> "Mixture":
        """Returns it without what was only planned when `step` was done."""
        periods = [self.periods[0], *(period for period in self.periods[1:] if period.step < step)]
        phases = {name: begin for name, begin in self.phases.items() if begin[1] < step}
        return Mixture(self.order, self.streams[: len(periods[-1].weights)], self.epoch_shares, periods, phases)

    def positions(self, samples: int, cursor: Cursor) -> list[int]:
        """Returns how far each stream has been read at a point of the last period."""
        if len(self.periods) == 1:
            return Mix([], self.epoch_shares).positions(cursor.epoch, cursor.offset)
        last = self.periods[-1]
        return [a + b for a, b in zip(last.positions, interleaved(last.weights, samples - last.samples), strict=True)]

    def changed(self, step: int, samples: int, cursor: Cursor, weights: list[int]) -> "Mixture":
        """Returns it with these weights from that point on. They have an entry for each stream."""
        if all(a == b for a, b in zip_longest(weights, self.periods[-1].weights, fillvalue=0)):
            return self
        positions = self.positions(samples, cursor)
        positions += [0] * (len(weights) - len(positions))
        return dataclasses.replace(self, periods=[*self.periods, Period(step, samples, positions, weights)])


def mixes_up_to(stored: dict[str, Any], step: float = math.inf) -> list[dict[str, Any]]:
    """Returns the `first_step` and the `shares` by name of each mix. One corpus with no change gives none.

    `stored` is a record's `mixture`. The result holds only names and numbers, and may be published.
    """
    if not stored:
        return []
    mixture = Mixture.from_plain(stored)
    shares = {
        period.step + 1: {
            stream.name: round(weight / sum(period.weights), 6)
            for stream, weight in zip(mixture.streams, period.weights, strict=False)
            if weight
        }
        for period in mixture.periods
        if period.step < step
    }
    mixes = [{"first_step": first, "shares": of_streams} for first, of_streams in shares.items()]
    return mixes if sum(map(len, shares.values())) > 1 else []


def steps_of_changes(stored: dict[str, Any]) -> list[int]:
    """Returns the first step of each mix but the run's first."""
    return [mix["first_step"] for mix in mixes_up_to(stored)[1:]]


def describe_shares(shares: dict[str, float]) -> str:
    return ", ".join(f"{name} {100 * share:.3g}%" for name, share in shares.items())
