"""A recipe's `dataset` section, opened: its shards, their order, and the making of one masked batch."""

import contextlib
import functools
import hashlib
import itertools
import json
import shutil
import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from streaming import Stream

from bert_recipes.console import amount, notice, say
from bert_recipes.data import options
from bert_recipes.data.batch import NO_SENTENCE_LABEL, Batch, Request, worst_case
from bert_recipes.data.downloads import remedy
from bert_recipes.data.locate import DOWNLOAD_ATTEMPTS, DOWNLOAD_TIMEOUT_SECONDS, Corpus, Located
from bert_recipes.data.masking import Masker, choose_candidates, next_token_batch
from bert_recipes.data.mixture import KnownStream, Mixture, Period
from bert_recipes.data.order import Mix, StreamOrder
from bert_recipes.data.samples import Row, SentenceOrder, to_rows
from bert_recipes.data.shares import divided, epoch_shares, weights
from bert_recipes.data.streaming_patches import ShardCache
from bert_recipes.errors import UserError, first_line
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer

_SAMPLES_CHECKED = 64
_BYTES_HASHED = 1 << 28  # Of a stream whose index has no hashes.
_MOSTLY_UNKNOWN = 0.5
_NOTEWORTHY_UNKNOWN = 0.05
_SHORT_SHARE = 0.2  # Of max_seq_len.
_SENTENCE_NEEDS = {
    "order": "A sequence needs three ends of sentences. Convert whole documents, or raise max_seq_len.",
    "next": "Its labels come from HDF5 shards with next_sentence_labels. Convert those again, and train at their "
    "length. For your own text, use sentence_loss=order.",
}


