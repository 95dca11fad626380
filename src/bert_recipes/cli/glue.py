"""Implements `bert-recipes glue`, which runs the published suite."""

import json
from collections.abc import Sequence

from bert_recipes.cli.messages import Parser, user_errors
from bert_recipes.cli.suite import run_jobs
from bert_recipes.console import say
from bert_recipes.errors import UserError
from bert_recipes.runlog import RESULTS
from bert_recipes.suites.glue import load_suite


def main(argv: Sequence[str], prog: str) -> None:
    parser = Parser(prog=prog, description="Fine-tune on the GLUE tasks. The same command skips finished jobs.")
    parser.add_argument("recipe", help="a GLUE recipe, such as yamls/finetuning/glue/mosaic-bert-base.yaml")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as load_path=CHECKPOINT")
    parser.add_argument("--tasks", default="", metavar="NAME,NAME", help="only these, such as sst2,rte")
    with user_errors():
        args = parser.parse_intermixed_args(argv)
        suite = load_suite(args.recipe, args.overrides, args.tasks.replace(",", " ").split())

        from bert_recipes.checkpoints.folder import RunFolder
        from bert_recipes.suites.glue_table import as_table, summarise

        runner = run_jobs(suite, rehearses=False)
        summary = summarise(suite.jobs, runner.finished)
        RunFolder(suite.folder).write_text(RESULTS, json.dumps(summary, indent=2) + "\n")
        say(f"\n{as_table(summary)}\n\nAs JSON: {suite.folder}/{RESULTS}")
        if runner.failed:
            raise UserError(
                f"{len(summary['unfinished'])} job(s) are not finished, since {next(iter(runner.failed)).name} failed. "
                "Its output has the cause. Mend that, and run the same command."
            )
