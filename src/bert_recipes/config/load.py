"""A recipe file, the files that it extends and the command line's overrides, merged into one checked recipe."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bert_recipes.config.files import find_recipe, read_yaml
from bert_recipes.config.finetuning import resolve_finetuning
from bert_recipes.config.legacy import modernise
from bert_recipes.config.parsing import all_keys, flatten, parse, to_plain
from bert_recipes.config.resolve import resolve
from bert_recipes.config.schema import LabelledRecipe, PretrainingRecipe, Recipe
from bert_recipes.errors import UserError, first_line

_COMPONENT_SECTIONS = ("algorithms", "callbacks", "loggers")


def load_recipe(name: str, overrides: Sequence[str] = ()) -> PretrainingRecipe | LabelledRecipe:
    values, overridden = read_values(name, overrides)
    if "tasks" in values:
        raise UserError(f"{name} lists GLUE tasks. Run it with `bert-recipes glue {name}`.")
    return to_recipe(values, overridden)


def to_recipe(values: dict[str, Any], overridden: frozenset[str] = frozenset()) -> PretrainingRecipe | LabelledRecipe:
    kind = LabelledRecipe if "task" in values else PretrainingRecipe
    values = interpolate(values, {*all_keys(kind)})
    modernise(values)
    recipe: PretrainingRecipe | LabelledRecipe = parse(kind, values)
    recipe.overridden = overridden
    if isinstance(recipe, PretrainingRecipe):
        resolve(recipe)
    else:
        resolve_finetuning(recipe)
    return recipe


def read_values(name: str, overrides: Sequence[str] = ()) -> tuple[dict[str, Any], frozenset[str]]:
    """Unchecked, and with the dotted keys that the overrides set."""
    values = _read_with_ancestors(find_recipe(name), ())
    overridden: set[str] = set()
    for override in overrides:
        change = _read_override(override)
        overridden.update(flatten(change))
        values = merge(values, change)
    return values, frozenset(overridden)


def _read_with_ancestors(path: Path, descendants: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in descendants:
        raise UserError(f"{path} extends itself, directly or through other recipes. Remove one `extends:`.")
    values = read_yaml(path)
    inherited = {}
    if (parent := values.pop("extends", None)) is not None:
        inherited = _read_with_ancestors(find_recipe(str(parent), path.parent), (*descendants, path.resolve()))
    already_on = {key for key, _, _ in _components(inherited)}
    for key, section, name in _components(values):
        if section[name] is None and key not in already_on:  # `tensorboard:` with nothing after it.
            section[name] = {}
    return merge(inherited, values)


def _components(values: dict[str, Any]) -> list[tuple[str, dict[str, Any], str]]:
    """For each algorithm, callback and logger that is named: its dotted key, its section and its name there."""
    sections = {key: values[key] for key in _COMPONENT_SECTIONS if isinstance(values.get(key), dict)}
    return [(f"{key}.{name}", section, name) for key, section in sections.items() for name in section]


def to_yaml(recipe: Recipe) -> str:
    """A file that loads as the same recipe."""
    values = to_plain(recipe)
    for _, section, name in _components(values):
        if section[name] is None:
            del section[name]
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _read_override(override: str) -> dict[str, Any]:
    key, equals, _ = override.partition("=")
    if not equals or not re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", key):
        example = f"{key.lstrip('-+')}=VALUE" if key.startswith(("-", "+")) else "optimizer.lr=1e-4"
        raise UserError(f"'{override}' is not an override. Write KEY=VALUE with no spaces or dashes, as in {example}.")
    try:
        change: Any = OmegaConf.to_container(OmegaConf.from_dotlist([override]))
    except (yaml.YAMLError, OmegaConfBaseException):
        raise UserError(f"The value in '{override}' is not valid YAML. If it is text, put it in quotes.") from None
    return change


def merge(base: Any, change: Any) -> Any:
    if isinstance(base, dict) and isinstance(change, dict):
        return {**base, **{name: merge(base.get(name), value) for name, value in change.items()}}
    return change


def interpolate(values: dict[str, Any], known_keys: set[str]) -> dict[str, Any]:
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key} cannot be worked out: {first_line(error)}. Give it a value.") from None
    # A top-level key of the user's own is fine where another key refers to it.
    for name in set(re.findall(r"\$\{(\w+)", str(values))) - known_keys:
        resolved.pop(name, None)
    for _, section, name in _components(resolved):
        if isinstance(section[name], bool):  # `loggers.tensorboard=true`
            section[name] = {} if section[name] else None
    return resolved
