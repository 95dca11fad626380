"""Turns the jobs' scores into a summary for results.json, a table for the console, and a page."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.console import notice, say
from bert_recipes.errors import UserError
from bert_recipes.reporting.checksums import is_unedited_report
from bert_recipes.runlog import RESULTS
from bert_recipes.suites.comparison import glue_table, suite_table, summarise_glue, summarise_suite
from bert_recipes.suites.jobs import Job, Suite
from bert_recipes.suites.pages import suite_page, sweep_page
from bert_recipes.suites.ranking import summarise_sweep, sweep_table
from bert_recipes.suites.scores import scores_of

_REPORT = "report.html"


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
