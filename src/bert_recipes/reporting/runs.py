"""Reads runs' folders, works out which phase continues which, and joins their logs into series to draw."""

import functools
import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from bert_recipes.config.environment import stored_private_keys
from bert_recipes.config.public import public_folder_name, public_recipe
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.options import flatten
from bert_recipes.runlog import DIAGNOSTICS, METRICS, RECIPE, RESULTS, parse_log
from bert_recipes.stores import is_remote
from bert_recipes.stores.location import Location
from bert_recipes.supervision.endings import FAILURE_FILE

Line = dict[str, Any]
_PHASE_FOLDERS = re.compile(r"(/phase\d+-\d+)*$")
_LATER_FOLDERS = re.compile(r"(/(phase\d+-\d+|cooldown-\d+(-v\d+)?))*$")
_COOLDOWN = re.compile(r"(^|/)cooldown-(?P<step>\d+)(-v\d+)?$")
_PROBED_PATH = re.compile(r"(?P<score>probe/[^/]*/stream/)(?P<path>.*?)(?P<end>/low|/high|)", re.DOTALL)
_CHECKPOINT_FILE = re.compile(r"(^|/)(ep\d+-ba(?P<step>\d+)-)?[^/]*\.(pt|symlink)$")

_LATER = ("phase", "cooldown-")  # How the names of the folders inside a run's begin.

PROBE = "probe/"
STREAM_LOSS = "eval_loss/"
_PAUSES = ("checkpoint_seconds", "evaluation_seconds", "probe_seconds")
_ORIGIN = {"steps": 0, "tokens_seen": 0, "hours": 0}
_NOT_METRICS = ("eval_loss", "eval_samples", *(f"eval_{name}" for name in DIAGNOSTICS))


@dataclass(eq=False)
class Folder:
    """One phase of a run. It may be live, killed, or of an older release."""

    location: str
    lines: list[Line]
    values: dict[str, Any]  # Those of its recipe.
    private_keys: frozenset[str]
    results: dict[str, Any]
    failure: str

    @functools.cached_property
    def recipe(self) -> dict[str, Any]:
        """The values by their dotted keys."""
        return flatten(self.values)

    @property
    def public_recipe(self) -> dict[str, Any]:
        return flatten(public_recipe(self.values, self.private_keys))

    @property
    def title(self) -> str:
        """What a page calls it: the name of the run's folder if that may be shown, and those of later phases."""
        place = self.location if is_remote(self.location) else os.path.abspath(self.location)  # noqa: PTH100 (It keeps links.)
        root = _LATER_FOLDERS.sub("", place)
        return (public_folder_name(root, self.values, self.private_keys) or "run") + place.removeprefix(root)

    @property
    def cooled_from(self) -> int | None:
        """The step at which a cooldown left its run. Its log begins with a copy of that run's."""
        found = _COOLDOWN.search(self.location)
        return int(found["step"]) if found else None

    @property
    def is_finetuning(self) -> bool:
        return bool(self.results) or "train_file" in self.recipe

    @property
    def loaded_step(self) -> int | None:
        """The step in the name of the checkpoint that the phase began from, if it has one."""
        found = _CHECKPOINT_FILE.search(str(self.recipe.get("load_path")))
        return int(found["step"]) if found and found["step"] else self.cooled_from


def _read(location: str, name: str) -> str:
    try:
        return Location.of(location).read_text(name)
    except OSError as error:
        raise UserError(f"{location}/{name} cannot be read: {error.strerror}. Give a run's save_folder.") from None


def _recipe(location: str, text: str) -> dict[str, Any]:
    try:
        values = yaml.safe_load(text)
    except yaml.YAMLError:
        values = None
    if not isinstance(values, dict):
        notice(f"{location} has no readable {RECIPE}, so its recipe is left out.")
        return {}
    return values


def _results(location: str) -> dict[str, Any]:
    try:
        results = json.loads(_read(location, RESULTS) or "{}")
    except ValueError:
        results = None
    if not isinstance(results, dict):
        notice(f"{location}/{RESULTS} is not readable, so it is left out.")
        return {}
    return results


def _has_run(location: str) -> bool:
    return bool(_read(location, RECIPE) or _read(location, METRICS))


