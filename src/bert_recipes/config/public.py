"""Decides what reports, model cards and exports may show of a recipe. They are made to be passed around.

Nothing is shown unless it is allowed here:

- The key must be one of ours, so no option of a user's own component is shown. Neither is any logger.
- Its value must not have come from the environment.
- A number, a duration or one of a key's fixed choices is shown.
- Other text is shown only for the keys listed below, and never for a run that did not record its private keys.
"""

import builtins
import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml

from bert_recipes.config.components import NAMED, TASKS
from bert_recipes.config.environment import ANY_KEY, holds, leaves
from bert_recipes.config.files import shipped_recipes
from bert_recipes.config.schema import LabelledRecipe, PretrainingRecipe
from bert_recipes.options import TARGET, Component, Duration, key_fields

HIDDEN = "(not shown)"

# These keys go by their last part. A slash in one of the first is text.
_TEXTS = {
    *("labels", "label_separator", "text_column", "text_pair_column", "label_column", "sheet", "encoding"),
    *("data_subset", "train_split", "eval_split", "best_metric", "model_type", "patterns", "cache_limit"),
}
_NAMES = {"run_name", "dataset", "split"}
_FILES = {"train_file", "eval_file", "test_file", "text", "pairs", "probe", "file"}
_ABSOLUTE_PATH = re.compile(r"(~?/|[A-Z]:\\)[^/\\]+[/\\]")
_CAUSES = ("The run has diverged", "Out of memory", "It was killed", "It crashed")


def public_recipe(recipe: dict[str, Any], private_keys: Collection[str]) -> dict[str, Any]:
    """Returns a recipe's plain values with `HIDDEN` for those that may not be shown, and with none but our own keys."""
    without_loggers = {name: value for name, value in recipe.items() if name != "loggers"}
    return _section(without_loggers, [PretrainingRecipe, LabelledRecipe], (), private_keys)


def public_yaml(recipe: dict[str, Any], private_keys: Collection[str]) -> str:
    """Returns the YAML of a recipe's values that are set, and that may be shown."""
    return yaml.safe_dump(_stated(public_recipe(recipe, private_keys)), sort_keys=False, allow_unicode=True)


