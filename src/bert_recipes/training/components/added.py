"""The callbacks, algorithms and loggers that a recipe adds by a `_target_`, or by one of Composer's names."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from composer import Algorithm, Callback
from composer.callbacks import EarlyStopper, ThresholdStopper
from composer.loggers import LoggerDestination, MLFlowLogger

from bert_recipes.config.components import added_components, import_class
from bert_recipes.config.options import check_options, construct, require_subclass
from bert_recipes.config.schema import Component, Recipe
from bert_recipes.errors import UserError
from bert_recipes.training.components.stoppers import ResumableEarlyStopper, stopper_options
from bert_recipes.training.task import Task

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
