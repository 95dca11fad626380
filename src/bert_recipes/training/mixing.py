"""Changes of the data within a run: which streams a resume takes up again, and the steps at which their shares change.

`resume_data` and `schedule_mix` are called while a run is resolved. `data/mixture.py` has what they store.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import TYPE_CHECKING

from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.config.mixing import phases, weighting
from bert_recipes.config.schema import PretrainingRecipe, Recipe
from bert_recipes.console import notice, say
from bert_recipes.data.batch import Samples
from bert_recipes.data.loader import BatchLoader
from bert_recipes.data.mixture import KnownStream, Mixture, describe_shares, mixes_up_to
from bert_recipes.data.order import ChangingMix, Turn
from bert_recipes.errors import UserError
from bert_recipes.training.plan import Plan
from bert_recipes.training.start import NEW_RUN, Start, changed_keys, keeps_data_position
from bert_recipes.training.timeline import Timeline

if TYPE_CHECKING:
    from bert_recipes.data.dataset import MaskedDataset


def _shards(recipe: Recipe, samples: Samples) -> "MaskedDataset | None":
    if not isinstance(recipe, PretrainingRecipe):  # Fine-tuning does not import Streaming.
        return None
    from bert_recipes.data.dataset import MaskedDataset

    return samples if isinstance(samples, MaskedDataset) else None


def _other_data(recipe: Recipe, checkpoint: Checkpoint, advice: str = "") -> UserError:
    keys = [key for key in changed_keys(recipe, checkpoint) if key.startswith(("train_loader.dataset.", "seed"))]
    return UserError(
        f"The training data or its order is not what {checkpoint.path} was trained on"
        f"{' (changed: ' + ', '.join(keys) + ')' if keys else ''}, so it cannot be resumed. {advice}Restore that, or "
        f"go on from its weights with load_path={checkpoint.path} load_mode=new_phase. {NEW_RUN}"
    )


def _places(known: Sequence[KnownStream], opened: Sequence[KnownStream]) -> list[int | None]:
    """Returns where each of a run's streams is among the opened ones. One may have been renamed, or be gone."""
    places = [opened.index(stream) if stream in opened else None for stream in known]
    for number, stream in enumerate(known):
        if places[number] is None:
            alike = (place for place, other in enumerate(opened) if other.identity == stream.identity)
            places[number] = next((place for place in alike if place not in places), None)
    return places


def resume_data(recipe: Recipe, start: Start, samples: Samples) -> None:
    """Gives a resumed run's dataset what has been read so far, or refuses data that cannot go on from there."""
    checkpoint, data = start.resumed, _shards(recipe, samples)
    if not (checkpoint and checkpoint.record and keeps_data_position(recipe, start)):
        return
    record = checkpoint.record
    if data is None:
        if record.data_fingerprint != samples.fingerprint:
            raise _other_data(recipe, checkpoint)
        return
    from bert_recipes.data.unrecorded import recover_mixture

    to_add = "To train on another corpus, add it under a new name, as in corpora.NAME=DIR mix.NAME=0.5. "
    if record.mixture:
        stored = Mixture.from_plain(record.mixture)
    elif recovered := recover_mixture(data, record.recipe["train_loader"]["dataset"], record.data_fingerprint):
        stored = recovered
    else:
        raise _other_data(recipe, checkpoint, "Its streams must be unchanged, and at hand even to be left out. ")
    if stored.order != data.order:
        raise _other_data(recipe, checkpoint)
    known = stored.up_to(checkpoint.step).streams
    identities = {stream.name: stream.identity for stream in data.streams}
    if replaced := [stream.name for stream in known if identities.get(stream.name, stream.identity) != stream.identity]:
        raise _other_data(recipe, checkpoint, f"The stream '{replaced[0]}' now has other content. {to_add}")
    if all(place is None for place in _places(known, data.streams)):
        raise _other_data(recipe, checkpoint, f"None of its streams is left. {to_add}")
    if data.config.epoch_size not in (None, sum(stored.epoch_shares)):
        raise _other_data(recipe, checkpoint, f"An epoch keeps its {sum(stored.epoch_shares):,} samples. ")
    data.resume(stored)


def _phase_steps(recipe: PretrainingRecipe, start: Start, timeline: Timeline) -> dict[str, int]:
    """Returns the steps before each phase, in order. One that has begun stays where it is if the run is made longer."""
    record = start.resumed.record if start.resumed else None
    earlier = Mixture.from_plain(record.mixture).up_to(timeline.start.step).phases if record and record.mixture else {}
    starts = {name: phase.start for name, phase in phases(recipe).items()}
    begun = {name: step for name, (stated, step) in earlier.items() if str(starts.get(name)) == stated}

    def place(name: str) -> tuple[int, Fraction]:
        step, point = timeline.first_step_at(starts[name]), timeline.absolute(starts[name])
        return step, point.value / timeline.at(step).value(point.unit)  # Several may be overdue.

    return begun | {name: place(name)[0] for name in sorted((name for name in starts if name not in begun), key=place)}


def _check_takes_effect(recipe: PretrainingRecipe, checkpoint: Checkpoint, begun: Sequence[str]) -> None:
    """Refuses a change to `mix` or `mix_temperature` that a phase has already overruled."""
    changed = [key for key, (_, new) in changed_keys(recipe, checkpoint).items() if new is not None]
    for top, own in (("mix", "mix"), ("mix_temperature", "temperature")):
        ruling = [f"mix_phases.{name}" for name in begun if getattr(phases(recipe)[name], own) is not None]
        keys = [key for key in changed if key.partition(".")[0] == top]
        if keys and ruling and not any(key.startswith(f"{ruling[-1]}.") for key in changed):
            raise UserError(
                f"{keys[0]} would have no effect, as {ruling[-1]} has begun. "
                f"Set {ruling[-1]}.{own}{keys[0].removeprefix(top)}, or pass mix_phases=null."
            )


