"""How a run starts. Everything is decided and checked here, before a model is built or anything is written.

    recipe = load_recipe(path, overrides)  # Frozen. The original MosaicBERT's keys are translated and gone.
    start = choose_start(recipe)           # Fresh, from weights, a new phase or a resume, for every task.
    plan = resolve(recipe, start)          # Frozen: the model's config, the tokenizer, the data and the steps.
    train(plan)                            # Or `describe(plan)`, or `estimate(plan)`.

A time budget is `with_steps(plan, n)`.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from transformers import PretrainedConfig

from bert_recipes import distributed
from bert_recipes.config.automatic import EARLY_STOPPER, settled
from bert_recipes.config.schema import FinetuningRecipe, Recipe
from bert_recipes.console import Message, collected_messages, notice, say, show
from bert_recipes.data.examples import Examples
from bert_recipes.data.loader import BatchLoader
from bert_recipes.encoders.loading import ENCODERS
from bert_recipes.errors import UserError
from bert_recipes.options import Duration
from bert_recipes.training import fingerprint
from bert_recipes.training.components import check_added, check_loggers
from bert_recipes.training.defaults import with_defaults_chosen
from bert_recipes.training.hardware.device import Hardware, loader_workers, open_hardware, settle_precision
from bert_recipes.training.mixing import resume_data, schedule_mix
from bert_recipes.training.model_config import fit_to_start, model_config
from bert_recipes.training.optimizer import check_optimizer
from bert_recipes.training.plan import Feed, Plan, Task, build_task
from bert_recipes.training.records import evaluates_first
from bert_recipes.training.rescheduling import cooldown_of, last_step_before_decay, schedule_of
from bert_recipes.training.start import (
    Start,
    changed_keys,
    check_same_components,
    choose_start,
    starting_progress,
    stays_ended,
)
from bert_recipes.training.timeline import Progress, Timeline
from bert_recipes.training.unknown_tokens import check_unknown_tokens

_STAND_IN_DURATION = Duration.parse("1e8ba")


def resolve(
    recipe: Recipe, start: Start | None = None, hardware: Hardware | None = None, *, may_lack_data: bool = False
) -> Plan:
    """Returns all that a run will do, or refuses it. It prints nothing: what it has to say is in `Plan.messages`.

    Args:
        start: By default, `choose_start(recipe)`.
        hardware: By default, this machine's, and the process is then prepared for it.
        may_lack_data: A corpus that is not here is assumed, so that a laptop can plan a run on another machine.
    """
    with _messages_kept() as messages:
        hardware = hardware or open_hardware(recipe)
        task = build_task(recipe)
        check_optimizer(recipe)
        check_added(recipe)
        start = task.start = start or choose_start(recipe)
        if len(set(distributed.all_gather(start.checkpoint and start.checkpoint.identity))) > 1:
            raise UserError(
                "The ranks find different checkpoints. Put save_folder and load_path where all nodes see them."
            )

        # The checkpoint settles the kind of model, and a resumed run keeps its precision and its number of steps.
        recipe = fit_to_start(recipe, start)
        hardware = settle_precision(recipe, hardware, start.resumed)
        time_budget = recipe.max_duration if recipe.max_duration.unit == "sec" else None
        fitted = _steps_fitted_to(time_budget, start)
        if time_budget:
            recipe = replace(recipe, max_duration=fitted or _STAND_IN_DURATION)
        task.recipe = recipe

        if may_lack_data:
            task.assume_absent_data()
        tokenizer = task.tokenizer(start)
        config = model_config(recipe, start, tokenizer)
        check_same_components(recipe, start)
        _check_machine(recipe, start, hardware)
        _choose_attention(recipe, hardware, config)

        train_feed, eval_feed = task.data(start, tokenizer, config)
        if isinstance(recipe, FinetuningRecipe) and isinstance(train_feed.samples, Examples):
            is_allowed = recipe.allow_unknown or bool(start.own_record)
            check_unknown_tokens(train_feed, eval_feed, tokenizer, is_allowed)
        resume_data(recipe, start, train_feed.samples)
        train_loader = _loader(recipe, train_feed, hardware, training=True)
        eval_loader = _loader(recipe, eval_feed, hardware, training=False) if eval_feed else None
        if eval_loader is None and EARLY_STOPPER in task.recipe.automatic:
            task.recipe = settled(task.recipe, {EARLY_STOPPER: None})
        steps_an_epoch = train_loader.batching.steps()
        recipe = task.recipe = with_defaults_chosen(task.recipe, start.checkpoint, config, steps_an_epoch)
        progress = starting_progress(recipe, start, train_loader.dataset.fingerprint)

        plan = Plan(
            recipe=recipe,
            task=task,
            start=start,
            hardware=hardware,
            tokenizer=tokenizer,
            config=config,
            train_loader=train_loader,
            eval_loader=eval_loader,
            time_budget=time_budget,
            awaits_timing=bool(time_budget and not fitted),
            **_steps(recipe, task, start, train_loader, progress),
        )
        _check_steps_left(plan)
        fingerprint.check_reuse(plan)
        plan = replace(plan, test=task.test(plan))
        if not plan.awaits_timing and len(set(distributed.all_gather(fingerprint.digest(plan)))) > 1:
            raise UserError("The ranks have different recipes or data. Give all nodes the same command and files.")
    return _with_probes(replace(plan, messages=messages))


def with_steps(plan: Plan, steps: int) -> Plan:
    """Returns the plan of a run that ends at this step. It is for a plan that awaits its timing."""
    with _messages_kept():  # The plan has these messages already.
        plan = with_recipe(plan, replace(plan.recipe, max_duration=Duration.parse(f"{steps}ba")))
        _check_steps_left(plan)
        fingerprint.check_reuse(plan)
    return _with_probes(replace(plan, awaits_timing=False))


def with_recipe(plan: Plan, recipe: Recipe) -> Plan:
    """Returns the plan with its steps worked out again. The recipe must have the same model and data."""
    plan.task.recipe = recipe
    return replace(plan, recipe=recipe, **_steps(recipe, plan.task, plan.start, plan.train_loader, plan.timeline.start))


def _with_probes(plan: Plan) -> Plan:
    """Reads the probes' data. Their sizes follow the run's length, so they are not described while that is unknown."""
    if not (plan.timeline.has_steps or evaluates_first(plan)):  # A run that is over no longer needs their files.
        return plan
    with _messages_kept() as messages:
        probes = plan.task.probes(plan)
    return replace(plan, probes=probes, messages=[*plan.messages, *([] if plan.awaits_timing else messages)])


@contextlib.contextmanager
def _messages_kept() -> Iterator[list[Message]]:
    """Collects the block's messages. If it ends in a refusal, its notices are printed, since they may explain that."""
    messages: list[Message] = []
    try:
        with collected_messages() as messages:
            yield messages
    except UserError:
        show(message for message in messages if message.is_notice)
        raise


