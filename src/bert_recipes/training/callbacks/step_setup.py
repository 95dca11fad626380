"""Which steps something is due at, and what each step starts with: its learning rate and its randomness."""

from collections.abc import Callable

import torch
from composer import Callback, Logger, State
from composer.utils import dist

from bert_recipes.config.durations import Duration
from bert_recipes.data.masking import scramble
from bert_recipes.training.timeline import Timeline

Due = Callable[[State], bool]


def every(interval: Duration, timeline: Timeline) -> Due:
    """Whether the step that just ended completes an interval or is the last. An interval of 0 leaves only the last."""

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

    def __init__(self, timeline: Timeline, seed: int) -> None:
        self._timeline, self._seed = timeline, seed

    def batch_start(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch) + 1
        for group in state.optimizers[0].param_groups:
            group["lr"] = self._timeline.learning_rate(step)
        seed = int(scramble(self._seed, step, dist.get_global_rank())[0])
        torch.default_generator.manual_seed(seed)
        if state.device.name == "gpu":
            torch.cuda.manual_seed(seed)
