"""What a run writes about itself before its first step, and what it takes over from its earlier attempts."""

import dataclasses
import json
import uuid

import torch

from bert_recipes import distributed
from bert_recipes.checkpoints.folder import RunFolder, file_name, kept_log_name, lasting_name, step_of
from bert_recipes.checkpoints.record import Record
from bert_recipes.checkpoints.sources import Phase, phases_before, phases_of_source
from bert_recipes.config.load import to_yaml
from bert_recipes.config.schema import FinetuningRecipe
from bert_recipes.config.validation import parse
from bert_recipes.console import notice
from bert_recipes.durable import current_mirror
from bert_recipes.encoders.options import ModelConfig
from bert_recipes.encoders.versions import in_common_keys
from bert_recipes.options import to_plain, updated
from bert_recipes.runlog import METRICS, RECIPE, last_evaluation, lines_up_to
from bert_recipes.training import fingerprint
from bert_recipes.training.callbacks.health import Health
from bert_recipes.training.callbacks.saving import Retention
from bert_recipes.training.objective import Objective
from bert_recipes.training.plan import Plan
from bert_recipes.training.start import changed_keys
from bert_recipes.training.unknown_tokens import unknown_share


def _history(plan: Plan) -> list[Phase]:
    recipe, start = plan.recipe, plan.start
    if start.checkpoint and (start.restarted or not recipe.discards_weights):
        return phases_before(start.checkpoint, start.mode, recipe.training_length)
    if recipe.model.use_pretrained:
        return phases_of_source(str(recipe.model.pretrained_model_name), vars(plan.config))
    return []


def new_record(plan: Plan, objective: Objective, microbatch: int) -> Record:
    """Returns the part of the checkpoints' record that does not change from step to step."""
    config = json.loads(plan.config.to_json_string(use_diff=False))
    config.pop("attention_backend", None)  # It depends on this machine, and not on the model.
    earlier = plan.start.own_record
    threads = torch.get_num_threads()
    if earlier and earlier.threads != threads and plan.hardware.device.type == "cpu":
        notice(f"The run had {earlier.threads} thread(s) a rank and now has {threads}, so the resume is not exact.")
    return Record(
        recipe=to_plain(plan.recipe),
        model_config=config,
        tokenizer_name=plan.tokenizer.name,
        tokenizer_files=plan.tokenizer.to_files(),
        data_fingerprint=plan.train_loader.dataset.fingerprint,
        microbatch_size=microbatch,
        ranks=distributed.world_size(),
        phase=plan.start.phase,
        origins=list(plan.start.origins),
        total_steps=plan.timeline.total_steps,
        # A run that goes back gets a new one, as wandb takes no step twice.
        run_id=earlier.run_id if earlier and not plan.start.superseded else uuid.uuid4().hex[:16],
        threads=threads,
        is_finetuning=isinstance(plan.recipe, FinetuningRecipe),
        length=plan.recipe.training_length,
        precision=plan.hardware.precision,
        exported_extras=list(objective.exported),
        causal_steps=plan.curriculum.causal_steps,
        time_budget=str(plan.time_budget) if plan.time_budget else None,
        chosen_keys=sorted(plan.recipe.chosen),
        frozen_steps=plan.frozen_steps,
        has_frozen=plan.recipe.freeze is not None,
        history=_history(plan),
        mixture=plan.train_loader.mixture,
        fingerprint=fingerprint.parts(plan),
        seen_rows=plan.task.seen_rows(),
        private_keys=sorted(plan.recipe.private_keys),
        unknown_share=unknown_share(plan),
        decay_step=plan.decay_step,
        transition=dataclasses.asdict(plan.schedule.transition),
    )


def retention_of(plan: Plan) -> Retention | None:
    folder, earlier = plan.start.folder, plan.start.own_record
    keep = plan.recipe.save_num_checkpoints_to_keep
    if folder is None:
        return None
    if earlier is None or plan.start.checkpoint is None:
        return Retention(folder, keep, plan.decay_step)
    written = [name for name in folder.checkpoints() if name in earlier.checkpoints]
    finished = [lasting_name(plan.start.checkpoint)] if earlier.is_finished else []
    return Retention(folder, keep, plan.decay_step, written, [*dict.fromkeys([*earlier.spared, *finished])])


def later_checkpoints(plan: Plan) -> list[str]:
    """Returns the checkpoints that a longer run goes back behind."""
    start = plan.start
    names = start.folder.checkpoints() if start.folder and start.superseded else []
    return [name for name in names if step_of(name) > plan.timeline.start.step]


