"""What the results of a suite, of GLUE and of a sweep share: the jobs, their failures and their warnings."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bert_recipes.suites.jobs import Job
from bert_recipes.suites.scores import Scores
from bert_recipes.suites.suite import SuiteJob

FORMAT_VERSION = 1


def summary_of(
    kind: str, jobs: Sequence[Job], scores: Mapping[Job, Scores], failed: Mapping[Job, str], **content: Any
) -> dict[str, Any]:
    """Returns `content` between the keys that all kinds of results have."""
    entries = [
        {
            "name": job.name,
            "folder": job.folder,
            "finished": job in scores,
            "failure": failed.get(job),
            "collapsed": job in scores and scores[job].collapsed,
            "validation": scores[job].validation if job in scores else {},
            "test": scores[job].test if job in scores else {},
            "warnings": job_warnings(job, scores[job]) if job in scores else [],
        }
        for job in jobs
    ]
    unfinished = [job.name for job in jobs if job not in scores]
    return {"format_version": FORMAT_VERSION, "kind": kind, **content, "unfinished": unfinished, "jobs": entries}


def job_warnings(job: Job, scores: Scores) -> list[str]:
    metrics = job.metrics if isinstance(job, SuiteJob) else None
    absent = [name for name in metrics or () if name not in scores.last]
    return [
        *scores.warnings,
        *(f"metrics names {name}, but the task has no such score. It counts as 0." for name in absent),
    ]


def mean_and_std(entry: Mapping[str, Any], absent: str = "-") -> str:
    """Returns a mean with its standard deviation, as in `0.8120 ± 0.0061`."""
    if entry["mean"] is None:
        return absent
    return f"{entry['mean']:.4f}" + ("" if entry["std"] is None else f" ± {entry['std']:.4f}")


def count_collapsed(jobs: Iterable[Job], scores: Mapping[Job, Scores]) -> int:
    return sum(scores[job].collapsed for job in jobs if job in scores)


def collapse_remark(count: int, seeds: int) -> str:
    return "" if not count else "collapsed" if count == seeds else f"{count} of {seeds} collapsed"


def failures(summary: Mapping[str, Any]) -> list[str]:
    return [f"Failed: {job['name']}: {job['failure']}" for job in summary["jobs"] if job["failure"]]


def remarks(summary: Mapping[str, Any]) -> list[str]:
    """Returns the failures and the warnings, which follow a table. A warning that many jobs share comes once."""
    jobs_by_text: dict[str, list[str]] = {}
    for job in summary["jobs"]:
        for warning in job["warnings"]:
            jobs_by_text.setdefault(warning, []).append(job["name"])
    return [*failures(summary), *(f"Warning: {text} ({'; '.join(names)})" for text, names in jobs_by_text.items())]
