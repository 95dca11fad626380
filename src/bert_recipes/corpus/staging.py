"""Where a corpus is put together. It grows a segment at a time, and moves into place when all of them are there."""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from bert_recipes.corpus.manifest import (
    FILE_NAME,
    TOKENIZER_FOLDER,
    Manifest,
    Split,
    View,
    boundaries_path,
    check_version,
)
from bert_recipes.durable import flush_to_disk, write_durably
from bert_recipes.errors import UserError, first_line

STAGING = ".incomplete"
RECORDS = ".segments"
DOWNLOADS = ".downloads"
_RECORD_VERSION = 2  # A record of version 1 has neither a `format_version` nor a bookmark.

Shard = dict[str, Any]  # An entry of `index.json`.


class Remote(Protocol):
    """An object store that finished files go to."""

    def name_of(self, path: Path) -> str:
        """Returns the address in the store that a path in the local working copy stands for."""

    def holds(self, name: str) -> bool: ...

    def take(self, staging: Path) -> None:
        """Moves the staged shards into the store, and uploads the newest segment's record."""

    def upload(self, file: Path, base: Path) -> None:
        """Uploads `file` under its path relative to `base`."""


@dataclass
class Segment:
    """A stretch of the input whose shards are finished. It is the unit that a rerun keeps or writes again."""

    digest: str  # It covers the settings and the documents that went into the segment.
    splits: dict[str, Split]
    tallies: dict[str, dict[str, int]] = field(default_factory=dict)
    shards: dict[str, list[Shard]] = field(default_factory=dict)  # By their folder's path.

    def files(self) -> Iterator[tuple[str, int]]:
        """Yields the path and the size in bytes of each shard file."""
        for path, shards in self.shards.items():
            for file in map(stored_file, shards):
                yield f"{path}/{file['basename']}", file["bytes"]


def stored_file(shard: Shard) -> dict[str, Any]:
    return shard["zip_data"] or shard["raw_data"]


@contextlib.contextmanager
def writing_to(root: Path, name_of: Callable[[Path], str] = str) -> Iterator[None]:
    """Locks the corpus against other conversions, and reports a failure to write as a `UserError`."""
    name = name_of(root)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".lock", timeout=0):
            yield
    except Timeout:
        raise UserError(f"Another conversion is writing to {name}. Wait for it, or use another --out_root.") from None
    except OSError as error:
        raise UserError(f"{name} cannot be written: {first_line(error)}. Free it, or use another --out_root.") from None


