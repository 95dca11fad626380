"""Checks a conversion.

Before it starts, this works out what it will read and write. While it runs, this reports what became of each input's
documents, and whether the tokenizer suits the text.
"""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bert_recipes.console import notice, say
from bert_recipes.corpus.manifest import FILE_NAME, TOKENIZER_FOLDER, Manifest
from bert_recipes.corpus.routing import DEFAULT_VAL_FRACTION, SMALL_SPLITS, Item, Reading, Selection, parent_of
from bert_recipes.corpus.writers import ShardFormat
from bert_recipes.errors import UserError, suggest
from bert_recipes.readers.inputs import Input, Source
from bert_recipes.readers.plain import LONGEST_DOCUMENT
from bert_recipes.tokenization.tokenizer import Tokenizer, show_first

MOST_UNKNOWN = 0.05
TOKENS_BEFORE_JUDGING = 200_000
_MOST_UNKNOWN_IN_ONE = 0.25
_NOTEWORTHY_UNKNOWN = 0.01
_DOCUMENTS_LOOKED_AT = 20
_SKIPPED = {
    "short": "short ones",
    "duplicate": "duplicates",
    "twin": "near-copies of val's",
    "tokenless": "tokenless ones",
}
_TRAIN_A_TOKENIZER = "`bert-recipes tokenizer` trains one on your text"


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


def settings_digest(
    source: Source, splits: Sequence[str], shards: ShardFormat, selection: Selection, held_out: str | None
) -> str:
    """Returns a digest of the inputs and flags. It is equal for all parts of one conversion, on whichever machine."""
    inputs = {name: [entry.identity for entry in entries] for name, entries in source.splits.items()}
    part_count = selection.part[1] if selection.part else None
    chosen: list[object] = [selection.val_fraction, selection.min_length, selection.deduplicate, part_count]
    chosen += [held_out] if held_out else []
    return hashlib.sha256(json.dumps([inputs, sorted(splits), shards.identity, chosen]).encode()).hexdigest()


