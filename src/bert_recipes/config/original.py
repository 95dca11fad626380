"""Translates the keys and values of the original MosaicBERT's recipes, so that no other code knows of them."""

from typing import Any, Literal

from bert_recipes.config.overrides import load_path_replaces_checkpoint
from bert_recipes.config.validation import parse
from bert_recipes.console import notice
from bert_recipes.errors import UserError

_LOADERS = ("train_loader", "eval_loader")
_TOKENIZER_HOLDERS = ("model", *(f"{loader}.dataset" for loader in _LOADERS))
# The recipes that earlier releases stored have these keys too, always at their defaults.
TRANSLATED_KEYS = {
    "load_weights_only",
    "model.pretrained_checkpoint",
    *(f"{holder}.tokenizer_name" for holder in _TOKENIZER_HOLDERS),
    *(f"{loader}.name" for loader in _LOADERS),
}
_TWO_STARTS = "load_path and model.pretrained_checkpoint both name a start. Keep one of them."
_ORDER = "the sample order here is the same on any number of nodes, and shuffle_block_size sets how well it mixes"
_BOUNDARIES = "the original's BERT models did not read these document boundaries either"
_WITHOUT_EFFECT = {
    "algorithms.fused_layernorm": "Composer has dropped it, and mosaic_bert has low-precision LayerNorm built in",
    "callbacks.health_checker": "Composer has dropped it",
    "model.model_config.alibi_starting_size": "ALiBi follows the length of the input",
    "model.model_config.max_position_embedding": "it never had one; hf_bert's key is max_position_embeddings",
}
_WITHOUT_EFFECT_IN_DATASET = {
    "keep_raw": "Streaming has dropped it, and cache_limit bounds the cache",
    "num_canonical_nodes": _ORDER,
    "partition_algo": _ORDER,
    "shuffle_algo": _ORDER,
    "batching_method": "every batch holds the streams in their proportions",
    "sampling_granularity": "an epoch takes up each stream where the last one left it",
    "eos_token_id": _BOUNDARIES,
    "bos_token_id": _BOUNDARIES,
}
_RESPELT = {
    "precision": {"bf16": "amp_bf16", "fp16": "amp_fp16", "amp": "amp_fp16"},
    "device": {"cuda": "gpu"},
}


def _section(values: Any, key: str) -> dict[str, Any]:
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values if isinstance(values, dict) else {}


def _drop(section: dict[str, Any], name: str, key: str, reason: str) -> None:
    if name in section:
        del section[name]
        notice(f"{key} has no effect: {reason}.")


def _rename(section: dict[str, Any], prefix: str, old: str, new: str) -> None:
    if (value := section.pop(old, None)) is not None:
        if section.get(new) not in (None, value):
            raise UserError(f"{prefix}.{old} and {prefix}.{new} are the same setting, and differ. Keep only {new}.")
        section[new] = value
        notice(f"{prefix}.{old} is read as {new}.")


def translate(values: dict[str, Any], is_finetuning: bool, overridden: frozenset[str]) -> None:
    """Rewrites a recipe's values in place. A key that has no effect, or another name today, gets a notice."""
    if "task" not in values and "num_labels" in _section(values, "model"):
        raise UserError(
            "This recipe has model.num_labels, as the original's for sequence classification do. Those read their data "
            "with code of your own. Here, run `bert-recipes train classification load_path=MODEL train_file=FILE`, or "
            "start your recipe with `extends: classification`. The labels are counted from the file."
        )
    _translate_tokenizers(values)
    if is_finetuning:
        _translate_finetuning_start(values)
    else:
        _translate_pretraining_start(values, overridden)
    for key, reason in _WITHOUT_EFFECT.items():
        parent, name = key.rsplit(".", 1)
        _drop(_section(values, parent), name, key, reason)
    for loader in _LOADERS:
        parse(Literal["text"] | None, _section(values, loader).pop("name", None), f"{loader}.name")
        prefix = f"{loader}.dataset"
        dataset = _section(values, prefix)
        for name, reason in _WITHOUT_EFFECT_IN_DATASET.items():
            _drop(dataset, name, f"{prefix}.{name}", reason)
        if dataset.get("split", "") is None:  # A blank split is the folder's root.
            dataset["split"] = "."
        _rename(dataset, prefix, "samples_per_epoch", "epoch_size")
        for name, stream in _section(dataset, "streams").items():
            if isinstance(stream, dict):
                _drop(stream, "keep_raw", f"{prefix}.streams.{name}.keep_raw", _WITHOUT_EFFECT_IN_DATASET["keep_raw"])
                _rename(stream, f"{prefix}.streams.{name}", "choose", "samples")
    for key, spellings in _RESPELT.items():
        if (old := str(values.get(key)).lower()) in spellings:
            values[key] = spellings[old]
            notice(f"{key}={old} is read as {values[key]}.")


def _translate_tokenizers(values: dict[str, Any]) -> None:
    """Leaves the top-level `tokenizer_name` as the only one."""
    holders = {"": values, **{f"{key}.": _section(values, key) for key in _TOKENIZER_HOLDERS}}
    stated = {f"{prefix}tokenizer_name": holder.pop("tokenizer_name", None) for prefix, holder in holders.items()}
    named = {key: name for key, value in stated.items() if (name := parse(str | None, value, key))}
    if len(set(named.values())) > 1:
        listed = ", ".join(f"{key}={name}" for key, name in named.items())
        raise UserError(f"A run has one tokenizer, but the recipe names several: {listed}. Set tokenizer_name alone.")
    values["tokenizer_name"] = next(iter(named.values()), None)


def _pop_checkpoint(values: dict[str, Any]) -> str | None:
    stated = _section(values, "model").pop("pretrained_checkpoint", None)
    return parse(str | None, stated, "model.pretrained_checkpoint")


def _translate_pretraining_start(values: dict[str, Any], overridden: frozenset[str]) -> None:
    """Leaves `load_path` and `load_mode` as the only keys that say what to load."""
    causes = []
    if (checkpoint := _pop_checkpoint(values)) and values.get("load_path"):
        if not load_path_replaces_checkpoint(overridden):
            raise UserError(_TWO_STARTS)
        notice("load_path takes the place of the recipe's model.pretrained_checkpoint.")
    elif checkpoint:
        values["load_path"] = checkpoint
        causes.append("model.pretrained_checkpoint")
    if parse(bool | None, values.pop("load_weights_only", None), "load_weights_only"):
        causes.append("load_weights_only=true")
    if not causes:
        return
    if (mode := str(values.get("load_mode") or "auto").lower()) not in ("auto", "weights"):
        raise UserError(f"{causes[0]} conflicts with load_mode={mode}. Drop it, or pass load_mode=weights.")
    values["load_mode"] = "weights"


def _translate_finetuning_start(values: dict[str, Any]) -> None:
    """Leaves `load_path` as the only key that names weights."""
    model, checkpoint = _section(values, "model"), _pop_checkpoint(values)
    is_pretrained = parse(bool | None, model.pop("use_pretrained", None), "model.use_pretrained")
    if is_pretrained and not model.get("pretrained_model_name"):
        raise UserError("model.use_pretrained needs a model.pretrained_model_name. Or pass load_path=HUB_ID.")
    if values.get("load_path") and checkpoint:
        raise UserError(_TWO_STARTS)
    named = checkpoint or (model["pretrained_model_name"] if is_pretrained else None)
    values["load_path"] = values.get("load_path") or named
