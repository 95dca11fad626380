"""Runs a cleaning from start to end, in five stages: reading, counting lines, filtering, finding copies, and writing.

A stage's folder is named after all that decides it, so a rerun keeps the stages that a changed flag does not touch.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from bert_recipes.cleaning import copies, lines
from bert_recipes.cleaning.folder import Output, digest_of, open_output
from bert_recipes.cleaning.report import check_most_is_left, plain, summed
from bert_recipes.cleaning.shards import save_array
from bert_recipes.cleaning.stages import Filter, Reader, Writer
from bert_recipes.console import notice, say
from bert_recipes.corpus.groups import groups_of, stored_bytes, versions_of
from bert_recipes.corpus.manifest import write_revisions
from bert_recipes.errors import UserError
from bert_recipes.executors.executor import Executor
from bert_recipes.readers.folders import CLEANING
from bert_recipes.readers.inputs import Input, Source
from bert_recipes.tokenization.shingles import HashedWords, Hashes

SHARD_CHARACTERS = (4_000_000, 128_000_000)  # The least and the most.
_STORED_BYTES_A_SHARD_CHARACTER = 200
_SPLITS = ("test", "val", "train")  # Of two copies the earlier one stays, so held-out text keeps its own.
_INPUTS_LISTED = 20


@dataclass(frozen=True)
class Cleaning:
    source: Source
    languages: frozenset[str]
    excluded: tuple[Hashes, list[int]] | None
    skipped: Sequence[str]
    allowed: Sequence[str]  # The steps that may remove most of the text.
    executor: Executor


def _splits(source: Source) -> dict[str, list[Input]]:
    if source.lengths:
        raise UserError("HDF5 shards hold token ids, not text. Name the text itself.")
    names = [name for name in _SPLITS if name in source.splits] if "train" in source.splits else [*source.splits]
    if others := sorted(source.splits.keys() - {*names}):
        notice(f"Only train, val and test are cleaned, so these splits are left out: {', '.join(others)}.")
    return {name: source.splits[name] for name in names}


def _report_inputs(inputs: Sequence[Input], found: Counter[str]) -> None:
    for entry in inputs:
        if not found[entry.name]:
            raise UserError(f"{entry.name} holds no text. Replace it, or leave it out.")
    for entry in inputs[:_INPUTS_LISTED]:
        say(f"{entry.name} ({entry.form()}): {found[entry.name]:,} documents read")
    if rest := inputs[_INPUTS_LISTED:]:
        say(f"{len(rest):,} more files: {sum(found[entry.name] for entry in rest):,} documents read")


def _total(results: Sequence[dict[str, Any]], key: str) -> Counter[str]:
    total = Counter[str]()
    for result in results:
        total.update(result[key])
    return total


def _run(cleaning: Cleaning, output: Output, splits: dict[str, list[Input]], inputs_key: str, key: str) -> None:
    run, skipped = cleaning.executor.map, cleaning.skipped
    inputs = [entry for own in splits.values() for entry in own]
    groups = [(split, group) for split, own in splits.items() for group in groups_of(own)]
    size = int(np.clip(stored_bytes(inputs) // _STORED_BYTES_A_SHARD_CHARACTER, *SHARD_CHARACTERS))

    read = output.stage("read", inputs_key, size, "lines" in skipped, "addresses" in skipped)
    results = run("reading", Reader([group for _, group in groups], read, size, skipped), len(groups), read)
    _report_inputs(inputs, _total(results, "found"))
    counts = _total(results, "counts")
    of_shards = [(split, name) for (split, _), result in zip(groups, results, strict=True) for name in result["shards"]]
    shards = [read / name for _, name in of_shards]

    counted, tasks = output.stage("count", read.name), lines.counting_tasks(counts["keys"])
    if "lines" not in skipped:
        key_files = [shard.with_suffix(".npy") for shard in shards]
        run("counting lines", partial(lines.count, key_files, counted, tasks), tasks, counted)

    filtered = output.stage("filter", read.name, key)
    hashes, sizes = cleaning.excluded or (np.zeros(0, np.uint64), [])
    save_array(filtered / "excluded.npy", hashes)
    steps = Filter(shards, counted, tasks, filtered, skipped, cleaning.languages, sizes)
    removed = summed(run("filtering", steps, len(shards), filtered))
    check_most_is_left(removed, counts["characters"], cleaning.allowed)

    paired = None if "copies" in skipped else output.stage("pair", filtered.name)
    if paired:
        run("finding copies", partial(copies.find_pairs, filtered, paired), copies.BUCKETS, paired)

    written = output.stage("write", filtered.name)
    names = [f"{split if len(splits) > 1 else 'part'}-{number:05}" for number, (split, _) in enumerate(of_shards)]
    results = run("writing", Writer(names, filtered, paired, written), len(shards), written)
    removed |= summed(result["removed"] for result in results)
    check_most_is_left(removed, counts["characters"], cleaning.allowed)
    if not (kept := _total(results, "counts"))["documents"]:
        raise UserError("No document would be left. Check --language and --exclude, or --skip a step.")

    report = {
        "read": {name: counts[name] for name in ("documents", "characters")},
        "removed": plain(removed),
        "kept": {name: kept[name] for name in ("documents", "characters")},
        "masked": None if "addresses" in skipped else {name: counts[name] for name in ("emails", "ips")},
        "revisions": cleaning.source.revisions,
        "settings": key,
    }
    output.publish(written, report)


def clean(cleaning: Cleaning, out: Path) -> dict[str, Any]:
    """Returns the report. On a folder that the same command has finished, it does no more than that."""
    splits = _splits(cleaning.source)
    inputs_key = digest_of(versions_of(splits), cleaning.source.revisions)
    excluded = cleaning.excluded and xxhash.xxh3_64_hexdigest(cleaning.excluded[0].tobytes())
    key = digest_of(inputs_key, sorted(cleaning.languages), excluded, sorted({*cleaning.skipped}))
    with open_output(out) as output:
        if not (report := output.finished_report()):
            write_revisions(out / CLEANING, cleaning.source.revisions)
            HashedWords("")  # It builds its tables once, for all forked tasks.
            _run(cleaning, output, splits, inputs_key, key)
            report = output.finished_report()
    if not report or report["settings"] != key:
        raise UserError(f"{out} was cleaned from other files, or with other flags. Name another --out, or delete it.")
    return report
