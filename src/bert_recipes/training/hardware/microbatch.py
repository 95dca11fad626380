"""`device_train_microbatch_size: auto`: the largest even split of a batch whose worst case fits in memory."""

import bisect
import gc
from collections.abc import Callable
from functools import partial

import torch
from composer.utils import dist

from bert_recipes.console import notice, say
from bert_recipes.data.loader import BatchLoader
from bert_recipes.data.masking import Batch
from bert_recipes.errors import UserError
from bert_recipes.training.hardware.device import Hardware
from bert_recipes.training.hardware.memory import available_memory
from bert_recipes.training.hardware.tensor_memory import HEAP_OVER_TENSORS, on_fake_tensors
from bert_recipes.training.objective import Objective, trial_step
from bert_recipes.training.setup import Setup

_USABLE_HOST_MEMORY = 0.9  # The rest is for the Trainer and the loader.
SPARE_GPU_MEMORY = 0.05
_TOKENS_A_TPU_CORE = 4096
MOST_TOKENS = 1 << 17  # More would be no faster, and compiled kernels index with 32 bits.


def largest_that_fits(batch_size: int, fits: Callable[[int], bool]) -> int:
    """Among the sizes that split `batch_size` evenly or nearly so. 0 if none fits."""
    if fits(batch_size):
        return batch_size
    sizes = [0, *sorted({-(-batch_size // parts) for parts in range(2, batch_size + 1)} - {batch_size})]
    return sizes[bisect.bisect_left(sizes, True, lo=1, key=lambda size: not fits(size)) - 1]


def _fits_on_gpu(step: Callable[[], None], reserved: int, device: torch.device) -> bool:
    spare = int(SPARE_GPU_MEMORY * torch.cuda.get_device_properties(device).total_memory)
    ballast, fits = [], True
    try:
        ballast.append(torch.empty(reserved + spare, dtype=torch.uint8, device=device))
        step()
    except RuntimeError as error:  # The driver and cuBLAS have their own ways to run out.
        if not any(sign in str(error) for sign in ("out of memory", "ALLOC_FAILED")):
            raise
        fits = False
    ballast.clear()
    gc.collect()
    torch.cuda.empty_cache()
    return fits


def reserved_bytes(objective: Objective, ranks: int) -> int:
    """Two moments and the gradient summed so far, and DistributedDataParallel's copy of that."""
    return sum(p.nbytes for p in objective.parameters() if p.requires_grad) * (3 + (ranks > 1))


def settle_microbatch(
    objective: Objective, hardware: Hardware, batch_size: int, batch_of: Callable[[int], Batch]
) -> tuple[int, str]:
    """The size, the same on all ranks, and the reason. To be called before the optimizer has any state."""
    reserved = reserved_bytes(objective, dist.get_world_size())
    dist.barrier()  # All ranks have built their models, so they see the same free memory.
    available = available_memory(dist.get_local_world_size())

    def fits(rows: int) -> bool:
        batch = batch_of(rows)
        if rows > 1 and len(batch.input_ids) > MOST_TOKENS:
            return False
        step = partial(trial_step, objective, hardware.precision, batch)
        if hardware.device.type == "cuda":
            return _fits_on_gpu(step, reserved, hardware.device)
        return reserved + HEAP_OVER_TENSORS * on_fake_tensors(step).peak <= _USABLE_HOST_MEMORY * available

    size = min(dist.all_gather_object(largest_that_fits(batch_size, fits)))
    where = "the GPU's memory" if hardware.device.type == "cuda" else f"the {available / 2**30:.1f} GiB available"
    if not size:
        raise UserError(
            f"Not even one sequence fits in {where}. Pass model.gradient_checkpointing=true, "
            "lower max_seq_len, or use a smaller model or a larger machine."
        )
    return size, f"auto: a worst-case batch of this size fits in {where}"


def choose_microbatches(setup: Setup, objective: Objective) -> tuple[int, int]:
    """For training and for evaluation."""
    recipe, ranks = setup.recipe, dist.get_world_size()

    def settle(asked: int | str, loader: BatchLoader, most: int | None = None) -> tuple[int, str]:
        rows = -(-loader.batching.batch_size // ranks)
        if isinstance(asked, int):
            return min(asked, rows), "as asked" if asked <= rows else f"{asked} was asked, but a rank has only {rows}"
        if cores := setup.hardware.xla_cores:
            most = cores * max(_TOKENS_A_TPU_CORE // loader.dataset.max_seq_len, 1)
            return -(-rows // -(-rows // most)), f"auto: at most {_TOKENS_A_TPU_CORE} tokens a core, which is not tried"
        return settle_microbatch(objective, setup.hardware, min(most or rows, rows), loader.dataset.worst_case)

    # Dropout is drawn a microbatch at a time, so only the same size repeats an interrupted run exactly.
    record = setup.start.own_record
    same_batch = record and record.recipe["global_train_batch_size"] == recipe.global_train_batch_size
    earlier = record.microbatch_size if record and same_batch and record.ranks == ranks else None
    was_auto = record is not None and record.recipe["device_train_microbatch_size"] == "auto"
    size, reason = settle(recipe.device_train_microbatch_size, setup.train_loader, earlier if was_auto else None)
    rows = recipe.global_train_batch_size // ranks
    say(f"microbatch: {size} of each rank's {rows} sequences a step ({reason})")
    if record and same_batch and size != earlier:
        notice(
            f"The run had microbatches of {record.microbatch_size} on {record.ranks} rank(s), and now has {size} on "
            f"{ranks}. Dropout and rounding will differ, so the resume is not exact."
        )
    if setup.eval_loader is None:
        return size, size
    is_longer = setup.eval_loader.dataset.max_seq_len > setup.train_loader.dataset.max_seq_len
    if recipe.device_eval_batch_size == "auto" and not is_longer:
        return size, size
    return size, settle(recipe.device_eval_batch_size, setup.eval_loader)[0]
