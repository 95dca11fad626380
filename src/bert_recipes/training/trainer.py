"""From a checked `Setup` to the Trainer. This is the one place where a Trainer is built."""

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
from bert_recipes.config.schema import ModelConfig, PretrainingRecipe
from bert_recipes.console import notice, say
from bert_recipes.data.dataset import MaskedDataset
from bert_recipes.durable import SYNCED
from bert_recipes.optim.groups import Resumable
from bert_recipes.runlog import METRICS, RECIPE, lines_up_to
from bert_recipes.training import components
from bert_recipes.training.callbacks.guards import DivergenceGuard, GradientGuard
from bert_recipes.training.callbacks.health import Health
from bert_recipes.training.callbacks.progress import Reporter
from bert_recipes.training.callbacks.saving import Retention, Saver
from bert_recipes.training.callbacks.step_setup import Due, StepSetup, every
from bert_recipes.training.callbacks.timing import GarbageCollector, StepTimer
from bert_recipes.training.hardware.disk import check_room, checkpoint_bytes
from bert_recipes.training.hardware.flops import Flops, count_flops, peak_flops
from bert_recipes.training.hardware.kernels import compile_blocks
from bert_recipes.training.hardware.microbatch import choose_microbatches
from bert_recipes.training.hardware.xla import Programs, StaticMaskedLM
from bert_recipes.training.model_config import build_model
from bert_recipes.training.objective import MaskedLM, Objective, data_spec
from bert_recipes.training.setup import Setup


def build_trainer(setup: Setup) -> Trainer:
    recipe, start, timeline = setup.recipe, setup.start, setup.timeline
    objective, flops = build_objective(setup)
    if setup.hardware.is_cpu_bf16:
        objective.compute_on_cpu_in(torch.bfloat16)
    optimizer = components.build_optimizer(recipe, objective, setup.hardware)
    retention = retention_of(setup) if dist.get_global_rank() == 0 else None
    check_disk(setup, objective, optimizer, retention)
    microbatch, eval_microbatch = choose_microbatches(setup, objective)
    for loader, rows in ((setup.train_loader, microbatch), (setup.eval_loader, eval_microbatch)):
        if isinstance(objective, StaticMaskedLM) and loader and isinstance(data := loader.dataset, MaskedDataset):
            objective.fix_shape(loader is setup.train_loader, rows, data.max_seq_len, data.mask_rate)
    compile_blocks(recipe, setup.hardware, objective, setup.train_loader, microbatch)
    if start.checkpoint and start.mode != "weights":
        load_moments(objective.model, optimizer, start.checkpoint, setup.tokenizer.size)
    _prepare_folder(setup)

    record, health, saver = _record(setup, microbatch), _health(setup), None
    stated_peak = recipe.callbacks.speed_monitor and recipe.callbacks.speed_monitor.gpu_flops_available
    timer = StepTimer(setup.train_loader, objective, optimizer, flops, stated_peak or peak_flops(setup.hardware))
    gradient = GradientGuard(recipe.algorithms.gradient_clipping)
    evaluation_due: Due = every(recipe.eval_interval, timeline) if setup.eval_loader else lambda state: False
    if start.folder and retention:
        replaces = [] if start.restarted else start.folder.checkpoints()
        due = every(recipe.save_interval, timeline)
        saver = Saver(
            start.folder, record, timeline, due, evaluation_due, retention, health, replaces, timer.note_checkpoint
        )
    console = every(recipe.console_log_interval, timeline) if recipe.log_to_console else None
    reporter = Reporter(setup, console, timer, gradient)
    callbacks = [GarbageCollector(), StepSetup(timeline, recipe.seed), gradient]
    callbacks += [Programs(optimizer)] if setup.hardware.xla_cores else []
    callbacks += [
        *components.build_monitors(recipe, setup.hardware),
        *setup.job.callbacks(setup, record),
        timer,
        reporter,
    ]
    callbacks += [DivergenceGuard(health, gradient, saver, timeline.last_step), *([saver] if saver else [])]
    trainer = Trainer(
        model=objective,
        optimizers=optimizer,
        train_dataloader=data_spec(setup.train_loader, objective),
        eval_dataloader=_evaluator(setup, objective, evaluation_due, eval_microbatch),
        max_duration=f"{timeline.last_step}ba",
        device_train_microbatch_size=microbatch,
        accumulate_train_batch_on_tokens=True,
        ddp_sync_strategy=_sync_strategy(setup),
        spin_dataloaders=False,
        callbacks=callbacks,
        loggers=[reporter.monitors, *components.build_loggers(recipe, start.folder, record.run_id)],
        progress_bar=recipe.progress_bar,
        python_log_level=recipe.python_log_level,
        run_name=recipe.run_name,
        seed=recipe.seed,
        device=setup.hardware.composer_device,
        precision=setup.hardware.composer_precision,
    )
    _restore_clock(setup, trainer.state)
    return trainer


def _sync_strategy(setup: Setup) -> str:
    """Either way, gradients are summed across ranks once a step, and not for each microbatch.

    DistributedDataParallel regroups its buckets after a process's first step. With over two ranks that changes the
    order of the sums, and so a restart would change the weights. `forced_sync` sums each tensor alone.
    """
    return "forced_sync" if setup.hardware.device.type == "cpu" and dist.get_world_size() > 2 else "single_auto_sync"


