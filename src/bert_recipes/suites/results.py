"""Turns the jobs' scores into a summary for results.json, a table for the console, and a page.

A suite has a row for each task and a column for each model, GLUE has the published form of one column, and a sweep
ranks its settings.
"""

import json
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.console import notice, say
from bert_recipes.errors import UserError, suggest
from bert_recipes.evaluation.estimates import CONFIDENCE
from bert_recipes.options import flatten, to_plain
from bert_recipes.reporting.checksums import is_unedited_report
from bert_recipes.reporting.page import ResultsTable
from bert_recipes.runlog import RESULTS
from bert_recipes.suites.baselines import baseline_notes, baselines_cell, task_baselines
from bert_recipes.suites.jobs import Job, Suite
from bert_recipes.suites.pages import suite_page, sweep_page
from bert_recipes.suites.scores import Scores, compare, is_lower_better, scores_of, spread
from bert_recipes.suites.suite import RANDOM, SuiteJob
from bert_recipes.suites.sweep import SweptJob

FORMAT_VERSION = 1
_REPORT = "report.html"
# Jobs that differ in a key that begins with one of these are not scored on the same thing.
_EVALUATION_KEYS = (
    "task",
    "tokenizer_name",
    "dataset",
    "data_subset",
    "eval_file",
    "eval_split",
    "eval_fraction",
    "eval_subset_num_batches",
    "eval_loader.dataset.",
    "label_column",
)


def _summary(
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
            "warnings": _warnings(job, scores[job]) if job in scores else [],
        }
        for job in jobs
    ]
    unfinished = [job.name for job in jobs if job not in scores]
    return {"format_version": FORMAT_VERSION, "kind": kind, **content, "unfinished": unfinished, "jobs": entries}


def _warnings(job: Job, scores: Scores) -> list[str]:
    metrics = job.metrics if isinstance(job, SuiteJob) else None
    absent = [name for name in metrics or () if name not in scores.last]
    return [
        *scores.warnings,
        *(f"metrics names {name}, but the task has no such score. It counts as 0." for name in absent),
    ]


def _mean_and_std(entry: Mapping[str, Any], absent: str = "-") -> str:
    """Returns a mean with its standard deviation, as in `0.8120 ± 0.0061`."""
    if entry["mean"] is None:
        return absent
    return f"{entry['mean']:.4f}" + ("" if entry["std"] is None else f" ± {entry['std']:.4f}")


def _collapsed(jobs: Iterable[Job], scores: Mapping[Job, Scores]) -> int:
    return sum(scores[job].collapsed for job in jobs if job in scores)


def _collapse_remark(count: int, seeds: int) -> str:
    return "" if not count else "collapsed" if count == seeds else f"{count} of {seeds} collapsed"


def _failures(summary: Mapping[str, Any]) -> list[str]:
    return [f"Failed: {job['name']}: {job['failure']}" for job in summary["jobs"] if job["failure"]]


def _remarks(summary: Mapping[str, Any]) -> list[str]:
    """Returns the failures and the warnings, which follow a table. A warning that many jobs share comes once."""
    jobs_by_text: dict[str, list[str]] = {}
    for job in summary["jobs"]:
        for warning in job["warnings"]:
            jobs_by_text.setdefault(warning, []).append(job["name"])
    return [*_failures(summary), *(f"Warning: {text} ({'; '.join(names)})" for text, names in jobs_by_text.items())]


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
        cell["collapsed"] = _collapsed((job for job in jobs if job.model.name == model), scores)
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
    return _summary("suite", jobs, scores, failed, models=models, tasks=tasks, average=_average(tasks, [*models]))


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
    words = [_mean_and_std(cell, "no score")]
    if "seeds" in cell and 0 < len(_defined(cell)) < len(cell["seeds"]):
        words.append(f"({len(_defined(cell))} of {len(cell['seeds'])} seeds)")
    if verdict := (cell["against_first"] or {}).get("verdict"):
        words.append(verdict)
    if cell.get("collapsed"):
        words.append(f"({_collapse_remark(cell['collapsed'], len(cell['seeds']))})")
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
    return ResultsTable(header, rows, [*against, *_suite_notes(summary, columns[0]), *_remarks(summary)])


