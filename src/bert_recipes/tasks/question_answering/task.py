"""The question-answering task: its loss, and the steps from sheets to examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from transformers import PretrainedConfig

from bert_recipes.checkpoints.metadata import ModelMetadata, read_metadata
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.config.schema import LabelledRecipe
from bert_recipes.console import notice, say
from bert_recipes.data.batch import Batch
from bert_recipes.data.examples import Examples
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.loading import head_of
from bert_recipes.errors import UserError
from bert_recipes.evaluation.baselines.lexical import answers_by_overlap
from bert_recipes.evaluation.baselines.linear import Cells
from bert_recipes.evaluation.scorer import Comparison, TaskScorer
from bert_recipes.inference.task_settings import LONGEST_ANSWER, OVERLAP, AnswerSettings, answer_settings
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.options import Count, Natural
from bert_recipes.runlog import COLLAPSED
from bert_recipes.tasks.collapse import collapse_warning
from bert_recipes.tasks.finetuning import Finetuning
from bert_recipes.tasks.question_answering.data import QUESTIONS, Question, checked_questions, questions_of
from bert_recipes.tasks.question_answering.metrics import AnswerScorer
from bert_recipes.tasks.question_answering.predictor import Answerer, Span, best_spans
from bert_recipes.tasks.question_answering.windows import ContextWindow, EncodedQuestions, Windowing, tokens_to_split
from bert_recipes.tokenization.tokenizer import Tokenizer, show_first
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Feed, Plan, Scores
from bert_recipes.training.start import Start

if TYPE_CHECKING:
    from torchmetrics import Metric


class SpanObjective(Objective):
    """The cross-entropy of the answer's first and last token. A batch's labels are the numbers of its windows."""

    def __init__(
        self,
        encoder: Encoder,
        windows: Sequence[ContextWindow],
        answers: NDArray[np.int64],
        metrics: "Mapping[str, Metric]",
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
        by_window = (rows.numpy() for rows in logits.cpu().split(batch.lengths))
        windows = (self._windows[number] for number in batch.targets)
        spans = best_spans(by_window, windows, answer_settings(read_metadata(self.encoder.config)).longest_answer)
        return {
            "loss": self._mean_loss(logits, batch) * batch.target_count,
            "predictions": torch.tensor(spans),
            "targets": torch.from_numpy(batch.targets),
        }

    def metrics(self) -> "dict[str, Metric]":
        return {**self._metrics}


@dataclass(eq=False)
class QuestionAnswering(Finetuning):
    overlap: Natural = OVERLAP  # The tokens that neighbouring windows of a long context share.
    longest_answer: Count | None = None  # In tokens. Unset, it follows the training answers.

    keys = LabelledRecipe
    head = "answer"
    predictor = Answerer
    columns = QUESTIONS
    default_metric = None
    _settled_metric = "f1"  # For a subclass with its own `data`.

    def check_data_options(self, options: LabelledOptions) -> None:
        options.refuse_classes("question_answering")

    def _metadata(self, start: Start, tokenizer: Tokenizer, questions: Sequence[Question]) -> ModelMetadata:
        """A model keeps the answers that its source could give. A run goes on as it began."""
        source = start.checkpoint
        stored = read_metadata(source.model_config) if source else {}
        if start.own_record:
            own: dict[str, Any] = {name: value for name, value in stored.items() if name in AnswerSettings._fields}
            own |= {"longest_answer": self.longest_answer} if self.longest_answer else {}
            return cast(ModelMetadata, own | {"overlap": self.overlap})
        is_trained = source and head_of(source).name == self.head and not self.recipe.random_init
        before = answer_settings(stored) if is_trained else AnswerSettings(unanswerable=False)
        splits = tokens_to_split(tokenizer, questions)
        splits |= {text: sorted({*cuts, *splits.get(text, ())}) for text, cuts in before.split_tokens.items()}
        windowing = Windowing(tokenizer, self.recipe.max_seq_len, AnswerSettings(split_tokens=splits))
        lengths = [*map(windowing.answer_length, questions)]
        longest = self.longest_answer or max(*lengths, before.longest_answer, LONGEST_ANSWER)
        if beyond := sum(length > longest for length in lengths):
            notice(f"{beyond:,} training answer(s) are beyond task.longest_answer={longest}, and cannot be given.")
        return {
            "overlap": self.overlap,
            "longest_answer": longest,
            "whole_answer": min(max([*lengths, before.whole_answer]), longest),
            "split_tokens": splits,
            "unanswerable": before.unanswerable or not all(question.answers for question in questions),
        }

    def _leave_out_unheld(self, train: EncodedQuestions) -> None:
        if left_out := train.leave_out_unheld():
            problem = (
                f"The answers of {len(left_out):,} question(s) fit no window of max_seq_len={self.recipe.max_seq_len}"
            )
            if not any(question.answers for question in train.questions):
                raise UserError(f"{problem}, and no other is left. Raise it.")
            notice(f"{problem}, so they are left out. The first is {left_out[0].name}.")

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        train_sheet, *sheets = self.load_sheets()
        record = start.own_record  # A run of an earlier release must keep its rows.
        began_earlier = record is not None and "whole_answer" not in read_metadata(record.model_config)
        questions = checked_questions(train_sheet, "They are left out.", not began_earlier)
        questions = [question for question in questions if question.span or not question.answers]
        unanswerable = sum(not question.answers for question in questions)
        self.describe_model(config, metadata := self._metadata(start, tokenizer, questions))
        config.num_labels = 2  # The heads of transformers have an output for each label: here, a start and an end.
        config.problem_type = None
        held_out = [checked_questions(sheet, "They are scored by their text.", not began_earlier) for sheet in sheets]
        windowing = Windowing(tokenizer, self.recipe.max_seq_len, settings := answer_settings(metadata))
        files = [EncodedQuestions(part, windowing) for part in (questions, *held_out)]
        if not began_earlier:
            self._leave_out_unheld(files[0])

        self._windows = [window for file in files for window in file.windows]
        self._answers = np.array([positions for file in files for positions in file.answer_positions()], np.int64)
        count = len(files[0].windows)
        say(f"questions: {len(files[0].questions):,} in {count:,} windows; {unanswerable:,} are unanswerable")
        say(f"answers: up to {settings.longest_answer:,} tokens{', or none' * settings.unanswerable}")
        if cut := sum(window.sequence.is_cut for window in self._windows):
            notice(f"In {cut:,} window(s), the question is cut to half of max_seq_len={self.recipe.max_seq_len}.")
        sequences = [window.sequence for window in self._windows]
        show_first(tokenizer, sequences[0].ids)
        train = Examples(sequences[:count], self._answers, 0, self.recipe.seed)
        evaluation = Examples(sequences[count:], self._answers, count)
        scorers = [AnswerScorer(file, settings) for file in files[1:]]
        scorers[0].training_only = (COLLAPSED,)
        self.settle_default_metric(start, config, scorers[0].metric_names[0], "f1")
        return self.feeds(start, train, evaluation, scorers, count, (len(Span._fields),))

    def warnings(self, best: Scores) -> Sequence[str]:
        return [*([collapse_warning("finds no answer")] if best.get(COLLAPSED) else ()), *super().warnings(best)]

    def read_scorer(
        self, file: str, options: LabelledOptions, length: int, tokenizer: Tokenizer, config: PretrainedConfig
    ) -> AnswerScorer:
        questions, settings = questions_of(self.sheet_to_score(file, options)), answer_settings(read_metadata(config))
        data = EncodedQuestions(questions, Windowing(tokenizer, length, settings))
        if cut := sum(windows[0].sequence.is_cut for windows in data.by_question):
            notice(f"{cut:,} question(s) of {file} are cut to half of {length} tokens.")
        return AnswerScorer(data, settings)

    def keeps_head(self, source: Checkpoint, config: PretrainedConfig) -> bool:
        return head_of(source).name == self.head

    def baseline_comparisons(self, scorer: TaskScorer, texts: Cells, most_characters: int) -> dict[str, Comparison]:
        if not isinstance(scorer, AnswerScorer):
            return {}
        questions = scorer.data.questions
        answers = {"overlap": answers_by_overlap([own.text for own in questions], [own.context for own in questions])}
        if not all(question.answers for question in questions):
            answers["majority"] = [""] * len(questions)
        return {name: scorer.compare_answers(own) for name, own in answers.items()}

    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        return SpanObjective(encoder, self._windows, self._answers, self.metrics)
