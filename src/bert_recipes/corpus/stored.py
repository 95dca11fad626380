"""Reads a finished view back into the documents that it was made of.

Streaming's reader opens a shard once for each sample, which is slower than tokenizing the text again.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from streaming.base.compression import decompress
from streaming.base.format import reader_from_json
from streaming.base.hashing import get_hash

from bert_recipes.corpus.manifest import View
from bert_recipes.corpus.packing import BestFit
from bert_recipes.corpus.staging import Shard, stored_file
from bert_recipes.errors import UserError, first_line
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer

_RESTORE = "Restore it, or convert the text again."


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
        self._own_tokens = slice(len(tokenizer.prefix), -len(tokenizer.suffix) or None)

    def samples(self, start: int = 0) -> Iterator[list[Ids]]:
        """Yields the sequences of each sample from number `start` on, without the special tokens around them."""
        header_sizes: dict[int, int] = {}  # Decoding is slow, and plain samples of one size have the same header.
        for decode, data in self.files.samples(start):
            if self.is_packed:
                sample = decode(data)
                bounds = itertools.pairwise(itertools.accumulate(sample["lengths"].tolist(), initial=0))
                yield [sample["input_ids"][begin:end][self._own_tokens] for begin, end in bounds]
                continue
            if len(data) not in header_sizes:
                header_sizes[len(data)] = len(data) - decode(data)["input_ids"].nbytes
            yield [np.frombuffer(data, self._dtype, offset=header_sizes[len(data)])[self._own_tokens]]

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
