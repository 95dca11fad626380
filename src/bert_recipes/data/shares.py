"""How much of the data each stream gives: by its size or its own weight, by a temperature, or as the recipe says."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bert_recipes.data.options import Dataset, Stream, Weighting

_WHOLE = 10**9
_STREAMING_SEED = 9176


def _amounts(streams: Mapping[str, Stream], sizes: Mapping[str, int]) -> dict[str, float]:
    """Returns the samples that each stream would give to an epoch by its own keys."""
    proportions = {name: stream.proportion for name, stream in streams.items() if stream.proportion is not None}
    for_one = sum(sizes[name] for name in proportions) / (math.fsum(proportions.values()) or 1)

    def amount(stream: Stream, size: int) -> float:
        if stream.proportion is not None:
            return stream.proportion * for_one
        if stream.repeat is not None:
            return int(stream.repeat * size)
        return size if stream.samples is None else stream.samples

    return {name: amount(stream, sizes[name]) for name, stream in streams.items()}


def _included(config: Dataset, weighting: Weighting) -> dict[str, Stream]:
    streams = config.named_streams
    return {name: streams[name] for name in weighting.included(streams)}


def weights(config: Dataset, sizes: Mapping[str, int], weighting: Weighting) -> dict[str, int]:
    """Returns the share of each stream that has one, in billionths. The streams' order has no part in it."""
    stated, amounts = weighting.stated, _amounts(_included(config, weighting), sizes)
    others = {name: amount for name, amount in amounts.items() if amount and name not in stated}
    largest = max(others.values(), default=1)
    flattened = {name: (amount / largest) ** (1 / (weighting.temperature or 1)) for name, amount in others.items()}
    scale = weighting.rest / (math.fsum(flattened.values()) or 1)
    shares = {name: stated.get(name, scale * flattened.get(name, 0)) for name in amounts}
    total = math.fsum(shares.values())
    return {name: round(_WHOLE * share / total) for name, share in shares.items() if share}


def divided(total: int, parts: Sequence[float]) -> list[int]:
    """Divides `total` into whole numbers, in proportion to `parts`."""
    ends = np.cumsum([0, *parts], dtype=np.float64)
    return np.diff(np.round(ends / (ends[-1] or 1) * total)).astype(np.int64).tolist()


def _divided_as_streaming_does(total: int, parts: Sequence[float]) -> list[int]:
    """The samples that rounding leaves over go to random streams. That is part of the stored order."""
    proportions = np.array(parts, np.float64)
    shares = (total * (proportions / proportions.sum())).astype(np.int64)
    shares[np.random.default_rng(_STREAMING_SEED).choice(len(parts), total - shares.sum(), replace=False)] += 1
    return shares.tolist()


def epoch_shares(config: Dataset, sizes: Mapping[str, int], weighting: Weighting) -> list[int]:
    """Returns the samples that each stream gives to an epoch."""
    streams = _included(config, weighting)
    amounts = _amounts(streams, sizes)
    total = config.epoch_size or round(math.fsum(amounts.values()))
    proportions = [stream.proportion for stream in streams.values() if stream.proportion is not None]
    if any(weighting.stated.values()) or weighting.temperature or 0 < len(proportions) < len(streams) or not total:
        wanted = weights(config, sizes, weighting)
        shares = divided(total, [wanted.get(name, 0) for name in streams])
    elif proportions or config.epoch_size:
        shares = _divided_as_streaming_does(total, proportions or [*amounts.values()])
    else:
        shares = [*map(int, amounts.values())]
    by_name = dict(zip(streams, shares, strict=True))
    return [by_name.get(name, 0) for name in config.named_streams]
