"""The base of all options classes, the types of their values, and their form as plain YAML values.

A component's options are a dataclass in the `options.py` of its package, which imports neither torch nor pydantic.
The docstring under each field is its entry in docs/keys.md. `config/validation.py` checks values against the classes.
"""

import dataclasses
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

from bert_recipes.errors import UserError, suggest

TARGET = "_target_"  # The key that names a class, as `package.Class`.
NOT_A_KEY = {"is_key": False}  # The metadata of a field that a recipe cannot state.
DEFAULT_TOKENIZER = "bert-base-uncased"

_COUNTED = re.compile(r"((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(ba|sp|ep|tok|dur|sec)")
_CLOCK = re.compile(r"(?:(\d+)h)?(?:(\d+)m)?(?:(\d+)s)?")


@dataclass(frozen=True)
class Duration:
    """A span of training, written as in Composer: `500ba`, `2ep`, `4096sp`, `1e9tok`, `0.06dur` or `30m`."""

    value: Fraction
    unit: str

    @classmethod
    def parse(cls, text: str) -> "Duration":
        """Raises `ValueError` with the forms that are understood."""
        text = text.strip().lower()
        if counted := _COUNTED.fullmatch(text):
            duration = cls(Fraction(counted[1].replace("_", "")), counted[2])
            if duration.unit in ("dur", "ep") or duration.value.denominator == 1:
                return duration
        elif text and (clock := _CLOCK.fullmatch(text)):
            hours, minutes, seconds = (int(part or 0) for part in clock.groups())
            return cls(Fraction(3600 * hours + 60 * minutes + seconds), "sec")
        raise ValueError("a duration such as 500ba (steps), 4096sp (samples), 2ep (epochs), 0.1dur (of the run) or 90s")

    def __str__(self) -> str:
        return f"{self.value if self.value.denominator == 1 else float(self.value)}{self.unit}"


@dataclass(frozen=True)
class Rule:
    """A limit on a value, for use in `Annotated`."""

    description: str
    holds: Callable[[Any], bool]


AboveZero = Rule("above 0", lambda d: d.value > 0)
Count = Annotated[int, Rule("at least 1", lambda n: n >= 1)]
Natural = Annotated[int, Rule("at least 0", lambda n: n >= 0)]
Limit = Annotated[int, Rule("at least 1, or -1 for no limit", lambda n: n >= 1 or n == -1)]
Seed = Annotated[int, Rule("from 0 to 4000000000", lambda n: 0 <= n <= 4_000_000_000)]
Length = Annotated[int, Rule("at least 4", lambda n: n >= 4)]
Positive = Annotated[float, Rule("above 0", lambda x: x > 0)]
UpToOne = Annotated[Positive, Rule("at most 1", lambda x: x <= 1)]
NonNegative = Annotated[float, Rule("at least 0", lambda x: x >= 0)]
BelowOne = Annotated[float, Rule("at least 0 and below 1", lambda x: 0 <= x < 1)]
Share = Annotated[float, Rule("from 0 to 1", lambda x: 0 <= x <= 1)]
MaskRate = Annotated[float, Rule("above 0 and below 1", lambda x: 0 < x < 1)]
Seconds = Annotated[Duration, Rule("a time such as 90s or 10m", lambda d: d.unit == "sec")]
Span = Annotated[
    Duration,
    Rule("in ba, sp, ep, tok or dur, not in time", lambda d: d.unit != "sec"),
    Rule("at most 1dur", lambda d: d.unit != "dur" or d.value <= 1),
]


@dataclass
class Options:
    """A frozen section of a recipe. `frozen=True` would bar a user's plain dataclass from adding keys to one."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise dataclasses.FrozenInstanceError(f"Cannot assign to {name}. Use dataclasses.replace.")
        super().__setattr__(name, value)


@dataclass
class Extensible(Options):
    """A section that takes any key. Those that are not fields are in `others`, and are checked later."""

    others: dict[str, Any] = field(default_factory=dict, kw_only=True, metadata=NOT_A_KEY)


@dataclass
class Component(Extensible):
    """A class, by a built-in name or by its import path. All other keys are its arguments."""

    name: str | None = None
    _target_: str | None = None


Section = TypeVar("Section", bound=Options)


def updated(section: Section, changes: Mapping[str, Any]) -> Section:
    """Returns a copy with new values for some dotted keys."""
    for key, value in changes.items():
        name, dot, rest = key.partition(".")
        value = updated(getattr(section, name), {rest: value}) if dot else value
        section = dataclasses.replace(section, **{name: value})
    return section


def with_defaults(section: Section, **defaults: Any) -> Section:
    """Returns a copy in which each of these keys that is unset has its default."""
    return updated(section, {name: value for name, value in defaults.items() if getattr(section, name) is None})


def class_name(component: Any) -> str:
    """Returns the built-in name or the `_target_` that a recipe gives for a task, an optimizer or a schedule."""
    return component if isinstance(component, str) else str(getattr(component, TARGET, None) or component.name)


def as_list(value: list[str] | str | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def key_fields(kind: Any) -> dict[str, "dataclasses.Field[Any]"]:
    return {item.name: item for item in dataclasses.fields(kind) if item.init and item.metadata != NOT_A_KEY}


def subsections(hint: Any) -> list[type]:
    """Returns the options classes that a field of this type may hold."""
    members = get_args(hint) if get_origin(hint) is types.UnionType else [hint]
    return [kind for kind in members if isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind != Duration]


def all_keys(kind: Any, prefix: str = "") -> Iterator[str]:
    """Yields the dotted name of each key in a section and below it."""
    for name, item in key_fields(kind).items():
        yield prefix + name
        for section in subsections(item.type):
            yield from all_keys(section, f"{prefix}{name}.")


def unknown_key(prefix: str, name: str, valid: Sequence[str]) -> UserError:
    """Returns the error for a key. `valid` are the dotted keys in and below the section that `prefix` leads to."""
    siblings = {key for key in valid if "." not in key}
    if name == TARGET:
        hint = f"{prefix[:-1] or 'The recipe'} takes no {TARGET}. Give a class of your own a name of its own."
    elif deeper := [key for key in valid if key.endswith(f".{name}")]:
        hint = f"Did you mean '{prefix}{deeper[0]}'?"
    else:
        hint = suggest(name, siblings) if siblings else f"{prefix[:-1]} takes no keys."
    return UserError(f"Unknown key '{prefix}{name}'. {hint}")


def to_plain(value: Any) -> Any:
    """Returns options as the values that YAML and JSON can hold."""
    if isinstance(value, Duration | Path):
        return str(value)
    if dataclasses.is_dataclass(value):
        plain = {name: to_plain(getattr(value, name)) for name in key_fields(value)} | getattr(value, "others", {})
        for section, _, name in (key.rpartition(".") for key in sorted(getattr(value, "automatic", ()))):
            (plain[section] if section else plain)[name] = "auto"  # A recipe's key that has not been chosen yet.
        return plain
    if isinstance(value, dict):
        return {name: to_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return value


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns nested sections into dotted keys."""
    flat = {}
    for name, value in values.items():
        key = f"{prefix}{name}"  # YAML reads a name such as 2024 as a number.
        flat.update(flatten(value, f"{key}.") if isinstance(value, dict) and value else {key: value})
    return flat
