"""What one key of a recipe means for another: inherited values, settings that conflict, and absent paths."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from bert_recipes.config.components import TASKS, added_components, task_component
from bert_recipes.config.mixing import check_corpora, check_mixing
from bert_recipes.config.overrides import DATASET_KEYS, check_overrides_take_effect
from bert_recipes.config.schema import FinetuningRecipe, LabelledRecipe, PretrainingRecipe, Recipe
from bert_recipes.console import notice
from bert_recipes.data.options import complete_loader
from bert_recipes.encoders.options import check_model_keys
from bert_recipes.errors import UserError
from bert_recipes.optim.options import Optimizer, Scheduler, complete_optimizer, complete_scheduler
from bert_recipes.options import TARGET, Component, as_list, updated
from bert_recipes.paths import (
    CHECKPOINTS,
    check_labelled_data,
    check_model,
    check_text,
    check_tokenizer,
    is_hub_id,
    lacks_model,
    no_such_load_path,
)
from bert_recipes.stores import is_remote

AnyRecipe = TypeVar("AnyRecipe", bound=Recipe)


def complete(recipe: Recipe) -> Recipe:
    """Returns the recipe with what its keys inherit from each other, and refuses keys that contradict."""
    _check_components(recipe)
    check_overrides_take_effect(recipe)
    recipe = _complete_run(recipe)
    _check_run(recipe)
    if isinstance(recipe, FinetuningRecipe):
        _check_finetuning(recipe)
    return _complete_pretraining(recipe) if isinstance(recipe, PretrainingRecipe) else recipe


def _check_components(recipe: Recipe) -> None:
    """Checks their names. Their options are checked when the run starts, since that takes importing them."""
    for key in ("task", "optimizer", "scheduler"):
        component = getattr(recipe, key)
        if isinstance(component, Component) and component.name and component._target_:
            raise UserError(f"{key} has both a name and a {TARGET}. Keep one of them.")
    added_components(recipe)


def _complete_run(recipe: Recipe) -> Recipe:
    task, optimizer, scheduler = task_component(recipe.task), recipe.optimizer, recipe.scheduler
    run_name = recipe.run_name or os.environ.get("COMPOSER_RUN_NAME", "bert")
    return replace(
        recipe,
        task=task.name if task.name and not task.others else recipe.task,
        run_name=run_name,
        global_eval_batch_size=recipe.global_eval_batch_size or recipe.global_train_batch_size,
        save_folder=_expand("save_folder", recipe.save_folder, run_name),
        load_path=_expand("load_path", recipe.load_path, run_name),
        optimizer=complete_optimizer(optimizer) if isinstance(optimizer, Optimizer) else optimizer,
        scheduler=complete_scheduler(scheduler, recipe.max_duration) if isinstance(scheduler, Scheduler) else scheduler,
    )


def _expand(key: str, path: str | None, run_name: str) -> str | None:
    if path is None:
        return None
    try:
        path = path.format(run_name=run_name, rank=0)
    except (KeyError, IndexError, ValueError):
        raise UserError(f"{key} is '{path}', but only {{run_name}} and {{rank}} can be filled in.") from None
    is_marked_local = key == "load_path" and path.startswith("./")  # Without the dot it could be a hub id.
    return path if is_remote(path) or is_marked_local else str(Path(path).expanduser())


def _check_run(recipe: Recipe) -> None:
    if recipe.save_overwrite and recipe.autoresume:
        notice("save_overwrite has no effect while autoresume is on. To start afresh, add autoresume=false.")
    if recipe.save_num_checkpoints_to_keep == 0 and recipe.save_folder and not is_remote(recipe.save_folder):
        raise UserError("save_num_checkpoints_to_keep=0 would delete each checkpoint. Use at least 1, or -1 for all.")
    if recipe.save_keep_every and not recipe.save_folder:
        raise UserError("save_keep_every has no effect without a save_folder. Set one, or leave it out.")
    for key in ("eval_interval", "save_interval", "console_log_interval"):
        if getattr(recipe, key).unit == "dur" and getattr(recipe, key).value > 1:
            raise UserError(f"{key} is {getattr(recipe, key)}, but must be at most 1dur, the whole run.")
    if "tok" in recipe.duration_units:
        notice("A duration in tok counts max_seq_len tokens for each sample, padding included, as the original did.")


def check_batches_divide(recipe: Recipe, ranks: int) -> None:
    size = recipe.global_train_batch_size
    if size % ranks:
        raise UserError(
            f"global_train_batch_size {size} does not divide among {ranks} ranks. "
            f"Use a multiple of {ranks}, such as global_train_batch_size={size - size % ranks + ranks}."
        )


def with_model_kind(recipe: AnyRecipe, kind: str) -> AnyRecipe:
    """Returns the recipe for this kind of model, without the keys that have no effect on it."""
    recipe = updated(recipe, {"model.name": kind})
    recipe = updated(recipe, dict.fromkeys(check_model_keys(recipe)))
    if not isinstance(recipe, PretrainingRecipe):
        return recipe
    if recipe.sentence_loss and recipe.algorithms.alibi:
        raise UserError("algorithms.alibi cuts sequences into pieces, which sentence_loss cannot read. Keep one.")
    keys = [key for key in ("causal_until", "sampled_softmax_until") if (span := getattr(recipe, key)) and span.value]
    if recipe.cooccurrence_embeddings:
        keys.append("cooccurrence_embeddings")
    if keys and kind != "mosaic_bert":
        overrides = " ".join(f"{key}=null" for key in keys)
        raise UserError(f"{keys[0]} needs model.name=mosaic_bert. For hf_bert, pass {overrides}.")
    return recipe


def _complete_pretraining(recipe: PretrainingRecipe) -> PretrainingRecipe:
    inherited = {name: getattr(recipe, key) for key, name in DATASET_KEYS.items()}
    for key in ("train_loader", "eval_loader"):
        if loader := getattr(recipe, key):
            recipe = updated(recipe, {key: complete_loader(key, loader, **inherited, shuffle_seed=recipe.seed)})
    check_mixing(recipe)
    if recipe.load_mode != "auto" and not recipe.load_path:
        raise UserError(f"load_mode is {recipe.load_mode}, which needs a checkpoint. Pass load_path=CHECKPOINT.")
    if recipe.model.name != "auto":  # Otherwise, this has to wait until the checkpoint has been read.
        recipe = with_model_kind(recipe, recipe.model.name)
    if recipe.device == "tpu":
        _check_tpu(recipe)
    return recipe


def _check_tpu(recipe: PretrainingRecipe) -> None:
    for key, is_set in {
        "algorithms.alibi": recipe.algorithms.alibi,
        "model.attention_backend": recipe.model.attention_backend in ("flash", "flex"),
        "model.compile": recipe.model.compile is True,
        "model.gradient_checkpointing": recipe.model.gradient_checkpointing,
        "precision": recipe.precision == "amp_fp16",
    }.items():
        if is_set:
            raise UserError(f"This value of {key} is not available with device=tpu. Leave it at its default.")


def _check_finetuning(recipe: FinetuningRecipe) -> None:
    """Checks all but the model's keys, which wait until the source has told its architecture."""
    if isinstance(recipe, LabelledRecipe):
        recipe.check()
    if recipe.test_file and not recipe.save_folder:
        raise UserError("test_file is scored on the best checkpoint, which needs a save_folder. Set one.")
    if recipe.device == "tpu":
        raise UserError("Fine-tuning does not run on a TPU. Pass device=cpu or device=gpu.")


