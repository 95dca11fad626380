"""A model's scores, and their line of JSON. Any key that a scorer gives appears in it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bert_recipes.evaluation.estimates import Estimate

FORMAT_VERSION = 1


@dataclass
class Result:
    model: str
    scores: dict[str, Estimate] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)  # Further values for the JSON's top level.
    is_finetuned: bool = False  # Then `loss` and `accuracy` are those of its task, and not of masked-LM.


def _number(value: float) -> float | None:
    """JSON has no infinity and no NaN."""
    return float(value) if math.isfinite(value) else None


def plain_scores(scores: Mapping[str, Estimate]) -> dict[str, Any]:
    """Returns each score with its `NAME_interval`. The key `loss/stream/NAME` becomes `by_stream.NAME.loss`."""
    whole: dict[str, Any] = {}
    parts: dict[str, Any] = {}
    for key, score in scores.items():
        name, *part = key.split("/", 2)
        place = parts.setdefault(f"by_{part[0]}", {}).setdefault(part[1], {}) if part else whole
        place[name] = _number(score.value)
        place[f"{name}_interval"] = [_number(score.low), _number(score.high)]
    return whole | parts


def as_json(result: Result) -> str:
    head = {"format_version": FORMAT_VERSION, "model": result.model}
    return json.dumps({**head, **plain_scores(result.scores), "counts": result.counts, **result.extras})