# GLUE.


def summarise_glue(jobs: Sequence[SuiteJob], scores: Mapping[Job, Scores], failed: Mapping[Job, str]) -> dict[str, Any]:
    """Returns the scores out of 100. A task's score is the mean of its metrics."""
    tasks: dict[str, Any] = {}
    for task in dict.fromkeys(job.task for job in jobs if job in scores):
        last = {job: _last_scores(job, scores[job]) for job in jobs if job.task == task and job in scores}
        seeds = {str(job.recipe.seed): statistics.mean(100 * x for x in row.values()) for job, row in last.items()}
        metrics = {name: spread([100 * row[name] for row in last.values()]) for name in next(iter(last.values()))}
        tasks[task] = {**spread([*seeds.values()]), "seeds": seeds, "metrics": metrics}
        tasks[task]["collapsed"] = _collapsed(last, scores)
    average = statistics.mean(task["mean"] for task in tasks.values()) if len(scores) == len(jobs) else None
    warnings = [f"{job.name}: {text}" for job, result in scores.items() for text in _warnings(job, result)]
    return _summary("glue", jobs, scores, failed, tasks=tasks, average=average, warnings=warnings)


def glue_table(summary: Mapping[str, Any]) -> ResultsTable:
    def shown(score: float | None) -> str:
        return "-" if score is None else f"{score:.1f}"

    rows = []
    for name, task in summary["tasks"].items():
        metrics = ", ".join(f"{metric} {shown(value['mean'])}" for metric, value in task["metrics"].items())
        metrics += f" ({_collapse_remark(task['collapsed'], len(task['seeds']))})" if task["collapsed"] else ""
        rows.append([name, str(len(task["seeds"])), shown(task["mean"]), shown(task["std"]), metrics])
    rows.append([f"average of {len(rows)}", "-", shown(summary["average"]), "-", "-"])
    return ResultsTable(["task", "seeds", "mean", "std", "metrics"], rows, [*_failures(summary), *summary["warnings"]])


# A sweep.


def _ranking_metric(scores: Mapping[Job, Scores], wanted: str | None) -> str | None:
    known = {name for result in scores.values() for name in result.validation}
    if wanted and scores and wanted not in known:
        hint = suggest(wanted, known, "ones")
        raise UserError(f"--by is {wanted}, but no job has that score. {hint} The finished jobs will be skipped.")
    return wanted or next((result.metric for result in scores.values()), None)


def _evaluation_differences(jobs: Sequence[SweptJob]) -> list[str]:
    recipes = [flatten(to_plain(job.recipe)) for job in jobs]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe if key.startswith(_EVALUATION_KEYS))
    return [key for key in keys if len({json.dumps(recipe.get(key), default=str) for recipe in recipes}) > 1]


def _has_collapsed(row: Mapping[str, Any]) -> bool:
    return row["collapsed"] >= len(row["scores"])


def summarise_sweep(
    jobs: Sequence[SweptJob], scores: Mapping[Job, Scores], failed: Mapping[Job, str], by: str | None = None
) -> dict[str, Any]:
    """Ranks the settings by a validation score. Jobs that differ only in their seed share a row.

    Test scores are given, but never rank, since choosing by them would make them validation scores.
    """
    metric = _ranking_metric(scores, by)
    lower = is_lower_better(jobs[0], metric) if metric else None
    rows: list[dict[str, Any]] = []
    for setting in dict.fromkeys(job.setting for job in jobs):
        seeds = [job for job in jobs if job.setting == setting]
        done = [scores[job] for job in seeds if job in scores]
        validation = [score for one in done if (score := one.validation.get(metric or "")) is not None]
        test = [score for one in done if (score := one.test.get(metric or "")) is not None]
        rows.append(
            {
                "name": setting,
                "values": {key: value for key, value in seeds[0].values.items() if key != "seed"},
                "folders": [job.folder for job in seeds],
                "scores": validation,
                **spread(validation),
                "test": spread(test) if test else None,
                "collapsed": _collapsed(seeds, scores),
            }
        )
    # A setting that failed with some seed comes after all that did not, however well its other seeds did.
    sign = 1 if lower else -1
    rows.sort(key=lambda row: (not row["scores"], len(row["scores"]) < len(row["folders"]), sign * (row["mean"] or 0)))
    rows.sort(key=lambda row: (not row["scores"], _has_collapsed(row)))
    for rank, row in enumerate(rows, 1):
        row["rank"] = rank if row["scores"] else None
        row["against_first"] = compare([row["scores"]], [rows[0]["scores"]], bool(lower)) if rank > 1 else None
    ranking = {"metric": metric, "lower_is_better": lower, "ranking": rows}
    return _summary("sweep", jobs, scores, failed, **ranking, evaluation_differs_in=_evaluation_differences(jobs))


