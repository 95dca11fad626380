"""`task: frozen_classification` and `frozen_token_classification`: a head on a frozen encoder.

The encoder reads each row once, and the output layer is fitted to what it is given there, as a logistic or ridge
regression. That comes before the first step, and leaves the steps little to do. The result is an ordinary model.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from bert_recipes import distributed
from bert_recipes.console import say
from bert_recipes.data.inputs import Encoded
from bert_recipes.encoders.interface import Encoder
from bert_recipes.evaluation.sampling import spread_numbers
from bert_recipes.inference.running import ProgressBar
from bert_recipes.options import Count, Natural
from bert_recipes.tasks.classification.documents import MAX_DOCUMENT_LEN
from bert_recipes.tasks.classification.heads import output_layer
from bert_recipes.tasks.classification.metrics import logits_of
from bert_recipes.tasks.classification.task import Classification, LabelledObjective
from bert_recipes.tasks.tagging import Tagging
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Plan

Loss = Callable[[Tensor, Tensor], Tensor]  # The mean, for outputs and answers.

_PENALTIES = (1000.0, 100.0, 10.0, 1.0)  # On the squared weights of standardized inputs, beside a sum over the targets.
_CHECKED_SHARE = 0.2  # Of the targets, which choose among those.
_MOST_STEPS = 50
_ROWS_TIMED = 32


@contextlib.contextmanager
def _without_layer(model: nn.Module, name: str) -> Iterator[None]:
    layer = model.get_submodule(name)
    model.set_submodule(name, nn.Identity())
    try:
        yield
    finally:
        model.set_submodule(name, layer)


def _fit(layer: nn.Linear, inputs: Tensor, answers: Tensor, loss: Loss, penalty: float) -> None:
    optimizer = torch.optim.LBFGS(
        layer.parameters(), max_iter=_MOST_STEPS, history_size=10, line_search_fn="strong_wolfe"
    )

    def total() -> Tensor:
        optimizer.zero_grad()
        value = loss(layer(inputs), answers) + penalty / 2 / len(inputs) * layer.weight.square().sum()
        value.backward()
        return value

    optimizer.step(total)


def fitted_layer(inputs: Tensor, answers: Tensor, outputs: int, loss: Loss) -> tuple[Tensor, Tensor]:
    """Returns the weight and the bias. The penalty is lowered for as long as that helps the last of the targets."""
    mean, spread = inputs.mean(0), inputs.std(0, correction=0).clamp(min=1e-4)
    inputs = (inputs - mean) / spread
    layer = torch.nn.utils.skip_init(nn.Linear, inputs.shape[1], outputs)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    split = len(inputs) - max(round(_CHECKED_SHARE * len(inputs)), 1)
    best, lowest = _PENALTIES[0], np.inf
    for penalty in _PENALTIES if split else ():
        _fit(layer, inputs[:split], answers[:split], loss, penalty)
        if not (checked := loss(layer(inputs[split:]), answers[split:]).item()) < lowest:
            break
        best, lowest = penalty, checked
    _fit(layer, inputs, answers, loss, best)
    weight = layer.weight.detach() / spread
    return weight, layer.bias.detach() - weight @ mean


class FrozenClassification(Classification):
    """The output layer is fitted to at most `fitted_rows` of the training rows."""

    def __init__(self, fitted_rows: Count = 10_000, max_document_len: Natural | None = None) -> None:
        super().__init__(max_document_len)
        self.fitted_rows = fitted_rows

    def default_document_len(self) -> int:
        return MAX_DOCUMENT_LEN

    def _inputs(self, plan: Plan, encoder: Encoder, sequences: Sequence[Encoded]) -> Tensor:
        """Returns what the output layer gets for each target. A long text has the mean of its windows."""
        with _without_layer(encoder.model, output_layer(encoder.model)):
            return logits_of(encoder.to(plan.hardware.device), sequences, "regression", ProgressBar("frozen states"))

    def start_seconds(self, plan: Plan, encoder: Encoder) -> float:
        timed, began = self._training_sequences[:_ROWS_TIMED], time.monotonic()
        self._inputs(plan, encoder, timed)
        return (time.monotonic() - began) * min(self.fitted_rows, len(self._training_sequences)) / len(timed)

    def _fitted(self, plan: Plan, encoder: Encoder) -> tuple[Tensor, Tensor]:
        sequences = self._training_sequences
        numbers = np.random.RandomState(0).permutation(spread_numbers(len(sequences), self.fitted_rows))
        ends = np.cumsum([len(sequence.places) for sequence in sequences])
        targets = np.concatenate([np.arange(ends[n] - len(sequences[n].places), ends[n]) for n in numbers])
        inputs = self._inputs(plan, encoder, [sequences[number] for number in numbers])
        encoder.cpu()
        loss = LabelledObjective(encoder, self.training_answers, {}, self.class_weights).loss_of
        say(f"head: fitted to the frozen states of {len(numbers):,} rows")
        return fitted_layer(inputs, torch.from_numpy(self.training_answers[targets]), encoder.config.num_labels, loss)

    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        layer = cast(nn.Linear, encoder.model.get_submodule(output_layer(encoder.model)))
        encoder.model.requires_grad_(False)
        if not (plan.is_rehearsal or plan.start.restarted):
            layer.weight.data, layer.bias.data = distributed.broadcast(self._fitted(plan, encoder))
        layer.requires_grad_(True)
        return super().objective(plan, encoder)


class FrozenTagging(FrozenClassification, Tagging):
    def default_document_len(self) -> int:
        return 0
