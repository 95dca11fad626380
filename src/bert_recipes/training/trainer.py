"""Builds Composer's Trainer from a plan, with its callbacks in their order. No other place builds one."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

import composer
import torch
from composer import Callback, Evaluator, Event, State
from torch.optim import Optimizer

from bert_recipes import distributed
from bert_recipes.checkpoints.record import Record
from bert_recipes.data.mixture import steps_of_changes
from bert_recipes.errors import UserError
from bert_recipes.optim.adamw import Resumable
from bert_recipes.optim.muon import Muon
from bert_recipes.training.building import Built, build_objective
from bert_recipes.training.callbacks.added import AddedCallbacks, RaiseFailure
from bert_recipes.training.callbacks.guards import DivergenceGuard, GradientGuard, Stopper
from bert_recipes.training.callbacks.probes import AttentionLogits, Prober
from bert_recipes.training.callbacks.progress import Reporter
from bert_recipes.training.callbacks.results import Results
from bert_recipes.training.callbacks.saving import Retention, Saver
from bert_recipes.training.callbacks.step import (
    Due,
    Freezer,
    GarbageCollector,
    MuonExchange,
    StepSetup,
    XlaPrograms,
    every,
)
from bert_recipes.training.callbacks.timing import StepTimer
from bert_recipes.training.components import Added, build_added, build_loggers, build_monitors
from bert_recipes.training.composer_model import ObjectiveModel, data_spec
from bert_recipes.training.hardware.device import exchange_timeout
from bert_recipes.training.hardware.disk import check_disk
from bert_recipes.training.hardware.flops import peak_flops
from bert_recipes.training.hardware.kernels import compile_blocks
from bert_recipes.training.hardware.microbatch import choose_microbatches
from bert_recipes.training.objective import Objective
from bert_recipes.training.optimizer import build_optimizer, custom_state, restore_optimizer, scheduled_shares
from bert_recipes.training.plan import Plan
from bert_recipes.training.records import (
    health_of,
    later_checkpoints,
    new_record,
    prepare_folder,
    replaced_checkpoints,
    retention_of,
)


@dataclass(frozen=True)
class Callbacks:
    """At every event, Composer calls them in the order of these fields."""

    garbage: GarbageCollector
    # It sets the learning rate and the seed, which later callbacks read.
    step_setup: StepSetup
    # It drops the frozen parameters' gradients, so that they do not count when the gradient is clipped.
    freezer: Freezer | None
    # It waits for the other ranks' gradients. If a rank is gone, the step stops here, before any weight has changed.
    gradient: GradientGuard
    xla: XlaPrograms | None
    # Composer's monitors and the recipe's own callbacks see the clipped gradient. What they log is reported, and
    # their state is saved, in the same step.
    monitors: list[Callback]
    added: AddedCallbacks | None
    # It needs the final gradient, and must have heard from the other ranks before the saver takes the update as begun.
    muon: MuonExchange | None
    # It saves the best checkpoint before the reporter's line marks the evaluation as done.
    results: Results | None
    timer: StepTimer
    # It writes the step's line before the step is saved, so no checkpoint is ahead of its log.
    reporter: Reporter
    # It keeps weights that have diverged from being saved.
    divergence: DivergenceGuard
    saver: Saver | None
    # These two end the run, and so come once the step is safe.
    failure: RaiseFailure | None
    stopper: Stopper | None
    # It may take long, so it comes after the save and the stop. A restart makes up for what it has missed.
    prober: Prober | None

    def in_order(self) -> list[Callback]:
        ordered: list[Callback] = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None:
                ordered += value if isinstance(value, list) else [value]
        return ordered


class Trainer(composer.Trainer):
    def _use_closures(self) -> bool:
        """Composer would compute the gradient in a closure, and an optimizer that ignores it would not train."""
        return False


@dataclass(frozen=True)
class Training:
    trainer: Trainer
    callbacks: Callbacks
    objective: Objective


def build_trainer(
    plan: Plan,
    results: Results | None = None,
    stopper: Stopper | None = None,
    exports: int = 0,
) -> Training:
    """`exports` is the number of copies of the weights that will be written to the disk after the run."""
    recipe, start, hardware = plan.recipe, plan.start, plan.hardware
    built = build_objective(plan)
    objective = built.objective
    if hardware.is_cpu_bf16:
        objective.compute_on_cpu_in(torch.bfloat16)
    optimizer = build_optimizer(recipe, objective, plan.config.hidden_size, hardware.is_cpu_bf16)
    added = build_added(recipe, built.metric_names if plan.eval_loader else (), plan.task)
    retention = retention_of(plan) if distributed.rank() == 0 else None
    check_disk(plan, objective, optimizer, retention, exports)

    microbatch, eval_microbatch = choose_microbatches(plan, objective)
    for loader, rows in ((plan.train_loader, microbatch), (plan.eval_loader, eval_microbatch)):
        if loader and hardware.xla_cores:
            objective.fix_shapes(loader is plan.train_loader, rows, loader.dataset, hardware.xla_cores)
    compile_blocks(recipe, hardware, objective, plan.train_loader, microbatch)
    if start.checkpoint and start.mode != "weights":
        restore_optimizer(objective, optimizer, start.checkpoint, plan.tokenizer.size)
    prepare_folder(plan)

    record = new_record(plan, objective, microbatch)
    if results:
        results.attach(record, objective.saved_weights, retention)
    callbacks = _callbacks(plan, built, optimizer, added, record, retention, results, stopper)
    loggers = [*build_loggers(recipe, start.folder, record.run_id), *_instances(added, "loggers")]
    parameters = [*map(id, objective.parameters())]
    trainer = Trainer(
        model=ObjectiveModel(objective, built.means, plan.eval_loader.dataset.stream_names if plan.eval_loader else ()),
        optimizers=optimizer,
        train_dataloader=data_spec(plan.train_loader, objective),
        eval_dataloader=_evaluator(plan, objective, eval_microbatch),
        max_duration=f"{plan.timeline.last_step}ba",
        device_train_microbatch_size=microbatch,
        accumulate_train_batch_on_tokens=True,
        ddp_sync_strategy=_sync_strategy(plan),
        spin_dataloaders=False,
        algorithms=_instances(added, "algorithms"),
        callbacks=callbacks.in_order(),
        loggers=[callbacks.reporter.logged, *loggers],
        progress_bar=recipe.progress_bar,
        python_log_level=recipe.python_log_level,
        run_name=recipe.run_name,
        seed=recipe.seed,
        device=hardware.composer_device,
        precision=hardware.composer_precision,
    )
    if added and parameters != [*map(id, objective.parameters())]:
        raise UserError(
            "An added algorithm or callback has changed the model's layers, which checkpoints and exports would not "
            "know of. Hold further layers in a task's objective instead: see docs/extending.md."
        )
    _choose_serialized(trainer.state, optimizer)
    _restore_clock(plan, trainer.state)
    return Training(trainer, callbacks, objective)


def _instances(added: list[Added], section: str) -> list[Any]:
    return [component.instance for component in added if component.section == section]


def _evaluation_due(plan: Plan) -> Due:
    return every(plan.recipe.eval_interval, plan.timeline) if plan.eval_loader else lambda state: False


def _callbacks(
    plan: Plan,
    built: Built,
    optimizer: Optimizer,
    components: list[Added],
    record: Record,
    retention: Retention | None,
    results: Results | None,
    stopper: Stopper | None,
) -> Callbacks:
    recipe, start, timeline = plan.recipe, plan.start, plan.timeline
    stated_peak = recipe.callbacks.speed_monitor and recipe.callbacks.speed_monitor.gpu_flops_available
    peak = stated_peak or peak_flops(plan.hardware)
    timer = StepTimer(plan.train_loader, built.objective, optimizer, built.flops, peak)
    gradient = GradientGuard(recipe.algorithms.gradient_clipping)
    added = AddedCallbacks(plan, components) if components else None
    health = health_of(plan)
    saver = None
    if start.folder and retention:
        saver = Saver(
            folder=start.folder,
            record=record,
            timeline=timeline,
            due=every(recipe.save_interval, timeline),
            evaluation_due=_evaluation_due(plan),
            keep_every=recipe.save_keep_every,
            retention=retention,
            health=health,
            replaces=replaced_checkpoints(plan, start.folder),
            supersedes=later_checkpoints(plan),
            overwrites=not start.restarted,
            note_seconds=timer.note_checkpoint,
            stored_state=partial(_stored_state, built.objective, optimizer),
            component_states=added.states if added else dict,
        )
    console = every(recipe.console_log_interval, timeline) if recipe.log_to_console else None
    has_logits = plan.task.head == "fill-mask" and not plan.hardware.xla_cores  # XLA would compile another program.
    logits = [AttentionLogits(built.objective.encoder)] if has_logits else []
    reporter = Reporter(plan, console, timer, gradient)
    new_levels = {plan.curriculum.causal_steps + 1, *steps_of_changes(plan.train_loader.mixture)}
    return Callbacks(
        garbage=GarbageCollector(),
        step_setup=StepSetup(plan.schedule, scheduled_shares(recipe, optimizer), recipe.seed),
        freezer=Freezer(built.thawing, plan.frozen_steps) if built.thawing else None,
        gradient=gradient,
        xla=XlaPrograms(optimizer) if plan.hardware.xla_cores else None,
        monitors=[*build_monitors(recipe, plan.hardware), *logits],
        added=added,
        muon=_muon_exchange(plan, optimizer),
        results=results,
        timer=timer,
        reporter=reporter,
        divergence=DivergenceGuard(health, gradient, saver, timeline.last_step, new_levels),
        saver=saver,
        failure=RaiseFailure(added) if added else None,
        stopper=stopper,
        prober=Prober(plan, built.objective.encoder, timer, reporter, saver) if plan.probes else None,
    )


def _muon_exchange(plan: Plan, optimizer: Optimizer) -> MuonExchange | None:
    if isinstance(optimizer, Muon) and (peers := distributed.local_peers(exchange_timeout(plan.recipe))):
        return MuonExchange(optimizer, peers)
    return None


def _sync_strategy(plan: Plan) -> str:
    """Returns how gradients are summed across ranks. Either way, that is once a step and not for each microbatch.

    DistributedDataParallel regroups its buckets after a process's first step. With over two ranks that changes the
    order of the sums, and so a restart would change the weights. `forced_sync` sums each tensor alone.
    """
    is_regrouped = plan.hardware.device.type == "cpu" and distributed.world_size() > 2
    return "forced_sync" if is_regrouped else "single_auto_sync"


def _evaluator(plan: Plan, objective: Objective, microbatch: int) -> Evaluator | None:
    if plan.eval_loader is None:
        return None
    due = _evaluation_due(plan)
    return Evaluator(
        label="eval",
        dataloader=data_spec(plan.eval_loader, objective, by_stream=True),
        eval_interval=lambda state, event: event == Event.BATCH_END and due(state),
        device_eval_microbatch_size=microbatch,
    )


def _choose_serialized(state: State, optimizer: Optimizer) -> None:
    """Takes out of Composer's part of a checkpoint what is stored in another way."""
    apart = ["model", "callbacks", "algorithms"]
    if not isinstance(optimizer, Resumable):  # Composer would take a step on an optimizer whose state is empty.
        apart.append("optimizers")
    state.serialized_attributes = [name for name in state.serialized_attributes if name not in apart]


def _stored_state(objective: Objective, optimizer: Optimizer, state: State) -> dict[str, Any]:
    stored = {"model": objective.saved_weights(), **state.state_dict()}
    if not isinstance(optimizer, Resumable):
        stored["optimizers"] = {type(optimizer).__qualname__: custom_state(objective, optimizer)}
    return stored


def _restore_clock(plan: Plan, state: State) -> None:
    checkpoint = plan.start.checkpoint
    if checkpoint is None:
        return
    if plan.start.mode == "resume":
        state.timestamp.load_state_dict({**state.timestamp.state_dict(), **checkpoint.timestamp})
        if plan.train_loader.cursor.offset == 0 and state.timestamp.batch_in_epoch > 0:
            state.timestamp = state.timestamp.to_next_epoch()
        if scale := next(iter(checkpoint.state.get("scaler", {}).values()), None):
            state.scaler.load_state_dict(scale)
    checkpoint.release_tensors()
