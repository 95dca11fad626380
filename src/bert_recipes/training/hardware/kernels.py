"""The attention kernel and the compiled blocks, each tried out before training depends on it."""

import dataclasses

from transformers import PretrainedConfig

from bert_recipes.config.schema import Recipe
from bert_recipes.console import notice, say
from bert_recipes.data.loader import BatchLoader
from bert_recipes.errors import UserError
from bert_recipes.model.backends import Workload, verified_backend
from bert_recipes.training.encoders import baseline_attention
from bert_recipes.training.hardware.compiling import compile_and_check
from bert_recipes.training.hardware.device import Hardware
from bert_recipes.training.objective import Objective


def choose_attention(recipe: Recipe, hardware: Hardware, config: PretrainedConfig) -> None:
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


def compile_blocks(
    recipe: Recipe, hardware: Hardware, objective: Objective, loader: BatchLoader, microbatch: int
) -> None:
    """Comes after the microbatch is settled, since each trial size would be compiled too."""
    wanted = recipe.model.compile
    if wanted is False or recipe.model.name != "mosaic_bert" or (wanted == "auto" and hardware.device.type != "cuda"):
        return
    say("compile: compiling the blocks, which takes a minute or two")
    request = dataclasses.replace(next(loader.requests()), predownload=())  # No thread may be running at a fork.
    lengths = loader.dataset.batch(request).split(microbatch)[0].lengths
    if problem := compile_and_check(objective.model, hardware.dtype, lengths or [2]):
        if wanted != "auto":
            raise UserError(f"{problem}. Pass model.compile=false.")
        notice(f"{problem}, so they run uncompiled, and slower.")