def check_has_source(recipe: Recipe) -> None:
    """Refuses to begin fine-tuning on random weights, unless the recipe asks for them."""
    if isinstance(recipe, FinetuningRecipe) and not (recipe.load_path or recipe.random_init):
        raise UserError(
            "There is no model to fine-tune. Pass load_path= with a checkpoint, a run's folder, a model folder "
            "or a hub id. To train from random weights, pass random_init=true."
        )


def _may_resume(recipe: Recipe) -> bool:
    """Returns whether the run may have a checkpoint. It then needs no source, and at its end no probes."""
    folder = recipe.save_folder
    return bool(folder and (is_remote(folder) or any(Path(folder).glob(CHECKPOINTS))))


def check_recipe_paths(recipe: Recipe, needs_corpus: bool = True) -> None:
    """Checks the model, the tokenizer and the data that a run would open. A custom task may read its keys otherwise."""
    task = task_component(recipe.task)
    if task.name not in TASKS:
        return
    if not _may_resume(recipe):
        check_has_source(recipe)
        if (path := recipe.load_path) and not isinstance(recipe, PretrainingRecipe):
            check_model(path)
        elif path and not is_hub_id(path) and lacks_model(path):
            raise no_such_load_path(path)
        if isinstance(teacher := task.others.get("teacher"), str):
            check_model(teacher)
        reads_probes = needs_corpus or not isinstance(recipe, PretrainingRecipe)  # They may be where the corpus is.
        if reads_probes and (probes := recipe.probes):
            for name in as_list(probes.text):
                check_text(name)
            for name in filter(None, (probes.pairs, *(probes.probe or ()), probes.file)):
                check_labelled_data(name)
    check_tokenizer(recipe.tokenizer_name)
    if isinstance(recipe, PretrainingRecipe) and needs_corpus:
        check_corpora(recipe)
    if isinstance(recipe, FinetuningRecipe):
        for name in filter(None, (recipe.train_file, *as_list(recipe.eval_file), recipe.test_file)):
            check_labelled_data(name)
