"""Summarises GLUE's scores. Like the published ones, they come from each job's last step, and not its best."""

import statistics
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from bert_recipes.suites.finished import results_of
from bert_recipes.suites.glue import GlueJob
from bert_recipes.suites.jobs import Job
from bert_recipes.suites.noise import spread

FORMAT_VERSION = 1


def summarise(jobs: Sequence[GlueJob], finished: Sequence[Job]) -> dict[str, Any]:
    """Returns the scores out of 100. A task's score is the mean of its metrics. An undefined correlation is 0."""
    results = {job.name: results_of(job) for job in finished}
    tasks: dict[str, Any] = {}
    for task in dict.fromkeys(job.task for job in jobs if job in finished):
        task_jobs = [job for job in jobs if job.task == task and job in finished]
        last = [results[job.name]["last"] for job in task_jobs]
        metrics = {name: [100 * (scores.get(name) or 0) for scores in last] for name in task_jobs[0].metrics}
        scores = [statistics.mean(values) for values in zip(*metrics.values(), strict=True)]
        tasks[task] = {
            **spread(scores),
            "seeds": {str(job.recipe.seed): score for job, score in zip(task_jobs, scores, strict=True)},
            "metrics": {name: spread(values) for name, values in metrics.items()},
        }
    unfinished = [job.name for job in jobs if job not in finished]
    average = None if unfinished else statistics.mean(task["mean"] for task in tasks.values())
    return {
        "format_version": FORMAT_VERSION,
        "tasks": tasks,
        "average": average,
        "unfinished": unfinished,
        "warnings": [f"{name}: {warning}" for name, result in results.items() for warning in result["warnings"]],
    }


def as_table(summary: dict[str, Any]) -> str:
    rows = []
    for name, task in summary["tasks"].items():
        metrics = ", ".join(f"{metric} {value['mean']:.1f}" for metric, value in task["metrics"].items())
        rows.append([name, len(task["seeds"]), task["mean"], task["std"], metrics])
    rows.append([f"average of {len(rows)}", None, summary["average"]])
    table = tabulate(rows, ("task", "seeds", "mean", "std", "metrics"), floatfmt=".1f", missingval="-")
    return "\n".join([table, *summary["warnings"]])
