"""Finds the keys of a recipe whose values came from the environment, and keeps their names in `recipe.yaml`.

`public.py` shows no value of such a private key.
"""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bert_recipes.config.schema import Recipe
from bert_recipes.options import flatten, to_plain

ANY_KEY = "*"  # Among the private keys of a run whose release did not record them.
_MARK = "<from the environment>"
_SHORTEST_PART = 4  # A shorter text is part of many values by chance.
_COMMENT = "# Reports and model cards leave out the values of: "


def _marked(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _marked(item) for name, item in value.items()}
    return _MARK if "oc.env" in str(value) else value


def _leads_to_mark(marked: DictConfig, name: str) -> bool:
    try:
        value = marked[name]
        return _MARK in str(OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value)
    except OmegaConfBaseException:  # It needs the real value, as when that picks an entry of a table.
        return True


def _found(values: dict[str, Any], marked: DictConfig, real: DictConfig, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _found(value, marked[name], real[name], f"{prefix}{name}.")
        elif "${" in str(value) and _leads_to_mark(marked, name):
            with contextlib.suppress(OmegaConfBaseException):  # Loading the recipe reports that.
                found = real[name]
                yield (
                    f"{prefix}{name}",
                    OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found,
                )


def environment_values(values: dict[str, Any]) -> dict[str, Any]:
    """Returns by dotted key each value that uses `${oc.env:NAME}`, itself or through other keys."""
    if "oc.env" not in str(values):
        return {}
    return dict(_found(values, OmegaConf.create(_marked(values)), OmegaConf.create(values)))


def leaves(value: Any) -> Iterator[Any]:
    """Yields the numbers and texts in a value, at any depth."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif value not in (None, "") and not isinstance(value, bool):
        yield value


def holds(value: str | float, part: str | float) -> bool:
    """Returns whether `value` is `part` in any spelling, or is a text with `part` in it."""
    with contextlib.suppress(ValueError):
        return float(value) == float(part)
    return str(value) == str(part) or (len(str(part)) >= _SHORTEST_PART and str(part) in str(value))


def private_keys(recipe: Recipe, values: dict[str, Any], private_values: Iterable[Any] = ()) -> frozenset[str]:
    """Returns the keys that the environment has set, and those that have inherited their values.

    Args:
        values: Those that `recipe` was made from, with their `${...}`.
        private_values: Further ones, which were already worked out when they went into `values`.
    """
    found = environment_values(values)
    if not values.get("run_name") and "COMPOSER_RUN_NAME" in os.environ:
        found["run_name"] = recipe.run_name
    parts = [*leaves([found, *private_values])]
    keys = {*found}
    for key, value in flatten(to_plain(recipe)).items():
        if any(holds(leaf, part) for leaf in leaves(value) for part in parts):
            keys.add(key)
    if "run_name" in keys:  # However short it is.
        keys |= {key for key in ("save_folder", "load_path") if str(recipe.run_name) in (getattr(recipe, key) or "")}
    return frozenset(keys)


def as_comment(keys: Collection[str]) -> str:
    """Returns the line of `recipe.yaml` that names the private keys."""
    return f"{_COMMENT}{json.dumps(sorted(keys))}\n"


def commented_keys(text: str) -> frozenset[str] | None:
    """Returns the private keys that a recipe's text names, or None if it has no such line."""
    if not (line := re.search(rf"^\ufeff?{_COMMENT}(.*)", text, re.MULTILINE)):
        return None
    try:
        return frozenset(map(str, json.loads(line[1])))
    except (ValueError, TypeError):
        return frozenset({ANY_KEY})


def stored_private_keys(text: str) -> frozenset[str]:
    """Returns the private keys of a run, from the text of its `recipe.yaml`."""
    return frozenset({ANY_KEY}) if (keys := commented_keys(text)) is None else keys
