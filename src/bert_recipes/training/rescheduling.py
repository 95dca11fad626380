"""The schedule of a resumed run. No change to it makes the rate jump up, and in a cooldown that only falls."""

import math
from dataclasses import replace
from fractions import Fraction

from bert_recipes.checkpoints.record import Record
from bert_recipes.config.schema import PretrainingRecipe, Recipe
from bert_recipes.config.validation import parse
from bert_recipes.errors import UserError
from bert_recipes.optim.options import Scheduler
from bert_recipes.options import TARGET, Duration, to_plain
from bert_recipes.training.schedule import Schedule, Transition
from bert_recipes.training.start import Start
from bert_recipes.training.timeline import Progress, Timeline

_WARMUP_SHARE = 0.1  # Of the steps that are left, for a second warm-up.
_COOLDOWN_SHARE = 0.2  # Of the steps so far.
_MASKED_FOR_CAUSAL = 1.0  # A cooldown takes the run to at least this many masked steps for each causal one.
_FEWEST_STEPS = 10  # Of a second warm-up or a cooldown.


def cooldown_of(recipe: Recipe, start: Start) -> range | None:
    """Returns the steps of the recipe's `cooldown`, if it has one."""
    if not (isinstance(recipe, PretrainingRecipe) and recipe.cooldown):
        return None
    checkpoint = start.resumed
    record = checkpoint.record if checkpoint else None
    stored = Transition(**record.transition) if record else Transition()
    if checkpoint is None or record is None or (start.restarted and not stored.is_cooldown):
        raise UserError("cooldown branches off an unfinished run, into a new folder. Use `bert-recipes cooldown RUN`.")
    if start.restarted:
        if recipe.cooldown not in ("auto", stored.steps):
            raise UserError(
                f"The cooldown that wrote {checkpoint.path} has {stored.steps:,} steps. Restore that, or give this one "
                "another folder."
            )
        return range(stored.step + 1, stored.step + stored.steps + 1)
    step, steps = checkpoint.step, recipe.cooldown
    if isinstance(steps, str):
        causal = min(record.causal_steps, step)
        wanted = max(_COOLDOWN_SHARE * step, _MASKED_FOR_CAUSAL * causal - (step - causal), _FEWEST_STEPS)
        steps = min(round(wanted), record.total_steps - step)
    return range(step + 1, step + steps + 1)


def schedule_of(recipe: Recipe, start: Start, timeline: Timeline) -> Schedule:
    record = start.resumed.record if start.resumed else None
    if record is None:
        return Schedule(recipe, timeline)
    stored = Transition(**record.transition)
    if cooldown := cooldown_of(recipe, start):
        transition = stored if start.restarted else _into_cooldown(recipe, record, timeline, len(cooldown))
        return Schedule(recipe, timeline, transition)
    if record.recipe["scheduler"].get("t_warmup") != to_plain(recipe.scheduler)["t_warmup"]:
        stored = replace(stored, warmup=None)
    settings = (record.recipe["max_duration"], record.recipe["scheduler"])
    is_same = settings == (str(recipe.max_duration), to_plain(recipe.scheduler)) and not stored.is_cooldown
    if is_same or not timeline.has_steps:
        return Schedule(recipe, timeline, stored)
    return Schedule(recipe, timeline, _into_new_schedule(recipe, record, timeline, stored))


def _earlier_schedule(recipe: Recipe, record: Record, timeline: Timeline) -> Schedule:
    """Returns the schedule that the checkpoint was on. A user's own class may be gone, so the recipe's stands in."""
    settings, duration = record.recipe["scheduler"], Duration.parse(record.recipe["max_duration"])
    scheduler = recipe.scheduler if settings.get(TARGET) else parse(Scheduler, settings)
    return Schedule(
        replace(recipe, scheduler=scheduler, max_duration=duration),
        replace(timeline, max_duration=duration, cooldown_end=None),
        Transition(**record.transition),
    )


def _into_cooldown(recipe: Recipe, record: Record, timeline: Timeline, steps: int) -> Transition:
    """Begins at the rate of the last step that was taken, or at the next one's if that is lower."""
    now, earlier = timeline.start, _earlier_schedule(recipe, record, timeline)
    batch = record.recipe["global_train_batch_size"]
    epochs = now.epochs * Fraction(now.step - 1, now.step)
    before = Progress(now.step - 1, max(now.samples - batch, 0), max(now.slots - batch * record.length, 0), epochs)
    share = min(earlier.share_after(before), earlier.share_after(now))
    if not share:
        raise UserError(
            f"At step {now.step:,}, the run's learning rate is 0, so nothing can cool down. Train on first."
        )
    return Transition(now.step, share, steps, is_cooldown=True)


def _into_new_schedule(recipe: Recipe, record: Record, timeline: Timeline, stored: Transition) -> Transition:
    now, earlier = timeline.start, _earlier_schedule(recipe, record, timeline)
    is_longer = timeline.total_steps > record.total_steps
    warmup = stored.warmup
    if is_longer and earlier.warmup.unit == "dur" and earlier.warmup == recipe.scheduler.t_warmup:
        whole = Duration.parse(record.recipe["max_duration"])
        length = earlier.warmup.value * whole.value
        warmup = (str(length), whole.unit) if now.value(whole.unit) >= length else None
    plain = Transition(warmup=warmup)
    new = Schedule(recipe, timeline, plain)
    had, gets = earlier.share_after(now), new.share_after(now)
    if math.isclose(had, gets) or (gets < had and not is_longer):  # Otherwise, it may drop.
        return plain
    left = timeline.total_steps - now.step
    steps = min(max(round(_WARMUP_SHARE * left), _FEWEST_STEPS), math.ceil(left / 2))
    return replace(plain, step=now.step, share=had, steps=steps)


def last_step_before_decay(recipe: Recipe, start: Start, timeline: Timeline) -> int | None:
    """Returns the step that a longer run would go back to. Only pre-training with a stable stage has one."""
    settings, whole = recipe.scheduler, recipe.max_duration
    if not (isinstance(recipe, PretrainingRecipe) and isinstance(settings, Scheduler) and settings.t_decay):
        return None
    if recipe.cooldown:
        return None
    step = timeline.first_step_at(Duration(whole.value - timeline.absolute(settings.t_decay).value, whole.unit))
    if step > timeline.start.step:
        return step
    record = start.resumed.record if start.resumed else None
    return min(record.decay_step, step) if record and record.decay_step is not None else None
