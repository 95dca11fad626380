"""Which of a recipe's keys decide what a run gives, and how they compare with those that an earlier run stored."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bert_recipes.config.original import TRANSLATED_KEYS
from bert_recipes.config.schema import Recipe
from bert_recipes.console import notice
from bert_recipes.options import Duration, flatten, key_fields, to_plain, updated

# These change neither the weights nor the scores, beyond rounding. Any other key counts, also one that is added later.
HARMLESS = {
    *("run_name", "autoresume", "save_folder", "save_interval", "save_overwrite", "save_keep_every"),
    *("save_num_checkpoints_to_keep", "grace_period", "store_timeout", "probes", "baselines", "allow_unknown"),
    *("loggers", "progress_bar", "log_to_console", "console_log_interval", "python_log_level"),
    *("device", "device_train_microbatch_size", "device_eval_batch_size"),
    *(f"model.{key}" for key in ("attention_backend", "compile", "gradient_checkpointing", "sparse_head")),
    *(f"callbacks.{key}_monitor" for key in ("speed", "lr", "memory", "optimizer", "nan", "system_metrics")),
    "callbacks.runtime_estimator",
}
# The same, for the last part of a key under a loader.
_HARMLESS_IN_LOADER = {
    *("num_workers", "pin_memory", "prefetch_factor", "persistent_workers", "timeout"),
    *("predownload", "cache_limit", "download_retry", "download_timeout", "validate_hash", "keep_zip"),
}
_LOADERS = ("train_loader", "eval_loader")

_CONFIG = "model.model_config."
_MIXING = ("input_mixing", "neighbour_mixing")  # Only the earlier encoder recipes state these.
_ARCHITECTURE = ("type_vocab_size", "alibi_slopes", "layer_windows", "rope_theta", "local_rope_theta")
# For each shipped recipe, the values that it has had for a key that it sets.
_EARLIER_DEFAULTS: dict[str, dict[str, Any]] = {
    "encoder-base": {
        "global_train_batch_size": 1024,
        "max_duration": "100000ba",
        "optimizer.embedding_lr_scale": 4,
        "eval_interval": "2000ba",
        "eval_subset_num_batches": -1,
        "save_interval": "1000ba",
    },
    "encoder-large": {"global_train_batch_size": 2048, "max_duration": "100000ba"},
    "encoder-512": {
        "global_train_batch_size": 256,
        "max_duration": "10000ba",
        "eval_subset_num_batches": -1,
        "save_interval": "500ba",
    },
    "encoder-long": {"global_train_batch_size": 64, "max_duration": "5000ba"},
}


def is_harmless(key: str) -> bool:
    """Returns whether a change to this dotted key leaves a run's weights and scores as they are.

    That holds for the original's keys too, which only the recipes of earlier releases still have.
    """
    if key in TRANSLATED_KEYS:
        return True
    parts = key.split(".")
    in_loader = parts[0] in _LOADERS and parts[-1] in _HARMLESS_IN_LOADER
    return in_loader or any(".".join(parts[:end]) in HARMLESS for end in range(1, len(parts) + 1))


def deciding_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Returns by their dotted keys those of a recipe's plain values that count. The recipe may be a stored one."""
    return {key: value for key, value in flatten(values).items() if not is_harmless(key)}


def changed_settings(recipe: Recipe, stored_recipe: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value of each key that differs from a stored recipe's, harmless or not."""
    old, new = flatten(stored_recipe), flatten(to_plain(recipe))
    from_checkpoint = (_CONFIG, "model.pretrained_model_name", "tokenizer_name")  # Where they are left unset.
    return {
        key: (old.get(key), new.get(key))
        for key in {**old, **new}
        if old.get(key) != new.get(key)
        and not (key.startswith("load_") or key in TRANSLATED_KEYS)
        and not (key.startswith(from_checkpoint) and new.get(key) is None)
    }


def _default(field: "dataclasses.Field[Any]") -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def differing_keys(recipe: Recipe, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Returns the dotted keys whose values differ, where `new` are the recipe's and `old` an earlier run's.

    A key that the earlier release lacked counts as having had its default, or the shipped recipe's value.
    """
    defaults = flatten({name: to_plain(_default(field)) for name, field in key_fields(recipe).items()})

    def is_new_default(key: str) -> bool:
        section, _, name = key.rpartition(".")
        inherited = defaults.get(name) if section.startswith(_LOADERS) else None  # A loader takes top-level values.
        is_default = key in defaults and new.get(key) in (defaults[key], inherited)
        return key not in old and (is_default or (key in defaults and key in recipe.shipped_sources))

    return [key for key in {**old, **new} if old.get(key) != new.get(key) and not is_new_default(key)]


def with_earlier_defaults(recipe: Recipe, stored_recipe: dict[str, Any]) -> Recipe:
    """Gives a resumed run its own value for each key that the user leaves to a shipped recipe that has changed."""
    stored, now = flatten(stored_recipe), flatten(to_plain(recipe))
    kept = {
        key: value
        for name, values in _EARLIER_DEFAULTS.items()
        for key, value in values.items()
        if recipe.shipped_sources.get(key) == name and key in now and stored.get(key) == value != now[key]
    }
    described = [f"{key}={value}" for key, value in kept.items()]
    batch, eval_batch = "global_train_batch_size", "global_eval_batch_size"
    if batch in kept and now[eval_batch] == now[batch] and stored.get(eval_batch) == kept[batch]:
        kept[eval_batch] = kept[batch]  # Left unset, it has followed the training batch.
    is_encoder = recipe.shipped_sources.get(f"{_CONFIG}pre_norm") == "encoder-base"
    if is_encoder and stored.get(f"{_CONFIG}neighbour_mixing") is not None:
        keys = (_CONFIG + name for name in (*_ARCHITECTURE, *_MIXING))
        architecture = {key: stored[key] for key in keys if key in recipe.shipped_sources or now[key] is None}
        described += ["its architecture"] * any(value != now[key] for key, value in architecture.items())
        kept |= architecture
    if described:
        notice(f"The shipped recipe has changed since the run began. The run keeps {', '.join(described)}.")
    return updated(recipe, {key: Duration.parse(old) if isinstance(old, str) else old for key, old in kept.items()})


def was_shipped_architecture(key: str) -> bool:
    """Returns whether an earlier release's recipes may have stated this key, where today's leave it to the source."""
    return key.removeprefix(_CONFIG) in (*_ARCHITECTURE, *_MIXING)


def without_shipped_architecture(recipe: Recipe, trained_config: dict[str, Any]) -> Recipe:
    """Unsets the options that only `encoder-base` states, where a trained model has others."""
    shipped = [name for name in _ARCHITECTURE if recipe.shipped_sources.get(_CONFIG + name) == "encoder-base"]
    differing = [name for name in shipped if getattr(recipe.model.model_config, name) != trained_config.get(name)]
    return updated(recipe, {_CONFIG + name: None for name in differing})
