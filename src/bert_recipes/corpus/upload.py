"""Converts into an object store. Shards leave the disk a segment at a time, so a small disk is enough."""

import tempfile
from pathlib import Path

from bert_recipes.corpus import revisions
from bert_recipes.corpus.convert import Conversion, convert
from bert_recipes.corpus.manifest import FILE_NAME, TOKENIZER_FOLDER, Manifest
from bert_recipes.corpus.staging import RECORDS, STAGING
from bert_recipes.stores.lease import Lease
from bert_recipes.stores.store import Store

_PATIENCE_SECONDS = 600
_RECORDS = f"{STAGING}/{RECORDS}/"


class _Uploader:
    """The `Remote` of a conversion whose local working copy is at `root`."""

    def __init__(self, store: Store, lease: Lease, root: Path) -> None:
        self._store = store
        self._lease = lease
        self._root = root
        self.names = {name for name in store.names() if not name.endswith("/") and ".." not in name.split("/")}

    def name_of(self, path: Path) -> str:
        return "/".join([self._store.location, *path.relative_to(self._root).parts])

    def holds(self, name: str) -> bool:
        return name in self.names

    def upload(self, file: Path, base: Path) -> None:
        name = file.relative_to(base).as_posix()
        self._lease.check(self._store)
        self._store.upload(name, file)
        self.names.add(name)

    def delete_records(self, keep: int = 0) -> None:
        """Deletes the segment records in the store, except the first `keep`."""
        if not self._store.can_delete:
            return
        for name in [name for name in self.names if name.startswith(_RECORDS)]:
            if Path(name).stem not in map(str, range(keep)):
                self._store.delete(name)
                self.names.remove(name)

    def take(self, staging: Path) -> None:
        """Moves the staged shards into the store. The record goes last, so it never lists a shard that is missing."""
        newest = len([*(staging / RECORDS).glob("*.json")]) - 1
        self.delete_records(keep=newest)
        for shard in sorted(staging.glob("[!.]*/**/shard.*")):
            self.upload(shard, staging)
            shard.unlink()
        if self._store.can_delete:
            self.upload(staging / RECORDS / f"{newest}.json", self._root)


def revisions_in_store(location: str) -> dict[str, str]:
    text = Store(location).read_text(revisions.FILE_NAME)
    return revisions.parse(text, f"{location}/{revisions.FILE_NAME}") if text else {}


def convert_into_store(conversion: Conversion, location: str) -> Manifest:
    store = Store(location)
    taken = f"Another conversion is writing to {location}. Wait for it, or use another --out_root."
    with Lease(location, taken) as lease, tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        uploader = _Uploader(store, lease, root)
        # With a copy of all but the shards, the conversion checks what is there as it would on a disk.
        for name in uploader.names:
            is_index = name.endswith("/index.json") and not uploader.holds(_RECORDS + "0.json")
            if is_index or name.startswith((FILE_NAME, revisions.FILE_NAME, f"{TOKENIZER_FOLDER}/", _RECORDS)):
                store.download(name, root / name.lstrip("/"))
        # Only the manifest's splits count as present. Next to segment records, any other is from a killed upload.
        if (root / FILE_NAME).exists():
            for split in Manifest.parse((root / FILE_NAME).read_bytes(), f"{location}/{FILE_NAME}").splits:
                if any(name.startswith(f"{split}/") for name in uploader.names):
                    (root / split).mkdir(exist_ok=True)
        present = set(root.rglob("*"))
        store.patience = _PATIENCE_SECONDS
        manifest = convert(conversion, root, uploader)
        new_files = {path for path in root.rglob("[!.]*") if path.is_file()} - present - {root / FILE_NAME}
        # The indexes go after the other files and the manifest goes last, so each is there only once all it lists is.
        for file in [*sorted(new_files, key=lambda path: path.name == "index.json"), root / FILE_NAME]:
            uploader.upload(file, root)
        uploader.delete_records()
    return manifest
