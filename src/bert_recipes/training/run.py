"""Trains a plan: takes the run's folder, builds the Trainer, fits, and reports how the run has ended."""

import gc
import time
from dataclasses import dataclass, replace

from bert_recipes import distributed
from bert_recipes.checkpoints.folder import BEST, LATEST, RunFolder, step_of
from bert_recipes.config.schema import Recipe
from bert_recipes.console import end_bar, say
from bert_recipes.runlog import METRICS, last_evaluation, last_loss
from bert_recipes.supervision.endings import FAILURE_FILE
from bert_recipes.supervision.watch import BaseWatch
from bert_recipes.training.callbacks.guards import Stopper
from bert_recipes.training.callbacks.results import Results
from bert_recipes.training.clock import fit_to_clock
from bert_recipes.training.hardware.device import open_hardware
from bert_recipes.training.plan import Plan, Scores
from bert_recipes.training.records import evaluates_first, keep_shorter_run
from bert_recipes.training.resolve import resolve, with_steps
from bert_recipes.training.summary import describe, describe_end
from bert_recipes.training.trainer import Training, build_trainer

_LEAST_RESCUE_SECONDS = 300


@dataclass(frozen=True)
class Outcome:
    """What rank 0 knows at the end of a run."""

    folder: RunFolder | None
    checkpoint_name: str | None  # The best one if the task keeps one, and else the newest.
    last_step: int
    scores: Scores  # The best evaluation if the task keeps one, and else the last. It is empty if there is none.
    train_loss: float | None  # That of the last step.


def run_recipe(recipe: Recipe, watch: BaseWatch, exports: int = 0) -> Outcome:
    """Resolves the recipe on this rank, and trains it."""
    began = time.monotonic()
    hardware = open_hardware(recipe)
    watch.join_ranks()
    plan = resolve(recipe, hardware=hardware)
    if plan.awaits_timing:
        steps = fit_to_clock(plan, began)
        del plan
        gc.collect()  # The timed model must leave the device before the real one is built.
        plan = with_steps(resolve(recipe, hardware=hardware), steps)
    return train(plan, watch, exports)


def train(plan: Plan, watch: BaseWatch, exports: int = 0) -> Outcome:
    """Trains the plan. `exports` is the number of copies of the weights that will be written after the run."""
    describe(plan)
    start, has_steps, metric = plan.start, plan.timeline.has_steps, plan.task.best_metric
    if start.folder:
        _take_folder(plan, start.folder, watch)
    starts_with_evaluation = evaluates_first(plan)

    results = Results(plan, metric) if metric and distributed.rank() == 0 else None
    training = None
    if has_steps or starts_with_evaluation:
        training = build_trainer(plan, results, Stopper(watch, plan.timeline.last_step), exports)
        watch.cleanup.callback(training.trainer.engine.close)  # `trainer.close` waits for ranks that may have died.
        _attach(training, watch)
        try:
            last_step = _fit(plan, training, starts_with_evaluation)
        finally:
            end_bar()
        if last_step != plan.timeline.last_step:
            plan = replace(plan, timeline=replace(plan.timeline, ended_at=last_step))
    timeline = plan.timeline
    if results:
        results.write(timeline.is_finished)
    outcome = _outcome(plan, training, results)

    distributed.barrier()
    watch.finish()
    distributed.barrier()
    if has_steps:
        how = "Finished" if timeline.is_finished else "Stopped by stop_at"
        latest = f" Checkpoint: {start.folder.location}/{LATEST}" if start.folder else ""
        say(f"{how if timeline.ended_at is None else 'Ended by a callback'} at step {timeline.last_step:,}.{latest}")
    else:
        describe_end(plan)
    return outcome


def _fit(plan: Plan, training: Training, starts_with_evaluation: bool) -> int:
    """Returns the step that training has reached."""
    trainer, state = training.trainer, training.trainer.state
    prober = training.callbacks.prober
    if prober:
        prober.make_up(state, trainer.logger)
    if starts_with_evaluation:
        trainer.eval()
    if state.timestamp < state.max_duration:
        trainer.fit()
    step = int(state.timestamp.batch)
    if step == plan.timeline.last_step:
        return step
    # A callback has called `state.stop_training()`. This step gets what a last step gets.
    if prober:
        prober.take_at_early_end(state, trainer.logger)
    if plan.eval_loader and training.callbacks.reporter.last_scores.get("step") != step:
        trainer.eval()
    if saver := training.callbacks.saver:
        saver.save_early_end(state, trainer.logger)
    return step


def _outcome(plan: Plan, training: Training | None, results: Results | None) -> Outcome:
    folder, step = plan.start.folder, plan.timeline.last_step
    scores: Scores = training.callbacks.reporter.last_scores if training else {}
    loss = training.callbacks.reporter.last_loss if training else None
    if folder and distributed.rank() == 0 and (not scores or loss is None):  # An earlier attempt did that work.
        log = folder.read_text(METRICS)
        scores = scores or last_evaluation(log, step)
        loss = last_loss(log, step)
    best = {**results.best, **results.test_entry} if results else {}
    name = None
    if folder and distributed.rank() == 0:
        saved = [name for name in folder.checkpoints() if step_of(name) == step]
        name = BEST if results and results.has_checkpoint else next(iter(saved), None)
    return Outcome(folder, name, step, best or scores, loss)


def _take_folder(plan: Plan, folder: RunFolder, watch: BaseWatch) -> None:
    if distributed.rank() == 0:
        watch.cleanup.enter_context(folder.claimed())
        folder.free_scratch()
        if plan.start.restarted and plan.start.checkpoint:
            folder.tidy(plan.start.superseded or plan.start.checkpoint)
        keep_shorter_run(plan, folder)
        folder.clear_text(FAILURE_FILE)
    distributed.barrier()
    folder.wait_out_outages(float(plan.recipe.store_timeout.value))

    def write_failure(text: str) -> None:
        folder.wait_out_outages(0)
        folder.write_text(FAILURE_FILE, text)

    watch.record_failures(folder.location, write_failure)


def _attach(training: Training, watch: BaseWatch) -> None:
    """Tells the watch how to save the run, and what to advise, if it ends early."""
    state, saver = training.trainer.state, training.callbacks.saver
    grace = watch.grace_period

    def memory_advice() -> str:
        if state.dataloader_label == "eval":
            return f"Pass a device_eval_batch_size below {state.evaluators[0].device_eval_microbatch_size}."
        smaller = f"a device_train_microbatch_size below {state.device_train_microbatch_size}, or "
        return f"Pass {smaller if state.device_train_microbatch_size > 1 else ''}model.gradient_checkpointing=true."

    watch.is_training = True
    watch.memory_advice = memory_advice
    # Half of the grace period is kept for the save, or more where saves have proved slow.
    watch.allowance = lambda: grace - max(grace / 2, 2 * saver.slowest_save if saver else 0)
    if saver:
        watch.rescue = lambda stepping: saver.rescue(grace, stepping)
        watch.rescue_limit = lambda: grace + max(_LEAST_RESCUE_SECONDS, 3 * saver.slowest_save)
