"""What each step needs beside its loss: its rate and its seed, the last work on its gradient, and what is due."""

import gc
from collections.abc import Callable

import torch
from composer import Callback, Logger, State
from torch import nn
from torch.optim import Optimizer

from bert_recipes import distributed
from bert_recipes.data.order import scramble
from bert_recipes.distributed import Peers
from bert_recipes.optim.muon import Muon
from bert_recipes.options import Duration
from bert_recipes.training.schedule import Schedule
from bert_recipes.training.timeline import Timeline

Due = Callable[[State], bool]
_STEPS_BETWEEN_FULL_COLLECTIONS = 100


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


class Freezer(Callback):
    """Drops the gradients of what is frozen for a run's first steps. An optimizer neither moves nor decays those."""

    def __init__(self, parameters: list[nn.Parameter], last_step: int) -> None:
        self._parameters = parameters
        self._last_step = last_step

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if int(state.timestamp.batch) + 1 <= self._last_step:
            for parameter in self._parameters:
                parameter.grad = None


class MuonExchange(Callback):
    """Shares the work of Muon's step among the ranks of a machine."""

    def __init__(self, optimizer: Muon, peers: Peers) -> None:
        self._optimizer = optimizer
        self._peers = peers

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._optimizer.prepare_step(self._peers)
        if state.device.name == "gpu":  # If a rank is gone, the step must stop here, and not within the update.
            torch.cuda.current_stream().synchronize()


class XlaPrograms(Callback):
    """Ends XLA's lazy graph at the same points of every step. Composer does so only after a backward pass."""

    def __init__(self, optimizer: Optimizer) -> None:
        import torch_xla

        self._xla = torch_xla
        optimizer.register_step_post_hook(lambda *_: torch_xla.sync())

    def batch_start(self, state: State, logger: Logger) -> None:
        self._xla.manual_seed(torch.default_generator.initial_seed() >> 1)  # `StepSetup` has set the step's own seed.

    def eval_before_forward(self, state: State, logger: Logger) -> None:
        self._xla.sync()

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        self._xla.sync()

    def batch_end(self, state: State, logger: Logger) -> None:
        from torch_xla.debug import metrics

        logger.log_metrics({"xla_compilations": (metrics.metric_data("CompileTime") or [0])[0]})


class GarbageCollector(Callback):
    """Collects garbage at the same steps on all ranks. Left to themselves, they would take turns to be late.

    Composer's own callback for this would go through all of the imported modules' objects at each full collection.
    """

    _was_enabled = False

    def fit_start(self, state: State, logger: Logger) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()
        gc.freeze()

    def batch_start(self, state: State, logger: Logger) -> None:
        gc.collect(1 if int(state.timestamp.batch) % _STEPS_BETWEEN_FULL_COLLECTIONS else 2)

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        gc.collect(0)

    def close(self, state: State, logger: Logger) -> None:
        if self._was_enabled:
            gc.unfreeze()
            gc.enable()
