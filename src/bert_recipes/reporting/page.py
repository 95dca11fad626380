"""Builds HTML pages with no script and nothing to fetch. All text that comes from a user is escaped here."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from tabulate import tabulate

from bert_recipes.config.public import HIDDEN, public_cause
from bert_recipes.reporting.charts import KEY, Chart, as_svg, brief_charts, charts, colour
from bert_recipes.reporting.checksums import with_checksum
from bert_recipes.reporting.runs import PROBE, STREAM_LOSS, Folder, Run, number, probe_keys, series
from bert_recipes.runlog import COLLAPSED
from bert_recipes.supervision.endings import FAILURE_FILE
from bert_recipes.verdicts import baseline_sentences

_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 1320px; margin: 24px auto; padding: 0 16px; overflow-wrap: break-word }
h2 { margin: 28px 0 8px }
p { margin: 6px 0; max-width: 130ch }
details { margin: 12px 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); gap: 8px }
svg { width: 100%; height: auto }
.scroll { overflow-x: auto; margin-bottom: 12px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 4px 18px 4px 0; text-align: left; vertical-align: top; border-bottom: 1px solid #e4e4e4 }
th, td { max-width: 46ch }
.swatch { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 5px }
.legend > span { display: inline-block; margin-right: 18px }
"""
_MOST_COLUMNS = 5  # With more runs than this, the summary has a row for each.
_HOURS = "Hours count the steps that were kept, with checkpoints, evaluations and probes."
_BAND = "A band is a score's interval."

_ABSENT = "-"


@dataclass
class ResultsTable:
    """The table that a suite or a sweep ends in, with the sentences that follow it."""

    header: list[str]
    rows: list[list[str]]
    notes: list[str]

    def __str__(self) -> str:
        return "\n".join([tabulate(self.rows, self.header, disable_numparse=True), "", *self.notes]).rstrip()


# What a run did, as rows of the summary.


def _shown(value: float, form: str) -> str:
    return format(value, form) if math.isfinite(value) else _ABSENT


def _state(run: Run) -> str:
    if run.failure:
        return f"failed. {public_cause(run.failure) or 'An error'}: see its {FAILURE_FILE}"
    if not run.steps:
        return "no step yet"
    seconds_left = number(run.steps[-1], "seconds_left")
    if seconds_left == 0 or run.results.get("finished"):
        return "at its last step"
    if seconds_left > 0:
        return f"running or stopped, {seconds_left / 3600:.2f} hours left"
    return _ABSENT


def _slow_steps(run: Run) -> str:
    """Names a late rank only where there were several. An older log shows that only by naming one above 0."""
    slow = [line for line in run.steps if "late_cause" in line]
    is_old_with_ranks = any(line.get("late_rank") and "late_among" not in line for line in slow)
    causes: Counter[str] = Counter()
    for line in slow:
        is_one_of_several = "late_rank" in line and ("late_among" in line or is_old_with_ranks)
        causes[f"{line['late_cause']}" + (f" on rank {line['late_rank']}" if is_one_of_several else "")] += 1
    return "; ".join(f"{count:,} for {what}" for what, count in causes.most_common(5)) or "none"


def progress_rows(run: Run) -> dict[str, str]:
    last = run.steps[-1] if run.steps else {}
    return {
        "State": _state(run),
        "Steps": _shown(number(last, "steps"), ",.0f"),
        "Real tokens": _shown(number(last, "tokens_seen"), ",.0f"),
        "Hours": _shown(number(last, "hours"), ".3g"),
        "Phases, restarts": f"{len(run.phases) + 1}, {len(run.restarts)}",
    }


def data_rows(run: Run) -> dict[str, str]:
    return {
        f"Data from step {line['steps']:,}": ", ".join(f"{name} {share:.1%}" for name, share in line["mix"].items())
        for line in run.mixes
    }


