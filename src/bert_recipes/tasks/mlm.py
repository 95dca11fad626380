"""`task: mlm`: masked-language modelling on shards, with an optional `sentence_loss`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bert_recipes import distributed
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.console import notice
from bert_recipes.data.batch import NO_SENTENCE_LABEL, Batch, Samples
from bert_recipes.encoders.interface import ROWS_OF_LOGITS, Encoder
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.tasks.mask_filler import MaskFiller
from bert_recipes.tasks.pretraining import Pretraining
from bert_recipes.training.hardware.xla import FixedGrid
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Plan

if TYPE_CHECKING:
    from torchmetrics import Metric


# The names of these weights in BERT's and in ALBERT's pre-training classes.
_PUBLISHED = {
    "pooler": re.compile(r"\w+\.pooler(?:\.dense)?\.(weight|bias)"),
    "classifier": re.compile(r"(?:cls\.seq_relationship|sop_classifier\.classifier)\.(weight|bias)"),
}
_LEAST_WEIGHT = 1e-12  # The trainer gives this weight to a microbatch that has no masked token.


class MaskedLMObjective(Objective):
    """The cross-entropy of the masked tokens."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self._grids: dict[bool, FixedGrid] = {}  # On a TPU: one for training, and one for evaluation.

    def loss(self, batch: Batch) -> Tensor:
        if not self._grids:
            return self.encoder.masked_lm_loss(batch)
        logits, targets = self._grids[self.training].logits_and_targets(batch)
        return F.cross_entropy(logits, targets, reduction="sum") / (targets != IGNORED_LABEL).sum().clamp(min=1)

    def _logits_and_targets(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        if self._grids:
            return iter([self._grids[self.training].logits_and_targets(batch)])
        targets = self.encoder.to_device(batch.targets).split(ROWS_OF_LOGITS)
        return zip(self.encoder.masked_lm_logits(batch), targets, strict=True)

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        losses, hits = [], []
        for logits, targets in self._logits_and_targets(batch):
            losses.append(F.cross_entropy(logits.float(), targets, reduction="sum"))
            hits.append((logits.argmax(1) == targets).sum())
        return {"loss": torch.stack(losses).sum(), "accuracy": torch.stack(hits).sum()}

    def fix_shapes(self, training: bool, rows: int, data: Samples, cores: int) -> None:
        from bert_recipes.data.dataset import MaskedDataset

        if not isinstance(data, MaskedDataset) or type(self).loss is not MaskedLMObjective.loss:
            return super().fix_shapes(training, rows, data, cores)  # Another loss would not use the grid.
        self._grids[training] = FixedGrid(self.encoder, cores, rows, data.max_seq_len, data.mask_rate)

    def split(self, batch: Batch, rows: int) -> list[Batch]:
        """On a grid, each packed sequence takes a whole row."""
        return (replace(batch, packing=None) if self._grids else batch).split(rows)


def _adopt_published_head(checkpoint: Checkpoint) -> None:
    """Makes a published model's pooler and sentence classifier the further weights that the objective loads."""
    for key in [*checkpoint.weights]:
        for part, pattern in _PUBLISHED.items():
            if found := pattern.fullmatch(key):
                checkpoint.extras[f"sentence_head.{part}.{found[1]}"] = checkpoint.weights.pop(key)


def _sentence_labels(batch: Batch) -> np.ndarray:
    return np.full(len(batch.lengths), NO_SENTENCE_LABEL) if batch.sentence_labels is None else batch.sentence_labels


def targets_for_each(batch: Batch, count: int) -> float:
    """Returns the global batch's masked tokens for each of some other thing, of which this rank has `count`."""
    targets, others = np.sum(distributed.all_gather((batch.target_count, count)), 0).tolist()
    return max(targets, _LEAST_WEIGHT) / max(others, 1)


def as_mean_of_others(total: Tensor, targets_each: float, batch: Batch) -> Tensor:
    """Scales a microbatch's sum over those other things, so that the step's loss has their mean.

    The trainer weights a microbatch by its masked tokens.
    """
    return total * targets_each / max(batch.target_count, _LEAST_WEIGHT)


class WithSentenceLoss(MaskedLMObjective):
    """Adds the recipe's `sentence_loss` to masked-LM: ALBERT's sentence order, or BERT's next sentence.

    As in those two, a pooler and a classifier read the first token's final state, and the two mean losses are summed.
    """

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        config = encoder.config
        width = config.hidden_size
        layers = {"pooler": nn.Linear(width, width), "classifier": nn.Linear(width, 2)}
        self.sentence_head = nn.ModuleDict(layers)
        for layer in layers.values():
            nn.init.normal_(layer.weight, std=config.initializer_range)
            nn.init.zeros_(layer.bias)
        self._dropout = getattr(config, "classifier_dropout_prob", 0.0)  # Only ALBERT has it.
        self._targets_a_pair = 1.0  # In the global batch.

    def _logits(self, states: Tensor) -> Tensor:
        pooled = torch.tanh(self.sentence_head["pooler"](states))
        return self.sentence_head["classifier"](F.dropout(pooled, self._dropout, self.training)).float()

    def split(self, batch: Batch, rows: int) -> list[Batch]:
        if self.training:
            self._targets_a_pair = targets_for_each(batch, int(np.sum(_sentence_labels(batch) != NO_SENTENCE_LABEL)))
        return super().split(batch, rows)

    def loss(self, batch: Batch) -> Tensor:
        masked_lm, states = self.encoder.masked_lm_loss_and_first_states(batch)
        labels = self.encoder.to_device(_sentence_labels(batch))
        logits = self._logits(states[: len(labels)])
        total = F.cross_entropy(logits, labels, ignore_index=NO_SENTENCE_LABEL, reduction="sum")
        return masked_lm + as_mean_of_others(total, self._targets_a_pair, batch)

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        labels = _sentence_labels(batch)
        is_pair = labels != NO_SENTENCE_LABEL
        at_firsts = np.full_like(batch.labels, IGNORED_LABEL)
        at_firsts[batch.starts[is_pair]] = 0
        logits = self._logits(self.encoder.states(Batch(batch.input_ids, at_firsts, batch.lengths, batch.segments)))
        return {**super().evaluate(batch), "predictions": logits, "targets": self.encoder.to_device(labels[is_pair])}

    def metrics(self) -> "dict[str, Metric]":
        from bert_recipes.evaluation.gathered import MeanOfRows

        return {
            "sentence_accuracy": MeanOfRows(lambda logits, labels: logits.argmax(1) == labels),
            "sentence_loss": MeanOfRows(lambda logits, labels: F.cross_entropy(logits, labels, reduction="none")),
        }


class MaskedLM(Pretraining):
    predictor = MaskFiller

    def load_weights(self, plan: Plan, encoder: Encoder) -> None:
        if self.recipe.sentence_loss and plan.start.checkpoint:
            _adopt_published_head(plan.start.checkpoint)
        elif self.recipe.sentence_loss and self.recipe.model.use_pretrained:
            notice("The sentence classifier starts from random weights. To load the model's own, use load_path.")
        super().load_weights(plan, encoder)

    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        return WithSentenceLoss(encoder) if self.recipe.sentence_loss else MaskedLMObjective(encoder)
