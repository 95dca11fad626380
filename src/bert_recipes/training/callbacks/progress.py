"""Progress on the console and in `metrics.jsonl`."""

import json
import math
import time
from datetime import timedelta
from typing import Any

from composer import Callback, Logger, State
from composer.loggers import LoggerDestination
from composer.utils import dist

from bert_recipes.checkpoints.files import disk_errors
from bert_recipes.console import say
from bert_recipes.runlog import METRICS
from bert_recipes.training.callbacks.guards import GradientGuard
from bert_recipes.training.callbacks.step_setup import Due
from bert_recipes.training.callbacks.timing import StepTimer
from bert_recipes.training.setup import Setup

_UNSHOWN = ("step", "samples", "distinct_predictions")
_ALREADY_REPORTED = ("time/", "loss/train/", "metrics/", "trainer/", "step/")


class MonitorValues(LoggerDestination):
    """Collects what the recipe's `callbacks` log during a step."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            if not name.startswith(_ALREADY_REPORTED) or name == "time/remaining_estimate":
                self.values[name] = float(value)


def evaluation_scores(state: State) -> dict[str, float]:
    scores = {name: float(value) for name, value in state.eval_metric_values.items()}
    return {**scores, "samples": int(state.eval_timestamp.sample)}


def describe_scores(scores: dict[str, Any]) -> str:
    shown = {name: math.nan if value is None else value for name, value in scores.items() if name not in _UNSHOWN}
    parts = [f"{name} {value:{'.2%' if name.startswith('accuracy') else '.4f'}}" for name, value in shown.items()]
    return f"{'  '.join(parts)}  ({scores['samples']:,} samples)"


class Reporter(Callback):
    """Comes after the monitors and the timer among the callbacks, so that their values for a step are in."""

    def __init__(self, setup: Setup, console: Due | None, timer: StepTimer, gradient: GradientGuard) -> None:
        self.monitors = MonitorValues()
        self._timeline, self._console, self._timer, self._gradient = setup.timeline, console, timer, gradient
        folder, self._restarted = setup.start.folder, setup.start.restarted
        self._path = folder.local / METRICS if folder and dist.get_global_rank() == 0 else None
        self._since_console: list[dict[str, Any]] = []
        self._first_step_ended = 0.0

    def _write(self, line: dict[str, Any]) -> None:
        if self._path:
            # JSON has no NaN.
            finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in line.items()}
            with disk_errors(self._path), self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(finite) + "\n")

    def _seconds_left(self, step: int) -> float:
        """At the pace since the first step, which is slow. Checkpoints and evaluations count."""
        self._first_step_ended = self._first_step_ended or time.monotonic()
        steps = step - self._timeline.start.step - 1
        pace = (time.monotonic() - self._first_step_ended) / steps if steps else self._timer.values["seconds"]
        return pace * (self._timeline.last_step - step)

    def batch_end(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        is_first = step == self._timeline.start.step + 1
        diagnosis = {**self._gradient.values, "seconds_left": self._seconds_left(step)}
        diagnosis |= self._timer.values
        logger.log_metrics({f"step/{name}": value for name, value in diagnosis.items() if name != "late_cause"})
        line = {
            "step": step,
            "loss": state.total_loss_dict["loss/train/total"],
            "lr": state.optimizers[0].param_groups[0]["lr"],
            "tokens": int(state.timestamp.token) - int(state.previous_timestamp.token),
            **diagnosis,
            **({"restart": True} if is_first and self._restarted else {}),
        }
        self._write({**line, **self.monitors.values})
        self.monitors.values.clear()
        if self._console:
            self._since_console.append(line)
            if self._console(state) or is_first:
                self._print_steps(step)

    def _print_steps(self, step: int) -> None:
        lines, last = self._since_console, self._since_console[-1]
        loss, tokens, seconds = (sum(line[key] for line in lines) for key in ("loss", "tokens", "seconds"))
        mfu = sum(line["mfu"] * line["seconds"] for line in lines) / seconds
        say(
            f"step {step:,}/{self._timeline.total_steps:,}  loss {loss / len(lines):.3f}  lr {last['lr']:.2e}  "
            f"grad {last['grad_norm']:.2f}  {tokens / seconds:,.0f} tokens/s  "
            f"{f'MFU {mfu:.0%}  ' if math.isfinite(mfu) else ''}"
            f"{timedelta(seconds=round(last['seconds_left']))} left"
        )
        lines.clear()

    def eval_end(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        scores = evaluation_scores(state)
        self._write({"step": step, **{f"eval_{name}": value for name, value in scores.items()}})
        if self._console:
            say(f"step {step:,}  validation {describe_scores(scores)}")
