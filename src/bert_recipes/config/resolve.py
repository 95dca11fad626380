"""What one key of a recipe means for another: inherited values, and settings that conflict."""

import os
from pathlib import Path
from typing import Any

from bert_recipes.config.components import added_components, task_component
from bert_recipes.config.durations import Duration
from bert_recipes.config.merging import LAMB_DECAY, LEAST_USUAL_LAMB_DECAY
from bert_recipes.config.parsing import TARGET
from bert_recipes.config.schema import Component, Optimizer, Recipe, Scheduler
from bert_recipes.console import notice
from bert_recipes.errors import UserError


def resolve_run(recipe: Recipe) -> None:
    """Fills in place what is inherited, and refuses what contradicts."""
    _check_components(recipe)
    recipe.run_name = recipe.run_name or os.environ.get("COMPOSER_RUN_NAME", "bert")
    recipe.global_eval_batch_size = recipe.global_eval_batch_size or recipe.global_train_batch_size
    recipe.save_folder = expand(recipe, "save_folder", recipe.save_folder)
    if recipe.save_overwrite and recipe.autoresume:
        notice("save_overwrite has no effect while autoresume is on. To start afresh, add autoresume=false.")
    if recipe.save_num_checkpoints_to_keep == 0 and "://" not in (recipe.save_folder or "://"):
        raise UserError("save_num_checkpoints_to_keep=0 would delete each checkpoint. Use at least 1, or -1 for all.")
    if isinstance(recipe.optimizer, Optimizer):
        _resolve_optimizer(recipe, recipe.optimizer)
    if isinstance(recipe.scheduler, Scheduler):
        _resolve_scheduler(recipe, recipe.scheduler)
    if recipe.save_keep_every and not recipe.save_folder:
        raise UserError("save_keep_every has no effect without a save_folder. Set one, or leave it out.")
    for key in ("eval_interval", "save_interval", "console_log_interval"):
        if getattr(recipe, key).unit == "dur" and getattr(recipe, key).value > 1:
            raise UserError(f"{key} is {getattr(recipe, key)}, but must be at most 1dur, the whole run.")
    if "tok" in recipe.duration_units:
        notice("A duration in tok counts max_seq_len tokens for each sample, padding included, as the original did.")


def _check_components(recipe: Recipe) -> None:
    """Checks their names. Their options are checked when the run starts, since that takes importing them."""
    for key in ("task", "optimizer", "scheduler"):
        component = getattr(recipe, key)
        if isinstance(component, Component) and component.name and component._target_:
            raise UserError(f"{key} has both a name and a {TARGET}. Keep one of them.")
    task = task_component(recipe.task)
    if task.name and not task.others:
        recipe.task = task.name
    added_components(recipe)


def _resolve_optimizer(recipe: Recipe, optimizer: Optimizer) -> None:
    fill(optimizer, decay_biases_and_norms=optimizer.name != "lamb")
    if optimizer.momentum is not None and optimizer.name != "muon":
        if "optimizer.momentum" in recipe.overridden:
            raise UserError(f"optimizer.momentum is Muon's. For {optimizer.name}, set optimizer.betas.")
        notice(f"optimizer.momentum is Muon's, and has no effect on {optimizer.name}.")


def resolve_weight_decay(recipe: Recipe, is_stated: bool) -> None:
    """LAMB's decay is on another scale than the other optimizers', so it has a default of its own."""
    optimizer = recipe.optimizer
    if not isinstance(optimizer, Optimizer) or optimizer.name != "lamb":
        return
    if not is_stated:
        optimizer.weight_decay = LAMB_DECAY
    elif not optimizer.weight_decay:
        notice("With no weight decay, NVIDIA's LAMB applies no trust ratio, and is Adam.")
    elif optimizer.weight_decay < LEAST_USUAL_LAMB_DECAY:
        notice(f"optimizer.weight_decay={optimizer.weight_decay:g} is next to nothing on LAMB's scale.")


def _resolve_scheduler(recipe: Recipe, scheduler: Scheduler) -> None:
    if scheduler.name == "constant_with_warmup" and scheduler.alpha_f:
        notice("scheduler.alpha_f has no effect: constant_with_warmup does not decay.")
    if scheduler.name == "polynomial_with_warmup":
        fill(scheduler, power=0.5)
    if scheduler.name == "warmup_stable_decay":
        fill(scheduler, t_decay=Duration.parse("0.1dur"))
    applies = {
        "power": scheduler.name in ("polynomial_with_warmup", "warmup_stable_decay"),
        "t_decay": scheduler.name == "warmup_stable_decay",
        "decay_from_start": scheduler.name not in ("constant_with_warmup", "warmup_stable_decay"),
    }
    for key in applies:
        if getattr(scheduler, key) and not applies[key]:
            raise UserError(f"scheduler.{key} has no effect on {scheduler.name}. Pass scheduler.{key}=null.")
    unit = "ba" if recipe.max_duration.unit == "sec" else recipe.max_duration.unit  # A time becomes a number of steps.
    if scheduler.t_decay and scheduler.t_decay.unit not in ("dur", unit):
        raise UserError(f"scheduler.t_decay must be in dur, or in {unit} as max_duration is.")


def check_batches_divide(recipe: Recipe, ranks: int) -> None:
    size = recipe.global_train_batch_size
    if size % ranks:
        raise UserError(
            f"global_train_batch_size {size} does not divide among {ranks} ranks. "
            f"Use a multiple of {ranks}, such as global_train_batch_size={size - size % ranks + ranks}."
        )


def fill(section: Any, **defaults: Any) -> None:
    for name, value in defaults.items():
        if getattr(section, name) is None:
            setattr(section, name, value)


def resolve_tokenizer(recipe: Recipe) -> None:
    holders: dict[str, Any] = {"": recipe, "model.": recipe.model}
    for key in ("train_loader", "eval_loader"):
        if loader := getattr(recipe, key, None):
            holders[f"{key}.dataset."] = loader.dataset
    named = {f"{prefix}tokenizer_name": part.tokenizer_name for prefix, part in holders.items() if part.tokenizer_name}
    if len(set(named.values())) > 1:
        listed = ", ".join(f"{key}={name}" for key, name in named.items())
        raise UserError(f"A run has one tokenizer, but the recipe names several: {listed}. Set tokenizer_name alone.")
    for part in holders.values():
        part.tokenizer_name = None
    recipe.tokenizer_name = next(iter(named.values()), None)


def expand(recipe: Recipe, key: str, path: str | None) -> str | None:
    if path is None:
        return None
    try:
        path = path.format(run_name=recipe.run_name, rank=0)
    except (KeyError, IndexError, ValueError):
        raise UserError(f"{key} is '{path}', but only {{run_name}} and {{rank}} can be filled in.") from None
    is_marked_local = key == "load_path" and path.startswith("./")  # Without the dot it could be a hub id.
    return path if "://" in path or is_marked_local else str(Path(path).expanduser())
