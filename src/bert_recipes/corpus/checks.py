"""Works out what a conversion will read and write, and checks it before the conversion starts."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from bert_recipes.console import notice
from bert_recipes.corpus.manifest import FILE_NAME, TOKENIZER_FOLDER, Manifest
from bert_recipes.corpus.routing import DEFAULT_VAL_FRACTION, SMALL_SPLITS, Reading, Selection, parent_of
from bert_recipes.corpus.writers import ShardFormat
from bert_recipes.errors import UserError, suggest
from bert_recipes.readers.inputs import Input, Source
from bert_recipes.tokenization.tokenizer import Tokenizer


def manifest_to_extend(
    root: Path, splits: Sequence[str], tokenizer: Tokenizer | None, name_of: Callable[[Path], str]
) -> Manifest:
    """Returns the manifest at `root`, or a new one, after checking that `splits` can be added to that corpus."""
    if existing := [root / split for split in splits if (root / split).exists()]:
        add_length = " To give it another length, pass only --out_root and --add_length." if tokenizer else ""
        raise UserError(
            f"{name_of(existing[0])} already exists. Use another --out_root, or delete that folder first.{add_length}"
        )
    fingerprint = tokenizer.fingerprint if tokenizer else None
    location = name_of(root)
    path = root / FILE_NAME
    manifest = Manifest.parse(path.read_bytes(), name_of(path)) if path.exists() else Manifest()
    if manifest.part:
        raise UserError(f"{location} holds a part of a corpus, which takes no more splits. Use another --out_root.")
    manifest.splits = {name: split for name, split in manifest.splits.items() if (root / name).exists()}
    if not manifest.splits:
        if others := sorted(root.glob("[!.]*/index.json")):
            raise UserError(f"{name_of(others[0].parent)} holds shards from another converter. Use another --out_root.")
        folder = root / TOKENIZER_FOLDER
        has_tokenizer = (folder / "tokenizer.json").exists()
        if tokenizer and has_tokenizer and Tokenizer(name_of(folder), folder).fingerprint != fingerprint:
            raise UserError(f"{name_of(folder)} holds another tokenizer. Move it away, or use another --out_root.")
        return Manifest(tokenizer.name if tokenizer else None, fingerprint)
    if manifest.tokenizer_fingerprint != fingerprint:
        made = f"with --tokenizer {manifest.tokenizer_name}" if manifest.tokenizer_name else "without --tokenizer"
        raise UserError(f"The corpus at {location} was made {made}. Convert the same way, or use another --out_root.")
    return manifest


def val_fraction(source: Source, splits: Sequence[str], manifest: Manifest, asked: float | None) -> float | None:
    """Returns the share of training documents to hold out, or None. All splits of one corpus must agree on it."""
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


def check_splits(source: Source, splits: Sequence[str], manifest: Manifest) -> None:
    available = set(source.splits)
    if manifest.val_fraction and "train" in source.splits:
        available.add("val")
    available |= {small for small in SMALL_SPLITS if parent_of(small) in available}
    for split in splits:
        if split not in available:
            raise UserError(f"--splits: the source has no '{split}'. {suggest(split, available, 'splits')}")
    if not source.is_hub:
        for name in sorted(source.splits.keys() - {"train", *map(parent_of, splits)}):
            notice(f"The files of split {name} are left out. To convert them, add it to --splits.")


def settings_digest(source: Source, splits: Sequence[str], shards: ShardFormat, selection: Selection) -> str:
    """Returns a digest of the inputs and flags. It is equal for all parts of one conversion, on whichever machine."""
    inputs = {name: [entry.identity for entry in entries] for name, entries in source.splits.items()}
    part_count = selection.part[1] if selection.part else None
    chosen = [selection.val_fraction, selection.min_length, selection.deduplicate, part_count]
    return hashlib.sha256(json.dumps([inputs, sorted(splits), shards.identity, chosen]).encode()).hexdigest()


def _own_files(inputs: Sequence[Input], index: int, count: int) -> Sequence[Input]:
    """Returns the inputs that part `index` of `count` reads, or none if there are fewer files than parts."""
    if len(inputs) >= count:
        return inputs[index * len(inputs) // count : (index + 1) * len(inputs) // count]
    share = inputs[0].divide(index, count) if inputs[0].divide else None
    return [share] if share else []


def readings(source: Source, splits: Sequence[str], selection: Selection, held_out: float | None) -> list[Reading]:
    """Plans the passes over the source: one for each split that is needed, or for HDF5 shards each split and length."""

    def origin_of(split: str) -> str:
        return "train" if held_out and parent_of(split) == "val" else parent_of(split)

    planned = []
    for origin in dict.fromkeys(map(origin_of, splits)):
        for length in sorted({entry.length or 0 for entry in source.splits[origin]}):
            inputs = [entry for entry in source.splits[origin] if (entry.length or 0) == length]
            reading = Reading(inputs, origin, [split for split in splits if origin_of(split) == origin])
            if origin == "train":
                reading.held_out = held_out
                reading.validation = source.splits.get("val", ())
            if selection.part:
                # De-duplication needs all copies of a document in one part, so it divides by text and not by file.
                own = [] if selection.deduplicate else _own_files(inputs, *selection.part)
                if own:
                    reading.inputs = own
                else:
                    reading.share = selection.part
            planned.append(reading)
    if source.lengths and held_out:
        notice(
            "HDF5 shards usually hold each text several times, so held-out sequences may overlap the training ones. "
            "For a clean validation loss, give files named `training` and `test` that were made of different text."
        )
    return planned
