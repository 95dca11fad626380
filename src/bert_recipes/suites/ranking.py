"""A sweep's results: its settings, ranked by a validation score."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from bert_recipes.errors import UserError, suggest
from bert_recipes.evaluation.estimates import CONFIDENCE
from bert_recipes.options import flatten, to_plain
from bert_recipes.reporting.page import ResultsTable
from bert_recipes.suites.jobs import Job
from bert_recipes.suites.scores import Scores, compare, is_lower_better, spread
from bert_recipes.suites.summary import (
    collapse_remark,
    count_collapsed,
    mean_and_std,
    remarks,
    summary_of,
)
from bert_recipes.suites.sweep import SweptJob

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
                "collapsed": count_collapsed(seeds, scores),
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
    return summary_of("sweep", jobs, scores, failed, **ranking, evaluation_differs_in=_evaluation_differences(jobs))


def _rank_remark(row: Mapping[str, Any], summary: Mapping[str, Any]) -> str:
    count, seeds = len(row["scores"]), len(row["folders"])
    if not count:
        has_failed = any(job["failure"] for job in summary["jobs"] if job["folder"] in row["folders"])
        return "failed" if has_failed else "no score"
    verdict = (row["against_first"] or {}).get("verdict")
    missing = f"{count} of {seeds} seeds" if count < seeds else None
    return ", ".join(filter(None, (verdict, missing, collapse_remark(row["collapsed"], seeds))))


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
        f"validation {metric}{direction}": [mean_and_std(row) for row in ranking],
        f"test {metric}": [mean_and_std(row["test"]) if row["test"] else "" for row in ranking],
        "": [_rank_remark(row, summary) for row in ranking],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return ResultsTable([*columns], rows, [*_sweep_notes(summary), *remarks(summary)])
