"""The recipe's `sentence_loss`: ALBERT's sentence order or BERT's next sentence, added to masked-LM.

As in those two, a pooler and a classifier read the first token's final state, and the two mean losses are summed.
"""

import re
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bert_recipes import distributed
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.data.batch import NO_SENTENCE_LABEL, Batch
from bert_recipes.encoders.interface import Encoder
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.tasks.mlm import MaskedLMObjective

if TYPE_CHECKING:
    from torchmetrics import Metric

# The names of these weights in BERT's and in ALBERT's pre-training classes.
_PUBLISHED = {
    "pooler": re.compile(r"\w+\.pooler(?:\.dense)?\.(weight|bias)"),
    "classifier": re.compile(r"(?:cls\.seq_relationship|sop_classifier\.classifier)\.(weight|bias)"),
}
_LEAST_WEIGHT = 1e-12  # The trainer gives this weight to a microbatch that has no masked token.


def adopt_published_head(checkpoint: Checkpoint) -> None:
    """Makes a published model's pooler and sentence classifier the further weights that the objective loads."""
    for key in [*checkpoint.weights]:
        for part, pattern in _PUBLISHED.items():
            if found := pattern.fullmatch(key):
                checkpoint.extras[f"sentence_head.{part}.{found[1]}"] = checkpoint.weights.pop(key)


def _labels(batch: Batch) -> np.ndarray:
    return np.full(len(batch.lengths), NO_SENTENCE_LABEL) if batch.sentence_labels is None else batch.sentence_labels


class WithSentenceLoss(MaskedLMObjective):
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
            counts = (batch.target_count, int(np.sum(_labels(batch) != NO_SENTENCE_LABEL)))
            targets, pairs = np.sum(distributed.all_gather(counts), 0).tolist()
            self._targets_a_pair = max(targets, _LEAST_WEIGHT) / max(pairs, 1)
        return super().split(batch, rows)

    def loss(self, batch: Batch) -> Tensor:
        masked_lm, states = self.encoder.masked_lm_loss_and_first_states(batch)
        labels = self.encoder.to_device(_labels(batch))
        logits = self._logits(states[: len(labels)])
        total = F.cross_entropy(logits, labels, ignore_index=NO_SENTENCE_LABEL, reduction="sum")
        # The trainer weights a microbatch by its masked tokens. This makes the second term a mean over all pairs.
        return masked_lm + total * self._targets_a_pair / max(batch.target_count, _LEAST_WEIGHT)

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        labels = _labels(batch)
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
