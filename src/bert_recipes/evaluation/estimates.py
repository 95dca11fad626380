"""A score with its 95% interval.

Tokens of one sentence, and sentences of one document, succeed and fail together. An interval therefore says how far
the score would move if whole units were drawn again. It uses the closed form of that resampling (the cluster-robust
variance of a ratio), so it needs no random numbers.
"""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Influences:
    """How far each unit moves a ratio. The sum of their squares is its variance."""

    units: NDArray[Any]  # Sorted.
    values: NDArray[np.float64]
    step: float = 0  # How far one trial moves a share.

    def scaled(self, factor: float) -> "Influences":
        return replace(self, values=factor * self.values, step=factor * self.step)


@dataclass(frozen=True)
class Resamples:
    """A score on each bootstrap sample. The samples depend only on the number of units, so two models share them."""

    unit_count: int
    values: NDArray[np.float64]
    step: float = 0

    def scaled(self, factor: float) -> "Resamples":
        return replace(self, values=factor * self.values, step=factor * self.step)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    # What the interval comes from. With it, two models' scores can be paired.
    noise: Influences | Resamples | None = field(default=None, compare=False, repr=False)

    def scaled(self, factor: float) -> "Estimate":
        noise = self.noise and self.noise.scaled(factor)
        return Estimate(factor * self.value, factor * self.low, factor * self.high, noise)


def is_loss(key: str) -> bool:
    """Returns whether a lower value of this score is better. Such a score has no upper bound."""
    return key.partition("/")[0] in ("loss", "mse", "bits_per_character")


def part_key(score: str, by: str, part: str) -> str:
    """Returns the key of a score on a part of the data, such as `loss/stream/news.txt`. No other key has a slash."""
    return f"{score}/{by}/{part}"


@functools.cache
def student_t(freedom: float) -> float:
    """Returns the two-sided 95% critical value of Student's t, for one degree of freedom or more.

    With t = sqrt(freedom) * tan(angle), the angle's density is proportional to cos(angle) ** (freedom - 1).
    """
    widest = min(math.pi / 2, 10 / math.sqrt(freedom))  # The density beyond this angle is negligible.
    edges = np.linspace(0, widest, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE, mass / mass[-1], edges[1:]))


def _ratio(totals: ArrayLike, counts: ArrayLike, units: ArrayLike) -> tuple[float, float, Influences]:
    """Returns the ratio, the sum of the counts, and the influence of each unit that has anything to count.

    A large unit pulls the ratio towards itself, so its residual is scaled up.
    """
    names, index = np.unique(units, return_inverse=True)
    sums, sizes = (np.bincount(index, np.broadcast_to(np.asarray(x, float), index.shape)) for x in (totals, counts))
    names, sums, sizes = (column[sizes > 0] for column in (names, sums, sizes))
    count = sizes.sum()
    value = sums.sum() / count
    residuals = (sums - value * sizes) / np.sqrt(1 - sizes / count) if len(names) > 1 else np.zeros(len(names))
    return float(value), float(count), Influences(names, residuals / count)


def mean_loss(totals: ArrayLike, counts: ArrayLike, units: ArrayLike) -> Estimate:
    """Returns the sum of `totals` over the sum of `counts`. Entries with the same number in `units` are one draw."""
    value, _, noise = _ratio(totals, counts, units)
    if len(noise.units) < 2:
        return Estimate(value, 0.0, math.inf, noise)
    margin = student_t(len(noise.units) - 1) * math.sqrt(np.square(noise.values).sum())
    return Estimate(value, max(value - margin, 0.0), value + margin, noise)


def proportion(hits: ArrayLike, counts: ArrayLike, units: ArrayLike) -> Estimate:
    """Returns the share of hits, with Wilson's interval for as many independent trials as the units are worth.

    Unlike a resampled interval, it keeps a width where every trial has the same outcome.
    """
    value, count, noise = _ratio(hits, counts, units)
    if len(noise.units) < 2:
        return Estimate(value, 0.0, 1.0, noise)
    variance = float(np.square(noise.values).sum())
    trials = min(value * (1 - value) / variance, count) if variance > 1e-18 else len(noise.units)
    weight = student_t(len(noise.units) - 1) ** 2 / trials
    centre = (value + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * value * (1 - value) + weight**2 / 4) / (1 + weight)
    low, high = min(max(centre - margin, 0), value), max(min(centre + margin, 1), value)
    return Estimate(value, float(low), float(high), replace(noise, step=1 / count))


def wins_and_ties(right: NDArray[np.floating], wrong: NDArray[np.floating]) -> tuple[NDArray[np.bool_], ...]:
    """Compares log-probabilities. A difference within fp32's rounding error is a tie, and a tie is not a win."""
    ties = np.isclose(right, wrong, rtol=1e-6, atol=1e-7)
    return (right > wrong) & ~ties, ties
