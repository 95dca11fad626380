"""Summarises the user's suite: a row for each task, a column for each model, and each set against the first."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from bert_recipes.suites.comparison import RANDOM, ComparedJob
from bert_recipes.suites.jobs import Job
from bert_recipes.suites.noise import CONFIDENCE, compare, spread
from bert_recipes.suites.scores import Scores, Table, is_lower_better, job_summaries, remarks, worded

FORMAT_VERSION = 1


def _defined(cell: Mapping[str, Any]) -> list[float]:
    return [score for score in cell["seeds"].values() if score is not None]


def _task(jobs: Sequence[ComparedJob], scores: Mapping[Job, Scores]) -> dict[str, Any]:
    done = {job: scores[job] for job in jobs if job in scores}
    metric = next((own.metric for own in done.values()), None)
    lower = is_lower_better(jobs[0], metric) if metric else None
    is_test = bool(done) and all(metric in own.test for own in done.values())
    cells: dict[str, Any] = {job.model.name: {"seeds": {}} for job in jobs}
    for job in jobs:
        values = {} if job not in done else done[job].test if is_test else done[job].validation
        cells[job.model.name]["seeds"][str(job.recipe.seed)] = values.get(metric or "")
    first = next(iter(cells.values()))
    for cell in cells.values():
        cell |= spread(_defined(cell))
        cell["against_first"] = None if cell is first else compare([_defined(cell)], [_defined(first)], bool(lower))
    return {"metric": metric, "lower_is_better": lower, "split": "test" if is_test else "validation", "models": cells}


def _average(tasks: Mapping[str, Any], models: Sequence[str]) -> dict[str, Any] | None:
    """Averages only whole columns, and only scores of one kind: those up to 1, where higher is better."""
    cells = [cell for task in tasks.values() for cell in task["models"].values()]
    scores = [score for cell in cells for score in cell["seeds"].values()]
    if any(task["lower_is_better"] for task in tasks.values()) or any(s is None or abs(s) > 1 for s in scores):
        return None
    columns = {model: [task["models"][model] for task in tasks.values()] for model in models}
    first = [*map(_defined, columns[models[0]])]
    average = {}
    for model, column in columns.items():
        deviations = [cell["std"] for cell in column]
        average[model] = {
            "mean": statistics.mean(cell["mean"] for cell in column),
            "std": None if None in deviations else math.hypot(*deviations) / len(column),
            "against_first": None if model == models[0] else compare([*map(_defined, column)], first, False),
        }
    return average


def summarise(jobs: Sequence[ComparedJob], scores: Mapping[Job, Scores], failed: Mapping[Job, str]) -> dict[str, Any]:
    models = {job.model.name: {"source": job.model.source, "random": job.recipe.discards_weights} for job in jobs}
    names = dict.fromkeys(job.task for job in jobs)
    tasks = {name: _task([job for job in jobs if job.task == name], scores) for name in names}
    return {
        "format_version": FORMAT_VERSION,
        "kind": "suite",
        "models": models,
        "tasks": tasks,
        "average": _average(tasks, [*models]),
        **job_summaries(jobs, scores, failed),
    }


def short_names(names: Sequence[str]) -> dict[str, str]:
    """Cuts each path down to its last folder, or to as many as it takes to tell all of them apart."""

    def shortened(name: str, depth: int) -> str:
        prefix = f"{RANDOM}:" if name.startswith(f"{RANDOM}:") else ""
        parts = name.removeprefix(prefix).split("/")
        says_little = name.endswith(".pt") or parts[-1].startswith("phase")
        return prefix + "/".join(parts[-depth - says_little :])

    for depth in range(1, max(name.count("/") for name in names) + 1):
        if len({*(short := {name: shortened(name, depth) for name in names}).values()}) == len(names):
            return short
    return {name: name for name in names}


def _cell(cell: Mapping[str, Any]) -> str:
    words = [worded(cell, "no score")]
    if "seeds" in cell and 0 < len(_defined(cell)) < len(cell["seeds"]):
        words.append(f"({len(_defined(cell))} of {len(cell['seeds'])} seeds)")
    if verdict := (cell["against_first"] or {}).get("verdict"):
        words.append(verdict)
    return " ".join(words)


def _notes(summary: Mapping[str, Any], first: str) -> list[str]:
    tasks = summary["tasks"].values()
    cells = [cell for task in tasks for cell in task["models"].values()]
    notes = []
    if any(cell["std"] is not None for cell in cells):
        notes.append("A score is the mean over the seeds, ± their standard deviation.")
    verdicts = [cell["against_first"]["verdict"] for cell in cells if cell["against_first"]]
    if any(verdicts):
        notes.append(
            f"Better, worse and within noise compare a model with {first}, by Welch's t-test over the seeds at "
            f"{CONFIDENCE:.0%}. The noise of a small evaluation set comes on top of that."
        )
    if None in verdicts:
        notes.append("With one seed the noise is unknown, so a difference may be chance. Pass seeds=3.")
    if any(task["split"] == "validation" for task in tasks):
        notes.append("A validation score is a run's best, so it is slightly optimistic. A test_file avoids that.")
    return notes


def as_table(summary: Mapping[str, Any]) -> Table:
    columns = [*short_names([*summary["models"]]).values()]
    rows = []
    for name, task in summary["tasks"].items():
        metric = (task["metric"] or "-") + (" (lower is better)" if task["lower_is_better"] else "")
        rows.append([name, metric, task["split"], *map(_cell, task["models"].values())])
    if summary["average"] and len(rows) > 1:
        rows.append([f"average of {len(rows)}", "", "", *map(_cell, summary["average"].values())])
    return Table(["task", "metric", "split", *columns], rows, [*_notes(summary, columns[0]), *remarks(summary)])
