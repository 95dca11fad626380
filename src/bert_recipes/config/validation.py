"""Checks plain YAML values against options classes and type hints, with pydantic. Each error names its key.

pydantic's own rules are tightened or loosened to suit YAML: `true` is no number, `.inf` is no rate, `7` is a name, a
choice may have any case, and a blank value means "none" where that is possible, and otherwise the default.
"""

import contextlib
import dataclasses
import functools
import inspect
import re
import types
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import pydantic
from pydantic import AfterValidator, BeforeValidator, PlainValidator
from pydantic_core import ErrorDetails, PydanticCustomError
from typing_extensions import NotRequired, TypedDict

from bert_recipes.console import notice
from bert_recipes.errors import UserError, nearest
from bert_recipes.options import TARGET, Duration, Extensible, Rule, all_keys, key_fields, subsections, unknown_key

_SPELT_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}(_\d{3})+|\+[1-9]\d*")
_UNIONS = (Union, types.UnionType)
_TEXT, _LIST, _SECTION = "text", "a list", "a section of keys"
# What a value must be, by the first word of pydantic's type of error.
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "string": _TEXT,
    "list": _LIST,
    "dict": _SECTION,
}


def _must_be(*expected: str) -> PydanticCustomError:
    return PydanticCustomError("must_be", "A wrong value", {"expected": expected})


