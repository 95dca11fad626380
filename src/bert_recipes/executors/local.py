"""Runs each task in a forked process. datatrove's own pool would wait for ever for a worker that is killed."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from datatrove.executor.local import LocalPipelineExecutor

from bert_recipes.executors.executor import all_cores
from bert_recipes.executors.tasks import QuietExecutor, Tasks


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


class Runner(QuietExecutor, LocalPipelineExecutor):
    def __init__(self, tasks: Tasks, workers: int | None) -> None:
        LocalPipelineExecutor.__init__(self, [tasks], tasks.count, workers or all_cores(), str(tasks.folder))

    def _work(self, rank: int, parent: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
        self._run_for_rank(rank)

    def run_and_wait(self) -> None:
        waiting = deque(self.get_incomplete_ranks())
        running: list[BaseProcess] = []
        try:
            while (waiting or running) and not self.step.has_failed:
                while waiting and len(running) < self.workers:
                    arguments = waiting.popleft(), os.getpid()
                    process = multiprocessing.get_context("fork").Process(target=self._work, args=arguments)
                    process.start()
                    running.append(process)
                for ended in wait([process.sentinel for process in running], timeout=1):
                    next(process for process in running if process.sentinel == ended).join()
                running = [process for process in running if process.is_alive()]
                self.step.report_progress()
        finally:
            for left in running:
                left.kill()
                left.join()
