"""The documents that a corpus holds out for validation, and what their near-copies are known by.

It is stored with the corpus, so that a split that is added later keeps to it.
"""

import hashlib
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bert_recipes.corpus.manifest import check_version
from bert_recipes.durable import replacing, temporary_for
from bert_recipes.errors import UserError
from bert_recipes.readers.files import Document
from bert_recipes.tokenization.shingles import HashedWords, Hashes, HashIndex

FILE_NAME = "held-out.npz"
FORMAT_VERSION = 1
COMMON = 0  # The owner of a shingle that many documents have.
_SHINGLE_WORDS = 5
_FEWEST_SHARED = 3


def key_of(document: Document) -> int:
    """Returns 64 bits that depend on the text alone, so that the exact copies of a document stay on one side."""
    return int.from_bytes(hashlib.blake2b(document.encode(), digest_size=8).digest(), "big")


def shingles_of(text: str) -> Hashes:
    return HashedWords(text).shingles(_SHINGLE_WORDS)


@dataclass
class HeldOut:
    settings: str  # A digest of the inputs and flags that it was chosen with.
    keys: Hashes
    shingles: Hashes  # Those of these documents, and the common ones of a sample, in ascending order.
    owners: NDArray[np.uint32]  # Each shingle's document, counted from 1, or `COMMON`.
    may_have_twins: bool  # It is False if all training text was compared, and no near-copy was found.

    @cached_property
    def _lookup(self) -> tuple[set[int], HashIndex, NDArray[np.int64]]:
        return {*self.keys.tolist()}, HashIndex(self.shingles), np.bincount(self.owners)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.keys.tobytes() + self.shingles.tobytes()).hexdigest()

    def side_of(self, document: Document) -> str | None:
        """Returns "train" or "val", or None for a near-copy of a validation document.

        Two documents are near-copies if each has half of the other's shingles, the common ones aside. A page that only
        shares a menu or a quotation is thus never given up.
        """
        keys, index, sizes = self._lookup
        if key_of(document) in keys:
            return "val"
        if not self.may_have_twins:
            return "train"
        shingles = shingles_of(str(document))
        _, places = index.find(shingles)
        if len(places) < min(_FEWEST_SHARED, len(shingles)):
            return "train"
        owners, shared = np.unique(self.owners[places], return_counts=True)
        own = len(shingles) - shared[owners == COMMON].sum()
        is_twin = (owners != COMMON) & (2 * shared >= np.maximum(sizes[owners], own))
        return None if (is_twin & (shared >= min(_FEWEST_SHARED, len(shingles)))).any() else "train"

    def write(self, root: Path) -> Path:
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        with replacing(path := root / FILE_NAME, temporary_for(path)) as file:
            np.savez(file, format_version=FORMAT_VERSION, **values)
        return path

    @classmethod
    def read(cls, root: Path, name: str) -> "HeldOut | None":
        """`name` is what messages call the file."""
        if not (root / FILE_NAME).exists():
            return None
        try:
            with (root / FILE_NAME).open("rb") as file, np.load(file) as stored:
                check_version(int(stored["format_version"]), FORMAT_VERSION, name)
                arrays = (stored[key] for key in ("keys", "shingles", "owners"))
                return cls(str(stored["settings"]), *arrays, bool(stored["may_have_twins"]))  # type: ignore[call-arg]
        except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile):
            raise UserError(f"{name} is damaged, or no file of a conversion. Use another --out_root.") from None
