"""Scores a question's answer as SQuAD does, and in other scripts as MLQA does."""

import re
import string
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.encoders.interface import Encoder
from bert_recipes.evaluation.estimates import Estimate
from bert_recipes.evaluation.scorer import Bootstrapped, Comparison, Means, TaskScorer, overlap_f1
from bert_recipes.inference.running import Progress, scoring, token_count
from bert_recipes.inference.task_settings import AnswerSettings
from bert_recipes.runlog import COLLAPSED
from bert_recipes.tasks.collapse import is_collapsed
from bert_recipes.tasks.question_answering.predictor import Span, answer_of, best_spans
from bert_recipes.tasks.question_answering.windows import EncodedQuestions
from bert_recipes.tokenization.word_breaks import UNSPACED

_ARTICLES = re.compile(r"\b(a|an|the)\b")


def _squad_words(text: str) -> list[str]:
    """In a script without spaces, each character is a word."""
    composed = unicodedata.normalize("NFC", text).lower()
    bare = "".join(c for c in composed if c not in string.punctuation and unicodedata.category(c)[0] != "P")
    return _ARTICLES.sub(" ", UNSPACED.sub(r" \g<0> ", bare)).split()


def squad_scores(predicted: str, answers: Sequence[str]) -> tuple[float, float]:
    """Returns exact match and F1 against the nearest answer, from 0 to 1. With no answers, the right one is empty."""
    words = _squad_words(predicted)
    references = [_squad_words(answer) for answer in answers or [""]]
    return float(words in references), max(1.0 if words == right else overlap_f1(words, right) for right in references)


class _WithUnanswerable(Bootstrapped):
    """Adds `answer_f1` to SQuAD's scores, on which a model that never answers gets the unanswerable questions' share.

    It is the harmonic mean of the F1 on the questions that the model answers and on those that have an answer.
    An empty answer earns nothing in it.
    """

    def __init__(self, squad: Means, is_answered: NDArray[np.bool_], is_answerable: NDArray[np.bool_]) -> None:
        self._squad = squad
        self._earned = np.bincount(squad.units, squad.columns["f1"] * (is_answered & is_answerable))
        self._possible = np.bincount(squad.units, is_answered / 2 + is_answerable / 2)
        self.units = len(self._earned)

    def weighted_scores(self, weights: NDArray[np.int64]) -> dict[str, float]:
        return {"answer_f1": float(100 * (weights @ self._earned) / (weights @ self._possible or 1))}

    def scores(self) -> dict[str, float]:
        return {**super().scores(), **self._squad.scores()}

    def estimates(self, names: Sequence[str]) -> dict[str, Estimate]:
        own = [name for name in names if name not in self._squad.columns]
        return {**super().estimates(own), **self._squad.estimates([name for name in names if name not in own])}


class AnswerScorer(TaskScorer):
    """Gives `f1` and `exact_match` in percent, and first `answer_f1` if some questions have no answer.

    A prediction is a window's best `Span`.
    """

    def __init__(self, data: EncodedQuestions, settings: AnswerSettings) -> None:
        self.data, self._windows = data, data.windows
        self._longest_answer = settings.longest_answer
        self._has_unanswerable = not all(question.answers for question in data.questions)
        self._may_be_empty = settings.unanswerable
        self.metric_names = (*["answer_f1"] * self._has_unanswerable, "f1", "exact_match")
        self.prediction_count = len(self._windows)
        self.counts = {"samples": len(data.questions)}

    def predict(self, encoder: Encoder, progress: Progress | None) -> NDArray[Any]:
        windows = self._windows
        sequences = [replace(window.sequence, places=range(len(window.sequence.ids))) for window in windows]
        with scoring(encoder, token_count(sequences), progress) as runner:
            return np.array(best_spans(runner.outputs(sequences, encoder.logits), windows, self._longest_answer))

    def _answers(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> list[str | None]:
        """Returns each question's answer, or None where none of its windows was seen."""
        answers: list[str | None] = []
        first = 0
        for question, windows in zip(self.data.questions, self.data.by_question, strict=True):
            numbers = [number for number in range(first, first + len(windows)) if seen[number]]
            first += len(windows)
            spans = [Span(*predictions[number].tolist()) for number in numbers]
            read = [self._windows[number] for number in numbers]
            answers.append(answer_of(question.context, read, spans, self._may_be_empty)["answer"] if read else None)
        return answers

    def _flags(self, answers: Sequence[str | None]) -> NDArray[np.bool_]:
        """Returns whether each question is answered, and whether it has an answer: (2, questions)."""
        pairs = zip(answers, self.data.questions, strict=True)
        return np.array([(bool(text), bool(question.answers)) for text, question in pairs if text is not None]).T

    def compare_answers(self, answers: Sequence[str | None]) -> Comparison:
        """Scores a text for each question. None leaves the question out."""
        rows, units = [], []
        contexts: dict[str, int] = {}  # Questions on one context are drawn together.
        for question, answer in zip(self.data.questions, answers, strict=True):
            if answer is not None:
                rows.append(squad_scores(answer, [text for text, _ in question.answers]))
                units.append(contexts.setdefault(question.context, len(contexts)))
        exact_match, f1 = np.array(rows).T
        squad = Means({"f1": f1, "exact_match": exact_match}, units, factor=100)
        return _WithUnanswerable(squad, *self._flags(answers)) if self._has_unanswerable else squad

    def compare(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> Comparison:
        return self.compare_answers(self._answers(predictions, seen))

    def training_scores(self, predictions: NDArray[Any], seen: NDArray[np.bool_]) -> dict[str, float]:
        answers = self._answers(predictions, seen)
        is_answered, is_answerable = self._flags(answers)
        # A model that answers everything is no constant one, since its answers differ.
        is_silent = is_answered.mean() < 0.5 and is_collapsed(is_answered, is_answerable)
        return {**self.compare_answers(answers).scores(), COLLAPSED: int(is_silent)}
