"""Finds exact and near copies, with datatrove's MinHash files and buckets.

The buckets are made sensitive, and the pairs that they give are then checked on whole signatures. A document goes if it
matches an earlier one. datatrove's clustering would hold all copies in one task's memory, and keep any one of a chain.
"""

import resource
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash
from datatrove.data import Document
from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupBuckets, MinhashDedupSignature
from datatrove.utils.hashing import HashConfig
from datatrove.utils.word_tokenizers import WordTokenizer

from bert_recipes.cleaning.shards import save_array
from bert_recipes.durable import flush_to_disk
from bert_recipes.tokenization.shingles import Hashes, hashed_words

BUCKETS = 24
_CONFIG = MinhashConfig(n_grams=4, num_buckets=BUCKETS, hashes_per_bucket=4, hash_config=HashConfig(precision=32))
_LEAST_SIMILARITY = 0.5  # Jaccard's, of the shingles.
_SHINGLES_AT_ONCE = 4096
_HASHES = BUCKETS * _CONFIG.hashes_per_bucket
_DIGEST = 4  # A sketch has 16 bits of each hash, and then this many numbers for the text's own hash.

Place = tuple[int, int]  # A shard, and a document's number in it.


class _NoTokenizer(WordTokenizer):
    """Keeps datatrove from loading one of its own, which are for one language each."""

    word_tokenize = sent_tokenize = span_tokenize = None


class _Signatures(MinhashDedupSignature):
    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder), _CONFIG, _NoTokenizer())
        self.sketches = array("H")

    def get_shingles(self, text: str) -> Hashes:
        self._digest = np.frombuffer(xxhash.xxh3_64_digest(text.encode()), np.uint16)
        words = hashed_words(text)
        return (words.shingles(_CONFIG.n_grams) if words.letters else self._digest.view(np.uint64))[:, None]

    def get_signature(self, shingles: Hashes) -> list[list[int]]:
        """Permutes by multiplying and shifting. datatrove's remainder of a prime takes several times as long."""
        factors, offsets = self.parameters[0] | np.uint64(1), self.parameters[1]
        parts = (shingles[start : start + _SHINGLES_AT_ONCE] for start in range(0, len(shingles), _SHINGLES_AT_ONCE))
        least = np.min([(part * factors + offsets).min(0) for part in parts], axis=0)
        signature = (least >> np.uint64(32)).reshape(BUCKETS, -1)
        self.sketches.frombytes(signature.astype(np.uint16).tobytes() + self._digest.tobytes())
        return signature.tolist()


def sign(texts: Iterable[str], folder: Path, shard: int) -> None:
    signatures = _Signatures(folder / "signatures")
    signatures.run((Document(text, "") for text in texts), shard)
    for bucket in range(BUCKETS):
        flush_to_disk(folder / "signatures" / f"bucket_{bucket:03}" / f"{shard:05}.minhash.sig")
    sketches = np.frombuffer(signatures.sketches, np.uint16).reshape(-1, _HASHES + _DIGEST)
    save_array(folder / "sketches" / f"{shard}.npy", sketches)


def find_pairs(signed: Path, folder: Path, bucket: int) -> None:
    """Writes a bucket's pairs as four rows: the earlier shard and document, and the later ones, in their order."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < most_files[0] < most_files[1]:  # It opens a file for each shard.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files[1], most_files[1]))
    buckets = MinhashDedupBuckets(str(signed / "signatures"), str(folder), config=_CONFIG, lines_to_buffer=256)
    buckets.run(None, bucket, BUCKETS)
    pairs = np.fromfile(found := folder / f"{bucket:05}_00.dups", "<u4").reshape(-1, 4)
    save_array(folder / f"{bucket}.npy", pairs[np.argsort(pairs[:, 2], kind="stable")].T.copy())
    found.unlink()


def copies_in(shard: int, signed: Path, paired: Path) -> dict[int, tuple[bool, Place]]:
    """Returns for each copy in a shard whether it is exact, and the place of the document that it is a copy of."""
    tables = (np.load(paired / f"{bucket}.npy", "r") for bucket in range(BUCKETS))
    bounds = np.array([shard, shard + 1], np.uint32)
    own = [np.array(table[:, slice(*np.searchsorted(table[2], bounds))]) for table in tables]
    pairs = np.unique(np.concatenate(own, axis=1).T, axis=0)
    sketches = np.load(signed / "sketches" / f"{shard}.npy")
    found: dict[int, tuple[bool, Place]] = {}
    for other in np.unique(pairs[:, 0]).tolist():
        _, earlier, _, later = pairs[slice(*np.searchsorted(pairs[:, 0], [other, other + 1]))].T
        is_same = np.load(signed / "sketches" / f"{other}.npy", "r")[earlier] == sketches[later]
        for pair in np.flatnonzero(is_same[:, :_HASHES].mean(1) >= _LEAST_SIMILARITY):
            is_exact = bool(is_same[pair, _HASHES:].all())
            if is_exact or later[pair] not in found:
                found[int(later[pair])] = is_exact, (other, int(earlier[pair]))
    return found
