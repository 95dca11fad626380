"""Works out the mixture of a run whose checkpoint has only a fingerprint of its data, as those of format 5 do."""

import contextlib
import itertools
from dataclasses import replace
from typing import Any

from bert_recipes.data.dataset import MaskedDataset
from bert_recipes.data.locate import Located
from bert_recipes.data.mixture import KnownStream, Mixture, Period
from bert_recipes.data.options import MAIN, Stream, Weighting
from bert_recipes.data.shares import epoch_shares, weights
from bert_recipes.errors import UserError
from bert_recipes.options import key_fields

_MOST_TRIES = 10_000


def _candidates(data: MaskedDataset, name: str, stream: Stream) -> list[tuple[KnownStream, Located]]:
    """Returns what a stream of the stored recipe may be: its namesake, another stream, or what is at its old place."""
    opened = [*zip(data.streams, data.located, strict=True)]
    if namesakes := [pair for pair in opened if pair[0].name == name]:
        return namesakes
    with contextlib.suppress(UserError):
        alone = replace(data.config, streams={name: replace(stream, proportion=None, repeat=None, samples=None)})
        old = MaskedDataset(replace(alone, cache_limit=None), data.tokenizer, 0)
        opened.insert(0, (old.streams[0], old.located[0]))
    return opened


def recover_mixture(data: MaskedDataset, stored: dict[str, Any], fingerprint: str) -> Mixture | None:
    """Returns the mixture that gives this fingerprint, if there is one. `stored` is the dataset of the run's recipe."""
    streams = {
        name: Stream(**{key: values.get(key) for key in key_fields(Stream)})
        for name, values in (stored.get("streams") or {MAIN: stored}).items()
    }
    config = replace(data.config, streams=streams, epoch_size=stored.get("epoch_size"))
    choices = itertools.product(*(_candidates(data, name, stream) for name, stream in streams.items()))
    for choice in itertools.islice(choices, _MOST_TRIES):
        known = [replace(stream, name=name) for name, (stream, _) in zip(streams, choice, strict=True)]
        sizes = {stream.name: stream.size for stream in known}
        shares = epoch_shares(config, sizes, Weighting())
        if data.fingerprint_of([located.identity for _, located in choice], shares) == fingerprint:
            wanted = weights(config, sizes, Weighting())
            period = Period(0, 0, [0] * len(known), [wanted.get(name, 0) for name in streams])
            return Mixture(data.order, known, shares, [period])
    return None
