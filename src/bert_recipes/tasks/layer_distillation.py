"""`task: layer_distillation`: each of a student's layers learns to give the states of one of a teacher's.

The student has no masked-LM head. That loss beside this one made the student worse after fine-tuning.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bert_recipes.checkpoints.weights import load_weights
from bert_recipes.console import say
from bert_recipes.data.batch import Batch
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.tasks.distillation import checked_teacher
from bert_recipes.tasks.mlm import as_mean_of_others, targets_for_each
from bert_recipes.tasks.pretraining import Pretraining
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Plan, ScheduledProbe

_NEED_A_HEAD = ("causal_until", "sampled_softmax_until", "unigram_bias", "cooccurrence_embeddings", "probes")


def _normalized(states: Tensor) -> Tensor:
    return F.layer_norm(states.float(), states.shape[1:])


class MatchLayers(Objective):
    """The squared error between each layer, through a projection of its own, and the teacher's at the same depth.

    Both sides are normalized first, since the states of a pre-norm model grow from layer to layer.
    """

    frozen: ClassVar = ("teacher",)
    unsaved: ClassVar = ("teacher",)

    def __init__(self, encoder: Encoder, teacher: Encoder) -> None:
        super().__init__(encoder)
        self.teacher = teacher
        ours, theirs = encoder.config, teacher.config
        depth = ours.num_hidden_layers
        self.taught_layers = [math.ceil(layer * theirs.num_hidden_layers / depth) for layer in range(1, depth + 1)]
        self.projections = nn.ModuleList(nn.Linear(ours.hidden_size, theirs.hidden_size) for _ in range(depth))
        if ours.hidden_size == theirs.hidden_size:  # Such a student is often made of the teacher's layers.
            for parameter in self.projections.parameters():
                (nn.init.eye_ if parameter.ndim == 2 else nn.init.zeros_)(parameter)
        self._targets_a_token = 1.0  # In the global batch.

    def _errors(self, batch: Batch) -> Tensor:
        """Returns each token's mean over the layers and the channels."""
        with torch.no_grad():
            taught = self.teacher.layer_states(batch)
        layers = zip(self.projections, self.encoder.layer_states(batch), self.taught_layers, strict=True)
        gaps = (project(_normalized(own)).float() - _normalized(taught[layer - 1]) for project, own, layer in layers)
        return torch.stack([gap.square().mean(1) for gap in gaps]).mean(0)[: len(batch.input_ids)]

    def split(self, batch: Batch, rows: int) -> list[Batch]:
        if self.training:
            self._targets_a_token = targets_for_each(batch, len(batch.input_ids))
        return super().split(batch, rows)

    def loss(self, batch: Batch) -> Tensor:
        return as_mean_of_others(self._errors(batch).sum(), self._targets_a_token, batch)

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self._errors(batch)[self.encoder.to_device(batch.positions)].sum()}


@dataclass(eq=False)
class LayerDistillation(Pretraining):
    teacher: str

    head = "embed"

    def check_recipe(self) -> None:
        for key in _NEED_A_HEAD:
            if getattr(value := getattr(self.recipe, key), "value", value):
                raise UserError(f"{key} needs a masked-LM head, which this student has not. Pass {key}=null.")

    def load_weights(self, plan: Plan, encoder: Encoder) -> None:
        if source := plan.start.checkpoint:
            load_weights(encoder.model, source, plan.tokenizer.size, new_head=plan.start.mode == "weights")
        encoder.pin_memory = self.recipe.train_loader.pin_memory

    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        objective = MatchLayers(encoder, checked_teacher(self.teacher, plan).encoder)
        say(f"teacher: {self.teacher}; the student's layers match its {', '.join(map(str, objective.taught_layers))}")
        return objective

    def probes(self, plan: Plan) -> list[ScheduledProbe]:
        return []
