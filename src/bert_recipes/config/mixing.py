"""What `corpora`, `mix` and `mix_phases` mean: a recipe's streams, and their weighting from phase to phase."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from bert_recipes.config.schema import PretrainingRecipe
from bert_recipes.data.options import Dataset, MixPhase, Source, Stream, Weighting, as_stream
from bert_recipes.errors import UserError, suggest
from bert_recipes.options import key_fields, with_defaults
from bert_recipes.paths import DataAbsent, check_corpus
from bert_recipes.stores import is_remote

_PLACE = ("local", "remote", "split")


def _added_streams(recipe: PretrainingRecipe) -> dict[str, Stream]:
    """Returns `corpora` as streams. They inherit how the dataset is fetched, but not where it is."""
    fetching = {key: getattr(recipe.train_loader.dataset, key) for key in key_fields(Source) if key not in _PLACE}
    streams = {}
    for name, place in (recipe.corpora or {}).items():
        if isinstance(place, str):
            place = Source(remote=place) if is_remote(place) else Source(local=place)
        if place:
            streams[name] = with_defaults(as_stream(place), split="train", **fetching)
    return streams


def _own_streams(dataset: Dataset) -> dict[str, Stream]:
    return dataset.named_streams if dataset.streams or dataset.local or dataset.remote else {}


def _stated(mix: Mapping[str, float | None] | None) -> dict[str, float]:
    return {name: share for name, share in (mix or {}).items() if share is not None}


def phases(recipe: PretrainingRecipe) -> dict[str, MixPhase]:
    return {name: phase for name, phase in (recipe.mix_phases or {}).items() if phase}


def weighting(recipe: PretrainingRecipe, begun: Iterable[MixPhase] = ()) -> Weighting:
    """Returns the weighting after these phases. Each keeps what it leaves unset."""
    mix, temperature = recipe.mix, recipe.mix_temperature
    for phase in begun:
        mix, temperature = mix if phase.mix is None else phase.mix, phase.temperature or temperature
    return Weighting(_stated(mix), temperature)


def training_data(recipe: PretrainingRecipe) -> Dataset:
    """Returns the training dataset with all its streams.

    Those that `mix` leaves out come last, so that the first steps are those of a run without them.
    """
    dataset, added = recipe.train_loader.dataset, _added_streams(recipe)
    if not (added or dataset.streams):
        return dataset
    streams = _own_streams(dataset) | added
    return replace(dataset, streams={name: streams[name] for name in (*weighting(recipe).included(streams), *streams)})


def evaluation_data(recipe: PretrainingRecipe) -> Dataset | None:
    """Returns the evaluation dataset. Unless it names other data, it has the training streams, each at its size."""
    if recipe.eval_loader is None:
        return None
    training, dataset = recipe.train_loader.dataset, recipe.eval_loader.dataset
    is_stated = dataset.streams or (dataset.local, dataset.remote) != (training.local, training.remote)
    followed = ({} if is_stated else training.streams) | _added_streams(recipe)
    if not followed:
        return dataset
    own = _own_streams(dataset) if is_stated or not training.streams else {}
    streams = {name: replace(as_stream(stream), split=dataset.split) for name, stream in followed.items()}
    return replace(dataset, streams=own | {name: stream for name, stream in streams.items() if name not in own})


def check_corpora(recipe: PretrainingRecipe) -> None:
    """Checks the folders that the run would read shards from."""
    added = _added_streams(recipe)
    for dataset in filter(None, (training_data(recipe), evaluation_data(recipe))):
        for name, stream in dataset.named_streams.items():
            try:
                check_corpus(stream.local, stream.remote)
            except DataAbsent:
                if name not in added:
                    raise
                raise DataAbsent(
                    f"corpora.{name} is {stream.remote or stream.local}, which is no folder. "
                    "Make it with `bert-recipes convert`, or correct the path."
                ) from None


def check_mixing(recipe: PretrainingRecipe) -> None:
    """Refuses a recipe without data, and keys of the mix that contradict its streams."""
    _check_streams(recipe)
    streams = training_data(recipe).named_streams
    _check_mix("mix", Weighting(_stated(recipe.mix)), streams)
    for name, phase in phases(recipe).items():
        if phase.mix is None and phase.temperature is None:
            raise UserError(f"mix_phases.{name} changes nothing. Give it a mix or a temperature.")
        _check_mix(f"mix_phases.{name}.mix", Weighting(_stated(phase.mix)), streams)
    if recipe.train_loader.dataset.sampling_method == "fixed" and phases(recipe):
        raise UserError("sampling_method=fixed repeats the first epoch, which mix_phases would change. Keep one.")


def _check_streams(recipe: PretrainingRecipe) -> None:
    own = _own_streams(recipe.train_loader.dataset)
    for name, stream in _added_streams(recipe).items():
        if name in own:
            raise UserError(f"The training data has a stream '{name}' already. Give corpora.{name} another name.")
        if name in ("True", "False"):
            raise UserError("YAML has read a name in corpora, such as no, as true or false. Put it in quotes.")
        if not (stream.local or stream.remote):
            raise UserError(f"corpora.{name} has no data. Set corpora.{name}=DIR, or to a URL.")
    for key, dataset in (("train_loader", training_data(recipe)), ("eval_loader", evaluation_data(recipe))):
        if dataset and not all(source.local or source.remote for source in dataset.sources):
            raise UserError(f"{key} has no data. Set data_local=DIR, or data_remote=URL.")


def _check_mix(key: str, mix: Weighting, streams: dict[str, Stream]) -> None:
    for name in mix.stated:
        if name not in streams:
            raise UserError(
                f"{key}.{name} names no stream. {suggest(name, streams, 'streams')} To add it, pass corpora.{name}=DIR."
            )
    if mix.rest < 0 and (others := [name for name in streams if name not in mix.stated]):
        raise UserError(
            f"The shares in {key} add up to {1 - mix.rest:g}, which leaves nothing for {', '.join(others)}. "
            "Give shares of 1, such as 0.3, or name every stream."
        )
    if not any(mix.stated.get(name) or not streams[name].is_unused for name in mix.included(streams)):
        raise UserError(f"With {key}, no stream has a share. Raise at least one.")
