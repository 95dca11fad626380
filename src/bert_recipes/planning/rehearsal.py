"""Everything that a run does before its first step, without writing, and if need be without its GPU or its data."""

from dataclasses import dataclass, replace

import torch
from torch.optim import Optimizer

from bert_recipes.config.schema import Recipe
from bert_recipes.data.batch import AssumedCorpus, Batch, Request, Samples
from bert_recipes.data.dataset import MaskedDataset
from bert_recipes.encoders.loading import ENCODERS
from bert_recipes.errors import UserError
from bert_recipes.training.building import build_objective
from bert_recipes.training.hardware.device import gpu_hardware
from bert_recipes.training.hardware.flops import Flops
from bert_recipes.training.hardware.gpus import Gpu
from bert_recipes.training.hardware.memory import resident_memory
from bert_recipes.training.objective import Objective
from bert_recipes.training.optimizer import build_optimizer, restore_optimizer
from bert_recipes.training.plan import Plan
from bert_recipes.training.resolve import resolve

_ROWS_READ = 1024


def plan_for(recipe: Recipe, gpu: Gpu | None) -> Plan:
    """Resolves a run on that GPU, or without one on this machine. The data need not be here."""
    if recipe.device == "tpu":
        raise UserError("There are no estimates for a TPU. For the checks and the sizes, plan it with device=cpu.")
    if gpu and recipe.device not in (None, "gpu"):
        raise UserError(f"The recipe has device={recipe.device}, so it would not use that GPU. Pass device=gpu.")
    hardware = replace(gpu_hardware(recipe, torch.device("cpu"), gpu.has_bf16), is_elsewhere=True) if gpu else None
    return resolve(recipe, hardware=hardware, may_lack_data=True)


@dataclass
class Rehearsal:
    plan: Plan
    objective: Objective  # On the CPU.
    optimizer: Optimizer
    flops: Flops
    sample_ids: list[int]
    batches: list[Batch]  # Of those samples, each a rank's share of a step or less.
    process_bytes: int  # What this process held before it had a model.

    @property
    def has_data(self) -> bool:
        return not isinstance(self.plan.train_loader.dataset, AssumedCorpus)

    @property
    def tokens_a_sample(self) -> float:
        return sum(len(batch.input_ids) for batch in self.batches) / len(self.sample_ids)


def _typical_ids(dataset: Samples) -> list[int]:
    if isinstance(dataset, AssumedCorpus):  # Its rows are all alike.
        return [*range(_ROWS_READ)]
    if isinstance(dataset, MaskedDataset) and dataset.shards_at(0, 0):  # A shuffled batch would fetch many shards.
        return dataset.ids_in_first_shards(_ROWS_READ)
    return dataset.mix.take(0, 0, min(_ROWS_READ, dataset.mix.size)).tolist()


def trial_batches(plan: Plan, ids: list[int], rows: int) -> list[Batch]:
    """Returns those samples in batches of `rows`, from all the stages of the run."""
    batches = []
    for number, first in enumerate(range(0, len(ids), rows), 1):
        request = Request(ids[first : first + rows], 0, 1, stage=plan.curriculum.stage_of_trial(number))
        batches.append(plan.train_loader.dataset.batch(request))
    return batches


def rehearse(plan: Plan, ranks: int) -> Rehearsal:
    recipe = plan.recipe
    ENCODERS[recipe.model.name].choose_plain_attention(recipe, plan.config)  # The others do not run on fake tensors.
    ids = _typical_ids(plan.train_loader.dataset)
    batches = trial_batches(plan, ids, recipe.global_train_batch_size // ranks)
    process_bytes = resident_memory()
    built = build_objective(replace(plan, is_rehearsal=True))
    objective = built.objective
    if plan.hardware.is_elsewhere and plan.hardware.precision != "fp32":
        objective.compute_on_cpu_in(torch.float16)  # A CPU has no tuned forms for fp16, so it takes a GPU's.
    elif plan.hardware.is_cpu_bf16:
        objective.compute_on_cpu_in(torch.bfloat16)
    optimizer = build_optimizer(recipe, objective, plan.config.hidden_size, plan.hardware.is_cpu_bf16)
    checkpoint = plan.start.checkpoint
    if checkpoint and plan.start.mode != "weights":  # The state is loaded only to check it.
        restore_optimizer(objective, optimizer, checkpoint, plan.tokenizer.size)
        optimizer.state.clear()
        checkpoint.release_tensors()
    return Rehearsal(plan, objective, optimizer, built.flops, ids, batches, process_bytes)