def _steps_fitted_to(time_budget: Duration | None, start: Start) -> Duration | None:
    """Returns the steps of a resumed run, if they were fitted to this same time."""
    record = start.resumed.record if start.resumed else None
    is_same = time_budget and record and record.time_budget == str(time_budget)
    return Duration.parse(record.recipe["max_duration"]) if record and is_same else None


def _check_machine(recipe: Recipe, start: Start, hardware: Hardware) -> None:
    try:
        check_loggers(recipe)
        if start.folder:
            start.folder.check_writable()
    except UserError as error:
        if not hardware.is_elsewhere:
            raise
        notice(f"On this machine the run would be refused, so see to this where it runs: {error}")


def _choose_attention(recipe: Recipe, hardware: Hardware, config: PretrainedConfig) -> None:
    """Tries the attention kernel out, and puts the choice into `config`."""
    kind = ENCODERS[recipe.model.name]
    if hardware.is_elsewhere:
        return kind.check_attention_elsewhere(recipe, config, "amp_bf16" in hardware.precisions, hardware.dtype)
    if hardware.xla_cores:
        backend, reason = kind.choose_plain_attention(recipe, config)
    else:
        backend, reason = kind.choose_attention(recipe, config, hardware.device, hardware.dtype)
    if (hardware.device.type, backend, recipe.model.attention_backend) != ("cpu", "sdpa", "auto"):
        say(f"attention: {backend} ({reason})")


