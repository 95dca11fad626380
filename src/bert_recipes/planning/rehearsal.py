"""Everything that a run does before its first step, without writing, and if need be without its GPU or its data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PretrainedConfig

from bert_recipes.checkpoints.weights import load_moments
from bert_recipes.config.schema import DEFAULT_TOKENIZER, LabelledRecipe, PretrainingRecipe
from bert_recipes.console import notice
from bert_recipes.data.dataset import MaskedDataset, Request
from bert_recipes.data.loader import Samples
from bert_recipes.data.locate import Corpus, DataAbsent
from bert_recipes.data.masking import Batch, worst_case
from bert_recipes.data.order import Mix, StreamOrder
from bert_recipes.errors import UserError
from bert_recipes.jobs import job_for
from bert_recipes.model.modeling import IGNORED_LABEL
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.components import build_optimizer
from bert_recipes.training.encoders import baseline_attention
from bert_recipes.training.hardware.device import gpu_hardware, settle_precision
from bert_recipes.training.hardware.flops import Flops
from bert_recipes.training.hardware.gpus import Gpu
from bert_recipes.training.hardware.memory import resident_memory
from bert_recipes.training.model_config import stated_tokenizer
from bert_recipes.training.objective import Objective
from bert_recipes.training.pretraining import PreTraining
from bert_recipes.training.setup import Feed, Job, Setup, check_machine, check_model, make_setup, with_data
from bert_recipes.training.start import Start
from bert_recipes.training.summary import check_steps_left, describe_end, describe_start
from bert_recipes.training.trainer import build_objective

_ROWS_READ = 1024


class Assumed:
    """Stands in for an absent corpus: full rows without end."""

    predownload: int | None = 0

    def __init__(self, length: int, mask_rate: float, token: int, fingerprint: str) -> None:
        self.max_seq_len, self._mask_rate, self._token, self.fingerprint = length, mask_rate, token, fingerprint
        self.mix = Mix([StreamOrder([0], [2**50], None)], [2**50])

    def batch(self, request: Request) -> Batch:
        tokens = len(request.sample_ids) * self.max_seq_len
        is_masked = np.diff((np.arange(tokens + 1) * self._mask_rate).astype(int)) > 0
        labels = np.where(is_masked, self._token, IGNORED_LABEL)
        return Batch(np.full(tokens, self._token), labels, [self.max_seq_len] * len(request.sample_ids))

    def worst_case(self, rows: int) -> Batch:
        return worst_case(rows, self.max_seq_len, self._mask_rate, self._token)

    def shards_at(self, epoch: int, offset: int) -> set[int]:
        return set()


class _WithoutData(PreTraining):
    def tokenizer(self, start: Start) -> Tokenizer:
        return stated_tokenizer(self.recipe, start) or Tokenizer(DEFAULT_TOKENIZER)

    def data(self, start: Start, tokenizer: Tokenizer, config: PretrainedConfig) -> tuple[Feed, None]:
        loader, record = self.recipe.train_loader, start.checkpoint.record if start.checkpoint else None
        length, rate = loader.dataset.max_seq_len, loader.dataset.mlm_probability
        assert length and rate
        fingerprint = record.data_fingerprint if record and start.mode == "resume" else ""
        return (Assumed(length, rate, tokenizer.mask_id, fingerprint), loader), None


def _job(recipe: PretrainingRecipe | LabelledRecipe) -> Job:
    job = job_for(recipe)
    if isinstance(job, PreTraining):
        sources, absent = job.recipe.train_loader.dataset.sources, []
        for source in sources:
            try:
                Corpus(source)
            except DataAbsent as error:
                absent.append(error)
        if len(absent) == len(sources):  # Where only some are missing, that is more likely a slip.
            if "ep" in (recipe.max_duration.unit, recipe.scheduler.t_warmup.unit):
                raise UserError(f"{absent[0]} A duration in ep cannot be planned without it.")
            notice(f"The data is not here, so it is NOT CHECKED. {absent[0]}")
            return _WithoutData(job.recipe)
    return job


def _plan_for(job: Job, gpu: Gpu) -> Setup:
    recipe = job.recipe
    if recipe.device not in (None, "gpu"):
        raise UserError(f"The recipe has device={recipe.device}, so it would not use that GPU. Pass device=gpu.")
    hardware = gpu_hardware(recipe, torch.device("cpu"), gpu.has_bf16)
    start, tokenizer, config = check_model(job)
    hardware = settle_precision(recipe, hardware, start.resumed)
    try:
        check_machine(recipe, start)
    except UserError as error:
        notice(f"On this machine the run would be refused, so see to this where it runs: {error}")
    backend = recipe.model.attention_backend
    if recipe.model.name == "hf_bert":
        baseline_attention(recipe, config)
    elif backend in ("flash", "flex") and not gpu.has_bf16:
        raise UserError(f"model.attention_backend={backend} needs an Ampere or newer GPU. Use auto.")
    elif backend == "flash" and hardware.precision == "fp32":
        raise UserError("model.attention_backend=flash needs fp16 or bf16. Use auto, or another precision.")
    elif backend == "flex" and config.attention_probs_dropout_prob:
        raise UserError("model.attention_backend=flex has no attention dropout. Use auto.")
    return with_data(job, hardware, start, tokenizer, config, job.data(start, tokenizer, config))


@dataclass
class Rehearsal:
    setup: Setup
    objective: Objective  # On the CPU.
    optimizer: Any
    flops: Flops
    sample_ids: list[int]
    batches: list[Batch]  # Of those samples, each a rank's share of a step or less.
    process_bytes: int  # What this process held before it had a model.

    @property
    def has_data(self) -> bool:
        return not isinstance(self.setup.train_loader.dataset, Assumed)

    @property
    def tokens_a_sample(self) -> float:
        return sum(len(batch.input_ids) for batch in self.batches) / len(self.sample_ids)


def _typical_ids(dataset: Samples) -> list[int]:
    if isinstance(dataset, Assumed):  # Its rows are all alike.
        return [*range(_ROWS_READ)]
    if isinstance(dataset, MaskedDataset) and dataset.shards_at(0, 0):  # A shuffled batch would fetch many shards.
        return dataset.ids_in_first_shards(_ROWS_READ)
    return dataset.mix.take(0, 0, min(_ROWS_READ, dataset.mix.size)).tolist()


def rehearse(recipe: PretrainingRecipe | LabelledRecipe, gpu: Gpu | None, ranks: int) -> Rehearsal:
    if recipe.device == "tpu":
        raise UserError("There are no estimates for a TPU. For the checks and the sizes, plan it with device=cpu.")
    job = _job(recipe)
    setup = _plan_for(job, gpu) if gpu else make_setup(job)
    if recipe.model.name == "mosaic_bert":
        setup.config.attention_backend = "sdpa"  # The others do not run on fake tensors.
    start, timeline, dataset = setup.start, setup.timeline, setup.train_loader.dataset
    check_steps_left(recipe, start, timeline)
    if timeline.last_step > timeline.start.step:
        describe_start(recipe, start, timeline, "" if isinstance(dataset, Assumed) else dataset.fingerprint)
    else:
        describe_end(start, timeline)
    ids, rows = _typical_ids(dataset), recipe.global_train_batch_size // ranks
    batches = [dataset.batch(Request(ids[first : first + rows], 0, 1)) for first in range(0, len(ids), rows)]
    process_bytes = resident_memory()
    objective, flops = build_objective(setup)
    if gpu and setup.hardware.precision != "fp32":
        objective.compute_on_cpu_in(torch.float16)  # A CPU has no tuned forms for fp16, so it takes a GPU's.
    elif setup.hardware.is_cpu_bf16:
        objective.compute_on_cpu_in(torch.bfloat16)
    optimizer = build_optimizer(recipe, objective, setup.hardware)
    if start.checkpoint and start.mode != "weights":  # Only to check them.
        load_moments(objective.model, optimizer, start.checkpoint, setup.tokenizer.size)
        optimizer.state.clear()
        start.checkpoint.state.pop("optimizers")
    return Rehearsal(setup, objective, optimizer, flops, ids, batches, process_bytes)