def _rank_remark(row: Mapping[str, Any], summary: Mapping[str, Any]) -> str:
    count, seeds = len(row["scores"]), len(row["folders"])
    if not count:
        has_failed = any(job["failure"] for job in summary["jobs"] if job["folder"] in row["folders"])
        return "failed" if has_failed else "no score"
    verdict = (row["against_first"] or {}).get("verdict")
    missing = f"{count} of {seeds} seeds" if count < seeds else None
    return ", ".join(filter(None, (verdict, missing, _collapse_remark(row["collapsed"], seeds))))


def _sweep_notes(summary: Mapping[str, Any]) -> list[str]:
    best = summary["ranking"][0]
    notes = [f"Best: {best['name']}, in {', '.join(best['folders'])}"] if not _has_collapsed(best) else []
    if len(best["folders"]) > 1:
        notes.append(
            "A score is the mean over the seeds, ± their standard deviation. "
            f"Each row is compared with the first, by Welch's t-test at {CONFIDENCE:.0%}."
        )
    elif best["rank"]:
        notes.append("With one seed the noise is unknown, so a small difference may be chance. Add seed=1,2,3.")
    if keys := summary["evaluation_differs_in"]:
        notes.append(f"The jobs differ in {', '.join(keys)}, so their scores may not measure the same thing.")
    return notes


def sweep_table(summary: Mapping[str, Any]) -> ResultsTable:
    ranking, metric = summary["ranking"], summary["metric"] or "score"
    direction = " (lower is better)" if summary["lower_is_better"] else ""
    columns = {
        "rank": [str(row["rank"] or "-") for row in ranking],
        "setting": [row["name"] for row in ranking],
        f"validation {metric}{direction}": [_mean_and_std(row) for row in ranking],
        f"test {metric}": [_mean_and_std(row["test"]) if row["test"] else "" for row in ranking],
        "": [_rank_remark(row, summary) for row in ranking],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return ResultsTable([*columns], rows, [*_sweep_notes(summary), *_remarks(summary)])


def write_results(
    suite: Suite[Any], finished: Sequence[Job], failed: Mapping[Job, str], by: str | None = None
) -> dict[str, Any]:
    """Prints the table, writes results.json and the report, and returns the summary. `by` ranks a sweep.

    Only after that do the jobs' failures become an error.
    """
    scores = {job: scores_of(job) for job in finished}
    if suite.kind == "sweep":
        summary = summarise_sweep(suite.jobs, scores, failed, by)
    else:
        summary = (summarise_glue if suite.kind == "glue" else summarise_suite)(suite.jobs, scores, failed)
    table_of = {"suite": suite_table, "glue": glue_table, "sweep": sweep_table}[suite.kind]
    folder = RunFolder(suite.folder)
    folder.write_text(RESULTS, json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
    say(f"\n{table_of(summary)}\n\nAs JSON: {suite.folder}/{RESULTS}")
    if (page := folder.local / _REPORT).is_file() and not is_unedited_report(page):
        notice(f"{page} is no earlier report, or has been edited, so it stays. Move it away, and run this again.")
    else:
        folder.write_text(_REPORT, (sweep_page if suite.kind == "sweep" else suite_page)(suite, summary, table_of))
        say(f"Report: {suite.folder}/{_REPORT}")
    if failed:
        raise UserError(
            f"{len(failed)} of {len(suite.jobs)} job(s) failed, for the causes under the table. "
            "The same command tries those again, and skips the others."
        )
    return summary