def _changed(mixture: Mixture, data: "MaskedDataset", wanted: dict[str, int], timeline: Timeline, step: int) -> Mixture:
    """Returns the mixture with these weights after `step`. Streams that are new to it come after its own."""
    places = _places(mixture.streams, data.streams)
    added = [place for place, stream in enumerate(data.streams) if place not in places and wanted.get(stream.name)]
    known = [old if new is None else data.streams[new] for old, new in zip(mixture.streams, places, strict=True)]
    weights = [0 if place is None else wanted.get(data.streams[place].name, 0) for place in (*places, *added)]
    progress = timeline.at(step)
    mixture = replace(mixture, streams=[*known, *(data.streams[place] for place in added)])
    return mixture.changed(step, progress.samples, progress.cursor, weights)


def _follow(data: "MaskedDataset", mixture: Mixture, timeline: Timeline) -> None:
    """Makes the dataset's order that of the mixture, from the run's next step on."""
    turns = []
    for period in mixture.periods[1:]:
        progress = timeline.at(max(period.step, timeline.start.step))
        turns.append(Turn(progress.cursor, progress.samples - period.samples, period.positions, period.weights))
    places = _places(mixture.streams, data.streams)
    orders = data.renumber(places, [stream.size for stream in mixture.streams])
    data.mix = ChangingMix(orders, data.mix, places, mixture.epoch_shares, turns, timeline.batching)


def schedule_mix(recipe: Recipe, start: Start, loader: BatchLoader, timeline: Timeline) -> None:
    """Settles the streams' shares at each step that is to come, and sets the loader to them."""
    data, first = _shards(recipe, loader.dataset), timeline.start.step
    if data is None or not isinstance(recipe, PretrainingRecipe):
        return
    steps = _phase_steps(recipe, start, timeline)
    mixture = data.stored.up_to(first) if data.stored else data.first_mixture(first)

    def wanted(step: int) -> dict[str, int]:
        return data.weights(weighting(recipe, (phases(recipe)[name] for name in steps if steps[name] < step)))

    if timeline.has_steps and start.resumed:
        _check_takes_effect(recipe, start.resumed, [name for name in steps if steps[name] <= first])
    is_changed = _changed(mixture, data, wanted(first), timeline, first).periods != mixture.periods
    if is_changed and data.stored and not timeline.has_steps:
        raise UserError(
            f"The run has no step left after step {first:,}, so the change to its streams would have no effect. "
            f"To train on, raise {'max_duration' if timeline.total_steps <= first else 'stop_at'}. {NEW_RUN}"
        )
    for step in sorted({first, *steps.values()}):
        if first <= step < timeline.total_steps:
            mixture = _changed(mixture, data, wanted(step + 1), timeline, step)
    if len(mixture.periods) > 1 and data.config.sampling_method == "fixed":
        raise UserError(f"sampling_method=fixed repeats the first epoch, so the mix cannot change. {NEW_RUN}")
    _follow(data, mixture, timeline)
    begins = {name: (str(phases(recipe)[name].start), step) for name, step in steps.items()}
    loader.mixture = replace(mixture, phases=begins).to_plain()


def passes_by_stream(plan: Plan) -> dict[str, float]:
    """Returns how often each stream of a mix will have been read by the run's end. Without a mix, it is empty."""
    if not mixes_up_to(plan.train_loader.mixture):
        return {}
    mixture, end = Mixture.from_plain(plan.train_loader.mixture), plan.timeline.at(plan.timeline.total_steps)
    positions = mixture.positions(end.samples, end.cursor)
    return {stream.name: read / stream.size for stream, read in zip(mixture.streams, positions, strict=True)}


def describe_mix(plan: Plan) -> None:
    """Prints the streams' shares over the whole run, and what would have no effect on them."""
    recipe, timeline, stored = plan.recipe, plan.timeline, plan.train_loader.mixture
    data = _shards(recipe, plan.train_loader.dataset)
    if data is None or not isinstance(recipe, PretrainingRecipe) or plan.awaits_timing:
        return
    mixture = Mixture.from_plain(stored)
    for mix in mixes_up_to(stored):
        say(f"mix: from step {mix['first_step']:,}, {describe_shares(mix['shares'])}")
    if data.config.sampling_method != "fixed" and (passes := passes_by_stream(plan)):
        say(f"  passes by the end: {', '.join(f'{name} {count:.3g}' for name, count in passes.items())}")
    if len(mixture.periods) > 1 or data.mix.size != sum(data.recipe_shares):
        say(f"an epoch stays {data.mix.size:,} samples, as when the run began")
    before = mixture.up_to(timeline.start.step)
    in_use = zip(before.streams, before.periods[-1].weights, _places(before.streams, data.streams), strict=True)
    if gone := [stream.name for stream, weight, place in in_use if weight and place is None]:
        notice(f"The run goes on without {', '.join(gone)}, which the recipe and the command no longer name.")
    for name, (begin, step) in mixture.phases.items():
        if step >= timeline.total_steps and not timeline.cooldown_end:
            notice(f"mix_phases.{name} never begins, as the run is over at {begin}. Lower its start.")
    used = [phases(recipe)[name] for name in mixture.phases]
    heated = [each for count in range(len(used) + 1) if (each := weighting(recipe, used[:count])).temperature]
    if heated and all(data.weights(each) == data.weights(replace(each, temperature=None)) for each in heated):
        notice("The mix's temperature has no effect. It needs streams of different sizes that `mix` does not name.")
