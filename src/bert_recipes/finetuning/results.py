"""The best checkpoint so far, and `results.json`."""

import dataclasses
import json
import math
from typing import Any

from composer import Callback, Logger, State

from bert_recipes.checkpoints.folder import BEST
from bert_recipes.checkpoints.reader import Record
from bert_recipes.console import notice, say
from bert_recipes.finetuning.metrics import LOWER_IS_BETTER
from bert_recipes.labelled.labels import Labels
from bert_recipes.runlog import METRICS, RESULTS, last_evaluation
from bert_recipes.training.callbacks.progress import describe_scores, evaluation_scores
from bert_recipes.training.setup import Setup

FORMAT_VERSION = 1
Scores = dict[str, Any]


class Results(Callback):
    """On rank 0. The best checkpoint holds its own scores, so that no restart can part the two.

    It comes before the reporter, whose line marks an evaluation as done.
    """

    def __init__(self, setup: Setup, metric: str) -> None:
        self._setup, self._folder, self._metric = setup, setup.start.folder, metric
        self.record: Record | None = None
        self._best: Scores = {}
        self._last: Scores = {}
        if self._folder and (own := setup.start.own_record):
            best = self._folder.best()
            self._best = best.record.scores if best and best.record and best.record.run_id == own.run_id else {}
            self._last = last_evaluation(self._folder.read_text(METRICS), setup.timeline.start.step)

    def _merit(self, scores: Scores) -> tuple[float, ...]:
        """A tie goes to the lower loss."""
        signs = {name: -1 if name.startswith(LOWER_IS_BETTER) else 1 for name in (self._metric, "loss")}
        return tuple(-math.inf if scores.get(name) is None else sign * scores[name] for name, sign in signs.items())

    def fit_start(self, state: State, logger: Logger) -> None:
        if self._folder:
            self._folder.clear_text(RESULTS)

    def eval_end(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        scores = {name: value if math.isfinite(value) else None for name, value in evaluation_scores(state).items()}
        self._last = {"step": step, **scores}
        if self._best and self._merit(self._last) <= self._merit(self._best):
            return
        self._best = self._last
        if self._folder and self.record:
            progress = self._setup.timeline.at(step).to_plain()
            record = dataclasses.replace(self.record, progress=progress, scores=self._best)
            weights = {"model": state.model.state_dict(), "timestamp": {"Timestamp": state.timestamp.state_dict()}}
            self._folder.save(BEST, {"state": weights}, record)

    def write(self, labels: Labels) -> None:
        setup, best = self._setup, self._best or self._last
        if not best:  # Only the checkpoint of a finished run was copied here.
            return
        warnings = []
        if best["distinct_predictions"] == 1 < best["samples"]:
            what = "value" if labels.problem == "regression" else "class"
            warnings.append(
                f"The model predicts a single {what} for all of the evaluation data, so it has learnt nothing useful. "
                "Try another optimizer.lr or a longer max_duration, and check the labels."
            )
        results = {
            **best,
            "best_metric": self._metric,
            "last": self._last,
            "labels": labels.names,
            "problem_type": labels.problem,
            "finished": setup.timeline.last_step == setup.timeline.total_steps,
            "started_from": [dataclasses.asdict(origin) for origin in setup.start.origins],
            "warnings": warnings,
            "format_version": FORMAT_VERSION,
        }
        say(f"best by {self._metric}: step {best['step']:,}  {describe_scores(best)}")
        for warning in warnings:
            notice(warning)
        if self._folder:
            self._folder.write_text(RESULTS, json.dumps(results, indent=2, ensure_ascii=False) + "\n")
            say(f"results: {self._folder.location}/{RESULTS}, for {self._folder.location}/{BEST}")
