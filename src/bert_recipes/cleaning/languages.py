"""Removes the documents and the paragraphs that are in other languages, by py3langid. What is in doubt stays."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from bert_recipes.errors import UserError

# The identifier's labels for the codes that are not just one of them. Its own `no` is Bokmål.
_LABELS = {
    "nb": ["no"],
    "no": ["no", "nn"],
    "zh": ["zh", "wuu", "yue"],
    "ar": ["ar", "arz", "ary"],
    "uz": ["uz", "uzs"],
    "fil": ["tl"],
    "gn": ["gug"],
    "ki": ["kik"],
}
_ODDS = 50  # Text is foreign if another language is this many times as likely as the wanted ones.
_ODDS_OF_A_PARAGRAPH = 500
_SHORTEST_PARAGRAPH = 150  # In bytes, which measure all scripts more alike than characters do.
_EXCERPT = 100
_EXCERPTS_AT_FIRST, _MOST_EXCERPTS = 3, 30


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    identifier.nb_ptc = identifier.nb_ptc.astype("float32")  # Each call would otherwise convert its rows from fp16.
    return identifier


def labels_for(codes: Sequence[str]) -> frozenset[str]:
    """Returns the identifier's labels. A region or a script, as in pt-BR, is not told apart."""
    known = {label: [label] for label in _identifier().labels if label != "zxx"} | _LABELS
    languages = [code.lower().replace("_", "-").partition("-")[0] for code in codes]
    for code, language in zip(codes, languages, strict=True):
        if language not in known:
            raise UserError(
                f"--language {code} is unknown to the identifier, which would remove all text in it. Leave --language "
                f"out, and the other steps still run. Or give one of these codes: {' '.join(sorted(known))}."
            )
    return frozenset(label for language in languages for label in known[language])


def _excerpts(text: str, count: int) -> str:
    if len(text) <= count * _EXCERPT:
        return text
    starts = (round((number + 0.5) / count * len(text) - _EXCERPT / 2) for number in range(count))
    return " ".join(text[start : start + _EXCERPT] for start in starts)


@functools.lru_cache(_EXCERPTS_AT_FIRST)
def _likeliest(text: str) -> str:
    return _identifier().classify(text)[0]


def _is_judged(line: str) -> bool:
    return len(line.encode()) >= _SHORTEST_PARAGRAPH


def _other_language(text: str, wanted: frozenset[str], excerpts: int, odds: float) -> str | None:
    """The identifier is the slowest step, so it reads on only where a few excerpts are not plainly in the language."""
    if _likeliest(_excerpts(text, excerpts)) in wanted:
        return None
    ranked = _identifier().rank(read := _excerpts(text, _MOST_EXCERPTS))
    best, highest = ranked[0]
    temperature = math.sqrt(len(read.encode()) or 1)  # The identifier's own, by which its scores become probabilities.
    shares = (math.exp((score - highest) / temperature) for label, score in ranked if label in wanted)
    return best if odds * sum(shares) < 1 else None


def language_to_remove(text: str, wanted: frozenset[str]) -> str | None:
    """Returns a document's language, if it is none of the wanted ones. Its first paragraphs may settle that."""
    paragraphs = [*itertools.islice(filter(_is_judged, text.split("\n")), _EXCERPTS_AT_FIRST)]
    if len(paragraphs) > 1 and all(_likeliest(_excerpts(line, 1)) in wanted for line in paragraphs):
        return None
    return _other_language(text, wanted, _EXCERPTS_AT_FIRST, _ODDS)


def without_foreign_paragraphs(text: str, wanted: frozenset[str]) -> tuple[str, list[str]]:
    """Returns what is left, and the paragraphs that are removed."""
    kept: list[str] = []
    removed: list[str] = []
    for line in (lines := text.split("\n")):
        is_judged = len(lines) > 1 and _is_judged(line)
        (removed if is_judged and _other_language(line, wanted, 1, _ODDS_OF_A_PARAGRAPH) else kept).append(line)
    return "\n".join(kept), removed
