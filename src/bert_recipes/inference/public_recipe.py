"""A run's recipe as a model card may show it: without paths, accounts or keys."""

import re
from typing import Any

import yaml

from bert_recipes.config.parsing import TARGET

# Loggers name accounts, and may hold keys. The others say only where something was kept.
_LEFT_OUT = ("loggers", "save_folder", "load_path", "data_local", "data_remote", "local", "remote")
_NO_PATHS = ("labels", "label_separator", "text_column", "text_pair_column", "label_column")  # A slash is text here.
_QUERY = re.compile(r"(?<=\S)\?\S*=\S*")


def without_folders(text: str) -> str:
    """Returns the last part of a path or a URL. Any other text stays as it is."""
    return re.split(r"[/@]", _QUERY.sub("", text).rstrip("/"))[-1] if "/" in text else text


def _stated(values: Any) -> Any:
    if isinstance(values, str):
        return without_folders(values)
    if isinstance(values, list):
        return [_stated(value) for value in values]
    if not isinstance(values, dict):
        return values
    kept = {
        name: value if name in _NO_PATHS else _stated(value)
        for name, value in values.items()
        if value is not None and name not in _LEFT_OUT
    }
    return {name: value for name, value in kept.items() if value != {} or values[name] == {}}


def public_recipe(recipe: dict[str, Any]) -> str:
    """Returns YAML. The options of the user's own callbacks are left out too, as they may hold an address or a key."""
    callbacks = {
        name: {TARGET: options[TARGET]} if isinstance(options, dict) and TARGET in options else options
        for name, options in recipe.get("callbacks", {}).items()
    }
    stated = _stated({**recipe, "callbacks": callbacks or None})
    return yaml.safe_dump(stated, sort_keys=False, allow_unicode=True)
