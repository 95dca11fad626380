"""Describes what a conversion reads: a source has splits, a split has inputs, and an input has files.

The start of a file can be sampled, so that the size of its shards can be estimated.
"""

import contextlib
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from bert_recipes.console import held_notices
from bert_recipes.errors import UserError
from bert_recipes.readers import hdf5, records
from bert_recipes.readers.files import Document, file_kind, read_documents
from bert_recipes.readers.options import ReadOptions

_CHARACTERS_READ = 8_000_000  # Far more than the readers and the unpackers read ahead.
_LONGEST_EXCERPT = 20_000  # Characters, so that one long document is not the whole sample.
VALIDATION_NAMES = ("validation", "valid", "val", "dev")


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
        sample.share = records.share_of_first_rows(path, rows, is_parquet=kind == "Parquet")
    else:
        sample.share = watched.share_read()


@dataclass(frozen=True)
class HubOptions:
    revision: str | None = None  # The branch, tag or commit that the user asked for.
    earlier_revisions: Callable[[], dict[str, str]] = dict  # Looks up the commits that the corpus began with.
    downloads: Path | None = None  # With None, files go to the hub's cache and stay there.


class File(ABC):
    """A file on this machine or on the hub."""

    size: int | None  # The bytes that it is stored in. None for a stream that does not tell.
    kind = ""  # Files of one kind hold about the same amount of text per stored byte.
    modified: int | None = None  # When a local file was last changed, in nanoseconds.

    @abstractmethod
    def documents(self) -> Iterator[Document]: ...

    @abstractmethod
    def fill(self, sample: Sample) -> None:
        """Reads enough into `sample` to estimate what the whole file holds."""

    def bytes_to_fetch(self) -> int:
        """Returns the disk space that must be found before the file can be read."""
        return 0

    def download_to(self, folder: Path) -> None:  # noqa: B027
        """Sets where the file goes if it has still to be fetched. Tasks that run side by side each need a folder."""

    def release(self) -> None:  # noqa: B027 - Only a download has anything to release.
        """Deletes the copy that this conversion downloaded, if there is one."""


@dataclass(frozen=True)
class Input:
    """A local file, or a split of a hub data set."""

    name: str
    form: Callable[[], str]
    files: Sequence[File]
    identity: str  # The same on any machine that has a copy.
    length: int | None = None  # Of its sequences, if it holds tokens and not text.
    divide: "Callable[[int, int], Input | None] | None" = None  # Gives share i of n, if it has that many files.
    may_be_short: bool = False  # One of many files, which --min_length may skip whole.

    def documents(self) -> Iterator[Document]:
        for file in self.files:
            yield from file.documents()


@dataclass(frozen=True)
class Source:
    splits: dict[str, list[Input]]  # The source's own splits, with its validation split called `val`.
    is_hub: bool
    revisions: dict[str, str] = field(default_factory=dict)  # The hub id and the commit that it is read at.
    downloads: Path | None = None  # The folder that its files are downloaded to, unless that is the hub's cache.

    @property
    def lengths(self) -> list[int]:
        """The sequence lengths of the tokenized inputs. The list is empty for a source of text."""
        return sorted({entry.length for inputs in self.splits.values() for entry in inputs if entry.length})
