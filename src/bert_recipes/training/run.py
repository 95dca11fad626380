"""A pre-training run: everything is checked first, then the Trainer is built, and only then is anything written."""

import contextlib
import copy
import json
from dataclasses import dataclass
from functools import partial
from typing import Any

from composer import Evaluator, Event, Trainer
from composer.utils import dist, reproducibility
from transformers import PretrainedConfig

from bert_recipes.checkpoints.folder import LATEST, METRICS, RECIPE
from bert_recipes.checkpoints.reader import Record
from bert_recipes.checkpoints.weights import load_moments, load_weights
from bert_recipes.config.load import to_yaml
from bert_recipes.config.parsing import to_plain
from bert_recipes.config.schema import Loader, Recipe
from bert_recipes.console import notice, say
from bert_recipes.corpus.tokenizer import Tokenizer
from bert_recipes.data.dataset import MaskedDataset
from bert_recipes.data.loader import BatchLoader
from bert_recipes.errors import UserError
from bert_recipes.training import components
from bert_recipes.training.callbacks import Saver, StepSetup, every
from bert_recipes.training.hardware import Hardware, choose_hardware, describe_hardware, loader_workers, prepare_process
from bert_recipes.training.kernels import choose_attention, compile_blocks
from bert_recipes.training.microbatch import settle_microbatch, worst_case
from bert_recipes.training.models import build_model, choose_tokenizer, model_config
from bert_recipes.training.objective import MaskedLM, data_spec
from bert_recipes.training.reporting import Reporter, lines_up_to
from bert_recipes.training.start import Start, check_optimizer, choose_start, starting_progress
from bert_recipes.training.summary import describe_start, has_steps_left
from bert_recipes.training.timeline import Timeline

_EVAL_MASK_SEED = 0  # Not the recipe's seed, so that all runs are scored on the same masks.


@dataclass(frozen=True)
class Plan:
    """All that can be known about a run without building its model."""

    recipe: Recipe
    hardware: Hardware
    start: Start
    tokenizer: Tokenizer
    config: PretrainedConfig
    train_loader: BatchLoader
    eval_loader: BatchLoader | None
    timeline: Timeline


def train(recipe: Recipe) -> None:
    plan = make_plan(recipe)
    if not has_steps_left(recipe, plan.start, plan.timeline):
        return
    describe_start(recipe, plan.start, plan.timeline, plan.train_loader.dataset.fingerprint)
    with contextlib.ExitStack() as stack:
        if plan.start.folder and dist.get_global_rank() == 0:
            stack.enter_context(plan.start.folder.claimed())
        trainer = build_trainer(plan)
        stack.callback(trainer.engine.close)  # Not `trainer.close`, which waits for ranks that may have died.
        if plan.eval_loader and not plan.start.restarted and (plan.start.checkpoint or recipe.model.use_pretrained):
            trainer.eval()  # What the loaded weights score on this data, at this length.
        trainer.fit()
    stopped = plan.timeline.last_step < plan.timeline.total_steps
    latest = f" Checkpoint: {plan.start.folder.location}/{LATEST}" if plan.start.folder else ""
    say(f"{'Stopped by stop_at' if stopped else 'Finished'} at step {plan.timeline.last_step:,}.{latest}")


def make_plan(recipe: Recipe) -> Plan:
    hardware = choose_hardware(recipe)
    prepare_process(hardware)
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
    dataset = MaskedDataset(config.dataset, tokenizer, recipe.seed if training else _EVAL_MASK_SEED)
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


def build_trainer(plan: Plan) -> Trainer:
    recipe, start, timeline = plan.recipe, plan.start, plan.timeline
    objective = _objective(plan)
    microbatch, eval_microbatch = _microbatches(plan, objective)
    compile_blocks(recipe, plan.hardware, objective, plan.train_loader, microbatch)
    optimizer = components.build_optimizer(recipe, objective)
    if start.checkpoint and start.mode != "weights":
        load_moments(objective.model, optimizer, start.checkpoint, plan.tokenizer.size)
    _prepare_folder(plan)

    console = every(recipe.console_log_interval, timeline) if recipe.log_to_console else None
    reporter = Reporter(start.folder, timeline, console)
    callbacks = [StepSetup(timeline, recipe.seed), *components.build_monitors(recipe, plan.hardware), reporter]
    if start.folder:
        due, keep = every(recipe.save_interval, timeline), recipe.save_num_checkpoints_to_keep
        replaces = [] if start.restarted else start.folder.checkpoints()
        callbacks.append(Saver(start.folder, _record(plan, microbatch), timeline, due, keep, replaces))
    trainer = Trainer(
        model=objective,
        optimizers=optimizer,
        train_dataloader=data_spec(plan.train_loader),
        eval_dataloader=_evaluator(plan, eval_microbatch),
        max_duration=f"{timeline.last_step}ba",
        device_train_microbatch_size=microbatch,
        accumulate_train_batch_on_tokens=True,
        spin_dataloaders=False,
        algorithms=components.build_algorithms(recipe),
        callbacks=callbacks,
        loggers=[reporter.monitors, *components.build_loggers(recipe, start.folder)],
        progress_bar=recipe.progress_bar,
        python_log_level=recipe.python_log_level,
        run_name=recipe.run_name,
        seed=recipe.seed,
        device=plan.hardware.composer_device,
        precision=plan.hardware.precision,
    )
    _restore_clock(plan, trainer.state)
    return trainer


