"""All that can be checked and known about a run without building its model or writing anything."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import PretrainedConfig

from bert_recipes import distributed
from bert_recipes.config.durations import Duration
from bert_recipes.config.schema import Recipe
from bert_recipes.console import say
from bert_recipes.data.batch import Curriculum
from bert_recipes.data.loader import BatchLoader
from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.components.added import check_added
from bert_recipes.training.components.loggers import check_loggers
from bert_recipes.training.components.optimizer import check_optimizer
from bert_recipes.training.components.schedule import Schedule
from bert_recipes.training.freezing import frozen_steps
from bert_recipes.training.hardware.device import (
    Hardware,
    choose_hardware,
    describe_hardware,
    loader_workers,
    prepare_process,
    settle_precision,
)
from bert_recipes.training.hardware.kernels import choose_attention
from bert_recipes.training.model_config import model_config
from bert_recipes.training.start import Start, check_same_components, starting_progress, stays_ended
from bert_recipes.training.task import Feed, Task
from bert_recipes.training.timeline import Timeline

_STAND_IN_STEPS = 10**8


@dataclass(frozen=True)
class Setup:
    task: Task
    recipe: Recipe
    hardware: Hardware
    start: Start
    tokenizer: Tokenizer
    config: PretrainedConfig
    train_loader: BatchLoader
    eval_loader: BatchLoader | None
    timeline: Timeline
    schedule: Schedule
    curriculum: Curriculum
    frozen_steps: int  # The last step of `freeze.until`.
    is_rehearsal: bool = False  # The model will only be checked or timed, so its starting weights do not matter.


def make_setup(task: Task, once_ranks_meet: Callable[[], None] = lambda: None) -> Setup:
    recipe = task.recipe
    hardware = choose_hardware(recipe)
    prepare_process(recipe, hardware)
    once_ranks_meet()
    start, tokenizer, config = check_model(task)
    check_machine(recipe, start)
    hardware = settle_precision(recipe, hardware, start.resumed)
    describe_hardware(hardware)
    choose_attention(recipe, hardware, config)
    return with_data(task, hardware, start, tokenizer, config)


def check_machine(recipe: Recipe, start: Start) -> None:
    check_loggers(recipe)
    if start.folder:
        start.folder.check_writable()


def check_model(task: Task) -> tuple[Start, Tokenizer, PretrainedConfig]:
    recipe = task.recipe
    check_optimizer(recipe)
    check_added(recipe)
    start = task.start()
    if len(set(distributed.all_gather(start.checkpoint and start.checkpoint.identity))) > 1:
        raise UserError("The ranks find different checkpoints. Put save_folder and load_path where all nodes see them.")
    tokenizer = task.tokenizer(start)
    config = model_config(recipe, start, tokenizer)
    check_same_components(recipe, start)
    say(f"tokenizer: {tokenizer.name}, {tokenizer.size:,} tokens")
    return start, tokenizer, config


def with_data(task: Task, hardware: Hardware, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> Setup:
    """Opens the task's data, and completes the setup with it."""
    recipe = task.recipe
    train_feed, eval_feed = task.data(start, tokenizer, config)
    train_loader = _loader(recipe, train_feed, hardware, training=True)
    eval_loader = _loader(recipe, eval_feed, hardware, training=False) if eval_feed else None

    progress = starting_progress(recipe, start, train_loader.dataset.fingerprint)
    awaits_clock = _count_in_steps(recipe, start)
    timeline = Timeline(recipe, train_loader.batching, train_loader.dataset.max_seq_len, progress)
    timeline.awaits_clock = awaits_clock
    curriculum = task.curriculum(start, timeline)
    train_loader.stage_of = curriculum.stage
    schedule = Schedule(recipe, timeline)
    frozen = frozen_steps(recipe, start, timeline)
    if stays_ended(recipe, start):
        timeline.end_at(progress.step)
    train_loader.step = progress.step
    train_loader.cursor = timeline.at(progress.step).cursor
    return Setup(
        task,
        recipe,
        hardware,
        start,
        tokenizer,
        config,
        train_loader,
        eval_loader,
        timeline,
        schedule,
        curriculum,
        frozen,
    )


def _count_in_steps(recipe: Recipe, start: Start) -> bool:
    """Replaces a `max_duration` in time by the steps that it was once fitted to. Returns True if there are none yet."""
    if recipe.max_duration.unit != "sec":
        return False
    recipe.time_budget = recipe.max_duration
    record = start.resumed.record if start.resumed else None
    if record and record.time_budget == str(recipe.time_budget):
        recipe.max_duration = Duration.parse(record.recipe["max_duration"])
        return False
    recipe.max_duration = Duration.parse(f"{_STAND_IN_STEPS}ba")
    return True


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
