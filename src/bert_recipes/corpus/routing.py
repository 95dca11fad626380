"""Decides which split each document goes to, and which are skipped. None of it depends on the tokenizer."""

import contextlib
import hashlib
import itertools
import sqlite3
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bert_recipes.corpus.held_out import HeldOut, key_of
from bert_recipes.errors import UserError
from bert_recipes.readers.files import Document
from bert_recipes.readers.inputs import File, Input
from bert_recipes.readers.plain import LONGEST_DOCUMENT, Continuation, parts

# A small split holds the first documents of another. The values are that parent split and the number of documents.
SMALL_SPLITS = {"train_small": ("train", 100_000), "val_small": ("val", 10_000)}
DEFAULT_VAL_FRACTION = 0.01
HASH_BYTES = 16  # De-duplication remembers a document by a hash of this size.


@dataclass(frozen=True)
class Selection:
    """The user's choices of which documents to keep."""

    val_fraction: float | None = None
    min_length: int = 0  # In characters.
    deduplicate: bool = False
    part: tuple[int, int] | None = None  # The index of this part, and the number of parts.


@dataclass
class Reading:
    """One pass over some inputs."""

    inputs: Sequence[Input]
    origin: str  # The source's split that the inputs belong to.
    splits: list[str]  # The corpus's splits that this pass fills.
    held_out: float | None = None  # The share of the documents that goes to validation.
    chosen: HeldOut | None = None  # Which those are. Without it, each document's hash decides.
    adds_to_totals: bool = True  # HDF5 shards of different lengths hold the same text, so only the shortest counts.
    is_part: bool = False  # It may then have no document for a split.
    validation: Sequence[Input] = ()  # De-duplication also drops the documents that occur in these inputs.
    share: tuple[int, int] | None = None  # Set where all parts read these inputs, and each takes its share.
    tallies: dict[str, Counter[str]] = field(default_factory=dict)  # By the input's name.

    @property
    def cuts_val_short(self) -> bool:
        """Whether `val` gets only what is held out while `train_small` fills, so that the rest need not be read."""
        return bool(self.held_out) and {"train_small", "val"} <= {*self.splits} and "train" not in self.splits

    @property
    def is_trial(self) -> bool:
        """Whether this pass stops as soon as its small splits are full."""
        return self.cuts_val_short or SMALL_SPLITS.keys() >= {*self.splits}


@dataclass
class Position:
    """How far a reading of one hub input has come. It is all that is needed to go on from there."""

    file: int = 0  # The number of files that have been read to their end.
    documents: int = 0  # The number read from the next file.
    taken: dict[str, int] = field(default_factory=dict)  # The documents that each split has got.
    sides: list[str] = field(default_factory=list)  # Which of `train` and `val` have got a document from the hold-out.
    waiting: list[tuple[str, str]] = field(default_factory=list)  # The delayed texts, each with its side.
    tallies: dict[str, dict[str, int]] = field(default_factory=dict)


@dataclass(slots=True)
class Item:
    """A document, with the name of its input and the splits that it goes to."""

    input: str
    document: Document
    splits: Sequence[str] = ()
    outcome: str = "written"  # Or why it is skipped: "short", "duplicate", "twin" or "elsewhere".


def parent_of(split: str) -> str:
    return SMALL_SPLITS[split][0] if split in SMALL_SPLITS else split


def _hash(document: Document, size: int) -> bytes:
    return hashlib.blake2b(document.encode(), digest_size=size).digest()


def _cut_to_size(documents: Iterable[Document], tally: Counter[str]) -> Iterator[Document]:
    """Drops empty documents, and cuts those that are longer than `LONGEST_DOCUMENT` into parts."""
    for whole in documents:
        if not len(whole) or (isinstance(whole, str) and whole.isspace()):
            tally["empty"] += 1
            continue
        is_long = len(whole) > LONGEST_DOCUMENT
        for document in parts(whole, LONGEST_DOCUMENT) if is_long and isinstance(whole, str) else [whole]:
            tally["cuts"] += isinstance(document, Continuation)
            tally["read"] += 1
            yield document


def documents_in(file: File, tally: Counter[str]) -> Iterator[Document]:
    return _cut_to_size(file.documents(), tally)


