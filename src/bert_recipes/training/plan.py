"""All that can be checked and known about a run without building its model or writing anything."""

from collections.abc import Callable
from dataclasses import dataclass

from composer.utils import dist
from transformers import PretrainedConfig

from bert_recipes.config.schema import Loader, Recipe
from bert_recipes.console import say
from bert_recipes.corpus.tokenizer import Tokenizer
from bert_recipes.data.dataset import MaskedDataset
from bert_recipes.data.loader import BatchLoader
from bert_recipes.errors import UserError
from bert_recipes.training import components
from bert_recipes.training.hardware import Hardware, choose_hardware, describe_hardware, loader_workers, prepare_process
from bert_recipes.training.kernels import choose_attention
from bert_recipes.training.models import choose_tokenizer, model_config
from bert_recipes.training.start import Start, check_optimizer, choose_start, starting_progress
from bert_recipes.training.timeline import Timeline

_EVAL_MASK_SEED = 0  # Not the recipe's seed, so that all runs are scored on the same masks.


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    hardware: Hardware
    start: Start
    tokenizer: Tokenizer
    config: PretrainedConfig
    train_loader: BatchLoader
    eval_loader: BatchLoader | None
    timeline: Timeline


def make_plan(recipe: Recipe, once_ranks_meet: Callable[[], None] = lambda: None) -> Plan:
    hardware = choose_hardware(recipe)
    prepare_process(recipe, hardware)
    once_ranks_meet()
    components.check_loggers(recipe)
    start = choose_start(recipe)
    if len(set(dist.all_gather_object(start.checkpoint and start.checkpoint.identity))) > 1:
        raise UserError("The ranks find different checkpoints. Put save_folder and load_path where all nodes see them.")
    if start.folder:
        start.folder.check_writable()
    tokenizer = choose_tokenizer(recipe, start)
    config = model_config(recipe, start, tokenizer)
    check_optimizer(recipe, start)
    describe_hardware(hardware)
    choose_attention(recipe, hardware, config)
    say(f"tokenizer: {tokenizer.name}, {tokenizer.size:,} tokens")
    train_loader = _loader(recipe, recipe.train_loader, hardware, tokenizer)
    eval_loader = _loader(recipe, recipe.eval_loader, hardware, tokenizer) if recipe.eval_loader else None
    progress = starting_progress(recipe, start, train_loader.dataset.fingerprint)
    timeline = Timeline(recipe, train_loader.batching, train_loader.dataset.max_seq_len, progress)
    train_loader.step, train_loader.cursor = progress.step, timeline.at(progress.step).cursor
    return Plan(recipe, hardware, start, tokenizer, config, train_loader, eval_loader, timeline)


def _loader(recipe: Recipe, config: Loader, hardware: Hardware, tokenizer: Tokenizer) -> BatchLoader:
    training = config is recipe.train_loader
    mask_seed = recipe.seed if training else _EVAL_MASK_SEED
    dataset = MaskedDataset(config.dataset, tokenizer, mask_seed, float(recipe.store_timeout.value))
    dataset.describe("train" if training else "eval")
    return BatchLoader(
        dataset,
        config,
        global_batch_size=(not training and recipe.global_eval_batch_size) or recipe.global_train_batch_size,
        training=training,
        max_batches=recipe.train_subset_num_batches if training else recipe.eval_subset_num_batches,
        rank=dist.get_global_rank(),
        ranks=dist.get_world_size(),
        workers=loader_workers(config, hardware),
    )
