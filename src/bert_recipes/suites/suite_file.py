"""Reads a suite's file and overrides into one form, whichever of the usual ways they are written in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bert_recipes.config.files import find_recipe
from bert_recipes.config.load import interpolate, read_override, read_values
from bert_recipes.config.merging import merge
from bert_recipes.config.parsing import all_keys, parse
from bert_recipes.config.schema import LabelledRecipe
from bert_recipes.errors import UserError, nearest

Section = dict[str, Any]
_ALIASES = {
    "seed": "seeds",
    "extends": "recipe",
    "metric": "best_metric",
    "train": "train_file",
    "test": "test_file",
    **dict.fromkeys(("dev", "eval", "validation", "dev_file", "validation_file"), "eval_file"),
}
_WRAPPERS = ("defaults", "shared", "overrides")  # Their keys count as if they stood beside them.
_EXAMPLE = "tasks: {reviews: {train_file: train.csv, eval_file: dev.csv}}"
# An entry that is only a text, as in `ner: ner.yaml`, is short for this key.
_SHORT_FOR = {"tasks": "recipe", "models": "load_path"}


@dataclass
class _Own:
    """The top-level keys that are not handed to the jobs."""

    name: str | None = None
    run_name: str | None = None
    save_folder: str | None = None
    parallel: bool = True
    tasks: dict[str, Any] = field(default_factory=dict)
    models: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SuiteFile:
    name: str
    folder: str
    parallel: bool
    shared: Section
    tasks: dict[str, Section]
    models: dict[str, Section]


def _read_section(values: Any, where: str) -> Section:
    """Returns the keys under their own names, with dotted ones such as `optimizer.lr` made into sections."""
    if isinstance(values, list) and all(isinstance(item, str) for item in values):  # As on the command line.
        changes = [read_override(item) for item in values]
        values = {}
        for change in changes:
            values = merge(values, change)
    if not isinstance(values, dict | None):
        raise UserError(f"{where} is {values!r}, but must be a section of keys.")
    section: Section = {}
    written: dict[str, str] = {}
    for key, value in (values or {}).items():
        key = str(key).strip()
        name = _ALIASES.get(key, key)
        if written.setdefault(name, key) != key:
            raise UserError(f"{where} has both {written[name]} and {key}, which are one setting. Keep one of them.")
        if key == "seed" and isinstance(value, int):  # It is one seed, where `seeds: 3` is three.
            value = [value]
        if key == "task" and isinstance(value, str) and not value.endswith((".yaml", ".yml")):
            value = {"name": value}  # In this form, `task.OPTION` can be added to it.
        for part in reversed(name.split(".")):
            value = {part: value}
        section = merge(section, _read_section(value[key], f"{where}.{key}") if key in _WRAPPERS else value)
    return section


def _named(entry: Any, kind: str) -> tuple[str, Any]:
    """Returns the name and the settings of an entry in a list of tasks or of models."""
    if isinstance(entry, str):
        return Path(entry).stem if kind == "tasks" else entry, entry
    if isinstance(entry, dict) and entry.get("name") is not None:
        return str(entry["name"]), {key: value for key, value in entry.items() if key != "name"}
    if isinstance(entry, dict) and len(entry) == 1:
        return next((str(name), settings) for name, settings in entry.items())
    raise UserError(f"An entry under {kind} has no name: {entry!r}. Add `name: NAME` to it.")


def _read_entries(entries: Any, kind: str) -> dict[str, Section | None]:
    """Returns the tasks or the models by name. One that has no settings at all is None."""
    if isinstance(entries, dict):
        pairs = [(str(name), settings) for name, settings in entries.items()]
    elif isinstance(entries, list | None):
        pairs = [_named(entry, kind) for entry in entries or []]
    else:
        raise UserError(f"{kind} is {entries!r}, but must be a list, or a section with an entry for each name.")
    read: dict[str, Section | None] = {}
    for name, settings in pairs:
        if name in read:
            raise UserError(f"Two entries under {kind} are named '{name}'. Give each a name of its own.")
        settings = {_SHORT_FOR[kind]: settings} if isinstance(settings, str) else settings
        read[name] = None if settings is None else _read_section(settings, f"{kind}.{name}")
    return read


def _read_layer(values: Section, where: str) -> Section:
    layer = _read_section(values, where)
    return layer | {kind: _read_entries(layer[kind], kind) for kind in _SHORT_FOR if kind in layer}


def _locate(text: Any, beside: Path) -> Any:
    """A relative path may lead from the current folder, as in any recipe, or from the suite's file."""
    if isinstance(text, list):
        return [_locate(item, beside) for item in text]
    if not isinstance(text, str) or not text or not (beside / text).exists():
        return text
    if not Path(text).exists():
        return str(beside / text)
    if not Path(text).samefile(beside / text):
        raise UserError(f"'{text}' is both in this folder and in {beside}. Give the absolute path of the one you mean.")
    return text


