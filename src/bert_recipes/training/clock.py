"""Fits a `max_duration` that is a time: some steps are timed on a model that is then thrown away.

The real run starts afresh with that number of steps, so it is an ordinary run, and resumes exactly.
"""

import bisect
import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from composer import Callback, Logger, State

from bert_recipes import distributed
from bert_recipes.config.schema import Callbacks, Loggers
from bert_recipes.console import collected_messages, say
from bert_recipes.encoders.interface import Encoder
from bert_recipes.errors import UserError
from bert_recipes.inference.running import DEFAULT_PROGRESS
from bert_recipes.options import Duration, updated
from bert_recipes.training.hardware.disk import checkpoint_bytes
from bert_recipes.training.plan import Plan
from bert_recipes.training.records import evaluates_first
from bert_recipes.training.resolve import with_recipe
from bert_recipes.training.timeline import Timeline
from bert_recipes.training.trainer import Trainer, build_trainer

_UNTIMED_STEPS = 3  # The first steps allocate memory and compile.
_FEWEST_TIMED_STEPS = 8
_TIMED_SHARE = 0.01  # Of the budget, for the timed steps.
_MOST_TIMED_SECONDS = 120
_MOST_TRIAL_SHARE = 0.1  # On a CPU, steps that are slow for the budget are timed for no longer than this.
_SCORING_SHARE = 0.03  # An evaluation, a probe or a test that would take more of the budget is timed only in part.
_UNTIMED_TAIL = 1.3  # What is timed in part may take this many times its batches, with its intervals and fits.
_RESERVE = 0.03  # Of the budget, for a machine that slows down.
SAVED_BYTES_A_SECOND = (200e6, 500e6)  # To a slow disk, and to a fast one.


@dataclass(frozen=True)
class Costs:
    """Each is in seconds."""

    step: float
    evaluation: float
    save: float
    probes: Sequence[tuple[Duration, float]] = ()  # Each has its interval.
    test: float = 0.0  # With the baselines.
    start: float = 0.0  # What comes between the timing and the first step.


class Stopwatch(Callback):
    """Times the steps of a trial run. It ends that run after enough steps and `seconds`, or else after `limit`."""

    def __init__(self, seconds: float, limit: float) -> None:
        self._seconds = seconds
        self._limit = limit
        self._ends: list[float] = []
        self.seconds_a_step = 0.0

    def batch_end(self, state: State, logger: Logger) -> None:
        ends = self._ends
        ends.append(time.perf_counter())
        if len(ends) < 2:
            return
        untimed = min(_UNTIMED_STEPS, len(ends) - 1)
        steps, elapsed = len(ends) - untimed, ends[-1] - ends[untimed - 1]
        self.seconds_a_step = elapsed / steps
        is_enough = steps >= _FEWEST_TIMED_STEPS and elapsed >= self._seconds
        if distributed.broadcast(is_enough or ends[-1] - ends[0] >= self._limit):
            state.stop_training()


class _CutShort(Exception):
    """Ends work that is only being timed."""


class Forecast:
    """Times some work. It cuts the work short once its progress shows that it would take over `limit` seconds."""

    def __init__(self, limit: float, clock: Callable[[], float] = time.perf_counter) -> None:
        self._limit = limit
        self._clock = clock
        self._began = clock()
        self._first: tuple[int, float] | None = None
        self._expected = 0.0

    def expects_too_long(self, done: int, total: int) -> bool:
        """The pace is that after the first batch, which may have allocated or compiled."""
        elapsed = self._clock() - self._began
        if self._first is None or done <= self._first[0]:
            self._first = (done, elapsed)
            return False
        pace = (elapsed - self._first[1]) / (done - self._first[0])
        self._expected = _UNTIMED_TAIL * (elapsed + pace * (total - done))
        return done < total and self._expected > self._limit and elapsed > self._limit / 4

    def progress(self, done: int, total: int) -> None:
        if self.expects_too_long(done, total):
            raise _CutShort

    def seconds_of(self, work: Callable[[], object]) -> float:
        with contextlib.suppress(_CutShort):
            work()
            return self._clock() - self._began
        return self._expected


