"""From a checked `Plan` to the Trainer. This is the one place where a Trainer is built."""

import copy
import json
import os
import uuid
from typing import Any

import torch
from composer import Evaluator, Event, Trainer
from composer.utils import dist, reproducibility

from bert_recipes.checkpoints.reader import Record
from bert_recipes.checkpoints.weights import load_moments
from bert_recipes.config.load import to_yaml
from bert_recipes.config.parsing import parse, to_plain
from bert_recipes.config.schema import ModelConfig, Recipe
from bert_recipes.console import notice, say
from bert_recipes.data.dataset import MaskedDataset
from bert_recipes.durable import SYNCED
from bert_recipes.optim.groups import Resumable
from bert_recipes.runlog import METRICS, RECIPE, lines_up_to
from bert_recipes.training import components
from bert_recipes.training.callbacks import Due, StepSetup, every
from bert_recipes.training.disk import check_room, checkpoint_bytes
from bert_recipes.training.flops import Flops, count_flops, peak_flops
from bert_recipes.training.guards import DivergenceGuard, GradientGuard
from bert_recipes.training.health import Health
from bert_recipes.training.kernels import compile_blocks
from bert_recipes.training.microbatch import choose_microbatches
from bert_recipes.training.models import build_model
from bert_recipes.training.objective import MaskedLM, Objective, data_spec
from bert_recipes.training.plan import Plan
from bert_recipes.training.reporting import Reporter
from bert_recipes.training.saving import Retention, Saver
from bert_recipes.training.timing import GarbageCollector, StepTimer
from bert_recipes.training.xla import Programs, StaticMaskedLM


def build_trainer(plan: Plan) -> Trainer:
    recipe, start, timeline = plan.recipe, plan.start, plan.timeline
    objective, flops = build_objective(plan)
    if plan.hardware.is_cpu_bf16:
        objective.compute_on_cpu_in(torch.bfloat16)
    optimizer = components.build_optimizer(recipe, objective, plan.hardware)
    retention = retention_of(plan) if dist.get_global_rank() == 0 else None
    check_disk(plan, objective, optimizer, retention)
    microbatch, eval_microbatch = choose_microbatches(plan, objective)
    for loader, rows in ((plan.train_loader, microbatch), (plan.eval_loader, eval_microbatch)):
        if isinstance(objective, StaticMaskedLM) and loader and isinstance(data := loader.dataset, MaskedDataset):
            objective.fix_shape(loader is plan.train_loader, rows, data.max_seq_len, data.mask_rate)
    compile_blocks(recipe, plan.hardware, objective, plan.train_loader, microbatch)
    if start.checkpoint and start.mode != "weights":
        load_moments(objective.model, optimizer, start.checkpoint, plan.tokenizer.size)
    _prepare_folder(plan)

    record, health, saver = _record(plan, microbatch), _health(plan), None
    stated_peak = recipe.callbacks.speed_monitor and recipe.callbacks.speed_monitor.gpu_flops_available
    timer = StepTimer(plan.train_loader, objective, optimizer, flops, stated_peak or peak_flops(plan.hardware))
    gradient = GradientGuard(recipe.algorithms.gradient_clipping)
    evaluation_due: Due = every(recipe.eval_interval, timeline) if plan.eval_loader else lambda state: False
    if start.folder and retention:
        replaces = [] if start.restarted else start.folder.checkpoints()
        due = every(recipe.save_interval, timeline)
        saver = Saver(
            start.folder, record, timeline, due, evaluation_due, retention, health, replaces, timer.note_checkpoint
        )
    console = every(recipe.console_log_interval, timeline) if recipe.log_to_console else None
    reporter = Reporter(plan, console, timer, gradient)
    callbacks = [GarbageCollector(), StepSetup(timeline, recipe.seed), gradient]
    callbacks += [Programs(optimizer)] if plan.hardware.xla_cores else []
    callbacks += [*components.build_monitors(recipe, plan.hardware), *plan.job.callbacks(plan, record), timer, reporter]
    callbacks += [DivergenceGuard(health, gradient, saver, timeline.last_step), *([saver] if saver else [])]
    trainer = Trainer(
        model=objective,
        optimizers=optimizer,
        train_dataloader=data_spec(plan.train_loader, objective),
        eval_dataloader=_evaluator(plan, objective, evaluation_due, eval_microbatch),
        max_duration=f"{timeline.last_step}ba",
        device_train_microbatch_size=microbatch,
        accumulate_train_batch_on_tokens=True,
        ddp_sync_strategy=_sync_strategy(plan),
        spin_dataloaders=False,
        callbacks=callbacks,
        loggers=[reporter.monitors, *components.build_loggers(recipe, start.folder, record.run_id)],
        progress_bar=recipe.progress_bar,
        python_log_level=recipe.python_log_level,
        run_name=recipe.run_name,
        seed=recipe.seed,
        device=plan.hardware.composer_device,
        precision=plan.hardware.composer_precision,
    )
    _restore_clock(plan, trainer.state)
    return trainer


def _sync_strategy(plan: Plan) -> str:
    """Either way, gradients are summed across ranks once a step, and not for each microbatch.

    DistributedDataParallel regroups its buckets after a process's first step. With over two ranks that changes the
    order of the sums, and so a restart would change the weights. `forced_sync` sums each tensor alone.
    """
    return "forced_sync" if plan.hardware.device.type == "cpu" and dist.get_world_size() > 2 else "single_auto_sync"


