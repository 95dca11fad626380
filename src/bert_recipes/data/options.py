"""A recipe's `train_loader` and `eval_loader`, and the parts of its mix."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from bert_recipes.errors import UserError
from bert_recipes.options import (
    Count,
    Length,
    MaskRate,
    Natural,
    NonNegative,
    Options,
    Positive,
    Rule,
    Seed,
    Span,
    key_fields,
    with_defaults,
)

EVAL_MASK_RATE = 0.15  # Fixed, so that validation losses compare across recipes.
MAIN = "main"  # The name of a dataset's own corpus, if it has no streams.
_ROUNDING = 1e-9


@dataclass
class Source(Options):
    """Where shards are and how they are fetched. A stream takes what it leaves unset from its dataset."""

    local: str | None = None
    """Unset, it is `data_local`."""
    remote: str | None = None
    """Unset, it is `data_remote`."""
    split: str | None = None
    """Unset, it is `train`, or `val` for evaluation. Use `.` for shards at the folder's root."""
    download_retry: Count | None = None
    """As in Streaming"""
    download_timeout: Positive | None = None
    """As in Streaming"""
    validate_hash: str | None = None
    """As in Streaming. Shards are checked against their hashes even without it."""
    keep_zip: bool | None = None
    """As in Streaming"""


@dataclass
class Stream(Source):
    proportion: NonNegative | None = None
    repeat: NonNegative | None = None
    samples: Natural | None = None

    @property
    def is_unused(self) -> bool:
        return 0 in (self.proportion, self.repeat, self.samples)


def as_stream(source: Source) -> Stream:
    """Returns a stream of these shards, with no weight."""
    return Stream(**{key: getattr(source, key) for key in key_fields(Source)})


@dataclass
class Dataset(Source):
    max_seq_len: Length | None = None
    """Unset, it is the top-level key."""
    mlm_probability: MaskRate | None = None
    """Unset, it is the top-level key, or 0.15 for evaluation."""
    whole_word_masking: bool | None = None
    """Unset, it is the top-level key, or false for evaluation."""
    shuffle: bool | None = None
    """Unset, only training shuffles."""
    shuffle_seed: Seed | None = None
    """Unset, it is `seed`."""
    shuffle_block_size: Count | None = None
    """The samples that are shuffled together, rounded down to whole shards. Unset, it is 16 shards."""
    streams: dict[str, Stream] = field(default_factory=dict)
    """Named corpora to mix. Each has `local`, `remote`, `split`, the download keys, and one of `proportion`, `repeat`
    and `samples`."""
    epoch_size: Count | None = None
    """Samples in an epoch. Unset, it is all of them."""
    sampling_method: Literal["balanced", "fixed"] = "balanced"
    """`fixed` repeats the first epoch."""
    predownload: Natural | None = None
    """How far ahead shards are downloaded, in a rank's samples. Unset, it is 100 batches."""
    cache_limit: Count | str | None = None
    """The cache's size, such as `20gb`. It needs a remote."""

    @property
    def sources(self) -> list[Source]:
        """The streams of this data set, or the data set itself if it has none."""
        return [*self.streams.values()] or [self]

    @property
    def named_streams(self) -> dict[str, Stream]:
        return self.streams or {MAIN: as_stream(self)}


@dataclass
class Loader(Options):
    dataset: Dataset = field(default_factory=Dataset)
    drop_last: bool | None = None
    """Drop an epoch's last, incomplete batch. Unset, only training does."""
    num_workers: Natural | Literal["auto"] = "auto"
    """`auto` uses none on a CPU, and up to 8 for each GPU."""
    pin_memory: bool = True
    """Use pinned memory for copies to a GPU"""
    prefetch_factor: Count = 2
    """As in PyTorch"""
    persistent_workers: bool = True
    """As in PyTorch"""
    timeout: NonNegative = 0.0
    """As in PyTorch"""


@dataclass
class MixPhase(Options):
    start: Annotated[Span, Rule("after the run's start and before its end", lambda d: d.value > 0 and str(d) != "1dur")]
    mix: dict[str, NonNegative | None] | None = None
    """It takes the place of the whole `mix` before it. Unset, that stays."""
    temperature: Positive | None = None
    """Unset, the one before it stays."""


@dataclass(frozen=True)
class Weighting:
    """A recipe's `mix` and `mix_temperature`, or a phase's."""

    stated: Mapping[str, float] = field(default_factory=dict)
    temperature: float | None = None

    @property
    def rest(self) -> float:
        """The share that is left to the streams which `stated` does not name. It is below 0 if they exceed 1."""
        rest = 1 - math.fsum(self.stated.values())
        return rest if abs(rest) > _ROUNDING else 0

    def included(self, names: Collection[str]) -> list[str]:
        """Returns the streams that it does not leave out."""
        return [name for name in names if self.stated.get(name, self.rest) > 0]


def relative_path(path: str | None, root: str | None) -> str | None:
    """Returns `path` relative to `root`, if it is inside it."""
    return Path(path).relative_to(root).as_posix() if path and root and Path(root) in Path(path).parents else None


def complete_loader(key: str, loader: Loader, **top_level: Any) -> Loader:
    """Fills in what a loader inherits, and what its streams do. `top_level` has the recipe's values for a dataset."""
    training = key == "train_loader"
    dataset = loader.dataset
    if not training:
        dataset = with_defaults(dataset, mlm_probability=EVAL_MASK_RATE, whole_word_masking=False, shuffle_seed=0)
    dataset = with_defaults(dataset, **top_level, split="train" if training else "val", shuffle=training)
    streams = {name: _complete_stream(name, stream, dataset) for name, stream in dataset.streams.items()}
    dataset = replace(dataset, streams=streams)
    _check_weights(f"{key}.dataset", dataset)
    return with_defaults(replace(loader, dataset=dataset), drop_last=training)


def _complete_stream(name: str, stream: Stream, dataset: Dataset) -> Stream:
    if stream.remote and dataset.local:  # Two remotes cannot share one cache.
        stream = with_defaults(stream, local=str(Path(dataset.local) / name))
    if dataset.remote and (inside := relative_path(stream.local, dataset.local)):
        stream = with_defaults(stream, remote=f"{dataset.remote.rstrip('/')}/{inside}")
    return with_defaults(stream, **{key: getattr(dataset, key) for key in key_fields(Source)})


def _check_weights(key: str, dataset: Dataset) -> None:
    kinds = set()
    for name, stream in dataset.streams.items():
        weights = [kind for kind in ("proportion", "repeat", "samples") if getattr(stream, kind) is not None]
        if len(weights) > 1:
            raise UserError(f"{key}.streams.{name} sets {' and '.join(weights)}. Keep one of them.")
        kinds.add(weights[0] if weights else None)
    if "proportion" in kinds and len(kinds) > 1:
        raise UserError(f"In {key}.streams, only some streams have a proportion. Give one to all or to none.")
    if dataset.epoch_size and kinds & {"repeat", "samples"}:
        raise UserError(f"{key}.epoch_size conflicts with repeat and samples, which fix the size. Use proportion.")
    if dataset.streams and all(stream.is_unused for stream in dataset.streams.values()):
        raise UserError(f"In {key}.streams, every weight is 0. Raise at least one.")
