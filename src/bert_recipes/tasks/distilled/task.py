"""`task: distilled_classification` and `distilled_token_classification`.

The student learns the labelled rows' labels, and the teacher's probabilities on the unlabelled rows. Each model reads
the text with its own tokenizer, and they meet at a row or a word. The evaluation is the ordinary task's.
"""

import functools
import hashlib
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from transformers import PretrainedConfig

from bert_recipes import distributed
from bert_recipes.checkpoints.metadata import read_metadata
from bert_recipes.console import held_notices, notice, say
from bert_recipes.data.batch import Batch
from bert_recipes.data.examples import Examples
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.loading import Trained, restore
from bert_recipes.errors import UserError
from bert_recipes.inference.card_scores import has_collapsed
from bert_recipes.inference.graph_encoder import as_served
from bert_recipes.inference.task_settings import word_rules
from bert_recipes.labelled.load import read_sheet
from bert_recipes.labelled.overlap import SeenRows, key_of
from bert_recipes.labelled.rows import Row, Sheet
from bert_recipes.labelled.spans import continuations
from bert_recipes.options import Count, Natural, as_list
from bert_recipes.readers.options import without_settings
from bert_recipes.tasks.classification.documents import MAX_DOCUMENT_LEN
from bert_recipes.tasks.classification.metrics import logits_of
from bert_recipes.tasks.classification.task import Classification, LabelledObjective
from bert_recipes.tasks.distilled.outputs import ROWS_A_PART, TeacherOutputs
from bert_recipes.tasks.distilled.unlabelled import HeldOutText, Texts, draw_rows, keys_in, texts_in
from bert_recipes.tasks.tagging import Tagging
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Plan
from bert_recipes.training.start import Start

if TYPE_CHECKING:
    from torchmetrics import Metric


class SoftTargets(LabelledObjective):
    """In training, a batch's labels are indices into `wanted`, which has a row of outputs for each target.

    `is_labelled` marks the targets that have a real label. Class weights count for those alone, since a teacher that
    was trained with them has them in its probabilities.
    """

    def __init__(
        self,
        encoder: Encoder,
        answers: NDArray[Any],
        metrics: "Mapping[str, Metric]",
        class_weights: NDArray[np.float32] | None,
        wanted: NDArray[np.float32],
        is_labelled: NDArray[np.bool_],
    ) -> None:
        super().__init__(encoder, answers, metrics, class_weights)
        self._wanted = wanted
        self._is_labelled = is_labelled

    def loss(self, batch: Batch) -> Tensor:
        if not (self.training and batch.target_count):
            return super().loss(batch)
        logits, wanted = self.logits(batch).float(), self.encoder.to_device(self._wanted[batch.targets])
        if self._problem == "regression":
            return F.mse_loss(logits, wanted)
        stated = 1 if self.class_weights is None else self.class_weights
        weights = self.encoder.to_device(np.where(self._is_labelled[batch.targets, None], stated, 1).astype(np.float32))
        if self._problem == "multi_label":
            return F.binary_cross_entropy_with_logits(logits, wanted, pos_weight=weights)
        return F.cross_entropy(logits, wanted * weights)


