"""Writes documents as MDS samples: as text, as one view for each length (packed or not), or concatenated."""

import array
import bisect
import json
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from streaming import MDSWriter
from streaming.base.hashing import get_hash

from bert_recipes.console import notice
from bert_recipes.corpus.manifest import Split, View, boundaries_path
from bert_recipes.readers.hdf5 import Framed
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer

T = TypeVar("T")

_OPEN_PACKS = 256
BOUNDARIES_VERSION = 1
_BOUNDARY_COLUMNS = {"format_version": "int", "document_tokens": "ndarray:uint32"}


class BestFit(Generic[T]):
    """Puts each item into the fullest pack that has room for it, and calls `close` with each finished pack.

    Adding a length repeats the packing to find the sequences' first order. It is therefore part of the stored format.
    """

    def __init__(self, length: int, close: Callable[[list[T]], None]) -> None:
        self._length = length
        self._close = close
        self._open: list[tuple[int, list[T]]] = []  # Pairs of free room and items, with the fullest pack first.

    def add(self, item: T, size: int) -> None:
        best = bisect.bisect_left(self._open, size, key=itemgetter(0))
        room, items = self._open.pop(best) if best < len(self._open) else (self._length, [])
        bisect.insort(self._open, (room - size, [*items, item]), key=itemgetter(0))
        if len(self._open) > _OPEN_PACKS:
            self._close(self._open.pop(0)[1])

    def finish(self) -> None:
        while self._open:
            self._close(self._open.pop(0)[1])


@dataclass(frozen=True)
class Concatenation:
    """Documents joined end to end into sequences of exactly `length`, in the original converter's format."""

    length: int
    before: list[int]
    after: list[int]
    wrap: bool


@dataclass(frozen=True)
class ShardFormat:
    tokenizer: Tokenizer | None = None
    lengths: tuple[int, ...] = ()
    concatenation: Concatenation | None = None
    compression: str | None = None
    pack: bool = False

    @property
    def identity(self) -> list[Any]:
        fingerprint = self.tokenizer and self.tokenizer.fingerprint
        return [fingerprint, self.lengths, repr(self.concatenation), self.compression, self.pack]


def _remove_dates(folder: Path) -> None:
    """Zeroes the time stamp in each shard's gzip header, so that a rerun gives the same bytes."""
    index = json.loads((folder / "index.json").read_bytes())
    for file in (shard["zip_data"] for shard in index["shards"]):
        data = bytearray((folder / file["basename"]).read_bytes())
        data[4:8] = bytes(4)
        (folder / file["basename"]).write_bytes(data)
        file["hashes"] = {kind: get_hash(kind, bytes(data)) for kind in file["hashes"]}
    (folder / "index.json").write_text(json.dumps(index))


def _with_cached_headers(encode: Callable[[dict[str, Ids]], bytes]) -> Callable[[dict[str, Ids]], bytes]:
    """Wraps Streaming's encoder to reuse sample headers, since computing them is most of the cost of writing."""
    headers: dict[int, bytes] = {}

    def faster(sample: dict[str, Ids]) -> bytes:
        data = sample["input_ids"].tobytes()
        if len(data) not in headers:
            headers[len(data)] = encode(sample).removesuffix(data)
        return headers[len(data)] + data

    return faster


class _Shards:
    """A folder of shards."""

    def __init__(self, root: Path, view: View, columns: dict[str, str], compression: str | None) -> None:
        self.view = view
        self._writer = MDSWriter(out=str(root / view.path), columns=columns, compression=compression, hashes=["xxh64"])
        if list(columns) == ["input_ids"]:
            self._writer.encode_sample = _with_cached_headers(self._writer.encode_sample)

    def write(self, **sample: Any) -> None:
        self._writer.write(sample)
        self.view.sequences += 1

    def finish(self) -> View:
        self._writer.finish()
        if (self._writer.compression or "").startswith("gz"):
            _remove_dates(Path(self._writer.local))
        return self.view


class _Text:
    def __init__(self, root: Path, split: str, compression: str | None) -> None:
        self._shards = _Shards(root, View(split, None, 0), {"text": "str"}, compression)
        self.finish = self._shards.finish

    def add(self, text: str) -> None:
        self._shards.write(text=text)


class _Sequences:
    """Cuts each document into consecutive sequences, each with special tokens around it. No token is left out."""

    more_columns: ClassVar[dict[str, str]] = {}

    def __init__(self, root: Path, split: str, tokenizer: Tokenizer, length: int, compression: str | None) -> None:
        self._tokenizer = tokenizer
        self._length = length
        self._room = tokenizer.room(length)
        columns = {"input_ids": f"ndarray:{tokenizer.dtype.name}", **self.more_columns}
        self._shards = _Shards(root, View(f"{split}/{length}", length, 0), columns, compression)

    def _write(self, sequence: Ids) -> None:
        self._shards.write(input_ids=sequence)

    def add(self, ids: Any) -> None:
        for start in range(0, len(ids), self._room):
            self._write(self._tokenizer.frame(ids[start : start + self._room]))

    def finish(self) -> View:
        return self._shards.finish()


