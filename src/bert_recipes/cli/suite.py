"""Implements `bert-recipes suite`, and the beginning and the end that `sweep` and `glue` share with it."""

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bert_recipes.cli.messages import Parser, user_errors
from bert_recipes.cli.train import run_rank
from bert_recipes.console import say
from bert_recipes.errors import UserError
from bert_recipes.runlog import RESULTS
from bert_recipes.suites.comparison import ComparedJob, load_comparison
from bert_recipes.suites.jobs import Job, Suite
from bert_recipes.supervision.endings import GO_ON

if TYPE_CHECKING:
    from bert_recipes.suites.runner import Runner
    from bert_recipes.suites.scores import Table

REPORT = "report.html"
_EPILOG = """a suite's file:
  seeds: [1, 2, 3]
  max_duration: 3ep    # Any fine-tuning key, here for all tasks.
  tasks:
    reviews: {train_file: train.csv, eval_file: dev.csv}
    names: {task: token_classification, train_file: train.conll, eval_file: dev.conll}"""


def run_jobs(suite: Suite[Job], rehearses: bool = True) -> "Runner":
    """Returns once every job has finished or failed. A stop signal ends the command."""
    from bert_recipes.suites.runner import Runner

    runner = Runner(suite, run_rank, rehearses)
    runner.run()
    if runner.signal:
        say(f"Stopped. {GO_ON}")
        raise SystemExit(128 + runner.signal)
    return runner


def check_folder(suite: Suite[Job], kind: str) -> None:
    """Refuses a folder whose results.json belongs to a run or to another command, since it would be overwritten."""
    from bert_recipes.checkpoints.folder import RunFolder

    folder = RunFolder(suite.folder)
    folder.check_writable()
    if (results := folder.read_text(RESULTS)) and not re.search(rf'"kind":\s*"{kind}"', results):
        raise UserError(f"{suite.folder}/{RESULTS} is not a {kind}'s, and would be replaced. Set another save_folder.")


def write_results(suite: Suite[Job], summary: dict[str, Any], table: "Table") -> None:
    from bert_recipes.checkpoints.folder import RunFolder

    RunFolder(suite.folder).write_text(RESULTS, json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
    say(f"\n{table}\n\nAs JSON: {suite.folder}/{RESULTS}")


def conclude(suite: Suite[Job], runner: "Runner", page: str) -> None:
    """Writes the report, and only then turns the jobs' failures into the command's."""
    from bert_recipes.checkpoints.folder import RunFolder

    RunFolder(suite.folder).write_text(REPORT, page)
    say(f"Report: {suite.folder}/{REPORT}")
    if runner.failed:
        raise UserError(
            f"{len(runner.failed)} of {len(suite.jobs)} job(s) failed, for the causes under the table. "
            "The same command tries those again, and skips the others."
        )


def _page(suite: Suite[ComparedJob], table: "Table", models: dict[str, str]) -> str:
    """`models` has each model's heading in the table, under its full name."""
    from bert_recipes.reporting.page import suite_html
    from bert_recipes.reporting.runs import Run, load_job

    tasks: dict[str, list[Run]] = {}
    for job in suite.jobs:
        name = f"{models[job.model.name]}, seed {job.recipe.seed}"
        tasks.setdefault(job.task, []).extend(load_job(job.folder, name, [*models].index(job.model.name)))
    return suite_html(suite.title, table, [*models.values()], tasks)


def main(argv: Sequence[str], prog: str) -> None:
    description = "Fine-tune each model on each of your tasks, and compare them. The same command skips finished jobs."
    parser = Parser(prog=prog, description=description, epilog=_EPILOG)
    parser.add_argument("suite", help="a YAML file that lists the tasks")
    parser.add_argument(
        "words",
        nargs="*",
        default=[],
        metavar="MODEL|key=value",
        help="a checkpoint, a run's folder, a model folder, a hub id, or `random` for the first one's architecture "
        "with random weights; or an override, such as seeds=5 or tasks.NAME.optimizer.lr=1e-4",
    )
    parser.add_argument("--tasks", default="", metavar="NAME,NAME", help="only these of the file's tasks")
    with user_errors():
        args = parser.parse_intermixed_args(argv)
        overrides = [word for word in args.words if re.match(r"[^/=]*=", word)]
        models = [word for word in args.words if word not in overrides]
        only = [name.strip() for name in args.tasks.split(",") if name.strip()]
        suite = load_comparison(args.suite, models, overrides, only)
        check_folder(suite, "suite")
        runner = run_jobs(suite)

        from bert_recipes.suites.comparison_table import as_table, short_names, summarise
        from bert_recipes.suites.scores import scores_of

        summary = summarise(suite.jobs, {job: scores_of(job) for job in runner.finished}, runner.failed)
        table = as_table(summary)
        write_results(suite, summary, table)
        conclude(suite, runner, _page(suite, table, short_names([*summary["models"]])))
