"""The classification task: its data, its loss and its prediction. Tagging builds on it, with a target for each word."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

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
from bert_recipes.data.inputs import Encoded
from bert_recipes.encoders.interface import Encoder, HeadName
from bert_recipes.errors import UserError, suggest
from bert_recipes.evaluation.baselines.linear import Cells
from bert_recipes.evaluation.scorer import Comparison, TaskScorer
from bert_recipes.inference.predictor import Predictor
from bert_recipes.labelled.labels import Labels, number_by, number_labels
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.row_labels import items_of
from bert_recipes.labelled.rows import Sheet, text_of
from bert_recipes.model.heads import sequence_loss
from bert_recipes.options import Natural
from bert_recipes.runlog import COLLAPSED, DIAGNOSTICS, DISTINCT_PREDICTIONS
from bert_recipes.tasks.classification.documents import MAX_DOCUMENT_LEN, encode_documents, window_settings, windows_of
from bert_recipes.tasks.classification.heads import carry_head, constant_logits, output_layer, rescale
from bert_recipes.tasks.classification.metrics import COMPARISONS, LabelScorer, decide, logits_of
from bert_recipes.tasks.classification.predictor import PROBLEM_TYPES, Classifier, problem_of
from bert_recipes.tasks.classification.windows import Documents, document_logits
from bert_recipes.tasks.collapse import collapse_warning
from bert_recipes.tasks.finetuning import Finetuning
from bert_recipes.tasks.label_baselines import LabelBaselines
from bert_recipes.tokenization.tokenizer import Tokenizer, show_first
from bert_recipes.training.defaults import with_class_weights
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Feed, Plan, Scores
from bert_recipes.training.start import Start

if TYPE_CHECKING:
    from torchmetrics import Metric


_LABELS_SHOWN = 30
_ROWS_FOR_SCALE = 64
_ANSWERS = {"single_label": "class", "multi_label": "set of labels", "regression": "value", "tagging": "tag"}


class LabelledObjective(Objective):
    """The loss and the predictions of a classifier or a tagger. A batch's labels are indices into `answers`."""

    def __init__(
        self,
        encoder: Encoder,
        answers: NDArray[Any],
        metrics: "Mapping[str, Metric]",
        class_weights: NDArray[np.float32] | None = None,
    ) -> None:
        super().__init__(encoder)
        self.class_weights = class_weights
        self.answers = answers
        self._metrics = metrics
        self._problem = problem_of(encoder.config)

    def loss_of(self, logits: Tensor, answers: Tensor) -> Tensor:
        """Returns the mean loss. There is at least one answer. Class weights count in training only."""
        if self.class_weights is None or not self.training:
            return sequence_loss(logits, answers, PROBLEM_TYPES[self._problem])
        weights = self.encoder.to_device(self.class_weights)
        if self._problem == "single_label":
            return F.cross_entropy(logits.float(), answers, weights, reduction="none").mean()
        return F.binary_cross_entropy_with_logits(logits.float(), answers, pos_weight=weights)

    def logits(self, batch: Batch) -> Tensor:
        """Returns a row for each target, in which a long text's windows are pooled."""
        return document_logits(self.encoder, batch, self._problem == "regression")

    def _mean_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        if not batch.target_count:
            return logits.float().sum()
        return self.loss_of(logits, self.encoder.to_device(self.answers[batch.targets]))

    def loss(self, batch: Batch) -> Tensor:
        return self._mean_loss(self.logits(batch), batch)

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.logits(batch).float()
        return {
            "loss": self._mean_loss(logits, batch) * batch.target_count,
            "predictions": decide(logits, self._problem),
            "targets": torch.from_numpy(batch.targets),  # The metrics look these indices up on the host.
        }

    def metrics(self) -> "dict[str, Metric]":
        return {**self._metrics}


