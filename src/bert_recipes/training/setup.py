"""All that can be checked and known about a run without building its model or writing anything."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from composer import Callback
from composer.utils import dist
from transformers import PretrainedConfig

from bert_recipes.checkpoints.architectures import Head
from bert_recipes.checkpoints.reader import Record
from bert_recipes.config.schema import Loader, Recipe
from bert_recipes.console import say
from bert_recipes.data.loader import BatchLoader, Samples
from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training import components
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
from bert_recipes.training.objective import Objective
from bert_recipes.training.start import Start, check_optimizer, starting_progress
from bert_recipes.training.timeline import Timeline

Feed = tuple[Samples, Loader]


class Job(ABC):
    """Where pre-training and fine-tuning differ. The methods are called in this order."""

    recipe: Recipe
    head: Head
    scores_loaded_weights = False
    copies_of_weights = 0  # That the disk must hold, beside the checkpoints.

    @abstractmethod
    def start(self) -> Start: ...

    @abstractmethod
    def tokenizer(self, start: Start) -> Tokenizer: ...

    @abstractmethod
    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, Feed | None]:
        """For training and for evaluation. What the data settles about the model goes into `config`."""

    @abstractmethod
    def load(self, setup: "Setup", model: Any) -> None: ...

    @abstractmethod
    def objective(self, setup: "Setup", model: Any) -> Objective: ...

    def callbacks(self, setup: "Setup", record: Record) -> list[Callback]:
        return []

    def conclude(self, setup: "Setup") -> None:  # noqa: B027
        """On rank 0, after the last step. Also where an earlier attempt has taken that step."""


@dataclass(frozen=True)
class Setup:
    job: Job
    recipe: Recipe
    hardware: Hardware
    start: Start
    tokenizer: Tokenizer
    config: PretrainedConfig
    train_loader: BatchLoader
    eval_loader: BatchLoader | None
    timeline: Timeline


def make_setup(job: Job, once_ranks_meet: Callable[[], None] = lambda: None) -> Setup:
    recipe = job.recipe
    hardware = choose_hardware(recipe)
    prepare_process(recipe, hardware)
    once_ranks_meet()
    start, tokenizer, config = check_model(job)
    check_machine(recipe, start)
    hardware = settle_precision(recipe, hardware, start.resumed)
    describe_hardware(hardware)
    choose_attention(recipe, hardware, config)
    return with_data(job, hardware, start, tokenizer, config, job.data(start, tokenizer, config))


def check_machine(recipe: Recipe, start: Start) -> None:
    components.check_loggers(recipe)
    if start.folder:
        start.folder.check_writable()


def check_model(job: Job) -> tuple[Start, Tokenizer, PretrainedConfig]:
    start = job.start()
    if len(set(dist.all_gather_object(start.checkpoint and start.checkpoint.identity))) > 1:
        raise UserError("The ranks find different checkpoints. Put save_folder and load_path where all nodes see them.")
    tokenizer = job.tokenizer(start)
    config = model_config(job.recipe, start, tokenizer)
    check_optimizer(job.recipe, start)
    say(f"tokenizer: {tokenizer.name}, {tokenizer.size:,} tokens")
    return start, tokenizer, config


def with_data(
    job: Job,
    hardware: Hardware,
    start: Start,
    tokenizer: Tokenizer,
    config: PretrainedConfig,
    feeds: tuple[Feed, Feed | None],
) -> Setup:
    recipe = job.recipe
    train_loader = _loader(recipe, feeds[0], hardware, training=True)
    eval_loader = _loader(recipe, feeds[1], hardware, training=False) if feeds[1] else None
    progress = starting_progress(recipe, start, train_loader.dataset.fingerprint)
    timeline = Timeline(recipe, train_loader.batching, train_loader.dataset.max_seq_len, progress)
    train_loader.step, train_loader.cursor = progress.step, timeline.at(progress.step).cursor
    return Setup(job, recipe, hardware, start, tokenizer, config, train_loader, eval_loader, timeline)


def _loader(recipe: Recipe, feed: Feed, hardware: Hardware, training: bool) -> BatchLoader:
    return BatchLoader(
        *feed,
        global_batch_size=(not training and recipe.global_eval_batch_size) or recipe.global_train_batch_size,
        training=training,
        max_batches=recipe.train_subset_num_batches if training else recipe.eval_subset_num_batches,
        rank=dist.get_global_rank(),
        ranks=dist.get_world_size(),
        workers=loader_workers(feed[1], hardware),
    )
