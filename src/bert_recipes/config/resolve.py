"""What one key of a recipe means for another: inherited values, and settings that conflict."""

import dataclasses
import difflib
import os
from pathlib import Path
from typing import Any

from bert_recipes.config.durations import Duration
from bert_recipes.config.parsing import all_keys, unknown_key
from bert_recipes.config.schema import Dataset, Loader, ModelConfig, PretrainingRecipe, Recipe, Source
from bert_recipes.console import notice
from bert_recipes.errors import UserError

EVAL_MASK_RATE = 0.15  # Fixed, so that validation losses compare across recipes.
# Top-level keys, and the key of a dataset that each stands for.
_SHARED = {
    "data_local": "local",
    "data_remote": "remote",
    "max_seq_len": "max_seq_len",
    "mlm_probability": "mlm_probability",
    "whole_word_masking": "whole_word_masking",
}


def resolve(recipe: PretrainingRecipe) -> None:
    """Fills in place what is inherited, and refuses what contradicts."""
    resolve_run(recipe)
    _check_overrides_arrive(recipe)
    _resolve_loader(recipe, "train_loader", recipe.train_loader)
    if recipe.eval_loader:
        _resolve_loader(recipe, "eval_loader", recipe.eval_loader)
    resolve_tokenizer(recipe)
    _resolve_loading(recipe)
    resolve_model(recipe)
    if recipe.device == "tpu":
        _check_tpu(recipe)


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


def resolve_run(recipe: Recipe) -> None:
    recipe.run_name = recipe.run_name or os.environ.get("COMPOSER_RUN_NAME", "bert")
    recipe.global_eval_batch_size = recipe.global_eval_batch_size or recipe.global_train_batch_size
    recipe.save_folder = expand(recipe, "save_folder", recipe.save_folder)
    if recipe.save_overwrite and recipe.autoresume:
        notice("save_overwrite has no effect while autoresume is on. To start afresh, add autoresume=false.")
    if recipe.save_num_checkpoints_to_keep == 0 and "://" not in (recipe.save_folder or "://"):
        raise UserError("save_num_checkpoints_to_keep=0 would delete each checkpoint. Use at least 1, or -1 for all.")
    _resolve_optimizer(recipe)
    _resolve_scheduler(recipe)
    for key in ("eval_interval", "save_interval", "console_log_interval"):
        if getattr(recipe, key).unit == "dur" and getattr(recipe, key).value > 1:
            raise UserError(f"{key} is {getattr(recipe, key)}, but must be at most 1dur, the whole run.")
    if "tok" in (recipe.max_duration.unit, recipe.scheduler.t_warmup.unit):
        notice("A duration in tok counts max_seq_len tokens for each sample, padding included, as the original did.")


def _resolve_optimizer(recipe: Recipe) -> None:
    optimizer = recipe.optimizer
    _fill(optimizer, decay_biases_and_norms=optimizer.name != "lamb")
    if optimizer.name != "lamb":
        return
    if 0 < optimizer.weight_decay < 1e-4 and "optimizer.weight_decay" not in recipe.overridden:
        notice(f"optimizer.weight_decay={optimizer.weight_decay:g} is on decoupled_adamw's scale, so LAMB takes 0.01.")
        optimizer.weight_decay = 0.01
    if not optimizer.weight_decay:
        notice("With no weight decay, NVIDIA's LAMB applies no trust ratio, and is Adam.")


def _resolve_scheduler(recipe: Recipe) -> None:
    scheduler = recipe.scheduler
    if scheduler.name == "constant_with_warmup" and scheduler.alpha_f:
        notice("scheduler.alpha_f has no effect: constant_with_warmup does not decay.")
    if scheduler.name == "polynomial_with_warmup":
        _fill(scheduler, power=0.5)
    if scheduler.name == "warmup_stable_decay":
        _fill(scheduler, t_decay=Duration.parse("0.1dur"))
    applies = {
        "power": scheduler.name in ("polynomial_with_warmup", "warmup_stable_decay"),
        "t_decay": scheduler.name == "warmup_stable_decay",
        "decay_from_start": scheduler.name not in ("constant_with_warmup", "warmup_stable_decay"),
    }
    for key in (key for key in applies if getattr(scheduler, key) and not applies[key]):
        raise UserError(f"scheduler.{key} has no effect on {scheduler.name}. Pass scheduler.{key}=null.")
    if scheduler.t_decay and scheduler.t_decay.unit not in ("dur", recipe.max_duration.unit):
        raise UserError(f"scheduler.t_decay must be in dur, or in {recipe.max_duration.unit} as max_duration is.")


