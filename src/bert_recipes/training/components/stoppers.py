"""What Composer's `EarlyStopper` and `ThresholdStopper` need to work here."""

from collections.abc import Collection
from typing import Any

from composer import State, Timestamp, TimeUnit
from composer.callbacks import EarlyStopper

from bert_recipes.errors import UserError, suggest


def stopper_options(
    key: str, options: dict[str, Any], metrics: Collection[str], lower_is_better: tuple[str, ...]
) -> dict[str, Any]:
    """Checks now what Composer would find at the first evaluation, or never."""
    if not metrics:
        raise UserError(f"{key} watches the evaluation, and this run has none. Add evaluation data, or leave it out.")
    if options["dataloader_label"] != "eval":
        raise UserError(f"{key}.dataloader_label must be eval, since only the evaluation has metrics. Leave it out.")
    if (monitor := options["monitor"]) not in metrics:
        raise UserError(f"{key}.monitor is '{monitor}', which is no metric. {suggest(monitor, metrics, 'metrics')}")
    # Composer guesses the direction from the name, and would take a higher `mse` to be better.
    return {**options, "comp": options.get("comp") or ("less" if monitor.startswith(lower_is_better) else "greater")}


class ResumableEarlyStopper(EarlyStopper):
    """Composer's own forgets its best score at a restart."""

    best: Any
    best_occurred: Timestamp | None

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.patience.unit not in (TimeUnit.EPOCH, TimeUnit.BATCH):
            raise ValueError("patience must be in ba or ep")

    def state_dict(self) -> dict[str, Any]:
        if self.best_occurred is None:
            return {"monitor": self.monitor}
        when = {"epoch": int(self.best_occurred.epoch), "batch": int(self.best_occurred.batch)}
        return {"monitor": self.monitor, "best": self.best, "when": when}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "best" in state and state["monitor"] == self.monitor:
            self.best = state["best"]
            self.best_occurred = Timestamp(**state["when"])

    def _update_stopper_state(self, state: State) -> None:
        """An evaluation that is repeated after a restart counts for the epoch of its step, which may have ended."""
        now = state.timestamp
        if now.batch_in_epoch == 0 and now.epoch > 0:
            state.timestamp = now.copy(epoch=int(now.epoch) - 1)
        super()._update_stopper_state(state)
        state.timestamp = now
