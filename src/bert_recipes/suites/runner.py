"""Runs a suite's unfinished jobs, each in a process of its own and one on each GPU.

The jobs are first rehearsed up to their first step, so a mistake in the last one's data shows before the first runs.
"""

import json
import multiprocessing
import os
import re
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.config.components import TASKS
from bert_recipes.config.load import to_yaml
from bert_recipes.console import say
from bert_recipes.errors import UserError
from bert_recipes.options import flatten, to_plain, updated
from bert_recipes.runlog import RESULTS
from bert_recipes.suites.finished import JobRecords, results_of
from bert_recipes.suites.jobs import Job, Suite
from bert_recipes.suites.rehearsal import Check, check_folder, read_inputs, rehearse
from bert_recipes.supervision.endings import FAILURE_FILE, STOP_SIGNALS
from bert_recipes.supervision.launcher import stop_with_parent

_PRELOADED = (
    *(target.rpartition(".")[0] for target in TASKS.values()),
    "bert_recipes.labelled.load",
    "bert_recipes.training.run",
)
_SECONDS_BETWEEN_STOPS = 5.0
_LOG_LINES_SHOWN = 20
_OUT_OF_TIME = "Its time ran out."
Train = Callable[[Sequence[str]], object]

_DECIDING = {"optimizer.name", "optimizer.lr", "max_duration", "class_weights"}  # Of the keys that may be `auto`.


def _groups(jobs: Sequence[Job]) -> list[list[Job]]:
    """Groups the jobs that differ only in what changes no input, and cannot keep a run from starting."""
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        plain: dict[str, Any] = {**to_plain(job.recipe), "seed": None, "run_name": None, "save_folder": None}
        plain["optimizer"]["lr"] = None
        groups.setdefault(json.dumps(plain, default=str), []).append(job)
    return [*groups.values()]


def _child(work: Callable[[], object], log: Path | None, environment: dict[str, str], place: Path) -> None:
    stop_with_parent()
    os.chdir(place)
    os.environ.update(environment)
    if log:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    work()