def check_batches_divide(recipe: Recipe, ranks: int) -> None:
    size = recipe.global_train_batch_size
    if size % ranks:
        raise UserError(
            f"global_train_batch_size {size} does not divide among {ranks} ranks. "
            f"Use a multiple of {ranks}, such as global_train_batch_size={size - size % ranks + ranks}."
        )


def _check_overrides_arrive(recipe: PretrainingRecipe) -> None:
    for key, name in _SHARED.items():
        inner, pinned = f"train_loader.dataset.{name}", getattr(recipe.train_loader.dataset, name)
        if key in recipe.overridden and inner not in recipe.overridden and pinned not in (None, getattr(recipe, key)):
            raise UserError(
                f"{key}={getattr(recipe, key)} would not reach training, as the recipe sets {inner} to {pinned}. "
                f"Override {inner} too, or remove it from the recipe."
            )
    streams = recipe.train_loader.dataset.streams
    inside = [name for name, stream in streams.items() if not stream.remote and _below(stream.local, recipe.data_local)]
    for key, name in (("data_local", "local"), ("data_remote", "remote")):
        if key in recipe.overridden and (own := [s for s in streams if getattr(streams[s], name) and s not in inside]):
            notice(f"{key} does not apply to the training streams that set their own {name}: {', '.join(own)}.")


def _below(path: str | None, root: str | None) -> str | None:
    """The way from `root` down to `path`, if there is one."""
    return Path(path).relative_to(root).as_posix() if path and root and Path(root) in Path(path).parents else None


def _fill(section: Any, **defaults: Any) -> None:
    for name, value in defaults.items():
        if getattr(section, name) is None:
            setattr(section, name, value)


def _resolve_loader(recipe: PretrainingRecipe, key: str, loader: Loader) -> None:
    training = key == "train_loader"
    dataset = loader.dataset
    _fill(loader, drop_last=training)
    if not training:
        _fill(dataset, mlm_probability=EVAL_MASK_RATE, whole_word_masking=False, shuffle_seed=0)
    _fill(dataset, **{name: getattr(recipe, top) for top, name in _SHARED.items()})
    _fill(dataset, split="train" if training else "val", shuffle=training, shuffle_seed=recipe.seed)
    for name, stream in dataset.streams.items():
        if stream.remote and not stream.local and dataset.local:  # Two remotes cannot share one cache.
            stream.local = str(Path(dataset.local) / name)
        if dataset.remote and (way := _below(stream.local, dataset.local)):
            _fill(stream, remote=f"{dataset.remote.rstrip('/')}/{way}")
        _fill(stream, **{field.name: getattr(dataset, field.name) for field in dataclasses.fields(Source)})
    for source in dataset.sources:
        if not (source.local or source.remote):
            raise UserError(f"{key} has no data. Set data_local=DIR, or data_remote=URL.")
    _check_weights(f"{key}.dataset", dataset)


def _check_weights(key: str, dataset: Dataset) -> None:
    kinds = set()
    for name, stream in dataset.streams.items():
        weights = [kind for kind in ("proportion", "repeat", "samples") if getattr(stream, kind) is not None]
        if len(weights) > 1:
            raise UserError(f"{key}.streams.{name} sets {' and '.join(weights)}. Keep one of them.")
        kinds.add(weights[0] if weights else None)
    if "proportion" in kinds and len(kinds) > 1:
        raise UserError(f"In {key}.streams, only some streams have a proportion. Give one to all or to none.")
    if dataset.epoch_size and kinds & {"repeat", "samples"}:
        raise UserError(f"{key}.epoch_size conflicts with repeat and samples, which fix the size. Use proportion.")
    if dataset.streams and all(0 in (s.proportion, s.repeat, s.samples) for s in dataset.streams.values()):
        raise UserError(f"In {key}.streams, every weight is 0. Raise at least one.")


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


