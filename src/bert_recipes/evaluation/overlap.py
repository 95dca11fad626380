"""Scores a text by the words that it shares with the right one: SQuAD's exact match and F1, and ROUGE."""

import itertools
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Hashable, Sequence

from bert_recipes.evaluation.segmenting import UNSPACED

ROUGE = ("rouge1", "rouge2", "rougeL")
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def _f1(shared: int, predicted: int, wanted: int) -> float:
    return 2 * shared / (predicted + wanted) if shared else 0.0


def _f1_of_bags(predicted: Sequence[Hashable], wanted: Sequence[Hashable]) -> float:
    return _f1((Counter(predicted) & Counter(wanted)).total(), len(predicted), len(wanted))


def _squad_words(text: str) -> list[str]:
    bare = "".join(character for character in text.lower() if character not in string.punctuation)
    return _ARTICLES.sub(" ", bare).split()


def squad_scores(predicted: str, answers: Sequence[str]) -> tuple[float, float]:
    """Returns exact match and F1 against the nearest answer, from 0 to 1. With no answers, the right one is empty."""
    words = _squad_words(predicted)
    right = [_squad_words(answer) for answer in answers or [""]]
    return float(words in right), max(1.0 if words == own else _f1_of_bags(words, own) for own in right)


def _rouge_words(text: str) -> list[str]:
    """The usual ROUGE drops all but ASCII. This keeps every script, and takes those without spaces letter by letter."""
    kept = (
        f" {letter} " if UNSPACED.match(letter) else letter if unicodedata.category(letter)[0] in "LMN" else " "
        for letter in unicodedata.normalize("NFC", text).lower()
    )
    return "".join(kept).split()


def _longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    lengths = [0] * (len(second) + 1)
    for word in first:
        above = lengths.copy()
        for place, other in enumerate(second):
            lengths[place + 1] = above[place] + 1 if word == other else max(above[place + 1], lengths[place])
    return lengths[-1]


def rouge_scores(predicted: str, reference: str) -> tuple[float, float, float]:
    """Returns the F1 of words, of pairs of words, and of the longest common subsequence, without stemming."""
    ours, right = _rouge_words(predicted), _rouge_words(reference)
    of_pairs = _f1_of_bags([*itertools.pairwise(ours)], [*itertools.pairwise(right)])
    return _f1_of_bags(ours, right), of_pairs, _f1(_longest_common_subsequence(ours, right), len(ours), len(right))
