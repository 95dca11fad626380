"""Estimates how much disk space a conversion still needs, by converting a sample of its input."""

import contextlib
import io
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bert_recipes.console import amount, notice, say
from bert_recipes.corpus.routing import SMALL_SPLITS, Item, Reading, Selection, parent_of
from bert_recipes.corpus.tokenizing import tokenized
from bert_recipes.corpus.writers import ShardFormat, SplitWriter
from bert_recipes.errors import UserError
from bert_recipes.readers.inputs import File, Sample

IF_WRONG = "If the estimate is wrong, add --skip_disk_check."
_LARGEST_GROWTH = 1000  # No real text gives shards this many times the size of its files.
_CHARACTERS_CONVERTED = 1_000_000
_BYTES_OF_A_LARGE_FILE = 1_000_000
_LARGE_FILES_SAMPLED = 5
_SMALL_FILES_SAMPLED = 100
_BYTES_TO_REMEMBER_A_DOCUMENT = 48  # Under de-duplication: its hash in the database, and again in a segment's record.


@dataclass(frozen=True)
class Rest:
    """What is left of a reading."""

    reading: Reading
    files: Sequence[File]
    documents_done: int = 0  # How many documents of the first file are in finished segments.


@dataclass
class _Content:
    """What some files are expected to hold."""

    documents: float = 0
    characters: float = 0
    shard_bytes: float = 0  # It assumes that each document goes to one split.


def free_bytes(folder: Path) -> float:
    """Returns the free disk space, or infinity for a mounted store that reports a size of 0."""
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else float("inf")


def check_room(needed: float, folder: Path, what: str, fix: str) -> None:
    if needed > (free := free_bytes(folder)):
        raise UserError(
            f"{what} needs about {amount(round(needed))} of disk, and {folder} has {amount(round(free))} free. {fix}"
        )


def _files_to_sample(files: Sequence[File], reading: Reading) -> dict[File, float]:
    """Returns the files to sample, each with the share of the stored bytes that it stands for."""
    if reading.is_trial or any(file.bytes_to_fetch() for file in files):
        return {files[0]: 1.0}  # The conversion reads this one next, so nothing is fetched for the estimate alone.
    ends = np.cumsum([file.size for file in files])
    count = _LARGE_FILES_SAMPLED if ends[-1] > _BYTES_OF_A_LARGE_FILE * len(files) else _SMALL_FILES_SAMPLED
    picks = defaultdict[File, float](float)
    for number in np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1]):
        picks[files[number]] += 1 / count
    return picks


def _bytes_per_character(items: list[Item], reading: Reading, shards: ShardFormat) -> float:
    # The writers' notices are about the real conversion, and would be false here.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        writer = SplitWriter(Path(folder), "sample", shards, reading.inputs[0].length)
        for _, document, tokens, _ in tokenized(items, shards.tokenizer, workers=1):
            writer.add(document, tokens)
        writer.finish()
        written = sum(path.stat().st_size for path in Path(folder).rglob("shard.*"))
    return written / sum(len(item.document) for item in items)


def _content(files: Sequence[File], reading: Reading, shards: ShardFormat, selection: Selection) -> _Content:
    """Estimates what `files` hold from a sample of them. They must all be of one kind."""
    content = _Content()
    items = []
    names = {file: entry.name for entry in reading.inputs for file in entry.files}
    stored_bytes = sum(file.size or 0 for file in files)
    picks = _files_to_sample(files, reading)
    for file, weight in picks.items():
        sample = Sample(round(_CHARACTERS_CONVERTED * weight), selection.min_length)
        if reading.is_trial:
            sample.most_documents = max(SMALL_SPLITS[split][1] for split in reading.splits if split in SMALL_SPLITS)
        file.fill(sample)
        scale = weight * stored_bytes / ((file.size or 1) * sample.share)
        content.documents += sample.documents * scale
        content.characters += sample.characters * scale
        items += [Item(names[file], excerpt) for excerpt in sample.excerpts]
    if items:
        content.shard_bytes = content.characters * _bytes_per_character(items, reading, shards)
    return content


def _documents_written(reading: Reading, documents: float) -> float:
    """Counts a document once for each split that it goes to."""
    held_out = reading.held_out or 0
    if reading.cuts_val_short:
        documents = min(documents, SMALL_SPLITS["train_small"][1] / (1 - held_out))
    total = 0.0
    for split in reading.splits:
        share = held_out if held_out and parent_of(split) == "val" else 1 - held_out
        total += min(share * documents, SMALL_SPLITS[split][1]) if split in SMALL_SPLITS else share * documents
    return total


def _bytes_needed(rest: Rest, shards: ShardFormat, selection: Selection, most_characters: float) -> tuple[float, float]:
    """Returns the bytes of shards, and those of the working files that are deleted at the end."""
    reading = rest.reading
    kinds = defaultdict[str, list[File]](list)
    for file in rest.files:
        if file.size:
            kinds[file.kind].append(file)
    groups = list(kinds.values())
    if reading.is_trial:
        groups = groups[:1]
    contents = [_content(files, reading, shards, selection) for files in groups]
    found = sum(content.documents for content in contents)
    if not found:
        return 0, 0
    documents = max(found - rest.documents_done, 0) / (reading.share[1] if reading.share else 1)
    written = _documents_written(reading, documents)
    written_characters = written * sum(content.characters for content in contents) / found
    shard_bytes = written * sum(content.shard_bytes for content in contents) / found
    if written_characters > most_characters:
        shard_bytes *= most_characters / written_characters
    working_bytes = 0.0
    if selection.deduplicate:
        working_bytes += _BYTES_TO_REMEMBER_A_DOCUMENT * (written if reading.is_trial else documents)
    if not reading.is_trial:  # A segment may span two downloads, so the two largest must fit together.
        working_bytes += sum(sorted(file.bytes_to_fetch() for file in rest.files)[-2:])
    return shard_bytes, working_bytes


def _ways_to_need_less(shards: ShardFormat) -> str:
    ways = []
    if not shards.tokenizer:
        ways.append("add --tokenizer with a single --max_seq_len (about half the size)")
    if len(shards.lengths) > 1:
        ways.append("give a single --max_seq_len (--add_length adds others later)")
    if not shards.compression:
        ways.append("add --compression zstd (training unpacks the shards that it reads)")
    return f" To need less in a new conversion, {', or '.join(ways)}." if ways else ""


def check_disk(
    rests: Sequence[Rest], shards: ShardFormat, selection: Selection, root: Path, uploaded_after: int | None
) -> None:
    """Raises if what is left to convert would not fit on the disk.

    With `uploaded_after`, shards leave the disk each time that so many characters have been converted.
    """
    sizes = [file.size for rest in rests for file in rest.files]
    if None in sizes:
        notice("A stream does not tell its size, so the disk space for its shards cannot be estimated.")
        return
    if _LARGEST_GROWTH * sum(filter(None, sizes)) < free_bytes(root):
        return
    needs = [_bytes_needed(rest, shards, selection, uploaded_after or float("inf")) for rest in rests]
    shard_bytes, working_bytes = zip(*needs, strict=True)
    needed = (max(shard_bytes) if uploaded_after else sum(shard_bytes)) + max(working_bytes)
    if uploaded_after:
        folder = root.parent
        fix = "Make room, or point TMPDIR at a larger disk."
    else:
        folder = root
        fix = "Make room, or give an --out_root on a larger disk or on s3://."
        fix += _ways_to_need_less(shards)
    check_room(needed, folder, "What is left to convert", f"{fix} {IF_WRONG} Finished segments are kept.")
    say(f"What is left to convert needs about {amount(round(needed))} of disk.")
