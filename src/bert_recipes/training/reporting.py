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
from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.console import say
from bert_recipes.runlog import METRICS
from bert_recipes.training.callbacks import Due
from bert_recipes.training.timeline import Timeline

_UNSHOWN = ("step", "samples", "distinct_predictions")
_ALREADY_REPORTED = ("time/", "loss/train/", "metrics/", "trainer/")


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
    """Comes after the monitors among the callbacks, so that their values for a step are in."""

    def __init__(self, folder: RunFolder | None, timeline: Timeline, console: Due | None) -> None:
        self.monitors = MonitorValues()
        self._timeline, self._console = timeline, console
        self._path = folder.local / METRICS if folder and dist.get_global_rank() == 0 else None
        self._since_console: list[dict[str, Any]] = []
        self._began = self._step_began = time.monotonic()

    def _write(self, line: dict[str, Any]) -> None:
        if self._path:
            # JSON has no NaN.
            finite = {name: value if math.isfinite(value) else None for name, value in line.items()}
            with disk_errors(self._path), self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(finite) + "\n")

    def fit_start(self, state: State, logger: Logger) -> None:
        self._began = time.monotonic()

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self._step_began = time.monotonic()

    def batch_end(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        line = {
            "step": step,
            "loss": state.total_loss_dict["loss/train/total"],
            "lr": state.optimizers[0].param_groups[0]["lr"],
            "tokens": int(state.timestamp.token) - int(state.previous_timestamp.token),
            "seconds": time.monotonic() - self._step_began,
        }
        self._write({**line, **self.monitors.values})
        self.monitors.values.clear()
        if self._console:
            self._since_console.append(line)
            if self._console(state) or step == self._timeline.start.step + 1:
                self._print_steps(step)

    def _print_steps(self, step: int) -> None:
        lines, timeline = self._since_console, self._timeline
        loss, tokens, seconds = (sum(line[key] for line in lines) for key in ("loss", "tokens", "seconds"))
        left = (time.monotonic() - self._began) / (step - timeline.start.step) * (timeline.last_step - step)
        say(
            f"step {step:,}/{timeline.total_steps:,}  loss {loss / len(lines):.3f}  lr {lines[-1]['lr']:.2e}  "
            f"{tokens / seconds:,.0f} tokens/s  {timedelta(seconds=round(left))} left"
        )
        lines.clear()

    def eval_end(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        scores = evaluation_scores(state)
        self._write({"step": step, **{f"eval_{name}": value for name, value in scores.items()}})
        if self._console:
            say(f"step {step:,}  validation {describe_scores(scores)}")
