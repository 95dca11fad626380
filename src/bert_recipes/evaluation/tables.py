"""The tables that `evaluate` prints: a column of scores for each model, and each one's differences from the first."""

from collections.abc import Iterable, Iterator, Sequence

from tabulate import tabulate

from bert_recipes.evaluation.estimates import Estimate
from bert_recipes.evaluation.paired import verdict
from bert_recipes.evaluation.results import TIES, Result
from bert_recipes.verdicts import IN_WORDS, baseline_sentences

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
_SQUAD_TITLES = {  # These are in percent already.
    "answer_f1": ("F1 of answers, %", False),
    "exact_match": ("Exact match, %", False),
    "f1": ("F1, %", False),
}
_RATES = ("precision", "recall", "f1")
_MOST_CLASSES_IN_A_MATRIX = 20
_BLANK = "\u2800"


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


def _names(results: Sequence[Result]) -> list[str]:
    """Returns the models' names, with the step where a name does not show it. Those of one run lose their folder."""
    folders = {result.model.rpartition("/")[0] for result in results}
    are_siblings = len(results) > len(folders) == 1 and all(result.model.endswith(".pt") for result in results)
    names = []
    for result in results:
        name = result.model.rpartition("/")[2] if are_siblings else result.model
        shows_step = result.step is None or f"-ba{result.step}-" in name
        names.append(name if shows_step else f"{name} (step {result.step:,})")
    return names


def _titled(first: Result, keys: Iterable[str], details: bool) -> Iterator[tuple[str, str, bool]]:
    """Yields the keys to show, in order, each with its title and whether it is a share."""
    titles = _TITLES | (_FINETUNED_TITLES if first.is_finetuned else {})
    titles |= _SQUAD_TITLES if "exact_match" in first.scores else {}
    shown = [key for key in dict.fromkeys(keys) if details or "/" not in key]
    for key in sorted(shown, key=lambda key: _place_in_table(key, shown)):
        name, *part = key.split("/", 2)
        title, is_share = titles.get(name, (name, False))
        yield key, f"  {part[1]}" + (" tokens" if part[0] == "length" else "") if part else title, is_share


def _table(rows: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    # `tabulate` strips spaces from a cell's ends, so the indentation passes through it as another character.
    guarded = [[cell.replace(" ", _BLANK) for cell in row] for row in rows]
    return tabulate(guarded, headers, disable_numparse=True).replace(_BLANK, " ")


def _scores(results: Sequence[Result], names: Sequence[str], details: bool) -> str:
    rows = []
    for key, title, is_share in _titled(results[0], (key for result in results for key in result.scores), details):
        scores = [result.scores.get(key) for result in results]
        if key not in TIES or any(score.value for score in scores if score):
            rows.append([title, *(_cell(score, is_share) for score in scores)])
    for key in dict.fromkeys(key for result in results for key, count in result.counts.items() if count and details):
        rows.append([f"({key.replace('_', ' ')})", *(f"{result.counts.get(key, 0):6,}" for result in results)])
    return _table(rows, ["score (95% interval)", *names])


def _change_cell(change: Estimate, is_share: bool) -> str:
    if is_share:
        return f"{change.value * 100:+6.1f} points ({change.low * 100:+.1f} to {change.high * 100:+.1f})"
    return f"{change.value:+6.3f} ({change.low:+.3f} to {change.high:+.3f})"


def _differences(first: Result, result: Result, first_name: str, name: str, details: bool) -> str:
    rows = []
    for key, title, is_share in _titled(first, result.differences, details):
        change = result.differences[key]
        if isinstance(change, str):
            rows.append([title, "     -", f"not comparable, since {change}"])
        else:
            rows.append([title, _change_cell(change, is_share), IN_WORDS[verdict(key, change)]])
    return _table(rows, ["paired (95% interval)", f"difference from {first_name}", f"{name} is"])


def _notes(result: Result, name: str) -> Iterator[str]:
    yield from (f"{name}: {sentence}" for sentence in baseline_sentences(result.extras))
    for doubt in dict.fromkeys(result.unreliable.values()):
        keys = ", ".join(key for key, own in result.unreliable.items() if own == doubt)
        yield f"For {name}, {doubt}. Do not rely on its {keys}."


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


def as_tables(results: Sequence[Result], details: bool = False) -> str:
    """`details` adds the scores on parts of the data, the counts, the scores by class and the confusion matrix."""
    named = [*zip(results, _names(results), strict=True)]
    (first, first_name), *others = named
    tables = [_scores(results, [name for _, name in named], details)]
    tables += [_differences(first, result, first_name, name, details) for result, name in others if result.differences]
    tables += [table for result in results if details for table in _breakdown(result)]
    notes = "\n".join(line for result, name in named for line in _notes(result, name))
    return "\n\n".join(filter(None, [*tables, notes]))