def _loader(recipe: Recipe, feed: Feed, hardware: Hardware, training: bool) -> BatchLoader:
    eval_batch_size = recipe.global_eval_batch_size or recipe.global_train_batch_size
    return BatchLoader(
        feed.samples,
        feed.loader,
        global_batch_size=recipe.global_train_batch_size if training else eval_batch_size,
        training=training,
        max_batches=recipe.train_subset_num_batches if training else recipe.eval_subset_num_batches,
        rank=distributed.rank(),
        ranks=distributed.world_size(),
        workers=loader_workers(feed.loader, hardware),
    )


def _steps(recipe: Recipe, task: Task, start: Start, loader: BatchLoader, progress: Progress) -> dict[str, Any]:
    """Returns the fields of a plan that depend on the run's length, and sets the loader to the run's first step."""
    timeline = Timeline(loader.batching, loader.dataset.max_seq_len, progress, recipe.max_duration, recipe.stop_at)
    if cooldown := cooldown_of(recipe, start):
        timeline = replace(timeline, cooldown_end=cooldown[-1])
    curriculum = task.curriculum(start, timeline)
    loader.stage_of, loader.step, loader.cursor = curriculum.stage, progress.step, timeline.at(progress.step).cursor
    ending = replace(timeline, ended_at=progress.step) if stays_ended(recipe, start) else timeline
    schedule_mix(recipe, start, loader, ending)
    return {
        "curriculum": curriculum,
        "schedule": schedule_of(recipe, start, timeline),
        "decay_step": last_step_before_decay(recipe, start, timeline),
        "frozen_steps": _frozen_steps(recipe, start, timeline),
        "timeline": ending,
    }


def _frozen_steps(recipe: Recipe, start: Start, timeline: Timeline) -> int:
    """Returns the last step of `freeze.until`. A run that is past it does not freeze again when it is made longer."""
    if not (recipe.freeze and recipe.freeze.until):
        return 0
    if (resumed := start.resumed) and resumed.record:
        is_over = timeline.start.step >= resumed.record.frozen_steps
        if is_over and not any(key.startswith("freeze") for key in changed_keys(recipe, resumed)):
            return resumed.record.frozen_steps
    return timeline.first_step_at(recipe.freeze.until)


def _check_steps_left(plan: Plan) -> None:
    """Refuses a run with no step to take, unless it is the same command, run again after its end."""
    recipe, start, timeline = plan.recipe, plan.start, plan.timeline
    stop, whole = timeline.absolute(recipe.stop_at or recipe.max_duration), recipe.max_duration
    if recipe.stop_at and timeline.ended_at is None and timeline.at(timeline.total_steps).value(stop.unit) < stop.value:
        raise UserError(f"stop_at={recipe.stop_at} is past max_duration={whole}. Lower it, or leave it out.")
    checkpoint, step = start.checkpoint, timeline.start.step
    if checkpoint is None or timeline.has_steps:
        return
    finished = timeline.total_steps <= step
    if not start.restarted:
        fix = "Raise max_duration, or pass load_mode=new_phase" if finished else "Leave out stop_at to go on from there"
        reached = f"max_duration={whole}" if finished else f"stop_at={recipe.stop_at}"
        raise UserError(f"{checkpoint.path} is at step {step:,}, so it has already reached {reached}. {fix}.")