class _EvaluationForecast(Callback):
    def __init__(self, forecast: Forecast, batches: int) -> None:
        self._forecast = forecast
        self._batches = batches

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        if distributed.broadcast(self._forecast.expects_too_long(int(state.eval_timestamp.batch), self._batches)):
            raise _CutShort


def _evaluation_seconds(plan: Plan, trainer: Trainer, limit: float) -> float:
    if plan.eval_loader is None:
        return 0.0
    forecast = Forecast(limit)
    trainer.state.callbacks.append(_EvaluationForecast(forecast, plan.eval_loader.batching.steps()))
    return forecast.seconds_of(trainer.eval)


def _scoring_seconds(score: Callable[[Encoder], object], encoder: Encoder, limit: float) -> float:
    forecast = Forecast(limit)
    token = DEFAULT_PROGRESS.set(forecast.progress)
    try:
        return forecast.seconds_of(partial(score, encoder))
    finally:
        DEFAULT_PROGRESS.reset(token)


def _ending_seconds(plan: Plan, encoder: Encoder, limit: float) -> float:
    """Times what follows the last step: the test, and the baselines."""
    work = [lambda best: plan.task.baselines(plan, lambda: best), *([plan.test] if plan.test else [])]
    seconds = sum(_scoring_seconds(score, encoder, limit) for score in work)
    return seconds + limit * (seconds > limit)  # What was cut short has not come to fit its baselines.


def _with_other_work(costs: Costs, plan: Plan, encoder: Encoder, left: float, limit: float) -> Costs:
    """Adds the probes, the test and the start of the weights, which rank 0 times.

    Some grow with the run's length, so they are timed for the longest run that could fit.
    """
    if not (most := distributed.broadcast(steps_that_fit(plan, costs, left))):
        return costs
    duration = Duration.parse(f"{plan.timeline.start.step + most}ba")
    longest = with_recipe(plan, updated(plan.recipe, {"max_duration": duration, "stop_at": None}))
    if distributed.rank() == 0:
        costs = replace(
            costs,
            probes=[(own.interval, _scoring_seconds(own.score, encoder, limit)) for own in plan.task.probes(longest)],
            test=_ending_seconds(longest, encoder, limit) + costs.save if plan.task.best_metric else 0.0,
            start=costs.start + plan.task.start_seconds(longest, encoder),
        )
    return distributed.broadcast(costs)


def _measure(plan: Plan, budget: float) -> Costs:
    """Times a trial run, which saves and logs nothing. Its steps sample all stages of the run."""
    began, is_cpu = time.perf_counter(), plan.hardware.device.type == "cpu" and not plan.hardware.xla_cores
    bare = {"callbacks": Callbacks(), "loggers": Loggers(), "algorithms.others": {}, "log_to_console": False}
    trial = with_recipe(plan, updated(plan.recipe, {**bare, "eval_interval": Duration.parse("0ba"), "stop_at": None}))
    trial.train_loader.stage_of = trial.curriculum.stage_of_trial
    training = build_trainer(replace(trial, start=replace(plan.start, folder=None), probes=(), is_rehearsal=True))
    building = time.perf_counter() - began if is_cpu else 0.0  # Elsewhere it is mostly compiling, which is cached.
    trainer, state = training.trainer, training.trainer.state
    stopwatch = Stopwatch(
        min(_TIMED_SHARE * budget, _MOST_TIMED_SECONDS), _MOST_TRIAL_SHARE * budget if is_cpu else math.inf
    )
    state.callbacks.append(stopwatch)
    limit = min(_SCORING_SHARE * budget, _MOST_TIMED_SECONDS)
    try:
        trainer.fit()
        evaluation = _evaluation_seconds(plan, trainer, limit)
        size = checkpoint_bytes(plan, training.objective, state.optimizers[0]) if plan.start.folder else 0
        save = size / SAVED_BYTES_A_SECOND[0]
        start = building + evaluation * evaluates_first(plan)
        if plan.task.best_metric:  # Any evaluation may be the best, whose weights are at most half a checkpoint.
            evaluation += save / 2
        costs = Costs(stopwatch.seconds_a_step, evaluation, save, start=start)
        left = budget - (time.perf_counter() - began)
        return _with_other_work(costs, plan, training.objective.encoder, left, limit)
    finally:
        trainer.engine.close()


