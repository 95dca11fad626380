"""Reads a finished job's scores, whatever its task, and words them for a table."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.console import held_notices
from bert_recipes.runlog import METRICS, parse_log
from bert_recipes.suites.finished import results_of
from bert_recipes.suites.jobs import Job
from bert_recipes.tasks.catalog import build_task

PROBE = "probe/"
_LOWER_PROBES = ("loss", "bits_per_character")
_NOT_SCORES = ("step", "samples", "format_version")


@dataclass(frozen=True)
class Scores:
    """A score that is undefined, such as the correlation of a constant prediction, is None."""

    metric: str  # The task judges its runs by this one.
    validation: dict[str, float | None]
    test: dict[str, float | None]
    warnings: list[str]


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
        test = _numbers(results.get("test") or {})
        return Scores(results["best_metric"], _numbers(results) | probes, test, results["warnings"])
    last: dict[str, Any] = next((line for line in reversed(lines) if "eval_loss" in line), {})
    evaluation = {name.removeprefix("eval_"): value for name, value in last.items() if name.startswith("eval_")}
    return Scores("loss", _numbers(evaluation) | probes, {}, [])


def is_lower_better(job: Job, metric: str) -> bool:
    if metric.startswith(PROBE):
        return any(word in metric for word in _LOWER_PROBES)
    with held_notices():  # The job has printed them.
        task = build_task(copy.deepcopy(job.recipe))
    return metric.startswith(("loss", *task.lower_is_better))


def job_summaries(jobs: Sequence[Job], scores: Mapping[Job, Scores], failed: Mapping[Job, str]) -> dict[str, Any]:
    """Returns the keys that the results of a suite and of a sweep both end with."""
    entries = [
        {
            "name": job.name,
            "folder": job.folder,
            "finished": job in scores,
            "failure": failed.get(job),
            "validation": scores[job].validation if job in scores else {},
            "test": scores[job].test if job in scores else {},
            "warnings": scores[job].warnings if job in scores else [],
        }
        for job in jobs
    ]
    return {"unfinished": [job.name for job in jobs if job not in scores], "jobs": entries}


def worded(entry: Mapping[str, Any], absent: str = "-") -> str:
    """Returns a mean with its standard deviation, as in `0.8120 ± 0.0061`."""
    if entry["mean"] is None:
        return absent
    return f"{entry['mean']:.4f}" + ("" if entry["std"] is None else f" ± {entry['std']:.4f}")


def remarks(summary: Mapping[str, Any]) -> list[str]:
    """Returns the failures and the warnings, which follow a table. A warning that many jobs share comes once."""
    jobs_by_text: dict[str, list[str]] = {}
    for job in summary["jobs"]:
        for warning in job["warnings"]:
            jobs_by_text.setdefault(warning, []).append(job["name"])
    failures = [f"Failed: {job['name']}: {job['failure']}" for job in summary["jobs"] if job["failure"]]
    return [*failures, *(f"Warning: {text} ({'; '.join(names)})" for text, names in jobs_by_text.items())]


@dataclass
class Table:
    """A table of text, for the console and for the report."""

    header: list[str]
    rows: list[list[str]]
    notes: list[str]

    def __str__(self) -> str:
        return "\n".join([tabulate(self.rows, self.header, disable_numparse=True), "", *self.notes])
