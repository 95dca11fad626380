"""A model's scores, as a line of JSON or as a column of the table. Any key that a scorer gives appears in both."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from bert_recipes.evaluation.estimates import Estimate

FORMAT_VERSION = 1

# A score's title in the table, and whether it is a share that is shown in percent. Others are shown by their keys.
TITLES = {
    "loss": ("Masked-LM loss", False),
    "accuracy": ("Masked-LM accuracy", True),
    "bits_per_character": ("Bits a character", False),
    "word_order": ("Word order", True),
    "word_order_ties": ("  ties", True),
    "pairs_accuracy": ("Minimal pairs", True),
    "pairs_ties": ("  ties", True),
    "probe_accuracy": ("Probe accuracy", True),
    "probe_accuracy_random": ("  on random weights", True),
    "probe_majority": ("  commonest class", True),
    "probe_f1": ("Probe entity F1", True),
    "probe_f1_random": ("  on random weights", True),
}
_BLANK = "\u2800"
_NOT_SHOWN_IF_ZERO = ("word_order_ties", "pairs_ties")


@dataclass
class Result:
    model: str
    scores: dict[str, Estimate] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)  # Further values for the JSON's top level.


def _number(value: float) -> float | None:
    """JSON has no infinity and no NaN."""
    return float(value) if math.isfinite(value) else None


def as_json(result: Result) -> str:
    """Returns one line. The key `loss/stream/NAME` becomes `by_stream.NAME.loss`, and each score gets an interval."""
    line: dict[str, Any] = {"format_version": FORMAT_VERSION, "model": result.model}
    parts: dict[str, Any] = {}
    for key, score in result.scores.items():
        name, *part = key.split("/", 2)
        place = parts.setdefault(f"by_{part[0]}", {}).setdefault(part[1], {}) if part else line
        place[name] = _number(score.value)
        place[f"{name}_interval"] = [_number(score.low), _number(score.high)]
    return json.dumps({**line, "counts": result.counts, **result.extras, **parts})


def _cell(score: Estimate | None, is_share: bool) -> str:
    if score is None:
        return "-"
    if is_share:
        return f"{score.value:6.1%} ({score.low * 100:.1f}-{score.high * 100:.1f})"
    return f"{score.value:6.3f} ({score.low:.2f}-{score.high:.2f})"


def _place_in_table(key: str, keys: Sequence[str]) -> tuple[int, bool, int, int]:
    """Orders the rows by score, with each score's parts below it, and lengths from the shortest."""
    name, *part = key.split("/", 2)
    names = [*TITLES, *keys]
    is_length = part[:1] == ["length"]
    return names.index(name), is_length, int(part[1].split("-")[0]) if is_length else 0, keys.index(key)


def as_table(results: Sequence[Result]) -> str:
    keys = [*dict.fromkeys(key for result in results for key in result.scores)]
    rows = []
    for key in sorted(keys, key=lambda key: _place_in_table(key, keys)):
        name, *part = key.split("/", 2)
        title, is_share = TITLES.get(name, (name, False))
        scores = [result.scores.get(key) for result in results]
        if name in _NOT_SHOWN_IF_ZERO and not any(score.value for score in scores if score):
            continue
        if part:
            title = f"  {part[1]}" + (" tokens" if part[0] == "length" else "")
        rows.append([title, *(_cell(score, is_share) for score in scores)])
    for key in dict.fromkeys(key for result in results for key, count in result.counts.items() if count):
        rows.append([f"({key.replace('_', ' ')})", *(f"{result.counts.get(key, 0):6,}" for result in results)])
    # `tabulate` strips spaces from a cell's ends, so the indentation passes through it as another character.
    guarded = [[cell.replace(" ", _BLANK) for cell in row] for row in rows]
    headers = ["score (95% interval)", *(result.model for result in results)]
    return tabulate(guarded, headers, disable_numparse=True).replace(_BLANK, " ")
