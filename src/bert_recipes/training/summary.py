"""The lines that tell what a plan will do: its device and data, what it keeps of a checkpoint, and its steps."""

from bert_recipes.checkpoints.folder import lasting_name, step_of
from bert_recipes.checkpoints.record import Record
from bert_recipes.console import notice, say, show
from bert_recipes.data.batch import AssumedCorpus
from bert_recipes.data.mixture import steps_of_changes
from bert_recipes.training.hardware.device import describe_hardware
from bert_recipes.training.mixing import describe_mix
from bert_recipes.training.optimizer import width_scale
from bert_recipes.training.plan import Plan
from bert_recipes.training.start import Start, changed_keys, keeps_data_position


def describe(plan: Plan) -> None:
    describe_hardware(plan.hardware)
    show(plan.messages)
    if plan.timeline.has_steps:
        _describe_source(plan)
        _describe_new_length(plan)
        _describe_steps(plan)
        describe_mix(plan)
        _describe_stages(plan)
        _describe_folder(plan)


def describe_end(plan: Plan) -> None:
    """Says why a run had no step left."""
    start, timeline = plan.start, plan.timeline
    where = f"at step {timeline.start.step:,}: {start.checkpoint and start.checkpoint.path}"
    changed = changed_keys(plan.recipe, start.checkpoint) if start.checkpoint else {}
    if any(key.startswith("probes.") and new is not None for key, (_, new) in changed.items()):
        notice("Probes run during training, and no step is left. To score this model, use `bert-recipes evaluate`.")
    if timeline.ended_at is not None:
        say(f"A callback has already ended the run, {where}. To go on, change or remove that callback.")
    elif timeline.total_steps <= timeline.start.step:
        say(f"The run is already finished, {where}")
    else:
        say(f"The run has already reached stop_at, {where}. Leave out stop_at to go on.")


def _describe_source(plan: Plan) -> None:
    recipe, start = plan.recipe, plan.start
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
        elif checkpoint.record and checkpoint.record.data_fingerprint == plan.train_loader.dataset.fingerprint:
            notice(
                "The data is read from its start, in the order that the checkpoint saw. Another seed gives a new one."
            )


def _describe_new_length(plan: Plan) -> None:
    """Says how the rate goes on in a cooldown, and in a run that has just been made longer."""
    start, timeline, transition = plan.start, plan.timeline, plan.schedule.transition
    record, step = start.resumed.record if start.resumed else None, timeline.start.step
    if transition.is_cooldown:
        return say(f"cooldown: the rate falls over steps {transition.step + 1:,} to {timeline.total_steps:,}")
    if record is None or not (start.superseded or timeline.total_steps > record.total_steps):
        return say(f"schedule: the rate {_ramp(plan)}") if transition.steps and transition.step == step else None
    if start.superseded:
        say("longer run: it goes on from its last checkpoint before the decay")
    elif transition.steps and transition.step == step:
        say(f"longer run: {_why_not_before_decay(start, record)}, so the rate {_ramp(plan)}")
    else:
        say("longer run: its rate has not decayed yet, so it goes on from where it is")
    kept = start.superseded or (start.checkpoint if start.restarted and record.is_finished else None)
    if kept and start.folder:
        say(f"  the model of step {kept.step:,} stays in {start.folder.location}/{lasting_name(kept)}")
    return None


def _why_not_before_decay(start: Start, record: Record) -> str:
    if record.decay_step is None:
        return "its schedule has no stable stage to go back to"
    if start.folder is None or not start.restarted:
        return "it goes on from load_path"
    if start.checkpoint and start.checkpoint.step <= record.decay_step:
        return "its warm-up grows with it"
    if any(step_of(name) <= record.decay_step for name in start.folder.checkpoints()):
        return "it does not go back to its checkpoint before the decay, which would repeat many steps"
    return "its last checkpoint before the decay is gone"


def _ramp(plan: Plan) -> str:
    transition = plan.schedule.transition
    rises = plan.schedule.share_after(plan.timeline.at(transition.step + transition.steps)) > transition.share
    how = "warms up again" if rises else "moves to the new schedule"
    return f"{how} from {transition.share:.0%} of its peak" + (
        "" if plan.awaits_timing else f", over {transition.steps:,} steps"
    )


def _describe_steps(plan: Plan) -> None:
    recipe, timeline, schedule = plan.recipe, plan.timeline, plan.schedule
    if plan.awaits_timing:
        return say("steps: as many as fit into max_duration")
    is_known = not isinstance(plan.train_loader.dataset, AssumedCorpus)
    first, last, total = timeline.start.step + 1, timeline.last_step, timeline.total_steps
    scale = width_scale(recipe, plan.config.hidden_size)
    passes = float(timeline.at(last).epochs - timeline.start.epochs)
    unit = "epochs" if steps_of_changes(plan.train_loader.mixture) else "passes over the data"
    say(
        f"steps: {last - first + 1:,} steps will follow ({first:,} to {last:,} of {total:,}), "
        f"{f'{passes:.3g}' if is_known else 'an unknown number of'} {unit}; "
        f"learning rate {scale * schedule.learning_rate(first):.3g} now, {scale * recipe.optimizer.lr:.3g} at its peak"
    )
    warmup = timeline.absolute(schedule.warmup)
    if not timeline.cooldown_end and warmup.value > timeline.at(total).value(warmup.unit):
        notice(f"scheduler.t_warmup={schedule.warmup} outlasts the run, so the peak rate is never reached.")


def _describe_stages(plan: Plan) -> None:
    curriculum, first, stages = plan.curriculum, plan.timeline.start.step + 1, []
    if first <= curriculum.causal_steps:
        stages.append(f"causal stage: up to step {curriculum.causal_steps:,}, whose evaluations say little")
    if rates := curriculum.mask_rates:
        stages.append(f"masking: from {rates[0]:.0%} to {rates[1]:.0%}")
    if first <= (sampled := curriculum.sampled_softmax_steps):
        stages.append(f"sampled softmax: up to step {min(sampled, plan.timeline.total_steps):,}")
    if stages and not plan.awaits_timing:
        say("; ".join(stages))


def _describe_folder(plan: Plan) -> None:
    recipe, start = plan.recipe, plan.start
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
