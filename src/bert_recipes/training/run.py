"""A run: everything is checked first, then the Trainer is built, and only then is anything written."""

from composer import State
from composer.utils import dist

from bert_recipes.checkpoints.folder import LATEST, RunFolder
from bert_recipes.console import say
from bert_recipes.runlog import METRICS, last_evaluation
from bert_recipes.supervision.endings import FAILURE_FILE
from bert_recipes.supervision.watch import Watch
from bert_recipes.training.callbacks.guards import Stopper
from bert_recipes.training.callbacks.saving import Saver
from bert_recipes.training.setup import Job, Setup, make_setup
from bert_recipes.training.summary import check_steps_left, describe_end, describe_start
from bert_recipes.training.trainer import build_trainer

_LEAST_RESCUE_SECONDS = 300


def train(job: Job, watch: Watch) -> None:
    setup = make_setup(job, watch.join_ranks)
    recipe, start, timeline = setup.recipe, setup.start, setup.timeline
    check_steps_left(recipe, start, timeline)
    has_steps, evaluates_first = timeline.last_step > timeline.start.step, _evaluates_first(setup)
    if has_steps:
        describe_start(recipe, start, timeline, setup.train_loader.dataset.fingerprint)
    if start.folder:
        _take_folder(setup, start.folder, watch)
    if has_steps or evaluates_first:
        trainer = build_trainer(setup)
        watch.cleanup.callback(trainer.engine.close)  # Not `trainer.close`, which waits for ranks that may have died.
        _attach(setup, trainer.state, watch)
        if evaluates_first:
            trainer.eval()
        if has_steps:
            trainer.fit()
    if dist.get_global_rank() == 0:
        job.conclude(setup)
    dist.barrier()
    watch.finish()
    dist.barrier()
    if not has_steps:
        return describe_end(start, timeline)
    stopped = timeline.last_step < timeline.total_steps
    latest = f" Checkpoint: {start.folder.location}/{LATEST}" if start.folder else ""
    say(f"{'Stopped by stop_at' if stopped else 'Finished'} at step {timeline.last_step:,}.{latest}")


def _evaluates_first(setup: Setup) -> bool:
    """To show what loaded weights score at this length, or to make up for an evaluation that was interrupted."""
    start = setup.start
    if setup.eval_loader is None:
        return False
    if not (start.restarted and start.folder):
        return setup.job.scores_loaded_weights and bool(start.checkpoint or setup.recipe.model.use_pretrained)
    owed = [False]
    if dist.get_global_rank() == 0 and start.own_record and start.own_record.evaluation_due:
        step = setup.timeline.start.step
        owed = [last_evaluation(start.folder.read_text(METRICS), step).get("step") != step]
    dist.broadcast_object_list(owed)
    return owed[0]


def _take_folder(setup: Setup, folder: RunFolder, watch: Watch) -> None:
    if dist.get_global_rank() == 0:
        watch.cleanup.enter_context(folder.claimed())
        folder.free_scratch()
        if setup.start.restarted and setup.start.checkpoint:
            folder.tidy(setup.start.checkpoint)
        folder.clear_text(FAILURE_FILE)
    dist.barrier()
    folder.wait_out_outages(float(setup.recipe.store_timeout.value))

    def write_failure(text: str) -> None:
        folder.wait_out_outages(0)
        folder.write_text(FAILURE_FILE, text)

    watch.record_failures(folder.location, write_failure)


def _attach(setup: Setup, state: State, watch: Watch) -> None:
    state.callbacks.append(Stopper(watch, setup.timeline.last_step))
    saver = next((callback for callback in state.callbacks if isinstance(callback, Saver)), None)
    grace = watch.grace_period

    def memory_advice() -> str:
        if state.dataloader_label == "eval":
            return f"Pass a device_eval_batch_size below {state.evaluators[0].device_eval_microbatch_size}."
        smaller = f"a device_train_microbatch_size below {state.device_train_microbatch_size}, or "
        return f"Pass {smaller if state.device_train_microbatch_size > 1 else ''}model.gradient_checkpointing=true."

    watch.memory_advice = memory_advice
    # Half of the grace period is kept for the save, or more where saves have proved slow.
    watch.allowance = lambda: grace - max(grace / 2, 2 * saver.slowest_save if saver else 0)
    if saver:
        watch.rescue = lambda stepping: saver.rescue(grace, stepping)
        watch.rescue_limit = lambda: grace + max(_LEAST_RESCUE_SECONDS, 3 * saver.slowest_save)
