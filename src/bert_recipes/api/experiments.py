"""The commands that make many runs and one table: `suite`, `sweep` and `glue`.

Each job runs in a process of its own. A script that calls them needs Python's `if __name__ == "__main__":`.
"""

import json
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bert_recipes.api.options import as_overrides, override_text, path_texts
from bert_recipes.api.outcomes import Stopped
from bert_recipes.api.signatures import Location, command
from bert_recipes.console import say
from bert_recipes.errors import UserError

if TYPE_CHECKING:
    from bert_recipes.suites.jobs import Job, Suite
    from bert_recipes.suites.runner import Runner
    from bert_recipes.suites.scores import Table

_REPORT = "report.html"


@command
def suite(file: Location, /, *models: Location, tasks: Sequence[str] = (), **keys: Any) -> dict[str, Any]:
    """Fine-tunes several models on your own tasks, and compares them in one table.

    The same command skips finished jobs.

    Args:
        file: A YAML file that lists the tasks.
        models: Each is a checkpoint, a run's folder, a model folder, a hub id, or `random` for the first one's
            architecture with random weights. Or it is an override, such as seeds=5 or tasks.NAME.optimizer.lr=1e-4.
        tasks: Only these of the file's tasks.
        keys: Overrides of the file's keys.

    Returns:
        The content of results.json.
    """
    from bert_recipes.suites.comparison import load_comparison

    words = path_texts(models)
    overrides = [word for word in words if re.match(r"[^/=]*=", word)]
    sources = [word for word in words if word not in overrides]
    loaded = load_comparison(os.fspath(file), sources, [*overrides, *as_overrides(keys)], tasks)
    runner = _run_jobs(loaded, "suite")

    from bert_recipes.reporting.page import suite_html
    from bert_recipes.reporting.runs import Run, load_job
    from bert_recipes.suites.comparison_table import as_table, short_names, summarise
    from bert_recipes.suites.scores import scores_of

    summary = summarise(loaded.jobs, {job: scores_of(job) for job in runner.finished}, runner.failed)
    table = as_table(summary)
    _write_results(loaded, summary, table)
    headings = short_names([*summary["models"]])
    runs: dict[str, list[Run]] = {}
    for job in loaded.jobs:
        name = f"{headings[job.model.name]}, seed {job.recipe.seed}"
        runs.setdefault(job.task, []).extend(load_job(job.folder, name, [*headings].index(job.model.name)))
    _conclude(loaded, runner, suite_html(loaded.title, table, [*headings.values()], runs))
    return summary


@command
def sweep(recipe: Location, /, *values: str, by: str | None = None, **keys: Any) -> dict[str, Any]:
    """Runs a recipe with each combination of some values, and ranks them.

    The same command skips finished jobs.

    Args:
        recipe: A pre-training or fine-tuning recipe: a YAML file, or a shipped one's name.
        values: The values to try. A key with one value, such as optimizer.betas=[0.9,0.98], is a plain override.
        by: Rank by this score, such as accuracy or probe/word_order.
        keys: Recipe keys. A list has the values to try, so a value that is a list goes inside another.

    Returns:
        The content of results.json.
    """
    from bert_recipes.suites.sweep import load_sweep

    tried = {key: value if isinstance(value, list) else [value] for key, value in keys.items()}
    words = [f"{key}={','.join(override_text(key, value) for value in own)}" for key, own in tried.items()]
    loaded = load_sweep(os.fspath(recipe), [*values, *words])
    runner = _run_jobs(loaded, "sweep")

    from bert_recipes.reporting.page import sweep_html
    from bert_recipes.reporting.runs import load_job
    from bert_recipes.suites.scores import scores_of
    from bert_recipes.suites.sweep_table import as_table, summarise

    summary = summarise(loaded.jobs, {job: scores_of(job) for job in runner.finished}, runner.failed, by)
    table = as_table(summary)
    _write_results(loaded, summary, table)
    ranking = [row["name"] for row in summary["ranking"]]
    jobs = sorted(loaded.jobs, key=lambda job: ranking.index(job.setting))
    runs = [run for job in jobs for run in load_job(job.folder, job.name, ranking.index(job.setting))]
    _conclude(loaded, runner, sweep_html(loaded.title, table, ranking, runs))
    return summary


