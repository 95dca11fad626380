"""Reads questions in SQuAD's form or the hub's flat one, and encodes them with windows of their contexts."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.console import notice
from bert_recipes.data.inputs import Encoded
from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import DefaultColumns
from bert_recipes.labelled.rows import Row, Sheet
from bert_recipes.readers.records import storable
from bert_recipes.tokenization.tokenizer import Tokenizer

_NAMES_SHOWN = 5
_QUESTION_SHARE = 0.5  # Of a window, at most.

Record = tuple[str, Any]  # Its place, and its value.


@dataclass(frozen=True)
class Question:
    name: str  # Its id, or its place in a file that has no ids.
    text: str
    context: str
    answers: list[tuple[str, int]]  # Each has its text and its first character's offset. An unanswerable one has none.

    @property
    def span(self) -> tuple[int, int] | None:
        """The characters of the first answer that is where it says, without white space around it."""
        for text, start in self.answers:
            if start >= 0 and self.context.startswith(text, start):
                return start + len(text) - len(text.lstrip()), start + len(text.rstrip())
        return None


def _questions_of(where: str, article: Any) -> Iterator[Record]:
    if "paragraphs" not in article:  # transformers' examples keep flat rows under `data`.
        yield where, article
        return
    for paragraph in article["paragraphs"]:
        for entry in paragraph["qas"]:
            answers = [] if entry.get("is_impossible") else entry["answers"]
            row = {"question": entry["question"], "context": paragraph["context"], "answers": answers}
            yield f"{where.rsplit(', ', 1)[0]}, question {entry.get('id')},", {**row, "id": entry.get("id")}


def _flattened(records: Iterable[Record]) -> Iterator[Record]:
    for where, record in records:
        if not isinstance(record, dict):
            yield where, record
            continue
        try:
            for article in record["data"] if isinstance(record.get("data"), list) else [record]:
                yield from _questions_of(where, article)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{where} is not in SQuAD's form ({type(error).__name__}: {error}). "
                "Each paragraph needs `context` and `qas`, and each of those `question` and `answers`."
            ) from None


QUESTIONS = DefaultColumns(
    texts=("question", "query"),
    seconds=("context", "passage", "paragraph"),
    labels=("answers",),
    optional=(("id", "qid"),),
    flattened=_flattened,
)


def _answers(row: Row) -> list[tuple[str, int]]:
    try:
        cell = json.loads(row.labels[0]) if isinstance(row.labels[0], str) else row.labels[0]
        if isinstance(cell, dict):
            texts, starts = (v if isinstance(v, list) else [v] for v in (cell["text"], cell["answer_start"]))
            pairs = [*zip(texts, starts, strict=True)]
        else:
            pairs = [(answer["text"], answer["answer_start"]) for answer in cell]
        return [(storable(text), int(start)) for text, start in pairs if text.strip()]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        raise UserError(
            f'{row.where} has answers in an unknown form. Write them as {{"text": ["Oslo"], "answer_start": [17]}}, '
            "with empty lists for an unanswerable question."
        ) from None


def questions_of(sheet: Sheet) -> list[Question]:
    """A context keeps its white space, since the offsets count it."""
    questions = []
    for row in sheet.rows:
        if not all(isinstance(text, str) and text.strip() for text in row.texts):
            raise UserError(f"{row.where} lacks a question or a context. Add it, or remove the row.")
        has_id = len(row.labels) > 1 and row.labels[1] is not None
        name = f"id {row.labels[1]}" if has_id else row.where.rstrip(",")
        questions.append(Question(name, storable(row.texts[0]).strip(), storable(row.texts[1]), _answers(row)))
    return questions


def checked_questions(sheet: Sheet, consequence: str) -> list[Question]:
    """Reads the questions, and reports the answers that are not at their offsets.

    `consequence` says what becomes of their questions.
    """
    questions = questions_of(sheet)
    misplaced = [question for question in questions if question.answers and question.span is None]
    if misplaced:
        names = ", ".join(question.name for question in misplaced[:_NAMES_SHOWN])
        text, start = misplaced[0].answers[0]
        problem = (
            f"In {sheet.name}, the answers of {len(misplaced):,} question(s) are not at their answer_start: {names}. "
            f"The first should be {text!r}, but the context has {misplaced[0].context[start : start + len(text)]!r}."
        )
        if len(misplaced) > len(questions) / 2:
            raise UserError(f"{problem} An offset must count the context's characters from 0, and not its bytes.")
        notice(f"{problem} {consequence}")
    return questions


@dataclass(frozen=True)
class ContextWindow:
    sequence: Encoded
    first: int  # The position of the context's first token.
    offsets: NDArray[np.int64]  # Where each of its context's tokens starts and ends in the text: (tokens, 2).

    def positions(self, span: tuple[int, int] | None) -> tuple[int, int]:
        """Returns those of an answer's first and last token. Both are 0 unless the whole answer is in this window."""
        if span is None or not len(self.offsets):
            return 0, 0
        inside = np.flatnonzero((self.offsets[:, 1] > span[0]) & (self.offsets[:, 0] < span[1]))
        if not len(inside) or self.offsets[0, 0] > span[0] or self.offsets[-1, 1] < span[1]:
            return 0, 0
        return self.first + int(inside[0]), self.first + int(inside[-1])

    def characters(self, start: int, end: int) -> tuple[int, int]:
        """Returns the span of the text from the token at position `start` to that at `end`."""
        return int(self.offsets[start - self.first, 0]), int(self.offsets[end - self.first, 1])


def _tidied(text: str, start: int, end: int) -> tuple[int, int]:
    """Leaves out a token's spaces, and takes in the accents that a normalizer has composed or stripped."""
    while start < end and text[start].isspace():
        start += 1
    while end < len(text) and unicodedata.combining(text[end]):
        end += 1
    return start, end


class Windowing:
    """`overlap` is the number of tokens that neighbouring windows share. It is at most half of a window's context."""

    def __init__(self, tokenizer: Tokenizer, length: int, overlap: int) -> None:
        self._tokenizer = tokenizer
        self._overlap = overlap
        self._room = length - len(tokenizer.frame_pair(np.empty(0), np.empty(0))[0])
        if self._room < 2:
            raise UserError(f"A length of {length} leaves no room for a question and its context. Use a larger one.")
        self._context = ""
        self._encoded: tuple[NDArray[np.int64], NDArray[np.int64]] = (np.empty(0, np.int64), np.empty((0, 2), np.int64))

    def _tokens(self, context: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        if context != self._context:  # Several questions in a row have the same one.
            ids, offsets = self._tokenizer.encode_with_offsets(context)
            tidied = np.array([_tidied(context, *offset) for offset in offsets], np.int64).reshape(-1, 2)
            self._context, self._encoded = context, (np.array(ids, np.int64), tidied)
        return self._encoded

    def windows(self, question: str, context: str) -> list[ContextWindow]:
        (whole,) = self._tokenizer.encode([question])
        asked = whole[: int(_QUESTION_SHARE * self._room)]
        ids, offsets = self._tokens(context)
        size = self._room - len(asked)
        shared = min(self._overlap, size // 2)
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
        self.windows = [window for windows in self.by_question for window in windows]

    def answer_positions(self) -> Iterator[tuple[int, int]]:
        """Yields the positions of the right answer's first and last token in each window."""
        for question, windows in zip(self.questions, self.by_question, strict=True):
            yield from (window.positions(question.span) for window in windows)
