"""Implements `bert-recipes sweep`, which runs a recipe with each combination of some values."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from bert_recipes.cli.messages import Parser, user_errors
from bert_recipes.cli.suite import check_folder, conclude, run_jobs, write_results
from bert_recipes.suites.jobs import Suite
from bert_recipes.suites.sweep import SweptJob, load_sweep

if TYPE_CHECKING:
    from bert_recipes.suites.scores import Table

_EPILOG = """example:
  bert-recipes sweep mosaic-bert-small data_local=my-corpus optimizer.lr=1e-3,3e-3 seed=1,2"""


def _page(suite: Suite[SweptJob], table: "Table", ranking: list[str]) -> str:
    from bert_recipes.reporting.page import sweep_html
    from bert_recipes.reporting.runs import load_job

    jobs = sorted(suite.jobs, key=lambda job: ranking.index(job.setting))
    runs = [run for job in jobs for run in load_job(job.folder, job.name, ranking.index(job.setting))]
    return sweep_html(suite.title, table, ranking, runs)


def main(argv: Sequence[str], prog: str) -> None:
    description = "Run a recipe with each combination of values, and rank them. The same command skips finished jobs."
    parser = Parser(prog=prog, description=description, epilog=_EPILOG)
    parser.add_argument("recipe", help="a pre-training or fine-tuning recipe: a YAML file, or a shipped one's name")
    parser.add_argument(
        "values",
        nargs="*",
        default=[],
        metavar="key=a,b,c",
        help="the values to try; a key with one value, such as optimizer.betas=[0.9,0.98], is a plain override",
    )
    parser.add_argument("--by", metavar="SCORE", help="rank by this, such as accuracy or probe/word_order")
    with user_errors():
        args = parser.parse_intermixed_args(argv)
        suite = load_sweep(args.recipe, args.values)
        check_folder(suite, "sweep")
        runner = run_jobs(suite)

        from bert_recipes.suites.scores import scores_of
        from bert_recipes.suites.sweep_table import as_table, summarise

        summary = summarise(suite.jobs, {job: scores_of(job) for job in runner.finished}, runner.failed, args.by)
        table = as_table(summary)
        write_results(suite, summary, table)
        conclude(suite, runner, _page(suite, table, [row["name"] for row in summary["ranking"]]))
