"""Fine-tunes one classifier here and with the Trainer of `transformers`, which pads each batch to its longest row."""

import contextlib
import importlib.util
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import transformers

from bert_recipes.benchmarks import Row
from bert_recipes.config.load import load_recipe
from bert_recipes.data.batch import Request
from bert_recipes.encoders.huggingface import HuggingFaceEncoder
from bert_recipes.encoders.interface import HEADS, Encoder
from bert_recipes.encoders.versions import IN_FP32
from bert_recipes.errors import UserError, first_line
from bert_recipes.evaluation.results import plain_scores
from bert_recipes.optim.options import Optimizer
from bert_recipes.paths import path_or_hub_id
from bert_recipes.tasks.classification.task import Classification
from bert_recipes.training.plan import Plan
from bert_recipes.training.resolve import resolve
from bert_recipes.training.trainer import build_trainer

# The Trainer has neither Muon nor class weights.
_SHARED = {"device": "cpu", "precision": "fp32", "optimizer": {"name": "decoupled_adamw"}, "class_weights": None}
_QUIET = {"save_folder": None, "log_to_console": False}


@contextlib.contextmanager
def _timed(row: Row, rows: int) -> Iterator[None]:
    """The rate by CPU time counts all threads, and depends less on what else the machine does."""
    began, cpu_began = time.perf_counter(), time.process_time()
    yield
    row["rows_per_second"] = rows / (time.perf_counter() - began)
    row["rows_per_cpu_second"] = rows / (time.process_time() - cpu_began)


def _our_training(plan: Plan, timed: contextlib.AbstractContextManager[None]) -> Encoder:
    training = build_trainer(replace(plan, eval_loader=None))
    with timed:
        training.trainer.fit()
    training.trainer.close()
    return training.objective.encoder


def _their_training(
    plan: Plan, task: Classification, model: Any, timed: contextlib.AbstractContextManager[None]
) -> Encoder:
    """It gets our tokens, batch size, rate and schedule. All else is the Trainer's default."""
    recipe, optimizer, examples = plan.recipe, plan.recipe.optimizer, []
    assert isinstance(optimizer, Optimizer)
    for number, answer in enumerate(task.training_answers.tolist()):
        batch = plan.train_loader.dataset.batch(Request([number], 0, 0)).rows(0, 1)
        has_types = getattr(model.config, "type_vocab_size", 0) > 1 and batch.segments is not None
        types = {"token_type_ids": batch.segments} if has_types else {}
        examples.append({"input_ids": batch.input_ids, "label": answer, **types})
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=recipe.global_train_batch_size,
            max_steps=plan.timeline.total_steps,
            learning_rate=optimizer.lr,
            adam_beta2=optimizer.betas[1],
            adam_epsilon=optimizer.eps,
            warmup_steps=plan.timeline.first_step_at(plan.schedule.warmup),
            seed=recipe.seed,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorWithPadding(plan.tokenizer.pretrained)
        trainer = transformers.Trainer(model, arguments, collator, examples)
        with timed, contextlib.redirect_stdout(sys.stderr):
            trainer.train()
    return HuggingFaceEncoder(model, HEADS["classify"], plan.tokenizer.pad_id)


def _stock_classifier(source: str, plan: Plan) -> Any:
    labels = {name: getattr(plan.config, name) for name in ("id2label", "label2id", "problem_type")}
    place = path_or_hub_id(source)
    transformers.set_seed(plan.recipe.seed)
    try:
        return HEADS["classify"].auto_class.from_pretrained(place, trust_remote_code=False, **labels, **IN_FP32)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"transformers cannot load {source}: {first_line(error)}. Name a hub id or a folder of a stock model."
        ) from None


def measure_finetuning(source: str, train_file: str, eval_file: str, epochs: int) -> list[Row]:
    """Times both trainings without loading, evaluating and saving, and scores both last models alike."""
    if not importlib.util.find_spec("accelerate"):
        raise UserError("The Trainer of transformers needs accelerate. Run `pip install accelerate`.")
    files = {"load_path": source, "train_file": train_file, "eval_file": eval_file}
    plan = resolve(load_recipe("classification", [{**files, **_SHARED, **_QUIET, "max_duration": f"{epochs}ep"}]))
    task, count = plan.task, epochs * plan.train_loader.batching.samples
    assert isinstance(task, Classification)
    scorer, metric = task.file_scorer(eval_file, plan.tokenizer, plan.config), str(task.best_metric)
    stock = _stock_classifier(source, plan)
    ours: Row = {"trainer": "bert-recipes"}
    theirs: Row = {"trainer": "transformers"}
    encoders = [_our_training(plan, _timed(ours, count)), _their_training(plan, task, stock, _timed(theirs, count))]
    for row, encoder in zip((ours, theirs), encoders, strict=True):
        row["over_transformers"] = row["rows_per_second"] / theirs["rows_per_second"]
        row[metric] = plain_scores(scorer.score(encoder).scores)[metric]
    return [ours, theirs]