def score_rows(run: Run) -> dict[str, str]:
    metric, evaluation = run.metric, run.evaluations[-1] if run.evaluations else {}
    form = ".2%" if metric.startswith("accuracy") else ".4f"
    rows = {
        "Last validation loss": _shown(number(evaluation, "eval_loss"), ".4f"),
        f"Last validation {metric}": _shown(number(evaluation, f"eval_{metric}"), form),
    }
    for key in (key for key in evaluation if key.startswith(STREAM_LOSS)):
        rows[f"Last validation loss: {key.removeprefix(STREAM_LOSS)}"] = _shown(number(evaluation, key), ".4f")
    if run.results.get(COLLAPSED, evaluation.get(f"eval_{COLLAPSED}")):
        rows["Warning"] = "It has collapsed: it gives nearly all of its evaluation data the same answer."
    if math.isfinite(best := number(run.results, metric)):
        rows[f"Best validation {metric}"] = f"{best:{form}} at step {number(run.results, 'step'):,.0f}"
    if isinstance(test := run.results.get("test"), dict):
        rows[f"Test {metric}"] = _shown(number(test, metric), form)
    return rows


def baseline_rows(run: Run) -> dict[str, str]:
    rows = {}
    for split, scores in (("validation", run.results), ("test", run.results.get("test") or {})):
        if sentences := baseline_sentences(scores):
            rows[f"Baselines, {split}"] = " ".join(sentences)
        if (left_out := number(scores, "rows_left_out")) > 0:
            rows[f"Rows left out as training rows, {split}"] = f"{left_out:,.0f}"
        if reasons := scores.get("unreliable"):
            rows[f"Unreliable, {split}"] = (
                f"The scores mean little, as {' and '.join(dict.fromkeys(reasons.values()))}."
            )
    return rows


def probe_rows(run: Run) -> dict[str, str]:
    rows = {}
    for key in probe_keys([run]):
        line = next(line for line in reversed(run.probes) if key in line)
        score, low, high = (_shown(number(line, key + end), ".3f") for end in ("", "/low", "/high"))
        rows[f"Last probe: {key.removeprefix(PROBE)}"] = score + ("" if low == _ABSENT else f" ({low} to {high})")
    return rows


def speed_rows(run: Run) -> dict[str, str]:
    def median(key: str) -> float:
        return statistics.median([value for value in series(run.steps, key) if math.isfinite(value)] or [math.nan])

    return {
        "Tokens a second, median": _shown(median("tokens_per_second"), ",.0f"),
        "FLOP utilisation, median": _shown(median("mfu"), ".0%"),
        "Padding share, median": _shown(median("padding_share"), ".0%"),
        "Slow steps": _slow_steps(run),
    }


_Part = Callable[[Run], dict[str, str]]
_ALL_PARTS: tuple[_Part, ...] = (progress_rows, data_rows, score_rows, baseline_rows, probe_rows, speed_rows)


# The markup.


class _Html(str):
    """Markup that was made here. Any other text is escaped."""


def _text(value: Any) -> str:
    return value if isinstance(value, _Html) else escape(str(value))


def _marked(text: str, index: int) -> _Html:
    return _Html(f'<span class="swatch" style="background: {colour(index)}"></span>{escape(text)}')


