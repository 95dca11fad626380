"""Means over seeds, and whether two of them differ by more than the seeds do."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

CONFIDENCE = 0.95
Seeds = Sequence[float]  # One score for each seed.


def spread(scores: Seeds) -> dict[str, float | None]:
    """Returns the mean and the sample standard deviation, each as None where there are too few scores for it."""
    return {
        "mean": statistics.mean(scores) if scores else None,
        "std": statistics.stdev(scores) if len(scores) > 1 else None,
    }


def critical_t(freedom: float) -> float:
    """Returns the two-sided critical value of Student's t, for one degree of freedom or more.

    With t = sqrt(freedom) * tan(angle), the angle's density is proportional to cos(angle) ** (freedom - 1).
    """
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE, mass / mass[-1], edges[1:]))


def _margin(groups: Sequence[Seeds]) -> float | None:
    """Returns half the width of Welch's interval, for any sum or difference of the groups' means."""
    if any(len(scores) < 2 for scores in groups):
        return None
    variances = [statistics.variance(scores) / len(scores) for scores in groups]
    if not (total := sum(variances)):
        return 0.0
    freedom = 1 / sum((part / total) ** 2 / (len(scores) - 1) for part, scores in zip(variances, groups, strict=True))
    return critical_t(freedom) * math.sqrt(total)


def compare(ours: Sequence[Seeds], reference: Sequence[Seeds], lower_is_better: bool) -> dict[str, Any] | None:
    """Compares two sides' means over their tasks. Each side has the seeds of one task, or of several to average."""
    if not all([*ours, *reference]):
        return None
    first, second = (statistics.mean(map(statistics.mean, side)) for side in (ours, reference))
    difference, margin = first - second, _margin([*ours, *reference])
    if margin is None:
        return {"difference": difference, "margin": None, "verdict": None}
    margin /= len(ours)
    verdict = "better" if (difference < 0) == lower_is_better else "worse"
    return {
        "difference": difference,
        "margin": margin,
        "verdict": "within noise" if abs(difference) <= margin else verdict,
    }
