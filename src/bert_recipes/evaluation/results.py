"""What `evaluate` finds for a model, and its line of JSON."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from bert_recipes.evaluation.estimates import Estimate
from bert_recipes.evaluation.paired import difference, json_number, plain_difference
from bert_recipes.evaluation.scorer import Premise

FORMAT_VERSION = 1
TIES = ("word_order_ties", "pairs_ties")
# These give a score its context, and are no merit of the model's.
_NOT_COMPARED = (*TIES, "probe_accuracy_random", "probe_f1_random", "probe_majority")


@dataclass
class Result:
    model: str
    scores: dict[str, Estimate] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)  # Further values for the JSON's top level.
    is_finetuned: bool = False  # Then `loss` and `accuracy` are those of its task, and not of masked-LM.
    step: int | None = None  # A checkpoint has one.
    premises: dict[str, Premise] = field(default_factory=dict)
    unreliable: dict[str, str] = field(default_factory=dict)  # Why a score means little, by its name.
    compared_with: str | None = None
    differences: dict[str, Estimate | str] = field(default_factory=dict)  # A text says why there is none.

    def compare_with(self, first: "Result") -> None:
        """Sets `differences`: this model's scores minus those of the first."""
        self.compared_with = first.model
        for key in self.scores:
            if key in first.scores and key not in _NOT_COMPARED:
                change = self._obstacle(first, key) or difference(first.scores[key], self.scores[key])
                self.differences[key] = change or "the models divide the data in different ways"

    def _obstacle(self, first: "Result", key: str) -> str | None:
        name, *part = key.split("/", 2)
        premise = self.premises.get(name)
        if premise and premise != first.premises.get(name):
            return premise.otherwise
        if part[:1] == ["length"] and self.premises.get("loss") != first.premises.get("loss"):
            return "lengths count tokens, and the tokenizers differ"
        return None


def unreliable(keys: Iterable[str], doubt: str | None) -> dict[str, str]:
    """Returns a scorer's `doubt` for each of its scores."""
    return {key: doubt for key in keys if doubt and "/" not in key}


def plain_scores(scores: Mapping[str, Estimate]) -> dict[str, Any]:
    """Returns each score with its `NAME_interval`. The key `loss/stream/NAME` becomes `by_stream.NAME.loss`."""
    whole: dict[str, Any] = {}
    parts: dict[str, Any] = {}
    for key, score in scores.items():
        name, *part = key.split("/", 2)
        place = parts.setdefault(f"by_{part[0]}", {}).setdefault(part[1], {}) if part else whole
        place[name] = json_number(score.value)
        place[f"{name}_interval"] = [json_number(score.low), json_number(score.high)]
    return whole | parts


def as_json(result: Result) -> str:
    line = {"format_version": FORMAT_VERSION, "model": result.model, "step": result.step, **plain_scores(result.scores)}
    line |= {"counts": result.counts, "unreliable": result.unreliable, **result.extras}
    if result.compared_with is not None:
        line["compared_with"] = result.compared_with
        line["differences"] = {
            key: {"verdict": "unpaired", "reason": change} if isinstance(change, str) else plain_difference(key, change)
            for key, change in result.differences.items()
        }
    return json.dumps(line)
