"""Encodes a question with windows of its context. Training, scoring and prediction all use `Windowing`."""

import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bert_recipes.data.inputs import Encoded
from bert_recipes.errors import UserError
from bert_recipes.inference.task_settings import AnswerSettings
from bert_recipes.tasks.question_answering.data import Question
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.tokenization.word_rules import is_worth_cutting


def _touching(offsets: NDArray[np.int64], span: tuple[int, int]) -> NDArray[np.intp]:
    return np.flatnonzero((offsets[:, 1] > span[0]) & (offsets[:, 0] < span[1]))


@dataclass(frozen=True)
class ContextWindow:
    sequence: Encoded
    first: int  # The position of the context's first token.
    offsets: NDArray[np.int64]  # Where each of its context's tokens starts and ends in the text: (tokens, 2).

    def positions(self, span: tuple[int, int] | None) -> tuple[int, int]:
        """Returns those of an answer's first and last token. Both are 0 unless the whole answer is in this window."""
        if span is None or not len(inside := _touching(self.offsets, span)):
            return 0, 0
        if self.offsets[0, 0] > span[0] or self.offsets[-1, 1] < span[1]:
            return 0, 0
        return self.first + int(inside[0]), self.first + int(inside[-1])

    def characters(self, start: int, end: int) -> tuple[int, int]:
        """Returns the span of the text from the token at position `start` to that at `end`."""
        return int(self.offsets[start - self.first, 0]), int(self.offsets[end - self.first, 1])


def _tokens_of(
    tokenizer: Tokenizer, context: str, start: int, end: int, splits: Mapping[str, Sequence[int]]
) -> Iterator[tuple[int, int, int]]:
    """Yields each token of a part of the context with its place. One whose text is in `splits` is encoded in parts.

    A place leaves out the token's spaces, and takes in the marks that a normalizer has composed or stripped.
    """
    ids, offsets = tokenizer.encode_with_offsets(context[start:end])
    for token, ((first, stop), (after, _)) in zip(ids, itertools.pairwise([*offsets, (end - start, 0)]), strict=True):
        first, stop = start + stop - len(context[start + first : start + stop].lstrip()), start + stop
        while stop < end and (
            unicodedata.combining(mark := context[stop])
            or (stop < start + after and unicodedata.category(mark)[0] == "M")
        ):
            stop += 1
        if cuts := [first + cut for cut in splits.get(context[first:stop], ())]:
            for edges in itertools.pairwise([first - (context[first - 1 : first] == " "), *cuts, stop]):
                yield from _tokens_of(tokenizer, context, *edges, {})
        else:
            yield token, first, stop


def tokens_to_split(tokenizer: Tokenizer, questions: Sequence[Question]) -> dict[str, list[int]]:
    """Returns the tokens inside which answers begin or end, with where. Each could otherwise never be given."""
    edges = defaultdict[str, set[int]](set)
    for question in questions:
        edges[question.context].update(question.span or ())
    uses, needed = Counter[str](), Counter[tuple[str, int]]()
    for context, own in edges.items():
        for token, start, end in _tokens_of(tokenizer, context, 0, len(context), {}):
            if token != tokenizer.unknown_id:
                uses[text := context[start:end]] += 1
                needed.update((text, edge - start) for edge in own if start < edge < end)
    splits: dict[str, list[int]] = {}
    for (text, cut), count in sorted(needed.items()):
        if is_worth_cutting(count, uses[text]):
            splits.setdefault(text, []).append(cut)
    return splits


class Windowing:
    """A question takes up to half of a window.

    Neighbouring windows share `overlap` tokens, up to half of their context. They share more, up to three quarters,
    if an answer of `whole_answer` tokens could otherwise be in none of them.
    """

    def __init__(self, tokenizer: Tokenizer, length: int, settings: AnswerSettings) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._room = length - len(tokenizer.frame_pair(np.empty(0), np.empty(0))[0])
        if self._room < 2:
            raise UserError(f"A length of {length} leaves no room for a question and its context. Use a larger one.")
        self._context = ""
        self._encoded = np.empty((0, 3), np.int64)

    def _tokens(self, context: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        if context != self._context:  # Several questions in a row have the same one.
            tokens = _tokens_of(self._tokenizer, context, 0, len(context), self._settings.split_tokens)
            self._context, self._encoded = context, np.array([*tokens], np.int64).reshape(-1, 3)
        return self._encoded[:, 0], self._encoded[:, 1:]

    def answer_length(self, question: Question) -> int:
        """Returns the tokens of the question's answer, or 0 if it has none or no window can hold them."""
        inside = _touching(self._tokens(question.context)[1], question.span or (0, 0))
        length = int(inside[-1] - inside[0]) + 1 if len(inside) else 0
        asked = min(len(self._tokenizer.encode([question.text])[0]), self._room // 2)
        return length if length <= self._room - asked else 0

    def windows(self, question: str, context: str) -> list[ContextWindow]:
        (whole,) = self._tokenizer.encode([question])
        asked = whole[: self._room // 2]
        ids, offsets = self._tokens(context)
        size = self._room - len(asked)
        shared = max(min(self._settings.overlap, size // 2), min(self._settings.whole_answer - 1, size * 3 // 4))
        windows = []
        for start in range(0, max(len(ids) - shared, 1), size - shared):
            part = ids[start : start + size]
            framed, second_from = self._tokenizer.frame_pair(asked, part)
            first = len(framed) - len(self._tokenizer.suffix) - len(part)
            sequence = Encoded(framed.astype(np.int32), second_from, is_cut=len(asked) < len(whole))
            windows.append(ContextWindow(sequence, first, offsets[start : start + size]))
        return windows


class EncodedQuestions:
    """Questions with their windows."""

    def __init__(self, questions: Sequence[Question], windowing: Windowing) -> None:
        self.questions = questions
        self.by_question = [windowing.windows(question.text, question.context) for question in questions]

    @property
    def windows(self) -> list[ContextWindow]:
        return [*itertools.chain(*self.by_question)]

    def leave_out_unheld(self) -> list[Question]:
        """Removes and returns those whose answer is whole in no window. They would be learnt as having none."""
        pairs = [*zip(self.questions, self.by_question, strict=True)]
        is_held = [not own.answers or any(any(w.positions(own.span)) for w in windows) for own, windows in pairs]
        left_out = [question for question, stays in zip(self.questions, is_held, strict=True) if not stays]
        self.questions = [*itertools.compress(self.questions, is_held)]
        self.by_question = [*itertools.compress(self.by_question, is_held)]
        return left_out

    def answer_positions(self) -> Iterator[tuple[int, int]]:
        """Yields the positions of the right answer's first and last token in each window."""
        for question, windows in zip(self.questions, self.by_question, strict=True):
            yield from (window.positions(question.span) for window in windows)
