"""A component's options, checked against the arguments of its class."""

import contextlib
import inspect
import types
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from bert_recipes.config.durations import Duration
from bert_recipes.config.parsing import Rule, parse, unknown_key
from bert_recipes.errors import UserError, first_line

_PARSED = (int, float, bool, str, Path, Duration, type(None), Any)


def _checkable(hint: Any) -> Any:
    """Returns the part of a type hint that `parse` understands, or `Any` if values have to go unchecked."""
    origin, arguments = get_origin(hint), get_args(hint)
    if hint in _PARSED:
        return hint
    if origin is Annotated:
        return hint if all(isinstance(rule, Rule) for rule in arguments[1:]) else _checkable(arguments[0])
    if origin is Literal:
        return hint if all(isinstance(value, str) and value.islower() for value in arguments) else Any
    if origin in (Union, types.UnionType):
        # No YAML value is a tensor, say, so `float | Tensor` asks for a float.
        plain = (list, tuple, dict, object)
        members = [m for m in arguments if m in _PARSED or m in plain or get_origin(m) or not isinstance(m, type)]
        parts = tuple(map(_checkable, members))
        return Any if Any in parts or set(parts) <= {type(None)} else Union[parts]  # noqa: UP007
    is_uniform_tuple = origin is tuple and len({*arguments}) == 1
    if arguments and (origin is list or is_uniform_tuple or (origin is dict and arguments[0] is str)):
        return hint if all(_checkable(argument) == argument for argument in arguments) else Any
    return Any


def _hints(cls: type) -> dict[str, Any]:
    with contextlib.suppress(NameError, TypeError):  # A hint may name something that only a type checker imports.
        return get_type_hints(cls.__init__, include_extras=True)  # type: ignore[misc]
    return {}


def check_options(cls: type, options: dict[str, Any], key: str, supplied: Collection[str] = ()) -> dict[str, Any]:
    """Returns the options as the class's type hints ask for them. `supplied` are arguments that the trainer gives."""
    parameters = inspect.signature(cls).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
    hints, checked = _hints(cls), {}
    for name, value in options.items():
        if name in supplied or (name not in named and not takes_any):
            raise unknown_key(f"{key}.", name, [own for own in named if own not in supplied])
        hint = _checkable(hints.get(name, Any))
        if value is not None or hint is Any or type(None) in get_args(hint):  # Otherwise a blank means the default.
            checked[name] = parse(hint, value, f"{key}.{name}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in checked and name not in supplied:
            raise UserError(f"{key}.{name} is not set. Add it to the recipe, or pass {key}.{name}=VALUE.")
    return checked


def construct(cls: type, key: str, /, *arguments: Any, **options: Any) -> Any:
    """Calls the class. Its own complaint about an option is the user's mistake, and gets no traceback."""
    try:
        return cls(*arguments, **options)
    except ImportError as error:
        missing = first_line(error.__cause__ or error)
        raise UserError(f"{key} needs a package that is not installed ({missing}). Install it.") from None
    except (ValueError, TypeError) as error:
        raise UserError(f"{cls.__name__} refuses the options of {key}: {first_line(error)}. Change them.") from error


def require_subclass(cls: type, base: type, public_name: str, key: str) -> None:
    if not issubclass(cls, base):
        raise UserError(f"{key} names {cls.__name__}, which is not a {public_name}. Make it a subclass of that.")
