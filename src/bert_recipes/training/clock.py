"""Fits a `max_duration` that is a time: some steps are timed on a model that is then thrown away.

The real run starts afresh with that number of steps, so it is an ordinary run, and resumes exactly.
"""

import bisect
import time
from dataclasses import dataclass, replace

from composer import Callback, Logger, State

from bert_recipes import distributed
from bert_recipes.config.schema import Callbacks, Loggers
from bert_recipes.console import collected_messages, say
from bert_recipes.errors import UserError
from bert_recipes.options import Duration, updated
from bert_recipes.training.hardware.disk import checkpoint_bytes
from bert_recipes.training.plan import Plan
from bert_recipes.training.resolve import with_recipe
from bert_recipes.training.timeline import Timeline
from bert_recipes.training.trainer import build_trainer

_UNTIMED_STEPS = 3  # The first steps allocate memory and compile.
_FEWEST_TIMED_STEPS = 8
_TIMED_SHARE = 0.01  # Of the budget, for the timed steps.
_MOST_TIMED_SECONDS = 120
_RESERVE = 0.03  # Of the budget, for the probes and for a machine that slows down.
SAVED_BYTES_A_SECOND = (200e6, 500e6)  # To a slow disk, and to a fast one.


@dataclass(frozen=True)
class Costs:
    """Each is in seconds."""

    step: float
    evaluation: float
    save: float


class Stopwatch(Callback):
    """Times the steps of a trial run, and ends that run once it has seen enough."""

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


def _measure(plan: Plan, budget: float) -> Costs:
    """Times a trial run, which saves and logs nothing. Its steps sample all stages of the run."""
    bare = {"callbacks": Callbacks(), "loggers": Loggers(), "algorithms.others": {}, "log_to_console": False}
    trial = with_recipe(plan, updated(plan.recipe, {**bare, "eval_interval": Duration.parse("0ba"), "stop_at": None}))
    trial.train_loader.stage_of = trial.curriculum.stage_of_trial
    training = build_trainer(replace(trial, start=replace(plan.start, folder=None), probes=(), is_rehearsal=True))
    trainer, state = training.trainer, training.trainer.state
    stopwatch = Stopwatch(min(_TIMED_SHARE * budget, _MOST_TIMED_SECONDS))
    state.callbacks.append(stopwatch)
    try:
        trainer.fit()
        began = time.perf_counter()
        if plan.eval_loader:
            trainer.eval()
        evaluation = time.perf_counter() - began
        size = checkpoint_bytes(plan, training.objective, state.optimizers[0]) if plan.start.folder else 0
    finally:
        trainer.engine.close()
    return Costs(stopwatch.seconds_a_step, evaluation, size / SAVED_BYTES_A_SECOND[0])


def steps_within(seconds: float, costs: Costs, timeline: Timeline, evaluating: Duration, saving: Duration) -> int:
    """Returns how many further steps fit into `seconds`, with the evaluations and saves at those intervals."""

    def times(interval: Duration, steps: int) -> float:
        if not interval.value:
            return 1
        if interval.unit in ("dur", "sec"):
            whole = 1.0 if interval.unit == "dur" else seconds
            return min(whole / float(interval.value) + 1, steps)
        covered = timeline.at(timeline.start.step + steps).value(interval.unit) - timeline.start.value(interval.unit)
        return min(float(covered / interval.value) + 1, steps)

    def total(steps: int) -> float:
        return steps * costs.step + times(evaluating, steps) * costs.evaluation + times(saving, steps) * costs.save

    return bisect.bisect_right(range(1, 2**40), seconds, key=total)


def steps_that_fit(plan: Plan, costs: Costs, seconds: float) -> int:
    """Returns how many further steps fit into `seconds`, less the training time that a resumed run has behind it."""
    resumed, recipe = plan.start.resumed, plan.recipe
    spent = resumed.timestamp["total_wct"].total_seconds() if resumed and "total_wct" in resumed.timestamp else 0.0
    return steps_within(seconds - spent, costs, plan.timeline, recipe.eval_interval, recipe.save_interval)


def fit_to_clock(plan: Plan, began: float) -> int:
    """Returns the run's last step. `began` is `time.monotonic()` at the run's start.

    The plan cannot be trained afterwards, since its checkpoint's tensors have gone into the timed model.
    """
    assert plan.time_budget
    budget = float(plan.time_budget.value)
    say("clock: timing some steps, to fit the run into max_duration")
    with collected_messages():
        costs = _measure(plan, budget)
    steps = distributed.broadcast(steps_that_fit(plan, costs, budget * (1 - _RESERVE) - (time.monotonic() - began)))
    if not steps:
        raise UserError(
            f"max_duration is {budget:,.0f} s, of which the start and any earlier training have left too little for a "
            f"step of {costs.step:.3g} s. Raise it."
        )
    say(f"clock: a step takes {costs.step:.3g} s and an evaluation {costs.evaluation:.3g} s, so {steps:,} steps fit")
    return plan.timeline.start.step + steps