def _read_folders(location: str) -> list[Folder]:
    """Returns the folder at `location`, and then the phases that are inside it at any depth."""
    location = location.removesuffix(f"/{METRICS}").rstrip("/") or "/"
    if not is_remote(location):
        location = str(Path(location).expanduser())
    if not _has_run(location):
        is_suite = bool(_read(location, RESULTS))
        fix = "For a suite or a sweep, name its jobs' folders." if is_suite else "Give a run's save_folder."
        raise UserError(f"{location} has no {METRICS}. {fix}")
    recipe, failure = _read(location, RECIPE), _read(location, FAILURE_FILE).strip()
    lines = parse_log(_read(location, METRICS))
    phase = Folder(location, lines, _recipe(location, recipe), stored_private_keys(recipe), _results(location), failure)
    inside = sorted(str(path.parent) for kind in _LATER for path in Path(location).glob(f"{kind}*/{RECIPE}"))
    return [phase, *(folder for later in inside for folder in _read_folders(later))]


def _place_of(location: str) -> str:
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
    root_now = _PHASE_FOLDERS.sub("", _place_of(folder.location))
    source_root = _PHASE_FOLDERS.sub("", source)
    if Path(source).is_absolute() == Path(root_then).is_absolute():
        return [f"{root_now}/{os.path.relpath(source, root_then)}", source]
    if Path(source_root).name == Path(root_then).name:
        return [source, root_now + source.removeprefix(source_root)]
    return [source]


def _parents_of(folders: Sequence[Folder]) -> dict[Folder, Folder]:
    """Returns, for each later phase of pre-training, the folder among `folders` that it went on from.

    Folders do not nest as phases follow each other: a third phase at a new length lies beside the second.
    """
    by_place = {_place_of(folder.location): folder for folder in folders if not folder.is_finetuning}
    parents: dict[Folder, Folder] = {}
    for place, folder in by_place.items():
        around = [str(Path(place).parent)] if Path(place).name.startswith(_LATER) else []
        for parent in filter(None, map(by_place.get, map(_place_of, [*_places_of_source(folder), *around]))):
            ancestor: Folder | None = parent
            while ancestor and ancestor is not folder:
                ancestor = parents.get(ancestor)
            if ancestor is None:  # Otherwise the folder would descend from itself, as when it loads its own checkpoint.
                parents[folder] = parent
                break
    return parents


@dataclass
class Run:
    """The log of a run. Each line has `steps`, `tokens_seen` and `hours`, which are counted across all phases."""

    name: str
    title: str  # What a page calls it. Unlike the name, it is no path.
    colour: int = 0  # Runs that are seeds of one setting share this number.
    steps: list[Line] = field(default_factory=list)
    evaluations: list[Line] = field(default_factory=list)
    probes: list[Line] = field(default_factory=list)
    phases: list[Line] = field(default_factory=list)  # These are the positions where the later phases begin.
    causal_stages: list[tuple[Line, Line]] = field(default_factory=list)  # The positions where each begins and ends.
    folders: list[Folder] = field(default_factory=list)  # One for each phase.
    probed_paths: list[str] = field(default_factory=list)
    results: dict[str, Any] = field(default_factory=dict)
    failure: str = ""

    @property
    def recipes(self) -> dict[str, dict[str, Any]]:
        return {folder.location: folder.recipe for folder in self.folders}

    @property
    def mixes(self) -> list[Line]:
        """The first step of each mix of corpora, with their shares as `mix`."""
        return [line for line in self.steps if isinstance(line.get("mix"), dict)]

    @property
    def data_changes(self) -> list[Line]:
        return [line for line in self.mixes if line is not self.steps[0]]

    @property
    def restarts(self) -> list[Line]:
        return [line for line in self.steps if line.get("restart")]

    @property
    def metric(self) -> str:
        """The run's own validation metric. Until results.json names it, it is the recipe's or the first in the log."""
        recipe = next(reversed(self.recipes.values()), {})
        logged = [key for line in self.evaluations[-1:] for key in line if key.startswith("eval_")]
        first = next((key for key in logged if key not in _NOT_METRICS and "/" not in key), "loss")
        return str(self.results.get("best_metric") or recipe.get("best_metric") or first.removeprefix("eval_"))


def number(line: Line, key: str) -> float:
    """Returns the value of `key`, or NaN if it is missing or not a number."""
    value = line.get(key)
    return value if isinstance(value, int | float) else math.nan


def series(lines: Sequence[Line], key: str) -> NDArray[np.float64]:
    return np.array([number(line, key) for line in lines], float)


