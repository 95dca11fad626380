"""Writes a conversion in segments, whose bounds depend on the input alone.

After a kill, local files are read again and compared with the finished segments, which are neither tokenized nor
written again.

A hub data set cannot change within a commit, and reading it again would mean fetching it again. Each of its segments
therefore has a bookmark, and a rerun goes on from the last one.
"""

import base64
import dataclasses
import hashlib
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bert_recipes.console import notice, say
from bert_recipes.corpus import checks, estimate
from bert_recipes.corpus.manifest import Split
from bert_recipes.corpus.routing import SMALL_SPLITS, Item, Position, Reading, Router, Selection
from bert_recipes.corpus.staging import Segment, Staging
from bert_recipes.corpus.tokenizing import chunks_of, tokenized
from bert_recipes.corpus.writers import ShardFormat, SplitWriter
from bert_recipes.executors.executor import all_cores
from bert_recipes.readers.inputs import Source

CHARACTERS_PER_SEGMENT = 1 << 27  # About a shard for each view.
# A segment's downloads are kept until it is finished. Where most documents are passed over, this limit ends it first.
_DOWNLOADED_BYTES_PER_SEGMENT = 2_000_000_000
_SECONDS_BETWEEN_REPORTS = 30


@dataclass(frozen=True)
class Conversion:
    source: Source
    splits: Sequence[str]
    shards: ShardFormat
    selection: Selection = Selection()  # noqa: RUF009 - It is frozen.
    workers: int | None = None
    allow_unknown: bool = False
    check_disk: bool = True
    val_mb: float | None = None
    cleaning: str = ""  # The command that would clean the source.


class _Outdated(Exception):
    """An earlier try's segment holds other documents. Comparing consumed the new ones, so the reading must restart."""


def write_segments(conversion: Conversion, staging: Staging, readings: Sequence[Reading]) -> Staging:
    """Returns the staging that has them, and leaves each input's counts in its reading."""
    try:
        _Converter(conversion, staging).run(readings)
    except _Outdated:
        notice("The text or the settings have changed since an earlier try, so the rest is converted again.")
        staging = Staging(staging.root, staging.remote, staging.folder.name)
        _Converter(conversion, staging).run(readings)
    return staging


def report_readings(conversion: Conversion, readings: Sequence[Reading]) -> None:
    tokenizer, total = conversion.shards.tokenizer, Counter[str]()
    for reading in readings:
        for entry in reading.inputs:
            if tally := reading.tallies.get(entry.name):
                checks.report_input(entry, tally, bool(tokenizer), conversion.allow_unknown)
                total.update(tally)
    if tokenizer:
        checks.check_unknown(tokenizer, total, conversion.allow_unknown, is_final=True)


