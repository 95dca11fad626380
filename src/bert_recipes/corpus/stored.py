"""Reads a finished split back into the documents that it was made of.

That is exact where the split records its documents' token counts. For a split from before they were recorded, the views
are searched for the boundaries, and what cannot be found needs the user's consent.

Shards are read whole here. Streaming's reader opens one for each sample, which is slower than tokenizing again.
"""

import heapq
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from streaming.base.compression import decompress
from streaming.base.format import reader_from_json
from streaming.base.hashing import get_hash

from bert_recipes.console import notice, say
from bert_recipes.corpus.manifest import Split, View, boundaries_path, check_version
from bert_recipes.corpus.staging import Shard, stored_file
from bert_recipes.corpus.writers import BOUNDARIES_VERSION, BestFit
from bert_recipes.errors import UserError, first_line
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer

_RESTORE = "Restore it, or convert the text again."
INFERRED_TOKENS_PER_SEGMENT = 1 << 25  # This is about the size of a shard.


class StoredShards:
    """A folder of MDS shards that the converter wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.index = (folder / "index.json").read_bytes()
            self.shards: list[Shard] = json.loads(self.index)["shards"]
            self.columns = {name for shard in self.shards for name in shard["column_names"]}
            encodings = {encoding for shard in self.shards for encoding in shard["column_encodings"]}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder}/index.json cannot be read: {first_line(error)}. {_RESTORE}") from None
        if any("pkl" in encoding for encoding in encodings):
            raise UserError(f"The shards in {folder} hold pickles, which can run code. Convert the text again.")

    def _decompressed(self, shard: Shard) -> bytes:
        file = stored_file(shard)
        path = self.folder / file["basename"]
        try:
            data = path.read_bytes()
        except OSError as error:
            raise UserError(f"The shard {path} cannot be read: {error.strerror}. {_RESTORE}") from None
        if any(get_hash(kind, data) != expected for kind, expected in file["hashes"].items()):
            raise UserError(f"The shard {path} is corrupt: it does not match its hash in index.json. {_RESTORE}")
        return decompress(shard["compression"], data)

    def samples(self, start: int = 0) -> Iterator[tuple[Callable[[bytes], dict[str, Any]], bytes]]:
        """Yields the bytes of each sample from number `start` on, with the function that decodes them."""
        for shard in self.shards:
            if start < shard["samples"]:
                data = self._decompressed(shard)
                decode = reader_from_json(str(self.folder), None, shard).decode_sample
                # A shard opens with its number of samples, and then the offsets of their starts and of its end.
                offsets = np.frombuffer(data, np.uint32, shard["samples"] + 1, offset=4).tolist()
                for begin, end in itertools.pairwise(offsets[start:]):
                    yield decode, data[begin:end]
            start = max(start - shard["samples"], 0)


class StoredView:
    def __init__(self, root: Path, view: View, tokenizer: Tokenizer) -> None:
        self.files = StoredShards(root / view.path)
        self.length = int(view.max_seq_len or 0)
        self.room = tokenizer.room(self.length)  # How many tokens fit between a sequence's special tokens.
        self.is_packed = "lengths" in self.files.columns
        self._dtype: Any = tokenizer.dtype
        self._text_tokens = slice(len(tokenizer.prefix), -len(tokenizer.suffix) or None)

    def samples(self, start: int = 0) -> Iterator[list[Ids]]:
        """Yields the sequences of each sample from number `start` on, without the special tokens around them."""
        header_sizes: dict[int, int] = {}  # Decoding is slow, and plain samples of one size have the same header.
        for decode, data in self.files.samples(start):
            if self.is_packed:
                sample = decode(data)
                bounds = itertools.pairwise(itertools.accumulate(sample["lengths"].tolist(), initial=0))
                yield [sample["input_ids"][begin:end][self._text_tokens] for begin, end in bounds]
                continue
            if len(data) not in header_sizes:
                header_sizes[len(data)] = len(data) - decode(data)["input_ids"].nbytes
            yield [np.frombuffer(data, self._dtype, offset=header_sizes[len(data)])[self._text_tokens]]

    def layout(self, document_sizes: Ids) -> list[list[int]]:
        """Returns, for each sample of the segment with these documents, the numbers of its sequences."""
        sizes = self._sequence_sizes(document_sizes)
        if not self.is_packed:
            return [[number] for number in range(len(sizes))]
        packs: list[list[int]] = []
        packer = BestFit[int](self.length, packs.append)
        for number, size in enumerate(sizes):
            packer.add(number, size + self.length - self.room)
        packer.finish()
        return packs

    def _sequence_sizes(self, document_sizes: Ids) -> list[int]:
        return [min(left, self.room) for size in document_sizes.tolist() for left in range(size, 0, -self.room)]

    def documents(self, document_sizes: Ids, layout: list[list[int]], start: int) -> list[Ids]:
        """Returns the documents of the segment whose first sample has number `start`."""
        found: dict[int, Ids] = {}
        for numbers, sequences in zip(layout, self.samples(start), strict=False):
            found.update(zip(numbers, sequences, strict=False))
        in_order = [found[number] for number in sorted(found)]
        if [*map(len, in_order)] != self._sequence_sizes(document_sizes):
            raise UserError(f"{self.files.folder} does not hold the documents that its split lists. {_RESTORE}")
        return np.split(np.concatenate(in_order), np.cumsum(document_sizes)[:-1])


def recorded_sizes(root: Path, split: str) -> Iterator[Ids]:
    """Yields the token counts of each segment's documents. Older releases stored none, so segments may be missing."""
    folder = root / boundaries_path(split)
    if not (folder / "index.json").exists():
        return
    for decode, data in StoredShards(folder).samples():
        sample = decode(data)
        check_version(sample["format_version"], BOUNDARIES_VERSION, str(folder))
        yield sample["document_tokens"]


