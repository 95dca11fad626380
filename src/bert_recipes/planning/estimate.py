"""A run's size, memory, disk, time and cost."""

import math
from typing import Any

from bert_recipes.config.durations import Duration
from bert_recipes.config.resolve import check_batches_divide
from bert_recipes.config.schema import PretrainingRecipe, Recipe
from bert_recipes.console import notice
from bert_recipes.planning.memory import estimate_memory
from bert_recipes.planning.rehearsal import Rehearsal, rehearse
from bert_recipes.planning.speed import Speed, estimate_speed
from bert_recipes.training.clock import SAVED_BYTES_A_SECOND, Costs, seconds_spent, steps_within
from bert_recipes.training.hardware.disk import (
    bytes_beside_checkpoints,
    check_disk,
    checkpoint_bytes,
    checkpoints_at_once,
    times_due,
)
from bert_recipes.training.hardware.gpus import Gpu
from bert_recipes.training.records import retention_of
from bert_recipes.training.setup import Setup

FORMAT_VERSION = 1
MANY_PASSES = 10
_SOFTWARE_BYTES = 8 * 10**9
_LOG_BYTES_A_STEP = 500


def _times(interval: Duration, setup: Setup, seconds: float) -> int:
    due = times_due(interval, setup.timeline)
    return math.ceil(seconds / interval.value) if due is None else due


def _steps_an_evaluation(setup: Setup) -> float:
    """Returns an evaluation's cost in training steps. A forward pass is a third of a step's work."""
    if (loader := setup.eval_loader) is None:
        return 0.0
    longer = loader.dataset.max_seq_len / setup.train_loader.dataset.max_seq_len
    return longer * loader.batching.samples / setup.recipe.global_train_batch_size / 3


def _fit_to_clock(setup: Setup, speed: Speed, size: int) -> None:
    """Gives a run whose length is a time the steps that it would take at the middle of the estimated speeds."""
    recipe, timeline = setup.recipe, setup.timeline
    assert recipe.time_budget
    step = math.sqrt(speed.slow * speed.fast)
    costs = Costs(step, step * _steps_an_evaluation(setup), size / SAVED_BYTES_A_SECOND[0])
    seconds = float(recipe.time_budget.value) - seconds_spent(setup)
    steps = max(steps_within(seconds, costs, timeline, recipe.eval_interval, recipe.save_interval), 1)
    recipe.max_duration = Duration.parse(f"{timeline.start.step + steps}ba")
    timeline.follow_recipe()


def _hours(setup: Setup, speed: Speed, size: int) -> dict[str, float]:
    recipe = setup.recipe
    steps = setup.timeline.last_step - setup.timeline.start.step
    evaluation = _steps_an_evaluation(setup)
    typical = steps * math.sqrt(speed.slow * speed.fast)
    evaluations, saves = (_times(due, setup, typical) for due in (recipe.eval_interval, recipe.save_interval))
    saved = saves * size * bool(setup.start.folder)
    work = steps + evaluations * evaluation
    slow_disk, fast_disk = SAVED_BYTES_A_SECOND
    return {
        "low": (work * speed.fast + saved / fast_disk) / 3600,
        "high": (work * speed.slow + saved / slow_disk) / 3600,
    }


def _disk(rehearsal: Rehearsal, size: int, seconds: float) -> dict[str, int]:
    setup = rehearsal.setup
    folder, record = setup.start.folder, setup.start.own_record
    saves = _times(setup.recipe.save_interval, setup, seconds) + (len(record.checkpoints) if record else 0)
    count = checkpoints_at_once(setup, folder.storage.is_remote, saves)[0] if folder else 0
    count += bool(setup.recipe.load_path)
    weights = sum(parameter.nbytes for parameter in rehearsal.objective.saved_parameters())
    logs = _LOG_BYTES_A_STEP * setup.timeline.last_step
    datasets = [loader.dataset for loader in (setup.train_loader, setup.eval_loader) if loader]
    data = sum(getattr(dataset, "bytes_on_disk", 0) for dataset in datasets)
    if not rehearsal.has_data:  # As much as one pass reads.
        data = setup.timeline.at(setup.timeline.last_step).slots * setup.tokenizer.dtype.itemsize
    return {
        "checkpoints": count * size + bytes_beside_checkpoints(setup, rehearsal.objective) + logs,
        "data": data,
        "export": weights,
        "software": _SOFTWARE_BYTES,
    }


def estimate(recipe: Recipe, gpu: Gpu | None, ranks: int, price: float | None = None) -> dict[str, Any]:
    """Returns the plan for `gpu`, or without one for this machine's CPU. `price` is for an hour of one rank."""
    check_batches_divide(recipe, ranks)
    rehearsal = rehearse(recipe, gpu, ranks)
    setup, objective = rehearsal.setup, rehearsal.objective
    size = checkpoint_bytes(setup, objective, rehearsal.optimizer)
    memory = estimate_memory(rehearsal, gpu, ranks)
    speed = estimate_speed(rehearsal, memory, gpu, ranks)
    if setup.timeline.awaits_clock:
        _fit_to_clock(setup, speed, size)
    if gpu is None:
        check_disk(setup, objective, rehearsal.optimizer, retention_of(setup), exports=0)
    first, last = setup.timeline.start, setup.timeline.at(setup.timeline.last_step)
    hours = _hours(setup, speed, size)
    disk = _disk(rehearsal, size, hours["high"] * 3600)
    loader = setup.train_loader
    share_read = loader.batching.samples / loader.dataset.mix.size  # Below 1 under train_subset_num_batches.
    passes = float(last.epochs - first.epochs) * share_read if rehearsal.has_data else None
    warnings = []
    if passes and passes > MANY_PASSES and isinstance(recipe, PretrainingRecipe):
        warnings.append(f"The run makes {passes:,.0f} passes over the corpus. Add text, or lower max_duration.")
        notice(warnings[-1])
    if gpu and gpu.only_stack:
        warnings.append(f"Only the {gpu.only_stack} stack has kernels for this card. `make install` takes it there.")
        notice(warnings[-1])
    if rehearsal.has_data:
        data = f"Rows are as full as the {len(rehearsal.sample_ids):,} that were read."
    else:
        warnings.append("The data is not here, so it is not checked.")
        data = "Rows are full, the corpus is as large as the run's tokens, and evaluations are left out."
        data += "" if recipe.tokenizer_name or setup.start.checkpoint else f" The tokenizer is {setup.tokenizer.name}."
    return {
        "format_version": FORMAT_VERSION,
        "parameters": objective.model.num_parameters(),
        "steps": last.step - first.step,
        "tokens": round((last.samples - first.samples) * rehearsal.tokens_a_sample),
        "passes": passes,
        "flops": speed.flops * (last.step - first.step),
        "ranks": ranks,
        "precision": setup.hardware.precision,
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
            "Memory is a GPU's, on full rows, uncompiled." if gpu else "Memory is the process's, on the fullest batch.",
            "Time has steps, evaluations and checkpoints, but no start-up, queue or restart.",
        ],
    }
