"""Whether a start leaves any steps to take, and the lines that say what it keeps and resets."""

from bert_recipes.console import notice, say
from bert_recipes.data.batch import AssumedCorpus
from bert_recipes.errors import UserError
from bert_recipes.training.components.optimizer import width_scale
from bert_recipes.training.setup import Setup
from bert_recipes.training.start import NEW_RUN, changed_keys, keeps_data_position

# The keys that decide which weights a run ends with.
_TRAINING_KEYS = (
    "algorithms",
    "best_metric",
    "causal_until",
    "class_weights",
    "final_mlm_probability",
    "freeze",
    "global_train_batch_size",
    "max_duration",
    "mlm_span_length",
    "model.model_config",
    "optimizer",
    "random_init",
    "sampled_softmax_until",
    "scheduler",
    "seed",
    "sentence_loss",
    "task",
    "train_loader.dataset.mlm_probability",
    "train_loader.dataset.whole_word_masking",
    "train_loader.drop_last",
    "train_subset_num_batches",
)


def check_steps_left(setup: Setup) -> None:
    """Refuses a run with no step to take, unless it is the same command, run again after its end."""
    recipe, start, timeline = setup.recipe, setup.start, setup.timeline
    stop, whole = timeline.absolute(recipe.stop_at or recipe.max_duration), recipe.max_duration
    if not timeline.ended_early and timeline.at(timeline.total_steps).value(stop.unit) < stop.value:
        raise UserError(f"stop_at={recipe.stop_at} is past max_duration={whole}. Lower it, or leave it out.")
    checkpoint, step = start.checkpoint, timeline.start.step
    if checkpoint is None or timeline.last_step > step:
        return
    finished = timeline.total_steps <= step
    if not start.restarted:
        fix = "Raise max_duration, or pass load_mode=new_phase" if finished else "Leave out stop_at to go on from there"
        reached = f"max_duration={whole}" if finished else f"stop_at={recipe.stop_at}"
        raise UserError(f"{checkpoint.path} is at step {step:,}, so it has already reached {reached}. {fix}.")
    if changed := [key for key in changed_keys(recipe, checkpoint) if key.startswith(_TRAINING_KEYS)]:
        raise UserError(
            f"The run that wrote {checkpoint.path} has no step left, so the change to {', '.join(changed)} would "
            f"have no effect. To train on, raise {'max_duration' if finished else 'stop_at'}. {NEW_RUN}"
        )


def describe_end(setup: Setup) -> None:
    """Says why a run had no step left."""
    start, timeline = setup.start, setup.timeline
    where = f"at step {timeline.start.step:,}: {start.checkpoint and start.checkpoint.path}"
    changed = changed_keys(setup.recipe, start.checkpoint) if start.checkpoint else {}
    if any(key.startswith("probes.") and new is not None for key, (_, new) in changed.items()):
        notice("Probes run during training, and no step is left. To score this model, use `bert-recipes evaluate`.")
    if timeline.ended_early:
        say(f"A callback has already ended the run, {where}. To go on, change or remove that callback.")
    elif timeline.total_steps <= timeline.start.step:
        say(f"The run is already finished, {where}")
    else:
        say(f"The run has already reached stop_at, {where}. Leave out stop_at to go on.")


def describe_start(setup: Setup) -> None:
    _describe_source(setup)
    _describe_steps(setup)
    _describe_folder(setup)


def _describe_source(setup: Setup) -> None:
    recipe, start = setup.recipe, setup.start
    checkpoint = start.checkpoint
    if checkpoint is None:
        say(f"start: from {recipe.model.pretrained_model_name if recipe.model.use_pretrained else 'random weights'}")
    elif recipe.discards_weights and not start.restarted:
        say(f"start: from random weights, with the architecture of {checkpoint.path}")
    else:
        keeps = {
            "weights": True,
            "optimizer moments": start.mode != "weights",
            "clock": start.mode == "resume",
            "place in the schedule": start.mode == "resume",
            "data position": keeps_data_position(recipe, start),
        }
        say(f"start: {start.mode} from {checkpoint.path} (step {checkpoint.step:,})")
        say(f"  kept: {', '.join(part for part, kept in keeps.items() if kept)}")
        say(f"  reset: {', '.join(part for part, kept in keeps.items() if not kept) or 'nothing'}")
        if start.mode == "resume":
            for key, (old, new) in changed_keys(recipe, checkpoint).items():
                say(f"  changed: {key} from {old} to {new}")
        elif checkpoint.record and checkpoint.record.data_fingerprint == setup.train_loader.dataset.fingerprint:
            notice(
                "The data is read from its start, in the order that the checkpoint saw. Another seed gives a new one."
            )


def _describe_steps(setup: Setup) -> None:
    recipe, timeline, schedule = setup.recipe, setup.timeline, setup.schedule
    if timeline.awaits_clock:
        return say("steps: as many as fit into max_duration")
    is_known = not isinstance(setup.train_loader.dataset, AssumedCorpus)
    first, last, total = timeline.start.step + 1, timeline.last_step, timeline.total_steps
    scale = width_scale(recipe, setup.config.hidden_size)
    passes = float(timeline.at(last).epochs - timeline.start.epochs)
    say(
        f"steps: {last - first + 1:,} steps will follow ({first:,} to {last:,} of {total:,}), "
        f"{f'{passes:.3g}' if is_known else 'an unknown number of'} passes over the data; "
        f"learning rate {scale * schedule.learning_rate(first):.3g} now, {scale * recipe.optimizer.lr:.3g} at its peak"
    )
    if first <= setup.curriculum.causal_steps:
        say(f"causal stage: up to step {setup.curriculum.causal_steps:,}, whose evaluations say little of the model")
    if rates := setup.curriculum.mask_rates:
        say(f"masking: from {rates[0]:.0%} (mlm_probability) to {rates[1]:.0%} (final_mlm_probability)")
    if first <= (sampled := setup.curriculum.sampled_softmax_steps):
        say(f"sampled softmax: up to step {min(sampled, total):,}; evaluations score all tokens")
    warmup = timeline.absolute(schedule.warmup)
    if warmup.value > timeline.at(total).value(warmup.unit):
        notice(f"scheduler.t_warmup={schedule.warmup} outlasts the run, so the peak rate is never reached.")


def _describe_folder(setup: Setup) -> None:
    recipe, start = setup.recipe, setup.start
    if start.folder is None:
        notice("save_folder is empty, so nothing will be saved and the run cannot be resumed.")
        return
    moved = start.folder.location != str(recipe.save_folder).rstrip("/")
    say(f"saving to: {start.folder.location}" + (f", as {recipe.save_folder} holds an earlier run" if moved else ""))
    if (store := start.folder.storage).is_remote and (keep := recipe.save_num_checkpoints_to_keep) > 0:
        if store.can_delete:
            notice(f"Unlike stock Composer, this keeps only the newest {keep} checkpoints in the store too.")
        else:
            notice("save_num_checkpoints_to_keep has no effect in this kind of store, which keeps all.")
