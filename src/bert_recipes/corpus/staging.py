"""Puts a corpus together. It grows a segment at a time, and moves into place when all of them are there.

For an object store, shards leave the disk a segment at a time, so a small disk is enough.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bert_recipes.corpus import held_out
from bert_recipes.corpus.manifest import (
    FILE_NAME,
    REVISIONS_FILE,
    TOKENIZER_FOLDER,
    Manifest,
    Split,
    View,
    boundaries_path,
    check_version,
    read_revisions,
)
from bert_recipes.durable import flush_to_disk, write_durably
from bert_recipes.errors import UserError, first_line
from bert_recipes.readers.inputs import HubOptions
from bert_recipes.stores.lease import Lease
from bert_recipes.stores.location import Location, Store

STAGING = ".incomplete"
RECORDS = ".segments"
_DOWNLOADS = ".downloads"
_RECORD_VERSION = 3  # Version 1 has neither a `format_version` nor a bookmark. Up to 2, hashes decided each side.
_RECORDS_IN_STORE = f"{STAGING}/{RECORDS}/"
_RETRY_SECONDS = 600

Shard = dict[str, Any]  # An entry of `index.json`.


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


def link_or_copy(old: Path, new: Path) -> bool:
    """Returns whether it had to copy."""
    try:
        os.link(old, new)
    except OSError:
        shutil.copyfile(old, new)
        return True
    return False


def _check_scratch_is_ours(root: Path) -> None:
    """Refuses a folder in which another program has files under the name of our staging folder."""
    for path in (*root.glob(f"{STAGING}/[!.]*"), *root.glob(f"{STAGING}/[!.]*/**/[!.]*")):
        if path.is_file() and path.name not in (FILE_NAME, "index.json") and not path.match("shard.*.mds*"):
            raise UserError(f"{path} is no file of a conversion, and would be deleted. Use another --out_root.")


@contextlib.contextmanager
def writing_to(root: Path, name_of: Callable[[Path], str] = str) -> Iterator[None]:
    """Locks the corpus against other conversions, and reports a failure to write as a `UserError`."""
    name = name_of(root)
    try:
        root.mkdir(parents=True, exist_ok=True)
        _check_scratch_is_ours(root)
        with FileLock(root / ".lock", timeout=0):
            yield
    except Timeout:
        raise UserError(f"Another conversion is writing to {name}. Wait for it, or use another --out_root.") from None
    except OSError as error:
        raise UserError(f"{name} cannot be written: {first_line(error)}. Free it, or use another --out_root.") from None


def hub_options(corpus: Location) -> HubOptions:
    """Returns the options with which a conversion into `corpus` keeps its hub commit and its downloads for a rerun."""
    folder = corpus.working_folder("downloads")
    downloads = folder if corpus.is_remote else folder / STAGING / _DOWNLOADS
    return HubOptions(earlier_revisions=lambda: read_revisions(corpus), downloads=downloads)


class Uploader:
    """Keeps a corpus in a store in step with its working copy at `root`, which has all of its files but the shards."""

    def __init__(self, store: Store, lease: Lease, root: Path) -> None:
        self.root = root
        self._store = store
        self._lease = lease
        self._names = {name for name in store.names() if not name.endswith("/") and ".." not in name.split("/")}
        self._download_working_copy()
        self._downloaded = set(root.rglob("*"))

    def _download_working_copy(self) -> None:
        """Fetches what lets a conversion check the corpus as it would on a disk."""
        for name in self._names:
            is_index = name.endswith("/index.json") and not self.holds(_RECORDS_IN_STORE + "0.json")
            described = (FILE_NAME, REVISIONS_FILE, held_out.FILE_NAME, f"{TOKENIZER_FOLDER}/", _RECORDS_IN_STORE)
            if is_index or name.startswith(described):
                self._store.download(name, self.root / name.lstrip("/"))
        # Only the manifest's splits count as present. Next to segment records, any other is from a killed upload.
        if (manifest := self.root / FILE_NAME).exists():
            for split in Manifest.parse(manifest.read_bytes(), self.name_of(manifest)).splits:
                if any(name.startswith(f"{split}/") for name in self._names):
                    (self.root / split).mkdir(exist_ok=True)

    def name_of(self, path: Path) -> str:
        """Returns the address in the store that a path in the working copy stands for."""
        return "/".join([self._store.address, *path.relative_to(self.root).parts])

    def holds(self, name: str) -> bool:
        return name in self._names

    def upload(self, file: Path, base: Path) -> None:
        """Uploads `file` under its path relative to `base`."""
        name = file.relative_to(base).as_posix()
        self._lease.check(self._store)
        self._store.upload(name, file)
        self._names.add(name)

    def _delete_records(self, keep: int = 0) -> None:
        """Deletes the segment records in the store, except the first `keep`."""
        if not self._store.can_delete:
            return
        for name in [name for name in self._names if name.startswith(_RECORDS_IN_STORE)]:
            if Path(name).stem not in map(str, range(keep)):
                self._store.delete(name)
                self._names.remove(name)

    def take(self, staging: Path) -> None:
        """Moves the staged shards into the store. The record goes last, so it never lists a shard that is missing."""
        newest = len([*(staging / RECORDS).glob("*.json")]) - 1
        self._delete_records(keep=newest)
        for shard in sorted(staging.glob("[!.]*/**/shard.*")):
            self.upload(shard, staging)
            shard.unlink()
        if self._store.can_delete:
            self.upload(staging / RECORDS / f"{newest}.json", self.root)

    def finish(self) -> None:
        """Uploads the other new files, then the indexes, then the manifest. Each is there only once all it lists is."""
        manifest = self.root / FILE_NAME
        new_files = {path for path in self.root.rglob("[!.]*") if path.is_file()} - self._downloaded - {manifest}
        for file in [*sorted(new_files, key=lambda path: path.name == "index.json"), manifest]:
            self.upload(file, self.root)
        self._delete_records()


class Staging:
    """The hidden folder of a corpus that holds the finished segments."""

    def __init__(self, root: Path, remote: Uploader | None = None, name: str = STAGING) -> None:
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

    def began_by_hashes(self) -> bool:
        """Returns whether an earlier release wrote the first segment, and so held out by the documents' hashes."""
        with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
            return json.loads(self._record(0).read_bytes()).get("format_version", 1) < _RECORD_VERSION
        return False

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

    def check_tokenizer_folder(self, files: dict[str, str]) -> None:
        """Refuses a folder in which the tokenizer's `files` would replace others. A whole tokenizer there is kept."""
        folder = self.root / TOKENIZER_FOLDER
        if (folder / "tokenizer.json").exists():
            return
        for name, text in files.items():
            if (path := folder / name).exists() and path.read_bytes() != text.encode():
                raise UserError(f"{self.name_of(path)} would be replaced. Move it away, or use another --out_root.")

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


@contextlib.contextmanager
def staging_for(corpus: Location) -> Iterator[Staging]:
    """Yields the staging of a conversion into `corpus`, and keeps other conversions out until the block ends."""
    if not isinstance(corpus, Store):
        root = corpus.working_folder("corpus")
        with writing_to(root):
            yield Staging(root)
        return
    taken = f"Another conversion is writing to {corpus}. Wait for it, or use another --out_root."
    with Lease(corpus.address, taken) as lease, tempfile.TemporaryDirectory() as folder:
        uploader = Uploader(corpus, lease, Path(folder))
        corpus.retry_seconds = _RETRY_SECONDS
        with writing_to(uploader.root, uploader.name_of):
            yield Staging(uploader.root, uploader)
        uploader.finish()