def steps_within(seconds: float, costs: Costs, timeline: Timeline, evaluating: Duration, saving: Duration) -> int:
    """Returns how many further steps fit into `seconds`, with the evaluations and saves at those intervals."""

    def times(interval: Duration, steps: int) -> float:
        if not interval.value:
            return 1
        if interval.unit in ("dur", "sec"):
            whole = 1.0 if interval.unit == "dur" else seconds
            return min(math.ceil(whole / interval.value), steps) if whole > 0 else 1
        end, start = timeline.at(timeline.start.step + steps), timeline.start
        before = start.value(interval.unit) // interval.value
        return min(math.ceil(end.value(interval.unit) / interval.value) - before, steps)

    def total(steps: int) -> float:
        repeated = [(evaluating, costs.evaluation), (saving, costs.save), *costs.probes]
        once = costs.start + costs.test
        return once + steps * costs.step + sum(times(interval, steps) * cost for interval, cost in repeated)

    return bisect.bisect_right(range(1, 2**40), seconds, key=total)


def steps_that_fit(plan: Plan, costs: Costs, seconds: float) -> int:
    """Returns how many further steps fit into `seconds`, less the training time that a resumed run has behind it."""
    resumed, recipe = plan.start.resumed, plan.recipe
    spent = resumed.timestamp["total_wct"].total_seconds() if resumed and "total_wct" in resumed.timestamp else 0.0
    return steps_within(seconds - spent, costs, plan.timeline, recipe.eval_interval, recipe.save_interval)


def _parts(costs: Costs) -> list[tuple[float, str, str]]:
    """Returns the seconds of each kind of work beside the steps, with its name and the way to shorten it."""
    return [
        (costs.evaluation, "an evaluation", "lower eval_subset_num_batches"),
        (sum(cost for _, cost in costs.probes), "the probes", "lower probes.limit"),
        (costs.test, "the final scores", "add any test_file once the run has finished"),
        (costs.start, "preparing the model", "leave out any cooccurrence_embeddings"),
    ]


def fit_to_clock(plan: Plan, began: float) -> int:
    """Returns the run's last step. `began` is `time.monotonic()` at the run's start.

    The plan cannot be trained afterwards, since its checkpoint's tensors have gone into the timed model.
    """
    assert plan.time_budget
    budget = float(plan.time_budget.value)
    say("clock: timing some steps, to fit the run into max_duration")
    resolving = time.monotonic() - began  # The real run is resolved again.
    with collected_messages():
        costs = _measure(plan, budget)
    left = budget * (1 - _RESERVE) - (time.monotonic() - began) - resolving
    steps = distributed.broadcast(steps_that_fit(plan, costs, left))
    takes = "".join(
        f", {name} {seconds:,.{0 if seconds >= 10 else 2}f} s" for seconds, name, _ in _parts(costs) if seconds
    )
    if not steps:
        longest, _, remedy = max(_parts(costs))
        raise UserError(
            f"max_duration is {budget:,.0f} s, of which the start and any earlier training have left too little: a "
            f"step takes {costs.step:.3g} s{takes}. Raise it{f', or {remedy}' if longest > costs.step else ''}."
        )
    say(f"clock: a step takes {costs.step:.3g} s{takes}, so {steps:,} steps fit")
    return plan.timeline.start.step + steps
