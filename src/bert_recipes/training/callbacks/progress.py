"""Progress on the console and in `metrics.jsonl`."""

import json
import math
import time
from collections.abc import Collection
from datetime import timedelta
from typing import Any

from composer import Callback, Logger, State
from composer.loggers import LoggerDestination

from bert_recipes import distributed
from bert_recipes.checkpoints.folder import disk_errors
from bert_recipes.console import notice, say
from bert_recipes.runlog import METRICS
from bert_recipes.training.callbacks.guards import GradientGuard
from bert_recipes.training.callbacks.step_setup import Due
from bert_recipes.training.callbacks.timing import StepTimer
from bert_recipes.training.setup import Setup

_UNSHOWN = ("step", "samples", "distinct_predictions")
_ALREADY_REPORTED = ("time/", "loss/train/", "metrics/eval/", "trainer/", "step/", "probe/")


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


class Reporter(Callback):
    """Writes a line for each step and each evaluation."""

    def __init__(self, setup: Setup, console: Due | None, timer: StepTimer, gradient: GradientGuard) -> None:
        self.logged = LoggedValues()
        self.last_loss: float | None = None
        self.last_scores: dict[str, float] = {}
        self._timeline = setup.timeline
        self._causal_steps = setup.curriculum.causal_steps
        self._console = console
        self._timer = timer
        self._gradient = gradient
        self._restarted = setup.start.restarted
        folder = setup.start.folder
        self._path = folder.local / METRICS if folder and distributed.rank() == 0 else None
        self._own_names = {"step", "loss", "restart", "late_cause", "late_rank", "late_among", "probe_seconds"}
        self._since_console: list[dict[str, Any]] = []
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
            **({"restart": True} if is_first and self._restarted else {}),
        }
        self.last_loss = line["loss"]
        self._own_names.update(line)
        self._write({**line, **self.logged.take(self._own_names)})
        if self._console:
            self._since_console.append(line)
            if self._console(state) or is_first:
                self._print_steps(step)

    def _print_steps(self, step: int) -> None:
        lines, last = self._since_console, self._since_console[-1]
        loss, tokens, seconds = (sum(line[key] for line in lines) for key in ("loss", "tokens", "seconds"))
        kind = "causal loss" if "causal" in last else "loss"
        mfu = sum(line["mfu"] * line["seconds"] for line in lines) / seconds
        say(
            f"step {step:,}/{self._timeline.total_steps:,}  {kind} {loss / len(lines):.3f}  lr {last['lr']:.2e}  "
            f"grad {last['grad_norm']:.2f}  {tokens / seconds:,.0f} tokens/s  "
            f"{f'MFU {mfu:.0%}  ' if math.isfinite(mfu) else ''}"
            f"{timedelta(seconds=round(last['seconds_left']))} left"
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
