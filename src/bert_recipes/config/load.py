"""A recipe file, the files that it extends and the command line's overrides, merged into one checked recipe."""

import re
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bert_recipes.config.components import KEYS_OF_TASKS, NAMED, import_class, task_component
from bert_recipes.config.files import find_recipe, read_yaml, shipped_recipes
from bert_recipes.config.finetuning import resolve_finetuning
from bert_recipes.config.legacy import default_task, modernise
from bert_recipes.config.merging import merge
from bert_recipes.config.parsing import TARGET, all_keys, flatten, parse, to_plain
from bert_recipes.config.pretraining import resolve_pretraining
from bert_recipes.config.resolve import resolve_run, resolve_weight_decay
from bert_recipes.config.schema import Component, FinetuningRecipe, PretrainingRecipe, Recipe
from bert_recipes.config.yaml_text import to_text, with_spellings_kept
from bert_recipes.errors import UserError, first_line

_CLASS_KEYS = (TARGET, "optimizer.name", "scheduler.name")


def load_recipe(name: str, overrides: Sequence[str | dict[str, Any]] = ()) -> Recipe:
    """An override is `key=value`, as on the command line, or a section of values."""
    values, overridden = read_values(name, overrides)
    if "tasks" in values:
        raise UserError(f"{name} lists GLUE tasks. Run it with `bert-recipes glue {name}`.")
    recipe = to_recipe(values, overridden)
    recipe.shipped_sources = shipped_sources(name, overridden)
    return recipe


def shipped_sources(name: str, overridden: frozenset[str]) -> dict[str, str]:
    """Returns for each dotted key that the user leaves to a shipped recipe, that recipe's name."""
    shipped = {path.resolve(): own for own, path in shipped_recipes().items()}
    files = {key: path.resolve() for path, values in _ancestry(find_recipe(name)) for key in flatten(values)}
    return {key: shipped[path] for key, path in files.items() if path in shipped and key not in overridden}


def keys_of(values: dict[str, Any]) -> type[Recipe]:
    """Returns the class that has the keys of the recipe's task."""
    stated = _resolved(values, "task") if values.get("task") else default_task(values)
    task = task_component(parse(str | Component, stated, "task"))
    if task.name in KEYS_OF_TASKS:
        return KEYS_OF_TASKS[task.name]
    keys = getattr(import_class(str(task._target_), "task"), "keys", None)
    if not (isinstance(keys, type) and issubclass(keys, Recipe)):
        raise UserError(f"task names {task._target_}, which is no task. See docs/extending.md for the base classes.")
    return keys


def to_recipe(values: dict[str, Any], overridden: frozenset[str] = frozenset()) -> Recipe:
    kind = keys_of(values)
    values = interpolate(values, {*all_keys(kind)})
    modernise(values)
    recipe: Recipe = parse(kind, values)
    recipe.overridden = overridden
    resolve_weight_decay(recipe, is_stated=flatten(values).get("optimizer.weight_decay") is not None)
    resolve_run(recipe)
    if isinstance(recipe, PretrainingRecipe):
        resolve_pretraining(recipe)
    if isinstance(recipe, FinetuningRecipe):
        resolve_finetuning(recipe)
    return recipe


def read_values(name: str, overrides: Sequence[str | dict[str, Any]] = ()) -> tuple[dict[str, Any], frozenset[str]]:
    """Returns the recipe's values before any check, and the dotted keys that the overrides set."""
    values: dict[str, Any] = reduce(_extended, (own for _, own in _ancestry(find_recipe(name))), {})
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
    already_on = {key for key, _, _ in _components(inherited)}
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
    return to_text(values)


def read_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", key):
        example = f"{key.lstrip('-+')}=VALUE" if key.startswith(("-", "+")) else "optimizer.lr=1e-4"
        raise UserError(f"'{override}' is not an override. Write KEY=VALUE with no spaces or dashes, as in {example}.")
    try:
        change: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"{key}={with_spellings_kept(text)}"]))
    except (yaml.YAMLError, OmegaConfBaseException):
        raise UserError(f"The value in '{override}' is not valid YAML. If it is text, put it in quotes.") from None
    return change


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
