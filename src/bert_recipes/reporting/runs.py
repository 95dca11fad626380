"""Joins the phases of runs into series to draw."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.reporting.folders import Folder, Line, has_run, parents_of, place_of, read_folders

PROBE = "probe/"
STREAM_LOSS = "eval_loss/"
_PAUSES = ("checkpoint_seconds", "evaluation_seconds", "probe_seconds")
_ORIGIN = {"steps": 0, "tokens_seen": 0, "hours": 0}
_NOT_METRICS = ("eval_loss", "eval_samples", "eval_distinct_predictions")


@dataclass
class Run:
    """The log of a run. Each line has `steps`, `tokens_seen` and `hours`, which are counted across all phases."""

    name: str
    colour: int = 0  # Runs that are seeds of one setting share this number.
    steps: list[Line] = field(default_factory=list)
    evaluations: list[Line] = field(default_factory=list)
    probes: list[Line] = field(default_factory=list)
    phases: list[Line] = field(default_factory=list)  # These are the positions where the later phases begin.
    recipes: dict[str, dict[str, Any]] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    failure: str = ""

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


def _add_phase(run: Run, folder: Folder, start: Line | None) -> dict[int, Line]:
    """Appends the folder's log to `run`, and continues the counts from `start`. Returns each step's position."""
    steps_before_log = next((line["step"] - 1 for line in folder.lines if "loss" in line), 0)
    step_offset = start["steps"] - steps_before_log if start else 0
    position = start or _ORIGIN
    if start:
        run.phases.append(start)
    positions = {steps_before_log: position}
    for line in folder.lines:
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
            run.probes.append({**line, **position})
    run.recipes[folder.location] = folder.recipe
    run.results, run.failure = folder.results, folder.failure
    return positions


def _runs_from(folder: Folder, parents: dict[Folder, Folder], start: Line | None = None) -> list[Run]:
    """Returns the run that begins in `folder`, and then its branches, whose counts begin where they fork."""
    run = Run(folder.location)
    branches = []
    while True:
        positions = _add_phase(run, folder, start)
        last = max(positions)
        forks = {later: min(later.loaded_step or last, last) for later in parents if parents[later] is folder}
        sequels = [later for later, step in forks.items() if step == last]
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
    for folder in (folder for location in locations for folder in read_folders(location)):
        folders.setdefault(place_of(folder.location), folder)
    parents = parents_of([*folders.values()])
    runs = [run for folder in folders.values() if folder not in parents for run in _runs_from(folder, parents)]
    for index, run in enumerate(runs):
        run.colour = index
    return runs


def load_job(location: str, name: str, colour: int) -> list[Run]:
    """Returns the run of a suite's job, or nothing if the job has not got as far as writing its folder."""
    if not has_run(location):
        return []
    run = Run(name, colour)
    _add_phase(run, read_folders(location)[0], None)
    return [run]
