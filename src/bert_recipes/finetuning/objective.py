"""The loss and the predictions of a classifier or a tagger, as Composer wants them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from bert_recipes.data.masking import Batch
from bert_recipes.labelled.labels import Labels
from bert_recipes.labelled.spans import continuations
from bert_recipes.model.heads import sequence_loss
from bert_recipes.training.objective import Objective, PerMaskedToken

PROBLEM_TYPES = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
_TOKENS_A_PASS_COSTS = 64  # On a CPU, apart from its tokens: it reads all weights and writes all gradients.


def by_length(batch: Batch) -> list[Batch]:
    """Splits a batch, whose rows are longest first, wherever that saves a CPU more padding than it costs."""
    lengths = batch.lengths
    saved = [(lengths[0] - length) * (len(lengths) - row) for row, length in enumerate(lengths)]
    if max(saved) <= _TOKENS_A_PASS_COSTS:
        return [batch]
    row = saved.index(max(saved))
    return [*by_length(batch.rows(0, row)), *by_length(batch.rows(row, len(lengths)))]


class Classifier(Objective):
    def __init__(self, model: Any, pad_id: int, labels: Labels, metrics: dict[str, Metric]) -> None:
        super().__init__(model, pad_id, pin_memory=True)
        self._labels, self._metrics, self._targets = labels, metrics, labels.targets
        if labels.problem == "tagging":
            self._targets = np.concatenate([labels.targets, continuations(labels.names)])

    def _padded_logits(self, batch: Batch) -> Tensor:
        inputs, places = self._padded(batch)
        logits = self.model(**inputs).logits
        if self._labels.problem == "tagging":
            return logits.flatten(0, 1).index_select(0, self._to_device(places))
        return logits[: len(places)]

    def logits(self, batch: Batch) -> Tensor:
        batch = self._usable(batch)
        if self._is_flat:
            return self.model._head(self._flat_states(batch))
        parts = by_length(batch) if self.model.device.type == "cpu" else [batch]
        return torch.cat([self._padded_logits(part) for part in parts])

    def _mean_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        if not batch.target_count:
            return logits.float().sum()
        targets = self._to_device(self._targets[batch.labels[batch.positions]])
        return sequence_loss(logits, targets, PROBLEM_TYPES.get(self._labels.problem, "single_label_classification"))

    def _loss(self, batch: Batch) -> Tensor:
        return self._mean_loss(self.logits(batch), batch)

    def _scores(self, batch: Batch) -> dict[str, Tensor]:
        logits, problem = self.logits(batch).float(), self._labels.problem
        predicted = logits if problem == "regression" else logits > 0 if problem == "multi_label" else logits.argmax(1)
        indices = torch.from_numpy(np.asarray(batch.labels[batch.positions]))  # The metrics select on the host.
        return {"loss": self._mean_loss(logits, batch) * batch.target_count, "indices": indices, "predicted": predicted}

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        return {} if is_train else {"loss": PerMaskedToken("loss"), **self._metrics}
