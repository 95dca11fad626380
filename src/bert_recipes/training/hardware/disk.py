"""The room that a run's checkpoints will take, against the room that there is."""

import shutil

from torch.optim import Optimizer

from bert_recipes.config.schema import Recipe
from bert_recipes.console import amount, notice, say
from bert_recipes.errors import UserError
from bert_recipes.optim.adamw import Resumable
from bert_recipes.training.callbacks.saving import Retention
from bert_recipes.training.objective import Objective
from bert_recipes.training.optimizer import state_copies
from bert_recipes.training.plan import Plan

_BYTES_BESIDE_TENSORS = 440  # For each tensor: its entries in the archive and in the pickle.
_BYTES_OF_RECORDS = 12_000  # The recipe, the config and the generators' states.


def _state_tensors(recipe: Recipe, objective: Objective, optimizer: Optimizer) -> list[int]:
    """Returns the bytes of each tensor in a checkpoint: the weights, and what the optimizer keeps for them."""
    sizes = [parameter.nbytes for parameter in objective.saved_parameters()]
    trained = objective.trained_parameters().values()
    if not isinstance(optimizer, Resumable):
        return sizes + [parameter.nbytes for parameter in trained] * state_copies(recipe)
    return sizes + [0 if name == "step" else p.nbytes for p in trained for name in optimizer.moment_names(p)]


def state_bytes(recipe: Recipe, objective: Objective, optimizer: Optimizer) -> int:
    """Returns the bytes of the weights and the optimizer's state."""
    return sum(_state_tensors(recipe, objective, optimizer))


def checkpoint_bytes(plan: Plan, objective: Objective, optimizer: Optimizer) -> int:
    tensors = _state_tensors(plan.recipe, objective, optimizer)
    tokenizer = sum(len(text.encode()) for text in plan.tokenizer.to_files().values())
    return sum(tensors) + _BYTES_BESIDE_TENSORS * len(tensors) + tokenizer + _BYTES_OF_RECORDS


def bytes_beside_checkpoints(plan: Plan, objective: Objective, exports: int = 0) -> int:
    """Returns the bytes of the exports, and of the best checkpoints, with the next one while that is written."""
    is_saved_midway = plan.timeline.times_due(plan.recipe.save_interval) != 1  # A resume needs the best up to there.
    copies = exports + (2 + is_saved_midway if plan.task.best_metric else 0)
    return copies * sum(parameter.nbytes for parameter in objective.saved_parameters())


def checkpoints_at_once(plan: Plan, in_store: bool, saves: int | None, present: int = 0) -> tuple[int, str]:
    """Returns how many more the local disk must hold, and how to need less. The `present` ones will be pruned."""
    count, fix = _regular_checkpoints(plan.recipe, in_store, saves, present)
    if not in_store and plan.decay_step and plan.timeline.start.step < plan.decay_step < plan.timeline.last_step:
        count += 1
    keep_every = plan.recipe.save_keep_every
    if in_store or not keep_every:
        return count, fix
    milestones = max((plan.timeline.times_due(keep_every) or 0) - 1, 0)  # The last step is counted already.
    return count + milestones, f"{fix}, or raise save_keep_every"


def _regular_checkpoints(recipe: Recipe, in_store: bool, saves: int | None, present: int) -> tuple[int, str]:
    keep = recipe.save_num_checkpoints_to_keep
    if in_store:
        return min(1, 1 if saves is None else saves), "Make room, or point TMPDIR at a larger disk"
    if keep > 0:  # An old one goes only when the next one is whole.
        count = max(keep + 1 - present, 0)
        return min(count, count if saves is None else saves), "Make room, or lower save_num_checkpoints_to_keep"
    return 2 if saves is None else saves, "Set save_num_checkpoints_to_keep=2, or raise save_interval"


def check_disk(
    plan: Plan, objective: Objective, optimizer: Optimizer, retention: Retention | None, exports: int
) -> None:
    """Refuses a run that would fill its disk. Only the rank that saves has a `retention`."""
    recipe, folder = plan.recipe, plan.start.folder
    if folder is None or retention is None:
        return None
    size = checkpoint_bytes(plan, objective, optimizer)
    beside = bytes_beside_checkpoints(plan, objective, exports)
    present = len({*retention.names} - {*retention.spared})
    saves = plan.timeline.times_due(recipe.save_interval)
    count, fix = checkpoints_at_once(plan, folder.storage.is_remote, saves, present)
    usage = shutil.disk_usage(next(path for path in (folder.local, *folder.local.parents) if path.exists()))
    if not usage.total:
        return notice(f"The disk of {folder.local} does not tell its size. Checkpoints need {amount(count * size)}.")
    needed = count * size + beside
    more = f" + {amount(beside)}" if beside else ""
    room = f"{count:,} x {amount(size)}{more} = {amount(needed)}, and {folder.local} has {amount(usage.free)} free"
    if needed > usage.free:
        raise UserError(f"There is too little disk space: checkpoints need {room}. {fix}.")
    say(f"disk: checkpoints need {room}")
    if saves is None and recipe.save_num_checkpoints_to_keep < 0 and not folder.storage.is_remote:
        notice(f"All checkpoints are kept, and the disk is full after {usage.free // size:,} of them. {fix}.")
