"""A recipe file, the files that it extends and the command line's overrides, merged into one checked recipe."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bert_recipes.config.automatic import without_auto
from bert_recipes.config.checks import complete
from bert_recipes.config.components import KEYS_OF_TASKS, NAMED, import_class, task_component
from bert_recipes.config.environment import as_comment, commented_keys, private_keys, stored_private_keys
from bert_recipes.config.files import find_recipe, read_yaml, shipped_recipes, to_text
from bert_recipes.config.merging import merge, read_override
from bert_recipes.config.original import TRANSLATED_KEYS, translate
from bert_recipes.config.schema import FinetuningRecipe, Recipe
from bert_recipes.config.validation import parse
from bert_recipes.errors import UserError, first_line
from bert_recipes.optim.options import LAMB_DECAY, Optimizer
from bert_recipes.options import TARGET, Component, all_keys, flatten, to_plain, updated
from bert_recipes.runlog import METRICS, RECIPE

_CLASS_KEYS = (TARGET, "optimizer.name", "scheduler.name")


def load_recipe(name: str, overrides: Sequence[str | dict[str, Any]] = ()) -> Recipe:
    """Returns a frozen recipe. An override is `key=value`, as on the command line, or a section of values."""
    values, overridden = read_values(name, overrides)
    if "tasks" in values:
        raise UserError(f"{name} lists GLUE tasks. Run it with `bert-recipes glue {name}`.")
    return with_origins(to_recipe(values, overridden), name)


def with_origins(recipe: Recipe, name: str) -> Recipe:
    """Adds what the recipe's files tell of its values: which are a shipped recipe's, and which are private."""
    private = {*recipe.private_keys}
    for path, _ in _ancestry(find_recipe(name)):
        text = path.read_text("utf-8", errors="replace")
        is_a_runs = path.name == RECIPE and path.with_name(METRICS).exists()
        private |= stored_private_keys(text) if is_a_runs else commented_keys(text) or set()
    return replace(recipe, shipped_sources=shipped_sources(name, recipe.overridden), private_keys=frozenset(private))


def shipped_sources(name: str, overridden: frozenset[str]) -> dict[str, str]:
    """Returns for each dotted key that the user leaves to a shipped recipe, that recipe's name."""
    shipped = {path.resolve(): short for short, path in shipped_recipes().items()}
    files = {key: path.resolve() for path, values in _ancestry(find_recipe(name)) for key in flatten(values)}
    return {key: shipped[path] for key, path in files.items() if path in shipped and key not in overridden}


def keys_of(values: dict[str, Any]) -> type[Recipe]:
    """Returns the class that has the keys of the recipe's task."""
    stated = _resolved(values, "task") if values.get("task") else "mlm"
    task = task_component(parse(str | Component, stated, "task"))
    if task.name in KEYS_OF_TASKS:
        return KEYS_OF_TASKS[task.name]
    keys = getattr(import_class(str(task._target_), "task"), "keys", None)
    if not (isinstance(keys, type) and issubclass(keys, Recipe)):
        raise UserError(f"task names {task._target_}, which is no task. See docs/extending.md for the base classes.")
    return keys


def to_recipe(
    stated: dict[str, Any], overridden: frozenset[str] = frozenset(), private_values: Iterable[Any] = ()
) -> Recipe:
    """Checks a recipe's merged values, and fills in what they inherit. A key with a private value is private."""
    kind = keys_of(stated)
    values, automatic = without_auto(stated, kind)
    values = interpolate(values, {*all_keys(kind), *TRANSLATED_KEYS})
    translate(values, issubclass(kind, FinetuningRecipe), overridden)
    recipe = replace(parse(kind, values), overridden=overridden, automatic=automatic)
    is_lamb = isinstance(recipe.optimizer, Optimizer) and recipe.optimizer.name == "lamb"
    if is_lamb and values["optimizer"].get("weight_decay") is None:  # Its decay is on another scale.
        recipe = updated(recipe, {"optimizer.weight_decay": LAMB_DECAY})
    recipe = complete(recipe)
    return replace(recipe, private_keys=private_keys(recipe, stated, private_values))


def read_values(name: str, overrides: Sequence[str | dict[str, Any]] = ()) -> tuple[dict[str, Any], frozenset[str]]:
    """Returns the recipe's values before any check, and the dotted keys that the overrides set."""
    values: dict[str, Any] = reduce(_extended, (layer for _, layer in _ancestry(find_recipe(name))), {})
    changes = [read_override(override) if isinstance(override, str) else override for override in overrides]
    # A change of class drops the options before it. It goes first, so that it keeps those on the same command line.
    for change in sorted(changes, key=lambda change: not any(key.endswith(_CLASS_KEYS) for key in flatten(change))):
        values = merge(values, change)
    return values, frozenset(key for change in changes for key in flatten(change))


def _ancestry(path: Path, descendants: tuple[Path, ...] = ()) -> list[tuple[Path, dict[str, Any]]]:
    """Returns the files that a recipe extends and then its own, each with the values that it states."""
    if path.resolve() in descendants:
        raise UserError(f"{path} extends itself, directly or through other recipes. Remove one `extends:`.")
    values = read_yaml(path)
    if (parent := values.pop("extends", None)) is None:
        return [(path, values)]
    return [*_ancestry(find_recipe(str(parent), path.parent), (*descendants, path.resolve())), (path, values)]


def _extended(inherited: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    already_on = {key for key, section, name in _components(inherited) if section[name] != "auto"}
    for key, section, name in _components(values):
        if section[name] is None and key not in already_on:  # `tensorboard:` with nothing after it.
            section[name] = {}
    return merge(inherited, values)


def _components(values: dict[str, Any]) -> list[tuple[str, dict[str, Any], str]]:
    """Returns the dotted key, the section and the name of each algorithm, callback and logger."""
    sections = {key: values[key] for key in NAMED if isinstance(values.get(key), dict)}
    return [(f"{key}.{name}", section, name) for key, section in sections.items() for name in section]


def to_yaml(recipe: Recipe) -> str:
    """Returns a file's text that loads as the same recipe."""
    values = to_plain(recipe)
    for _, section, name in _components(values):
        if section[name] is None:
            del section[name]
    return as_comment(recipe.private_keys) + to_text(values)


def _resolved(values: dict[str, Any], key: str | None = None) -> Any:
    """Works out each `${...}` in the values, or only in the one under `key`."""
    try:
        config = OmegaConf.create(values)
        wanted = config[key] if key else config
        if not OmegaConf.is_config(wanted):
            return wanted
        return OmegaConf.to_container(wanted, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key} cannot be worked out: {first_line(error)}. Give it a value.") from None


def interpolate(values: dict[str, Any], known_keys: set[str]) -> dict[str, Any]:
    resolved: dict[str, Any] = _resolved(values)
    # A top-level key of the user's own is fine where another key refers to it.
    for name in set(re.findall(r"\$\{(\w+)", str(values))) - known_keys:
        resolved.pop(name, None)
    for _, section, name in _components(resolved):
        if isinstance(section[name], bool):  # `loggers.tensorboard=true`
            section[name] = {} if section[name] else None
    return resolved
