"""Documents to MDS samples: as text, as a view per length, or concatenated."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from streaming import MDSWriter

from bert_recipes.console import notice
from bert_recipes.corpus.manifest import Split, View
from bert_recipes.corpus.tokenizer import Ids, Tokenizer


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


class _Shards:
    """A folder of shards with one column."""

    def __init__(self, root: Path, view: View, column: str, encoding: str, compression: str | None) -> None:
        self.view = view
        self._column = column
        self._writer = MDSWriter(
            out=str(root / view.path), columns={column: encoding}, compression=compression, hashes=["xxh64"]
        )

    def write(self, value: Any) -> None:
        self._writer.write({self._column: value})
        self.view.sequences += 1

    def finish(self) -> View:
        self._writer.finish()
        return self.view


class _Text:
    def __init__(self, root: Path, split: str, compression: str | None) -> None:
        self._shards = _Shards(root, View(split, None, 0), "text", "str", compression)
        self.add, self.finish = self._shards.write, self._shards.finish


class _Windows:
    """Cuts each document into consecutive framed sequences, so that none of its tokens is left out."""

    def __init__(self, root: Path, split: str, tokenizer: Tokenizer, length: int, compression: str | None) -> None:
        self._tokenizer, self._room = tokenizer, tokenizer.room(length)
        view = View(f"{split}/{length}", length, 0)
        self._shards = _Shards(root, view, "input_ids", f"ndarray:{tokenizer.dtype.name}", compression)
        self.finish = self._shards.finish

    def add(self, ids: Ids) -> None:
        for start in range(0, len(ids), self._room):
            self._shards.write(self._tokenizer.frame(ids[start : start + self._room]))


class _Concatenated:
    def __init__(
        self, root: Path, split: str, tokenizer: Tokenizer, how: Concatenation, compression: str | None
    ) -> None:
        self._tokenizer, self._how, self._room = tokenizer, how, tokenizer.room(how.length)
        self._shards = _Shards(root, View(split, how.length, 0), "tokens", "bytes", compression)
        self._buffer: Ids = np.empty(0, np.int64)
        self._discarded = 0

    def _write(self, ids: Ids) -> None:
        self._shards.write(self._tokenizer.frame(ids).astype(np.int64).tobytes())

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


class SplitWriter:
    """Writes every view of one split."""

    def __init__(self, root: Path, split: str, shards: ShardFormat) -> None:
        self.documents = 0
        tokenizer, compression = shards.tokenizer, shards.compression
        self._tokens = 0 if tokenizer else None
        self._views: list[Any]
        if tokenizer is None:
            self._views = [_Text(root, split, compression)]
        elif shards.concatenation:
            self._views = [_Concatenated(root, split, tokenizer, shards.concatenation, compression)]
        else:
            self._views = [_Windows(root, split, tokenizer, length, compression) for length in shards.lengths]

    def add(self, document: str | Ids) -> None:
        self.documents += 1
        if self._tokens is not None:
            self._tokens += len(document)
        for view in self._views:
            view.add(document)

    def finish(self) -> Split:
        return Split(self.documents, self._tokens, [view.finish() for view in self._views])
