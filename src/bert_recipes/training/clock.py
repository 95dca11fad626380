"""Fits a `max_duration` that is a time: some steps are timed on a model that is then thrown away.

The real run starts afresh with that number of steps, so it is an ordinary run, and resumes exactly.
"""

import bisect
import contextlib
import dataclasses
import io
import time
from collections.abc import Iterator
from dataclasses import dataclass

from bert_recipes import distributed
from bert_recipes.config.durations import Duration
from bert_recipes.config.schema import Callbacks, Loggers
from bert_recipes.console import held_notices, say
from bert_recipes.errors import UserError
from bert_recipes.training.callbacks.stopwatch import Stopwatch
from bert_recipes.training.hardware.disk import checkpoint_bytes
from bert_recipes.training.setup import Setup
from bert_recipes.training.timeline import Timeline
from bert_recipes.training.trainer import build_trainer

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


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The lines of a start that is made twice are printed once."""
    with contextlib.redirect_stdout(io.StringIO()), held_notices():
        yield


def _measure(setup: Setup, budget: float) -> Costs:
    """Uses up `setup`. Nothing is saved or logged, and the timed steps sample all stages of the run."""
    recipe, timeline = setup.recipe, setup.timeline
    recipe.callbacks = Callbacks()
    recipe.loggers = Loggers()
    recipe.algorithms = dataclasses.replace(recipe.algorithms)  # This leaves out the user's own.
    recipe.eval_interval = Duration.parse("0ba")
    recipe.stop_at = None
    timeline.follow_recipe()
    setup.train_loader.stage_of = setup.curriculum.stage_of_trial
    without_folder = dataclasses.replace(setup.start, folder=None)
    training = build_trainer(dataclasses.replace(setup, start=without_folder, is_rehearsal=True))
    trainer, state = training.trainer, training.trainer.state
    stopwatch = Stopwatch(min(_TIMED_SHARE * budget, _MOST_TIMED_SECONDS))
    state.callbacks.append(stopwatch)
    try:
        trainer.fit()
        began = time.perf_counter()
        if setup.eval_loader:
            trainer.eval()
        evaluation = time.perf_counter() - began
        size = checkpoint_bytes(setup, training.objective, state.optimizers[0]) if setup.start.folder else 0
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


def seconds_spent(setup: Setup) -> float:
    """Returns the training time that a resumed run has behind it."""
    resumed = setup.start.resumed
    return resumed.timestamp["total_wct"].total_seconds() if resumed and "total_wct" in resumed.timestamp else 0.0


def fit_to_clock(setup: Setup, began: float) -> Duration:
    """Returns the run's length in steps. `began` is `time.monotonic()` at the run's start. It uses up `setup`."""
    recipe, timeline = setup.recipe, setup.timeline
    assert recipe.time_budget
    budget = float(recipe.time_budget.value)
    intervals = (recipe.eval_interval, recipe.save_interval)
    spent = seconds_spent(setup)
    say("clock: timing some steps, to fit the run into max_duration")
    with quietly():
        costs = _measure(setup, budget)
    left = budget * (1 - _RESERVE) - spent - (time.monotonic() - began)
    steps = distributed.broadcast(steps_within(left, costs, timeline, *intervals))
    if not steps:
        raise UserError(
            f"max_duration is {budget:,.0f} s, of which the start and any earlier training have left too little for a "
            f"step of {costs.step:.3g} s. Raise it."
        )
    say(f"clock: a step takes {costs.step:.3g} s and an evaluation {costs.evaluation:.3g} s, so {steps:,} steps fit")
    return Duration.parse(f"{timeline.start.step + steps}ba")
