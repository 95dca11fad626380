"""`task: distillation`: a student learns from a teacher, on masked shards.

The student matches the teacher's distribution over each masked token (Hinton et al., 2015). A teacher without a
masked-LM head has none, so the student matches its final states instead, through a learned projection.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bert_recipes.checkpoints.metadata import read_metadata, write_metadata
from bert_recipes.console import say
from bert_recipes.data.batch import Batch
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.loading import Trained, restore
from bert_recipes.encoders.swaps import adapt_command, check_before_use
from bert_recipes.errors import UserError
from bert_recipes.evaluation.evaluate import prepare_for_scoring
from bert_recipes.options import Positive, Share
from bert_recipes.tasks.mlm import MaskedLM, MaskedLMObjective
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Plan

_USUAL_TEMPERATURE = 2.0


class _Taught(MaskedLMObjective):
    """The evaluation stays that of masked-LM, so that its loss compares with any other run's."""

    frozen: ClassVar = ("teacher",)
    unsaved: ClassVar = ("teacher",)

    def __init__(self, encoder: Encoder, teacher: Encoder, teacher_weight: float) -> None:
        super().__init__(encoder)
        self.teacher = teacher
        self.teacher_weight = teacher_weight

    def blend(self, imitation: Tensor, masked_lm: Tensor) -> Tensor:
        return self.teacher_weight * imitation + (1 - self.teacher_weight) * masked_lm


class MatchPredictions(_Taught):
    def __init__(self, encoder: Encoder, teacher: Encoder, weight: float, temperature: float, tokens: int) -> None:
        super().__init__(encoder, teacher, weight)
        self.temperature = temperature
        self.tokens = tokens  # Either model's table may have further rows, as padding.

    def _softened(self, logits: Tensor) -> Tensor:
        return (logits[:, : self.tokens].float() / self.temperature).log_softmax(1)

    def loss(self, batch: Batch) -> Tensor:
        losses = []
        with torch.no_grad():
            taught = [*self.teacher.masked_lm_logits(batch)]
        for (logits, targets), wanted in zip(self._logits_and_targets(batch), taught, strict=True):
            divergence = F.kl_div(self._softened(logits), self._softened(wanted), reduction="sum", log_target=True)
            # The factor keeps the size of the gradient the same at any temperature.
            imitation = self.temperature**2 * divergence
            losses.append(self.blend(imitation, F.cross_entropy(logits.float(), targets, reduction="sum")))
        return torch.stack(losses).sum() / max(batch.target_count, 1)


class MatchStates(_Taught):
    def __init__(self, encoder: Encoder, teacher: Encoder, weight: float) -> None:
        super().__init__(encoder, teacher, weight)
        self.projection = nn.Linear(encoder.config.hidden_size, teacher.config.hidden_size)

    def loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            wanted = self.teacher.states(batch).float()
        distances = 1 - F.cosine_similarity(self.projection(self.encoder.states(batch)).float(), wanted)
        return self.blend(distances.sum() / max(batch.target_count, 1), super().loss(batch))


def checked_teacher(name: str, plan: Plan) -> Trained:
    teacher = restore(name)
    if teacher.tokenizer is None:
        raise UserError(
            f"The teacher {name} has no tokenizer. "
            f"Add its own with `bert-recipes export {name} FOLDER --tokenizer ITS_OWN`, and name FOLDER."
        )
    if teacher.tokenizer.fingerprint != plan.tokenizer.fingerprint:
        raise UserError(
            f"The teacher {name} has another tokenizer than the student, {plan.tokenizer.name}. "
            f"Use the teacher's for the shards and the student, or move it with {adapt_command(name)}."
        )
    check_before_use(teacher.encoder, teacher.tokenizer, teacher.source)
    if (limit := teacher.longest_input) and limit < plan.recipe.training_length:
        raise UserError(
            f"max_seq_len is {plan.recipe.training_length}, but the teacher takes {limit} tokens. Lower it."
        )
    # Checkpoints do not hold the teacher, so their config says which one it was.
    write_metadata(plan.config, {**read_metadata(plan.config), "teacher": teacher.source.identity})
    return prepare_for_scoring(name, teacher).trained


@dataclass(eq=False)
class Distillation(MaskedLM):
    teacher: str
    temperature: Positive | None = None
    teacher_weight: Share = 0.5  # The rest of the loss is masked-LM's.

    def check_recipe(self) -> None:
        if self.recipe.causal_until and self.recipe.causal_until.value:
            raise UserError("A teacher sees the whole text, so it cannot teach a causal stage. Pass causal_until=null.")
        if not self.teacher_weight:
            raise UserError("With task.teacher_weight=0, the teacher has no effect. Raise it, or use task: mlm.")

    def objective(self, plan: Plan, encoder: Encoder) -> Objective:
        teacher = checked_teacher(self.teacher, plan)
        predicts = teacher.head.name == "fill-mask"
        what = "predictions" if predicts else "final states, as it has no masked-LM head"
        say(f"teacher: {self.teacher}, {teacher.model.num_parameters():,} parameters; the student matches its {what}")
        if predicts:
            temperature = self.temperature or _USUAL_TEMPERATURE
            return MatchPredictions(encoder, teacher.encoder, self.teacher_weight, temperature, plan.tokenizer.size)
        if self.temperature:
            raise UserError("task.temperature has no effect on a teacher without a masked-LM head. Leave it out.")
        return MatchStates(encoder, teacher.encoder, self.teacher_weight)
