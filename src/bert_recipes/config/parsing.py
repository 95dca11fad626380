"""Plain YAML values to typed dataclasses and back, with errors that name the key."""

import contextlib
import dataclasses
import math
import re
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from bert_recipes.config.durations import Duration
from bert_recipes.console import notice
from bert_recipes.errors import UserError, nearest, suggest

TARGET = "_target_"  # The key that names a class, as `package.Class`.
_OTHERS = "others"  # A section with this field collects its unknown keys there.
_SPELT_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}(_\d{3})+|\+[1-9]\d*")
_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


@dataclass(frozen=True)
class Rule:
    """A limit on a value, for use in `Annotated`."""

    description: str
    holds: Callable[[Any], bool]


class _WrongValue(UserError):
    def __init__(self, key: str, value: Any, *expected: str) -> None:
        """Each of `expected` is a value that would be right, or a description of such values."""
        match = nearest(value, expected) if isinstance(value, str) else None
        hint = f" Did you mean '{match}'?" if match else ""
        if expected == (_DESCRIPTIONS[str],) and isinstance(value, bool | float):
            hint = " YAML reads words such as yes and no as values, so put it in quotes."
        super().__init__(f"{key} is {value!r}, but must be {' or '.join(expected)}.{hint}")
        self.key = key
        self.expected = expected


def parse(kind: Any, value: Any, key: str = "") -> Any:
    """Returns `value` as an instance of the type `kind`. `key` is its dotted name."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return _untyped(value)
    if origin is Annotated:
        parsed = parse(arguments[0], value, key)
        for rule in arguments[1:]:
            if not rule.holds(parsed):
                raise _WrongValue(key, value, rule.description)
        return parsed
    if origin in (Union, types.UnionType):
        return _parse_union(arguments, value, key)
    if origin is Literal:
        if isinstance(value, str) and value.lower() in arguments:
            return value.lower()
        raise _WrongValue(key, value, *arguments)
    if origin in (list, tuple):
        if not isinstance(value, list) or (origin is tuple and len(value) != len(arguments)):
            raise _WrongValue(key, value, f"a list of {len(arguments)}" if origin is tuple else "a list")
        return origin(parse(arguments[0], item, f"{key}[{index}]") for index, item in enumerate(value))
    if kind is Path:
        return Path(parse(str, value, key)).expanduser()
    if kind is Duration:
        return _parse_duration(value, key)
    if origin is dict or dataclasses.is_dataclass(kind):
        if not isinstance(value, dict):
            raise _WrongValue(key, value, f"a section of keys (on the command line, {key}.KEY=VALUE)")
        if origin is dict:
            return {str(name): parse(arguments[1], item, f"{key}.{name}") for name, item in value.items()}
        return _parse_section(kind, value, f"{key}." if key else "")
    return _parse_scalar(kind, value, key)


def _untyped(value: Any) -> Any:
    """Where no type tells a name from a number, `10_000` and `+1` are numbers, and `2024_01` and `007` are names."""
    if isinstance(value, list):
        return [*map(_untyped, value)]
    if isinstance(value, dict):
        return {name: _untyped(item) for name, item in value.items()}
    return int(value) if isinstance(value, str) and _SPELT_NUMBER.fullmatch(value) else value


def _parse_scalar(kind: type, value: Any, key: str) -> Any:
    if kind in (int, float) and isinstance(value, str):  # Such as 10_000, or from ${oc.env:NAME}.
        with contextlib.suppress(ValueError):
            value = int(value, 0) if value.startswith(("0x", "0b")) else float(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    if is_number and (kind is float or (kind is int and value == int(value))):
        return kind(value)
    if kind is str and is_number and isinstance(value, int):  # Such as run_name=7.
        return str(value)
    if kind in (bool, str) and isinstance(value, kind):
        return value
    raise _WrongValue(key, value, _DESCRIPTIONS[kind])


def _parse_duration(value: Any, key: str) -> Duration:
    if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
        if value:
            notice(f"{key}={value} has no unit, so it counts epochs, as in Composer. For steps, write {value}ba.")
        return Duration.parse(f"{value}ep")
    try:
        return Duration.parse(str(value))
    except ValueError as error:
        raise _WrongValue(key, value, str(error)) from None


def _parse_union(options: tuple[Any, ...], value: Any, key: str) -> Any:
    if value in (None, "") and type(None) in options:
        return None
    if isinstance(value, dict) and value.get(TARGET):  # Only a section that has this key can be meant.
        options = (
            tuple(option for option in options if TARGET in getattr(option, "__dataclass_fields__", ())) or options
        )
    expected: list[str] = []
    for option in options:
        # A number that broke a number's rule must not pass as text instead.
        if option is type(None) or (option is str and {*expected} - {"a list"} and not isinstance(value, str)):
            continue
        try:
            return parse(option, value, key)
        except _WrongValue as error:
            if error.key != key:
                raise
            expected += error.expected
    raise _WrongValue(key, value, *dict.fromkeys(expected))


def _keys(kind: Any) -> dict[str, "dataclasses.Field[Any]"]:
    return {field.name: field for field in dataclasses.fields(kind) if field.init}


def _parse_section(kind: Any, values: dict[Any, Any], prefix: str) -> Any:
    fields = _keys(kind)
    parsed, others = {}, {}
    for name, value in values.items():
        if name == TARGET and value is None:
            continue
        if name not in fields:
            if _OTHERS not in kind.__dataclass_fields__:
                raise unknown_key(prefix, str(name), [*all_keys(kind)])
            others[str(name)] = value
        # A blank value means "none" where that is possible, and otherwise the default.
        elif value is not None or type(None) in get_args(fields[name].type):
            parsed[name] = parse(fields[name].type, value, prefix + name)
    for name, field in fields.items():
        if name not in parsed and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"{prefix}{name} is not set. Add it to the recipe, or pass {prefix}{name}=VALUE.")
    section = kind(**parsed)
    getattr(section, _OTHERS, {}).update(others)
    return section


def unknown_key(prefix: str, name: str, valid: Sequence[str]) -> UserError:
    """`valid` are the dotted keys in and below the section that `prefix` leads to."""
    own = {key for key in valid if "." not in key}
    if name == TARGET:
        hint = f"{prefix[:-1] or 'The recipe'} takes no {TARGET}. Give a class of your own a name of its own."
    elif deeper := [key for key in valid if key.endswith(f".{name}")]:
        hint = f"Did you mean '{prefix}{deeper[0]}'?"
    else:
        hint = suggest(name, own) if own else f"{prefix[:-1]} takes no keys."
    return UserError(f"Unknown key '{prefix}{name}'. {hint}")


def all_keys(kind: Any, prefix: str = "") -> Iterator[str]:
    """Yields the dotted name of each key in a section and below it."""
    for name, field in _keys(kind).items():
        yield prefix + name
        for option in get_args(field.type) if get_origin(field.type) is types.UnionType else [field.type]:
            if dataclasses.is_dataclass(option) and option is not Duration:
                yield from all_keys(option, f"{prefix}{name}.")


def to_plain(value: Any) -> Any:
    """Undoes `parse`. The result has only what YAML and JSON can hold."""
    if isinstance(value, Duration | Path):
        return str(value)
    if dataclasses.is_dataclass(value):
        return {name: to_plain(getattr(value, name)) for name in _keys(value)} | getattr(value, _OTHERS, {})
    if isinstance(value, dict):
        return {name: to_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return value


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns nested sections into dotted keys."""
    flat = {}
    for name, value in values.items():
        flat.update(flatten(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {prefix + name: value})
    return flat
