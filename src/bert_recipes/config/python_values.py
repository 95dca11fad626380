"""Overrides that are given in Python, as the plain values that a recipe file would have."""

import os
import sys
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from bert_recipes.config.parsing import TARGET
from bert_recipes.errors import UserError


def target_of(cls: type, key: str) -> str:
    """Returns the name that a class is imported by. The run records that name, and a restart looks it up again."""
    # The shortest name is the public one: torch.optim.RAdam, and not torch.optim.radam.RAdam.
    parts = cls.__module__.split(".")
    for count in range(1, len(parts) + 1):
        module = ".".join(parts[:count])
        if getattr(sys.modules.get(module), cls.__name__, None) is cls:
            return f"{module}.{cls.__name__}"
    raise UserError(
        f"{key} is the class {cls.__qualname__}, which cannot be found by its name. "
        "Define it at the top level of a module or a notebook, and pass its latest definition."
    )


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
    """Returns a section of values for each override. Its key may be dotted, as on the command line."""
    return [_nested(key, _plain(value, key)) for key, value in overrides.items()]
