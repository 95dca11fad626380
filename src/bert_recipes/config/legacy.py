"""Keys and values of the original MosaicBERT recipe that today's stack spells otherwise or does without."""

from typing import Any

from bert_recipes.console import notice
from bert_recipes.errors import UserError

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


def default_task(values: dict[str, Any]) -> str:
    """A recipe without the key pre-trains, as the original's do. A blank `task:` has always meant classification."""
    return "classification" if "task" in values else "mlm"


def modernise(values: dict[str, Any]) -> None:
    """Rewrites a recipe in place, with a notice for each change."""
    if "task" not in values and "num_labels" in _section(values, "model"):
        raise UserError(
            "This recipe has model.num_labels, as the original's for sequence classification do. Those read their data "
            "with code of your own. Here, run `bert-recipes train classification load_path=MODEL train_file=FILE`, or "
            "start your recipe with `extends: classification`. The labels are counted from the file."
        )
    values["task"] = values.get("task") or default_task(values)
    for key, reason in _WITHOUT_EFFECT.items():
        parent, name = key.rsplit(".", 1)
        _drop(_section(values, parent), name, key, reason)
    for prefix in ("train_loader.dataset", "eval_loader.dataset"):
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