def _stated(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    kept = {name: _stated(value) for name, value in values.items() if value not in (None, HIDDEN)}
    return {name: value for name, value in kept.items() if value != {} or values[name] == {}}


def _parts(hint: Any) -> Iterator[Any]:
    """Yields a type, and all the types and fixed choices that it is made of."""
    yield hint
    for argument in get_args(hint):
        yield from _parts(argument)


def _section(values: dict[str, Any], kinds: list[Any], path: tuple[str, ...], private: Collection[str]) -> Any:
    if values.get(TARGET):  # Of a user's class, only the keys that every such class has are ours.
        kinds = [kind for kind in kinds if issubclass(kind, Component)] or [Component]
    hints = {name: item.type for kind in reversed(kinds) for name, item in key_fields(kind).items()}
    shown = {}
    for name, value in values.items():
        if name in hints:
            shown[name] = _value(value, hints[name], (*path, name), private)
        elif path in (("task",), ("model", "model_config")) and not values.get(TARGET):  # Ours, or transformers'.
            shown[name] = _value(value, float, (*path, name), private)
        elif len(path) == 1 and path[0] in NAMED and isinstance(value, dict):
            shown[name] = _value({TARGET: value[TARGET]} if TARGET in value else {}, Component, (*path, name), private)
    return shown


def _value(value: Any, hint: Any, path: tuple[str, ...], private: Collection[str]) -> Any:
    parts = [*_parts(hint)]
    if value is None:
        return None
    if ".".join(path) in private or Any in parts:
        return HIDDEN
    if isinstance(value, list):
        shown = [_value(item, hint, path, private) for item in value]
        return HIDDEN if HIDDEN in shown else shown
    if isinstance(value, dict):
        if table := next((part for part in parts if get_origin(part) is dict), None):
            return {name: _entry(item, get_args(table)[1], (*path, str(name)), private) for name, item in value.items()}
        kinds = [part for part in parts if isinstance(part, type) and dataclasses.is_dataclass(part)]
        return _section(value, kinds, path, private) if kinds else HIDDEN
    if isinstance(value, int | float) and any(kind in parts for kind in (int, float, bool)):
        return value
    if _is_fixed_choice(str(value), parts, path):
        return value
    return HIDDEN if ANY_KEY in private else _free_text(str(value), path[-1])


def _entry(value: Any, hint: Any, path: tuple[str, ...], private: Collection[str]) -> Any:
    """The user has named this entry of a table, so its name says nothing of what its text is."""
    return _value(value, hint, path, private if isinstance(value, dict) else {*private, ANY_KEY})


def _is_fixed_choice(text: str, parts: list[Any], path: tuple[str, ...]) -> bool:
    if Duration in parts:
        with contextlib.suppress(ValueError):
            return bool(Duration.parse(text))
    if path in (("task",), ("task", "name")):
        return text.lower().replace("-", "_") in TASKS
    if path[-1] == TARGET:  # It names a class that the run has imported.
        return all(map(str.isidentifier, text.split(".")))
    return text in (*parts, "auto") or (path == ("run_name",) and _is_shipped_name(text))


def _is_shipped_name(text: str) -> bool:
    return any(text == path.stem for path in shipped_recipes().values())


def last_name(location: str) -> str:
    """Returns the last part of a path or a URL, without a URL's host or query. It is empty for a home folder."""
    path = re.sub(r"^\w+://[^/?#]*([^?#]*).*", r"\1", location, flags=re.DOTALL)
    name = re.split(r"[/\\]", path.rstrip("/\\"))[-1]
    return "" if name in ("~", ".", "..", Path.home().name) else name


def _free_text(text: str, name: str) -> str:
    if name in _TEXTS:
        return text
    is_shown = name in _NAMES or (name in _FILES and Path(last_name(text)).suffix)  # Without one, it is a folder.
    return (is_shown and last_name(text)) or HIDDEN


def public_folder_name(location: str, recipe: dict[str, Any], private_keys: Collection[str]) -> str | None:
    """Returns the name of a run's folder, unless a private `save_folder` or `run_name` may have given it that."""
    name = last_name(location)
    if {ANY_KEY, "save_folder"} & {*private_keys} and not _is_shipped_name(name):
        given = filter(None, str(recipe.get("save_folder") or "").split("/"))
        if any(holds(name, part) for part in given):
            return None
    return name or None


def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a model's or a tokenizer's config without the notes of where transformers once found its files."""
    return {
        name: without_paths(value) if isinstance(value, dict) and "model_type" in value else value
        for name, value in settings.items()
        if not (name.endswith(("_path", "_file", "_dir")) or _ABSOLUTE_PATH.match(str(value)))
    }


def public_cause(failure: str) -> str | None:
    """Returns the kind of a run's failure, if it is a usual one. The message itself may quote anything."""
    lines = [line for line in failure.splitlines() if line.startswith("error: ")] or [failure]
    message = re.sub(r"^(error: )?(rank \d+: )?", "", lines[-1])
    exceptions = (name for name in vars(builtins) if name.endswith("Error"))
    return next((cause for cause in (*_CAUSES, *exceptions) if message.startswith(cause)), None)


def is_public_warning(text: str, recipe: dict[str, Any], private_keys: Collection[str]) -> bool:
    """Returns whether a run's warning may be quoted. It must be a built-in task's, and have no path or hidden value."""
    task = recipe.get("task")
    if "/" in text or ANY_KEY in private_keys or (isinstance(task, dict) and task.get(TARGET)):
        return False
    hidden = {*leaves(recipe)} - {*leaves(public_recipe(recipe, private_keys))}
    return not any(holds(text, value) for value in hidden)
