"""Progress on the console and in `metrics.jsonl`."""

import json
import math
import time
from collections import deque
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

from composer import Callback, Logger, State
from composer.loggers import LoggerDestination

from bert_recipes import distributed
from bert_recipes.checkpoints.folder import disk_errors
from bert_recipes.console import draw_bar, end_bar, has_terminal, notice, say
from bert_recipes.data.mixture import describe_shares, mixes_up_to
from bert_recipes.runlog import DIAGNOSTICS, METRICS
from bert_recipes.training.callbacks.guards import GradientGuard
from bert_recipes.training.callbacks.step import Due
from bert_recipes.training.callbacks.timing import StepTimer
from bert_recipes.training.plan import Plan

_UNSHOWN = ("step", "samples", *DIAGNOSTICS)
_ALREADY_REPORTED = ("time/", "loss/train/", "metrics/eval/", "trainer/", "step/", "probe/")
_STEPS_IN_BAR = 20  # The bar's loss and speed are the means of so many.


class LoggedValues(LoggerDestination):
    """Collects what the recipe's callbacks log, for `metrics.jsonl`."""

    def __init__(self) -> None:
        self._values: dict[str, float] = {}
        self._not_numbers: set[str] = set()

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            if name.startswith(_ALREADY_REPORTED) and name != "time/remaining_estimate":
                continue
            try:
                self._values[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                if name not in self._not_numbers:
                    notice(f"The logged value '{name}' is not a single number, so {METRICS} leaves it out.")
                self._not_numbers.add(name)

    def take(self, reserved: Collection[str]) -> dict[str, float]:
        """Returns the values since the last call. A name that the log itself uses becomes `logged/NAME`."""
        values, self._values = self._values, {}
        return {
            f"logged/{name}" if name in reserved or name.startswith("eval_") else name: value
            for name, value in values.items()
        }


def evaluation_scores(state: State) -> dict[str, float]:
    scores = {name: float(value) for name, value in state.eval_metric_values.items()}
    return {**scores, "samples": int(state.eval_timestamp.sample)}


def describe_scores(scores: dict[str, Any]) -> str:
    shown = {name: math.nan if value is None else value for name, value in scores.items() if name not in _UNSHOWN}
    parts = [f"{name} {value:{'.2%' if name.startswith('accuracy') else '.4f'}}" for name, value in shown.items()]
    return f"{'  '.join(parts)}  ({scores['samples']:,} samples)"


def _with_interval(name: str, scores: dict[str, float]) -> str:
    interval = f" ({scores[f'{name}/low']:.3f} to {scores[f'{name}/high']:.3f})" if f"{name}/low" in scores else ""
    return f"{name} {scores[name]:.3f}{interval}"


def _loss(lines: Sequence[dict[str, Any]]) -> str:
    kind = "causal loss" if "causal" in lines[-1] else "loss"
    return f"{kind} {sum(line['loss'] for line in lines) / len(lines):.3f}"


def _speed(lines: Sequence[dict[str, Any]]) -> str:
    return f"{sum(line['tokens'] for line in lines) / sum(line['seconds'] for line in lines):,.0f} tokens/s"


def _time_left(line: dict[str, Any]) -> str:
    return f"{timedelta(seconds=round(line['seconds_left']))} left"


class Reporter(Callback):
    """Logs each step and each evaluation. A terminal gets one progress bar for the steps, and a log gets lines."""

    def __init__(self, plan: Plan, console: Due | None, timer: StepTimer, gradient: GradientGuard) -> None:
        self.logged = LoggedValues()
        self.last_loss: float | None = None
        self.last_scores: dict[str, float] = {}
        self._timeline = plan.timeline
        self._causal_steps = plan.curriculum.causal_steps
        self._mixes = {mix["first_step"]: mix["shares"] for mix in mixes_up_to(plan.train_loader.mixture)}
        self._console = console
        self._timer = timer
        self._gradient = gradient
        self._restarted = plan.start.restarted
        folder = plan.start.folder
        self._path = folder.local / METRICS if folder and distributed.rank() == 0 else None
        self._own_names = {"step", "loss", "mix", "restart", "late_cause", "late_rank", "late_among", "probe_seconds"}
        self._since_console: list[dict[str, Any]] = []
        has_bar = console and has_terminal() and not plan.recipe.progress_bar
        self._in_bar: deque[dict[str, Any]] | None = deque(maxlen=_STEPS_IN_BAR) if has_bar else None
        self._first_step_ended = 0.0

    def _write(self, line: dict[str, Any]) -> None:
        if self._path:
            # JSON has no NaN.
            finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in line.items()}
            with disk_errors(self._path), self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(finite) + "\n")

    def _seconds_left(self, step: int) -> float:
        """Extrapolates the pace since the slow first step, with its checkpoints and evaluations."""
        self._first_step_ended = self._first_step_ended or time.monotonic()
        steps = step - self._timeline.start.step - 1
        pace = (time.monotonic() - self._first_step_ended) / steps if steps else self._timer.values["seconds"]
        return pace * (self._timeline.last_step - step)

    def _is_logged_with_mix(self, step: int) -> bool:
        """A run that begins on one corpus logs its first step alike, whether or not a change is planned."""
        return step in self._mixes and (len(self._mixes[step]) > 1 or step > min(self._mixes))

    def batch_end(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        is_first = step == self._timeline.start.step + 1
        diagnosis = {**self._gradient.values, "seconds_left": self._seconds_left(step)}
        diagnosis |= self._timer.values
        logger.log_metrics({f"step/{name}": value for name, value in diagnosis.items() if name != "late_cause"})
        line = {
            "step": step,
            "loss": state.total_loss_dict["loss/train/total"],
            "lr": float(state.optimizers[0].param_groups[0]["lr"]),
            "tokens": int(state.timestamp.token) - int(state.previous_timestamp.token),
            **diagnosis,
            **({"causal": True} if step <= self._causal_steps else {}),
            **({"mix": self._mixes[step]} if self._is_logged_with_mix(step) else {}),
            **({"restart": True} if is_first and self._restarted else {}),
        }
        self.last_loss = line["loss"]
        self._own_names.update(line)
        self._write({**line, **self.logged.take(self._own_names)})
        if self._console and "mix" in line and not is_first:
            say(f"step {step:,}  mix {describe_shares(line['mix'])}")
        if self._in_bar is not None:
            self._draw_bar(self._in_bar, line)
        elif self._console:
            self._since_console.append(line)
            if self._console(state) or is_first:
                self._print_steps(step)

    def fit_end(self, state: State, logger: Logger) -> None:
        end_bar()

    def _draw_bar(self, lines: deque[dict[str, Any]], line: dict[str, Any]) -> None:
        step, total = line["step"], self._timeline.total_steps
        if step == self._causal_steps + 1:  # The two losses do not belong in one mean.
            lines.clear()
        lines.append(line)
        draw_bar(step / total, f"step {step:,}/{total:,}", f"{_loss(lines)}  {_speed(lines)}  {_time_left(line)}")

    def _print_steps(self, step: int) -> None:
        lines, last = self._since_console, self._since_console[-1]
        mfu = sum(line["mfu"] * line["seconds"] for line in lines) / sum(line["seconds"] for line in lines)
        say(
            f"step {step:,}/{self._timeline.total_steps:,}  {_loss(lines)}  lr {last['lr']:.2e}  "
            f"grad {last['grad_norm']:.2f}  {_speed(lines)}  "
            f"{f'MFU {mfu:.0%}  ' if math.isfinite(mfu) else ''}{_time_left(last)}"
        )
        lines.clear()

    def report_probes(self, step: int, scores: dict[str, float], seconds: float, logger: Logger) -> None:
        values = {f"probe/{name}": value for name, value in scores.items()}
        logger.log_metrics({name: value for name, value in values.items() if math.isfinite(value)})
        self._write({"step": step, **values, "probe_seconds": seconds})
        if self._console:
            whole = [name for name in scores if "/" not in name]  # The others are parts and intervals.
            say(f"step {step:,}  probes {'  '.join(_with_interval(name, scores) for name in whole)}")

    def eval_end(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        scores = evaluation_scores(state)
        self.last_scores = {"step": step, **scores}
        line = {"step": step, **{f"eval_{name}": value for name, value in scores.items()}}
        self._write({**line, **self.logged.take(self._own_names)})
        if self._console:
            say(f"step {step:,}  validation {describe_scores(scores)}")