def _inputs_of_part(inputs: Sequence[Input], index: int, count: int) -> Sequence[Input]:
    """Returns the inputs that part `index` of `count` reads, or none if there are fewer files than parts."""
    if len(inputs) >= count:
        return inputs[index * len(inputs) // count : (index + 1) * len(inputs) // count]
    share = inputs[0].divide(index, count) if inputs[0].divide else None
    return [share] if share else []


def readings(source: Source, splits: Sequence[str], selection: Selection, held_out: float | None) -> list[Reading]:
    """Plans the passes over the source: one for each split that is needed, or for HDF5 shards each split and length."""

    def origin_of(split: str) -> str:
        return "train" if held_out and parent_of(split) == "val" else parent_of(split)

    planned: list[Reading] = []
    for origin in dict.fromkeys(map(origin_of, splits)):
        for length in sorted({entry.length or 0 for entry in source.splits[origin]}):
            inputs = [entry for entry in source.splits[origin] if (entry.length or 0) == length]
            reading = Reading(inputs, origin, [split for split in splits if origin_of(split) == origin])
            reading.adds_to_totals = all(earlier.origin != origin for earlier in planned)
            reading.is_part = bool(selection.part)
            if origin == "train":
                reading.held_out = held_out
                reading.validation = source.splits.get("val", ())
            if selection.part:
                # De-duplication needs all copies of a document in one part, so it divides by text and not by file.
                of_part = [] if selection.deduplicate else _inputs_of_part(inputs, *selection.part)
                if of_part:
                    reading.inputs = of_part
                else:
                    reading.share = selection.part
            planned.append(reading)
    if source.lengths and held_out:
        notice(
            "HDF5 shards usually hold each text several times, so held-out sequences may overlap the training ones. "
            "For a clean validation loss, give files named `training` and `test` that were made of different text."
        )
    return planned


def report_input(entry: Input, tally: Counter[str], has_tokens: bool, allow_unknown: bool) -> None:
    """Prints one input's counts. It raises if the input gave nothing, or too many unknown tokens."""

    def counted(documents: int, label: str, tokens: int) -> str:
        return f"{documents:,} {label}" + (f" ({tokens:,} tokens)" if has_tokens and tokens else "")

    tokens = sum(tally[f"{outcome} tokens"] for outcome in ("written", *_SKIPPED))
    facts = [counted(tally["read"] + tally["empty"], "documents read", 0 if tally["elsewhere"] else tokens)]
    facts += [counted(tally["written"], "written", tally["written tokens"])]
    facts += [
        counted(tally[outcome], f"{label} skipped", tally[f"{outcome} tokens"])
        for outcome, label in {"empty": "empty ones", **_SKIPPED}.items()
        if tally[outcome]
    ]
    if tally["elsewhere"]:
        facts.append(f"{tally['elsewhere']:,} left to other splits or parts")
    if tally["written tokens"]:
        facts.append(f"{tally['unknown'] / tally['written tokens']:.2%} unknown tokens")
    say(f"{entry.name} ({entry.form()}): {', '.join(facts)}")
    if tally["cuts"]:
        notice(f"{entry.name} has text of over {LONGEST_DOCUMENT:,} characters. {tally['cuts']:,} cut(s) divide it.")
    if tally["short"] + tally["tokenless"] == tally["read"] and not (entry.may_be_short and tally["short"]):
        cause = "shorter than --min_length" if tally["short"] else "without a token that the tokenizer makes"
        raise UserError(f"{entry.name} yields nothing: its documents are all {cause}. Change that, or leave it out.")
    if tally["unknown"] > max(_MOST_UNKNOWN_IN_ONE * tally["written tokens"], 100) and not allow_unknown:
        raise UserError(
            f"{tally['unknown'] / tally['written tokens']:.0%} of the tokens of {entry.name} are unknown. "
            f"Leave it out, pass --allow_unknown, or use another tokenizer: {_TRAIN_A_TOKENIZER}."
        )


def note_short_val(taken: dict[str, int]) -> None:
    notice(
        f"The source has no validation split, so val holds the {taken['val']:,} documents that were held out while "
        "train_small was filled, and the rest is not read. A later --splits train leaves these documents out."
    )


def check_unknown(tokenizer: Tokenizer, total: Counter[str], allowed: bool, is_final: bool) -> None:
    tokens = total["written tokens"]
    if not tokens or (tokens < TOKENS_BEFORE_JUDGING and not is_final):
        return
    rate = total["unknown"] / tokens
    finding = f"{rate:.1%} of {tokens:,} tokens are unknown to the tokenizer {tokenizer.name}"
    if rate > MOST_UNKNOWN and not allowed:
        raise UserError(
            f"{finding}, so it is not made for this text. {_TRAIN_A_TOKENIZER}. To go on with it, pass --allow_unknown."
        )
    if is_final and rate > _NOTEWORTHY_UNKNOWN:
        notice(f"{finding}. {_TRAIN_A_TOKENIZER}.")


def _strips_accents(tokenizer: Tokenizer, sample: str) -> bool:
    """Returns whether the tokenizer drops accents. An English one reads Turkish so, without any unknown token."""

    def beyond_ascii(text: str) -> int:
        return sum(letter.isalpha() and not letter.isascii() for letter in text)

    before = beyond_ascii(sample)
    return before > max(len(sample) / 100, 3) and beyond_ascii(tokenizer.normalized(sample)) < 0.8 * before


def with_tokenizer_check(items: Iterator[Item], tokenizer: Tokenizer) -> Iterator[Item]:
    """Yields the items, and checks each input's first ones for a tokenizer mismatch that gives no unknown token.

    It never reads ahead, so that the router's position is that of the last item yielded.
    """

    def warn_about_accents(name: str, first: list[str]) -> bool:
        """Returns whether there was anything to warn about."""
        strips = _strips_accents(tokenizer, " ".join(first))
        if strips:
            notice(f"The tokenizer {tokenizer.name} takes the accents off letters in {name}. {_TRAIN_A_TOKENIZER}.")
        return strips

    has_reported = False
    has_shown = False
    for name, of_input in itertools.groupby(items, lambda item: item.input):
        first = []
        for item in itertools.islice(of_input, _DOCUMENTS_LOOKED_AT):
            if isinstance(item.document, str):
                first.append(item.document[:2000])
                if not has_shown:
                    show_first(tokenizer, tokenizer.frame(tokenizer.encode(first)[0]))
                    has_shown = True
            elif not has_reported:
                say(f"Check that this reads as text: {tokenizer.pretrained.decode(item.document.ids[:40])}")
                has_reported = True
            yield item
        has_reported = has_reported or warn_about_accents(name, first)
        yield from of_input
