"""Picks a question's answer from the model's logits on its windows, and scores a file of questions."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bert_recipes.data.windows import Window, Windowing
from bert_recipes.encoders.interface import Encoder
from bert_recipes.evaluation.estimates import Estimate, proportion
from bert_recipes.evaluation.overlap import squad_scores
from bert_recipes.evaluation.running import Progress, Query, Runner, evaluating, token_count
from bert_recipes.labelled.questions import Question

SCORES = ("f1", "exact_match")
_NEVER = -1e30  # The logit of a span in a window that has no context.


class Span(NamedTuple):
    """A window's best answer."""

    start: float  # Its first token's position. All fields are floats, so that a table can hold them.
    end: float
    logit: float
    empty_logit: float  # That of there being no answer in this window.
    probability: float


def best_span(logits: NDArray[Any], first: int, tokens: int, longest: int) -> Span:
    """`logits` are (positions, 2), for starts and ends. The context has `tokens` tokens from position `first`."""
    own = logits[first : first + tokens]
    empty = float(logits[0].sum())
    if not len(own):
        return Span(0, 0, _NEVER, empty, 0)
    ends = np.pad(own[:, 1], (0, longest - 1), constant_values=-np.inf)
    sums = own[:, :1] + np.lib.stride_tricks.sliding_window_view(ends, longest)  # For each start, and each length.
    start, extra = divmod(int(sums.argmax()), longest)
    totals = np.logaddexp.reduce(np.concatenate([logits[:1], own]), axis=0)
    best = float(sums[start, extra])
    return Span(first + start, first + start + extra, best, empty, float(np.exp(best - totals.sum())))


def answer_of(context: str, windows: Sequence[Window], spans: Sequence[Span], may_be_empty: bool) -> dict[str, Any]:
    """The answer is empty if every window finds that likelier than the best span of all."""
    window, best = max(zip(windows, spans, strict=True), key=lambda pair: pair[1].logit)
    empty_logit = min(span.empty_logit for span in spans)
    if not len(window.offsets) or (may_be_empty and empty_logit > best.logit):
        return {"score": float(1 / (1 + np.exp(min(best.logit - empty_logit, 0)))), "start": 0, "end": 0, "answer": ""}
    start, end = window.characters(int(best.start), int(best.end))
    return {"score": best.probability, "start": start, "end": end, "answer": context[start:end]}


@dataclass
class QuestionFile:
    """Gives `f1` and `exact_match` in percent, as SQuAD does."""

    questions: Sequence[Question]
    windowing: Windowing
    longest_answer: int
    may_be_empty: bool

    def __post_init__(self) -> None:
        self._by_question = [self.windowing.windows(question.text, question.context) for question in self.questions]
        self.windows = [*itertools.chain.from_iterable(self._by_question)]
        self.counts = {"samples": len(self.questions)}

    def positions(self) -> Iterator[tuple[int, int]]:
        """Yields those of the right answer in each window."""
        for question, windows in zip(self.questions, self._by_question, strict=True):
            yield from (window.positions(question.span) for window in windows)

    def _scored(self, spans: NDArray[Any], seen: NDArray[Any]) -> Iterator[tuple[float, float]]:
        first = 0
        for question, windows in zip(self.questions, self._by_question, strict=True):
            own = [number for number in range(first, first + len(windows)) if seen[number]]
            first += len(windows)
            if own:
                found = [Span(*spans[number].tolist()) for number in own]
                answer = answer_of(question.context, [self.windows[n] for n in own], found, self.may_be_empty)
                exact, f1 = squad_scores(answer["answer"], [text for text, _ in question.answers])
                yield f1, exact

    def scores(self, spans: NDArray[Any], seen: NDArray[Any]) -> dict[str, float]:
        """`spans` has a row for each window, and `seen` says which of those were run."""
        return dict(zip(SCORES, (100 * np.mean([*self._scored(spans, seen)], 0)).tolist(), strict=True))

    def judge(self, encoder: Encoder, progress: Progress | None = None) -> tuple[dict[str, Estimate], dict[str, Any]]:
        sequences = (window.sequence for window in self.windows)
        queries = [Query(own.ids, range(len(own.ids)), segments=own.segments) for own in sequences]
        with evaluating(encoder):
            outputs = Runner(encoder, token_count(queries), progress).logits(queries)
            spans = [
                best_span(logits, window.first, len(window.offsets), self.longest_answer)
                for logits, window in zip(outputs, self.windows, strict=True)
            ]
        table = np.array([*self._scored(np.array(spans), np.ones(len(spans), bool))])
        contexts: dict[str, int] = {}  # Questions on one context are drawn together.
        units = [contexts.setdefault(question.context, len(contexts)) for question in self.questions]
        shares = (proportion(column, 1, units) for column in table.T)
        percent = (Estimate(100 * share.value, 100 * share.low, 100 * share.high) for share in shares)
        return dict(zip(SCORES, percent, strict=True)), {}

    def score(self, encoder: Encoder, progress: Progress | None = None) -> dict[str, Estimate]:
        return self.judge(encoder, progress)[0]
