"""Reads the training text before it is converted, to measure what repeats and to choose what is held out.

A first pass draws a sample by the documents' hashes. A second counts how many other documents have each of the sample's
shingles and lines. Validation then gets the documents whose text is their own.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bert_recipes.console import held_notices, notice, say
from bert_recipes.corpus.held_out import COMMON, HeldOut, key_of, shingles_of
from bert_recipes.corpus.routing import SMALL_SPLITS, Reading, documents_in, parent_of
from bert_recipes.readers.inputs import File
from bert_recipes.readers.plain import Continuation
from bert_recipes.tokenization.shingles import HashIndex

VAL_MB = 5  # About a million tokens.
SURVEYED = 200_000_000  # The stored bytes that the sample is drawn from, and the characters that it is compared with.
_SURVEYED_FOR_A_REPORT = 20_000_000
_MOST_READ = 10  # Times that, in characters, where a few files are very large.
_FEWEST_FILES, _FEWEST_DOWNLOADS = 8, 3
_CANDIDATES = 4  # For each document that is wanted.
_FEWEST_CANDIDATES = 20
_DOCUMENTS_MEASURED = 2000
_MANY = 5  # What so many other documents have is boilerplate, and no sign of a near-copy.
_MOST_SHARED = 1 / 3  # Of the other shingles of a document whose text is its own.
_NOTEWORTHY = 0.05


@dataclass
class _Drawn:
    text: str
    key: int
    size: int  # In bytes.
    copies: int = 1


@dataclass(frozen=True)
class _Scope:
    """The part of the text that is read."""

    files: Sequence[File]
    min_length: int
    scale: float = 1  # All files' size over these files'.
    most_documents: int | None = None
    most_characters: float = math.inf
    most_of_a_file: float = math.inf

    def _documents(self) -> Iterator[str | None]:
        for file in self.files:
            characters = 0
            for text in documents_in(file, Counter()):
                if len(text) >= self.min_length or isinstance(text, Continuation):
                    yield str(text)
                if (characters := characters + len(text)) > self.most_of_a_file:
                    yield None
                    break

    def texts(self, most_characters: float = math.inf) -> Iterator[str | None]:
        """Yields the documents, and None wherever some are left unread."""
        characters = 0
        for count, text in enumerate(self._documents(), 1):
            yield text
            characters += len(text or "")
            if count == self.most_documents or characters > min(most_characters, self.most_characters):
                yield None
                return


def _scope(reading: Reading, min_length: int, cap: int, is_hub: bool) -> _Scope:
    files, budget = [file for entry in reading.inputs for file in entry.files], SURVEYED * max(cap / (VAL_MB * 1e6), 1)
    if not reading.held_out:
        documents = SMALL_SPLITS["train_small"][1] if reading.is_trial else None
        return _Scope(files[:1] if is_hub else files, min_length, 1, documents, _SURVEYED_FOR_A_REPORT)
    if reading.is_trial:
        shares = {"train": 1, "val": reading.held_out}
        needed = (SMALL_SPLITS[name][1] / shares[parent_of(name)] for name in reading.splits if name in SMALL_SPLITS)
        return _Scope(files, min_length, most_documents=int(max(needed)))
    if not all(file.size is not None for file in files):
        return _Scope(files, min_length, most_characters=budget)
    total = sum(file.size or 0 for file in files)
    count = max(math.ceil(len(files) * budget / max(total, 1)), _FEWEST_DOWNLOADS if is_hub else _FEWEST_FILES)
    if total > budget and count < len(files):  # A file's chance follows its size.
        ends = np.cumsum([file.size for file in files])
        files = [files[number] for number in np.unique(np.searchsorted(ends, (np.arange(count) + 0.5) / count * total))]
    sizes = [file.size or 0 for file in files]
    if sum(sizes) > budget / 10:
        say(f"Reading {len(files):,} file(s) first, to choose the validation documents.")
    most = _MOST_READ * budget / min(len(files), _FEWEST_FILES)
    return _Scope(files, min_length, total / max(sum(sizes), 1), most_of_a_file=most)


def _draw(texts: Iterable[str | None], share: float, most_bytes: int) -> list[_Drawn]:
    """Returns the distinct documents with the lowest keys, in that order: a share of all, or enough to measure."""
    drawn: dict[int, _Drawn] = {}
    negated: list[int] = []
    ceiling, size = 1 << 64, 0
    for text in filter(None, texts):
        if (key := key_of(text)) in drawn:
            drawn[key].copies += 1
        elif key < ceiling:
            drawn[key] = _Drawn(text, key, len(text.encode()))
            heapq.heappush(negated, -key)
            size += drawn[key].size
            while (size > most_bytes and len(drawn) > 2) or (
                len(drawn) > _DOCUMENTS_MEASURED and -negated[0] > share * 2**64
            ):
                ceiling = -heapq.heappop(negated)
                size -= drawn.pop(ceiling).size
    return [drawn[key] for key in sorted(drawn)]


def _lines_of(text: str) -> set[str]:
    return {line for line in map(str.strip, text.split("\n")) if len(line) > 3} if "\n" in text else set()


class _Comparison:
    """Counts the training documents that have each shingle and line of a sample, and each shingle of `validation`."""

    def __init__(self, sample: Sequence[_Drawn], validation: Sequence[_Drawn], texts: Iterable[str | None]) -> None:
        self.sample = sample
        self.validation = validation
        own = [np.unique(shingles_of(drawn.text)) for drawn in (*sample, *validation)]
        self.index = HashIndex(np.unique(np.concatenate(own)))
        self.places = [np.searchsorted(self.index.hashes, shingles).astype(np.int32) for shingles in own]
        self.counts = np.bincount(np.concatenate(self.places[: len(sample)]), minlength=len(self.index.hashes))
        self.lines = Counter(line for drawn in sample for line in _lines_of(drawn.text))
        self.has_read_all = True
        keys = {drawn.key for drawn in sample}
        for text in texts:
            if text is None:
                self.has_read_all = False
            elif key_of(text) not in keys:
                self.counts[self.index.find(shingles_of(text))[1]] += 1
                self.lines.update(self.lines.keys() & _lines_of(text))

    def others(self, number: int) -> np.ndarray:
        """Returns for each shingle of a document how many other training documents have it."""
        return self.counts[self.places[number]] - (number < len(self.sample))

    def report(self, is_whole: bool, advice: str) -> None:
        is_copy = [(self.others(number) > 0).mean() > 0.5 for number in range(len(self.places))]
        copied = [drawn.copies > 1 or is_copy[number] for number, drawn in enumerate(self.sample)]
        copies = np.average(copied, weights=[drawn.copies for drawn in self.sample])
        lines = [self.lines[line] >= _MANY for drawn in self.sample for line in _lines_of(drawn.text)]
        repeated, least = sum(lines) / max(len(lines), 1), "" if is_whole else "at least "
        say(
            f"In a sample of the text, {least}{copies:.1%} of the documents have a copy or a near-copy, "
            f"and {least}{repeated:.1%} of the lines repeat across documents."
        )
        if (leaked := sum(is_copy[len(self.sample) :]) / max(len(self.validation), 1)) >= _NOTEWORTHY:
            notice(f"{least}{leaked:.0%} of val has a near-copy in train, so its loss will be too low.".capitalize())
        if advice and max(copies, repeated, leaked) >= _NOTEWORTHY:
            say(f"To remove them, convert the output of: {advice}")


def _doubt(others: np.ndarray) -> float:
    """Returns 0 if a document's text is its own, 1 if it has a few near-copies, and more if most of it is common."""
    rare = others[others < _MANY]
    if len(rare) < len(others) / 2:
        return 2 - np.mean(others == 0)
    return float(np.mean(rare > 0) > _MOST_SHARED)