def build_objective(plan: Plan) -> tuple[Objective, Flops]:
    recipe, config = plan.recipe, plan.config
    reproducibility.seed_all(recipe.seed)
    model = build_model(recipe, config, plan.job.head, plan.start, plan.hardware.composer_precision)
    plan.job.load(plan, model)
    if plan.start.checkpoint:
        plan.start.checkpoint.weights.clear()  # The plan lives as long as the run.
    parameters = model.num_parameters()
    say(f"model: {recipe.model.name}, {config.num_hidden_layers} x {config.hidden_size}, {parameters:,} parameters")
    objective = plan.job.objective(plan, model)
    flops = count_flops(objective)
    if plan.hardware.xla_cores and isinstance(objective, MaskedLM):
        objective = StaticMaskedLM(objective, plan.hardware.xla_cores)
    return objective.to(plan.hardware.device), flops


def check_disk(plan: Plan, objective: Objective, optimizer: Resumable, retention: Retention | None) -> None:
    if plan.start.folder and retention:
        size = checkpoint_bytes(objective, optimizer, plan.tokenizer.to_files())
        present = len({*retention.names} - {*retention.spared})
        beside = plan.job.copies_of_weights * objective.weight_bytes
        check_room(plan.recipe, plan.start.folder, plan.timeline, size, present, beside)


def _evaluator(plan: Plan, objective: Objective, due: Due, microbatch: int) -> Evaluator | None:
    if plan.eval_loader is None:
        return None
    return Evaluator(
        label="eval",
        dataloader=data_spec(plan.eval_loader, objective),
        eval_interval=lambda state, event: event == Event.BATCH_END and due(state),
        device_eval_microbatch_size=microbatch,
    )


def _record(plan: Plan, microbatch: int) -> Record:
    config = json.loads(plan.config.to_json_string(use_diff=False))
    config.pop("attention_backend", None)  # A matter of this machine, not of the model.
    earlier, threads = plan.start.own_record, torch.get_num_threads()
    if earlier and earlier.threads != threads and plan.hardware.device.type == "cpu":
        notice(f"The run had {earlier.threads} thread(s) a rank and now has {threads}, so the resume is not exact.")
    return Record(
        recipe=to_plain(plan.recipe),
        model_config=config,
        tokenizer_name=plan.tokenizer.name,
        tokenizer_files=plan.tokenizer.to_files(),
        data_fingerprint=plan.train_loader.dataset.fingerprint,
        microbatch_size=microbatch,
        ranks=dist.get_world_size(),
        phase=plan.start.phase,
        origins=list(plan.start.origins),
        total_steps=plan.timeline.total_steps,
        run_id=earlier.run_id if earlier else uuid.uuid4().hex[:16],
        threads=threads,
        precision=plan.hardware.precision,
    )


def retention_of(plan: Plan) -> Retention | None:
    folder, earlier, keep = plan.start.folder, plan.start.own_record, plan.recipe.save_num_checkpoints_to_keep
    if folder is None or earlier is None:
        return Retention(folder, keep) if folder else None
    return Retention(folder, keep, [n for n in folder.checkpoints() if n in earlier.checkpoints], earlier.spared)


def _health(plan: Plan) -> Health:
    earlier = plan.start.own_record
    if not isinstance(plan.recipe, Recipe):  # Its batches are small and its losses on any scale, so no rise tells.
        return Health(earlier.health["sound_step"] if earlier else 0, watches_level=False)
    if earlier is None:
        return Health()
    before, now = earlier.recipe["train_loader"]["dataset"], to_plain(plan.recipe.train_loader.dataset)
    if any(before[key] != now[key] for key in ("mlm_probability", "whole_word_masking")):
        return Health(earlier.health["sound_step"])  # The loss has another level now.
    return Health(**earlier.health)


def _prepare_folder(plan: Plan) -> None:
    folder = plan.start.folder
    if folder and dist.get_global_rank() == 0:
        earlier = folder.read_text(METRICS) if plan.start.restarted else ""
        kept = lines_up_to(earlier, plan.timeline.start.step)
        folder.write_text(METRICS, "".join(json.dumps(line) + "\n" for line in kept))
        effective = copy.deepcopy(plan.recipe)  # A checkpoint's sizes may have taken the place of the recipe's.
        stated = [name for name, value in to_plain(effective.model.model_config).items() if value is not None]
        effective.model.model_config = parse(ModelConfig, {name: getattr(plan.config, name) for name in stated})
        folder.write_text(RECIPE, to_yaml(effective))
    dist.barrier()
    is_copied = SYNCED in os.environ  # By SageMaker, to each host at a restart.
    if folder and not (folder.store or is_copied) and not all(dist.all_gather_object((folder.local / RECIPE).exists())):
        notice(
            f"Some nodes do not see {folder.location}. To resume, they will need a copy of its newest checkpoint. "
            "A save_folder on a shared disk or on s3:// needs no copying."
        )


def _restore_clock(plan: Plan, state: Any) -> None:
    checkpoint = plan.start.checkpoint
    if checkpoint is None:
        return
    if plan.start.mode == "resume":
        state.timestamp.load_state_dict({**state.timestamp.state_dict(), **checkpoint.timestamp})
        if plan.train_loader.cursor.offset == 0 and state.timestamp.batch_in_epoch > 0:
            state.timestamp = state.timestamp.to_next_epoch()
        if scale := next(iter(checkpoint.state.get("scaler", {}).values()), None):
            state.scaler.load_state_dict(scale)
    checkpoint.state.pop("optimizers", None)
