"""Which steps something is due at, and what each step starts with: its learning rate and its randomness."""

from collections.abc import Callable

import torch
from composer import Callback, Logger, State

from bert_recipes import distributed
from bert_recipes.config.durations import Duration
from bert_recipes.data.order import scramble
from bert_recipes.training.components.schedule import Schedule
from bert_recipes.training.timeline import Timeline

Due = Callable[[State], bool]


def every(interval: Duration, timeline: Timeline) -> Due:
    """Returns a test of whether the step that just ended completes an interval, or is the run's last.

    With an interval of 0, only the last step is due.
    """

    def due(state: State) -> bool:
        step = int(state.timestamp.batch)
        if step == timeline.last_step or not interval.value:
            return step == timeline.last_step
        if interval.unit != "sec":
            return timeline.crosses(interval, step)
        # Composer takes these from rank 0, so all ranks agree.
        before, after = (t.total_wct.total_seconds() for t in (state.previous_timestamp, state.timestamp))
        return after // interval.value > before // interval.value

    return due


class StepSetup(Callback):
    """Makes the learning rate and the dropout functions of the step, so that a resume has nothing to restore."""

    def __init__(self, schedule: Schedule, shares: list[float], seed: int) -> None:
        self._schedule = schedule
        self._shares = shares  # Of the scheduled rate, for each parameter group. It is empty if none is scheduled.
        self._seed = seed

    def batch_start(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch) + 1
        rate = self._schedule.learning_rate(step)
        for group, share in zip(state.optimizers[0].param_groups, self._shares, strict=False):
            group["lr"] = share * rate
        seed = int(scramble(self._seed, step, distributed.rank())[0])
        torch.default_generator.manual_seed(seed)
        if state.device.name == "gpu":
            torch.cuda.manual_seed(seed)
