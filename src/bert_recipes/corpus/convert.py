"""A conversion from start to end.

It is written in segments whose bounds depend on the documents alone. After a kill, the documents are read again and
compared with the finished segments, which are neither tokenized nor written again.
"""

import hashlib
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bert_recipes.console import notice, say
from bert_recipes.corpus import plan, report
from bert_recipes.corpus.manifest import Manifest, Part, Split
from bert_recipes.corpus.routing import Item, Reading, Selection, route
from bert_recipes.corpus.staging import RECORDS, Remote, Segment, Staging, writing_to
from bert_recipes.corpus.tokenizing import all_cores, runs_of, tokenized
from bert_recipes.corpus.writers import ShardFormat, SplitWriter
from bert_recipes.errors import UserError
from bert_recipes.readers.sources import Source

CHARACTERS_PER_SEGMENT = 1 << 27  # About a shard for each view.
_SECONDS_BETWEEN_REPORTS = 30


@dataclass(frozen=True)
class Job:
    source: Source
    splits: Sequence[str]
    shards: ShardFormat
    selection: Selection = Selection()  # noqa: RUF009 - It is frozen.
    workers: int | None = None
    allow_unknown: bool = False


class _Outdated(Exception):
    """An earlier try's segment was made of other documents, and finding that out has used up this one's."""


def convert(job: Job, root: Path, remote: Remote | None = None) -> Manifest:
    """Adds the job's splits to the corpus at `root`, which may be new."""
    source, splits, tokenizer = job.source, job.splits, job.shards.tokenizer
    with writing_to(root):
        staging = Staging(root, remote)
        if (published := staging.finish_publishing()) and published.splits.keys() >= {*splits}:
            notice("An earlier conversion was killed as it moved its shards into place. That has now been finished.")
            return published
        manifest = plan.manifest_to_extend(root, splits, tokenizer)
        if job.selection.part and manifest.splits:
            raise UserError(f"{root} holds a corpus. Give each part an --out_root of its own.")
        manifest.val_fraction = plan.val_fraction(source, splits, manifest, job.selection.val_fraction)
        plan.check_splits(source, splits, manifest)
        readings = plan.readings(source, splits, job.selection, manifest.val_fraction)
        try:
            try:
                _Conversion(job, staging).run(readings)
            except _Outdated:
                notice("The text or the settings have changed since an earlier try, so the rest is converted again.")
                _Conversion(job, staging := Staging(root, remote)).run(readings)
        except BaseException:
            if not (staging.folder / RECORDS / "0.json").exists():
                staging.discard()
            raise
        if job.selection.part:
            settings = plan.settings_digest(source, splits, job.shards, job.selection)
            manifest.part = Part(*job.selection.part, settings, list(splits))
        else:
            check_filled(staging.totals(), splits)
        staging.publish(manifest, tokenizer.to_files() if tokenizer else {})
    return manifest


def check_filled(totals: dict[str, Split], splits: Iterable[str]) -> None:
    for name in splits:
        if name not in totals or not all(view.sequences for view in totals[name].views):
            raise UserError(f"Split {name} would hold no token. Give more text, or a larger --val_fraction.")


class _Conversion:
    def __init__(self, job: Job, staging: Staging) -> None:
        self._job, self._staging, self._tokenizer = job, staging, job.shards.tokenizer
        self._total = Counter[str]()
        self._report_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS

    def run(self, readings: Sequence[Reading]) -> None:
        staging, counted = self._staging, set[str]()
        staging.folder.mkdir(exist_ok=True)
        for reading in readings:
            items = route(reading, self._job.selection, staging.folder / ".seen")
            items = report.with_first_looks(items, self._tokenizer) if self._tokenizer else items
            for run in runs_of(items, CHARACTERS_PER_SEGMENT):
                # The views of HDF5 shards hold the same text, which the shortest one counts.
                segment = self._segment(reading, run, counts=reading.origin not in counted)
                for name, tally in segment.tallies.items():
                    reading.tallies[name].update(tally)
            counted.add(reading.origin)
            for entry in (entry for entry in reading.inputs if entry.name in reading.tallies):
                report.report_input(entry, reading.tallies[entry.name], bool(self._tokenizer), self._job.allow_unknown)
        if self._tokenizer:
            report.check_unknown(self._tokenizer, self._total, self._job.allow_unknown, is_final=True)

    def _segment(self, reading: Reading, run: Iterator[Item], counts: bool) -> Segment:
        staging = self._staging
        digest = hashlib.blake2b(repr([self._job.shards.identity, reading.splits, counts]).encode())
        run = _digested(run, digest)
        if segment := staging.left_by_an_earlier_try():
            deque(run, 0)
            if segment.digest != digest.hexdigest():
                staging.forget_the_rest()
                raise _Outdated
            staging.keep(segment)
            for tally in segment.tallies.values():
                self._total.update(tally)
            say(f"kept from an earlier try: {self._total['written']:,} documents")
            return segment
        staging.forget_the_rest()
        length = reading.inputs[0].length
        writers = {split: SplitWriter(staging.work, split, self._job.shards, length) for split in reading.splits}
        tallies = self._write(run, writers)
        splits = {name: writer.finish() for name, writer in writers.items()}
        splits = splits if counts else {name: Split(0, 0, split.views) for name, split in splits.items()}
        staging.add(segment := Segment(digest.hexdigest(), splits, tallies), staging.work)
        return segment

    def _write(self, run: Iterator[Item], writers: dict[str, SplitWriter]) -> dict[str, dict[str, int]]:
        tokenizer, total = self._tokenizer, self._total
        tallies = defaultdict[str, Counter[str]](Counter)
        for item, document, tokens, unknown in tokenized(run, tokenizer, self._job.workers or all_cores()):
            fate, tally = item.fate if len(document) else "tokenless", tallies[item.input]
            tally[fate] += 1
            tally[f"{fate} tokens"] += tokens
            if fate != "written":
                continue
            for split in item.splits:
                writers[split].add(document, tokens)
            tally["unknown"] += unknown
            total["written"] += 1
            total["written tokens"] += tokens
            total["unknown"] += unknown
            if tokenizer:
                report.check_unknown(tokenizer, total, self._job.allow_unknown, is_final=False)
            if time.monotonic() > self._report_at:
                say(f"{total['written']:,} documents so far, now from {item.input}")
                self._report_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        return {name: dict(tally) for name, tally in tallies.items()}


def _digested(items: Iterable[Item], digest: Any) -> Iterator[Item]:
    for item in items:
        digest.update(f"{item.input!a}{item.splits}{item.fate}{len(item.document)}:".encode())
        digest.update(item.document.encode())
        yield item