def _stream(source: options.Source, located: Located) -> Stream:
    if source.validate_hash and source.validate_hash not in (hashes := located.shards[0]["hashes"]):
        raise UserError(f"validate_hash is {source.validate_hash}, but {located.name} has {hashes}. Use one of those.")
    return Stream(
        local=str(Path(located.local).absolute()),  # A background fetch may outlast a change of folder.
        remote=located.remote,
        split=located.path,
        download_retry=source.download_retry or DOWNLOAD_ATTEMPTS,
        download_timeout=source.download_timeout or DOWNLOAD_TIMEOUT_SECONDS,
        validate_hash=source.validate_hash,
        keep_zip=bool(source.keep_zip) or located.is_in_a_corpus,
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _warn_of_a_small_disk(located: Located) -> None:
    files = [shard["raw_data"] for shard in located.shards]
    needed = sum(file["bytes"] for file in files if not Path(located.local, located.path, file["basename"]).exists())
    if needed > (free := shutil.disk_usage(located.local).free):
        notice(
            f"A pass over {located.name} puts {amount(needed)} into {located.local}, which has {amount(free)} free. "
            "Set the dataset's cache_limit."
        )


def _joined(arrays: Iterable[Ids]) -> NDArray[np.int64]:
    return np.concatenate([[], *arrays], dtype=np.int64, casting="unsafe")


def _segments(row: Row) -> Ids:
    return np.zeros_like(row.ids) if row.segments is None else row.segments


class MaskedDataset(torch.utils.data.Dataset[Batch | UserError]):
    def __init__(
        self,
        config: options.Dataset,
        tokenizer: Tokenizer,
        mask_seed: int,
        retry_seconds: float = 0,
        span_length: float = 1,
        weighting: options.Weighting | None = None,
    ) -> None:
        """Opens the shards. `retry_seconds` is how long to wait for a store that does not answer."""
        assert config.max_seq_len and config.mlm_probability  # Filled in when the recipe is resolved.
        self.config = config
        self.tokenizer = tokenizer
        self.max_seq_len = config.max_seq_len
        self.mask_rate = config.mlm_probability  # A task whose rate moves sets this to the highest.
        self.has_causal_stage = False
        self._has_sentence_loss = False
        self._sentence_order: SentenceOrder | None = None
        self.predownload = config.predownload
        self.stream_names: Sequence[str] = [*config.streams]
        self._masker = Masker(tokenizer, self.mask_rate, mask_seed, bool(config.whole_word_masking), span_length)
        sources = config.sources
        self.located = [Corpus(source).locate(self.max_seq_len, tokenizer) for source in sources]
        columns = {name for located in self.located for name in located.shards[0]["column_names"]}
        self.has_segments = "token_type_ids" in columns
        if config.cache_limit and not all(located.remote for located in self.located):
            raise UserError("cache_limit would delete shards that have no other copy. Set a remote, or leave it out.")
        if config.cache_limit and (own := [located.local for located in self.located if located.is_in_a_corpus]):
            raise UserError(f"cache_limit would delete shards of the corpus {own[0]}. Set data_local to a new folder.")
        try:
            streams = [_stream(source, located) for source, located in zip(sources, self.located, strict=True)]
            self._cache = ShardCache(streams, config.cache_limit, retry_seconds)
        except (ValueError, RuntimeError) as error:
            raise UserError(f"{self.located[0].name} cannot be opened: {first_line(error)}.") from None
        orders = [self._order(number, located) for number, located in enumerate(self.located)]
        self._sizes = {name: order.size for name, order in zip(config.named_streams, orders, strict=True)}
        self._weighting = weighting or options.Weighting()
        self.recipe_shares = epoch_shares(config, self._sizes, self._weighting)
        self.mix = Mix(orders, self.recipe_shares, config.sampling_method == "fixed")
        self.stored: Mixture | None = None  # That of the checkpoint which the run goes on from.
        self._first_keys = self._cache.sample_offset_per_stream.copy()  # A sample's key seeds its mask and its window.
        self._check_cache_limit()

    def add_sentence_labels(self, kind: str, seed: int) -> None:
        """Makes batches for `sentence_loss=order` or `next`. It raises if the first samples would have no label."""
        name = self.located[0].name
        if kind == "order" and self.has_segments:
            raise UserError(f"{name} holds pairs of sentences already. Use sentence_loss=next for it.")
        self._has_sentence_loss = True
        if kind == "order":
            self._sentence_order = SentenceOrder(self.tokenizer, self.max_seq_len, seed)
            self.has_segments = "token_type_ids" in self.tokenizer.pretrained.model_input_names
        labels = self.batch(Request(self.ids_in_first_shards(_SAMPLES_CHECKED), 0, 0)).sentence_labels
        assert labels is not None
        if not (share := float(np.mean(labels != NO_SENTENCE_LABEL))):
            raise UserError(f"{name} gives no example for sentence_loss={kind}. {_SENTENCE_NEEDS[kind]}")
        say(f"sentence loss: {share:.0%} of the first sequences of {name} are pairs with a label")

    def _is_cut(self, located: Located) -> bool:
        return located.view is None or located.view.max_seq_len != self.max_seq_len

    def _order(self, number: int, located: Located) -> StreamOrder:
        # Shards that serve several lengths have an order for each, or phase 2 would reread phase 1's first samples.
        key = [number, self.max_seq_len] if self._is_cut(located) else [number]
        seed = self.config.shuffle_seed if self.config.shuffle else None
        return StreamOrder(key, [shard["samples"] for shard in located.shards], seed, self.config.shuffle_block_size)

    def _content(self, number: int) -> list[Any]:
        """Returns a stream's `Located.identity`, with what tells its content where that has no hashes.

        Without any hash in the index, that is the first shard, the last, and some that are spread between them.
        """
        located = self.located[number]
        files = [shard["raw_data"] for shard in located.shards]
        if all("xxh64" in file["hashes"] for file in files):
            return located.identity
        if all(file["hashes"] for file in files):
            return [*located.identity, *(sorted(file["hashes"].items()) for file in files)]
        count = min(max(_BYTES_HASHED // max(file["bytes"] for file in files), 2), len(files))
        shards = self._cache.shard_offset_per_stream[number] + np.linspace(0, len(files) - 1, count, dtype=int)
        return [*located.identity, *map(self._cache.hash_of, shards.tolist())]

    @functools.cached_property
    def _contents(self) -> list[list[Any]]:
        return [self._content(number) for number in range(len(self.located))]

    @functools.cached_property
    def streams(self) -> list[KnownStream]:
        named = zip(self._sizes.items(), self._contents, strict=True)
        return [KnownStream(name, _digest(content), size) for (name, size), content in named]

    @property
    def _order_keys(self) -> list[Any]:
        config = self.config
        return [config.shuffle and (config.shuffle_seed, config.shuffle_block_size), config.sampling_method]

    @property
    def order(self) -> str:
        """Changes when the order within the streams does."""
        return _digest(self._order_keys)

    def fingerprint_of(self, contents: list[list[Any]], shares: list[int]) -> str:
        return _digest([contents, shares, self._order_keys, self.max_seq_len])

    @property
    def fingerprint(self) -> str:
        """Changes when the shards or their order do. It is the recipe's, whatever the run has read before."""
        return self.fingerprint_of(self._contents, self.recipe_shares)

    @property
    def earlier_fingerprint(self) -> str:
        """The fingerprint as format 5 stored it. It differs only for shards whose index has no xxh64."""
        return self.fingerprint_of([located.identity for located in self.located], self.recipe_shares)

    def weights(self, weighting: options.Weighting) -> dict[str, int]:
        return weights(self.config, self._sizes, weighting)

    def first_mixture(self, step: int) -> Mixture:
        """Returns the mixture of a run that begins to read this data after `step`."""
        count, wanted = len(self._weighting.included(self._sizes)), self.weights(self._weighting)
        streams = self.streams[:count]
        period = Period(step, 0, [0] * count, [wanted.get(stream.name, 0) for stream in streams])
        return Mixture(self.order, streams, self.recipe_shares[:count], [period])

    def resume(self, stored: Mixture) -> None:
        """Takes over a run's mixture so far, and the length of its epochs."""
        self.stored = stored
        shares = divided(sum(stored.epoch_shares), self.recipe_shares)
        self.mix = Mix(self.mix.streams, shares, self.mix.same_each_epoch)

    def renumber(self, places: Sequence[int | None], sizes: Sequence[int]) -> list[StreamOrder]:
        """Gives the streams the numbers and the samples the keys that they have in a run, and returns their orders.

        For each of the run's streams, `places` has its index here, or None if it is gone.
        """
        orders = [*self.mix.streams]
        for number, (place, first) in enumerate(zip(places, itertools.accumulate(sizes, initial=0), strict=False)):
            if place is not None:
                orders[place], self._first_keys[place] = self._order(number, self.located[place]), first
        return orders

    def _check_cache_limit(self) -> None:
        if not self._cache.cache_limit:
            return
        shards = sum(order.shards_per_block for order in self.mix.streams)
        needed = int(shards * self._cache.max_shard_size_across_all_streams)
        if self._cache.cache_limit < needed:
            raise UserError(
                f"cache_limit is {self._cache.cache_limit:,} bytes, but shuffling reads {shards} shards at a time, "
                f"which take {needed:,}. Raise cache_limit, or set a smaller shuffle_block_size."
            )

    def describe(self, label: str) -> None:
        """Says what will be read, after trying the first samples of any shards that do not describe themselves."""
        for number, located in enumerate(self.located):
            size, share = self.mix.streams[number].size, self.mix.shares[number]
            line = f"{label}: {located.name}, {size:,} samples"
            if label == "train" and len(self.located) > 1:  # The run says what their shares are.
                line += f", as {self.stream_names[number]}"
            elif share != size:
                line += f", {share:,} an epoch"
            if self._is_cut(located):
                which = "a different window each epoch" if label == "train" else "the same window each time"
                line += f"; samples longer than {self.max_seq_len} tokens are cut to {which}"
            say(line)
            if located.remote and not self._cache.cache_limit:
                _warn_of_a_small_disk(located)
            if label == "train" and located.mean_length and located.mean_length < _SHORT_SHARE * self.max_seq_len:
                notice(
                    f"max_seq_len is {self.max_seq_len}, but the sequences of {located.name} have "
                    f"{located.mean_length:.0f} tokens on average, so the model learns little of that length. "
                    "Convert longer documents, or lower max_seq_len."
                )
            if not located.view and not located.is_text:
                first = int(self._cache.sample_offset_per_stream[number])
                ids = list(range(first, first + min(size, _SAMPLES_CHECKED)))
                longest = max(self.batch(Request(ids, 0, 0)).lengths)
                notice(
                    f"{located.name} has no manifest, so only its range of ids can be checked against the tokenizer."
                )
                if longest <= self.max_seq_len // 2:
                    notice(f"max_seq_len is {self.max_seq_len}, but its first samples have at most {longest} tokens.")

    def check_unknown_tokens(self) -> None:
        """Shards of text meet their tokenizer only now. An unknown token is never masked, and so teaches nothing."""
        for located, first in zip(self.located, self._cache.sample_offset_per_stream, strict=True):
            if not located.is_text:
                continue
            size = located.shards[0]["samples"]
            ids = np.linspace(first, first + size - 1, min(size, _SAMPLES_CHECKED), dtype=int).tolist()
            rows = to_rows([*map(self._read, ids)], ids, 0, self.tokenizer, self.max_seq_len)
            tokens = _joined(row.ids for row in rows)
            unknown = np.count_nonzero(tokens == self.tokenizer.unknown_id)
            share = unknown / max(unknown + np.count_nonzero(~np.isin(tokens, self.tokenizer.special_ids)), 1)
            finding = (
                f"{share:.0%} of the tokens of {located.name} are unknown to {self.tokenizer.name}. "
                "Set tokenizer_name to one for this text, which `bert-recipes tokenizer` can train."
            )
            if share > _MOSTLY_UNKNOWN:
                raise UserError(finding)
            if share > _NOTEWORTHY_UNKNOWN:
                notice(finding)

    @property
    def bytes_on_disk(self) -> int:
        """The bytes that the shards take once all are fetched and unpacked."""
        files = (shard["raw_data"]["bytes"] for located in self.located for shard in located.shards)
        return min(sum(files), self._cache.cache_limit or sys.maxsize)

    def ids_in_first_shards(self, count: int) -> list[int]:
        """Returns ids that are spread over each stream's first shard, in the streams' shares, and mixed."""
        ids = []
        for located, share, first in zip(
            self.located, self.mix.shares, self._cache.sample_offset_per_stream, strict=True
        ):
            size = located.shards[0]["samples"]
            ids += np.linspace(
                first, first + size - 1, min(-(-count * share // self.mix.size), size), dtype=int
            ).tolist()
        return np.random.RandomState(0).permutation(ids).tolist()

    def worst_case(self, rows: int) -> Batch:
        share_of_targets = 1.0 if self.has_causal_stage else self.mask_rate
        return worst_case(rows, self.max_seq_len, share_of_targets, self.tokenizer.mask_id)

    def shards_at(self, epoch: int, offset: int) -> set[int]:
        """Returns the shards that are being read at a position, if any would have to be fetched."""
        if not self._cache.fetches:
            return set()
        laps, offset = divmod(offset, self.mix.size)
        places = zip(self.mix.streams, self.mix.positions(epoch + laps, offset), strict=True)
        shares = self.mix.shares_at(epoch + laps, offset)
        return {
            int(self._cache.shard_offset_per_stream[number] + shard)
            for number, (order, position) in enumerate(places)
            if shares[number]
            for shard in order.shards_at(position)
        }

    def _predownload(self, shards: Iterable[int]) -> None:
        with contextlib.suppress(UserError):  # It is met again, and reported, when the shard is read.
            for shard in shards:
                self._cache.prepare_shard(shard, blocking=False)

    def _read(self, sample_id: int) -> dict[str, object]:
        try:
            return self._cache.get_item(sample_id)
        except (OSError, ValueError, IndexError, RuntimeError) as error:
            raise UserError(
                f"The shard {self._cache.name_of(self._cache.spanner[sample_id][0])} cannot be read: "
                f"{first_line(error)}. {remedy(error)}"
            ) from None

    def batch(self, request: Request) -> Batch:
        if request.predownload:  # A daemon, so that a run which ends does not wait for it.
            threading.Thread(target=self._predownload, args=[request.predownload], daemon=True).start()
        samples = [self._read(sample_id) for sample_id in request.sample_ids]
        ids, firsts = np.array(request.sample_ids, np.int64), self._cache.sample_offset_per_stream
        numbers = firsts.searchsorted(ids, "right") - 1
        keys = (ids - firsts[numbers] + self._first_keys[numbers]).tolist()
        rows = to_rows(samples, keys, request.epoch, self.tokenizer, self.max_seq_len)
        if self._sentence_order and not request.stage.is_causal:
            rows = [self._sentence_order(row, request.step) for row in rows]
        # Longest first: attention then runs on groups of equal length, and padded models pad little.
        rows.sort(key=lambda row: -len(row.ids))
        lengths = [len(row.ids) for row in rows]
        tokens = _joined(row.ids for row in rows)
        if request.stage.is_causal:
            batch = next_token_batch(tokens, lengths)
        else:
            batch = self._masker(tokens, lengths, [row.key for row in rows], request.step, request.stage.mask_rate)
        if request.stage.is_softmax_sampled and batch.target_count:
            batch = replace(batch, candidates=choose_candidates(batch.targets, self.tokenizer.size, request.step))
        segments = _joined(map(_segments, rows)) if self.has_segments else None
        packing = (len(samples), self.max_seq_len) if len(rows) > len(samples) else None
        if self._has_sentence_loss and not request.stage.is_causal:
            batch = replace(batch, sentence_labels=np.array([row.sentence_label for row in rows], np.int64))
        number_of = dict(zip(keys, numbers.tolist(), strict=True))
        streams = [self.stream_names[number_of[row.sample]] for row in rows] if self.stream_names else None
        return replace(batch, segments=segments, packing=packing, streams=streams)

    def __getitem__(self, request: Request) -> Batch | UserError:
        try:
            return self.batch(request)
        except UserError as error:  # If it were raised, a DataLoader would bury the message in a traceback.
            return error
