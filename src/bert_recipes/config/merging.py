"""How one layer of a recipe goes over another: a file over the one it extends, and overrides over both."""

import os
import re
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bert_recipes.config.components import target_of
from bert_recipes.config.files import with_spellings_kept
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.optim.options import LAMB_DECAY, LEAST_USUAL_LAMB_DECAY
from bert_recipes.options import TARGET

_NAMED_SECTIONS = ("task", "optimizer", "scheduler")  # In these, `name` picks a built-in class.
_KEPT = {"optimizer": ("lr",)}  # Every optimizer has a learning rate.


def _changes_class(base: dict[str, Any], change: dict[str, Any], key: str) -> bool:
    if change.get(TARGET):
        return change[TARGET] != base.get(TARGET)
    return key in _NAMED_SECTIONS and bool(base.get(TARGET) and change.get("name"))


def _inherited(base: dict[str, Any], change: dict[str, Any], key: str) -> dict[str, Any]:
    """Returns the part of `base` that `change` keeps. One class's options may mean something else to another."""
    decay = base.get("weight_decay")
    is_new_lamb = key == "optimizer" and str(change.get("name")).lower() == "lamb" != base.get("name")
    if is_new_lamb and "weight_decay" not in change and isinstance(decay, float) and 0 < decay < LEAST_USUAL_LAMB_DECAY:
        notice(f"The inherited weight_decay={decay:g} is not on LAMB's scale, where the default is {LAMB_DECAY}.")
        base = {name: value for name, value in base.items() if name != "weight_decay"}
    if not _changes_class(base, change, key):
        return base
    kept = {name: value for name, value in base.items() if name in _KEPT.get(key, ())}
    if dropped := [name for name in base if name not in (TARGET, "name", *kept, *change)]:
        notice(f"{key} is now {change.get(TARGET) or change['name']}, so it does not inherit {', '.join(dropped)}.")
    return kept


def merge(base: Any, change: Any, key: str = "") -> Any:
    """Deep-merges `change` over `base`. `key` is their path in the recipe."""
    if key == "task" and isinstance(base, str) and isinstance(change, dict):
        base = {"name": base}
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    merged = dict(_inherited(base, change, key))
    for name, value in change.items():
        earlier = merged.get(name)
        if key and isinstance(earlier, dict) and TARGET in earlier and (value is None or value is False):
            del merged[name]  # A component of the user's own is switched off.
        else:
            merged[name] = merge(earlier, value, f"{key}.{name}" if key else str(name))
    return merged


def read_override(override: str) -> dict[str, Any]:
    """Returns `key=value` as a section of values."""
    key, equals, text = override.partition("=")
    if not equals or not re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", key):
        example = f"{key.lstrip('-+')}=VALUE" if key.startswith(("-", "+")) else "optimizer.lr=1e-4"
        raise UserError(f"'{override}' is not an override. Write KEY=VALUE with no spaces or dashes, as in {example}.")
    if key.endswith("_prompt") and text != "null" and text[:1] not in ("'", '"'):  # YAML would read `query: ` as a key.
        return _nested(key, text)
    try:
        change: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"{key}={with_spellings_kept(text)}"]))
    except (yaml.YAMLError, OmegaConfBaseException):
        raise UserError(f"The value in '{override}' is not valid YAML. If it is text, put it in quotes.") from None
    return change


def _nested(dotted: str, value: Any) -> dict[str, Any]:
    name, dot, rest = dotted.partition(".")
    return {name: _nested(rest, value) if dot else value}


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, type):
        return target_of(value, key) if key.endswith(TARGET) else {TARGET: target_of(value, key)}
    if isinstance(value, Mapping):
        return {name: _plain(inner, f"{key}.{name}") for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner, key) for inner in value]
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Real):  # NumPy's numbers are among these.
        return int(value) if isinstance(value, Integral) else float(value)
    raise UserError(
        f"{key} is a {type(value).__name__} object, which a recipe cannot hold. Pass numbers, texts, lists and dicts. "
        f'For a component, pass its class and options: {{"{TARGET}": Class, "option": value}}.'
    )


def as_changes(overrides: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns a section of values for each override from Python. Its key may be dotted."""
    return [_nested(key, _plain(value, key)) for key, value in overrides.items()]