def _slots(suite: Suite[Job]) -> list[str | None]:
    """Returns the GPUs as CUDA_VISIBLE_DEVICES names them, or one slot for the CPU."""
    count = 0 if all(job.recipe.device == "cpu" for job in suite.jobs) else torch.cuda.device_count()
    names = os.environ["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in os.environ else range(count)
    slots: list[str | None] = [*map(str, names)]
    return slots[: count if suite.parallel else min(count, 1)] or [None]


def _command(job: Job, path: Path) -> list[str]:
    """Writes the job's recipe to `path`, and returns the arguments that train it.

    What was an override is passed as one again, since a run insists on those where a file's keys give way.
    """
    path.write_text(to_yaml(job.recipe), "utf-8")
    values = flatten(to_plain(job.recipe))
    keys = [key for key in values if key in job.recipe.overridden and re.fullmatch(r"[\w.-]+", key)]
    return [str(path), *(f"{key}={json.dumps(values[key], ensure_ascii=False)}" for key in keys)]


def _from_first_model(job: Job) -> Job:
    """Returns the job with the pre-trained model as its start, as the jobs before it may have no checkpoint."""
    first = job
    while first.after:
        first = first.after
    if first is job:
        return job
    start = {"load_path": first.recipe.load_path, "random_init": first.recipe.discards_weights}
    return replace(job, recipe=updated(job.recipe, start))


def _check_folder(suite: Suite[Job]) -> None:
    """Refuses a folder whose results.json belongs to a run or to another command, since it would be overwritten."""
    folder = RunFolder(suite.folder)
    folder.check_writable()
    results = folder.read_text(RESULTS)
    stated = re.search(r'"kind":\s*"(\w+)"', results)
    kind = stated[1] if stated else "glue" if '"unfinished"' in results else None  # Earlier GLUE results state none.
    if results and kind != suite.kind:
        what = "GLUE" if suite.kind == "glue" else f"a {suite.kind}"
        raise UserError(f"{suite.folder}/{RESULTS} is not {what}'s, and would be replaced. Set another save_folder.")


def _cause(job: Job, status: int, log: Path | None) -> str:
    """A job that fails before it has taken its folder writes no failure file."""
    text = RunFolder(job.folder).read_text(FAILURE_FILE) or (log.read_text("utf-8", "replace") if log else "")
    errors = re.findall(r"^error: (?:rank 0: )?(.*)", text, re.MULTILINE)
    return errors[-1] if errors else f"It ended with exit status {status}. Its output has the cause."


class Runner:
    """Runs the jobs with `train`, which takes a recipe file and its overrides.

    With `has_logs`, or on several GPUs, each job's output goes to a file in its folder.
    """

    def __init__(self, suite: Suite[Job], train: Train, has_logs: bool = False) -> None:
        _check_folder(suite)
        self._suite = suite
        self._train = train
        self._free = _slots(suite)
        self._has_logs = has_logs or len(self._free) > 1
        self._deadline: float | None = None
        self.is_late = False
        # A fork would save each job its imports, but CUDA does not survive one.
        self._context: Any = multiprocessing.get_context("spawn" if torch.cuda.device_count() else "forkserver")
        self._records = JobRecords(suite.jobs)
        self._running: dict[Any, str | None] = {}  # Each process has a slot.
        self.signal = 0
        self.finished: list[Job] = []
        self.failed: dict[Job, str] = {}  # Each has its cause.

    def _start(self, work: Callable[[], object], log: Path | None) -> Any:
        slot = self._free.pop(0)
        environment = {**os.environ, **({} if slot is None else {"CUDA_VISIBLE_DEVICES": slot})}
        process = self._context.Process(target=_child, args=(work, log, environment, Path.cwd()))
        process.start()
        self._running[process] = slot
        if self.signal:  # It came while the process was starting, so `_stop` has missed this one.
            process.terminate()
        return process

    def _join(self, process: Any) -> int:
        process.join()
        self._free.append(self._running.pop(process))
        return process.exitcode

    def _rehearse(self, checks: Sequence[tuple[Job, Check]], scratch: Path) -> list[Any]:
        """Returns what the checks return, or nothing after a signal."""
        if not checks or self.signal:
            return []
        verdict, log = scratch / "verdict.json", scratch / "rehearsal.txt"
        verdict.unlink(missing_ok=True)
        named = [
            (job.name, _command(job, scratch / f"rehearsal-{index}.yaml"), check)
            for index, (job, check) in enumerate(checks)
        ]
        status = self._join(self._start(partial(rehearse, named, verdict), log))
        if self.signal:
            return []
        if not verdict.exists():
            say("\n".join(log.read_text("utf-8", "replace").splitlines()[-_LOG_LINES_SHOWN:] if log.exists() else []))
            raise UserError(f"The check of the jobs crashed with exit status {status}. Mend the cause that is above.")
        outcome = json.loads(verdict.read_text())
        if "mistake" in outcome:
            raise UserError(outcome["mistake"])
        return outcome["returned"]

    def _check_jobs(self, scratch: Path) -> list[Job]:
        """Finds the finished jobs and returns the others, or refuses one."""
        records, jobs = self._records, self._suite.jobs
        say("Checking the jobs' data and models")
        groups = _groups(records.to_read)
        checks = [
            (_from_first_model(group[0]), partial(read_inputs, builds_model=not all(map(records.has_record, group))))
            for group in groups
        ]
        for group, inputs in zip(groups, self._rehearse(checks, scratch), strict=False):
            records.inputs |= dict.fromkeys(group, inputs)
        if self.signal:
            return []
        self.finished = [job for job in jobs if records.is_finished(job)]
        waiting = [job for job in jobs if job not in self.finished]
        by_old_defaults = (
            job for job in self.finished if records.is_of_version_1(job) and job.recipe.automatic & _DECIDING
        )
        if (old := next(by_old_defaults, None)) and not all(map(records.has_record, jobs)):
            raise UserError(
                f"{old.folder} was trained with an earlier release's defaults, so new jobs would not compare with it. "
                "State those defaults, as CHANGELOG.md lists them, or set another save_folder."
            )
        begun = [job for job in waiting if RunFolder(job.folder).checkpoints()]
        earlier = [job for job in self.finished if records.is_of_version_1(job) and RunFolder(job.folder).checkpoints()]
        self._rehearse([(job, check_folder) for job in (*begun, *(group[0] for group in _groups(earlier)))], scratch)
        say(f"{self._suite.title}: {len(waiting)} job(s) to run, {len(self.finished)} finished earlier and skipped")
        return waiting

    def _log(self, job: Job) -> Path | None:
        return RunFolder(job.folder).local / "log.txt" if self._has_logs else None

    def _launch(self, job: Job, command: list[str]) -> Any:
        self._records.begin(job)
        if log := self._log(job):
            log.parent.mkdir(parents=True, exist_ok=True)
        place = "" if self._free[0] is None else f" on GPU {self._free[0]},"
        say(f"== {job.name}" + (f":{place} writing to {log}" if log else ""))
        return self._start(partial(self._train, command), log)

    def _collect(self, job: Job, status: int) -> None:
        if status == 0 and (job.may_stop_early or results_of(job)["finished"]):
            self._records.finish(job)
            self.finished.append(job)
            say(f"== {job.name}: finished")
        elif not self.signal:
            self.failed[job] = _OUT_OF_TIME if self.is_late else _cause(job, status, self._log(job))
            say(f"== {job.name}: did not finish (exit status {status})")

    def _is_ready(self, job: Job) -> bool:
        return not self.signal and (job.after is None or job.after in self.finished)

    def _work_through(self, waiting: dict[Job, list[str]]) -> None:
        launched: dict[Any, Job] = {}
        while True:
            while self._free and (job := next(filter(self._is_ready, waiting), None)):
                launched[self._launch(job, waiting.pop(job))] = job
            if not launched:
                return
            seconds = _SECONDS_BETWEEN_STOPS
            if self._deadline is not None and not self.is_late:
                seconds = min(seconds, max(self._deadline - time.monotonic(), 0))
            if not (ended := wait([process.sentinel for process in launched], seconds)):
                self.is_late |= self._deadline is not None and time.monotonic() >= self._deadline
                for process in launched if self.is_late or self.signal else ():
                    process.terminate()  # It saves first. One that has only just been forked can miss the signal.
            for process in [process for process in launched if process.sentinel in ended]:
                self._collect(launched.pop(process), self._join(process))

    def _stop(self, number: int, frame: object) -> None:
        self.signal = number
        for process in self._running:
            process.terminate()  # It saves first.

    def run(self, seconds: float | None = None) -> None:
        """A job that is still running after `seconds` is stopped, and counts as failed."""
        self._deadline = None if seconds is None else time.monotonic() + seconds
        multiprocessing.set_forkserver_preload([*_PRELOADED])
        handlers = {number: signal.signal(number, self._stop) for number in STOP_SIGNALS}
        try:
            with tempfile.TemporaryDirectory() as scratch:
                waiting = enumerate(self._check_jobs(Path(scratch)))
                self._work_through({job: _command(job, Path(scratch, f"{index}.yaml")) for index, job in waiting})
        finally:
            for process in self._running:
                process.terminate()
            for number, handler in handlers.items():
                signal.signal(number, handler)
