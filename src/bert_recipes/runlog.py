"""The names of a run's text files, and the reading of `metrics.jsonl`."""

import contextlib
import json
from typing import Any

METRICS = "metrics.jsonl"
RECIPE = "recipe.yaml"
RESULTS = "results.json"

COLLAPSED = "collapsed"  # In an evaluation's scores, it is 1 if the model gave nearly all rows the same answer.
DISTINCT_PREDICTIONS = "distinct_predictions"
DIAGNOSTICS = (COLLAPSED, DISTINCT_PREDICTIONS)  # They are logged with an evaluation's scores, but are no scores.


def parse_log(text: str) -> list[dict[str, Any]]:
    """Parses metrics.jsonl, skipping a last line that was cut off by a kill."""
    lines = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if isinstance((parsed := json.loads(line))["step"], int):
                lines.append(parsed)
    return lines


def lines_up_to(text: str, step: int) -> list[dict[str, Any]]:
    """Returns the log's lines, without those of the later steps that a restart will take again."""
    return [line for line in parse_log(text) if line["step"] <= step]


def evaluations(text: str, step: int) -> list[dict[str, Any]]:
    """Returns the step and the scores of each evaluation up to `step`."""
    return [
        {name.removeprefix("eval_"): line[name] for name in line if name == "step" or name.startswith("eval_")}
        for line in lines_up_to(text, step)
        if "eval_loss" in line
    ]


def last_evaluation(text: str, step: int) -> dict[str, Any]:
    """Returns the last of those. It is empty if there is none."""
    return next(reversed(evaluations(text, step)), {})


def last_probes(text: str, step: int) -> dict[str, float]:
    """Returns the scores of the probes that were taken at `step`, without their intervals."""
    logged = {name: value for line in parse_log(text) if line["step"] == step for name, value in line.items()}
    scores = {name.removeprefix("probe/"): value for name, value in logged.items() if name.startswith("probe/")}
    return {name: value for name, value in scores.items() if "/" not in name}


def last_loss(text: str, step: int) -> float | None:
    """Returns the training loss of the last step up to `step`, if the log has one."""
    return next((line["loss"] for line in reversed(lines_up_to(text, step)) if "loss" in line), None)


def has_probes_at(text: str, step: int) -> bool:
    return any(line["step"] == step and "probe_seconds" in line for line in parse_log(text))