def replaced_checkpoints(plan: Plan, folder: RunFolder) -> list[str]:
    """Returns what goes once the first new checkpoint is safe: an overwritten run, or what a longer one would prune."""
    start = plan.start
    if not start.restarted:
        return sorted((name for name in folder.storage.names() if step_of(name) >= 0), key=step_of)
    newest = start.superseded
    if not (newest and newest.record and plan.recipe.save_num_checkpoints_to_keep > 0):
        return []
    prunable = {*newest.record.checkpoints} - {*newest.record.spared, lasting_name(newest)}
    return [name for name in later_checkpoints(plan) if name in prunable]


def keep_shorter_run(plan: Plan, folder: RunFolder) -> None:
    """Copies the model and the log that a longer run would replace. If that never saved a step, the log is put back."""
    start = plan.start
    if not (start.restarted and (newest := start.superseded or start.checkpoint)):
        return
    stays = start.superseded or (plan.timeline.has_steps and newest.record and newest.record.is_finished)
    if stays and lasting_name(newest) != file_name(newest):
        folder.copy_in(newest.path, lasting_name(newest))
    name = kept_log_name(newest)
    kept = folder.read_text(name)
    if start.superseded and not kept:
        folder.write_text(name, folder.read_text(METRICS))
    elif kept and not start.superseded:
        folder.write_text(METRICS, kept)
        folder.clear_text(name)


def health_of(plan: Plan) -> Health:
    """Returns what is known of the run's loss so far."""
    earlier, level_keys = plan.start.own_record, plan.task.loss_level_keys
    sound_step = earlier.health["sound_step"] if earlier else 0
    if level_keys is None:
        return Health(sound_step, watches_level=False)
    if earlier is None or plan.start.checkpoint is None:
        return Health()
    if any(key.startswith(level_keys) for key in changed_keys(plan.recipe, plan.start.checkpoint)):
        return Health(sound_step)  # The loss has another level now.
    return Health(**earlier.health)


def repeats_evaluation(plan: Plan) -> bool:
    """Returns whether the resumed step's evaluation has to run again, for the sake of the added components.

    Their states were saved before it.
    """
    checkpoint = plan.start.resumed
    record = checkpoint.record if checkpoint else None
    return bool(plan.timeline.has_steps and plan.eval_loader and record and record.evaluation_due and record.components)


def evaluates_first(plan: Plan) -> bool:
    """An evaluation before the first step shows what loaded weights score, or makes up for an interrupted one."""
    start = plan.start
    if plan.eval_loader is None:
        return False
    if repeats_evaluation(plan):
        return True
    if plan.schedule.transition.is_cooldown and not start.restarted:
        return False
    if not (start.restarted and start.folder):
        return plan.task.evaluates_loaded_weights and bool(start.checkpoint or plan.recipe.model.use_pretrained)
    is_owed = False
    if distributed.rank() == 0 and start.own_record and start.own_record.evaluation_due:
        step = plan.timeline.start.step
        is_owed = last_evaluation(start.folder.read_text(METRICS), step).get("step") != step
    return distributed.broadcast(is_owed)


def _effective_recipe(plan: Plan) -> str:
    """Returns the recipe's YAML, with a checkpoint's sizes where those have taken the place of its own."""
    recipe = plan.recipe
    stated = [name for name, value in to_plain(recipe.model.model_config).items() if value is not None]
    respelt = in_common_keys(plan.config.to_dict())  # transformers 5 keeps ModernBERT's bases under another name.
    values = {name: getattr(plan.config, name, respelt.get(name)) for name in stated}
    return to_yaml(updated(recipe, {"model.model_config": parse(ModelConfig, values)}))


def prepare_folder(plan: Plan) -> None:
    """Writes the recipe, and cuts the log back to the step that the run goes on from."""
    folder, step = plan.start.folder, plan.timeline.start.step
    if folder is None:
        return
    if distributed.rank() == 0:
        has_own_past = plan.start.restarted or plan.schedule.transition.is_cooldown  # That has a copy of its run's log.
        kept = lines_up_to(folder.read_text(METRICS) if has_own_past else "", step)
        if repeats_evaluation(plan):
            kept = [line for line in kept if line["step"] < step or "eval_loss" not in line]
        folder.write_text(METRICS, "".join(json.dumps(line) + "\n" for line in kept))
        folder.write_text(RECIPE, _effective_recipe(plan))
    distributed.barrier()
    reaches_all_nodes = folder.storage.is_remote or current_mirror()
    if not reaches_all_nodes and not all(distributed.all_gather((folder.local / RECIPE).exists())):
        notice(
            f"Some nodes do not see {folder.location}. To resume, they will need a copy of its newest checkpoint. "
            "A save_folder on a shared disk or on s3:// needs no copying."
        )