class _Packed(_Sequences):
    """Packs several sequences into each sample. The loader separates them again, so none attends to another."""

    more_columns: ClassVar = {"lengths": "ndarray:uint32"}

    def __init__(self, root: Path, split: str, tokenizer: Tokenizer, length: int, compression: str | None) -> None:
        super().__init__(root, split, tokenizer, length, compression)
        self._packs = BestFit(self._length, self._write_pack)

    def _write_pack(self, sequences: list[Ids]) -> None:
        self._shards.write(input_ids=np.concatenate(sequences), lengths=np.array([*map(len, sequences)], np.uint32))

    def _write(self, sequence: Ids) -> None:
        self._packs.add(sequence, len(sequence))

    def finish(self) -> View:
        self._packs.finish()
        return super().finish()


class _Imported(_Sequences):
    """Writes sequences from HDF5 shards, which have their special tokens and segment ids already."""

    more_columns: ClassVar = {"token_type_ids": "ndarray:uint8", "next_sentence_label": "int8"}

    def add(self, sequence: Framed) -> None:
        ids, label = sequence.ids.astype(self._tokenizer.dtype), sequence.next_sentence_label
        self._shards.write(input_ids=ids, token_type_ids=sequence.segments, next_sentence_label=label)


class _Concatenated:
    def __init__(
        self, root: Path, split: str, tokenizer: Tokenizer, how: Concatenation, compression: str | None
    ) -> None:
        self._tokenizer = tokenizer
        self._how = how
        self._room = tokenizer.room(how.length)
        self._shards = _Shards(root, View(split, how.length, 0), {"tokens": "bytes"}, compression)
        self._buffer: Ids = np.empty(0, np.int64)
        self._discarded = 0

    def _write(self, ids: Ids) -> None:
        self._shards.write(tokens=self._tokenizer.frame(ids).astype(np.int64).tobytes())

    def add(self, ids: Ids) -> None:
        parts: list[Any] = [self._buffer, self._how.before, ids, self._how.after]
        self._buffer = np.concatenate(parts, dtype=np.int64, casting="unsafe")
        while len(self._buffer) >= self._room:
            self._write(self._buffer[: self._room])
            self._buffer = self._buffer[self._room :]
            if not self._how.wrap:
                self._discarded += max(len(self._buffer) - len(self._how.after), 0)
                self._buffer = self._buffer[:0]

    def finish(self) -> View:
        if len(self._buffer) > len(self._how.after):
            self._write(self._buffer)
        if self._discarded:
            notice(f"--no_wrap discarded {self._discarded:,} tokens of {self._shards.view.path} that overflowed.")
        return self._shards.finish()


class _BoundaryWriter:
    """Collects the token counts of one segment's documents, and writes them as a single sample.

    Adding a length needs them, since a document that fills its last sequence seems to go on in the next one.
    """

    def __init__(self, root: Path, split: str) -> None:
        self._folder = root / boundaries_path(split)
        self._sizes = array.array("I")

    def add(self, tokens: int) -> None:
        self._sizes.append(tokens)

    def finish(self) -> None:
        with MDSWriter(out=str(self._folder), columns=_BOUNDARY_COLUMNS, hashes=["xxh64"], size_limit=None) as writer:
            if self._sizes:
                sizes = np.array(self._sizes, np.uint32)
                writer.write({"format_version": BOUNDARIES_VERSION, "document_tokens": sizes})


def view_writer(root: Path, split: str, tokenizer: Tokenizer, length: int, shards: ShardFormat) -> _Sequences:
    writer_class = _Packed if shards.pack else _Sequences
    return writer_class(root, split, tokenizer, length, shards.compression)


class SplitWriter:
    """Writes every view of one split. Sequences from HDF5 shards have a single view, of `imported_length`."""

    def __init__(self, root: Path, split: str, shards: ShardFormat, imported_length: int | None = None) -> None:
        tokenizer = shards.tokenizer
        compression = shards.compression
        self._documents = 0
        self._tokens = 0
        self._has_tokens = bool(tokenizer)
        self._views: list[Any]
        self._boundaries: _BoundaryWriter | None = None
        if tokenizer is None:
            self._views = [_Text(root, split, compression)]
        elif imported_length:
            self._views = [_Imported(root, split, tokenizer, imported_length, compression)]
        elif shards.concatenation:
            self._views = [_Concatenated(root, split, tokenizer, shards.concatenation, compression)]
        else:
            self._views = [view_writer(root, split, tokenizer, length, shards) for length in shards.lengths]
            self._boundaries = _BoundaryWriter(root, split)

    def add(self, document: str | Ids | Framed, tokens: int) -> None:
        self._documents += 1
        self._tokens += tokens
        for view in self._views:
            view.add(document)
        if self._boundaries:
            self._boundaries.add(tokens)

    def finish(self) -> Split:
        if self._boundaries:
            self._boundaries.finish()
        return Split(self._documents, self._tokens if self._has_tokens else None, [v.finish() for v in self._views])
