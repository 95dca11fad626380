"""Everything that a run does before its first step, without writing, and if need be without its GPU or its data."""

from dataclasses import dataclass, replace

import torch
from torch.optim import Optimizer

from bert_recipes.config.schema import Recipe
from bert_recipes.console import notice
from bert_recipes.data.batch import AssumedCorpus, Batch, Request, Samples
from bert_recipes.data.dataset import MaskedDataset
from bert_recipes.encoders.loading import ENCODERS
from bert_recipes.errors import UserError
from bert_recipes.tasks.catalog import build_task
from bert_recipes.training.building import build_objective
from bert_recipes.training.components.optimizer import build_optimizer, restore_optimizer
from bert_recipes.training.hardware.device import gpu_hardware, settle_precision
from bert_recipes.training.hardware.flops import Flops
from bert_recipes.training.hardware.gpus import Gpu
from bert_recipes.training.hardware.memory import resident_memory
from bert_recipes.training.objective import Objective
from bert_recipes.training.setup import Setup, check_machine, check_model, make_setup, with_data
from bert_recipes.training.summary import check_steps_left, describe_end, describe_start
from bert_recipes.training.task import Task

_ROWS_READ = 1024


def _plan_for(task: Task, gpu: Gpu) -> Setup:
    recipe = task.recipe
    if recipe.device not in (None, "gpu"):
        raise UserError(f"The recipe has device={recipe.device}, so it would not use that GPU. Pass device=gpu.")
    hardware = gpu_hardware(recipe, torch.device("cpu"), gpu.has_bf16)
    start, tokenizer, config = check_model(task)
    hardware = settle_precision(recipe, hardware, start.resumed)
    try:
        check_machine(recipe, start)
    except UserError as error:
        notice(f"On this machine the run would be refused, so see to this where it runs: {error}")
    ENCODERS[recipe.model.name].check_attention_elsewhere(recipe, config, gpu.has_bf16, hardware.dtype)
    return with_data(task, hardware, start, tokenizer, config)


@dataclass
class Rehearsal:
    setup: Setup
    objective: Objective  # On the CPU.
    optimizer: Optimizer
    flops: Flops
    sample_ids: list[int]
    batches: list[Batch]  # Of those samples, each a rank's share of a step or less.
    process_bytes: int  # What this process held before it had a model.

    @property
    def has_data(self) -> bool:
        return not isinstance(self.setup.train_loader.dataset, AssumedCorpus)

    @property
    def tokens_a_sample(self) -> float:
        return sum(len(batch.input_ids) for batch in self.batches) / len(self.sample_ids)


def _typical_ids(dataset: Samples) -> list[int]:
    if isinstance(dataset, AssumedCorpus):  # Its rows are all alike.
        return [*range(_ROWS_READ)]
    if isinstance(dataset, MaskedDataset) and dataset.shards_at(0, 0):  # A shuffled batch would fetch many shards.
        return dataset.ids_in_first_shards(_ROWS_READ)
    return dataset.mix.take(0, 0, min(_ROWS_READ, dataset.mix.size)).tolist()


def trial_batches(setup: Setup, ids: list[int], rows: int) -> list[Batch]:
    """Returns those samples in batches of `rows`, from all the stages of the run."""
    batches = []
    for number, first in enumerate(range(0, len(ids), rows), 1):
        request = Request(ids[first : first + rows], 0, 1, stage=setup.curriculum.stage_of_trial(number))
        batches.append(setup.train_loader.dataset.batch(request))
    return batches


def rehearse(recipe: Recipe, gpu: Gpu | None, ranks: int) -> Rehearsal:
    if recipe.device == "tpu":
        raise UserError("There are no estimates for a TPU. For the checks and the sizes, plan it with device=cpu.")
    task = build_task(recipe)
    task.assume_absent_data()
    setup = _plan_for(task, gpu) if gpu else make_setup(task)
    ENCODERS[recipe.model.name].choose_plain_attention(recipe, setup.config)  # The others do not run on fake tensors.
    check_steps_left(setup)
    if setup.timeline.last_step > setup.timeline.start.step:
        describe_start(setup)
    else:
        describe_end(setup)

    task.probes(setup)  # These two are called only to check their files.
    task.test(setup)

    ids = _typical_ids(setup.train_loader.dataset)
    batches = trial_batches(setup, ids, recipe.global_train_batch_size // ranks)
    process_bytes = resident_memory()
    built = build_objective(replace(setup, is_rehearsal=True))
    objective = built.objective
    if gpu and setup.hardware.precision != "fp32":
        objective.compute_on_cpu_in(torch.float16)  # A CPU has no tuned forms for fp16, so it takes a GPU's.
    elif setup.hardware.is_cpu_bf16:
        objective.compute_on_cpu_in(torch.bfloat16)
    optimizer = build_optimizer(recipe, objective, setup.config.hidden_size, setup.hardware.is_cpu_bf16)
    checkpoint = setup.start.checkpoint
    if checkpoint and setup.start.mode != "weights":  # The state is loaded only to check it.
        restore_optimizer(objective, optimizer, checkpoint, setup.tokenizer.size)
        optimizer.state.clear()
        checkpoint.release_tensors()
    return Rehearsal(setup, objective, optimizer, built.flops, ids, batches, process_bytes)
