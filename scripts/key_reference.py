"""Writes docs/keys.md from the options classes: `python scripts/key_reference.py`. A test checks that it is current."""

import ast
import dataclasses
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from bert_recipes.config.schema import LabelledRecipe, PretrainingRecipe, Recipe
from bert_recipes.options import Duration, key_fields, subsections, to_plain

PAGE = Path(__file__).resolve().parents[1] / "docs/keys.md"
HEAD = """\
# Recipe keys

`scripts/key_reference.py` writes this page from the options classes.
[Recipes](recipes.md) explains files, overrides and durations.
The defaults are those of a recipe that extends nothing. A key with no default is unset.
"""
_HEADER = "| Key | Values | Default | Meaning |\n|---|---|---|---|\n"
_WORDS = {int: "integer", float: "number", bool: "true, false", str: "text", Duration: "duration"}
_COMPOSERS = ("algorithms", "callbacks", "loggers")  # In these, a component's options are listed in its row.


def descriptions(kind: type) -> dict[str, str]:
    """Returns the docstring under each field."""
    found = {}
    for base in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        for field, after in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = " ".join(after.value.value.split())
    return found


def values(hint: Any) -> list[str]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return [f"`{choice}`" for choice in arguments]
    if origin in (list, tuple, dict):
        return ["section" if origin is dict else "list"]
    if origin:
        return [word for part in (arguments[:1] if origin is Annotated else arguments) for word in values(part)]
    return [_WORDS[hint]] if hint in _WORDS else []


def default(field: dataclasses.Field) -> str:
    if field.default is dataclasses.MISSING:
        return "required" if field.default_factory is dataclasses.MISSING else ""
    text = str(to_plain(field.default))
    return "" if field.default is None else f"`{text.lower() if isinstance(field.default, bool) else text}`"


def tables(kind: type, title: str, prefix: str = "", without: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the table of a section's own keys, and then those of the sections in it."""
    described, rows, below = descriptions(kind), [], []
    for name, field in key_fields(kind).items():
        if name in without:
            continue
        meaning, sections = described.get(name, ""), subsections(field.type)
        if sections and prefix[:-1] in _COMPOSERS:
            rows.append((name, "section", "", ", ".join(f"`{option}`" for option in key_fields(sections[0]))))
        elif sections and name not in ("task", "eval_loader"):
            below += tables(sections[0], f"`{prefix}{name}`", f"{prefix}{name}.")
        else:
            rows.append((name, ", ".join(values(field.type)) or "section", default(field), meaning))
    docstring = inspect.cleandoc(kind.__doc__ or "")
    preface = "" if not prefix or docstring.startswith(f"{kind.__name__}(") else f"{docstring}\n\n"
    lines = "".join(f"| `{name}` | {' | '.join(rest)} |\n" for name, *rest in rows)
    yield f"{'###' if prefix else '##'} {title}\n\n{preface}{_HEADER}{lines}"
    yield from below


def page() -> str:
    shared = tuple(key_fields(Recipe))
    parts = [
        *tables(Recipe, "All tasks"),
        *tables(PretrainingRecipe, "Pre-training", without=shared),
        *tables(LabelledRecipe, "Fine-tuning", without=shared),
    ]
    return "\n".join([HEAD, *parts])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
