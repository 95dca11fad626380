"""The attention kernel and the compiled blocks, each tried out before training depends on it."""

import dataclasses

from bert_recipes import distributed
from bert_recipes.config.schema import Recipe
from bert_recipes.console import notice, say
from bert_recipes.data.loader import BatchLoader
from bert_recipes.errors import UserError
from bert_recipes.training.hardware.compiling import compile_and_check
from bert_recipes.training.hardware.device import Hardware
from bert_recipes.training.objective import Objective


def compile_blocks(
    recipe: Recipe, hardware: Hardware, objective: Objective, loader: BatchLoader, microbatch: int
) -> None:
    """Must be called after the microbatch is settled, since each trial size would be compiled too."""
    wanted = recipe.model.compile
    if wanted is False or not objective.encoder.can_compile or (wanted == "auto" and hardware.device.type != "cuda"):
        return
    say("compile: compiling the blocks, which takes a minute or two")
    request = dataclasses.replace(next(loader.requests()), predownload=())  # No thread may be running at a fork.
    lengths = loader.dataset.batch(request).split(microbatch)[0].lengths
    own_problem = compile_and_check(objective.encoder, hardware.dtype, lengths or [2])
    if problem := next(filter(None, distributed.all_gather(own_problem)), None):  # All ranks take one verdict.
        objective.encoder.set_compiled(False)
        if wanted != "auto":
            raise UserError(f"{problem}. Pass model.compile=false.")
        notice(f"{problem}, so they run uncompiled, and slower.")
