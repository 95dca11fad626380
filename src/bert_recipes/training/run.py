"""A run: everything is checked first, then the Trainer is built, and only then is anything written."""

import copy
import gc
import time
from dataclasses import dataclass

from bert_recipes import distributed
from bert_recipes.checkpoints.folder import BEST, LATEST, RunFolder, step_of
from bert_recipes.console import say
from bert_recipes.runlog import METRICS, last_evaluation, last_loss
from bert_recipes.supervision.endings import FAILURE_FILE
from bert_recipes.supervision.watch import BaseWatch
from bert_recipes.training.callbacks.guards import Stopper
from bert_recipes.training.callbacks.results import Results
from bert_recipes.training.clock import fit_to_clock, quietly
from bert_recipes.training.records import repeats_evaluation
from bert_recipes.training.setup import Setup, make_setup
from bert_recipes.training.summary import check_steps_left, describe_end, describe_start
from bert_recipes.training.task import Scores, Task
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


def train(task: Task, watch: BaseWatch, exports: int = 0) -> Outcome:
    """`exports` is the number of copies of the weights that will be written to the disk after the run."""
    setup = _settled_setup(task, watch)
    task = setup.task
    start, timeline = setup.start, setup.timeline
    check_steps_left(setup)
    has_steps = timeline.last_step > timeline.start.step
    evaluates_first = _evaluates_first(setup)
    if has_steps:
        describe_start(setup)
    probes = task.probes(setup) if has_steps or evaluates_first else []
    test = task.test(setup)
    if start.folder:
        _take_folder(setup, start.folder, watch)

    results = Results(setup, task.best_metric) if task.best_metric and distributed.rank() == 0 else None
    training = None
    if has_steps or evaluates_first:
        training = build_trainer(setup, results, Stopper(watch, timeline.last_step), exports, probes)
        watch.cleanup.callback(training.trainer.engine.close)  # `trainer.close` waits for ranks that may have died.
        _attach(training, watch)
        _fit(setup, training, evaluates_first)
    if results:
        results.write(test)
    outcome = _outcome(setup, training, results)

    distributed.barrier()
    watch.finish()
    distributed.barrier()
    if has_steps:
        is_finished = timeline.last_step == timeline.total_steps
        how = "Ended by a callback" if timeline.ended_early else "Finished" if is_finished else "Stopped by stop_at"
        latest = f" Checkpoint: {start.folder.location}/{LATEST}" if start.folder else ""
        say(f"{how} at step {timeline.last_step:,}.{latest}")
    else:
        describe_end(setup)
    return outcome


def _settled_setup(task: Task, watch: BaseWatch) -> Setup:
    """Returns a setup whose length is in steps, also where the recipe gives a time."""
    began = time.monotonic()
    untouched = copy.deepcopy(task) if task.recipe.max_duration.unit == "sec" else task
    setup = make_setup(task, watch.join_ranks)
    if not setup.timeline.awaits_clock:
        return setup
    untouched.recipe.time_budget = untouched.recipe.max_duration
    untouched.recipe.max_duration = fit_to_clock(setup, began)
    del setup
    gc.collect()  # The timed model must leave the device before the real one is built.
    with quietly():
        return make_setup(untouched)


def _fit(setup: Setup, training: Training, evaluates_first: bool) -> None:
    trainer, state = training.trainer, training.trainer.state
    prober = training.callbacks.prober
    if prober:
        prober.make_up(state, trainer.logger)
    if evaluates_first:
        trainer.eval()
    if state.timestamp < state.max_duration:
        trainer.fit()
    step = int(state.timestamp.batch)
    if step == setup.timeline.last_step:
        return
    # A callback has called `state.stop_training()`. This step gets what a last step gets.
    setup.timeline.end_at(step)
    if prober:
        prober.take_at_early_end(state, trainer.logger)
    if setup.eval_loader and training.callbacks.reporter.last_scores.get("step") != step:
        trainer.eval()
    if saver := training.callbacks.saver:
        saver.save_early_end(state, trainer.logger)


def _outcome(setup: Setup, training: Training | None, results: Results | None) -> Outcome:
    folder, step = setup.start.folder, setup.timeline.last_step
    scores: Scores = training.callbacks.reporter.last_scores if training else {}
    loss = training.callbacks.reporter.last_loss if training else None
    if folder and distributed.rank() == 0 and (not scores or loss is None):  # An earlier attempt did that work.
        log = folder.read_text(METRICS)
        scores = scores or last_evaluation(log, step)
        loss = last_loss(log, step)
    best = {**results.best, **results.test_entry} if results else {}
    name = None
    if folder and distributed.rank() == 0:
        own = [name for name in folder.checkpoints() if step_of(name) == step]
        name = BEST if results and results.has_checkpoint else next(iter(own), None)
    return Outcome(folder, name, step, best or scores, loss)


def _evaluates_first(setup: Setup) -> bool:
    """An evaluation before the first step shows what loaded weights score, or makes up for an interrupted one."""
    start = setup.start
    if setup.eval_loader is None:
        return False
    if repeats_evaluation(setup):
        return True
    if not (start.restarted and start.folder):
        return setup.task.evaluates_loaded_weights and bool(start.checkpoint or setup.recipe.model.use_pretrained)
    is_owed = False
    if distributed.rank() == 0 and start.own_record and start.own_record.evaluation_due:
        step = setup.timeline.start.step
        is_owed = last_evaluation(start.folder.read_text(METRICS), step).get("step") != step
    return distributed.broadcast(is_owed)


def _take_folder(setup: Setup, folder: RunFolder, watch: BaseWatch) -> None:
    if distributed.rank() == 0:
        watch.cleanup.enter_context(folder.claimed())
        folder.free_scratch()
        if setup.start.restarted and setup.start.checkpoint:
            folder.tidy(setup.start.checkpoint)
        folder.clear_text(FAILURE_FILE)
    distributed.barrier()
    folder.wait_out_outages(float(setup.recipe.store_timeout.value))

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