@command
def glue(recipe: Location, /, *overrides: str, tasks: Sequence[str] = (), **keys: Any) -> dict[str, Any]:
    """Fine-tunes on the GLUE tasks, and prints the table.

    The same command skips finished jobs.

    Args:
        recipe: A GLUE recipe, such as yamls/finetuning/glue/mosaic-bert-base.yaml.
        overrides: Its keys, such as load_path=CHECKPOINT.
        tasks: Only these tasks, such as sst2,rte.
        keys: Its keys, as for `train`.

    Returns:
        The content of results.json.
    """
    from bert_recipes.suites.glue import load_suite

    loaded = load_suite(os.fspath(recipe), [*overrides, *as_overrides(keys)], " ".join(tasks).split())
    runner = _run_jobs(loaded, "glue")

    from bert_recipes.suites.glue_table import as_table, summarise

    summary = summarise(loaded.jobs, runner.finished)
    _write_results(loaded, summary, as_table(summary))
    if runner.failed:
        raise UserError(
            f"{len(summary['unfinished'])} job(s) are not finished, since {next(iter(runner.failed)).name} failed. "
            "Its output has the cause. Mend that, and run the same command."
        )
    return summary


def _check_paths(suite: "Suite[Job]") -> None:
    """Checks the jobs that have not begun, but for those that start from another job's checkpoint."""
    from bert_recipes.config.paths import check_recipe_paths

    for job in suite.jobs:
        try:
            if job.after is None and not os.path.exists(job.folder):  # noqa: PTH110 (Path raises on a long name.)
                check_recipe_paths(job.recipe)
        except UserError as error:
            raise UserError(f"{job.name}: {error}") from None


def _check_folder(location: str, kind: str) -> None:
    """Refuses a folder whose results.json belongs to a run or to another command, since it would be overwritten."""
    from bert_recipes.checkpoints.folder import RunFolder
    from bert_recipes.runlog import RESULTS

    folder = RunFolder(location)
    folder.check_writable()
    if (results := folder.read_text(RESULTS)) and not re.search(rf'"kind":\s*"{kind}"', results):
        raise UserError(f"{location}/{RESULTS} is not a {kind}'s, and would be replaced. Set another save_folder.")


def _run_jobs(suite: "Suite[Job]", kind: str) -> "Runner":
    """Returns once every job has finished or failed. A stop signal raises `Stopped`."""
    _check_paths(suite)
    if kind != "glue":
        _check_folder(suite.folder, kind)

    from bert_recipes.api.ranks import train_as_rank
    from bert_recipes.suites.runner import Runner
    from bert_recipes.supervision.endings import GO_ON

    runner = Runner(suite, train_as_rank, rehearses=kind != "glue")
    runner.run()
    if runner.signal:
        say(f"Stopped. {GO_ON}")
        raise Stopped(128 + runner.signal)
    return runner


def _write_results(suite: "Suite[Job]", summary: dict[str, Any], table: "Table | str") -> None:
    from bert_recipes.checkpoints.folder import RunFolder
    from bert_recipes.runlog import RESULTS

    RunFolder(suite.folder).write_text(RESULTS, json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
    say(f"\n{table}\n\nAs JSON: {suite.folder}/{RESULTS}")


def _conclude(suite: "Suite[Job]", runner: "Runner", page: str) -> None:
    """Writes the report, and only then turns the jobs' failures into the command's."""
    from bert_recipes.checkpoints.folder import RunFolder

    RunFolder(suite.folder).write_text(_REPORT, page)
    say(f"Report: {suite.folder}/{_REPORT}")
    if runner.failed:
        raise UserError(
            f"{len(runner.failed)} of {len(suite.jobs)} job(s) failed, for the causes under the table. "
            "The same command tries those again, and skips the others."
        )