def _table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    head = "".join(f"<th>{_text(cell)}</th>" for cell in header)
    body = "".join("<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in row) + "</tr>\n" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>\n{body}</table></div>'


def _collapsed(title: str, content: str) -> str:
    return f"<details><summary><b>{escape(title)}</b></summary>{content}</details>"


def _summaries(runs: Sequence[Run], names: Sequence[str], parts: Sequence[_Part] = _ALL_PARTS) -> str:
    rows: list[list[str]] = [["", *(_marked(name, run.colour) for run, name in zip(runs, names, strict=True))]]
    for part in parts:
        values = [part(run) for run in runs]
        for key in dict.fromkeys(key for column in values for key in column):
            rows.append([key, *(column.get(key, _ABSENT) for column in values)])
    header, *body = zip(*rows, strict=True) if len(runs) > _MOST_COLUMNS else rows
    return _table(header, body)


def _grid(drawn: Sequence[Chart]) -> str:
    return f'<div class="charts">{"".join(map(as_svg, drawn))}</div>'


def _legend(names: Mapping[int, str]) -> str:
    return f'<p class="legend">{"".join(f"<span>{_marked(name, index)}</span>" for index, name in names.items())}</p>'


def _curves(groups: Mapping[str, Sequence[Chart]], legend: str) -> str:
    notes = {next(iter(groups)): f"<p>{KEY} {_HOURS}</p>", "Probes": f"<p>{_BAND}</p>"}
    return "\n".join(f"<h2>{title}</h2>{notes.get(title, '')}{legend}{_grid(drawn)}" for title, drawn in groups.items())


def _recipe_rows(folders: Sequence[Folder]) -> tuple[list[list[Any]], list[list[Any]]]:
    """Returns the rows of the keys in which the recipes differ, and of those that they share.

    A value that is not shown may differ too.
    """
    recipes = [folder.public_recipe for folder in folders]
    different, shared = [], []
    for key in dict.fromkeys(key for recipe in recipes for key in recipe):
        cells = [_ABSENT if recipe.get(key) is None else recipe[key] for recipe in recipes]
        if any(folder.recipe.get(key) != folders[0].recipe.get(key) for folder in folders):
            different.append([key, *cells])
        elif cells[0] != _ABSENT:
            shared.append([key, HIDDEN if HIDDEN in cells else cells[0]])
    return different, shared


def _recipes(runs: Sequence[Run], with_differences: bool = True) -> str:
    titles = {folder: f"{run.colour + 1}: {folder.title}" for run in runs for folder in run.folders if folder.recipe}
    different, shared = _recipe_rows([*titles])
    text = _collapsed("Settings that all share" if len(titles) > 1 else "Recipe", _table(["Key", "Value"], shared))
    if different and with_differences:
        return f"<h2>Differences between the recipes</h2>{_table(['Key', *titles.values()], different)}{text}"
    return text


def _page(title: str, *parts: str) -> str:
    body = "\n".join(parts)
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)}</title><style>{_STYLE}</style></head><body>
<h1>{escape(title)}</h1>
{body}
</body></html>
"""
    return with_checksum(page.encode(errors="replace")).decode()


def as_html(runs: Sequence[Run]) -> str:
    names = {run.colour: f"{run.colour + 1}: {run.title}" for run in runs}
    legend = _legend(names) if len(runs) > 1 else ""
    return _page("Run report", _summaries(runs, [*names.values()]), _curves(charts(runs), legend), _recipes(runs))


def _jobs(runs: Sequence[Run]) -> str:
    table = _summaries(
        runs, [run.title for run in runs], (progress_rows, data_rows, score_rows, baseline_rows, probe_rows)
    )
    return _collapsed("Jobs", table) + _recipes(runs, with_differences=False)


def _with_notes(table: ResultsTable) -> str:
    return _table(table.header, table.rows) + "".join(f"<p>{escape(note)}</p>" for note in table.notes)


def suite_html(title: str, table: ResultsTable, models: Sequence[str], tasks: Mapping[str, Sequence[Run]]) -> str:
    """Returns a suite's table, and a few charts for each task. A run's `colour` is its model's index."""
    legend = _legend(dict(enumerate(models)))
    sections = [
        f"<h2>{escape(task)}</h2>{legend}{_grid(brief_charts(runs))}{_jobs(runs)}"
        for task, runs in tasks.items()
        if runs
    ]
    return _page(title, _with_notes(table), *sections, f"<p>{KEY} {_HOURS}</p>" if sections else "")


def sweep_html(title: str, table: ResultsTable, settings: Sequence[str], runs: Sequence[Run]) -> str:
    """Returns a sweep's ranking, and the charts of all its jobs. A run's `colour` is its setting's index."""
    if not runs:
        return _page(title, _with_notes(table))
    curves = _curves(charts(runs, with_step_times=False), _legend(dict(enumerate(settings))))
    return _page(title, _with_notes(table), curves, _jobs(runs))
