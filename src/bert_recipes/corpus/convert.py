"""A conversion from start to end. Shards are staged, and move into place only when all of them are written."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock, Timeout

from bert_recipes.console import notice, say
from bert_recipes.corpus.manifest import FILE_NAME, TOKENIZER_FOLDER, Manifest
from bert_recipes.corpus.sources import Input, Source
from bert_recipes.corpus.splits import DEFAULT_VAL_FRACTION, SMALL_SPLITS, hold_out, parent_of
from bert_recipes.corpus.tokenizer import Ids, Tokenizer
from bert_recipes.corpus.writers import ShardFormat, SplitWriter
from bert_recipes.errors import UserError, first_line, suggest

STAGING = ".incomplete"
_CHARACTERS_PER_BATCH = 1 << 20
_SECONDS_BETWEEN_REPORTS = 30

Routed = tuple[str, str]  # The source's split, and a document.


def convert(
    source: Source,
    root: Path,
    splits: Sequence[str],
    shards: ShardFormat,
    val_fraction: float | None = None,
    take_shards: Callable[[], None] | None = None,
) -> Manifest:
    """Adds `splits` to the corpus at `root`, which may be new. `take_shards` may move finished ones away."""
    staging = root / STAGING
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".lock", timeout=0):
            manifest = _manifest_to_extend(root, splits, shards.tokenizer)
            manifest.val_fraction = _val_fraction(source, splits, manifest, val_fraction)
            _check_splits(source, splits, manifest)
            shutil.rmtree(staging, ignore_errors=True)  # Left by a conversion that was killed.
            try:
                _write_splits(source, staging, splits, shards, manifest, take_shards)
                _publish(staging, root, splits, shards.tokenizer, manifest)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except Timeout:
        raise UserError(f"Another conversion is writing to {root}. Wait for it, or use another --out_root.") from None
    except OSError as error:
        raise UserError(f"{root} cannot be written: {first_line(error)}. Free it, or use another --out_root.") from None
    return manifest


def _manifest_to_extend(root: Path, splits: Sequence[str], tokenizer: Tokenizer | None) -> Manifest:
    if taken := [split for split in splits if (root / split).exists()]:
        raise UserError(f"{root / taken[0]} already exists. Use another --out_root, or delete that folder first.")
    fingerprint = tokenizer.fingerprint if tokenizer else None
    path = root / FILE_NAME
    manifest = Manifest.parse(path.read_bytes(), str(path)) if path.exists() else Manifest()
    manifest.splits = {name: split for name, split in manifest.splits.items() if (root / name).exists()}
    if not manifest.splits:
        if others := sorted(root.glob("[!.]*/index.json")):
            raise UserError(f"{others[0].parent} holds shards from another converter. Use another --out_root.")
        folder = root / TOKENIZER_FOLDER
        if tokenizer and (folder / "tokenizer.json").exists() and Tokenizer(str(folder)).fingerprint != fingerprint:
            raise UserError(f"{folder} holds another tokenizer. Move it away, or use another --out_root.")
        return Manifest(tokenizer.name if tokenizer else None, fingerprint)
    if manifest.tokenizer_fingerprint != fingerprint:
        made = f"with --tokenizer {manifest.tokenizer_name}" if manifest.tokenizer_name else "without --tokenizer"
        raise UserError(f"The corpus at {root} was made {made}. Convert the same way, or use another --out_root.")
    return manifest


def _val_fraction(source: Source, splits: Sequence[str], manifest: Manifest, asked: float | None) -> float | None:
    """The share of training documents to hold out. All splits of one corpus must agree on it."""
    if "val" in source.splits:
        if asked is not None:
            raise UserError("--val_fraction is for a source with no validation split, and this has one. Leave it out.")
        return None
    if asked is None and manifest.val_fraction is None and "val" not in map(parent_of, splits):
        return None
    fraction = asked or manifest.val_fraction or DEFAULT_VAL_FRACTION
    if manifest.splits and fraction != manifest.val_fraction:
        raise UserError(
            f"The corpus's other splits were made with --val_fraction {manifest.val_fraction or 0}, so validation "
            "documents could also be in training. Convert all splits in one command, into another --out_root."
        )
    return fraction


def _check_splits(source: Source, splits: Sequence[str], manifest: Manifest) -> None:
    available = {*source.splits, *(["val"] if manifest.val_fraction and "train" in source.splits else [])}
    available |= {small for small in SMALL_SPLITS if parent_of(small) in available}
    for split in splits:
        if split not in available:
            raise UserError(f"--splits: the source has no '{split}'. {suggest(split, available, 'splits')}")
    if not source.is_hub:
        for name in sorted(source.splits.keys() - {"train", *map(parent_of, splits)}):
            notice(f"The files of split {name} are left out. To convert them, add it to --splits.")


def _write_splits(
    source: Source,
    staging: Path,
    splits: Sequence[str],
    shards: ShardFormat,
    manifest: Manifest,
    take_shards: Callable[[], None] | None,
) -> None:
    writers = {split: SplitWriter(staging, split, shards) for split in splits}

    def origin_of(split: str) -> str:
        return "train" if manifest.val_fraction and parent_of(split) == "val" else parent_of(split)

    for origin in dict.fromkeys(map(origin_of, splits)):
        texts = _documents(source.splits[origin])
        texts = _with_pauses(texts, take_shards) if take_shards else texts
        held_out = manifest.val_fraction if origin == "train" else None
        routed = hold_out(texts, held_out) if held_out else ((origin, text) for text in texts)
        _fill({split: writers[split] for split in splits if origin_of(split) == origin}, routed, shards.tokenizer)
    for split, writer in writers.items():
        if not writer.documents:
            raise UserError(f"Split {split} would hold no token. Give more text, or a larger --val_fraction.")
        manifest.splits[split] = writer.finish()


def _documents(inputs: Sequence[Input]) -> Iterator[str]:
    for entry in inputs:
        kept = empty = 0
        report_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        for text in entry.documents():
            if not text or text.isspace():
                empty += 1
                continue
            kept += 1
            yield text
            if time.monotonic() > report_at:
                say(f"{entry.name}: {kept:,} documents so far")
                report_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        if not kept:
            raise UserError(f"{entry.name} holds no text. Replace it, or leave it out.")
        say(f"{entry.name}: {kept:,} documents ({entry.form()})" + (f", {empty:,} empty ones skipped" if empty else ""))


def _with_pauses(texts: Iterable[str], pause: Callable[[], None]) -> Iterator[str]:
    """Shards are written by the thread that reads, so none is half written during a pause."""
    characters = 0
    for text in texts:
        yield text
        if (characters := characters + len(text)) >= _CHARACTERS_PER_BATCH:
            characters = 0
            pause()


def _fill(writers: dict[str, SplitWriter], routed: Iterable[Routed], tokenizer: Tokenizer | None) -> None:
    """Writes until the documents run out, or until every split is a small one that is full."""
    wanting = dict(writers)
    wanted = (item for item in routed if item[0] in map(parent_of, wanting))
    tokenless = 0
    for side, document in _tokenized(wanted, tokenizer) if tokenizer else wanted:
        if not len(document):
            tokenless += 1
            continue
        for split in [split for split in wanting if parent_of(split) == side]:
            wanting[split].add(document)
            if split in SMALL_SPLITS and wanting[split].documents == SMALL_SPLITS[split][1]:
                del wanting[split]
        if not wanting:
            break
    if tokenless:
        notice(f"{tokenless:,} documents were skipped, as the tokenizer makes no token of them.")


def _batches(routed: Iterable[Routed]) -> Iterator[list[Routed]]:
    batch, characters = [], 0
    for item in routed:
        batch.append(item)
        characters += len(item[1])
        if characters >= _CHARACTERS_PER_BATCH:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _tokenized(routed: Iterable[Routed], tokenizer: Tokenizer) -> Iterator[tuple[str, Ids]]:
    """The tokenizer's threads work on the next batch while this one is written."""

    def encode(batch: list[Routed]) -> Iterable[tuple[str, Ids]]:
        return zip([side for side, _ in batch], tokenizer.encode([text for _, text in batch]), strict=True)

    with ThreadPoolExecutor(2) as pool:
        pending = []
        for batch in _batches(routed):
            pending.append(pool.submit(encode, batch))
            if len(pending) > 2:
                yield from pending.pop(0).result()
        for future in pending:
            yield from future.result()


def _publish(staging: Path, root: Path, splits: Sequence[str], tokenizer: Tokenizer | None, manifest: Manifest) -> None:
    if tokenizer:
        files = tokenizer.to_files()
        folder = root / TOKENIZER_FOLDER
        if not (folder / "tokenizer.json").exists():
            folder.mkdir(exist_ok=True)
            for name, text in files.items():
                (folder / name).write_text(text, "utf-8")
        manifest.tokenizer_files = [name for name in sorted(files) if (folder / name).exists()]
    for split in splits:
        (staging / split).rename(root / split)
    manifest.write(root)
