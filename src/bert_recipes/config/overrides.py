"""Every case in which a key means more when it is typed on the command line than when a recipe file has it.

A general recipe is often pointed at a model that it was not written for. Its file then gives way, and a typed key does
not. Nothing else reads `Recipe.overridden` to decide how a run goes.
"""

from bert_recipes.config.schema import PretrainingRecipe, Recipe
from bert_recipes.console import notice
from bert_recipes.data.options import relative_path
from bert_recipes.errors import UserError
from bert_recipes.optim.options import Optimizer

# Top-level keys, and the key of a dataset that each stands for.
DATASET_KEYS = {
    "data_local": "local",
    "data_remote": "remote",
    "max_seq_len": "max_seq_len",
    "mlm_probability": "mlm_probability",
    "whole_word_masking": "whole_word_masking",
}


def check_overrides_take_effect(recipe: Recipe) -> None:
    """Refuses an override that another key of the recipe would make void."""
    optimizer = recipe.optimizer
    has_idle_momentum = isinstance(optimizer, Optimizer) and optimizer.momentum is not None and optimizer.name != "muon"
    if has_idle_momentum and "optimizer.momentum" in recipe.overridden:
        raise UserError(
            f"optimizer.momentum is Muon's. For {optimizer.name}, set optimizer.betas, or pass optimizer.name=muon."
        )
    if not isinstance(recipe, PretrainingRecipe):
        return
    for key, name in DATASET_KEYS.items():
        inner, pinned = f"train_loader.dataset.{name}", getattr(recipe.train_loader.dataset, name)
        if key in recipe.overridden and inner not in recipe.overridden and pinned not in (None, getattr(recipe, key)):
            raise UserError(
                f"{key}={getattr(recipe, key)} would not reach training, as the recipe sets {inner} to {pinned}. "
                f"Override {inner} too, or remove it from the recipe."
            )
    streams = recipe.train_loader.dataset.streams
    outside = [name for name, s in streams.items() if s.remote or not relative_path(s.local, recipe.data_local)]
    for key, name in (("data_local", "local"), ("data_remote", "remote")):
        if key in recipe.overridden and (unmoved := [s for s in outside if getattr(streams[s], name)]):
            notice(f"{key} does not apply to the training streams that set their own {name}: {', '.join(unmoved)}.")


def load_path_replaces_checkpoint(overridden: frozenset[str]) -> bool:
    """Returns whether a typed `load_path` takes the place of a file's `model.pretrained_checkpoint`."""
    return "load_path" in overridden and "model.pretrained_checkpoint" not in overridden


def insists_on_architecture(recipe: Recipe, key: str) -> bool:
    """Returns whether a key must hold against a checkpoint's. A file gives way only to a typed `load_path`."""
    return key in recipe.overridden or "load_path" not in recipe.overridden


def is_written_for_later_phase(recipe: Recipe) -> bool:
    """Returns whether the file itself is for a new phase, so that its windows and bases are meant to take effect."""
    return getattr(recipe, "load_mode", None) == "new_phase" and "load_mode" not in recipe.overridden


def insists_on_causal_stage(recipe: Recipe) -> bool:
    """Returns whether weights that are trained already get a causal stage."""
    return "causal_until" in recipe.overridden


def insists_on_model_kind(recipe: Recipe) -> bool:
    """Returns whether fine-tuning keeps `model.name`, and does not take its source's kind."""
    return "model.name" in recipe.overridden and recipe.model.name != "auto"


def insists_on_rate(recipe: Recipe) -> bool:
    """Returns whether a learning rate that looks too low for the source goes without a warning."""
    return "optimizer.lr" in recipe.overridden


def insists_on_length(recipe: Recipe) -> bool:
    """Returns whether a `max_seq_len` that differs from an embedder's own goes without a notice."""
    return "max_seq_len" in recipe.overridden
