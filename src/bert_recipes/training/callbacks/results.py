"""The best checkpoint so far, and `results.json`."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable

from composer import Callback, Logger, State
from torch import Tensor

from bert_recipes.checkpoints.folder import BEST
from bert_recipes.checkpoints.record import Record
from bert_recipes.console import notice, say
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.loading import load_encoder
from bert_recipes.errors import UserError
from bert_recipes.runlog import COLLAPSED, METRICS, RESULTS, evaluations
from bert_recipes.training.callbacks.best import BestFiles
from bert_recipes.training.callbacks.progress import describe_scores, evaluation_scores
from bert_recipes.training.callbacks.saving import Retention
from bert_recipes.training.plan import Plan, Scores
from bert_recipes.verdicts import baseline_sentences

FORMAT_VERSION = 1


class Results(Callback):
    """Runs on rank 0. The best checkpoint holds its own scores, so that no restart can separate the two."""

    def __init__(self, plan: Plan, metric: str) -> None:
        self._plan = plan
        self._folder = plan.start.folder
        self._metric = metric
        self._saved: tuple[Record, Callable[[], dict[str, Tensor]], Retention] | None = None
        self._files = BestFiles(plan, self._folder) if self._folder else None
        self._best: Scores = {}
        self._last: Scores = {}
        self.test_entry: dict[str, Scores] = {}  # It holds `test`, once that is scored.
        if self._folder and self._files:
            log = self._folder.read_text(METRICS) if plan.start.own_record else ""
            logged = evaluations(log, plan.timeline.start.step)
            self._best = self._files.restore(max(logged, key=self._merit, default={}))
            self._last = logged[-1] if logged else {}

    @property
    def best(self) -> Scores:
        return self._best or self._last

    @property
    def has_checkpoint(self) -> bool:
        return bool(self._folder and self._best)

    def attach(self, record: Record, weights: Callable[[], dict[str, Tensor]], retention: Retention | None) -> None:
        """Gives it what a best checkpoint holds. A run with no step left builds no model, and does not call this."""
        if self._files and retention:
            self._saved = (record, weights, retention)
            self._files.spare_finished(retention)

    def _merit(self, scores: Scores) -> tuple[float, ...]:
        """Returns a key that is larger for better scores. A tie goes to the lower loss.

        An evaluation that has collapsed beats no other, unless the user has named the metric.
        """
        lower = ("loss", *self._plan.task.lower_is_better)
        signs = {name: -1 if name.startswith(lower) else 1 for name in (self._metric, "loss")}
        values = (-math.inf if scores.get(name) is None else sign * scores[name] for name, sign in signs.items())
        is_named = bool(getattr(self._plan.recipe, "best_metric", None))
        return (is_named or not scores.get(COLLAPSED), *values)

    def fit_start(self, state: State, logger: Logger) -> None:
        if self._folder:
            self._folder.clear_text(RESULTS)

    def eval_end(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        scores = {name: value if math.isfinite(value) else None for name, value in evaluation_scores(state).items()}
        self._last = {"step": step, **scores}
        is_best = not self._best or self._merit(self._last) > self._merit(self._best)
        self._best = self._last if is_best else self._best
        if not (self._files and self._saved):
            return
        record, weights, retention = self._saved
        if is_best:
            record = dataclasses.replace(record, progress=self._plan.timeline.at(step).to_plain(), scores=self._best)
            content = {"model": weights(), "timestamp": {"Timestamp": state.timestamp.state_dict()}}
            self._files.save(step, {"state": content}, record, retention)
        self._files.prune(step, retention)

    def _score_test(self, test: Callable[[Encoder], Scores]) -> None:
        if not (self._folder and self.has_checkpoint):
            raise UserError(f"The run's {BEST} is gone, so the test data cannot be scored on it. Restore that file.")
        self.test_entry = {"test": {"step": self.best["step"], **test(self._best_encoder)}}

    @functools.cached_property
    def _best_encoder(self) -> Encoder:
        assert self._folder
        return load_encoder(f"{self._folder.location}/{BEST}").to(self._plan.hardware.device)

    def write(self, is_finished: bool) -> None:
        plan, best = self._plan, self.best
        if plan.test and is_finished:
            self._score_test(plan.test)
        elif plan.test:
            say("test: it is scored once the run has finished")
        if not best:  # There is no evaluation data, or only the checkpoint of a finished run was copied here.
            return
        warnings = [*plan.task.warnings(best)]
        results = {
            **best,
            COLLAPSED: bool(best.get(COLLAPSED)),
            "best_metric": self._metric,
            "last": self._last,
            **self.test_entry,
            **plan.task.results(),
            "finished": is_finished,
            "started_from": [dataclasses.asdict(origin) for origin in plan.start.origins],
            "warnings": warnings,
            "format_version": FORMAT_VERSION,
        }
        say(f"best by {self._metric}: step {best['step']:,}  {describe_scores(best)}")
        if scores := self.test_entry.get("test"):
            numbers = {name: value for name, value in scores.items() if isinstance(value, int | float)}
            say(f"test: {describe_scores(numbers)}")
        if is_finished:
            results |= plan.task.baselines(plan, (lambda: self._best_encoder) if self.has_checkpoint else None)
        for title, own in (("validation", results), ("test", results.get("test", {}))):
            for sentence in baseline_sentences(own):
                say(f"{title}: {sentence}")
        for warning in warnings:
            notice(warning)
        if self._folder:
            self._folder.write_text(RESULTS, json.dumps(results, indent=2, ensure_ascii=False) + "\n")
            say(f"results: {self._folder.location}/{RESULTS}, for {self._folder.location}/{BEST}")
