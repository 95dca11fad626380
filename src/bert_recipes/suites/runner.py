"""Runs a suite's unfinished jobs, each in a process of its own and one on each GPU."""

import json
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.checkpoints.sources import open_model
from bert_recipes.config.load import to_yaml
from bert_recipes.config.parsing import flatten, to_plain
from bert_recipes.console import say
from bert_recipes.errors import UserError
from bert_recipes.runlog import RESULTS
from bert_recipes.suites.glue import Suite, SuiteRun
from bert_recipes.supervision.endings import STOP_SIGNALS

_DONE = "job.json"  # In a finished job's folder: what it was run with.
# These do not change a finished job's scores.
_INCIDENTAL = (
    "save_",
    "load_path",
    "device",
    "log",
    "console_",
    "progress_",
    "python_",
    "grace_",
    "store_",
    "callbacks",
)
_PRELOADED = ("bert_recipes.tasks.classification", "bert_recipes.labelled.load", "bert_recipes.training.run")
Train = Callable[[Sequence[str]], None]


def _settings(job: SuiteRun, source: str | None) -> dict[str, Any]:
    plain = {name: value for name, value in to_plain(job.recipe).items() if not name.startswith(_INCIDENTAL)}
    return {**flatten(plain), "start": _settings(job.after, source) if job.after else source}


def _folder(job: SuiteRun) -> RunFolder:
    return RunFolder(str(job.recipe.save_folder))


def results_of(job: SuiteRun) -> dict[str, Any]:
    return json.loads(_folder(job).read_text(RESULTS))


def _is_done(job: SuiteRun, settings: dict[str, Any]) -> bool:
    folder = _folder(job)
    if not (text := folder.read_text(_DONE)) or not folder.read_text(RESULTS):
        return False
    earlier = json.loads(text)
    if changed := [key for key in settings if key in earlier and earlier[key] != settings[key]]:
        what = ", ".join("the model that it starts from" if key == "start" else key for key in changed)
        raise UserError(f"{folder.location} was finished with another {what}. Set another save_folder, or delete it.")
    return True


def _child(train: Train, recipe: Path, log: Path | None, environment: dict[str, str], place: Path) -> None:
    os.chdir(place)
    os.environ.update(environment)
    if log:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    train([str(recipe)])


def _slots(suite: Suite) -> list[str | None]:
    """Returns the GPUs as CUDA_VISIBLE_DEVICES names them, or one slot for the CPU."""
    count = 0 if all(job.recipe.device == "cpu" for job in suite.jobs) else torch.cuda.device_count()
    names = os.environ["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in os.environ else range(count)
    slots: list[str | None] = [*map(str, names)]
    return slots[: count if suite.parallel else min(count, 1)] or [None]


class Runner:
    def __init__(self, suite: Suite, train: Train) -> None:
        self._suite = suite
        self._train = train
        self._free = _slots(suite)
        self._is_parallel = len(self._free) > 1
        # A fork would save each job its imports, but CUDA does not survive one.
        self._context: Any = multiprocessing.get_context("spawn" if torch.cuda.device_count() else "forkserver")
        self._running: dict[Any, tuple[SuiteRun, str | None]] = {}
        self.signal = 0
        self.finished: list[SuiteRun] = []
        self.failed: list[SuiteRun] = []
        starts = {job.recipe.load_path for job in suite.jobs if not job.after}
        identities = {path: open_model(path).identity if path else None for path in starts}
        self._settings = {
            job.name: _settings(job, identities[(job.after or job).recipe.load_path]) for job in suite.jobs
        }

    def _launch(self, job: SuiteRun, scratch: Path) -> None:
        slot = self._free.pop(0)
        recipe = scratch / f"{job.recipe.run_name}.yaml".replace("/", "-")
        recipe.write_text(to_yaml(job.recipe), "utf-8")
        log = _folder(job).local / "log.txt" if self._is_parallel else None
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
        say(f"== {job.name}" + (f": on GPU {slot}, writing to {log}" if log else ""))
        environment = {**os.environ, **({} if slot is None else {"CUDA_VISIBLE_DEVICES": slot})}
        process = self._context.Process(target=_child, args=(self._train, recipe, log, environment, Path.cwd()))
        process.start()
        self._running[process] = (job, slot)

    def _collect(self, process: Any) -> None:
        job, slot = self._running.pop(process)
        self._free.append(slot)
        if process.exitcode == 0 and results_of(job)["finished"]:
            _folder(job).write_text(_DONE, json.dumps(self._settings[job.name]))
            if not job.keeps_checkpoints:
                _folder(job).remove_checkpoints()
            self.finished.append(job)
            say(f"== {job.name}: finished")
        elif not self.signal:
            self.failed.append(job)
            say(f"== {job.name}: did not finish (exit status {process.exitcode})")

    def _stop(self, number: int, frame: object) -> None:
        self.signal = number
        for process in self._running:
            process.terminate()  # It saves first.

    def run(self) -> None:
        self.finished = [job for job in self._suite.jobs if _is_done(job, self._settings[job.name])]
        waiting = [job for job in self._suite.jobs if job not in self.finished]
        say(f"GLUE: {len(waiting)} job(s) to run, {len(self.finished)} finished earlier and skipped")
        multiprocessing.set_forkserver_preload([*_PRELOADED])
        handlers = {number: signal.signal(number, self._stop) for number in STOP_SIGNALS}
        try:
            with tempfile.TemporaryDirectory() as scratch:
                while True:
                    ready = [job for job in waiting if job.after is None or job.after in self.finished]
                    # A task's other seeds would fail as its first did.
                    ready = [job for job in ready if all(job.task != other.task for other in self.failed)]
                    for job in [] if self.signal else ready[: len(self._free)]:
                        waiting.remove(job)
                        self._launch(job, Path(scratch))
                    if not self._running:
                        return
                    ended = wait([process.sentinel for process in self._running])
                    for process in [process for process in self._running if process.sentinel in ended]:
                        process.join()
                        self._collect(process)
        finally:
            for process in self._running:
                process.terminate()
            for number, handler in handlers.items():
                signal.signal(number, handler)
