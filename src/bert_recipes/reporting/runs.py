"""Reads a run's folder and its later phases as series to draw. The run may be live, killed, or of an older release."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from bert_recipes.config.parsing import flatten
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.runlog import METRICS, RECIPE, parse_log
from bert_recipes.supervision.endings import FAILURE_FILE

Line = dict[str, Any]
_PAUSES = ("checkpoint_seconds", "evaluation_seconds")


@dataclass
class Run:
    """The log of a run. Each line has `steps`, `tokens_seen` and `hours`, which are counted across all phases."""

    name: str
    steps: list[Line] = field(default_factory=list)
    evaluations: list[Line] = field(default_factory=list)
    phases: list[Line] = field(default_factory=list)  # These are the positions where the later phases begin.
    recipes: dict[str, dict[str, Any]] = field(default_factory=dict)
    failure: str = ""

    @property
    def restarts(self) -> list[Line]:
        return [line for line in self.steps if line.get("restart")]


def number(line: Line, key: str) -> float:
    """Returns the value of `key`, or NaN if it is missing or not a number."""
    value = line.get(key)
    return value if isinstance(value, int | float) else math.nan


def series(lines: Sequence[Line], key: str) -> NDArray[np.float64]:
    return np.array([number(line, key) for line in lines], float)


def _read(location: str, name: str) -> str:
    if "://" in location:
        from bert_recipes.stores.store import Store

        return Store(location).read_text(name)
    try:
        return Path(location, name).read_text("utf-8-sig", "replace")
    except FileNotFoundError:
        return ""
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


def _add_phase(run: Run, location: str) -> None:
    """Appends the log in `location` to `run`, and continues the counts where the previous phase ended."""
    position = {key: run.steps[-1][key] if run.steps else 0 for key in ("steps", "tokens_seen", "hours")}
    lines = parse_log(_read(location, METRICS))
    steps_before_log = next((line["step"] - 1 for line in lines if "loss" in line), 0)
    step_offset = 0
    if run.steps:
        step_offset = position["steps"] - steps_before_log
        run.phases.append(position)
    for line in lines:
        tokens, *seconds = np.nan_to_num([number(line, key) for key in ("tokens", "seconds", *_PAUSES)]).tolist()
        position = {
            "steps": line["step"] + step_offset,
            "tokens_seen": position["tokens_seen"] + tokens,
            "hours": position["hours"] + sum(seconds) / 3600,
        }
        if "loss" in line:
            speed = tokens / seconds[0] if seconds[0] else math.nan
            run.steps.append({**line, **position, "tokens_per_second": speed})
        else:
            run.evaluations.append({**line, **position})
    run.recipes[location] = _recipe(location)
    run.failure = _read(location, FAILURE_FILE).strip()


def load_runs(location: str) -> list[Run]:
    """Returns the run in `location` with its later phases. Where several phases branch off, each is a further run."""
    location = location.removesuffix(f"/{METRICS}").rstrip("/") or "/"
    if "://" not in location:
        location = str(Path(location).expanduser())
    if not (_read(location, METRICS) or _read(location, RECIPE)):
        raise UserError(f"{location} has no {METRICS}. Give a run's save_folder.")
    run = Run(location)
    while True:
        _add_phase(run, location)
        later = sorted(str(path.parent) for path in Path(location).glob(f"phase*/{RECIPE}"))
        if len(later) != 1:
            return [run, *(branch for folder in later for branch in load_runs(folder))]
        location = later[0]
