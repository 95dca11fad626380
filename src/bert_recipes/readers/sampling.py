"""Samples the start of a file, so that the size of its shards can be estimated."""

import contextlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from bert_recipes.console import held_notices
from bert_recipes.errors import UserError
from bert_recipes.readers import columnar, hdf5
from bert_recipes.readers.files import Document, ReadOptions, file_kind, read_documents

_CHARACTERS_READ = 8_000_000  # Far more than the readers and the unpackers read ahead.
_LONGEST_EXCERPT = 20_000  # Characters, so that one long document is not the whole sample.


@dataclass
class Sample:
    """Counts the documents that are read, and keeps excerpts from all over them."""

    excerpt_characters: int  # The excerpts hold at most this much.
    min_length: int = 0  # Shorter documents are not counted.
    most_documents: float = float("inf")  # A trial needs no more than this many.

    documents: int = 0
    characters: int = 0
    share: float = 1.0  # The part of the file's stored bytes that held what was read.
    excerpts: list[Document] = field(default_factory=list)

    def read(self, documents: Iterator[Document], most_characters: float = float("inf")) -> int | None:
        """Returns how many documents were read if it stopped early, and None if they ran out."""
        stride = 1
        kept_characters = 0
        read_characters = 0
        # A fault in the file is left to the conversion, which reports it after it has saved what comes before.
        with contextlib.suppress(UserError), held_notices():
            for number, document in enumerate(documents, 1):
                read_characters += len(document)
                if len(document) >= max(self.min_length, 1):
                    if self.documents % stride == 0:
                        excerpt = document[:_LONGEST_EXCERPT] if isinstance(document, str) else document
                        self.excerpts.append(excerpt)
                        kept_characters += len(excerpt)
                    self.documents += 1
                    self.characters += len(document)
                if kept_characters > self.excerpt_characters and len(self.excerpts) > 1:
                    stride *= 2
                    self.excerpts = self.excerpts[::2]
                    kept_characters = sum(map(len, self.excerpts))
                if read_characters >= most_characters or self.documents >= self.most_documents:
                    return number
        return None


class _ShortReads(io.BufferedReader):
    """Keeps a decompressor from reading far ahead, so that the file's position tells how much of it was used."""

    def readinto(self, buffer: Any) -> int:
        return super().readinto(memoryview(buffer)[: io.DEFAULT_BUFFER_SIZE])


class _WatchedPath(type(Path())):  # type: ignore[misc]
    """A path that remembers the files opened through it, which shows how far a reader has come."""

    opened: tuple[IO[bytes], ...] = ()

    def open(self, *arguments: Any, **options: Any) -> IO[bytes]:
        file = _ShortReads(super().open("rb", buffering=0))
        self.opened += (file,)
        return file

    def share_read(self) -> float:
        still_open = [file for file in self.opened if not file.closed]
        if not still_open:
            return 1.0
        return still_open[-1].tell() / os.fstat(still_open[-1].fileno()).st_size


def sample_file(path: Path, options: ReadOptions, sample: Sample) -> None:
    watched = _WatchedPath(path)

    def documents() -> Iterator[Document]:
        yield from read_documents(watched, options)

    unfinished = documents()  # The name keeps the file open while its position is read.
    rows = sample.read(unfinished, _CHARACTERS_READ)
    if rows is None:
        return
    kind = file_kind(path, named=True)
    if kind == "HDF5":
        sample.share = rows / hdf5.row_count(path)
    elif kind in ("Parquet", "Arrow"):
        sample.share = columnar.share_of_first_rows(path, rows, is_parquet=kind == "Parquet")
    else:
        sample.share = watched.share_read()
