"""Describes what a conversion reads: a source has splits, a split has inputs, and an input has files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bert_recipes.readers.files import Document
from bert_recipes.readers.sampling import Sample

VALIDATION_NAMES = ("validation", "valid", "val", "dev")


@dataclass(frozen=True)
class HubOptions:
    revision: str | None = None  # The branch, tag or commit that the user asked for.
    earlier_revisions: Callable[[], dict[str, str]] = dict  # Looks up the commits that the corpus began with.
    downloads: Path | None = None  # With None, files go to the hub's cache and stay there.


class File(ABC):
    """A file on this machine or on the hub."""

    size: int | None  # The bytes that it is stored in. None for a stream that does not tell.
    kind = ""  # Files of one kind hold about the same amount of text per stored byte.

    @abstractmethod
    def documents(self) -> Iterator[Document]: ...

    @abstractmethod
    def fill(self, sample: Sample) -> None:
        """Reads enough into `sample` to estimate what the whole file holds."""

    def bytes_to_fetch(self) -> int:
        """Returns the disk space that must be found before the file can be read."""
        return 0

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