def _objective(plan: Plan) -> MaskedLM:
    recipe, config = plan.recipe, plan.config
    reproducibility.seed_all(recipe.seed)
    model = build_model(recipe, config, plan.start, plan.hardware.precision)
    if plan.start.checkpoint:
        load_weights(model, plan.start.checkpoint, plan.tokenizer.size)
        plan.start.checkpoint.weights.clear()  # The plan lives as long as the run.
    parameters = sum(parameter.numel() for parameter in model.parameters())
    say(f"model: {recipe.model.name}, {config.num_hidden_layers} x {config.hidden_size}, {parameters:,} parameters")
    alibi, length = recipe.algorithms.alibi, plan.train_loader.dataset.max_seq_len
    training_length = max(round(length * alibi.train_sequence_length_scaling), 1) if alibi else None
    objective = MaskedLM(model, plan.tokenizer.pad_id, recipe.train_loader.pin_memory, training_length)
    return objective.to(plan.hardware.device)


def _microbatches(plan: Plan, objective: MaskedLM) -> tuple[int, int]:
    """For training and for evaluation."""
    recipe, ranks = plan.recipe, dist.get_world_size()

    def settle(asked: int | str, loader: BatchLoader, most: int | None = None) -> tuple[int, str]:
        rows = -(-loader.batching.batch_size // ranks)
        if isinstance(asked, int):
            return min(asked, rows), "as asked" if asked <= rows else f"{asked} was asked, but a rank has only {rows}"
        dataset = loader.dataset
        batch_of = partial(
            worst_case, length=dataset.max_seq_len, mask_rate=dataset.mask_rate, token=plan.tokenizer.mask_id
        )
        return settle_microbatch(objective, plan.hardware, min(most or rows, rows), batch_of)

    # Dropout is drawn a microbatch at a time, so only the same size repeats an interrupted run exactly.
    record = plan.start.checkpoint.record if plan.start.restarted and plan.start.checkpoint else None
    same_batch = record and record.recipe["global_train_batch_size"] == recipe.global_train_batch_size
    earlier = record.microbatch_size if record and same_batch and record.ranks == ranks else None
    was_auto = record is not None and record.recipe["device_train_microbatch_size"] == "auto"
    size, reason = settle(recipe.device_train_microbatch_size, plan.train_loader, earlier if was_auto else None)
    rows = recipe.global_train_batch_size // ranks
    say(f"microbatch: {size} of each rank's {rows} sequences a step ({reason})")
    if record and size != earlier:
        notice("The microbatch or rank count has changed, so dropout will differ from an uninterrupted run's.")
    if plan.eval_loader is None:
        return size, size
    is_longer = plan.eval_loader.dataset.max_seq_len > plan.train_loader.dataset.max_seq_len
    if recipe.device_eval_batch_size == "auto" and not is_longer:
        return size, size
    return size, settle(recipe.device_eval_batch_size, plan.eval_loader)[0]


def _evaluator(plan: Plan, microbatch: int) -> Evaluator | None:
    if plan.eval_loader is None:
        return None
    due = every(plan.recipe.eval_interval, plan.timeline)
    return Evaluator(
        label="eval",
        dataloader=data_spec(plan.eval_loader),
        eval_interval=lambda state, event: event == Event.BATCH_END and due(state),
        device_eval_microbatch_size=microbatch,
    )


def _record(plan: Plan, microbatch: int) -> Record:
    config = json.loads(plan.config.to_json_string(use_diff=False))
    config.pop("attention_backend", None)  # A matter of this machine, not of the model.
    return Record(
        recipe=to_plain(plan.recipe),
        model_config=config,
        tokenizer_name=plan.tokenizer.name,
        tokenizer_files=plan.tokenizer.to_files(),
        data_fingerprint=plan.train_loader.dataset.fingerprint,
        microbatch_size=microbatch,
        ranks=dist.get_world_size(),
        phase=plan.start.phase,
        origins=list(plan.start.origins),
        total_steps=plan.timeline.total_steps,
    )


def _prepare_folder(plan: Plan) -> None:
    folder = plan.start.folder
    if folder and dist.get_global_rank() == 0:
        earlier = folder.read_text(METRICS) if plan.start.restarted else ""
        folder.write_text(METRICS, lines_up_to(earlier, plan.timeline.start.step))
        effective = copy.deepcopy(plan.recipe)  # A checkpoint's sizes may have taken the place of the recipe's.
        for name, value in to_plain(effective.model.model_config).items():
            if value is not None:
                setattr(effective.model.model_config, name, getattr(plan.config, name))
        folder.write_text(RECIPE, to_yaml(effective))


def _restore_clock(plan: Plan, state: Any) -> None:
    checkpoint = plan.start.checkpoint
    if checkpoint is None:
        return
    if plan.start.mode == "resume":
        state.timestamp.load_state_dict({**state.timestamp.state_dict(), **checkpoint.timestamp})
        if plan.train_loader.cursor.offset == 0 and state.timestamp.batch_in_epoch > 0:
            state.timestamp = state.timestamp.to_next_epoch()
        if scale := next(iter(checkpoint.state.get("scaler", {}).values()), None):
            state.scaler.load_state_dict(scale)
    checkpoint.state.pop("optimizers", None)
