"""Picks a search's winner, tests and exports it, and writes results.json, the table and the plot."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tabulate import tabulate

from bert_recipes.console import notice, say
from bert_recipes.durable import write_durably
from bert_recipes.errors import UserError
from bert_recipes.evaluation.estimates import Estimate
from bert_recipes.evaluation.paired import difference, plain_difference
from bert_recipes.inference.edits import CONFIG, files_in
from bert_recipes.inference.replacing import check_destination, replacing_export
from bert_recipes.reporting.charts import trade_offs_png
from bert_recipes.reporting.checksums import is_unedited_report
from bert_recipes.routes import measuring
from bert_recipes.routes.journal import LINEAR, Journal, Route
from bert_recipes.routes.rows import Rows, Splits
from bert_recipes.runlog import RESULTS
from bert_recipes.verdicts import IN_WORDS

FORMAT_VERSION = 1
MODEL = "model"
SMALL_MEGABYTES = 20
_PLOT = "routes.png"


def _best(routes: Sequence[Route]) -> Route | None:
    """A tie goes to the faster one."""
    return max(routes, key=lambda route: (route.score, -route.milliseconds), default=None)


def _test_scores(folder: Path, journal: Journal, rows: Rows, routes: Sequence[Route]) -> dict[str, Any]:
    """Scores each route once, however often the command is run."""
    scores: dict[str, Estimate] = {}

    def score(route: Route) -> Estimate:
        if route.name not in scores:
            scores[route.name] = rows.score(measuring.predictions(folder / route.export, rows)[0])
        return scores[route.name]

    keys = {route.name: f"{rows.digest} {route.name}" for route in routes}
    for route in (route for route in routes if keys[route.name] not in journal.state.tests):
        own = score(route)
        lead = None if route.name == LINEAR else difference(score(journal.routes[LINEAR]), own)
        against = plain_difference(rows.metric, lead) if lead else None
        with journal.changing() as state:
            state.tests[keys[route.name]] = {
                "score": own.value,
                "interval": [own.low, own.high],
                "against_linear": against,
            }
    return {name: journal.state.tests[key] for name, key in keys.items()}


def _put_in_place(export: Path, out: Path) -> None:
    if (out / CONFIG).is_file() and (out / CONFIG).read_bytes() == (export / CONFIG).read_bytes():
        return
    check_destination(out, overwrite=True)
    with replacing_export(out, MODEL) as staged:
        for name in files_in(export):
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(export / name, staged / name)


def _lead(entry: dict[str, Any]) -> str:
    return f"{lead['difference']:+.3f}, {IN_WORDS[lead['verdict']]}" if (lead := entry["against_linear"]) else ""


def _table(results: dict[str, Any]) -> str:
    rows = [
        [
            "*" * (route["name"] == results["winner"]),
            route["name"],
            *(f"{route['score']:.3f}", f"{route['milliseconds']:.2f}", f"{route['megabytes']:.1f}"),
            _lead(route),
        ]
        for route in results["routes"]
    ]
    headers = ("", "route", results["metric"], "ms a text", "MB", "against the linear model")
    alignment = ("left", "left", "right", "right", "right", "left")
    return tabulate(rows, headers, disable_numparse=True, colalign=alignment)


def _tell(results: dict[str, Any], folder: Path, best: Route) -> None:
    say(f"\nOn {results['validation_rows']:,} validation rows:\n{_table(results)}\n")
    for name, reason in results["not_tried"].items():
        say(f"Not tried: {name}: {reason.rstrip('.')}.")
    if test := results.get("test"):
        for name, entry in test["routes"].items():
            against = f" (against the linear model: {_lead(entry)})" if entry["against_linear"] else ""
            say(f"On {test['rows']:,} test rows, {name} scores {entry['score']:.3f}{against}.")
    if best.name == LINEAR:
        alone = len(results["routes"]) == 1
        say("The linear model was best." + (" No other route was finished." if alone else " No encoder beat it here."))
    if results["winner"] not in (best.name, None):
        say(f"{best.name} scores higher, but takes over {results['max_milliseconds']:g} ms.")
    say(f"Took {results['seconds']:,.0f} of {results['budget']:,.0f} s. See {folder / RESULTS} and {folder / _PLOT}.")


def conclude(folder: Path, journal: Journal, splits: Splits, budget: float, most_ms: float | None) -> dict[str, Any]:
    """Returns the content of results.json. Only the validation rows choose the winner."""
    routes = sorted(journal.routes.values(), key=lambda route: (-route.score, route.milliseconds))
    winner = _best([route for route in routes if route.milliseconds <= (most_ms or route.milliseconds)])
    small = _best([route for route in routes if route.megabytes < SMALL_MEGABYTES])
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "kind": "auto",
        "winner": winner and winner.name,
        "small": small and small.name,
        "metric": splits.validation.metric,
        "validation_rows": len(splits.validation),
        "max_milliseconds": most_ms,
        "routes": [
            {key: value for key, value in asdict(own).items() if key not in ("model", "seconds_a_character")}
            for own in routes
        ],
        "not_tried": {name: why for name, why in journal.state.not_tried.items() if name not in journal.routes},
    }
    if winner:
        _put_in_place(folder / winner.export, folder / MODEL)
    if winner and splits.test:
        tested = [winner, *filter(None, [small]), journal.routes[LINEAR]]
        scores = _test_scores(folder, journal, splits.test, tested)
        results["test"] = {"file": splits.test.sheet.name, "rows": len(splits.test), "routes": scores}
    if (plot := folder / _PLOT).exists() and not is_unedited_report(plot):
        notice(f"{plot} has been edited, so it stays. Move it away, and run this again.")
    else:
        plot.write_bytes(trade_offs_png(results["routes"], results["metric"], results["winner"], most_ms))
    with journal.changing():
        results |= {"seconds": round(journal.spent, 1), "budget": budget}
    write_durably(folder / RESULTS, json.dumps(results, indent=2, ensure_ascii=False) + "\n")
    _tell(results, folder, routes[0])
    if winner is None:
        fastest = min(route.milliseconds for route in routes)
        raise UserError(
            f"No route takes under {most_ms:g} ms, and the fastest takes {fastest:.2f}. "
            "Raise --max_milliseconds. The same command keeps the finished routes."
        )
    say(f"The winner is {winner.name}, in {folder / MODEL}.")
    return results
