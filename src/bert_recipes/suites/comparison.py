"""A suite's results, with a row for each task and a column for each model. GLUE has its published form."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from bert_recipes.evaluation.estimates import CONFIDENCE
from bert_recipes.reporting.page import ResultsTable
from bert_recipes.suites.baselines import baseline_notes, baselines_cell, task_baselines
from bert_recipes.suites.jobs import Job
from bert_recipes.suites.scores import Scores, compare, is_lower_better, spread
from bert_recipes.suites.suite import RANDOM, SuiteJob
from bert_recipes.suites.summary import (
    collapse_remark,
    count_collapsed,
    failures,
    job_warnings,
    mean_and_std,
    remarks,
    summary_of,
)

# A suite.


def _last_scores(job: SuiteJob, scores: Scores) -> dict[str, float]:
    """Returns the task's `metrics` at the job's last step, as GLUE is scored. An undefined correlation is 0."""
    return {name: scores.last.get(name) or 0 for name in job.metrics or ()}


def _task(jobs: Sequence[SuiteJob], scores: Mapping[Job, Scores]) -> dict[str, Any]:
    done = {job: scores[job] for job in jobs if job in scores}
    values: dict[SuiteJob, float | None]
    if metrics := jobs[0].metrics:
        metric: str | None = metrics[0] if len(metrics) == 1 else f"mean({', '.join(metrics)})"
        lower: bool | None = is_lower_better(jobs[0], metrics[0])
        is_test = False
        values = {job: statistics.mean(_last_scores(job, result).values()) for job, result in done.items()}
    else:
        metric = next((result.metric for result in done.values()), None)
        lower = is_lower_better(jobs[0], metric) if metric else None
        is_test = bool(done) and all(metric in result.test for result in done.values())
        values = {
            job: (result.test if is_test else result.validation).get(metric or "") for job, result in done.items()
        }
    cells: dict[str, Any] = {job.model.name: {"seeds": {}} for job in jobs}
    for job in jobs:
        cells[job.model.name]["seeds"][str(job.recipe.seed)] = values.get(job)
    first = next(iter(cells.values()))
    for model, cell in cells.items():
        cell |= spread(_defined(cell))
        cell["collapsed"] = count_collapsed((job for job in jobs if job.model.name == model), scores)
        cell["against_first"] = None if cell is first else compare([_defined(cell)], [_defined(first)], bool(lower))
    return {
        "metric": metric,
        "lower_is_better": lower,
        "split": "test" if is_test else "validation",
        "step": "last" if metrics else "best",
        "models": cells,
        "baselines": task_baselines(done, "test" if is_test else "validation", metrics or [str(metric)]),
    }


def _defined(cell: Mapping[str, Any]) -> list[float]:
    return [score for score in cell["seeds"].values() if score is not None]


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


def summarise_suite(
    jobs: Sequence[SuiteJob], scores: Mapping[Job, Scores], failed: Mapping[Job, str]
) -> dict[str, Any]:
    models = {
        job.model.name: {"source": job.model.source, "random": job.recipe.discards_weights}
        for job in jobs
        if not job.after
    }
    names = dict.fromkeys(job.task for job in jobs)
    tasks = {name: _task([job for job in jobs if job.task == name], scores) for name in names}
    return summary_of("suite", jobs, scores, failed, models=models, tasks=tasks, average=_average(tasks, [*models]))


def _short_names(names: Sequence[str]) -> dict[str, str]:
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
    words = [mean_and_std(cell, "no score")]
    if "seeds" in cell and 0 < len(_defined(cell)) < len(cell["seeds"]):
        words.append(f"({len(_defined(cell))} of {len(cell['seeds'])} seeds)")
    if verdict := (cell["against_first"] or {}).get("verdict"):
        words.append(verdict)
    if cell.get("collapsed"):
        words.append(f"({collapse_remark(cell['collapsed'], len(cell['seeds']))})")
    return " ".join(words)


def _suite_notes(summary: Mapping[str, Any], first: str) -> list[str]:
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
    if any((task["split"], task["step"]) == ("validation", "best") for task in tasks):
        notes.append("A validation score is a run's best, so it is slightly optimistic. A test_file avoids that.")
    return notes


def suite_table(summary: Mapping[str, Any]) -> ResultsTable:
    columns = [*_short_names([*summary["models"]]).values()]
    rows = []
    for name, task in summary["tasks"].items():
        metric = (task["metric"] or "-") + (" (lower is better)" if task["lower_is_better"] else "")
        rows.append([name, metric, task["split"], *map(_cell, task["models"].values())])
    if summary["average"] and len(rows) > 1:
        rows.append([f"average of {len(rows)}", "", "", *map(_cell, summary["average"].values())])
    header = ["task", "metric", "split", *columns]
    if any(baselines := [*map(baselines_cell, summary["tasks"].values())]):
        header, rows = [*header, "baselines"], [[*row, cell] for row, cell in zip(rows, [*baselines, ""], strict=False)]
    against = baseline_notes(summary["tasks"], dict(zip(summary["models"], columns, strict=True)))
    return ResultsTable(header, rows, [*against, *_suite_notes(summary, columns[0]), *remarks(summary)])


# GLUE.


def summarise_glue(jobs: Sequence[SuiteJob], scores: Mapping[Job, Scores], failed: Mapping[Job, str]) -> dict[str, Any]:
    """Returns the scores out of 100. A task's score is the mean of its metrics."""
    tasks: dict[str, Any] = {}
    for task in dict.fromkeys(job.task for job in jobs if job in scores):
        last = {job: _last_scores(job, scores[job]) for job in jobs if job.task == task and job in scores}
        seeds = {str(job.recipe.seed): statistics.mean(100 * x for x in row.values()) for job, row in last.items()}
        metrics = {name: spread([100 * row[name] for row in last.values()]) for name in next(iter(last.values()))}
        tasks[task] = {**spread([*seeds.values()]), "seeds": seeds, "metrics": metrics}
        tasks[task]["collapsed"] = count_collapsed(last, scores)
        baselines = task_baselines({job: scores[job] for job in last}, "validation", [*metrics])
        tasks[task]["baselines"] = {name: {**own, "score": 100 * own["score"]} for name, own in baselines.items()}
    average = statistics.mean(task["mean"] for task in tasks.values()) if len(scores) == len(jobs) else None
    warnings = [f"{job.name}: {text}" for job, result in scores.items() for text in job_warnings(job, result)]
    return summary_of("glue", jobs, scores, failed, tasks=tasks, average=average, warnings=warnings)


def glue_table(summary: Mapping[str, Any]) -> ResultsTable:
    def shown(score: float | None) -> str:
        return "-" if score is None else f"{score:.1f}"

    rows = []
    for name, task in summary["tasks"].items():
        metrics = ", ".join(f"{metric} {shown(value['mean'])}" for metric, value in task["metrics"].items())
        metrics += f" ({collapse_remark(task['collapsed'], len(task['seeds']))})" if task["collapsed"] else ""
        scores = [shown(task["mean"]), shown(task["std"]), metrics, baselines_cell(task, digits=1)]
        rows.append([name, str(len(task["seeds"])), *scores])
    rows.append([f"average of {len(rows)}", "-", shown(summary["average"]), "-", "-", "-"])
    header = ["task", "seeds", "mean", "std", "metrics", "baselines"]
    return ResultsTable(header, rows, [*failures(summary), *summary["warnings"]])
