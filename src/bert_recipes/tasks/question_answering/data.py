"""Reads questions in SQuAD's form or the hub's flat one."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import DefaultColumns
from bert_recipes.labelled.offsets import COUNTINGS, Place
from bert_recipes.labelled.rows import Row, Sheet, structure_of
from bert_recipes.readers.records import storable

_NAMES_SHOWN = 5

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
        cell = structure_of(row.labels[0])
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


def _counted(question: Question, place: Place) -> Question:
    """Returns the question with Python's offsets, and with the context's line breaks in its answers."""
    context = question.context
    line_break = "\r\n" if "\r\n" in context else "\n"
    answers = [(re.sub("\r?\n", line_break, text), place(context, start)) for text, start in question.answers]
    return replace(question, answers=answers)


def questions_of(sheet: Sheet, recounts: bool = True) -> list[Question]:
    """A context keeps its white space, since the offsets count it. With `recounts`, they may count in other ways."""
    questions = []
    for row in sheet.rows:
        if not all(isinstance(text, str) and text.strip() for text in row.texts):
            raise UserError(f"{row.where} lacks a question or a context. Add it, or remove the row.")
        has_id = len(row.labels) > 1 and row.labels[1] is not None
        name = f"id {row.labels[1]}" if has_id else row.where.rstrip(",")
        questions.append(Question(name, storable(row.texts[0]).strip(), storable(row.texts[1]), _answers(row)))
    if not recounts or all(question.span or not question.answers for question in questions):
        return questions
    readings = ([_counted(question, place) for question in questions] for place in COUNTINGS.values())
    return max(readings, key=lambda own: sum(question.span is not None for question in own))


def checked_questions(sheet: Sheet, consequence: str, recounts: bool = True) -> list[Question]:
    """Reads the questions, and reports the answers that are not at their offsets.

    `consequence` says what becomes of their questions.
    """
    questions = questions_of(sheet, recounts)
    misplaced = [question for question in questions if question.answers and question.span is None]
    if misplaced:
        names = ", ".join(question.name for question in misplaced[:_NAMES_SHOWN])
        text, start = misplaced[0].answers[0]
        problem = (
            f"In {sheet.name}, the answers of {len(misplaced):,} question(s) are not at their answer_start: {names}. "
            f"The first should be {text!r}, but the context has {misplaced[0].context[start : start + len(text)]!r}."
        )
        if len(misplaced) > len(questions) / 2:
            raise UserError(f"{problem} An offset must count the context's characters from 0.")
        notice(f"{problem} {consequence}")
    return questions
