"""Which document goes to which split, and which is skipped. None of it depends on the tokenizer."""

import contextlib
import hashlib
import sqlite3
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bert_recipes.errors import UserError
from bert_recipes.readers.files import Document
from bert_recipes.readers.plain import LONGEST_DOCUMENT, Continuation, parts
from bert_recipes.readers.sources import Input

# Splits that are the first documents of another.
SMALL_SPLITS = {"train_small": ("train", 100_000), "val_small": ("val", 10_000)}
DEFAULT_VAL_FRACTION = 0.01


@dataclass(frozen=True)
class Selection:
    val_fraction: float | None = None
    min_length: int = 0  # Characters.
    deduplicate: bool = False
    part: tuple[int, int] | None = None  # This conversion's number, and how many there are.


@dataclass
class Reading:
    """One pass over some inputs."""

    inputs: Sequence[Input]
    origin: str  # The source's split.
    splits: list[str]  # Those that it fills.
    held_out: float | None = None
    validation: Sequence[Input] = ()  # Whose documents must not be in it, under de-duplication.
    share: tuple[int, int] | None = None  # Set where all parts read these inputs, and each takes its share.
    tallies: dict[str, Counter[str]] = field(default_factory=dict)  # By the input's name.


@dataclass(slots=True)
class Item:
    input: str
    document: Document
    splits: Sequence[str] = ()
    fate: str = "written"  # Or why it is skipped.


def parent_of(split: str) -> str:
    return SMALL_SPLITS[split][0] if split in SMALL_SPLITS else split


def _hash(document: Document, size: int) -> bytes:
    return hashlib.blake2b(document.encode(), digest_size=size).digest()


def side_of(document: Document, val_fraction: float) -> str:
    """Decided by the text alone, so that the copies of a document stay on one side."""
    return "val" if int.from_bytes(_hash(document, 8), "big") / 2**64 < val_fraction else "train"


def documents_of(entry: Input, tally: Counter[str]) -> Iterator[Document]:
    """Without empty ones, and none longer than `LONGEST_DOCUMENT`."""
    found = False
    for whole in entry.documents():
        if not len(whole) or (isinstance(whole, str) and whole.isspace()):
            tally["empty"] += 1
            continue
        found, is_long = True, len(whole) > LONGEST_DOCUMENT
        for document in parts(whole, LONGEST_DOCUMENT) if is_long and isinstance(whole, str) else [whole]:
            tally["cuts"] += isinstance(document, Continuation)
            tally["read"] += 1
            yield document
    if not found:
        raise UserError(f"{entry.name} holds no text. Replace it, or leave it out.")


@contextlib.contextmanager
def _memory_of_documents(path: Path) -> Iterator[Callable[[Document], bool]]:
    """Gives a function that tells whether a document is new. The hashes are on the disk, so memory stays flat."""
    path.unlink(missing_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(path)) as seen:
            seen.executescript(
                "PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-64000;"
                "CREATE TABLE seen (hash BLOB PRIMARY KEY) WITHOUT ROWID"
            )
            yield lambda new: seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", [_hash(new, 16)]).rowcount > 0
    except sqlite3.OperationalError as error:
        raise OSError(str(error)) from None
    finally:
        path.unlink(missing_ok=True)


def _filtered(reading: Reading, selection: Selection, scratch: Path) -> Iterator[Item]:
    with _memory_of_documents(scratch) if selection.deduplicate else contextlib.nullcontext() as is_new:
        for entry in reading.validation if is_new else ():
            deque(map(is_new, documents_of(entry, Counter())), 0)  # type: ignore[arg-type]
        for entry in reading.inputs:
            tally = reading.tallies[entry.name] = Counter()
            for document in documents_of(entry, tally):
                if reading.share and int.from_bytes(_hash(document, 4), "big") % reading.share[1] != reading.share[0]:
                    tally["elsewhere"] += 1
                elif len(document) < selection.min_length and not isinstance(document, Continuation):
                    yield Item(entry.name, document, fate="short")
                elif is_new and not is_new(document):
                    yield Item(entry.name, document, fate="duplicate")
                else:
                    yield Item(entry.name, document, [reading.origin])


def _hold_out(items: Iterable[Item], val_fraction: float, fill: bool) -> Iterator[Item]:
    """With `fill`, one of the last two documents goes to a side that would be empty."""
    waiting: deque[Item] = deque()
    sides: set[str] = set()
    for item in items:
        if not item.splits:
            yield item
            continue
        item.splits = [side_of(item.document, val_fraction)]
        waiting.append(item)
        if len(waiting) > 2:
            sides.update(waiting[0].splits)
            yield waiting.popleft()
    if fill and len(waiting) == 1:
        raise UserError(
            "The input is a single document, so none can be held out for validation. "
            "Split it with --documents line or --documents block, add files, or pass --splits train."
        )
    sides.update(item.splits[0] for item in waiting)
    for side, item in zip(("train", "val"), waiting, strict=False):
        if fill and side not in sides:
            item.splits = [side]
    yield from waiting


def route(reading: Reading, selection: Selection, scratch: Path) -> Iterator[Item]:
    """Until the documents run out, or until every split is a small one that is full."""
    room = {split: SMALL_SPLITS[split][1] if split in SMALL_SPLITS else -1 for split in reading.splits}
    with contextlib.closing(_filtered(reading, selection, scratch)) as filtered:  # type: ignore[type-var]
        for item in _hold_out(filtered, reading.held_out, not selection.part) if reading.held_out else filtered:
            if item.splits:
                item.splits = [split for split in room if parent_of(split) == item.splits[0] and room[split]]
                if not item.splits:
                    reading.tallies[item.input]["elsewhere"] += 1
                    continue
                for split in item.splits:
                    room[split] -= 1
            yield item
            if not any(room.values()):
                return
