"""The room that a run's checkpoints will take, against the room that there is."""

import shutil

from torch import nn

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.config.durations import Duration
from bert_recipes.config.schema import Recipe
from bert_recipes.console import amount, notice, say
from bert_recipes.errors import UserError
from bert_recipes.optim.groups import Resumable
from bert_recipes.training.timeline import Timeline

_BYTES_BESIDE_TENSORS = 440  # For each tensor: its entries in the archive and in the pickle.
_BYTES_OF_RECORDS = 12_000  # The recipe, the config and the generators' states.


def state_bytes(model: nn.Module, optimizer: Resumable) -> int:
    """Of the weights and the optimizer's moments."""
    copies = (1 + len({*optimizer.moment_names(p)} - {"step"}) * p.requires_grad for p in model.parameters())
    return sum(parameter.nbytes * count for parameter, count in zip(model.parameters(), copies, strict=True))


def checkpoint_bytes(model: nn.Module, optimizer: Resumable, tokenizer_files: dict[str, str]) -> int:
    entries = sum(1 + len(optimizer.moment_names(p)) * p.requires_grad for p in model.parameters())
    tokenizer = sum(len(text.encode()) for text in tokenizer_files.values())
    return state_bytes(model, optimizer) + _BYTES_BESIDE_TENSORS * entries + tokenizer + _BYTES_OF_RECORDS


def times_due(interval: Duration, timeline: Timeline) -> int | None:
    """How many checkpoints or evaluations are still to come. None if that depends on the clock."""
    interval, first, last = timeline.absolute(interval), timeline.start.step, timeline.last_step
    if last == first or not interval.value:
        return min(last - first, 1)
    if interval.unit == "sec":
        return None
    before, after = (timeline.at(step).value(interval.unit) // interval.value for step in (first, last - 1))
    return min(after - before + 1, last - first)


def checkpoints_at_once(recipe: Recipe, in_store: bool, saves: int | None, present: int = 0) -> tuple[int, str]:
    """How many more the local disk must hold, and how to need less. `present` ones will be pruned in their turn."""
    keep = recipe.save_num_checkpoints_to_keep
    if in_store:
        return min(1, 1 if saves is None else saves), "Make room, or point TMPDIR at a larger disk"
    if keep > 0:  # An old one goes only when the next one is whole.
        count = max(keep + 1 - present, 0)
        return min(count, count if saves is None else saves), "Make room, or lower save_num_checkpoints_to_keep"
    return 2 if saves is None else saves, "Set save_num_checkpoints_to_keep=2, or raise save_interval"


def check_room(recipe: Recipe, folder: RunFolder, timeline: Timeline, size: int, present: int, beside: int) -> None:
    """`beside` is the bytes that the job writes apart from its checkpoints."""
    keep, saves = recipe.save_num_checkpoints_to_keep, times_due(recipe.save_interval, timeline)
    count, fix = checkpoints_at_once(recipe, bool(folder.store), saves, present)
    usage = shutil.disk_usage(next(path for path in (folder.local, *folder.local.parents) if path.exists()))
    if not usage.total:
        return notice(f"The disk of {folder.local} does not tell its size. Checkpoints need {amount(count * size)}.")
    needed, more = count * size + beside, f" + {amount(beside)}" if beside else ""
    room = f"{count:,} x {amount(size)}{more} = {amount(needed)}, and {folder.local} has {amount(usage.free)} free"
    if needed > usage.free:
        raise UserError(f"There is too little disk space: checkpoints need {room}. {fix}.")
    say(f"disk: checkpoints need {room}")
    if saves is None and keep < 0 and not folder.store:
        notice(f"All checkpoints are kept, and the disk is full after {usage.free // size:,} of them. {fix}.")
