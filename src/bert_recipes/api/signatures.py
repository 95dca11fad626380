"""Reads a command's parameters from its signature and docstring, and checks a Python call against them.

A parameter's annotation gives its type and choices, and its entry under `Args:` gives its help. The CLI makes its flags
from the same `Parameter`s, so a value is checked alike whether it was typed in a shell or passed in Python.
"""

import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from typing_extensions import Unpack

from bert_recipes.errors import UserError, suggest


@dataclass(frozen=True)
class Range:
    """The numbers that a parameter takes."""

    description: str
    low: float
    high: float = math.inf


PathLike = str | os.PathLike[str]
PathLikes = PathLike | Sequence[PathLike]
Count = Annotated[int, Range("a whole number above 0", 0)]
Positive = Annotated[float, Range("a number above 0", 0)]
LineNumber = Annotated[int, Range("a line's number, or 0 for no header", -1)]
Device = Literal["cpu", "gpu"]

_DESCRIPTIONS = {int: "a whole number", float: "a number", str: "a text"}
_NAMED_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: inspect._ParameterKind
    default: Any
    help: str
    value_type: type | None = None  # `str`, `int` or `float`.
    range: Range | None = None  # Both ends are excluded.
    choices: tuple[str, ...] = ()  # They are allowed beside any value of `value_type`.
    is_switch: bool = False
    is_path: bool = False
    is_optional: bool = False
    is_unchecked: bool = False  # It also takes objects that only Python can pass, which the function checks itself.
    count: int | Literal["+"] | None = None  # The length of a list, or None for a single value.

    @property
    def is_required(self) -> bool:
        is_variadic = self.kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        return self.default is inspect.Parameter.empty and not (self.is_optional or is_variadic)

    @property
    def description(self) -> str:
        """What a single value must be, as in "a whole number or 'auto'"."""
        typed = self.range.description if self.range else _DESCRIPTIONS.get(self.value_type or NoneType)
        kinds = ["a path" if self.is_path else typed, *map(repr, self.choices), self.is_switch and "True or False"]
        return " or ".join(kind for kind in kinds if kind)

    def parse(self, text: str) -> Any:
        """Returns the single value that `text` spells. It raises `ValueError` if that is not a valid one."""
        if text in self.choices:
            return text
        if self.value_type is None:
            raise ValueError(text)
        value = self.value_type(text)
        if self.range and not self.range.low < value < self.range.high:
            raise ValueError(text)
        return value

    def checked(self, value: Any) -> Any:
        """Returns a value from Python as the CLI would have parsed it. One value alone stands for a list of one."""
        if self.is_unchecked:
            return value
        if self.count is None:
            return self._checked_item(value)
        is_single = isinstance(value, str | bytes) or not isinstance(value, Iterable)
        items = [*map(self._checked_item, [value] if is_single else value)]
        if self.count not in ("+", len(items)) or (self.is_required and not items):
            raise UserError(f"{self.name} has {len(items)} value(s), but needs {self.count}.".replace("+", "1 or more"))
        return items or None

    def _checked_item(self, value: Any) -> Any:
        if self.is_switch and isinstance(value, bool):
            return value
        if self.is_path and not isinstance(value, str | os.PathLike):
            raise UserError(f"{self.name} is given as a {type(value).__name__}. Give its path.")
        try:
            return self.parse(os.fspath(value) if isinstance(value, os.PathLike) else str(value))
        except ValueError:
            raise UserError(f"{self.name} is {value!r}, but must be {self.description}.") from None


