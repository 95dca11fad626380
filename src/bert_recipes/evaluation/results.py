"""What `evaluate` prints: a line of JSON for each model, or tables with a column for each."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from bert_recipes.evaluation.estimates import Estimate

FORMAT_VERSION = 1
# A score's title in the table, and whether it is a share that is shown in percent. Others are shown by their keys.
_TITLES = {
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
_FINETUNED_TITLES = {
    "loss": ("Loss", False),
    "accuracy": ("Accuracy", True),
    "f1": ("F1", True),
    "macro_f1": ("Macro F1", True),
    "precision": ("Precision", True),
    "recall": ("Recall", True),
    "matthews": ("Matthews", False),
    "spearman": ("Spearman", False),
    "pearson": ("Pearson", False),
    "mse": ("Mean squared error", False),
    "ndcg_at_10": ("nDCG@10", True),
    "recall_at_10": ("Recall@10", True),
    "mrr_at_10": ("MRR@10", True),
    "rouge1": ("ROUGE-1", True),
    "rouge2": ("ROUGE-2", True),
    "rougeL": ("ROUGE-L", True),
}
_SQUAD_TITLES = {"exact_match": ("Exact match, %", False), "f1": ("F1, %", False)}  # These are in percent already.
_RATES = ("precision", "recall", "f1")
_MOST_CLASSES_IN_A_MATRIX = 20
_BLANK = "\u2800"
_NOT_SHOWN_IF_ZERO = ("word_order_ties", "pairs_ties")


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


def _cell(score: Estimate | None, is_share: bool) -> str:
    if score is None:
        return "-"
    if is_share:
        return f"{score.value:6.1%} ({score.low * 100:.1f}-{score.high * 100:.1f})"
    return f"{score.value:6.3f} ({score.low:.2f}-{score.high:.2f})"


def _place_in_table(key: str, keys: Sequence[str]) -> tuple[int, bool, int, int]:
    """Orders the rows by score, with each score's parts below it, and lengths from the shortest."""
    name, *part = key.split("/", 2)
    names = [*_FINETUNED_TITLES, *_TITLES, *keys]
    is_length = part[:1] == ["length"]
    return names.index(name), is_length, int(part[1].split("-")[0]) if is_length else 0, keys.index(key)


def _scores(results: Sequence[Result]) -> str:
    titles = _TITLES | (_FINETUNED_TITLES if results[0].is_finetuned else {})
    titles |= _SQUAD_TITLES if "exact_match" in results[0].scores else {}
    keys = [*dict.fromkeys(key for result in results for key in result.scores)]
    rows = []
    for key in sorted(keys, key=lambda key: _place_in_table(key, keys)):
        name, *part = key.split("/", 2)
        title, is_share = titles.get(name, (name, False))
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


def _breakdown(result: Result) -> Iterator[str]:
    if per_class := result.extras.get("per_class"):
        rows = [
            [name, *(f"{entry[rate]:.1%}" for rate in _RATES), entry["support"]] for name, entry in per_class.items()
        ]
        alignment = ("left", "right", "right", "right", "right")
        yield tabulate(rows, [result.model, *_RATES, "support"], disable_numparse=True, colalign=alignment)
    if not (confusion := result.extras.get("confusion")):
        return
    labels = confusion["labels"]
    if len(labels) > _MOST_CLASSES_IN_A_MATRIX:
        yield f"The confusion matrix of {len(labels):,} classes is too wide to print. --json has it."
    else:
        rows = [[name, *counts] for name, counts in zip(labels, confusion["counts"], strict=True)]
        yield tabulate(rows, ["true \\ predicted", *labels], disable_numparse=[0])


def as_tables(results: Sequence[Result]) -> str:
    return "\n\n".join([_scores(results), *(table for result in results for table in _breakdown(result))])
