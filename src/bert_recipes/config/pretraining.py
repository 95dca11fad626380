"""What one key of a pre-training recipe means for another."""

import dataclasses
from pathlib import Path
from typing import Literal

from bert_recipes.config.model import resolve_model
from bert_recipes.config.resolve import expand, fill, resolve_tokenizer
from bert_recipes.config.schema import Dataset, Loader, PretrainingRecipe, Source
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


def resolve_pretraining(recipe: PretrainingRecipe) -> None:
    """Fills in place what is inherited, and refuses what contradicts."""
    _check_overrides_arrive(recipe)
    _resolve_loader(recipe, "train_loader", recipe.train_loader)
    if recipe.eval_loader:
        _resolve_loader(recipe, "eval_loader", recipe.eval_loader)
    resolve_tokenizer(recipe)
    _resolve_loading(recipe)
    if recipe.model.name != "auto":  # Otherwise, it has to wait until the checkpoint has been read.
        resolve_pretrained_model(recipe)
    if recipe.device == "tpu":
        _check_tpu(recipe)


def resolve_pretrained_model(
    recipe: PretrainingRecipe, stored_kind: Literal["mosaic_bert", "hf_bert"] | None = None
) -> None:
    resolve_model(recipe, stored_kind)
    if recipe.sentence_loss and recipe.algorithms.alibi:
        raise UserError("algorithms.alibi cuts sequences into pieces, which sentence_loss cannot read. Keep one.")
    keys = [key for key in ("causal_until", "sampled_softmax_until") if (span := getattr(recipe, key)) and span.value]
    if recipe.cooccurrence_embeddings:
        keys.append("cooccurrence_embeddings")
    if keys and recipe.model.name != "mosaic_bert":
        overrides = " ".join(f"{key}=null" for key in keys)
        raise UserError(f"{keys[0]} needs model.name=mosaic_bert. For hf_bert, pass {overrides}.")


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
    """Returns `path` relative to `root`, if it is inside it."""
    return Path(path).relative_to(root).as_posix() if path and root and Path(root) in Path(path).parents else None


def _resolve_loader(recipe: PretrainingRecipe, key: str, loader: Loader) -> None:
    training = key == "train_loader"
    dataset = loader.dataset
    fill(loader, drop_last=training)
    if not training:
        fill(dataset, mlm_probability=EVAL_MASK_RATE, whole_word_masking=False, shuffle_seed=0)
    fill(dataset, **{name: getattr(recipe, top) for top, name in _SHARED.items()})
    fill(dataset, split="train" if training else "val", shuffle=training, shuffle_seed=recipe.seed)
    for name, stream in dataset.streams.items():
        if stream.remote and not stream.local and dataset.local:  # Two remotes cannot share one cache.
            stream.local = str(Path(dataset.local) / name)
        if dataset.remote and (way := _below(stream.local, dataset.local)):
            fill(stream, remote=f"{dataset.remote.rstrip('/')}/{way}")
        fill(stream, **{field.name: getattr(dataset, field.name) for field in dataclasses.fields(Source)})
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
