"""Builds the callbacks, algorithms and loggers that a recipe names: Composer's own, and the user's by a `_target_`."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from composer import Algorithm, Callback, State, Timestamp, TimeUnit, callbacks, loggers
from composer.callbacks import EarlyStopper, ThresholdStopper
from composer.loggers import LoggerDestination, MLFlowLogger

from bert_recipes import distributed
from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.config.components import added_components, construct, import_class, require_subclass
from bert_recipes.config.schema import Recipe
from bert_recipes.config.validation import check_options
from bert_recipes.console import notice
from bert_recipes.errors import UserError, suggest
from bert_recipes.options import Component, to_plain
from bert_recipes.training.hardware.device import Hardware
from bert_recipes.training.plan import Task

_BASES = {
    "callbacks": (Callback, "composer.Callback"),
    "algorithms": (Algorithm, "composer.Algorithm"),
    "loggers": (LoggerDestination, "composer.loggers.LoggerDestination"),
}

_OWN_FILES = "checkpoints are written and read by this package, and not by Composer. Use save_folder and load_path"
_AVERAGING = (
    "it swaps its averaged weights in when Composer writes a checkpoint, and this package writes its own. "
    "The average would be evaluated but never saved or exported"
)
_OWN_KEY = "the recipe has its own key for it. Use algorithms.{}"
# Those of Composer's classes that cannot work here, and why. Its other algorithms are refused alike.
_REFUSED = {
    "CheckpointSaver": _OWN_FILES,
    "LoadCheckpoint": _OWN_FILES,
    "RemoteUploaderDownloader": _OWN_FILES,
    "ExportForInferenceCallback": "its inputs are not those of these models. Use `bert-recipes export`",
    "Generate": "it is for models that generate text",
    "ImageVisualizer": "it is for images",
    "EMA": _AVERAGING,
    "SWA": _AVERAGING,
    "SAM": "it computes two gradients a step, and the guards and checkpoints here rely on one",
    "LayerFreezing": "it takes parameters out of the optimizer, and the run could then not be resumed",
    "SeqLengthWarmup": "it cuts padded batches, and these are flat. Train a short phase, then go on with load_path",
    "GradientClipping": _OWN_KEY.format("gradient_clipping"),
    "Alibi": _OWN_KEY.format("alibi"),
    "GatedLinearUnits": _OWN_KEY.format("gated_linear_units"),
    "LowPrecisionLayerNorm": _OWN_KEY.format("low_precision_layernorm"),
}
_OTHER_ALGORITHMS = "it is made for image models, or for batches of inputs and class labels"
_MONITORS = {
    "speed_monitor": callbacks.SpeedMonitor,
    "lr_monitor": callbacks.LRMonitor,
    "memory_monitor": callbacks.MemoryMonitor,
    "runtime_estimator": callbacks.RuntimeEstimator,
    "optimizer_monitor": callbacks.OptimizerMonitor,
}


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


@dataclass(frozen=True, eq=False)
class Added:
    key: str  # Such as `callbacks.mine`.
    target: str
    instance: Any  # A subclass of its section's base class.

    @property
    def section(self) -> str:
        return self.key.partition(".")[0]


def _refuse_unworkable(cls: type, key: str) -> None:
    for base in cls.__mro__:
        is_algorithm = base.__module__.startswith("composer.algorithms.")
        if is_algorithm or (base.__module__.startswith("composer.") and base.__name__ in _REFUSED):
            reason = _REFUSED.get(base.__name__, _OTHER_ALGORITHMS)
            raise UserError(f"{key} cannot be Composer's {base.__name__}: {reason}. Leave it out.")


def _class_and_options(key: str, component: Component, monitor: str = "loss") -> tuple[type, dict[str, Any]]:
    """`monitor` is the metric that a stopper watches unless the recipe names another."""
    cls = import_class(str(component._target_), key)
    section = key.partition(".")[0]
    _refuse_unworkable(cls, key)
    require_subclass(cls, *_BASES[section], key)
    if section == "callbacks" and issubclass(cls, LoggerDestination):
        raise UserError(f"{key} is a logger, and would get no metrics there. Put it under `loggers`.")
    defaults: dict[str, Any] = {}
    if issubclass(cls, EarlyStopper | ThresholdStopper):
        defaults["dataloader_label"] = "eval"
        defaults["monitor"] = monitor
    if cls is MLFlowLogger:
        defaults["resume"] = True  # A restart then goes on in the same MLflow run.
    return cls, check_options(cls, {**defaults, **component.others}, key)


def check_added(recipe: Recipe) -> None:
    """Checks the classes and their options, and constructs nothing."""
    for key, component in added_components(recipe).items():
        _class_and_options(key, component)


def build_added(recipe: Recipe, metrics: Collection[str], task: Task) -> list[Added]:
    """Returns them in the recipe's order. `metrics` are the names of those that an evaluation gives."""
    built = []
    for key, component in added_components(recipe).items():
        cls, options = _class_and_options(key, component, task.best_metric or "loss")
        if cls in (EarlyStopper, ThresholdStopper):
            options = stopper_options(key, options, metrics, task.lower_is_better)
        instance: object = construct(ResumableEarlyStopper if cls is EarlyStopper else cls, key, **options)
        built.append(Added(key, str(component._target_), instance))
    return built


def build_monitors(recipe: Recipe, hardware: Hardware) -> list[Callback]:
    stated = to_plain(recipe.callbacks)
    named = {name: stated[name] for name in _MONITORS if stated[name] is not None}
    if hardware.device.type == "cpu" and named.pop("memory_monitor", None) is not None:
        notice("callbacks.memory_monitor has no effect: it reads GPU memory, and this run is on a CPU.")
    return [_MONITORS[name](**options) for name, options in named.items()]


def check_loggers(recipe: Recipe) -> None:
    """wandb would otherwise ask for a key on a terminal that nobody is watching."""
    if not recipe.loggers.wandb:
        return
    import wandb

    mode = recipe.loggers.wandb.init_kwargs.get("mode", os.environ.get("WANDB_MODE", "online"))
    if mode not in ("offline", "disabled", "dryrun") and not wandb.login(prompt=False, verify=False):
        raise UserError("loggers.wandb has no API key. Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline.")


def build_loggers(recipe: Recipe, folder: RunFolder | None, run_id: str) -> list[loggers.LoggerDestination]:
    built: list[loggers.LoggerDestination] = []
    if recipe.loggers.wandb:
        import wandb

        # Composer's logger asks for the run's address by a method that wandb no longer has.
        wandb.Run.get_url = wandb.Run.url.fget  # type: ignore[attr-defined]
        options = to_plain(recipe.loggers.wandb)
        rank = distributed.rank()
        same_run = {"id": os.environ.get("WANDB_RUN_ID", run_id) + (f"-{rank}" if rank else ""), "resume": "allow"}
        options["init_kwargs"] = {"config": to_plain(recipe), **same_run, **options["init_kwargs"]}
        built.append(loggers.WandBLogger(**options))
    if board := recipe.loggers.tensorboard:
        beside_run = folder.local if folder and not folder.storage.is_remote else Path()
        built.append(loggers.TensorboardLogger(board.log_dir or str(beside_run / "tensorboard"), board.flush_interval))
    return built
