"""The two loggers whose options the recipe's schema spells out: wandb and TensorBoard."""

import os
from pathlib import Path

from composer import loggers

from bert_recipes import distributed
from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.config.parsing import to_plain
from bert_recipes.config.schema import Recipe
from bert_recipes.errors import UserError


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
