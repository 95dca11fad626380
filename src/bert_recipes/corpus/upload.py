"""A conversion into an object store. Shards leave the disk as they are finished, so a small one is enough."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from bert_recipes.corpus.convert import STAGING
from bert_recipes.corpus.manifest import FILE_NAME, TOKENIZER_FOLDER, Manifest
from bert_recipes.errors import UserError
from bert_recipes.stores.lease import Lease
from bert_recipes.stores.store import Store

_PATIENCE_SECONDS = 600

Conversion = Callable[[Path, Callable[[], None]], Manifest]  # Takes its root, and what to call between documents.


def convert_into_store(location: str, conversion: Conversion) -> Manifest:
    store = Store(location)
    taken = f"Another conversion is writing to {location}. Wait for it, or use another --out_root."
    with Lease(location, taken) as lease, tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        # With a copy of all but the shards, the conversion checks what is there as it would on a disk.
        for name in store.names():
            describes = name == FILE_NAME or name.startswith(f"{TOKENIZER_FOLDER}/") or name.endswith("/index.json")
            if describes and not name.endswith("/") and ".." not in name.split("/"):
                store.download(name, root / name.lstrip("/"))
        present = set(root.rglob("*"))
        store.patience = _PATIENCE_SECONDS

        def move(files: list[Path], base: Path) -> None:
            for file in files:
                lease.check(store)
                store.upload(file.relative_to(base).as_posix(), file)
                file.unlink()

        try:
            manifest = conversion(root, lambda: move([*(root / STAGING).rglob("shard.*")], root / STAGING))
        except UserError as error:
            raise UserError(str(error).replace(str(root), store.location)) from None
        rest = {path for path in root.rglob("[!.]*") if path.is_file()} - present - {root / FILE_NAME}
        move([*sorted(rest, key=lambda path: path.name == "index.json"), root / FILE_NAME], root)
    return manifest