def _located(section: Section, beside: Path) -> Section:
    is_path = {key for key in section if key in _SHORT_FOR.values() or key.endswith("_file")}
    return {key: _locate(value, beside) if key in is_path else value for key, value in section.items()}


def _without(section: Section, change: Section) -> Section:
    """Returns the section without the keys that `change` sets."""
    kept = {key: value for key, value in section.items() if key not in change}
    both = [key for key in change if isinstance(change[key], dict) and isinstance(section.get(key), dict)]
    return kept | {key: _without(section[key], change[key]) for key in both}


def _overridden(values: Section, overrides: Sequence[str]) -> Section:
    """A key on the command line holds for every job, also where the file gives a task or a model its own value."""
    changes = [_read_layer(read_override(override), "The command line") for override in overrides]
    for kind in _SHORT_FOR:
        entries = {name: settings or {} for name, settings in values.get(kind, {}).items()}
        for change in changes:
            entries = {name: _without(settings, change) for name, settings in entries.items()}
        for name, settings in (entry for change in changes for entry in change.get(kind, {}).items()):
            if name not in entries and (match := nearest(name, entries)) and _SHORT_FOR[kind] not in (settings or ()):
                raise UserError(f"There is no {kind}.{name}. Did you mean '{kind}.{match}'?")
            if settings is not None:
                entries[name] = merge(entries.get(name, {}), settings)
            elif entries.pop(name, None) is None:
                raise UserError(f"There is no {kind}.{name} to drop. The {kind} are: {', '.join(entries) or 'none'}.")
        values = {**values, kind: entries}
    for change in changes:
        values = merge(values, {key: value for key, value in change.items() if key not in _SHORT_FOR})
    return values


def _check_own_keys(shared: Section) -> None:
    """The jobs' recipes would refuse a slip in one of the suite's own keys too, but could not say what was meant."""
    own = [*all_keys(_Own), "seeds", "recipe", *_WRAPPERS]
    known = [*own, *(key for key in all_keys(LabelledRecipe) if "." not in key)]
    for key in shared:
        if key not in known and (match := nearest(key, known)) in own:
            raise UserError(f"Unknown key '{key}'. Did you mean '{match}'?")


def read_suite_file(name: str, overrides: Sequence[str]) -> SuiteFile:
    if not Path(name).expanduser().is_file():
        raise UserError(f"There is no suite file {name}. Write one with lines such as `{_EXAMPLE}`.")
    path = find_recipe(name)
    values = _overridden(_read_layer(read_values(name)[0], name), overrides)
    values = interpolate(values, {*all_keys(_Own), *all_keys(LabelledRecipe), "seeds", "recipe"})
    own: _Own = parse(_Own, {key: values.pop(key) for key in all_keys(_Own) if key in values})
    _check_own_keys(values)
    if not own.tasks:
        raise UserError(f"{name} leaves no task to run. Add one, as in `{_EXAMPLE}`.")
    title = own.name or own.run_name or path.stem
    folder = (own.save_folder or "runs/{run_name}").replace("{run_name}", title).rstrip("/")
    return SuiteFile(
        title,
        folder if "://" in folder else str(Path(folder).expanduser()),
        own.parallel,
        _located(values, path.parent),
        {task: _located(settings, path.parent) for task, settings in own.tasks.items()},
        {model: _located(settings, path.parent) for model, settings in own.models.items()},
    )
