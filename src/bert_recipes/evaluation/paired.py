"""The difference between two models' scores on the same data, with its 95% interval.

What is hard for one model is mostly hard for the other, so the difference varies far less than either score. Its
interval is that of drawing the same units again for both. Two intervals that overlap can thus hide a sure difference.

Where the models disagree on only a few trials, the data understates the variance. As in Bonett and Price's interval
for paired proportions, one disagreement each way is added.
"""

import math
from typing import Any

import numpy as np

from bert_recipes.evaluation.estimates import Estimate, Influences, Resamples, is_loss, student_t


def _variance_and_units(first: Estimate, second: Estimate) -> tuple[float, int] | None:
    one, other = first.noise, second.noise
    if isinstance(one, Influences) and isinstance(other, Influences):
        units, index = np.unique(np.concatenate([one.units, other.units]), return_inverse=True)
        variance = np.square(np.bincount(index, np.concatenate([-one.values, other.values]))).sum()
        count = len(units)
    elif isinstance(one, Resamples) and isinstance(other, Resamples) and one.unit_count == other.unit_count:
        count = one.unit_count
        variance = np.var(other.values - one.values) * count / max(count - 1, 1)
    else:
        return None
    return float(variance) + one.step**2 + other.step**2, count


def difference(first: Estimate, second: Estimate) -> Estimate | None:
    """Returns the second score minus the first, or None if they do not rest on the same units."""
    if (found := _variance_and_units(first, second)) is None:
        return None
    variance, units = found
    value = second.value - first.value
    margin = student_t(units - 1) * math.sqrt(variance) if units > 1 else math.inf
    return Estimate(value, value - margin, value + margin)


def verdict(key: str, change: Estimate) -> str:
    """Returns what a difference in this score says of the second model: `better`, `worse` or `within_noise`."""
    if not (change.low > 0 or change.high < 0):
        return "within_noise"
    return "better" if (change.value < 0) == is_loss(key) else "worse"


def json_number(value: float) -> float | None:
    """JSON has no infinity and no NaN."""
    return float(value) if math.isfinite(value) else None


def plain_difference(key: str, change: Estimate) -> dict[str, Any]:
    interval = [json_number(change.low), json_number(change.high)]
    return {"difference": json_number(change.value), "interval": interval, "verdict": verdict(key, change)}