def _keys_after(prefix: str, lines: Iterable[Line]) -> dict[str, None]:
    return dict.fromkeys(key for line in lines for key in line if key.startswith(prefix))


def probe_keys(runs: Sequence[Run]) -> list[str]:
    """Returns the keys of the probes' scores, without those of their intervals."""
    keys = _keys_after(PROBE, (line for run in runs for line in run.probes))
    return [key for key in keys if not (key.endswith(("/low", "/high")) and key.rpartition("/")[0] in keys)]


def stream_keys(runs: Sequence[Run]) -> list[str]:
    return [*_keys_after(STREAM_LOSS, (line for run in runs for line in run.evaluations))]


def _without_path(key: str, paths: list[str]) -> str:
    """Numbers the texts of `probes.text`, which the log names by their paths. A new one is added to `paths`."""
    if not (found := _PROBED_PATH.fullmatch(key)):
        return key
    if found["path"] not in paths:
        paths.append(found["path"])
    return f"{found['score']}{paths.index(found['path']) + 1}{found['end']}"


def _add_phase(run: Run, folder: Folder, start: Line | None) -> dict[int, Line]:
    """Appends the folder's log to `run`, and continues the counts from `start`. Returns each step's position."""
    lines = [line for line in folder.lines if not (start and line["step"] <= (folder.cooled_from or -1))]
    steps_before_log = next((line["step"] - 1 for line in lines if "loss" in line), 0)
    step_offset = start["steps"] - steps_before_log if start else 0
    position = start or _ORIGIN
    if start:
        run.phases.append(start)
    positions = {steps_before_log: position}
    for line in lines:
        tokens, *seconds = np.nan_to_num([number(line, key) for key in ("tokens", "seconds", *_PAUSES)]).tolist()
        position = positions[line["step"]] = {
            "steps": line["step"] + step_offset,
            "tokens_seen": position["tokens_seen"] + tokens,
            "hours": position["hours"] + sum(seconds) / 3600,
        }
        if "loss" in line:
            speed = tokens / seconds[0] if seconds[0] else math.nan
            run.steps.append({**line, **position, "tokens_per_second": speed})
        elif any(key.startswith("eval_") for key in line):
            run.evaluations.append({**line, **position})
        if any(key.startswith(PROBE) for key in line):
            run.probes.append({**{_without_path(key, run.probed_paths): line[key] for key in line}, **position})
    if causal := [line["step"] for line in lines if line.get("causal")]:  # They are a phase's first steps.
        run.causal_stages.append((start or _ORIGIN, positions[causal[-1]]))
    run.folders.append(folder)
    run.results, run.failure = folder.results, folder.failure
    return positions


def _runs_from(folder: Folder, parents: dict[Folder, Folder], start: Line | None = None) -> list[Run]:
    """Returns the run that begins in `folder`, and then its branches, whose counts begin where they fork."""
    run = Run(folder.location, folder.title)
    branches = []
    while True:
        positions = _add_phase(run, folder, start)
        last = max(positions)
        forks = {later: min(later.loaded_step or last, last) for later in parents if parents[later] is folder}
        sequels = [later for later, step in forks.items() if step == last and later.cooled_from is None]
        sequel = sequels[0] if len(sequels) == 1 else None
        for later, step in forks.items():
            if later is not sequel:
                branches += _runs_from(later, parents, positions.get(step))
        if sequel is None:
            return [run, *branches]
        folder, start = sequel, positions[last]


def load_runs(*locations: str) -> list[Run]:
    """Returns the runs in the folders. A phase continues the run that it was loaded from, if that is among them."""
    folders: dict[str, Folder] = {}
    for folder in (folder for location in locations for folder in _read_folders(location)):
        folders.setdefault(_place_of(folder.location), folder)
    parents = _parents_of([*folders.values()])
    runs = [run for folder in folders.values() if folder not in parents for run in _runs_from(folder, parents)]
    for index, run in enumerate(runs):
        run.colour = index
    return runs


def load_job(location: str, name: str, colour: int) -> list[Run]:
    """Returns the run of a suite's job, or nothing if the job has not got as far as writing its folder.

    Pages show `name` as it is.
    """
    if not _has_run(location):
        return []
    run = Run(name, name, colour)
    _add_phase(run, _read_folders(location)[0], None)
    return [run]
