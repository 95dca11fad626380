"""`task: question_answering`: the span of a context that answers a question, or no span at all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from transformers import PretrainedConfig

from bert_recipes.checkpoints.metadata import read_metadata
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.config.schema import Count, Natural
from bert_recipes.console import notice, say
from bert_recipes.data.batch import Batch
from bert_recipes.data.examples import Examples
from bert_recipes.data.windows import Window, Windowing
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.loading import head_of
from bert_recipes.errors import UserError
from bert_recipes.evaluation.answers import SCORES, QuestionFile, Span, answer_of, best_span
from bert_recipes.inference.predictor import Predictor, Text
from bert_recipes.labelled.load import load_sheets
from bert_recipes.labelled.questions import QUESTIONS, Question, questions_of
from bert_recipes.labelled.rows import Sheet
from bert_recipes.tasks.tables import FromTables
from bert_recipes.tokenization.tokenizer import Tokenizer, show_first
from bert_recipes.training.objective import Objective
from bert_recipes.training.start import Start
from bert_recipes.training.task import Feed, check_best_metric

if TYPE_CHECKING:
    from torchmetrics import Metric

    from bert_recipes.training.setup import Setup

_USUAL = {"overlap": 128, "longest_answer": 30, "unanswerable": False}  # For a model that was trained elsewhere.
_NAMES_SHOWN = 5


def _usage(config: PretrainedConfig) -> dict[str, Any]:
    return {**_USUAL, **read_metadata(config)}


class SpanObjective(Objective):
    """The cross-entropy of the answer's first and last token. A batch's labels are the numbers of its windows."""

    def __init__(
        self, encoder: Encoder, windows: Sequence[Window], answers: NDArray[np.int64], metrics: "dict[str, Metric]"
    ) -> None:
        super().__init__(encoder)
        self._windows = windows
        self._answers = answers
        self._metrics = metrics

    def _logits(self, batch: Batch) -> Tensor:
        """Returns those of every token: (tokens, 2)."""
        return self.encoder.logits(replace(batch, labels=np.zeros_like(batch.labels))).float()

    def _mean_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        if not batch.target_count:
            return logits.sum()
        # Padding takes no part in the softmax, so the loss does not depend on which windows share a microbatch.
        grid = self.encoder.padded(logits, batch.lengths, -torch.inf)
        last = np.array(batch.lengths)[:, None] - 1  # The made-up batch is shorter than its window.
        return F.cross_entropy(grid, self.encoder.to_device(np.minimum(self._answers[batch.targets], last)))

    def loss(self, batch: Batch) -> Tensor:
        return self._mean_loss(self._logits(batch), batch)

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        logits = self._logits(batch)
        longest = _usage(self.encoder.config)["longest_answer"]
        windows = [self._windows[number] for number in batch.targets]
        spans = [
            best_span(own.numpy(), window.first, len(window.offsets), longest)
            for own, window in zip(logits.cpu().split(batch.lengths), windows, strict=True)
        ]
        return {
            "loss": self._mean_loss(logits, batch) * batch.target_count,
            "predictions": torch.tensor(spans),
            "targets": torch.from_numpy(batch.targets),
        }

    def metrics(self) -> "dict[str, Metric]":
        return self._metrics


class Answerer(Predictor):
    """Gives each question and context an `answer`, with its `start` and `end` in the context, and a `score`."""

    task = "answer"
    headers = ("answer", "score")
    input_keys = ("question", "context")
    columns = QUESTIONS
    lone_result_is_bare = True

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        output = self.trained.model(**inputs)
        return torch.stack([output.start_logits, output.end_logits], 2).cpu()

    def predict(self, texts: Sequence[Text], top_k: int | None, first: int) -> list[Any]:
        usage = _usage(self.trained.model.config)
        windowing = Windowing(self.tokenizer, self.longest, usage["overlap"])
        results = []
        by_question = [windowing.windows(question, context) for question, context in texts]
        self.rows_cut += sum(windows[0].sequence.is_cut for windows in by_question)
        sequences = [window.sequence for windows in by_question for window in windows]
        outputs = iter(self.run(sequences, lambda logits, row: logits.numpy()))
        for (_, context), windows in zip(texts, by_question, strict=True):
            spans = [best_span(next(outputs), own.first, len(own.offsets), usage["longest_answer"]) for own in windows]
            results.append(answer_of(context, windows, spans, usage["unanswerable"]))
        return results

    def rows(self, result: Any) -> list[list[Any]]:
        return [[result["answer"] or "(no answer)", f"{result['score']:.4f}"]]


def _checked_questions(sheet: Sheet, consequence: str) -> list[Question]:
    """Reports the answers that are not at their offsets. `consequence` says what becomes of their questions."""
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


@dataclass(eq=False)
class QuestionAnswering(FromTables):
    overlap: Natural = 128  # The tokens that neighbouring windows of a long context share.
    longest_answer: Count = 30  # In tokens.

    head = "answer"
    predictor = Answerer
    columns = QUESTIONS

    def _file(self, questions: Sequence[Question], tokenizer: Tokenizer, config: PretrainedConfig) -> QuestionFile:
        usage = _usage(config)
        may_be_empty = usage["unanswerable"] or not all(question.answers for question in questions)
        windowing = Windowing(tokenizer, self.recipe.max_seq_len, usage["overlap"])
        return QuestionFile(questions, windowing, usage["longest_answer"], may_be_empty)

    def file_scorer(self, file: str, tokenizer: Tokenizer, config: PretrainedConfig) -> QuestionFile:
        return self._file(questions_of(self.sheet_to_score(file)), tokenizer, config)

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        from bert_recipes.evaluation.gathered import gathered_metrics

        train_sheet, *sheets = load_sheets(self.data_options, usual=QUESTIONS)
        questions = _checked_questions(train_sheet, "They are left out.")
        questions = [question for question in questions if question.span or not question.answers]
        unanswerable = sum(not question.answers for question in questions)
        self.describe_in(
            config, {"overlap": self.overlap, "longest_answer": self.longest_answer, "unanswerable": unanswerable > 0}
        )
        config.num_labels = 2  # The heads of transformers have an output for each label: here, a start and an end.
        config.problem_type = None
        held_out = [_checked_questions(sheet, "They are scored by their text.") for sheet in sheets]
        files = [self._file(own, tokenizer, config) for own in (questions, *held_out)]

        self._windows = [window for file in files for window in file.windows]
        self._answers = np.array([positions for file in files for positions in file.positions()], np.int64)
        count = len(files[0].windows)
        say(f"questions: {len(questions):,} in {count:,} windows; {unanswerable:,} are unanswerable")
        if cut := sum(window.sequence.is_cut for window in self._windows):
            notice(f"In {cut:,} window(s), the question is cut to half of max_seq_len={self.recipe.max_seq_len}.")
        parts = [(len(file.windows), SCORES, file.scores) for file in files[1:]]
        self._metrics = gathered_metrics(parts, count, len(Span._fields))
        check_best_metric(self.best_metric, ["loss", *self._metrics])
        sequences = [window.sequence for window in self._windows]
        show_first(tokenizer, sequences[0].ids)
        train = Examples(sequences[:count], self._answers, 0, self.recipe.seed)
        return self.feeds(start, train, Examples(sequences[count:], self._answers, count))

    def keeps_head(self, source: Checkpoint, config: PretrainedConfig) -> bool:
        return head_of(source).name == self.head

    @property
    def best_metric(self) -> str:
        return self.recipe.best_metric or SCORES[0]

    def objective(self, setup: "Setup", encoder: Encoder) -> Objective:
        return SpanObjective(encoder, self._windows, self._answers, self._metrics)