def _visible_ends(view: StoredView) -> Iterator[int]:
    """Yields the token offset at which each short sequence ends, since a document ends there, and lastly the total."""
    offset = 0
    for (sequence,) in view.samples():
        offset += len(sequence)
        if len(sequence) < view.room:
            yield offset
    yield offset


def _inferred_sizes(views: Sequence[StoredView]) -> Iterator[Ids]:
    """Yields the token counts that unpacked views show. A document whose end no view shows is joined to the next."""
    sizes = []
    segment_start = 0
    previous = 0
    all_ends = heapq.merge(*map(_visible_ends, views))
    for end, _ in itertools.groupby(all_ends):  # An end that several views show counts once.
        sizes.append(end - previous)
        previous = end
        if end - segment_start >= INFERRED_TOKENS_PER_SEGMENT:
            yield np.array(sizes)
            sizes = []
            segment_start = end
    if sizes:
        yield np.array(sizes)


@dataclass(frozen=True)
class Documents:
    """The documents of one segment. Reading them is left to the caller, since a rerun passes over most segments."""

    sizes: Ids  # In tokens.
    read: Callable[[], list[Ids]]


@dataclass(frozen=True)
class Origin:
    """Where the tokens of a new view come from."""

    view: StoredView
    segments: Callable[[], Iterator[Documents]]


def _by_boundaries(view: StoredView, segments: Callable[[], Iterator[Ids]]) -> Iterator[Documents]:
    first_sample = 0
    for sizes in segments():
        layout = view.layout(sizes)
        yield Documents(sizes, partial(view.documents, sizes, layout, first_sample))
        first_sample += len(layout)


def _by_sequences(view: StoredView) -> Iterator[Documents]:
    """Takes each sequence of the view for a document."""
    sequences: list[Ids] = []
    tokens = 0
    for sample in view.samples():
        sequences += sample
        tokens += sum(map(len, sample))
        if tokens >= INFERRED_TOKENS_PER_SEGMENT:
            yield Documents(np.array([*map(len, sequences)]), sequences.copy)
            sequences = []
            tokens = 0
    if sequences:
        yield Documents(np.array([*map(len, sequences)]), sequences.copy)


def _ask_for_consent(finding: str, allow_inexact: bool) -> None:
    if not allow_inexact:
        raise UserError(
            f"{finding}. No token would be lost. To accept that, add --allow_inexact. "
            "To avoid it, convert the text again with all the lengths in --max_seq_len."
        )
    notice(f"{finding}, which --allow_inexact accepts.")


def find_origin(root: Path, name: str, split: Split, tokenizer: Tokenizer, allow_inexact: bool) -> Origin:
    """Chooses the view to read a split's tokens from, and the way to find where its documents end."""
    views = [StoredView(root, view, tokenizer) for view in split.views]
    longest = max(views, key=lambda view: view.length)  # It has the fewest samples to read.
    if "tokens" in longest.files.columns:
        raise UserError(f"Split {name} was made with --concat_tokens, which fixes its length. Convert the text again.")
    if "token_type_ids" in longest.files.columns:
        raise UserError(f"Split {name} comes from HDF5 shards, which fix its lengths. Convert shards of that length.")
    recorded = partial(recorded_sizes, root, name)
    if sum(map(len, recorded())) == split.documents:
        return Origin(longest, partial(_by_boundaries, longest, recorded))

    say(f"Split {name} has no record of where its documents end, so its views are read to find that.")
    if longest.is_packed:
        if cuts := sum(map(len, longest.samples())) - split.documents:
            _ask_for_consent(
                f"In split {name}, the {split.documents:,} documents were cut in {cuts:,} places for length "
                f"{longest.length}, and --pack has mixed up the pieces. The new view would keep those cuts, so none "
                f"of its sequences could be longer than {longest.length} tokens",
                allow_inexact,
            )
        return Origin(longest, partial(_by_sequences, longest))
    inferred = partial(_inferred_sizes, views)
    if joined := split.documents - sum(map(len, inferred())):
        _ask_for_consent(
            f"In split {name}, {joined:,} of {split.documents:,} documents fill their last sequence exactly, so their "
            "ends cannot be found. In the new view each would run on into the next document",
            allow_inexact,
        )
    return Origin(longest, partial(_by_boundaries, longest, inferred))