def _traits(annotation: Any) -> dict[str, Any]:
    """Returns the fields of `Parameter` that an annotation decides."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return {name: value for member in arguments for name, value in _traits(member).items()}
    if origin in (Sequence, tuple):
        return {**_traits(arguments[0]), "count": "+" if origin is Sequence else len(arguments)}
    if origin is Annotated:
        return {"value_type": arguments[0], "range": arguments[1]}
    if origin is Literal:
        return {"choices": arguments}
    if origin is os.PathLike:
        return {"is_path": True}
    if annotation in _DESCRIPTIONS:
        return {"value_type": annotation}
    return {{bool: "is_switch", NoneType: "is_optional"}.get(annotation, "is_unchecked"): True}


def description_of(function: Callable[..., Any]) -> str:
    """Returns the text of a docstring that stands before its first section."""
    return re.split(r"\n\n\w+:\n", inspect.getdoc(function) or "")[0]


def _help_texts(documented: Any) -> dict[str, str]:
    """Returns the entries of a docstring's `Args:` section by their names."""
    section = (inspect.getdoc(documented) or "").partition("Args:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    \**(\w+): (.*(?:\n        .*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def _group_parameters(group: Any) -> list[Parameter]:
    """Returns the keywords of a `TypedDict`, followed by those that it inherits."""
    inherited = [item for base in group.__orig_bases__ if isinstance(base, type) for item in _group_parameters(base)]
    help_texts, known = _help_texts(group), {parameter.name for parameter in inherited}
    direct = [
        Parameter(name, inspect.Parameter.KEYWORD_ONLY, None, help_texts.get(name, ""), **_traits(annotation))
        for name, annotation in group.__annotations__.items()
        if name not in known
    ]
    return direct + inherited


@functools.cache
def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    """Returns a command's parameters, with `**keywords: Unpack[Group]` replaced by that group's keywords."""
    help_texts = _help_texts(function)
    parameters = []
    for name, item in inspect.signature(function).parameters.items():
        if get_origin(item.annotation) is Unpack:
            parameters += _group_parameters(get_args(item.annotation)[0])
        else:
            traits = _traits(item.annotation)
            parameters.append(Parameter(name, item.kind, item.default, help_texts.get(name, ""), **traits))
    return parameters


def command(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes a function refuse a wrong argument with a `UserError`. `None` stands for a parameter's default.

    A `{NAME}` in the docstring is filled in with that constant of the function's module.
    """
    function.__doc__ = (function.__doc__ or "").format_map(function.__globals__)

    @functools.wraps(function)
    def checked(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        positional, named = _checked_arguments(checked, arguments, keywords)
        return function(*positional, **named)

    return checked


def _checked_arguments(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    parameters, name = parameters_of(function), function.__name__
    by_position = [item for item in parameters if item.kind < inspect.Parameter.VAR_POSITIONAL]
    by_name = {item.name: item for item in parameters if item.kind in _NAMED_KINDS}
    variadic = {item.kind: item for item in parameters if item not in by_position and item.name not in by_name}
    given = dict(zip((item.name for item in by_position), arguments, strict=False))
    further = arguments[len(by_position) :]
    if further and inspect.Parameter.VAR_POSITIONAL not in variadic:
        raise UserError(f"{name}() takes {len(by_position)} argument(s) by position. Give the others by their names.")
    recipe_keys = {key: value for key, value in keywords.items() if key not in by_name}
    if recipe_keys and inspect.Parameter.VAR_KEYWORD not in variadic:
        unknown = next(iter(recipe_keys))
        raise UserError(f"{name}() has no option '{unknown}'. {suggest(unknown, by_name, 'options')}")
    if twice := given.keys() & keywords.keys() & by_name.keys():
        raise UserError(f"{name}() is given {min(twice)} twice. Give it once.")
    given |= {key: value for key, value in keywords.items() if key in by_name}

    def value_of(parameter: Parameter) -> Any:
        if (value := given.get(parameter.name)) is not None:
            return parameter.checked(value)
        if parameter.is_required:
            raise UserError(f"{name}() needs {parameter.name}. See help(bert_recipes.{name}).")
        return None if parameter.default is inspect.Parameter.empty else parameter.default

    positional = [*map(value_of, by_position)]
    positional += [variadic[inspect.Parameter.VAR_POSITIONAL].checked(value) for value in further]
    named = {key: value_of(item) for key, item in by_name.items() if item not in by_position}
    return positional, {key: value for key, value in named.items() if value is not None} | recipe_keys
