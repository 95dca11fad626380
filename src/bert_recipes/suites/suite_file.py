"""Reads a suite's file and its overrides, and finds the data that they name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bert_recipes.config.environment import environment_values
from bert_recipes.config.files import GLUE_TASKS
from bert_recipes.config.load import interpolate, read_values
from bert_recipes.config.merging import merge, read_override
from bert_recipes.config.schema import LabelledRecipe
from bert_recipes.config.validation import parse
from bert_recipes.errors import UserError, nearest
from bert_recipes.options import all_keys
from bert_recipes.paths import hub_id, is_hub_id
from bert_recipes.readers.files import file_kind
from bert_recipes.stores import is_remote

Section = dict[str, Any]
SHIPPED_SUITES = {"glue": GLUE_TASKS}
HUB_KEYS = ("dataset", "data_subset", "train_split", "eval_split")
_EXAMPLE = "tasks: {reviews: {train_file: train.csv, eval_file: dev.csv}}"
_ENTRIES = {"tasks": "recipe", "models": "load_path"}  # The sections of named entries, each with its key of a path.


@dataclass
class TaskKeys:
    """The keys of a task that no fine-tuning recipe has. At the top level, they hold for all tasks."""

    seeds: Any = None  # A list, or a count.
    recipe: str | None = None
    after: str | None = None  # The task whose fine-tuned model this one starts from.
    metrics: list[str] | None = None  # The score is their mean at the last step, and not the best `best_metric`.
    data_local: str | None = None  # A folder with a local copy of each `data_subset`.


@dataclass
class _SuiteKeys:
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
    private_values: Sequence[Any] = ()  # Those that came from the environment.


def take_keys(kind: Any, values: Section) -> Any:
    """Removes the keys of the dataclass `kind` from `values`, and returns them as one."""
    return parse(kind, {name: values.pop(name) for name in all_keys(kind) if name in values})


def tidy_folder(folder: str) -> str:
    return folder.rstrip("/") if is_remote(folder) else str(Path(folder).expanduser())


def _read_section(values: Any, where: str) -> Section:
    """Returns the keys, with dotted ones such as `optimizer.lr` made into sections."""
    if not isinstance(values, dict | None):
        raise UserError(f"{where} is {values!r}, but must be a section of keys.")
    if values and values.keys() >= {"seed", "seeds"}:
        raise UserError(f"{where} has both seeds and seed, which are one setting. Keep one of them.")
    section: Section = {}
    for key, value in (values or {}).items():
        if key == "seed":
            key, value = "seeds", [value]
        if key == "task" and isinstance(value, str):
            value = {"name": value}  # In this form, `task.OPTION` can be added to it.
        for part in reversed(str(key).split(".")):
            value = {part: value}
        section = merge(section, value)
    return section


def _read_entries(entries: Any, kind: str) -> dict[str, Section | None]:
    """Returns the tasks or the models by name. One that has no settings at all is None."""
    if not isinstance(entries, dict | None):
        raise UserError(f"{kind} is {entries!r}, but must be a section with an entry for each name.")
    return {
        str(name): None if settings is None else _read_section(settings, f"{kind}.{name}")
        for name, settings in (entries or {}).items()
    }


def _read_layer(values: Section, where: str) -> Section:
    layer = _read_section(values, where)
    return layer | {kind: _read_entries(layer[kind], kind) for kind in _ENTRIES if kind in layer}


def _locate(text: Any, beside: Path) -> Any:
    """Resolves a relative path, which may lead from the current folder, as in any recipe, or from the suite's file."""
    if isinstance(text, list):
        return [_locate(item, beside) for item in text]
    if not isinstance(text, str) or not text:
        return text
    if not (beside / text).exists():
        if is_hub_id(text) and not hub_id(text, beside):
            raise UserError(f"{text} does not exist, here or in {beside}. If it is on the hub, write hub:{text}.")
        return text
    if not Path(text).exists():
        return str(beside / text)
    if not Path(text).samefile(beside / text):
        raise UserError(f"'{text}' is both in this folder and in {beside}. Give the absolute path of the one you mean.")
    return text


def _located(section: Section, beside: Path) -> Section:
    is_path = {key for key in section if key in (*_ENTRIES.values(), "data_local") or key.endswith("_file")}
    return {key: _locate(value, beside) if key in is_path else value for key, value in section.items()}


def _without(section: Section, change: Section) -> Section:
    """Returns the section without the keys that `change` sets."""
    kept = {key: value for key, value in section.items() if key not in change}
    both = [key for key in change if isinstance(change[key], dict) and isinstance(section.get(key), dict)]
    return kept | {key: _without(section[key], change[key]) for key in both}