class Staging:
    def __init__(self, root: Path, remote: Remote | None = None, name: str = STAGING) -> None:
        self.root = root
        self.remote = remote
        self.folder = root / name
        self.work = self.folder / ".work"  # For the segment that is being written.
        self.done: list[Segment] = []
        self._shard_counts = Counter[str]()

    def name_of(self, path: Path) -> str:
        """Returns what messages call `path`. With a remote, `root` is a temporary folder that the user never saw."""
        return self.remote.name_of(path) if self.remote else str(path)

    def _record(self, number: int) -> Path:
        return self.folder / RECORDS / f"{number}.json"

    def _has_shard(self, name: str, size: int) -> bool:
        path = self.folder / name
        return self.remote.holds(name) if self.remote else path.is_file() and path.stat().st_size == size

    def _read_record(self, number: int) -> dict[str, Any]:
        values = json.loads(self._record(number).read_bytes())
        check_version(values.pop("format_version", 1), _RECORD_VERSION, self.name_of(self._record(number)))
        return values

    def _write_record(self, segment: Segment, bookmark: dict[str, Any] | None) -> Path:
        path = self._record(len(self.done))
        values = {"format_version": _RECORD_VERSION, **dataclasses.asdict(segment), "bookmark": bookmark}
        write_durably(path, json.dumps(values))
        return path

    def bookmark(self, number: int) -> dict[str, Any] | None:
        """Returns where in the input a segment ends, if that is known. It can be large, so it is not kept in memory."""
        return self._read_record(number).get("bookmark")

    def resumable_segment(self) -> Segment | None:
        """Returns the next segment if an earlier try finished it and all its shards are still there, or else None."""
        try:
            values = self._read_record(len(self.done))
            values.pop("bookmark", None)
            values["splits"] = {name: Split.parse(split) for name, split in values["splits"].items()}
            segment = Segment(**values)
            return segment if all(itertools.starmap(self._has_shard, segment.files())) else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def set_bookmark(self, segment: Segment, bookmark: dict[str, Any]) -> None:
        """Rewrites the record of a segment from an earlier try with a bookmark. Call it just before `keep`."""
        record = self._write_record(segment, bookmark)
        if self.remote:
            self.remote.upload(record, self.root)

    def keep(self, segment: Segment) -> None:
        self.done.append(segment)
        self._shard_counts.update({path: len(shards) for path, shards in segment.shards.items()})

    def drop_later_segments(self) -> None:
        """Deletes the records of all segments after the finished ones, and any half-written segment."""
        for record in (self.folder / RECORDS).glob("*.json"):
            if not record.stem.isdigit() or int(record.stem) >= len(self.done):
                record.unlink()
        shutil.rmtree(self.work, ignore_errors=True)

    def delete_stray_shards(self) -> None:
        """Deletes the files that belong to no finished segment, such as those of a try with other settings."""
        wanted = {name for segment in self.done for name, _ in segment.files()}
        for path in [*self.folder.glob("[!.]*/**/*.*")]:
            if path.is_file() and path.relative_to(self.folder).as_posix() not in wanted:
                path.unlink()

    def add(
        self,
        segment: Segment,
        origin: Path,
        place: Callable[[Path, Path], object] = os.replace,
        bookmark: dict[str, Any] | None = None,
    ) -> None:
        """Takes the shards of `segment`'s splits from under `origin`, and numbers them on from the earlier ones."""
        paths = [view.path for split in segment.splits.values() for view in split.views]
        paths += [path for path in map(boundaries_path, segment.splits) if (origin / path).exists()]
        for path in paths:
            shards = json.loads((origin / path / "index.json").read_bytes())["shards"]
            segment.shards[path] = shards
            folder = self.folder / path
            folder.mkdir(parents=True, exist_ok=True)
            for number, shard in enumerate(shards, self._shard_counts[path]):
                old = origin / path / stored_file(shard)["basename"]
                for file in filter(None, (shard["raw_data"], shard["zip_data"])):
                    file["basename"] = f"shard.{number:05}.{file['basename'].split('.', 2)[2]}"
                new = folder / stored_file(shard)["basename"]
                new.unlink(missing_ok=True)
                place(old, new)
                flush_to_disk(new)
        self._write_record(segment, bookmark)
        self.keep(segment)
        if self.remote:
            self.remote.take(self.folder)

    def totals(self) -> dict[str, Split]:
        """Returns each split with its counts summed over the finished segments."""
        splits: dict[str, Split] = {}
        for segment in self.done:
            for name, part in segment.splits.items():
                split = splits.setdefault(name, Split(0, None if part.tokens is None else 0, []))
                split.documents += part.documents
                if split.tokens is not None:
                    split.tokens += part.tokens or 0
                for view in part.views:
                    if known := next((known for known in split.views if known.path == view.path), None):
                        known.sequences += view.sequences
                    else:
                        split.views.append(View(view.path, view.max_seq_len, view.sequences))
        return splits

    def write_indexes(self) -> None:
        self.delete_stray_shards()
        for path in self._shard_counts:
            shards = [shard for segment in self.done for shard in segment.shards.get(path, [])]
            index = json.dumps({"version": 2, "shards": shards}, sort_keys=True)
            write_durably(self.folder / path / "index.json", index)

    def publish(self, manifest: Manifest, tokenizer_files: dict[str, str]) -> None:
        """Adds the staged splits to `manifest` and to the corpus."""
        self.write_indexes()
        for path in sorted(self.folder.glob("[!.]*/**/"), reverse=True):
            if not any(path.iterdir()):
                path.rmdir()
        if tokenizer_files:
            folder = self.root / TOKENIZER_FOLDER
            if not (folder / "tokenizer.json").exists():
                # tokenizer.json is written last, since its presence marks the folder as complete.
                for name in sorted(tokenizer_files, key=lambda name: name == "tokenizer.json"):
                    write_durably(folder / name, tokenizer_files[name])
            manifest.tokenizer_files = [name for name in sorted(tokenizer_files) if (folder / name).exists()]
        manifest.splits |= self.totals()
        manifest.write(self.folder)
        self.finish_publishing()

    def finish_publishing(self) -> Manifest | None:
        """Moves the staged splits into place and returns their manifest, or returns None if no manifest is staged.

        Only renames are left once the manifest is staged, so this also finishes the work of a killed conversion.
        """
        staged = self.folder / FILE_NAME
        if not staged.exists():
            return None
        manifest = Manifest.parse(staged.read_bytes(), self.name_of(staged))
        for split in manifest.splits:
            if (self.folder / split).exists():
                (self.folder / split).rename(self.root / split)
        staged.replace(self.root / FILE_NAME)
        self.discard()
        return manifest

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
