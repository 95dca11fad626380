"""The files of a run's best model, which is always the best of the steps that the run has.

Evaluations may be ahead of the newest checkpoint. A resume drops those steps, and then needs the best from before them.
"""

from typing import Any

from bert_recipes.checkpoints.folder import BEST, RunFolder, step_of
from bert_recipes.checkpoints.record import Record
from bert_recipes.config.settings import changed_settings, is_harmless
from bert_recipes.console import notice
from bert_recipes.training.callbacks.saving import Retention
from bert_recipes.training.plan import Plan, Scores


def _earlier(step: int) -> str:
    return f"best-ba{step}-rank0.pt"


def _abandoned(step: int) -> str:
    return f"abandoned-{_earlier(step)}"


def _step_of(name: str) -> int:
    return int(name.split("-")[-2].removeprefix("ba"))


class BestFiles:
    """Keeps `BEST`, and beside it each earlier best that a kept checkpoint would need, or that a finished run had."""

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan = plan
        self._folder = folder
        self._further = folder.further_bests()
        self._step: int | None = None  # That of `BEST`, if this run wrote it.
        self._overwritten = [*self._further] if plan.recipe.overwrites else []
        self._further = [name for name in self._further if name not in self._overwritten]

    def restore(self, logged_best: Scores) -> Scores:
        """Makes `BEST` the best of the steps that the run goes on from, and returns its scores if there is one."""
        start, step = self._plan.start, self._plan.timeline.start.step
        if start.abandoned_best:
            self._abandon(start.abandoned_best)
        if start.own_record is None:
            return {}
        found = self._folder.best()
        best = found.record if found and found.record and found.record.run_id == start.own_record.run_id else None
        wanted = _earlier(logged_best["step"]) if logged_best else None
        if best and best.scores["step"] > step:
            if wanted and wanted not in self._further and self._repeats(best):
                return self._take(best)
            self._abandon(best)
            if wanted and wanted not in self._further:
                notice(
                    f"The model of step {logged_best['step']:,} is gone, so the best is chosen from the steps to come."
                )
            best = None
        if best is None and wanted in self._further:
            self._rename(wanted, BEST)
            found = self._folder.best()
            best = found.record if found else None
        return self._take(best) if best else {}

    def _take(self, best: Record) -> Scores:
        self._step = best.scores["step"]
        return best.scores

    def _repeats(self, best: Record) -> bool:
        """Returns whether this attempt will come to that same model again."""
        changed = changed_settings(self._plan.recipe, best.recipe)
        is_same = all(is_harmless(key) or key == "stop_at" for key in changed)
        return is_same and best.scores["step"] <= self._plan.timeline.last_step

    def _abandon(self, best: Record) -> None:
        step = best.scores["step"]
        self._rename(BEST, _abandoned(step))
        if not self._repeats(best):
            notice(f"The run goes on from before step {step:,}, whose best model is now {_abandoned(step)}.")

    def _rename(self, name: str, new_name: str) -> None:
        self._folder.rename(name, new_name)
        self._further = [other for other in {*self._further, new_name} if other not in (name, BEST)]

    def spare_finished(self, retention: Retention) -> None:
        """Keeps the best model of a finished run for good, should further steps give a better one."""
        record = self._plan.start.own_record
        if record and record.is_finished and self._step is not None:
            retention.spared.append(_earlier(self._step))

    def save(self, step: int, content: dict[str, Any], record: Record, retention: Retention) -> None:
        if self._step is not None and self._step != step and self._is_needed(self._step, step, retention):
            self._rename(BEST, _earlier(self._step))
        self._folder.save(BEST, content, record)
        self._step = step
        while self._overwritten:
            self._folder.remove(self._overwritten.pop())

    def _is_needed(self, step: int, next_best: int, retention: Retention) -> bool:
        is_spared = _earlier(step) in retention.spared
        return is_spared or any(step <= step_of(name) < next_best for name in retention.names)

    def prune(self, step: int, retention: Retention) -> None:
        """Deletes the earlier bests that nothing needs, and an abandoned one that this step has given again."""
        earlier = sorted(_step_of(name) for name in self._further if name == _earlier(_step_of(name)))
        unneeded = [
            _earlier(best)
            for best, following in zip(earlier, [*earlier[1:], self._step], strict=False)
            if following and best < following <= step and not self._is_needed(best, following, retention)
        ]
        if _abandoned(step) in self._further and self._step == step:
            found = self._folder.open(_abandoned(step))
            unneeded += [_abandoned(step)] if found and found.record and self._repeats(found.record) else []
        for name in unneeded:
            self._folder.remove(name)
            self._further.remove(name)