def _number(value: Any) -> Any:
    """Reads a text such as 10_000, or one from the environment. It returns None for what pydantic must not take."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = int(value, 0) if value.startswith(("0x", "0b")) else float(value)
    return value if type(value) in (int, float) and abs(value) < float("inf") else None


def _duration(value: Any) -> Duration:
    try:
        return Duration.parse(f"{value}ep" if type(value) is int else str(value))
    except ValueError as error:
        raise _must_be(str(error)) from None


def _untyped(value: Any) -> Any:
    """Where no type tells a name from a number, `10_000` and `+1` are numbers, and `2024_01` and `007` are names."""
    if isinstance(value, list):
        return [*map(_untyped, value)]
    if isinstance(value, dict):
        return {name: _untyped(item) for name, item in value.items()}
    return int(value) if isinstance(value, str) and _SPELT_NUMBER.fullmatch(value) else value


_Text = Annotated[pydantic.StrictStr, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
_SCALARS: dict[Any, Any] = {
    int: Annotated[int, BeforeValidator(_number)],
    float: Annotated[float, BeforeValidator(_number)],
    bool: pydantic.StrictBool,
    str: _Text,
    Path: Annotated[_Text, AfterValidator(lambda text: Path(text).expanduser())],
    Duration: Annotated[Any, PlainValidator(_duration)],
    Any: Annotated[Any, PlainValidator(_untyped)],
    type(None): None,
}


def _obeying(rule: Rule, value: Any) -> Any:
    if not rule.holds(value):
        raise _must_be(rule.description)
    return value


def _choice(choices: tuple[str, ...], value: Any) -> str:
    if not (isinstance(value, str) and value.lower() in choices):
        raise _must_be(*choices)
    return value.lower()


def _of_length(length: int, value: Any) -> Any:
    if not isinstance(value, list) or len(value) != length:
        raise _must_be(f"{_LIST} of {length}")
    return value


def _union(members: tuple[Any, ...]) -> Any:
    if type(None) in members:
        others = _union(tuple(member for member in members if member is not type(None)))
        return Annotated[others | None, BeforeValidator(lambda value: None if value == "" else value)]
    if len(members) == 1:
        return _for_yaml(members[0])
    if len(members) == 2 and all(map(dataclasses.is_dataclass, members)):  # A built-in class, and the user's own.
        tagged = (Annotated[_section(kind), pydantic.Tag(str(hasattr(kind, TARGET)))] for kind in members)
        has_target = pydantic.Discriminator(lambda value: str(isinstance(value, dict) and bool(value.get(TARGET))))
        return Annotated[Union[tuple(tagged)], has_target]  # noqa: UP007
    # A number that broke a number's rule, or that was meant as a switch, must not pass as text instead.
    numbers = (int, float, bool)
    has_number = any((get_args(member) or (member,))[0] in numbers and not _is_list(member) for member in members)
    checked = tuple(pydantic.StrictStr if member is str and has_number else _for_yaml(member) for member in members)
    return Annotated[Union[checked], pydantic.Field(union_mode="left_to_right")]  # noqa: UP007


def _is_list(hint: Any) -> bool:
    return get_origin(hint) in (list, tuple)


@functools.cache
def _section(kind: Any) -> Any:
    """Returns a type that pydantic checks as a dict of the class's keys, and turns into an instance."""
    fields, hints = key_fields(kind), get_type_hints(kind, include_extras=True)

    def stated(values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        kept = {}
        for name, value in values.items():
            takes_default = name == TARGET or (name in fields and type(None) not in get_args(hints[name]))
            is_blank = value is None and takes_default
            if name not in fields and not (is_blank or issubclass(kind, Extensible)):
                raise PydanticCustomError("unknown_key", "An unknown key", {"name": str(name), "section": kind})
            if not is_blank:
                kept[str(name)] = value
        return kept

    def build(values: dict[str, Any]) -> Any:
        others = {name: values.pop(name) for name in [*values] if name not in fields}
        return kind(**values, **({"others": others} if others else {}))

    keys = {}
    for name, field in fields.items():
        is_required = field.default is field.default_factory is dataclasses.MISSING
        keys[name] = _for_yaml(hints[name]) if is_required else NotRequired[_for_yaml(hints[name])]
    shape = pydantic.with_config({"extra": "allow"})(TypedDict(kind.__name__, keys))  # type: ignore[operator]
    return Annotated[shape, BeforeValidator(stated), AfterValidator(build)]


def _for_yaml(hint: Any) -> Any:
    """Returns the type with YAML's rules in each of its parts."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        rules = (AfterValidator(functools.partial(_obeying, rule)) for rule in arguments[1:])
        return Annotated[(_for_yaml(arguments[0]), *rules)]
    if origin in _UNIONS:
        return _union(arguments)
    if origin is Literal:
        return Annotated[Any, PlainValidator(functools.partial(_choice, arguments))]
    if subsections(hint):
        return _section(hint)
    if origin not in (dict, list, tuple) or not arguments:  # A task's own key may have any type. It goes unchecked.
        return _SCALARS.get(hint, _SCALARS[Any])
    if origin is dict:
        return dict[Annotated[Any, PlainValidator(lambda name: str(name))], _for_yaml(arguments[1])]  # type: ignore[misc]
    if origin is tuple and arguments[-1] is Ellipsis:
        return Annotated[_for_yaml(list[arguments[0]]), AfterValidator(tuple)]  # type: ignore[valid-type]
    if origin is tuple:
        items = origin[tuple(map(_for_yaml, arguments))]
        return Annotated[items, BeforeValidator(functools.partial(_of_length, len(arguments)))]
    return origin[_for_yaml(arguments[0])]


@functools.cache
def _adapter(hint: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(_for_yaml(hint))


def _locate(error: ErrorDetails, value: Any, key: str) -> tuple[str, Any]:
    """Returns the dotted key and the value that an error is about. Its location also names the members of unions."""
    for part in error["loc"][: -1 if error["type"] == "missing" else None]:  # A missing key may be there, but blank.
        if isinstance(value, list) and isinstance(part, int):
            key, value = f"{key}[{part}]", value[part]
        elif isinstance(value, dict) and part in value:
            key, value = f"{key}.{part}".lstrip("."), value[part]
    return key, value


def _explain(errors: list[ErrorDetails], values: Any, root: str) -> UserError:
    """Puts the first mistake into words. A missing key comes last, since it may only be misspelt or misplaced."""
    errors.sort(key=lambda error: error["type"] == "missing")
    located = [(*_locate(error, values, root), error) for error in errors]
    key, value, error = located[0]
    for other in located:  # If one member of a union got further into the value, that member was meant.
        is_inside = other[0].startswith((f"{key}.", f"{key}["))
        if is_inside or (other[0] == key and other[2]["type"] in ("unknown_key", "missing") != error["type"]):
            key, value, error = other
            break
    prefix = f"{key}." if key else ""
    if error["type"] == "unknown_key":
        return unknown_key(prefix, error["ctx"]["name"], [*all_keys(error["ctx"]["section"])])
    if error["type"] == "missing":
        name = f"{prefix}{error['loc'][-1]}"
        return UserError(f"{name} is not set. Add it to the recipe, or pass {name}=VALUE.")
    expected = [*dict.fromkeys(words for place, _, item in located if place == key for words in _expected(item, key))]
    match = nearest(value, expected) if isinstance(value, str) else None
    hint = f" Did you mean '{match}'?" if match else ""
    if expected == [_TEXT] and isinstance(value, bool | float):
        hint = " YAML reads words such as yes and no as values, so put it in quotes."
    return UserError(f"{key} is {value!r}, but must be {' or '.join(expected)}.{hint}")


def _expected(error: ErrorDetails, key: str) -> tuple[str, ...]:
    if error["type"] == "must_be":
        return error["ctx"]["expected"]
    words = _EXPECTED[error["type"].partition("_")[0]]
    return (f"{words} (on the command line, {key}.KEY=VALUE)" if words == _SECTION else words,)


def _bare_durations(parsed: Any, value: Any, key: str) -> Iterator[tuple[str, int]]:
    if isinstance(parsed, Duration) and type(value) is int and value:
        yield key, value
    elif dataclasses.is_dataclass(parsed) and isinstance(value, dict):
        for name in key_fields(parsed).keys() & value.keys():
            yield from _bare_durations(getattr(parsed, name), value[name], f"{key}.{name}".lstrip("."))


def parse(hint: Any, value: Any, key: str = "") -> Any:
    """Returns `value` as an instance of the type `hint`. `key` is its dotted name."""
    try:
        parsed = _adapter(hint).validate_python(value)
    except pydantic.ValidationError as error:
        raise _explain(error.errors(), value, key) from None
    for name, number in sorted(_bare_durations(parsed, value, key)):
        notice(f"{name}={number} has no unit, so it counts epochs, as in Composer. For steps, write {number}ba.")
    return parsed


def _checkable(hint: Any) -> Any:
    """Returns the part of an argument's type hint that YAML can give, or `Any` if values have to go unchecked."""
    origin, arguments = get_origin(hint), get_args(hint)
    if hint in [*_SCALARS]:
        return hint
    if origin is Annotated:
        return hint if all(isinstance(rule, Rule) for rule in arguments[1:]) else _checkable(arguments[0])
    if origin is Literal:
        return hint if all(isinstance(value, str) and value.islower() for value in arguments) else Any
    if origin in _UNIONS:
        # No YAML value is a tensor, say, so `float | Tensor` asks for a float.
        plain = (*_SCALARS, list, tuple, dict, object)
        parts = tuple(_checkable(m) for m in arguments if m in plain or get_origin(m) or not isinstance(m, type))
        return Any if Any in parts or set(parts) <= {type(None)} else Union[parts]  # noqa: UP007
    is_uniform_tuple = origin is tuple and len({*arguments}) == 1
    if arguments and (origin is list or is_uniform_tuple or (origin is dict and arguments[0] is str)):
        return hint if all(_checkable(argument) == argument for argument in arguments) else Any
    return Any


def check_options(cls: type, options: dict[str, Any], key: str, supplied: Collection[str] = ()) -> dict[str, Any]:
    """Returns a component's options as its class's type hints ask for them. The trainer gives those in `supplied`."""
    parameters = inspect.signature(cls).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
    hints, checked = {}, {}
    with contextlib.suppress(NameError, TypeError):  # A hint may name something that only a type checker imports.
        hints = get_type_hints(cls.__init__, include_extras=True)  # type: ignore[misc]
    for name, value in options.items():
        if name in supplied or (name not in named and not takes_any):
            raise unknown_key(f"{key}.", name, [other for other in named if other not in supplied])
        hint = _checkable(hints.get(name, Any))
        if value is not None or hint is Any or type(None) in get_args(hint):  # Otherwise a blank means the default.
            checked[name] = parse(hint, value, f"{key}.{name}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in checked and name not in supplied:
            raise UserError(f"{key}.{name} is not set. Add it to the recipe, or pass {key}.{name}=VALUE.")
    return checked