def _class_weights(stated: str | Mapping[str, float], labels: Labels, answers: NDArray[Any]) -> NDArray[np.float32]:
    """Returns a weight for each of the model's outputs, from `balanced` or from weights by name.

    `answers` are the training data's. In a multi-label problem, a weight counts for a label's positive rows.
    """
    if labels.problem == "regression":
        raise UserError("class_weights has no effect on a regression. Leave it out.")
    is_multi = labels.problem == "multi_label"
    counts = answers.sum(0) if is_multi else np.bincount(answers, minlength=len(labels.names))
    if isinstance(stated, str):
        weights = (np.maximum(len(answers) - counts, 1) if is_multi else 1) / np.maximum(counts, 1)
    elif unknown := [name for name in stated if name not in labels.names]:
        hint = suggest(unknown[0], labels.names, "labels")[:300]
        raise UserError(f"class_weights names '{unknown[0]}', which is no label. {hint}")
    else:
        weights = np.array([stated.get(name, 1.0) for name in labels.names])
    if not is_multi:  # The weights average 1 over the data, and not over a microbatch, whose size must not matter.
        weights = weights * counts.sum() / (weights * counts).sum()
    shown = [f"{name} {weight:.3g}" for name, weight in zip(labels.names, weights, strict=True)]
    say(f"class weights: {_listed(shown)}")
    return weights.astype(np.float32)


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_LABELS_SHOWN]) + (" ..." if len(items) > _LABELS_SHOWN else "")


def _report_lost_text(sheet: Sheet, sequences: Sequence[Encoded], length: int, metadata: ModelMetadata) -> None:
    rows = f"of the {len(sequences):,} rows of {sheet.name}"
    if counts := [count for sequence in sequences if (count := len(windows_of(sequence))) > 1]:
        say(f"long texts: {len(counts):,} {rows} are read in up to {max(counts):,} windows of {length} tokens")
    if cut := sum(sequence.is_cut for sequence in sequences):
        limit = f"task.max_document_len={metadata['max_document_len']}" if counts else f"max_seq_len={length}"
        notice(f"{cut:,} {rows} are cut to {limit} tokens.")


def _show_first(sequence: Encoded, labels: Labels, tokenizer: Tokenizer) -> None:
    targets = labels.targets[: min(len(sequence.places), _LABELS_SHOWN)]
    if labels.problem == "regression":
        answer = " ".join(f"{score:g}" for score in targets.flat)
    else:
        numbers = targets.nonzero()[1] if labels.problem == "multi_label" else targets
        answer = " ".join(labels.names[number] for number in numbers)
    show_first(tokenizer, sequence.ids, answer or "no label")


def check_pairs(sheet: Sheet, metadata: ModelMetadata) -> None:
    if (pairs := metadata.get("pairs")) not in (None, len(sheet.columns.texts) == 2):
        kind = "pairs of texts" if pairs else "single texts"
        raise UserError(
            f"The model takes {kind}, but {sheet.name} has {sheet.columns}. Give it the training data's columns."
        )


