"""Lets a run that began with an earlier release's encoder recipe go on as it began, under the same command."""

from functools import reduce
from typing import Any

from bert_recipes.config.durations import Duration
from bert_recipes.config.parsing import flatten, to_plain
from bert_recipes.config.schema import Recipe
from bert_recipes.console import notice

_CONFIG = "model.model_config."
_MIXING = ("input_mixing", "neighbour_mixing")  # Only the earlier encoder recipes state these.
_ARCHITECTURE = ("type_vocab_size", "alibi_slopes", "layer_windows", "rope_theta", "local_rope_theta")
# For each shipped recipe, the values that it has had for a key that it sets.
_EARLIER: dict[str, dict[str, Any]] = {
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


def leave_options_to_checkpoint(recipe: Recipe, trained: dict[str, Any]) -> None:
    """Unsets the options that only `encoder-base` states, where the trained model has others."""
    for name in _ARCHITECTURE:
        is_default = recipe.shipped_sources.get(f"{_CONFIG}{name}") == "encoder-base"
        if is_default and getattr(recipe.model.model_config, name) != trained.get(name):
            setattr(recipe.model.model_config, name, None)


def keep_earlier_defaults(recipe: Recipe, stored_recipe: dict[str, Any]) -> None:
    """Gives a resumed run its own value for each key that the user leaves to a recipe that has changed since."""
    stored, now = flatten(stored_recipe), flatten(to_plain(recipe))
    kept = {
        key: value
        for name, values in _EARLIER.items()
        for key, value in values.items()
        if recipe.shipped_sources.get(key) == name and key in now and stored.get(key) == value != now[key]
    }
    pairs = [f"{key}={value}" for key, value in kept.items()]
    if (
        recipe.shipped_sources.get(f"{_CONFIG}pre_norm") == "encoder-base"
        and stored.get(_CONFIG + _MIXING[1]) is not None
    ):
        options = (_CONFIG + name for name in (*_ARCHITECTURE, *_MIXING))
        own = {key: stored[key] for key in options if key in recipe.shipped_sources or now[key] is None}
        pairs += ["its architecture"] * any(value != now[key] for key, value in own.items())
        kept |= own
    for key, value in kept.items():
        *sections, name = key.split(".")
        setattr(reduce(getattr, sections, recipe), name, Duration.parse(value) if isinstance(value, str) else value)
    if pairs:
        notice(f"The shipped recipe has changed since the run began. The run keeps {', '.join(pairs)}.")