def _resolve_loading(recipe: PretrainingRecipe) -> None:
    """Leaves `load_path` and `load_mode` as the only keys that say what to load."""
    model = recipe.model
    if model.pretrained_checkpoint and recipe.load_path:
        if "load_path" not in recipe.overridden or "model.pretrained_checkpoint" in recipe.overridden:
            raise UserError("load_path and model.pretrained_checkpoint both name a start. Keep one of them.")
        notice("load_path takes the place of the recipe's model.pretrained_checkpoint.")
    elif model.pretrained_checkpoint:
        recipe.load_path = model.pretrained_checkpoint
        _require_weights_mode(recipe, "model.pretrained_checkpoint")
    if recipe.load_weights_only:
        _require_weights_mode(recipe, "load_weights_only=true")
    model.pretrained_checkpoint, recipe.load_weights_only = None, False
    if recipe.load_mode != "auto" and not recipe.load_path:
        raise UserError(f"load_mode is {recipe.load_mode}, which needs a checkpoint. Pass load_path=CHECKPOINT.")
    recipe.load_path = expand(recipe, "load_path", recipe.load_path)


def _require_weights_mode(recipe: PretrainingRecipe, cause: str) -> None:
    if recipe.load_mode not in ("auto", "weights"):
        raise UserError(f"{cause} conflicts with load_mode={recipe.load_mode}. Drop it, or pass load_mode=weights.")
    recipe.load_mode = "weights"


def resolve_model(recipe: Recipe) -> None:
    model, algorithms = recipe.model, recipe.algorithms
    # Other architectures' keys are checked later, against transformers. A slip in a common key need not wait for that.
    is_open = model.name == "hf_bert" and (model.model_type or model.pretrained_model_name or recipe.load_path)
    for name in model.model_config.others:
        if not is_open or difflib.get_close_matches(name, [*all_keys(ModelConfig)], cutoff=0.92):
            raise unknown_key(ModelConfig, name, "model.model_config.")
    if model.name != "hf_bert" and model.model_type:
        raise UserError("model.model_type is for transformers' architectures. Add model.name=hf_bert, or leave it out.")
    if model.name != "hf_bert" and not model.sparse_head:
        notice("model.sparse_head=false has no effect: mosaic_bert's head always runs on masked positions only.")
    if model.use_pretrained and (model.name != "hf_bert" or not model.pretrained_model_name):
        raise UserError(
            "model.use_pretrained needs model.name=hf_bert and a model.pretrained_model_name. "
            "To start mosaic_bert from weights, pass load_path=CHECKPOINT load_mode=weights."
        )
    if model.name == "hf_bert":
        for name, unavailable in (("attention_backend", ("flash", "flex")), ("compile", (True,))):
            if (value := getattr(model, name)) in unavailable:
                raise UserError(f"model.{name}={value} is unavailable for hf_bert. Use auto, or mosaic_bert.")
        if algorithms.alibi:
            pieces = 1 / algorithms.alibi.train_sequence_length_scaling
            if abs(pieces - round(pieces)) > 1e-6:
                raise UserError("algorithms.alibi.train_sequence_length_scaling must be 1, 0.5, 0.25 or another 1/n.")
        return
    for name in ("alibi", "gated_linear_units", "low_precision_layernorm"):
        if getattr(algorithms, name):
            notice(f"algorithms.{name} has no effect: mosaic_bert has it built in.")
            setattr(algorithms, name, None)
    for name in ("max_position_embeddings", "position_embedding_type"):
        if getattr(model.model_config, name):
            notice(f"model.model_config.{name} has no effect: mosaic_bert has no position table.")
            setattr(model.model_config, name, None)
