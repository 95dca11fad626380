"""Builds one HTML page with no script and nothing to fetch. All text that comes from a run is escaped in `_table`."""

import html
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from bert_recipes.reporting.charts import KEY, as_svg, charts, colour
from bert_recipes.reporting.runs import Run, number, series

_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 1320px; margin: 24px auto; padding: 0 16px }
h2 { margin: 28px 0 8px }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); gap: 8px }
svg { width: 100%; height: auto }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 4px 18px 4px 0; text-align: left; vertical-align: top; border-bottom: 1px solid #e4e4e4 }
th, td { max-width: 46ch; overflow-wrap: break-word }
"""


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]], coloured: bool = False) -> str:
    def heading(index: int, text: str) -> str:
        style = f' style="border-bottom: 4px solid {colour(index - 1)}"' if coloured and index else ""
        return f"<th{style}>{html.escape(text)}</th>"

    head = "".join(heading(index, text) for index, text in enumerate(header))
    body = "".join("<tr>" + "".join(f"<td>{html.escape(str(cell))}</td>" for cell in row) + "</tr>\n" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>\n{body}</table></div>'


def _shown(value: float, form: str) -> str:
    return format(value, form) if math.isfinite(value) else "-"


def _state(run: Run) -> str:
    if run.failure:
        errors = [line for line in run.failure.splitlines() if line.startswith("error: ")]
        return f"failed, {errors[-1] if errors else run.failure}"
    if not run.steps:
        return "no step yet"
    seconds_left = number(run.steps[-1], "seconds_left")
    if seconds_left == 0:
        return "at its last step"
    if seconds_left > 0:
        return f"running or stopped, {seconds_left / 3600:.2f} hours left"
    return "-"


def _summary(run: Run) -> dict[str, str]:
    last = run.steps[-1] if run.steps else {}
    evaluation = run.evaluations[-1] if run.evaluations else {}

    def median(key: str) -> float:
        return statistics.median([value for value in series(run.steps, key) if math.isfinite(value)] or [math.nan])

    late = Counter(
        f"{line['late_cause']}" + (f" on rank {line['late_rank']}" if "late_rank" in line else "")
        for line in run.steps
        if "late_cause" in line
    )
    return {
        "State": _state(run),
        "Steps": _shown(number(last, "steps"), ",.0f"),
        "Real tokens": _shown(number(last, "tokens_seen"), ",.0f"),
        "Hours": _shown(number(last, "hours"), ".3g"),
        "Phases, restarts": f"{len(run.phases) + 1}, {len(run.restarts)}",
        "Last validation loss": _shown(number(evaluation, "eval_loss"), ".4f"),
        "Last validation accuracy": _shown(number(evaluation, "eval_accuracy"), ".2%"),
        "Tokens a second, median": _shown(median("tokens_per_second"), ",.0f"),
        "FLOP utilisation, median": _shown(median("mfu"), ".0%"),
        "Padding share, median": _shown(median("padding_share"), ".0%"),
        "Slow steps": "; ".join(f"{count:,} for {what}" for what, count in late.most_common(5)) or "none",
    }


def _recipes(runs: Sequence[Run]) -> str:
    """Returns a table of the keys in which the recipes differ, and a collapsed one of the keys that they share."""
    recipes = {name: recipe for run in runs for name, recipe in run.recipes.items() if recipe}
    rows = []
    for key in dict.fromkeys(key for recipe in recipes.values() for key in recipe):
        values = [recipe.get(key) for recipe in recipes.values()]
        rows.append([key, *("-" if value is None else value for value in values)])
    different = [row for row in rows if any(cell != row[1] for cell in row[1:])]
    shared = [row[:2] for row in rows if row not in different and row[1] != "-"]
    text = f"<h2>Differences between the recipes</h2>{_table(['Key', *recipes], different)}" if different else ""
    title = "Settings that all share" if len(recipes) > 1 else "Recipe"
    return f"{text}<details><summary><b>{title}</b></summary>{_table(['Key', 'Value'], shared)}</details>"


def as_html(runs: Sequence[Run]) -> str:
    summaries = [_summary(run) for run in runs]
    names = [f"{index}: {run.name}" for index, run in enumerate(runs, 1)]
    rows = [[key, *(summary[key] for summary in summaries)] for key in summaries[0]]
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Run report</title><style>{_STYLE}</style></head><body>
<h1>Run report</h1>
{_table(["", *names], rows, coloured=True)}
<h2>Curves</h2><p>{KEY} Hours count the steps that were kept, with checkpoints and evaluations.</p>
<div class="charts">{"".join(map(as_svg, charts(runs)))}</div>
{_recipes(runs)}
</body></html>
"""
