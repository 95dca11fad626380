"""The baselines that only match words: for retrieval, similarity, question answering and summaries."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bert_recipes.evaluation.baselines.features import TfIdf, cosines, word_counts, words_of
from bert_recipes.tokenization.word_breaks import word_boundaries

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75  # BM25's k1 and b, as in Lucene.
_TEXTS_AT_ONCE = 20_000
_SENTENCE = re.compile(r".+?(?:[.!?؟۔।።]+(?=\s)|[。！？\n]+|$)", re.DOTALL)
_ANSWER_WORDS = 4


def _terms(text: str) -> list[str]:
    return [word for word in words_of(text) if word[0].isalnum()]


class BM25:
    def __init__(self, documents: Sequence[str]) -> None:
        starts = range(0, len(documents), _TEXTS_AT_ONCE)
        parts = [word_counts([*map(_terms, documents[start : start + _TEXTS_AT_ONCE])]) for start in starts]
        owners = np.concatenate([part.rows + start for part, start in zip(parts, starts, strict=True)])
        terms, times = np.concatenate([part.columns for part in parts]), np.concatenate([part.values for part in parts])
        lengths = np.bincount(owners, times, len(documents))
        damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * lengths[owners] / (lengths.mean() or 1))
        order = np.argsort(terms)
        self._terms, self._owners, self._weights = terms[order], owners[order], (times / (times + damping))[order]
        self._count = len(documents)

    def scores(self, queries: Sequence[str]) -> NDArray[np.float32]:
        """Returns (queries, documents)."""
        scores = np.zeros((len(queries), self._count), np.float32)
        asked = word_counts([*map(_terms, queries)])
        starts, stops = (np.searchsorted(self._terms, asked.columns, side) for side in ("left", "right"))
        for row, times, start, stop in zip(asked.rows, asked.values, starts, stops, strict=True):
            rarity = math.log(1 + (self._count - (stop - start) + 0.5) / (stop - start + 0.5))
            scores[row, self._owners[start:stop]] += times * rarity * self._weights[start:stop]
        return scores


def tf_idf_cosines(firsts: Sequence[str], seconds: Sequence[str]) -> NDArray[np.float64]:
    """Returns each pair's cosine of TF-IDF, as the mean of that for words and that for characters."""
    tf_idf = TfIdf.of([*firsts, *seconds])
    return np.mean([*map(cosines, tf_idf(firsts), tf_idf(seconds))], axis=0)


def _word_spans(text: str) -> list[tuple[int, int]]:
    return [(start, end) for start, end in itertools.pairwise(word_boundaries(text)) if text[start].isalnum()]


def answers_by_overlap(questions: Sequence[str], contexts: Sequence[str]) -> list[str]:
    """Finds the sentence that shares the rarest words with the question, and answers with its rarest other words."""
    sentences = {context: _SENTENCE.findall(context) for context in dict.fromkeys(contexts)}
    spans = {sentence: _word_spans(sentence) for own in sentences.values() for sentence in own}
    words = {sentence: [sentence[start:end].casefold() for start, end in own] for sentence, own in spans.items()}
    uses = Counter(word for own in words.values() for word in {*own})
    rarity = {word: math.log(1 + len(words) / count) for word, count in uses.items()}
    answers = []
    for question, context in zip(questions, contexts, strict=True):
        asked = {question[start:end].casefold() for start, end in _word_spans(question)}
        best = max(sentences[context], key=lambda own: math.fsum(rarity[word] for word in asked & {*words[own]}))
        gains = np.array([rarity[word] * (-1 if word in asked else 1) for word in words[best]])
        if not (size := min(_ANSWER_WORDS, len(gains))):
            answers.append("")
            continue
        first = int(np.convolve(gains, np.ones(size), "valid").argmax())
        answers.append(best[spans[best][first][0] : spans[best][first + size - 1][1]])
    return answers


def leads(texts: Sequence[str], summaries: Sequence[str]) -> list[str]:
    """Returns the start of each text, with as many words as the median summary has."""
    size = max(int(np.median([len(_word_spans(summary)) for summary in summaries])), 1)
    starts = (text[: 50 * size] for text in texts)
    return [start[: max((end for _, end in _word_spans(start)[:size]), default=0)] for start in starts]
