"""Runs the tasks on a Ray cluster, as plain Ray tasks.

datatrove's own actors run each in a pool. If its process is killed they wait for ever, and if they are killed it goes
on writing beside the next try.
"""

import logging
import os
from collections import deque

import ray
from datatrove.executor.ray import RayPipelineExecutor

from bert_recipes.errors import UserError, first_line
from bert_recipes.executors.tasks import QuietExecutor, Tasks


def _connect() -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        if not ray.is_initialized():
            ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(
            f"No Ray cluster lets this command in: {first_line(error)}. Start one with `ray start --head`, "
            "or set RAY_ADDRESS and RAY_AUTH_TOKEN."
        ) from None


def _work(runner: "Runner", rank: int) -> bool:
    """Returns whether this machine sees the job's folder."""
    if is_shared := runner.step.folder.is_dir():
        runner._run_for_rank(rank)
    return is_shared


class Runner(QuietExecutor, RayPipelineExecutor):
    advice = "Check the machines' free disk space and memory."

    def __init__(self, tasks: Tasks, workers: int | None) -> None:
        RayPipelineExecutor.__init__(self, [tasks], tasks.count, workers or -1, logging_dir=str(tasks.folder))

    def run_and_wait(self) -> None:
        _connect()
        work, stored = ray.remote(num_cpus=1, max_retries=0)(_work), ray.put(self)
        waiting = deque(self.get_incomplete_ranks())
        running: list[ray.ObjectRef] = []
        try:
            while (waiting or running) and not self.step.has_failed:
                while waiting and len(running) < self.workers:
                    running.append(work.remote(stored, waiting.popleft()))
                ended, running = ray.wait(running, timeout=1)
                for task in ended:
                    self._check(task)
                self.step.report_progress()
        finally:
            for task in running:
                ray.cancel(task, force=True)

    def _check(self, task: ray.ObjectRef) -> None:
        try:
            is_shared = ray.get(task)
        except ray.exceptions.RayTaskError as error:
            fix = "Install bert-recipes alike on all machines."
            raise UserError(f"Ray cannot start a task: {str(error).strip().splitlines()[-1]}. {fix}") from None
        except ray.exceptions.RayError:  # Its worker or its machine is gone, so it is left for the next try.
            return
        if not is_shared:
            raise UserError(
                f"A machine of the cluster does not see {self.step.folder}. Write to a disk that all share."
            )
