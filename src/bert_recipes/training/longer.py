"""A pre-training run that is made longer goes back to its last checkpoint before the decay.

Up to there, the longer schedule would have had the same rate. What came after is superseded, but its model stays.
"""

from fractions import Fraction

from bert_recipes.checkpoints.folder import RunFolder, step_of
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.checkpoints.record import Record
from bert_recipes.config.schema import PretrainingRecipe
from bert_recipes.options import Duration
from bert_recipes.training.timeline import Progress

# Going back repeats steps, and may repeat this many for each added one. A time budget pays for them with new steps.
_MOST_REPEATED = {"finished": Fraction(4), "decaying": Fraction(1), "time": Fraction(1, 3)}


def _added_steps(duration: Duration, checkpoint: Checkpoint, record: Record) -> Fraction:
    """Returns about how many steps a new `max_duration` adds. The data is not open yet, so this extrapolates."""
    earlier = Duration.parse(record.time_budget or record.recipe["max_duration"])
    if duration.unit == "sec":
        done = Fraction(checkpoint.timestamp["total_wct"].total_seconds())
    else:
        done = Progress.from_plain(record.progress).value(duration.unit)
    steps_a_unit = checkpoint.step / done
    if duration.unit == earlier.unit:
        return (duration.value - earlier.value) * steps_a_unit
    return duration.value * steps_a_unit - record.total_steps


def before_decay(recipe: PretrainingRecipe, folder: RunFolder, newest: Checkpoint) -> Checkpoint | None:
    """Returns the checkpoint to go back to, or None if the run goes on from `newest`."""
    record = newest.record
    if record is None or record.decay_step is None or newest.step <= record.decay_step or recipe.cooldown:
        return None
    if (added := _added_steps(recipe.max_duration, newest, record)) <= 0:
        return None
    kind = "time" if recipe.max_duration.unit == "sec" else "finished" if record.is_finished else "decaying"
    for name in reversed(folder.checkpoints()):
        is_worth_it = newest.step - step_of(name) <= _MOST_REPEATED[kind] * added
        is_candidate = step_of(name) <= record.decay_step and name in record.checkpoints and is_worth_it
        if is_candidate and (found := folder.open(name)):
            found.timestamp["total_wct"] = newest.timestamp["total_wct"]  # The superseded steps have taken their time.
            return found
    return None
