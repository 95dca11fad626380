"""Picks a question's answer from the model's logits on its windows."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bert_recipes.inference.predictor import Predictor, Text
from bert_recipes.inference.task_settings import answer_settings
from bert_recipes.tasks.question_answering.data import QUESTIONS
from bert_recipes.tasks.question_answering.windows import ContextWindow, Windowing

_NEVER = -1e30  # The logit of a span in a window that has no context.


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


class Answerer(Predictor):
    """Gives each question and context an `answer`, with its `start` and `end` in the context, and a `score`."""

    task = "answer"
    headers = ("answer", "score")
    input_keys = ("question", "context")
    columns = QUESTIONS
    lone_result_is_bare = True
    output = "spans"

    @property
    def cut_at(self) -> str:
        return f"a question of half of {self.longest} tokens. See --max_seq_len"

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        settings = answer_settings(self.description.metadata)
        windowing = Windowing(self.tokenizer, self.longest, settings)
        results = []
        by_question = [windowing.windows(question, context) for question, context in texts]
        self.note_sizes((sum(len(w.sequence.ids) for w in own), own[0].sequence.is_cut) for own in by_question)
        sequences = [window.sequence for windows in by_question for window in windows]
        outputs = iter(self.run(sequences, lambda logits, row: self.runtime.array(logits)))
        for (_, context), windows in zip(texts, by_question, strict=True):
            spans = best_spans([next(outputs) for _ in windows], windows, settings.longest_answer)
            results.append(answer_of(context, windows, spans, settings.unanswerable))
        return results

    def rows(self, result: Any) -> list[list[Any]]:
        return [[result["answer"] or "(no answer)", f"{result['score']:.4f}"]]
