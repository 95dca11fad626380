"""The attention kernel and the compiled blocks, each tried out before training depends on it."""

import dataclasses

import torch
from composer.core import get_precision_context
from transformers import PretrainedConfig

from bert_recipes.config.schema import Run
from bert_recipes.console import notice, say
from bert_recipes.data.loader import BatchLoader
from bert_recipes.data.masking import Batch
from bert_recipes.errors import UserError, first_line
from bert_recipes.model.backends import Workload, verified_backend
from bert_recipes.training.encoders import baseline_attention
from bert_recipes.training.hardware import Hardware
from bert_recipes.training.objective import Objective, trial_step

_COMPILED_TOLERANCE = 0.15  # Of a gradient's norm. Rounding in bf16 stays below it, and a wrong mask does not.
_LOSS_SCALE = 1024  # Keeps fp16 gradients from underflowing.


def choose_attention(recipe: Run, hardware: Hardware, config: PretrainedConfig) -> None:
    """Puts the choice into `config`."""
    if recipe.model.name == "hf_bert":
        backend, reason = baseline_attention(recipe, config)
    elif hardware.xla_cores:
        backend, reason = "sdpa", "on the padded grid, whose shape is fixed"
    else:
        heads, dropout = config.num_attention_heads, config.attention_probs_dropout_prob
        work = Workload(hardware.device, hardware.dtype, heads, config.hidden_size // heads, dropout)
        try:
            backend, reason = verified_backend(recipe.model.attention_backend, work, notice)
        except ValueError as error:
            raise UserError(f"{error} Try another model.attention_backend, or auto.") from None
        if backend == "flex" and hardware.device.type == "cpu" and recipe.device_train_microbatch_size == "auto":
            raise UserError(
                "On a CPU, flex serves only for tests, and its memory use cannot be foreseen. "
                "Pass model.attention_backend=auto, or a small device_train_microbatch_size."
            )
        config.attention_backend = backend
    say(f"attention: {backend} ({reason})")


def _gradients(objective: Objective, precision: str, batch: Batch) -> list[torch.Tensor]:
    """Of each weight matrix, without dropout. An untrained model's loss would be the same for almost any mistake."""
    objective.eval()
    try:
        with get_precision_context(precision):
            loss = objective(batch) * _LOSS_SCALE
        return list(torch.autograd.grad(loss, [p for p in objective.parameters() if p.ndim == 2]))
    finally:
        objective.train()


def compile_blocks(recipe: Run, hardware: Hardware, objective: Objective, loader: BatchLoader, microbatch: int) -> None:
    """Comes after the microbatch is settled, since each trial size would be compiled too."""
    wanted = recipe.model.compile
    if wanted is False or recipe.model.name != "mosaic_bert" or (wanted == "auto" and hardware.device.type != "cuda"):
        return
    say("compile: compiling the blocks, which takes a minute or two")
    request = dataclasses.replace(next(loader.requests()), predownload=())  # No thread may be running at a fork.
    batch = loader.dataset.batch(request).split(microbatch)[0]
    few = batch.split(4)[0]
    expected = _gradients(objective, hardware.precision, few)
    try:
        objective.model._compile_blocks(True)
        trial_step(objective, hardware.precision, batch)
        pairs = zip(_gradients(objective, hardware.precision, few), expected, strict=True)
        if all((ours - plain).norm() <= _COMPILED_TOLERANCE * plain.norm() for ours, plain in pairs):
            return
        problem = "The compiled blocks give other gradients than the plain ones"
    except Exception as error:  # The compiler and its tool chain fail in ways of their own.
        problem = f"The blocks cannot be compiled ({first_line(error)})"
    if wanted != "auto":
        raise UserError(f"{problem}. Pass model.compile=false.")
    notice(f"{problem}, so they run uncompiled, and slower.")
    objective.model._compile_blocks(False)
