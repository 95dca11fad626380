"""The names of a run's text files, and the reading of `metrics.jsonl`."""

import contextlib
import json
from typing import Any

METRICS = "metrics.jsonl"
RECIPE = "recipe.yaml"
RESULTS = "results.json"


def parse_log(text: str) -> list[dict[str, Any]]:
    """Without a line that a kill has cut short."""
    lines = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if isinstance((parsed := json.loads(line))["step"], int):
                lines.append(parsed)
    return lines


def lines_up_to(text: str, step: int) -> list[dict[str, Any]]:
    """Without the steps that a restart will take again."""
    return [line for line in parse_log(text) if line["step"] <= step]


def last_evaluation(text: str, step: int) -> dict[str, Any]:
    """The step and the scores of the last one up to `step`. Empty if there is none."""
    found = [line for line in lines_up_to(text, step) if "eval_loss" in line]
    return {name.removeprefix("eval_"): value for name, value in found[-1].items()} if found else {}
