"""Composer's monitors, by the names that a recipe's `callbacks` has for them."""

from composer import Callback, callbacks

from bert_recipes.config.parsing import to_plain
from bert_recipes.config.schema import Recipe
from bert_recipes.console import notice
from bert_recipes.training.hardware.device import Hardware

_MONITORS = {
    "speed_monitor": callbacks.SpeedMonitor,
    "lr_monitor": callbacks.LRMonitor,
    "memory_monitor": callbacks.MemoryMonitor,
    "runtime_estimator": callbacks.RuntimeEstimator,
    "optimizer_monitor": callbacks.OptimizerMonitor,
}


def build_monitors(recipe: Recipe, hardware: Hardware) -> list[Callback]:
    stated = to_plain(recipe.callbacks)
    named = {name: stated[name] for name in _MONITORS if stated[name] is not None}
    if hardware.device.type == "cpu" and named.pop("memory_monitor", None) is not None:
        notice("callbacks.memory_monitor has no effect: it reads GPU memory, and this run is on a CPU.")
    return [_MONITORS[name](**options) for name, options in named.items()]
