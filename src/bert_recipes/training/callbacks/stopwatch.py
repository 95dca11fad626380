"""Times the steps of a trial run, and ends that run once it has seen enough."""

import time

from composer import Callback, Logger, State

from bert_recipes import distributed

_UNTIMED_STEPS = 3  # The first steps allocate memory and compile.
_FEWEST_TIMED_STEPS = 8


class Stopwatch(Callback):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._steps = -_UNTIMED_STEPS
        self._began = 0.0
        self.seconds_a_step = 0.0

    def batch_end(self, state: State, logger: Logger) -> None:
        self._steps += 1
        if self._steps <= 0:
            self._began = time.perf_counter()
            return
        elapsed = time.perf_counter() - self._began
        self.seconds_a_step = elapsed / self._steps
        if distributed.broadcast(self._steps >= _FEWEST_TIMED_STEPS and elapsed >= self._seconds):
            state.stop_training()
