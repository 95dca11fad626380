"""Reads the text files of runs' folders, and works out which folder continues which."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from bert_recipes.config.parsing import flatten
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.runlog import METRICS, RECIPE, RESULTS, parse_log
from bert_recipes.stores.location import Location, is_remote
from bert_recipes.supervision.endings import FAILURE_FILE

Line = dict[str, Any]
_PHASE_FOLDERS = re.compile(r"(/phase\d+-\d+)*$")
_CHECKPOINT_FILE = re.compile(r"(^|/)(ep\d+-ba(?P<step>\d+)-)?[^/]*\.(pt|symlink)$")


@dataclass(eq=False)
class Folder:
    """One phase of a run. It may be live, killed, or of an older release."""

    location: str
    lines: list[Line]
    recipe: dict[str, Any]  # Its keys are dotted.
    results: dict[str, Any]
    failure: str

    @property
    def is_finetuning(self) -> bool:
        return bool(self.results) or "train_file" in self.recipe

    @property
    def loaded_step(self) -> int | None:
        """The step in the name of the checkpoint that the phase began from, if it has one."""
        found = _CHECKPOINT_FILE.search(str(self.recipe.get("load_path")))
        return int(found["step"]) if found and found["step"] else None


def _read(location: str, name: str) -> str:
    try:
        return Location.of(location).read_text(name)
    except OSError as error:
        raise UserError(f"{location}/{name} cannot be read: {error.strerror}. Give a run's save_folder.") from None


def _recipe(location: str) -> dict[str, Any]:
    try:
        values = yaml.safe_load(_read(location, RECIPE))
    except yaml.YAMLError:
        values = None
    if not isinstance(values, dict):
        notice(f"{location} has no readable {RECIPE}, so its recipe is left out.")
        return {}
    return flatten(values)


def _results(location: str) -> dict[str, Any]:
    try:
        results = json.loads(_read(location, RESULTS) or "{}")
    except ValueError:
        results = None
    if not isinstance(results, dict):
        notice(f"{location}/{RESULTS} is not readable, so it is left out.")
        return {}
    return results


def has_run(location: str) -> bool:
    return bool(_read(location, RECIPE) or _read(location, METRICS))


def read_folders(location: str) -> list[Folder]:
    """Returns the folder at `location`, and then the phases that are inside it at any depth."""
    location = location.removesuffix(f"/{METRICS}").rstrip("/") or "/"
    if not is_remote(location):
        location = str(Path(location).expanduser())
    if not has_run(location):
        is_suite = bool(_read(location, RESULTS))
        fix = "For a suite or a sweep, name its jobs' folders." if is_suite else "Give a run's save_folder."
        raise UserError(f"{location} has no {METRICS}. {fix}")
    lines = parse_log(_read(location, METRICS))
    own = Folder(location, lines, _recipe(location), _results(location), _read(location, FAILURE_FILE).strip())
    inside = sorted(str(path.parent) for path in Path(location).glob(f"phase*/{RECIPE}"))
    return [own, *(folder for later in inside for folder in read_folders(later))]


def place_of(location: str) -> str:
    """Returns the same text for all ways to write one location."""
    return os.path.realpath(location)


def _places_of_source(folder: Folder) -> list[str]:
    """Returns where the folder that `load_path` named may be now, the likeliest place first.

    The recipe's paths lead from where the run was started, and the run may have been moved since. So `load_path`
    is first taken relative to `save_folder`, whose present place is known.
    """
    if not (loaded := folder.recipe.get("load_path")):
        return []
    source = os.path.normpath(_CHECKPOINT_FILE.sub("", str(loaded)))
    root_then = _PHASE_FOLDERS.sub("", os.path.normpath(str(folder.recipe.get("save_folder"))))
    root_now = _PHASE_FOLDERS.sub("", place_of(folder.location))
    source_root = _PHASE_FOLDERS.sub("", source)
    if Path(source).is_absolute() == Path(root_then).is_absolute():
        return [f"{root_now}/{os.path.relpath(source, root_then)}", source]
    if Path(source_root).name == Path(root_then).name:
        return [source, root_now + source.removeprefix(source_root)]
    return [source]


def parents_of(folders: Sequence[Folder]) -> dict[Folder, Folder]:
    """Returns, for each later phase of pre-training, the folder among `folders` that it went on from.

    Folders do not nest as phases follow each other: a third phase at a new length lies beside the second.
    """
    by_place = {place_of(folder.location): folder for folder in folders if not folder.is_finetuning}
    parents: dict[Folder, Folder] = {}
    for place, folder in by_place.items():
        around = [str(Path(place).parent)] if Path(place).name.startswith("phase") else []
        for parent in filter(None, map(by_place.get, map(place_of, [*_places_of_source(folder), *around]))):
            ancestor: Folder | None = parent
            while ancestor and ancestor is not folder:
                ancestor = parents.get(ancestor)
            if ancestor is None:  # Otherwise the folder would descend from itself, as when it loads its own checkpoint.
                parents[folder] = parent
                break
    return parents
