"""`device_train_microbatch_size: auto`: the largest even split of a batch whose worst case fits in memory."""

import bisect
import gc
from collections.abc import Callable
from functools import partial

import torch
from composer.core import get_precision_context

from bert_recipes import distributed
from bert_recipes.console import notice, say
from bert_recipes.data.batch import Batch
from bert_recipes.data.loader import BatchLoader
from bert_recipes.errors import UserError, is_out_of_memory
from bert_recipes.training.hardware.device import Hardware
from bert_recipes.training.hardware.memory import HEAP_OVER_TENSORS, available_memory, on_fake_tensors
from bert_recipes.training.objective import Objective
from bert_recipes.training.optimizer import state_copies
from bert_recipes.training.plan import Plan

_USABLE_HOST_MEMORY = 0.9  # The rest is for the Trainer and the loader.
SPARE_GPU_MEMORY = 0.05
_TOKENS_A_TPU_CORE = 4096
MOST_TOKENS = 1 << 17  # More would be no faster, and compiled kernels index with 32 bits.


def largest_that_fits(batch_size: int, fits: Callable[[int], bool]) -> int:
    """Returns the largest size that fits and splits `batch_size` evenly or nearly so. It is 0 if none fits."""
    if fits(batch_size):
        return batch_size
    sizes = [0, *sorted({-(-batch_size // parts) for parts in range(2, batch_size + 1)} - {batch_size})]
    return sizes[bisect.bisect_left(sizes, True, lo=1, key=lambda size: not fits(size)) - 1]


def trial_step(objective: Objective, precision: str, batch: Batch) -> None:
    """Runs a forward and a backward pass, and leaves the model's own gradients alone."""
    with get_precision_context(precision):
        loss = objective(batch)
    torch.autograd.grad(loss, [*objective.trained_parameters().values()], allow_unused=True)


def _fits_on_gpu(step: Callable[[], None], reserved: int, device: torch.device) -> bool:
    spare = int(SPARE_GPU_MEMORY * torch.cuda.get_device_properties(device).total_memory)
    ballast = []
    fits = True
    try:
        ballast.append(torch.empty(reserved + spare, dtype=torch.uint8, device=device))
        step()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        fits = False
    ballast.clear()
    gc.collect()
    torch.cuda.empty_cache()
    return fits


def trained_bytes(objective: Objective) -> int:
    return sum(parameter.nbytes for parameter in objective.trained_parameters().values())


def reserved_bytes(objective: Objective, ranks: int, moments: int = 2) -> int:
    """Returns the bytes of the optimizer's moments, the gradient so far, and DistributedDataParallel's copy of it."""
    gradients = 2 if ranks > 1 else 1
    return trained_bytes(objective) * (moments + gradients)


def settle_microbatch(
    objective: Objective, hardware: Hardware, batch_size: int, batch_of: Callable[[int], Batch], moments: int = 2
) -> tuple[int, str]:
    """Returns the size, which is the same on all ranks, and the reason. The optimizer must have no state yet."""
    reserved = reserved_bytes(objective, distributed.world_size(), moments)
    distributed.barrier()  # All ranks have built their models, so they see the same free memory.
    available = available_memory(distributed.local_world_size())

    def fits(rows: int) -> bool:
        batch = batch_of(rows)
        if rows > 1 and len(batch.input_ids) > MOST_TOKENS:
            return False
        step = partial(trial_step, objective, hardware.precision, batch)
        if hardware.device.type == "cuda":
            return _fits_on_gpu(step, reserved, hardware.device)
        return reserved + HEAP_OVER_TENSORS * on_fake_tensors(step).peak <= _USABLE_HOST_MEMORY * available

    size = min(distributed.all_gather(largest_that_fits(batch_size, fits)))
    where = "the GPU's memory" if hardware.device.type == "cuda" else f"the {available / 2**30:.1f} GiB available"
    if not size:
        raise UserError(
            f"Not even one sequence fits in {where}. Pass model.gradient_checkpointing=true, "
            "lower max_seq_len, or use a smaller model or a larger machine."
        )
    return size, f"auto: a worst-case batch of this size fits in {where}"


def choose_microbatches(plan: Plan, objective: Objective) -> tuple[int, int]:
    """Returns the microbatch sizes for training and for evaluation."""
    recipe = plan.recipe
    ranks = distributed.world_size()

    def settle(asked: int | str, loader: BatchLoader, most: int | None = None) -> tuple[int, str]:
        rows = -(-loader.batching.batch_size // ranks)
        if isinstance(asked, int):
            return min(asked, rows), "as asked" if asked <= rows else f"{asked} was asked, but a rank has only {rows}"
        if cores := plan.hardware.xla_cores:
            most = cores * max(_TOKENS_A_TPU_CORE // loader.dataset.max_seq_len, 1)
            return -(-rows // -(-rows // most)), f"auto: at most {_TOKENS_A_TPU_CORE} tokens a core, which is not tried"
        largest = min(most or rows, rows)
        return settle_microbatch(objective, plan.hardware, largest, loader.dataset.worst_case, state_copies(recipe))

    # Dropout is drawn a microbatch at a time, so only the same size repeats an interrupted run exactly.
    record = plan.start.own_record
    same_batch = record and record.recipe["global_train_batch_size"] == recipe.global_train_batch_size
    earlier = record.microbatch_size if record and same_batch and record.ranks == ranks else None
    was_auto = record is not None and record.recipe["device_train_microbatch_size"] == "auto"
    size, reason = settle(recipe.device_train_microbatch_size, plan.train_loader, earlier if was_auto else None)
    rows = recipe.global_train_batch_size // ranks
    say(f"microbatch: {size} of each rank's {rows} sequences a step ({reason})")
    if record and same_batch and size != earlier:
        notice(
            f"The run had microbatches of {record.microbatch_size} on {record.ranks} rank(s), and now has {size} on "
            f"{ranks}. Dropout and rounding will differ, so the resume is not exact."
        )
    if plan.eval_loader is None:
        return size, size
    is_longer = plan.eval_loader.dataset.max_seq_len > plan.train_loader.dataset.max_seq_len
    if recipe.device_eval_batch_size == "auto" and not is_longer:
        return size, size
    return size, settle(recipe.device_eval_batch_size, plan.eval_loader)[0]
