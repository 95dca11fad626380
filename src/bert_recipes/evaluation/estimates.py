"""A score with its 95% interval.

Tokens of one sentence, and sentences of one document, succeed and fail together. An interval therefore says how far
the score would move if whole units were drawn again. It uses the closed form of that resampling (the cluster-robust
variance of a ratio), so it needs no random numbers.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def scaled(self, factor: float) -> "Estimate":
        return Estimate(factor * self.value, factor * self.low, factor * self.high)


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


def _by_unit(totals: ArrayLike, counts: ArrayLike, units: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns the total and the count of each unit that has anything to count."""
    _, index = np.unique(units, return_inverse=True)
    sums, sizes = (np.bincount(index, np.broadcast_to(np.asarray(x, float), index.shape)) for x in (totals, counts))
    return sums[sizes > 0].astype(float), sizes[sizes > 0].astype(float)


def _variance(sums: NDArray[np.float64], sizes: NDArray[np.float64]) -> float:
    """Returns the variance of the ratio. A large unit pulls the ratio towards itself, so its residual is scaled up."""
    residuals = sums - sums.sum() / sizes.sum() * sizes
    return float((residuals**2 / (1 - sizes / sizes.sum())).sum() / sizes.sum() ** 2)


def mean_loss(totals: ArrayLike, counts: ArrayLike, units: ArrayLike) -> Estimate:
    """Returns the sum of `totals` over the sum of `counts`. Entries with the same number in `units` are one draw."""
    sums, sizes = _by_unit(totals, counts, units)
    value = float(sums.sum() / sizes.sum())
    if len(sums) < 2:
        return Estimate(value, 0.0, math.inf)
    margin = student_t(len(sums) - 1) * math.sqrt(_variance(sums, sizes))
    return Estimate(value, max(value - margin, 0.0), value + margin)


def proportion(hits: ArrayLike, counts: ArrayLike, units: ArrayLike) -> Estimate:
    """Returns the share of hits, with Wilson's interval for as many independent trials as the units are worth.

    Unlike a resampled interval, it keeps a width where every trial has the same outcome.
    """
    sums, sizes = _by_unit(hits, counts, units)
    value = float(sums.sum() / sizes.sum())
    if len(sums) < 2:
        return Estimate(value, 0.0, 1.0)
    variance = _variance(sums, sizes)
    trials = min(value * (1 - value) / variance, sizes.sum()) if variance > 1e-18 else len(sums)
    weight = student_t(len(sums) - 1) ** 2 / trials
    centre = (value + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * value * (1 - value) + weight**2 / 4) / (1 + weight)
    return Estimate(value, float(min(max(centre - margin, 0), value)), float(max(min(centre + margin, 1), value)))


def wins_and_ties(right: NDArray[np.floating], wrong: NDArray[np.floating]) -> tuple[NDArray[np.bool_], ...]:
    """Compares log-probabilities. A difference within fp32's rounding error is a tie, and a tie is not a win."""
    ties = np.isclose(right, wrong, rtol=1e-6, atol=1e-7)
    return (right > wrong) & ~ties, ties
