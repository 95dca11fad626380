"""Adds a sequence length to a finished corpus, from the tokens that it already holds.

Each new view is staged a segment at a time, in a folder of its own, so an unfinished conversion of another split is
left alone. The manifest names a view only once it is in place, so the corpus can be trained on at any moment.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from bert_recipes.console import notice, say
from bert_recipes.corpus.estimate import IF_WRONG, check_room
from bert_recipes.corpus.manifest import FILE_NAME, TOKENIZER_FOLDER, Manifest, Split
from bert_recipes.corpus.staging import RECORDS, STAGING, Segment, Staging, stored_file, writing_to
from bert_recipes.corpus.stored import Origin, StoredView, find_origin
from bert_recipes.corpus.writers import ShardFormat, view_writer
from bert_recipes.durable import flush_to_disk
from bert_recipes.errors import UserError, suggest
from bert_recipes.tokenization.tokenizer import Tokenizer

_BYTES_AROUND_A_SAMPLE = 12  # MDS also stores a sample's offset, its size, and the shape of its array.


def add_lengths(
    root: Path, lengths: Sequence[int], splits: Sequence[str], allow_inexact: bool, check_disk: bool
) -> Manifest:
    """Adds a view for each of `lengths` to each of `splits`, or to every split if `splits` is empty."""
    with writing_to(root):
        manifest = Staging(root).finish_publishing() or Manifest.parse((root / FILE_NAME).read_bytes(), str(root))
        tokenizer = _tokenizer(root, manifest)
        missing = _missing_views(root, manifest, lengths, splits)
        for length in lengths:
            tokenizer.room(length)  # This raises if the length is too short for the special tokens.
        origins = {name: find_origin(root, name, manifest.splits[name], tokenizer, allow_inexact) for name in missing}
        views = [(name, length, _staging(root, name, length)) for name in missing for length in missing[name]]
        for name, length, staging in views:
            _take_back_unlisted_view(staging, f"{name}/{length}")
        if check_disk:
            needed = sum(
                _bytes_left(origins[name].view, manifest.splits[name], tokenizer, length, staging)
                for name, length, staging in views
            )
            check_room(needed, root, "Adding that", f"Make room, and run the same command. {IF_WRONG}")
        for name, length, staging in views:
            _write_view(origins[name], name, length, tokenizer, staging)
            _publish_view(staging, manifest, name)
    return manifest


def _staging(root: Path, split: str, length: int) -> Staging:
    return Staging(root, name=f"{STAGING}-{split}-{length}")


def _tokenizer(root: Path, manifest: Manifest) -> Tokenizer:
    if manifest.part:
        raise UserError(f"{root} is only a part of a corpus. Add the length after `bert-recipes merge`.")
    if not manifest.tokenizer_fingerprint:
        raise UserError(f"{root} holds text, which serves any length as it is. Set max_seq_len when you train.")
    folder = root / TOKENIZER_FOLDER
    tokenizer = Tokenizer(str(folder)) if folder.is_dir() else None
    if not tokenizer or tokenizer.fingerprint != manifest.tokenizer_fingerprint:
        raise UserError(f"{folder} does not hold {manifest.tokenizer_name}, which made the shards. Restore it.")
    return tokenizer


def _missing_views(
    root: Path, manifest: Manifest, lengths: Sequence[int], splits: Sequence[str]
) -> dict[str, list[int]]:
    """Returns the lengths that each split lacks."""
    present = [name for name in manifest.splits if (root / name).exists()]  # A user may delete a split.
    missing: dict[str, list[int]] = {}
    for name in splits or present:
        if name not in present:
            raise UserError(f"--splits: {root} has no '{name}'. {suggest(name, present, 'splits')}")
        known = [view.max_seq_len or 0 for view in manifest.splits[name].views]
        for length in lengths:
            if length in known:
                notice(f"Split {name} already has length {length}.")
                _staging(root, name, length).discard()  # A kill may have come just after the manifest was written.
                continue
            missing.setdefault(name, []).append(length)
            if length < max(known):
                notice(
                    f"A run whose max_seq_len is up to {length} reads the shortest view of {name} that is long enough. "
                    "If that becomes the new one, the run can no longer resume, because its data has changed. "
                    "Go on from its checkpoint with load_path=CHECKPOINT load_mode=new_phase."
                )
    return missing


def _take_back_unlisted_view(staging: Staging, path: str) -> None:
    """Moves a view back into staging if a kill came between moving it into place and writing the manifest."""
    placed = staging.root / path
    if not placed.exists():
        return
    if not (staging.folder / RECORDS).exists() or (staging.folder / path).exists():
        raise UserError(f"{placed} exists, but {FILE_NAME} does not list it. Move it away, and run the same command.")
    placed.rename(staging.folder / path)


def _bytes_left(origin: StoredView, split: Split, tokenizer: Tokenizer, length: int, staging: Staging) -> float:
    """Estimates the disk space that the unwritten part of a new view needs."""
    tokens = split.tokens or 0
    room = tokenizer.room(length)
    sequences = max(tokens / room + split.documents / 2, split.documents)  # A document's last one is about half full.
    raw = (tokens + sequences * (length - room)) * tokenizer.dtype.itemsize + sequences * _BYTES_AROUND_A_SAMPLE
    shards = origin.files.shards
    compression = sum(stored_file(shard)["bytes"] for shard in shards) / sum(s["raw_data"]["bytes"] for s in shards)
    staged = sum(path.stat().st_size for path in staging.folder.rglob("shard.*"))
    return max(raw * compression - staged, 0)


def _write_view(origin: Origin, split: str, length: int, tokenizer: Tokenizer, staging: Staging) -> None:
    """Writes the new view into staging, packed and compressed in the same way as its origin."""
    view = origin.view
    shards = ShardFormat(tokenizer, compression=view.files.shards[0]["compression"], pack=view.is_packed)
    digest = hashlib.blake2b(view.files.index)
    documents = 0
    for segment in origin.segments():
        digest.update(segment.sizes.tobytes())
        documents += len(segment.sizes)
        earlier = staging.resumable_segment()
        if earlier and earlier.digest == digest.hexdigest():
            staging.keep(earlier)
            say(f"{split}/{length}: {documents:,} documents kept from an earlier try")
        else:
            staging.drop_later_segments()
            writer = view_writer(staging.work, split, tokenizer, length, shards)
            for document in segment.read():
                writer.add(document)
            staging.add(Segment(digest.hexdigest(), {split: Split(0, 0, [writer.finish()])}), staging.work)
            say(f"{split}/{length}: {documents:,} documents so far")


def _publish_view(staging: Staging, manifest: Manifest, split: str) -> None:
    (view,) = staging.totals()[split].views
    staging.write_indexes()
    (staging.folder / view.path).rename(staging.root / view.path)
    flush_to_disk(staging.root / split)
    views = manifest.splits[split].views
    views[:] = sorted([*views, view], key=lambda view: view.max_seq_len or 0)
    manifest.write(staging.root)
    staging.discard()