def _overridden(values: Section, overrides: Sequence[str]) -> Section:
    """Applies the overrides. Each holds for every job, also where the file gives a task or a model another value."""
    changes = [_read_layer(read_override(override), "The command line") for override in overrides]
    for kind in _ENTRIES:
        entries = {name: settings or {} for name, settings in values.get(kind, {}).items()}
        for change in changes:
            entries = {name: _without(settings, change) for name, settings in entries.items()}
        for name, settings in (entry for change in changes for entry in change.get(kind, {}).items()):
            if name not in entries and (match := nearest(name, entries)) and _ENTRIES[kind] not in (settings or ()):
                raise UserError(f"There is no {kind}.{name}. Did you mean '{kind}.{match}'?")
            if settings is not None:
                entries[name] = merge(entries.get(name, {}), settings)
            elif entries.pop(name, None) is None:
                raise UserError(f"There is no {kind}.{name} to drop. The {kind} are: {', '.join(entries) or 'none'}.")
        values = {**values, kind: entries}
    for change in changes:
        values = merge(values, {key: value for key, value in change.items() if key not in _ENTRIES})
    return values


def _check_suite_keys(shared: Section) -> None:
    """Names a slip in a key of the suite. The jobs' recipes would refuse it too, but could not say what was meant."""
    suite_keys = [*all_keys(_SuiteKeys), *all_keys(TaskKeys)]
    known = [*suite_keys, *(key for key in all_keys(LabelledRecipe) if "." not in key)]
    for key in shared:
        if key not in known and (match := nearest(key, known)) in suite_keys:
            raise UserError(f"Unknown key '{key}'. Did you mean '{match}'?")


def read_suite_file(name: str, overrides: Sequence[str] = ()) -> SuiteFile:
    """Reads a YAML file, or a shipped suite by its name."""
    path = Path(name).expanduser()
    if not path.is_file() and not (path := SHIPPED_SUITES.get(name, path)).is_file():
        raise UserError(f"There is no suite file {name}. Write one with lines such as `{_EXAMPLE}`.")
    values = _overridden(_read_layer(read_values(str(path))[0], name), overrides)
    private_values = [*environment_values(values).values()]
    values = interpolate(values, {*all_keys(_SuiteKeys), *all_keys(TaskKeys), *all_keys(LabelledRecipe)})
    keys: _SuiteKeys = take_keys(_SuiteKeys, values)
    _check_suite_keys(values)
    if not keys.tasks:
        raise UserError(f"{name} leaves no task to run. Add one, as in `{_EXAMPLE}`.")
    title = keys.name or keys.run_name or path.stem
    return SuiteFile(
        title,
        tidy_folder((keys.save_folder or "runs/{run_name}").replace("{run_name}", title)),
        keys.parallel,
        _located(values, path.parent),
        {task: _located(settings, path.parent) for task, settings in keys.tasks.items()},
        {model: _located(settings, path.parent) for model, settings in keys.models.items()},
        private_values,
    )


def _split_file(folder: Path, split: str) -> Path:
    """Returns the data file in `folder` that is named after the split. GLUE's download calls validation `dev`."""
    stems = dict.fromkeys((split.replace("validation", "dev"), split))
    pattern = re.compile(rf"({'|'.join(map(re.escape, stems))})(-00000-of-00001)?\..*", re.IGNORECASE)
    found = sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name) and file_kind(path))
    if not found:
        raise UserError(f"{folder} has no {' or '.join(stems)} file. Add it, as TSV, CSV, JSON Lines or Parquet.")
    return found[0]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def with_local_data(values: Section, root: str) -> Section:
    """Replaces the hub's data set with files in `root`, which is laid out like GLUE's download or like the hub."""
    if not (subset := parse(str | None, values.get("data_subset"), "data_subset")):
        raise UserError("data_local holds a folder for each data_subset, but none is set. Set one, or use train_file.")
    candidates = sorted(Path(root).expanduser().glob("*"))
    if not (folder := next((p for p in candidates if p.is_dir() and _letters(p.name) == _letters(subset)), None)):
        raise UserError(f"data_local={root} has no folder for {subset}. Add it, or choose others with --tasks.")
    train = _split_file(folder, str(values.get("train_split") or "train"))
    splits = parse(list[str] | str, values.get("eval_split") or "validation", "eval_split")
    evaluation = [str(_split_file(folder, split)) for split in ([splits] if isinstance(splits, str) else splits)]
    files = {"train_file": str(train), "eval_file": evaluation}
    if subset == "cola" and train.suffix == ".tsv":
        with train.open("rb") as file:
            # GLUE's CoLA files have no header. Their columns are source, label, original mark and sentence.
            if re.match(rb"[^\t]*\t[01]\t[^\t]*\t", file.readline()):
                files.update(text_column="4", label_column="2")
    return {key: value for key, value in values.items() if key not in HUB_KEYS} | files
