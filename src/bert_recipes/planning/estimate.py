"""A run's size, memory, disk, time and cost."""

import math
from typing import Any

from bert_recipes.config.checks import check_batches_divide
from bert_recipes.config.schema import PretrainingRecipe, Recipe
from bert_recipes.console import notice
from bert_recipes.options import Duration
from bert_recipes.planning.memory import estimate_memory
from bert_recipes.planning.rehearsal import Rehearsal, plan_for, rehearse
from bert_recipes.planning.speed import Speed, estimate_speed
from bert_recipes.training import fingerprint
from bert_recipes.training.clock import SAVED_BYTES_A_SECOND, Costs, steps_that_fit
from bert_recipes.training.hardware.disk import (
    bytes_beside_checkpoints,
    check_disk,
    checkpoint_bytes,
    checkpoints_at_once,
)
from bert_recipes.training.hardware.gpus import Gpu
from bert_recipes.training.mixing import passes_by_stream
from bert_recipes.training.plan import Plan
from bert_recipes.training.records import retention_of
from bert_recipes.training.resolve import with_steps
from bert_recipes.training.summary import describe, describe_end

FORMAT_VERSION = 1
MANY_PASSES = 10
_SOFTWARE_BYTES = 8 * 10**9
_LOG_BYTES_A_STEP = 500


def _times(interval: Duration, plan: Plan, seconds: float) -> int:
    due = plan.timeline.times_due(interval)
    return math.ceil(seconds / interval.value) if due is None else due


def _steps_an_evaluation(plan: Plan) -> float:
    """Returns an evaluation's cost in training steps. A forward pass is a third of a step's work."""
    if (loader := plan.eval_loader) is None:
        return 0.0
    longer = loader.dataset.max_seq_len / plan.train_loader.dataset.max_seq_len
    return longer * loader.batching.samples / plan.recipe.global_train_batch_size / 3


def _fitted_to_clock(plan: Plan, speed: Speed, size: int) -> Plan:
    """Gives a run whose length is a time the steps that it would take at the middle of the estimated speeds."""
    assert plan.time_budget
    step = math.sqrt(speed.slow * speed.fast)
    costs = Costs(step, step * _steps_an_evaluation(plan), size / SAVED_BYTES_A_SECOND[0])
    steps = max(steps_that_fit(plan, costs, float(plan.time_budget.value)), 1)
    return with_steps(plan, plan.timeline.start.step + steps)


def _hours(plan: Plan, speed: Speed, size: int) -> dict[str, float]:
    recipe = plan.recipe
    steps = plan.timeline.last_step - plan.timeline.start.step
    evaluation = _steps_an_evaluation(plan)
    typical = steps * math.sqrt(speed.slow * speed.fast)
    evaluations, saves = (_times(due, plan, typical) for due in (recipe.eval_interval, recipe.save_interval))
    saved = saves * size * bool(plan.start.folder)
    work = steps + evaluations * evaluation
    slow_disk, fast_disk = SAVED_BYTES_A_SECOND
    return {
        "low": (work * speed.fast + saved / fast_disk) / 3600,
        "high": (work * speed.slow + saved / slow_disk) / 3600,
    }


def _disk(rehearsal: Rehearsal, size: int, seconds: float) -> dict[str, int]:
    plan = rehearsal.plan
    folder, record = plan.start.folder, plan.start.own_record
    saves = _times(plan.recipe.save_interval, plan, seconds) + (len(record.checkpoints) if record else 0)
    count = checkpoints_at_once(plan, folder.storage.is_remote, saves)[0] if folder else 0
    count += bool(plan.recipe.load_path)
    weights = sum(parameter.nbytes for parameter in rehearsal.objective.saved_parameters())
    logs = _LOG_BYTES_A_STEP * plan.timeline.last_step
    datasets = [loader.dataset for loader in (plan.train_loader, plan.eval_loader) if loader]
    data = sum(getattr(dataset, "bytes_on_disk", 0) for dataset in datasets)
    if not rehearsal.has_data:  # As much as one pass reads.
        data = plan.timeline.at(plan.timeline.last_step).slots * plan.tokenizer.dtype.itemsize
    return {
        "checkpoints": count * size + bytes_beside_checkpoints(plan, rehearsal.objective) + logs,
        "data": data,
        "export": weights,
        "software": _SOFTWARE_BYTES,
    }


def estimate(recipe: Recipe, gpu: Gpu | None, ranks: int, price: float | None = None) -> dict[str, Any]:
    """Returns the plan for `gpu`, or without one for this machine's CPU. `price` is for an hour of one rank."""
    check_batches_divide(recipe, ranks)
    plan = plan_for(recipe, gpu)
    describe(plan)
    if not plan.timeline.has_steps:
        describe_end(plan)
    rehearsal = rehearse(plan, ranks)
    recipe, objective = plan.recipe, rehearsal.objective
    size = checkpoint_bytes(plan, objective, rehearsal.optimizer)
    memory = estimate_memory(rehearsal, gpu, ranks)
    speed = estimate_speed(rehearsal, memory, gpu, ranks)
    if plan.awaits_timing:
        plan = rehearsal.plan = _fitted_to_clock(plan, speed, size)
    if gpu is None:
        check_disk(plan, objective, rehearsal.optimizer, retention_of(plan), exports=0)
    first, last = plan.timeline.start, plan.timeline.at(plan.timeline.last_step)
    hours = _hours(plan, speed, size)
    disk = _disk(rehearsal, size, hours["high"] * 3600)
    loader = plan.train_loader
    share_read = loader.batching.samples / loader.dataset.mix.size  # Below 1 under train_subset_num_batches.
    passes = float(last.epochs - first.epochs) * share_read if rehearsal.has_data else None
    warnings = []
    name, most = max(passes_by_stream(plan).items(), key=lambda item: item[1], default=("the corpus", passes or 0))
    if most > MANY_PASSES and isinstance(recipe, PretrainingRecipe):
        warnings.append(f"The run makes {most:,.0f} passes over {name}. Add text, or lower max_duration.")
        notice(warnings[-1])
    if gpu and gpu.only_stack:
        warnings.append(f"Only the {gpu.only_stack} stack has kernels for this card. `make install` takes it there.")
        notice(warnings[-1])
    if rehearsal.has_data:
        data = f"Rows are as full as the {len(rehearsal.sample_ids):,} that were read."
    else:
        warnings.append("The data is not here, so it is not checked.")
        data = "Rows are full, the corpus is as large as the run's tokens, and evaluations are left out."
        data += "" if recipe.tokenizer_name or plan.start.checkpoint else f" The tokenizer is {plan.tokenizer.name}."
    return {
        "format_version": FORMAT_VERSION,
        "parameters": objective.model.num_parameters(),
        "steps": last.step - first.step,
        "tokens": round((last.samples - first.samples) * rehearsal.tokens_a_sample),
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
        "fingerprint": fingerprint.digest(plan) if rehearsal.has_data and not plan.time_budget else None,
        "data_checked": rehearsal.has_data,
        "warnings": warnings,
        "assumptions": [
            data,
            speed.basis,
            "Memory is a GPU's, on full rows, uncompiled." if gpu else "Memory is the process's, on the fullest batch.",
            "Time has steps, evaluations and checkpoints, but no start-up, queue or restart.",
        ],
    }