class DistilledClassification(Classification):
    """`teacher` is a fine-tuned model with the same labels. It labels up to `unlabelled_rows` rows of `unlabelled`."""

    def __init__(
        self,
        teacher: str,
        unlabelled: list[str] | str,
        unlabelled_rows: Count = 20_000,
        max_document_len: Natural | None = None,
    ) -> None:
        super().__init__(max_document_len)
        self.teacher = teacher
        self.unlabelled = as_list(unlabelled)
        self.unlabelled_rows = unlabelled_rows

    def default_document_len(self) -> int:
        return MAX_DOCUMENT_LEN

    # The teacher.

    @functools.cached_property
    def _teacher(self) -> Trained:
        return restore(self.teacher)

    @functools.cached_property
    def _teaching_encoder(self) -> Encoder:
        """On a CPU, an int8 export teaches by its graph, which is faster."""
        encoder = self._teacher.encoder
        return as_served(self._teacher) if encoder.device.type == "cpu" else encoder

    def rows_learnt_before(self) -> frozenset[int]:
        """What the teacher was trained on reaches the student too."""
        if (record := self._teacher.source.record) is None:
            notice("The teacher is no run's checkpoint, so the rows that it was trained on are not left out of scores.")
        return super().rows_learnt_before() | SeenRows.from_plain(record.seen_rows if record else {}).trained

    def _check_teacher(self) -> None:
        teacher, problem = self._teacher, self.labels.problem
        config, fix = teacher.model.config, "Fine-tune it on these labels first, and name that run in task.teacher."
        if teacher.head.name != self.head or self.problem_of(config) != problem:
            raise UserError(f"The teacher {self.teacher} has no head for {problem.replace('_', '-')}. {fix}")
        if teacher.tokenizer is None:
            raise UserError(f"The teacher {self.teacher} has no tokenizer. Export it with --tokenizer, and name that.")
        own = [str(name) for name in config.id2label.values()]
        if len(own) != len(self.labels.names) or (problem != "regression" and {*own} != {*self.labels.names}):
            odd = ", ".join(sorted({*own} ^ {*self.labels.names}))[:200]
            raise UserError(f"The teacher {self.teacher} and the training data do not share these labels: {odd}. {fix}")
        if teacher.metadata.get("pairs") not in (None, len(self.sheets[0].columns.texts) == 2):
            raise UserError(f"Only one of the teacher {self.teacher} and the training data has pairs of texts. {fix}")
        if has_collapsed(teacher.source):
            raise UserError(f"The teacher {self.teacher} has collapsed, so it has nothing to teach. Train it again.")

    def _teacher_logits(self, part: slice) -> NDArray[np.float32]:
        """Returns a row for each target of some unlabelled rows, in the order of the student's labels."""
        teacher, problem = self._teacher, self.labels.problem
        assert teacher.tokenizer
        sheet = replace(self._unlabelled, rows=self._unlabelled.rows[part])
        length = teacher.finetuned_length or teacher.default_length
        sequences = self.encode(sheet, teacher.tokenizer, length, teacher.metadata)
        logits = logits_of(self._teaching_encoder, sequences, problem, lambda done, total: None).numpy()
        numbers = {str(name): number for number, name in teacher.model.config.id2label.items()}
        return logits if problem == "regression" else logits[:, [numbers[name] for name in self.labels.names]]

    # The data.

    def _cells(self, texts: Texts, config: PretrainedConfig) -> list[Any]:
        return [*texts]

    def _held_out_text(self) -> HeldOutText:
        sheets, probes = [*self.sheets[1:]], self.recipe.probes
        with held_notices():  # They are given when these files are read to be scored.
            for file in filter(None, (self.recipe.test_file, probes.file if probes else None)):
                sheets.append(read_sheet(self.data_options, file, self.labels_each_word))
        rows = (row for sheet in sheets for row in sheet.rows)
        return HeldOutText(text for row in rows for text in texts_in(row, self.labels_each_word))

    def _read_unlabelled(self, start: Start, config: PretrainedConfig) -> Sheet:
        """Also finds what the teacher has already said of these rows."""
        stored = TeacherOutputs.read(start.folder)
        earlier = {*stored.held_out} if stored and start.own_record else None
        is_held_out = self._held_out_text().is_in if earlier is None else lambda texts: key_of(*texts) in earlier
        labelled = [texts_in(row, self.labels_each_word) for row in self.sheets[0].rows]
        folder = Path(self.recipe.save_folder or "runs")
        with without_settings("task.unlabelled"):
            rows, held_out = draw_rows(self.unlabelled, labelled, self.unlabelled_rows, folder, is_held_out)
        say(f"unlabelled: {len(rows):,} rows; {len(held_out):,} more are left out, as the evaluation data has them")

        digest = hashlib.sha256(ascii((rows, self.labels.names)).encode()).hexdigest()
        if stored and stored.rows != digest:
            stored = None
        if not (stored and start.own_record and not stored.rows_left(len(rows))):
            self._check_teacher()  # A run that has all of its outputs no longer needs it.
            identity = self._teacher.source.identity
            if not (stored and stored.teacher == identity):
                stored = TeacherOutputs(identity, digest, held_out)
        self._outputs = distributed.broadcast(stored)
        self.seen = replace(self.seen, trained=self.seen.trained | keys_in(rows))
        return replace(self.sheets[0], rows=[Row("task.unlabelled", self._cells(texts, config), []) for texts in rows])

    def with_more_rows(self, train: Examples, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> Examples:
        self._unlabelled = self._read_unlabelled(start, config)
        more = self.encode(self._unlabelled, tokenizer, self.recipe.max_seq_len, read_metadata(config))
        sequences = [*self._training_sequences, *more]
        self._target_count = sum(len(sequence.places) for sequence in sequences)
        numbers = np.arange(self._target_count)
        return self.training_examples(sequences, numbers, 0, self.recipe.seed, (train.fingerprint,))

    # Training.

    def start_seconds(self, plan: Plan, encoder: Encoder) -> float:
        if not (left := self._outputs.rows_left(len(self._unlabelled.rows))):
            return 0.0
        self._teacher.encoder.to(plan.hardware.device)
        self._teacher_logits(slice(left.start, left.start + 1))  # The first call loads a graph, and allocates.
        timed, began = left[: ROWS_A_PART // 4], time.monotonic()
        self._teacher_logits(slice(timed.start, timed.stop))
        return (time.monotonic() - began) * len(left) / len(timed) / distributed.world_size()

    def _taught(self, plan: Plan) -> Tensor:
        """Returns the teacher's logits for every unlabelled target."""
        count, classes = len(self._unlabelled.rows), len(self.labels.names)
        if plan.is_rehearsal:
            return torch.zeros(self._target_count - len(self.training_answers), classes)
        if left := self._outputs.rows_left(count):
            say(f"teacher: {self.teacher} labels {len(left):,} of the {count:,} rows")
            self._teacher.encoder.to(plan.hardware.device)
            self._outputs.complete(count, self._teacher_logits, plan.start.folder)
        for name in ("_teacher", "_teaching_encoder"):
            vars(self).pop(name, None)  # That frees its memory.
        return torch.from_numpy(np.concatenate(self._outputs.parts)).view(-1, classes)

    def _wanted(self, plan: Plan) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Returns the outputs that each training target should get, and whether those come from a label."""
        taught, labelled = self._taught(plan), self.training_answers
        if self.labels.problem == "multi_label":
            taught = taught.sigmoid()
        elif self.labels.problem != "regression":
            taught, labelled = taught.softmax(1), np.eye(len(self.labels.names), dtype=np.float32)[labelled]
        wanted = np.concatenate([labelled, taught.numpy()], dtype=np.float32)
        return wanted, np.arange(len(wanted)) < len(labelled)

    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        return SoftTargets(encoder, self.labels.targets, self.metrics, self.class_weights, *self._wanted(plan))


class DistilledTagging(DistilledClassification, Tagging):
    def _cells(self, texts: Texts, config: PretrainedConfig) -> list[Any]:
        return [word_rules(read_metadata(config), self.labels.are_entities).words(texts[0])]

    def default_document_len(self) -> int:
        return 0

    def _wanted(self, plan: Plan) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """A second half is for the words' later tokens, at which `B-PER` has become `I-PER`."""
        wanted, is_labelled = super()._wanted(plan)
        names = self.labels.names
        later = wanted @ np.eye(len(names), dtype=np.float32)[continuations(names, self.labels.are_entities)]
        return np.concatenate([wanted, later]), np.tile(is_labelled, 2)