class _Converter:
    """Writes the segments of a conversion's readings, and reuses those that an earlier try has finished."""

    def __init__(self, conversion: Conversion, staging: Staging) -> None:
        self._conversion = conversion
        self._staging = staging
        self._tokenizer = conversion.shards.tokenizer
        self._total = Counter[str]()
        self._report_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        self._has_written = False

    def run(self, readings: Sequence[Reading]) -> None:
        self._staging.folder.mkdir(exist_ok=True)
        for number, reading in enumerate(readings):
            first = len(self._staging.done)
            self._convert(reading, later=readings[number + 1 :])
            for segment in self._staging.done[first:]:
                for name, tally in segment.tallies.items():
                    reading.tallies[name].update(tally)

    def _convert(self, reading: Reading, later: Sequence[Reading]) -> None:
        staging = self._staging
        router = Router(reading, self._conversion.selection, staging.folder / ".seen")
        key = self._bookmark_key(reading)
        # Downloads are deleted once they are read, except validation files that de-duplication will read again.
        is_read_again = (
            self._conversion.selection.deduplicate and reading.origin == "val" and any(r.validation for r in later)
        )
        unreleased = deque(enumerate(reading.inputs[0].files if key and not is_read_again else ()))

        def release_finished_files() -> None:
            while unreleased and unreleased[0][0] < router.position().file:
                unreleased.popleft()[1].release()

        def has_reached_byte_limit() -> bool:
            return router.bytes_passed > byte_limit

        if key:
            self._go_to_last_bookmark(router, key)
            release_finished_files()
        items = checks.with_tokenizer_check(router.items(), self._tokenizer) if self._tokenizer else router.items()
        for chunk in chunks_of(items, CHARACTERS_PER_SEGMENT, has_reached_byte_limit):
            settings = [self._conversion.shards.identity, reading.splits, reading.adds_to_totals]
            digest = hashlib.blake2b(repr(settings).encode())
            earlier = staging.resumable_segment()
            # A segment without a bookmark was made without this limit, and must be compared within the same bounds.
            is_limited = key and (not earlier or staging.bookmark(len(staging.done)))
            byte_limit = router.bytes_passed + _DOWNLOADED_BYTES_PER_SEGMENT if is_limited else float("inf")
            if earlier:
                for _ in _hashed_into(chunk, digest):  # Only the digest is needed.
                    pass
                if earlier.digest != digest.hexdigest():
                    staging.drop_later_segments()
                    raise _Outdated
                if bookmark := _bookmark(router, key):
                    staging.set_bookmark(earlier, bookmark)
                self._keep(earlier)
                self._say_what_is_kept()
            else:
                staging.drop_later_segments()
                if not self._has_written:
                    self._prepare_to_write(estimate.Rest(reading, *router.unfinished()), later)
                splits, tallies = self._write_splits(reading, _hashed_into(chunk, digest))
                staging.add(Segment(digest.hexdigest(), splits, tallies), staging.work, bookmark=_bookmark(router, key))
            release_finished_files()
        if reading.cuts_val_short and router.is_full:
            checks.note_short_val(router.position().taken)

    def _bookmark_key(self, reading: Reading) -> str | None:
        """Returns a digest of all that decides the reading's segments, or None if its input could have changed."""
        conversion = self._conversion
        entry = reading.inputs[0]
        if not conversion.source.revisions or entry.files[0].size is None:
            return None
        settings = [
            conversion.source.revisions,
            entry.identity,
            reading.splits,
            reading.held_out,
            SMALL_SPLITS,
            conversion.selection,
            conversion.shards.identity,
            len(self._staging.done),
            *([reading.chosen.digest] if reading.chosen else []),
        ]
        return hashlib.sha256(repr(settings).encode()).hexdigest()

    def _go_to_last_bookmark(self, router: Router, key: str) -> None:
        """Keeps the earlier try's segments that were made with this `key`, and moves the router past them."""
        staging = self._staging
        first = len(staging.done)

        def bookmark(number: int) -> dict[str, Any]:
            return staging.bookmark(number) or {}

        while (segment := staging.resumable_segment()) and bookmark(len(staging.done)).get("key") == key:
            self._keep(segment)
        if kept := range(first, len(staging.done)):
            hashes = (base64.b64decode(bookmark(number)["hashes"]) for number in kept)
            router.go_to(Position(**bookmark(kept[-1])["position"]), hashes)
            self._say_what_is_kept()

    def _keep(self, segment: Segment) -> None:
        self._staging.keep(segment)
        for tally in segment.tallies.values():
            self._total.update(tally)

    def _say_what_is_kept(self) -> None:
        say(f"kept from an earlier try: {self._total['written']:,} documents")

    def _prepare_to_write(self, current: estimate.Rest, later: Sequence[Reading]) -> None:
        """Checks the disk space. It runs before the first new segment, when it is known how much is left to do."""
        conversion = self._conversion
        staging = self._staging
        self._has_written = True
        staging.delete_stray_shards()
        if conversion.check_disk:
            rests = [estimate.Rest(r, [file for entry in r.inputs for file in entry.files]) for r in later]
            uploaded_after = CHARACTERS_PER_SEGMENT if staging.remote else None
            estimate.check_disk(
                [current, *rests], conversion.shards, conversion.selection, staging.root, uploaded_after
            )

    def _write_splits(
        self, reading: Reading, items: Iterator[Item]
    ) -> tuple[dict[str, Split], dict[str, dict[str, int]]]:
        """Writes one segment. Returns its splits, and each input's tally."""
        length = reading.inputs[0].length
        writers = {
            name: SplitWriter(self._staging.work, name, self._conversion.shards, length) for name in reading.splits
        }
        tallies = self._write(items, writers)
        splits = {name: writer.finish() for name, writer in writers.items()}
        if not reading.adds_to_totals:
            splits = {name: Split(0, 0, split.views) for name, split in splits.items()}
        return splits, tallies

    def _write(self, items: Iterator[Item], writers: dict[str, SplitWriter]) -> dict[str, dict[str, int]]:
        tokenizer = self._tokenizer
        total = self._total
        tallies = defaultdict[str, Counter[str]](Counter)
        for item, document, tokens, unknown in tokenized(items, tokenizer, self._conversion.workers or all_cores()):
            outcome = item.outcome if len(document) else "tokenless"
            tally = tallies[item.input]
            tally[outcome] += 1
            tally[f"{outcome} tokens"] += tokens
            if outcome != "written":
                continue
            for split in item.splits:
                writers[split].add(document, tokens)
            tally["unknown"] += unknown
            total["written"] += 1
            total["written tokens"] += tokens
            total["unknown"] += unknown
            if tokenizer:
                checks.check_unknown(tokenizer, total, self._conversion.allow_unknown, is_final=False)
            if time.monotonic() > self._report_at:
                say(f"{total['written']:,} documents so far, now from {item.input}")
                self._report_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        return {name: dict(tally) for name, tally in tallies.items()}


def _bookmark(router: Router, key: str | None) -> dict[str, Any] | None:
    """Returns what a rerun needs to go on from the router's position, or None if the reading has no `key`."""
    hashes = router.take_new_hashes()  # They are taken even with no key, so that they do not fill the memory.
    if key is None:
        return None
    position = dataclasses.asdict(router.position())
    return {"key": key, "position": position, "hashes": base64.b64encode(hashes).decode()}


def _hashed_into(items: Iterable[Item], digest: hashlib.blake2b) -> Iterator[Item]:
    """Yields the items unchanged, and adds each to `digest` on the way."""
    for item in items:
        digest.update(f"{item.input!a}{item.splits}{item.outcome}{len(item.document)}:".encode())
        digest.update(item.document.encode())
        yield item
