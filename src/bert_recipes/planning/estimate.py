"""A run's size, memory, disk, time and cost."""

import math
from typing import Any

from bert_recipes.config.durations import Duration
from bert_recipes.config.resolve import check_batches_divide
from bert_recipes.config.schema import Finetuning, Recipe
from bert_recipes.console import notice
from bert_recipes.gpus import Gpu
from bert_recipes.planning.memory import estimate_memory
from bert_recipes.planning.rehearsal import Rehearsal, rehearse
from bert_recipes.planning.speed import Speed, estimate_speed
from bert_recipes.training.disk import check_room, checkpoint_bytes, checkpoints_at_once, times_due
from bert_recipes.training.plan import Plan

FORMAT_VERSION = 1
_MANY_PASSES = 10
_SAVED_BYTES_A_SECOND = (200e6, 500e6)
_SOFTWARE_BYTES = 8 * 10**9
_LOG_BYTES_A_STEP = 500


def _times(interval: Duration, plan: Plan, seconds: float) -> int:
    due = times_due(interval, plan.timeline)
    return math.ceil(seconds / interval.value) if due is None else due


def _hours(plan: Plan, speed: Speed, size: int) -> dict[str, float]:
    recipe, steps = plan.recipe, plan.timeline.last_step - plan.timeline.start.step
    # An evaluation is a forward pass, which is a third of a step's work.
    evaluation = plan.eval_loader.batching.samples / recipe.global_train_batch_size / 3 if plan.eval_loader else 0
    hours = {}
    for end, step, rate in (
        ("low", speed.fast, _SAVED_BYTES_A_SECOND[1]),
        ("high", speed.slow, _SAVED_BYTES_A_SECOND[0]),
    ):
        evaluations, saves = (_times(due, plan, steps * step) for due in (recipe.eval_interval, recipe.save_interval))
        hours[end] = ((steps + evaluations * evaluation) * step + saves * size / rate * bool(plan.start.folder)) / 3600
    return hours


def _disk(rehearsal: Rehearsal, size: int, seconds: float) -> dict[str, int]:
    plan, folder = rehearsal.plan, rehearsal.plan.start.folder
    saves = _times(plan.recipe.save_interval, plan, seconds)
    count = checkpoints_at_once(plan.recipe, bool(folder.store), saves)[0] if folder else 0
    weights = sum(parameter.nbytes for parameter in rehearsal.objective.parameters())
    datasets = [loader.dataset for loader in (plan.train_loader, plan.eval_loader) if loader]
    return {
        "checkpoints": count * size
        + plan.job.copies_of_weights * weights
        + _LOG_BYTES_A_STEP * plan.timeline.last_step,
        "data": sum(getattr(dataset, "bytes_on_disk", 0) for dataset in datasets),
        "export": weights,
        "software": _SOFTWARE_BYTES,
    }


def estimate(recipe: Recipe | Finetuning, gpu: Gpu | None, ranks: int, price: float | None = None) -> dict[str, Any]:
    """Without `gpu`, for this machine. `price` is for an hour of one rank."""
    check_batches_divide(recipe, ranks)
    rehearsal = rehearse(recipe, gpu)
    plan, batch, objective = rehearsal.plan, rehearsal.batch, rehearsal.objective
    first, last = plan.timeline.start, plan.timeline.at(plan.timeline.last_step)
    size = checkpoint_bytes(objective, rehearsal.optimizer, plan.tokenizer.to_files())
    if plan.start.folder and gpu is None and not plan.start.restarted:
        check_room(recipe, plan.start.folder, plan.timeline, size, 0, 0)
    memory = estimate_memory(rehearsal, gpu, ranks)
    speed = estimate_speed(rehearsal, memory, gpu, ranks)
    hours = _hours(plan, speed, size)
    disk = _disk(rehearsal, size, hours["high"] * 3600)
    passes = float(last.epochs - first.epochs) if rehearsal.has_data else None
    warnings = []
    if passes and passes > _MANY_PASSES and isinstance(recipe, Recipe):
        warnings.append(f"The run makes {passes:,.0f} passes over the corpus. Add text, or lower max_duration.")
        notice(warnings[-1])
    if rehearsal.has_data:
        data = f"Rows are as full as the {batch.samples:,} that were read."
    else:
        warnings.append("The data is not here, so it is not checked.")
        data = "Rows are full. The data's size and the evaluations are left out."
        data += "" if recipe.tokenizer_name or plan.start.checkpoint else f" The tokenizer is {plan.tokenizer.name}."
    on_gpu = gpu or plan.hardware.device.type == "cuda"
    return {
        "format_version": FORMAT_VERSION,
        "parameters": sum(parameter.numel() for parameter in objective.parameters()),
        "steps": last.step - first.step,
        "tokens": round((last.samples - first.samples) * len(batch.input_ids) / batch.samples),
        "passes": passes,
        "flops": speed.flops * (last.step - first.step),
        "ranks": ranks,
        "precision": plan.hardware.precision,
        "microbatch_size": memory.microbatch,
        "largest_microbatch_size": memory.largest,
        "accumulation_steps": math.ceil(recipe.global_train_batch_size / ranks / memory.microbatch),
        "peak_memory_bytes": memory.peak,
        "checkpoint_bytes": size,
        "disk_bytes": sum(disk.values()),
        "disk": disk,
        "hours": hours,
        "cost": None if price is None else {end: value * price * ranks for end, value in hours.items()},
        "data_checked": rehearsal.has_data,
        "warnings": warnings,
        "assumptions": [
            data,
            speed.basis,
            f"Memory is {'a GPU' if on_gpu else 'the whole process'}'s, on full rows, uncompiled.",
            "Time has steps, evaluations and checkpoints, but no start-up, queue or restart.",
        ],
    }
