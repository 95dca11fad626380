"""Picks a question's answer from the model's logits on its windows, and scores it as SQuAD does."""

import re
import string
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bert_recipes.encoders.interface import Encoder
from bert_recipes.evaluation.scorer import Means, TaskScorer, overlap_f1
from bert_recipes.inference.running import Progress, scoring, token_count
from bert_recipes.tasks.question_answering.data import ContextWindow, EncodedQuestions

_NEVER = -1e30  # The logit of a span in a window that has no context.
_ARTICLES = re.compile(r"\b(a|an|the)\b")


class Span(NamedTuple):
    """A window's best answer."""

    start: float  # Its first token's position. All fields are floats, so that a table can hold them.
    end: float
    logit: float
    empty_logit: float  # That of there being no answer in this window.
    probability: float


def _best_span(logits: NDArray[Any], window: ContextWindow, longest: int) -> Span:
    first = window.first
    context = logits[first : first + len(window.offsets)]
    empty = float(logits[0].sum())
    if not len(context):
        return Span(0, 0, _NEVER, empty, 0)
    ends = np.pad(context[:, 1], (0, longest - 1), constant_values=-np.inf)
    sums = context[:, :1] + np.lib.stride_tricks.sliding_window_view(ends, longest)  # For each start, and each length.
    start, extra = divmod(int(sums.argmax()), longest)
    totals = np.logaddexp.reduce(np.concatenate([logits[:1], context]), axis=0)
    best = float(sums[start, extra])
    return Span(first + start, first + start + extra, best, empty, float(np.exp(best - totals.sum())))


def best_spans(logits: Iterable[NDArray[Any]], windows: Iterable[ContextWindow], longest: int) -> list[Span]:
    """Returns each window's best span of at most `longest` tokens. Its logits are (positions, 2): starts and ends."""
    return [_best_span(rows, window, longest) for rows, window in zip(logits, windows, strict=True)]


def answer_of(
    context: str, windows: Sequence[ContextWindow], spans: Sequence[Span], may_be_empty: bool
) -> dict[str, Any]:
    """Returns the best span of all windows, or the empty answer if every window finds that likelier."""
    window, best = max(zip(windows, spans, strict=True), key=lambda pair: pair[1].logit)
    empty_logit = min(span.empty_logit for span in spans)
    if not len(window.offsets) or (may_be_empty and empty_logit > best.logit):
        return {"score": float(1 / (1 + np.exp(min(best.logit - empty_logit, 0)))), "start": 0, "end": 0, "answer": ""}
    start, end = window.characters(int(best.start), int(best.end))
    return {"score": best.probability, "start": start, "end": end, "answer": context[start:end]}


def _squad_words(text: str) -> list[str]:
    bare = "".join(character for character in text.lower() if character not in string.punctuation)
    return _ARTICLES.sub(" ", bare).split()


def squad_scores(predicted: str, answers: Sequence[str]) -> tuple[float, float]:
    """Returns exact match and F1 against the nearest answer, from 0 to 1. With no answers, the right one is empty."""
    words = _squad_words(predicted)
    references = [_squad_words(answer) for answer in answers or [""]]
    return float(words in references), max(1.0 if words == right else overlap_f1(words, right) for right in references)


class AnswerScorer(TaskScorer):
    """Gives `f1` and `exact_match` in percent. A prediction is a window's best `Span`."""

    metric_names = ("f1", "exact_match")

    def __init__(self, data: EncodedQuestions, longest_answer: int, unanswerable: bool) -> None:
        """`unanswerable` says whether the model was trained on questions that have no answer."""
        self._data = data
        self._longest_answer = longest_answer
        self._may_be_empty = unanswerable or not all(question.answers for question in data.questions)
        self.prediction_count = len(data.windows)
        self.counts = {"samples": len(data.questions)}

    def predict(self, encoder: Encoder, progress: Progress | None) -> NDArray[Any]:
        windows = self._data.windows
        sequences = [replace(window.sequence, places=range(len(window.sequence.ids))) for window in windows]
        with scoring(encoder, token_count(sequences), progress) as runner:
            return np.array(best_spans(runner.outputs(sequences, encoder.logits), windows, self._longest_answer))

    def compare(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> Means:
        rows, units = [], []
        contexts: dict[str, int] = {}  # Questions on one context are drawn together.
        first = 0
        for question, windows in zip(self._data.questions, self._data.by_question, strict=True):
            numbers = [number for number in range(first, first + len(windows)) if seen[number]]
            first += len(windows)
            if numbers:
                spans = [Span(*predictions[number].tolist()) for number in numbers]
                answer = answer_of(
                    question.context, [self._data.windows[n] for n in numbers], spans, self._may_be_empty
                )
                rows.append(squad_scores(answer["answer"], [text for text, _ in question.answers]))
                units.append(contexts.setdefault(question.context, len(contexts)))
        exact_match, f1 = np.array(rows).T
        return Means({"f1": f1, "exact_match": exact_match}, units, factor=100)
