"""Reads a finished job's scores, whatever its task, and tests whether two means differ by more than the seeds do."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.console import held_notices
from bert_recipes.evaluation.estimates import student_t
from bert_recipes.runlog import COLLAPSED, DIAGNOSTICS, METRICS, parse_log
from bert_recipes.suites.finished import results_of
from bert_recipes.suites.jobs import Job
from bert_recipes.suites.suite import SuiteJob
from bert_recipes.training.plan import build_task

Seeds = Sequence[float]  # One score for each seed.

PROBE = "probe/"
_LOWER_PROBES = ("loss", "bits_per_character")
_NOT_SCORES = ("step", "samples", "format_version", "rows_left_out", *DIAGNOSTICS)


@dataclass(frozen=True)
class Scores:
    """A score that is undefined, such as the correlation of a constant prediction, is None."""

    metric: str  # The task judges its runs by this one.
    validation: dict[str, float | None]
    test: dict[str, float | None]
    warnings: list[str]
    last: dict[str, float | None] = field(default_factory=dict)  # A fine-tuning run's scores at its last step.
    collapsed: bool = False  # The scored model gives nearly all rows the same answer.
    baselines: dict[str, dict[str, Any]] = field(default_factory=dict)  # What results.json has of them, by the split.


def _numbers(values: Mapping[str, Any]) -> dict[str, float | None]:
    return {
        name: value if value is not None and math.isfinite(value) else None
        for name, value in values.items()
        if name not in _NOT_SCORES and (value is None or type(value) in (int, float))
    }


def scores_of(job: Job) -> Scores:
    """Takes the best evaluation where the task keeps one and else the last, and each probe's last value."""
    lines = parse_log(RunFolder(job.folder).read_text(METRICS))
    probes = _numbers({name: value for line in lines for name, value in line.items() if name.startswith(PROBE)})
    if results := results_of(job):
        test, at_end = (_numbers(results.get(key) or {}) for key in ("test", "last"))
        scored = (results.get("last") or {}) if isinstance(job, SuiteJob) and job.metrics else results
        validation = _numbers(results) | probes
        splits = {"validation": results, "test": results.get("test") or {}}
        baselines = {
            name: {key: own.get(key, {}) for key in ("baselines", "against_baselines")} for name, own in splits.items()
        }
        collapsed = bool(scored.get(COLLAPSED))
        return Scores(results["best_metric"], validation, test, results["warnings"], at_end, collapsed, baselines)
    last: dict[str, Any] = next((line for line in reversed(lines) if "eval_loss" in line), {})
    evaluation = {name.removeprefix("eval_"): value for name, value in last.items() if name.startswith("eval_")}
    return Scores("loss", _numbers(evaluation) | probes, {}, [])


def is_lower_better(job: Job, metric: str) -> bool:
    if metric.startswith(PROBE):
        return any(word in metric for word in _LOWER_PROBES)
    with held_notices():  # The job has printed them.
        task = build_task(job.recipe)
    return metric.startswith(("loss", *task.lower_is_better))


def spread(scores: Seeds) -> dict[str, float | None]:
    """Returns the mean and the sample standard deviation, each as None where there are too few scores for it."""
    return {
        "mean": statistics.mean(scores) if scores else None,
        "std": statistics.stdev(scores) if len(scores) > 1 else None,
    }


def _margin(groups: Sequence[Seeds]) -> float | None:
    """Returns half the width of Welch's interval, for any sum or difference of the groups' means."""
    if any(len(scores) < 2 for scores in groups):
        return None
    variances = [statistics.variance(scores) / len(scores) for scores in groups]
    if not (total := sum(variances)):
        return 0.0
    freedom = 1 / sum((part / total) ** 2 / (len(scores) - 1) for part, scores in zip(variances, groups, strict=True))
    return student_t(freedom) * math.sqrt(total)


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