def build_objective(setup: Setup) -> tuple[Objective, Flops]:
    recipe, config = setup.recipe, setup.config
    reproducibility.seed_all(recipe.seed)
    model = build_model(recipe, config, setup.job.head, setup.start, setup.hardware.composer_precision)
    setup.job.load(setup, model)
    if setup.start.checkpoint:
        setup.start.checkpoint.weights.clear()  # The setup lives as long as the run.
    parameters = model.num_parameters()
    say(f"model: {recipe.model.name}, {config.num_hidden_layers} x {config.hidden_size}, {parameters:,} parameters")
    objective = setup.job.objective(setup, model)
    flops = count_flops(objective)
    if setup.hardware.xla_cores and isinstance(objective, MaskedLM):
        objective = StaticMaskedLM(objective, setup.hardware.xla_cores)
    return objective.to(setup.hardware.device), flops


def check_disk(setup: Setup, objective: Objective, optimizer: Resumable, retention: Retention | None) -> None:
    if setup.start.folder and retention:
        size = checkpoint_bytes(objective, optimizer, setup.tokenizer.to_files())
        present = len({*retention.names} - {*retention.spared})
        beside = setup.job.copies_of_weights * objective.weight_bytes
        check_room(setup.recipe, setup.start.folder, setup.timeline, size, present, beside)


def _evaluator(setup: Setup, objective: Objective, due: Due, microbatch: int) -> Evaluator | None:
    if setup.eval_loader is None:
        return None
    return Evaluator(
        label="eval",
        dataloader=data_spec(setup.eval_loader, objective),
        eval_interval=lambda state, event: event == Event.BATCH_END and due(state),
        device_eval_microbatch_size=microbatch,
    )


def _record(setup: Setup, microbatch: int) -> Record:
    config = json.loads(setup.config.to_json_string(use_diff=False))
    config.pop("attention_backend", None)  # A matter of this machine, not of the model.
    earlier, threads = setup.start.own_record, torch.get_num_threads()
    if earlier and earlier.threads != threads and setup.hardware.device.type == "cpu":
        notice(f"The run had {earlier.threads} thread(s) a rank and now has {threads}, so the resume is not exact.")
    return Record(
        recipe=to_plain(setup.recipe),
        model_config=config,
        tokenizer_name=setup.tokenizer.name,
        tokenizer_files=setup.tokenizer.to_files(),
        data_fingerprint=setup.train_loader.dataset.fingerprint,
        microbatch_size=microbatch,
        ranks=dist.get_world_size(),
        phase=setup.start.phase,
        origins=list(setup.start.origins),
        total_steps=setup.timeline.total_steps,
        run_id=earlier.run_id if earlier else uuid.uuid4().hex[:16],
        threads=threads,
        precision=setup.hardware.precision,
    )


def retention_of(setup: Setup) -> Retention | None:
    folder, earlier, keep = setup.start.folder, setup.start.own_record, setup.recipe.save_num_checkpoints_to_keep
    if folder is None or earlier is None:
        return Retention(folder, keep) if folder else None
    return Retention(folder, keep, [n for n in folder.checkpoints() if n in earlier.checkpoints], earlier.spared)


def _health(setup: Setup) -> Health:
    earlier = setup.start.own_record
    if not isinstance(
        setup.recipe, PretrainingRecipe
    ):  # Its batches are small and its losses on any scale, so no rise tells.
        return Health(earlier.health["sound_step"] if earlier else 0, watches_level=False)
    if earlier is None:
        return Health()
    before, now = earlier.recipe["train_loader"]["dataset"], to_plain(setup.recipe.train_loader.dataset)
    if any(before[key] != now[key] for key in ("mlm_probability", "whole_word_masking")):
        return Health(earlier.health["sound_step"])  # The loss has another level now.
    return Health(**earlier.health)


def _prepare_folder(setup: Setup) -> None:
    folder = setup.start.folder
    if folder and dist.get_global_rank() == 0:
        earlier = folder.read_text(METRICS) if setup.start.restarted else ""
        kept = lines_up_to(earlier, setup.timeline.start.step)
        folder.write_text(METRICS, "".join(json.dumps(line) + "\n" for line in kept))
        effective = copy.deepcopy(setup.recipe)  # A checkpoint's sizes may have taken the place of the recipe's.
        stated = [name for name, value in to_plain(effective.model.model_config).items() if value is not None]
        effective.model.model_config = parse(ModelConfig, {name: getattr(setup.config, name) for name in stated})
        folder.write_text(RECIPE, to_yaml(effective))
    dist.barrier()
    is_copied = SYNCED in os.environ  # By SageMaker, to each host at a restart.
    if folder and not (folder.store or is_copied) and not all(dist.all_gather_object((folder.local / RECIPE).exists())):
        notice(
            f"Some nodes do not see {folder.location}. To resume, they will need a copy of its newest checkpoint. "
            "A save_folder on a shared disk or on s3:// needs no copying."
        )


def _restore_clock(setup: Setup, state: Any) -> None:
    checkpoint = setup.start.checkpoint
    if checkpoint is None:
        return
    if setup.start.mode == "resume":
        state.timestamp.load_state_dict({**state.timestamp.state_dict(), **checkpoint.timestamp})
        if setup.train_loader.cursor.offset == 0 and state.timestamp.batch_in_epoch > 0:
            state.timestamp = state.timestamp.to_next_epoch()
        if scale := next(iter(checkpoint.state.get("scaler", {}).values()), None):
            state.scaler.load_state_dict(scale)
    checkpoint.state.pop("optimizers", None)
