"""The optimizer, and the Composer callbacks and loggers, that a recipe names."""

import os
from pathlib import Path
from typing import Any

from composer import Callback, callbacks, loggers
from composer.utils import dist
from torch.nn import Module

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.config.parsing import to_plain
from bert_recipes.config.schema import Recipe
from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.model import products
from bert_recipes.optim.adamw import FusedDecoupledAdamW
from bert_recipes.optim.groups import decay_groups
from bert_recipes.optim.muon import Muon
from bert_recipes.training.hardware.device import Hardware

_MONITORS = {
    "speed_monitor": callbacks.SpeedMonitor,
    "lr_monitor": callbacks.LRMonitor,
    "memory_monitor": callbacks.MemoryMonitor,
    "runtime_estimator": callbacks.RuntimeEstimator,
    "optimizer_monitor": callbacks.OptimizerMonitor,
}


def build_optimizer(recipe: Recipe, model: Module, hardware: Hardware | None = None) -> Any:
    settings, decay_vectors = recipe.optimizer, bool(recipe.optimizer.decay_biases_and_norms)
    options = (settings.lr, settings.betas, settings.eps)
    if settings.name == "lamb":
        from bert_recipes.optim.lamb import Lamb  # timm takes seconds to import.

        return Lamb(decay_groups(model.parameters(), settings.weight_decay, decay_vectors), *options)
    if settings.name == "muon":
        in_bf16 = hardware is not None and hardware.is_cpu_bf16 and products.NATIVE_BF16
        return Muon(model, *options, settings.weight_decay, decay_vectors, in_bf16)
    return FusedDecoupledAdamW(model.parameters(), *options, settings.weight_decay, decay_vectors)


def build_monitors(recipe: Recipe, hardware: Hardware) -> list[Callback]:
    named = {name: options for name, options in to_plain(recipe.callbacks).items() if options is not None}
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


def build_loggers(recipe: Recipe, folder: RunFolder | None, run_id: str) -> list[Any]:
    built = []
    if recipe.loggers.wandb:
        import wandb

        # Composer's logger asks for the run's address by a method that wandb no longer has.
        wandb.Recipe.get_url = wandb.Recipe.url.fget  # type: ignore[attr-defined]
        options = to_plain(recipe.loggers.wandb)
        rank = dist.get_global_rank()
        same_run = {"id": os.environ.get("WANDB_RUN_ID", run_id) + (f"-{rank}" if rank else ""), "resume": "allow"}
        options["init_kwargs"] = {"config": to_plain(recipe), **same_run, **options["init_kwargs"]}
        built.append(loggers.WandBLogger(**options))
    if board := recipe.loggers.tensorboard:
        beside_run = folder.local if folder and not folder.store else Path()
        built.append(loggers.TensorboardLogger(board.log_dir or str(beside_run / "tensorboard"), board.flush_interval))
    return built