def _check_holds_text(entry: Input, tally: Counter[str]) -> None:
    if not tally["read"]:
        raise UserError(f"{entry.name} holds no text. Replace it, or leave it out.")


def documents_of(entry: Input, tally: Counter[str]) -> Iterator[Document]:
    """Yields an input's documents, without empty ones and with overlong ones cut. It raises if there are none."""
    yield from _cut_to_size(entry.documents(), tally)
    _check_holds_text(entry, tally)


@contextlib.contextmanager
def _hash_set_on_disk(path: Path) -> Iterator[Callable[[bytes], bool]]:
    """Gives a function that adds a hash and returns whether it was new. Using the disk keeps memory flat."""
    path.unlink(missing_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(path)) as seen:
            seen.executescript(
                "PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-64000;"
                "CREATE TABLE seen (hash BLOB PRIMARY KEY) WITHOUT ROWID"
            )
            yield lambda new: seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", [new]).rowcount > 0
    except sqlite3.OperationalError as error:
        raise OSError(str(error)) from None
    finally:
        path.unlink(missing_ok=True)


class Router:
    """Assigns each document of a reading to its splits. Its position can be saved between any two documents."""

    def __init__(self, reading: Reading, selection: Selection, scratch: Path) -> None:
        self._reading = reading
        self._selection = selection
        self._scratch = scratch
        self._input = 0
        self._file = 0
        self._documents = 0
        self.bytes_passed = 0  # The stored size of the files that have been read to their end.
        self._taken = Counter[str]()
        self._sides: set[str] = set()
        self._waiting: deque[Item] = deque()
        self._earlier_hashes: Iterable[bytes] | None = None
        self._new_hashes = bytearray()
        reading.tallies.clear()

    def position(self) -> Position:
        return Position(
            file=len(self._reading.inputs[0].files) if self.is_full else self._file,
            documents=self._documents,
            taken=dict(self._taken),
            sides=sorted(self._sides),
            waiting=[(str(item.document), item.splits[0]) for item in self._waiting],
            tallies={name: dict(tally) for name, tally in self._reading.tallies.items()},
        )

    def unfinished(self) -> tuple[list[File], int]:
        """Returns the files that are not read to their end, and how many documents the first of them has given."""
        files = [file for entry in self._reading.inputs[self._input :] for file in entry.files]
        return files[self._file :], self._documents

    def take_new_hashes(self) -> bytes:
        """Returns what de-duplication has added to its memory since the last call."""
        hashes = bytes(self._new_hashes)
        self._new_hashes.clear()
        return hashes

    def go_to(self, position: Position, hashes: Iterable[bytes]) -> None:
        """Resumes at `position`. `hashes` is all that `take_new_hashes` had returned up to there."""
        (entry,) = self._reading.inputs
        self._file = position.file
        self._documents = position.documents
        self._taken = Counter(position.taken)
        self._sides = set(position.sides)
        self._waiting = deque(Item(entry.name, text, [side]) for text, side in position.waiting)
        self._reading.tallies.update({name: Counter(tally) for name, tally in position.tallies.items()})
        self._earlier_hashes = hashes

    def _read(self, entry: Input) -> Iterator[Document]:
        tally = self._reading.tallies.setdefault(entry.name, Counter())
        for file in entry.files[self._file :]:
            documents = documents_in(file, tally)
            # The documents before the position are skipped. They are in the tally already, so it is put back.
            counted = tally.copy()
            for _ in itertools.islice(documents, self._documents):
                pass
            tally.clear()
            tally.update(counted)
            for document in documents:
                self._documents += 1
                yield document
            self._file += 1
            self.bytes_passed += file.size or 0
            self._documents = 0
        _check_holds_text(entry, tally)

    @contextlib.contextmanager
    def _duplicate_filter(self) -> Iterator[Callable[[Document], bool]]:
        """Gives a function that tells whether a document is new."""
        if not self._selection.deduplicate:
            yield lambda _: True
            return
        with _hash_set_on_disk(self._scratch) as is_new_hash:

            def is_new(document: Document) -> bool:
                digest = _hash(document, HASH_BYTES)
                if not is_new_hash(digest):
                    return False
                self._new_hashes += digest
                return True

            if self._earlier_hashes is None:
                for entry in self._reading.validation:
                    for document in documents_of(entry, Counter()):
                        is_new(document)  # This marks it as seen.
            for hashes in self._earlier_hashes or ():
                for start in range(0, len(hashes), HASH_BYTES):
                    is_new_hash(hashes[start : start + HASH_BYTES])
            yield is_new

    def _filtered(self) -> Generator[Item, None, None]:
        """Yields this part's documents. Short ones and duplicates are marked as such, and have no split."""
        reading = self._reading
        share = reading.share
        if self._file == len(reading.inputs[0].files):  # An earlier try has read it all.
            return
        with self._duplicate_filter() as is_new:
            for number, entry in enumerate(reading.inputs):
                if number:
                    self._input = number
                    self._file = 0
                for document in self._read(entry):
                    if share and int.from_bytes(_hash(document, 4), "big") % share[1] != share[0]:
                        reading.tallies[entry.name]["elsewhere"] += 1
                    elif len(document) < self._selection.min_length and not isinstance(document, Continuation):
                        yield Item(entry.name, document, outcome="short")
                    elif not is_new(document):
                        yield Item(entry.name, document, outcome="duplicate")
                    else:
                        yield Item(entry.name, document, [reading.origin])

    def _hold_out(self, items: Iterable[Item], val_fraction: float) -> Iterator[Item]:
        """Sends each document to `train` or `val`. The last two are delayed, so that they can fill an empty side."""
        waiting, chosen = self._waiting, self._reading.chosen
        for item in items:
            if not item.splits:
                yield item
                continue
            if chosen:
                side = chosen.side_of(item.document)
            else:
                side = "val" if key_of(item.document) / 2**64 < val_fraction else "train"
            if not side:
                yield Item(item.input, item.document, outcome="twin")
                continue
            item.splits = [side]
            waiting.append(item)
            if len(waiting) > 2:
                self._sides.update(waiting[0].splits)
                yield waiting.popleft()
        if not self._reading.is_part:
            self._fill_empty_side()
        while waiting:
            yield waiting.popleft()

    def _fill_empty_side(self) -> None:
        if len(self._waiting) == 1 and not self._sides:
            raise UserError(
                "The input is a single document, so none can be held out for validation. "
                "Split it with --documents line or --documents block, add files, or pass --splits train."
            )
        self._sides.update(item.splits[0] for item in self._waiting)
        for side, item in zip(("train", "val"), self._waiting, strict=False):
            if side not in self._sides:
                item.splits = [side]
                self._sides.add(side)

    def _has_room(self, split: str) -> bool:
        if split == "val_small" and self._reading.chosen and self._taken[split] >= len(self._reading.chosen.keys):
            return False
        return split not in SMALL_SPLITS or self._taken[split] < SMALL_SPLITS[split][1]

    @property
    def is_full(self) -> bool:
        """Whether a trial has all that it needs: its small splits are full, and its `val` is not empty."""
        return self._reading.is_trial and all(
            not self._has_room(split) if split in SMALL_SPLITS else self._taken[split] for split in self._reading.splits
        )

    def items(self) -> Iterator[Item]:
        """Yields until the documents run out, or until a trial is full."""
        reading = self._reading
        if self.is_full:
            return
        is_trial, last_yield = reading.is_trial, self.bytes_passed
        with contextlib.closing(self._filtered()) as filtered:
            for item in self._hold_out(filtered, reading.held_out) if reading.held_out else filtered:
                if item.splits:
                    side = item.splits[0]
                    item.splits = [name for name in reading.splits if parent_of(name) == side and self._has_room(name)]
                    # What is held out may be in a few files. A segment ends only at an item, and keeps its downloads.
                    if not item.splits and reading.chosen and self.bytes_passed > last_yield:
                        item.outcome = "elsewhere"
                    elif not item.splits:
                        reading.tallies[item.input]["elsewhere"] += 1
                        continue
                    for split in item.splits:
                        self._taken[split] += 1
                last_yield = self.bytes_passed
                yield item
                if is_trial and self.is_full:
                    return