class Classification(Finetuning):
    """`max_document_len` is the most tokens of a text that are read, in windows of `max_seq_len`.

    Unset, it is 8,192. A subclass reads one window unless it is set, since its own code may expect one for each row.
    """

    keys = LabelledRecipe
    head: ClassVar[HeadName] = "classify"
    predictor: ClassVar[type[Predictor]] = Classifier
    lower_is_better = ("loss", "mse")
    default_metric = None
    training_examples: ClassVar[type[Examples]] = Documents

    max_document_len: int | None = None

    # These are known once `data` has been called.
    labels: Labels
    training_answers: NDArray[Any]
    class_weights: NDArray[np.float32] | None = None
    label_baselines: LabelBaselines | None = None
    _training_sequences: Sequence[Encoded] = ()
    _constant_logits: NDArray[Any]

    def __init__(self, max_document_len: Natural | None = None) -> None:
        self.max_document_len = max_document_len

    # What tagging or distillation does in another way.

    def check_data_options(self, options: LabelledOptions) -> None:
        options.refuse("on classification", "tag_kind", "span_offsets")

    def as_read(self, sheet: Sheet, labels: Labels, metadata: ModelMetadata) -> tuple[Sheet, Labels]:
        """Returns the inputs that a model with this metadata takes from the sheet's texts, and their targets."""
        return sheet, labels

    def encode(self, sheet: Sheet, tokenizer: Tokenizer, length: int, metadata: ModelMetadata) -> list[Encoded]:
        """Returns sequences with a place for each of the sheet's answers, in their order."""
        rows = [[text_of(text, row.where) for text in row.texts] for row in sheet.rows]
        return list(encode_documents(tokenizer, rows, length, metadata))

    def metadata_for(self, train: Sheet, start: Start) -> ModelMetadata:
        """Returns what the model's predictor must know about the training data."""
        limit = self.max_document_len
        if limit is None and start.own_record:  # A run goes on reading as much as it began to.
            limit = read_metadata(start.own_record.model_config).get("max_document_len", 0)
        elif limit is None:
            limit = self.default_document_len()
        return {"pairs": len(train.columns.texts) == 2, **window_settings(limit, self.recipe.max_seq_len)}

    def default_document_len(self) -> int:
        return MAX_DOCUMENT_LEN if type(self) is Classification else 0

    def with_more_rows(self, train: Examples, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> Examples:
        """Returns what is trained on, given the labelled examples."""
        return train

    def trained_answers(self, train: Examples) -> NDArray[Any]:
        """Returns the answer of every target that an epoch trains on."""
        return self.training_answers

    def problem_of(self, config: PretrainedConfig) -> str:
        return problem_of(config)

    def labels_to_score(self, sheet: Sheet, options: LabelledOptions, config: PretrainedConfig) -> Labels:
        """Numbers a sheet's labels as the trained model with this config does."""
        return number_by(options, sheet, self.problem_of(config))

    def scorer(self, sheet: Sheet, sequences: Sequence[Encoded], labels: Labels) -> LabelScorer:
        """Takes what `as_read` gives. Without sequences, it only compares predictions, and so serves any model."""
        sequences = sequences or [Encoded(np.zeros(0, np.int32), 0)] * len(sheet.rows)
        return LabelScorer(sequences, labels, COMPARISONS[labels.problem])

    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        return LabelledObjective(encoder, self.labels.targets, self.metrics, self.class_weights)

    # What they share.

    def target_counts(self, sheet: Sheet) -> list[int]:
        return [len(items_of(row.texts[0])) if self.labels_each_word else 1 for row in sheet.rows]

    def _all_as_read(self, sheets: Sequence[Sheet], metadata: ModelMetadata) -> tuple[list[Sheet], list[Labels]]:
        """Also gives `labels` the new targets, and any names that they need."""
        ends, names = np.cumsum([sum(self.target_counts(sheet)) for sheet in sheets]), self.labels.names
        parts = []
        for sheet, targets in zip(sheets, np.split(self.labels.targets, ends[:-1]), strict=True):
            parts.append(self.as_read(sheet, replace(self.labels, names=names, targets=targets), metadata))
            names = parts[-1][1].names
            if not len(parts[-1][1].targets):
                raise UserError(f"{sheet.name} has no words. Give a file with sentences and their tags.")
        if added := names[len(self.labels.names) :]:
            notice(f"The tags get {_listed(added)}, for the parts of words such as Jean-Paul.")
        self.labels = replace(self.labels, names=names, targets=np.concatenate([own.targets for _, own in parts]))
        return [sheet for sheet, _ in parts], [replace(own, names=names) for _, own in parts]

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        options, length = self.data_options, self.recipe.max_seq_len
        sheets, known = self.load_sheets(), self.source_labels(start.checkpoint)
        self.labels = number_labels(options, sheets, known, self.labels_each_word)
        metadata = self.metadata_for(sheets[0], start)
        sheets, by_sheet = self._all_as_read(sheets, metadata)
        labels = self.labels
        say(f"labels: {labels.problem}, {_listed(labels.names)}")
        config.id2label = dict(enumerate(labels.names))
        config.label2id = {name: number for number, name in enumerate(labels.names)}
        config.problem_type = PROBLEM_TYPES.get(labels.problem)
        self.describe_model(config, metadata)

        encoded = [self.encode(sheet, tokenizer, length, metadata) for sheet in sheets]
        for sheet, sequences in zip(sheets, encoded, strict=True):
            _report_lost_text(sheet, sequences, length, metadata)
        self._training_sequences = encoded[0]
        _show_first(encoded[0][0], labels, tokenizer)
        meaning = (labels.problem, labels.names)
        train = self.training_examples(encoded[0], labels.targets, 0, self.recipe.seed, meaning)
        held_out = [sequence for sequences in encoded[1:] for sequence in sequences]
        evaluation = Documents(held_out, labels.targets, train.end, None, meaning)

        self.training_answers = by_sheet[0].targets
        self.label_baselines = LabelBaselines([row.texts for row in sheets[0].rows], by_sheet[0])
        scorers = [*map(self.scorer, sheets[1:], encoded[1:], by_sheet[1:])]
        scorers[0].training_only = DIAGNOSTICS
        first = scorers[0].metric_names[0]
        before_macro_f1 = "f1" if labels.problem == "multi_label" else "accuracy"
        unrecorded = before_macro_f1 if first == "macro_f1" else first
        self.settle_default_metric(start, config, first, unrecorded)
        all_rows = self.with_more_rows(train, start, tokenizer, config)
        feeds = self.feeds(start, all_rows, evaluation, scorers, train.end, labels.targets.shape[1:])
        if labels.problem == "single_label":
            self.recipe = with_class_weights(self.recipe, labels.names, self.training_answers)
        trained = self.trained_answers(train)
        if stated := self.data_options.class_weights:
            self.class_weights = _class_weights(stated, labels, trained)
        self._constant_logits = constant_logits(labels, trained, self.class_weights)
        return feeds

    def read_scorer(
        self, file: str, options: LabelledOptions, length: int, tokenizer: Tokenizer, config: PretrainedConfig
    ) -> LabelScorer:
        names = [str(config.id2label[number]) for number in range(config.num_labels)]
        options = replace(options, labels=None if self.problem_of(config) == "regression" else names)
        sheet, metadata = self.sheet_to_score(file, options), read_metadata(config)
        check_pairs(sheet, metadata)
        sheet, labels = self.as_read(sheet, self.labels_to_score(sheet, options, config), metadata)
        sequences = self.encode(sheet, tokenizer, length, metadata)
        if not sequences:
            raise UserError(f"{sheet.name} has no words. Give a file with sentences and their tags.")
        _report_lost_text(sheet, sequences, length, metadata)
        return self.scorer(sheet, sequences, labels)

    def start_new_weights(self, encoder: Encoder, names: list[str]) -> None:
        """Starts a new head at the best constant answer.

        At a fine-tuning rate, its bias would need thousands of steps to get there. The encoder would do that work
        instead, by giving all tokens the same state, and may never recover.
        """
        if (bias := f"{output_layer(encoder.model)}.bias") in names:
            with torch.no_grad():
                encoder.model.get_parameter(bias).copy_(torch.from_numpy(self._constant_logits))

    def keeps_head(self, source: Checkpoint, config: PretrainedConfig) -> bool:
        """`load_weights` has left of it only what fits the labels."""
        return True

    def load_weights(self, plan: Plan, encoder: Encoder) -> None:
        source = plan.start.checkpoint
        if source is None or plan.start.restarted or self.recipe.random_init:
            return super().load_weights(plan, encoder)
        known = self.source_labels(source)
        is_kept = carry_head(source.weights, known, encoder.model, self.labels)
        super().load_weights(plan, encoder)
        is_other_number = self.labels.problem == "regression" and known != self.labels.names
        if is_kept and is_other_number and not plan.is_rehearsal:
            rows = slice(None, None, -(-len(self.training_answers) // _ROWS_FOR_SCALE))
            outputs = logits_of(encoder, self._training_sequences[rows], self.labels.problem)
            rescale(encoder.model, outputs, torch.from_numpy(self.training_answers[rows]))

    def check_objective(self, objective: Objective) -> None:
        if self.class_weights is not None and getattr(objective, "class_weights", None) is None:
            raise UserError(
                f"class_weights would have no effect on {type(objective).__name__}. "
                "Leave it out, or give that objective the task's `class_weights`."
            )

    def baseline_comparisons(self, scorer: TaskScorer, texts: Cells, most_characters: int) -> dict[str, Comparison]:
        if not (self.label_baselines and isinstance(scorer, LabelScorer) and texts):
            return {}
        return self.label_baselines.compare(scorer, texts, most_characters)

    def results(self) -> dict[str, Any]:
        return {**super().results(), "labels": self.labels.names, "problem_type": self.labels.problem}

    def warnings(self, best: Scores) -> Sequence[str]:
        symptom = f"predicts a single {_ANSWERS[self.labels.problem]}"
        warnings = [*super().warnings(best)]
        if best.get(COLLAPSED):
            can_weight_classes = self.class_weights is None and self.labels.problem != "regression"
            warnings.insert(0, collapse_warning(symptom, can_weight_classes))
        elif best.get(DISTINCT_PREDICTIONS) == 1 and best["samples"] > 1:
            warnings.insert(
                0,
                f"The model {symptom} for all of the evaluation data, and may have learnt nothing useful. "
                "To find out, give eval_file more rows with other answers.",
            )
        return warnings
