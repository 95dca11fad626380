"""Runs a conversion from start to end: the checks, the choice of what is held out, the segments, and the manifest."""

import dataclasses
import hashlib
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from bert_recipes.console import notice
from bert_recipes.corpus import checks, held_out, in_tasks
from bert_recipes.corpus.held_out import HeldOut
from bert_recipes.corpus.manifest import Manifest, Part, Split, read_revisions, write_revisions
from bert_recipes.corpus.routing import Reading
from bert_recipes.corpus.segments import Conversion, report_readings, write_segments
from bert_recipes.corpus.staging import RECORDS, Staging, staging_for
from bert_recipes.corpus.survey import VAL_MB, survey
from bert_recipes.errors import UserError
from bert_recipes.executors.executor import Executor
from bert_recipes.readers.inputs import Source
from bert_recipes.stores.location import Location


def convert(conversion: Conversion, out: str | Path, executor: Executor | None = None) -> Manifest:
    """Adds the conversion's splits to the corpus at `out`, a path or a URL. The corpus may be new."""
    source = conversion.source
    splits = conversion.splits
    tokenizer = conversion.shards.tokenizer
    corpus = Location.of(out)
    with staging_for(corpus) as staging:
        root = staging.root
        if (published := staging.finish_publishing()) and published.splits.keys() >= {*splits}:
            notice("An earlier conversion was killed as it moved its shards into place. That has now been finished.")
            return published
        manifest = checks.manifest_to_extend(root, splits, tokenizer, staging.name_of)
        if conversion.selection.part and manifest.splits:
            raise UserError(f"{staging.name_of(root)} holds a corpus. Give each part an --out_root of its own.")
        manifest.val_fraction = checks.val_fraction(source, splits, manifest, conversion.selection.val_fraction)
        checks.check_splits(source, splits, manifest)
        readings = checks.readings(source, splits, conversion.selection, manifest.val_fraction)
        tokenizer_files = tokenizer.to_files() if tokenizer else {}
        staging.check_tokenizer_folder(tokenizer_files)
        _pin_revisions(source, corpus, staging)
        try:
            chosen = _chosen(conversion, readings, manifest, staging)
            for reading in readings:
                reading.chosen = chosen if reading.held_out else None
            if executor:
                in_tasks.convert_in_tasks(conversion, staging, readings, executor)
            else:
                staging = write_segments(conversion, staging, readings)
                report_readings(conversion, readings)
        except BaseException:
            # The staging folder is kept only if a rerun can use something from this try.
            has_downloads = source.downloads and source.downloads.exists()
            of_tasks = (f"{in_tasks.FOLDER}/*/{name}" for name in (f"*/*/{RECORDS}/0.json", "slurm_logs/*"))
            has_tasks = any(any(staging.folder.glob(pattern)) for pattern in of_tasks)
            if not (_has_segments(staging) or has_tasks or has_downloads):
                staging.discard()
            raise
        if chosen and not manifest.splits:
            manifest.held_out = chosen.digest
        if conversion.selection.part:
            settings = checks.settings_digest(
                source, splits, conversion.shards, conversion.selection, manifest.held_out
            )
            manifest.part = Part(*conversion.selection.part, settings, list(splits))
        else:
            check_filled(staging.totals(), splits)
        if chosen and not manifest.splits:
            _store(chosen, staging)
        staging.publish(manifest, tokenizer_files)
        if source.downloads:
            shutil.rmtree(source.downloads, ignore_errors=True)
    return manifest


def _has_segments(staging: Staging) -> bool:
    return (staging.folder / RECORDS / "0.json").exists()


def _store(chosen: HeldOut, staging: Staging) -> None:
    written = chosen.write(staging.root)
    if staging.remote:
        staging.remote.upload(written, staging.root)


def _chosen(
    conversion: Conversion, readings: Sequence[Reading], manifest: Manifest, staging: Staging
) -> HeldOut | None:
    """Returns what is held out: that of the corpus's other splits, that of an earlier try, or a new choice."""
    source, selection = conversion.source, conversion.selection
    reading = next((reading for reading in readings if reading.origin == "train"), None)
    if conversion.val_mb and not (reading and reading.held_out and not manifest.splits and not source.lengths):
        raise UserError("--val_mb is for a new corpus of text that has no validation split of its own. Leave it out.")
    if not reading or source.lengths:
        return None
    name = staging.name_of(staging.root / held_out.FILE_NAME)
    stored = HeldOut.read(staging.root, name) if reading.held_out else None
    if manifest.splits:
        if manifest.held_out and reading.held_out and not (stored and stored.digest == manifest.held_out):
            raise UserError(f"{name} is missing or changed, and says what val holds. Restore it, or convert anew.")
        return dataclasses.replace(stored, may_have_twins=True) if stored and manifest.held_out else None

    cap = round((conversion.val_mb or VAL_MB) * 1e6)
    whole = dataclasses.replace(reading, inputs=source.splits["train"])
    values = [source.revisions, whole.inputs[0].identity, whole.splits, whole.held_out, selection.min_length, cap]
    settings = hashlib.sha256(ascii(values).encode()).hexdigest()
    if staging.began_by_hashes() and not conversion.val_mb:
        return None
    # A hub's files are deleted once they are converted, so they are not read again.
    if source.revisions and (stored and stored.settings == settings if reading.held_out else _has_segments(staging)):
        return stored
    if selection.part and not reading.held_out:
        return None
    chosen = survey(whole, selection.min_length, cap, source.is_hub, settings, conversion.cleaning)
    if chosen and source.revisions:
        _store(chosen, staging)
    return chosen


def _pin_revisions(source: Source, corpus: Location, staging: Staging) -> None:
    """Records the hub commits that are read, so that a rerun reads the same text."""
    if not source.revisions:
        return
    earlier = read_revisions(corpus)
    for name, commit in source.revisions.items():
        if earlier.get(name, commit) != commit:
            notice(f"This corpus began with revision {earlier[name]} of {name}. Its finished splits stay as they are.")
            if source.downloads:
                shutil.rmtree(source.downloads / earlier[name], ignore_errors=True)
    written = write_revisions(staging.root, earlier | source.revisions)
    if staging.remote:
        staging.remote.upload(written, staging.root)


def check_filled(totals: dict[str, Split], splits: Iterable[str]) -> None:
    """Raises if any of `splits` would be empty."""
    for name in splits:
        if name not in totals or not all(view.sequences for view in totals[name].views):
            raise UserError(f"Split {name} would hold no token. Give more text, or a larger --val_fraction.")
