"""What the commands see of the executors: a `map` whose finished tasks are never run again.

A job's tasks follow from its input alone, so the result is the same wherever they run, and however many at a time.
"""

import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from bert_recipes.errors import UserError

ExecutorName = Literal["local", "slurm", "ray"]
_TRIES = 3


def all_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def require_extra(extra: str, *modules: str) -> None:
    if absent := [module for module in modules if not importlib.util.find_spec(module)]:
        raise UserError(
            f"This needs {absent[0]}. Run `make install`, or install bert-recipes with its `{extra}` extra."
        )


@dataclass(frozen=True)
class Executor:
    name: ExecutorName = "local"
    workers: int | None = None  # The most tasks at a time. Each takes one core.

    def __post_init__(self) -> None:
        require_extra("clean", "datatrove")
        if self.name == "ray":
            require_extra("ray", "ray")
        if self.name == "slurm" and not shutil.which("sbatch"):
            raise UserError("--executor slurm needs `sbatch`. Run this on the cluster's login node.")

    def map(self, title: str, function: Callable[[int], Any], count: int, folder: Path) -> list[Any]:
        """Returns `function` of 0 to `count` - 1, which must be plain JSON. A task that is killed is started again.

        `folder` keeps the results, so it must be another for any other function. All machines must see it.
        """
        from bert_recipes.executors.tasks import Tasks

        tasks = Tasks(title, function, count, folder.absolute())
        runner = importlib.import_module(f"bert_recipes.executors.{self.name}").Runner(tasks, self.workers)
        for _ in range(_TRIES):
            if runner.get_incomplete_ranks():
                runner.run_and_wait()
                tasks.raise_failure()
        if left := runner.get_incomplete_ranks():
            raise UserError(
                f"{title}: {len(left):,} of {count:,} task(s) ended early {_TRIES} times. {runner.advice} "
                "The same command goes on from the finished ones."
            )
        return tasks.results()