def _choose(comparison: _Comparison, share: float, cap: int, is_whole: bool, settings: str) -> HeldOut:
    sample = comparison.sample
    below = [drawn for drawn in sample if drawn.key < share * 2**64]
    wanted = max(min(len(below), len(sample) - 1), 1)
    doubts = [
        _doubt(comparison.others(n)) for n in range(min(max(_CANDIDATES * wanted, _FEWEST_CANDIDATES), len(sample)))
    ]
    chosen: list[int] = []
    size, is_capped = 0, False
    for number in sorted(range(len(doubts)), key=doubts.__getitem__):
        if chosen and size + sample[number].size * sample[number].copies > cap:
            is_capped = True
            if size > cap / 2:
                break
        elif len(chosen) < wanted:
            chosen.append(number)
            size += sample[number].size * sample[number].copies
        if len(chosen) == wanted:
            break
    if is_capped:
        notice(f"val is kept to {cap / 1e6:g} MB, which is less than --val_fraction. For more, pass --val_mb.")
    if (common := sum(doubts[number] > 1 for number in chosen)) > _NOTEWORTHY * len(chosen):
        notice(f"{common:,} of the {len(chosen):,} documents of val are mostly text that many others have too.")
    is_common = comparison.counts > _MANY
    owners = np.full(len(is_common), COMMON, np.uint32)
    for owner, number in enumerate(chosen, 1):
        owners[comparison.places[number]] = owner
    owners[is_common] = COMMON
    places = np.flatnonzero(is_common | (owners != COMMON))
    keys = np.array([sample[number].key for number in chosen], np.uint64)
    may_have_twins = not is_whole or any(doubts[number] for number in chosen)
    held_out = HeldOut(settings, keys, comparison.index.hashes[places], owners[places], may_have_twins)
    if not any(doubts):
        return held_out
    sides = Counter(held_out.side_of(drawn.text) for drawn in sample[:_DOCUMENTS_MEASURED])
    if sides[None] <= sides["train"]:
        return held_out
    notice("Most documents are near-copies of those in val. They stay in train, so val's loss will be too low.")
    return replace(held_out, owners=np.full_like(held_out.owners, COMMON))


def survey(reading: Reading, min_length: int, cap: int, is_hub: bool, settings: str, advice: str) -> HeldOut | None:
    """Prints what repeats, with `advice` if that is much. It returns what the reading holds out, up to `cap` bytes."""
    scope = _scope(reading, min_length, cap, is_hub)
    share = (reading.held_out or 0) * scope.scale
    own_files = [] if is_hub else [file for entry in reading.validation for file in entry.files]
    with held_notices():  # The conversion gives them.
        if not (sample := _draw(scope.texts(), _CANDIDATES * share, 3 * cap)):
            return None
        validation = _draw(_Scope(own_files, min_length).texts(_SURVEYED_FOR_A_REPORT), 0, cap)
        comparison = _Comparison(sample, validation, scope.texts(SURVEYED))
    is_whole = comparison.has_read_all and len(scope.files) == sum(len(entry.files) for entry in reading.inputs)
    comparison.report(is_whole, advice)
    return _choose(comparison, share, cap, is_whole, settings) if reading.held_out else None
