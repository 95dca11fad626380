"""Records where the documents of a tokenized split end, so that a length can be added later.

A view does not always show these boundaries: a document that fills its last sequence seems to go on in the next one.
Each segment therefore stores its documents' token counts, as one MDS sample in the split's `documents` folder.
"""

import array
import heapq
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from streaming import MDSWriter

from bert_recipes.corpus.manifest import boundaries_path, check_version
from bert_recipes.corpus.stored import StoredShards, StoredView
from bert_recipes.tokenization.tokenizer import Ids

_FORMAT_VERSION = 1
_COLUMNS = {"format_version": "int", "document_tokens": "ndarray:uint32"}
INFERRED_TOKENS_PER_SEGMENT = 1 << 25  # This is about the size of a shard.


class BoundaryWriter:
    """Collects the token counts of one segment's documents, and writes them as a single sample."""

    def __init__(self, root: Path, split: str) -> None:
        self._folder = root / boundaries_path(split)
        self._sizes = array.array("I")

    def add(self, tokens: int) -> None:
        self._sizes.append(tokens)

    def finish(self) -> None:
        with MDSWriter(out=str(self._folder), columns=_COLUMNS, hashes=["xxh64"], size_limit=None) as writer:
            if self._sizes:
                writer.write({"format_version": _FORMAT_VERSION, "document_tokens": np.array(self._sizes, np.uint32)})


def recorded(root: Path, split: str) -> Iterator[Ids]:
    """Yields the token counts of each segment's documents. Older releases stored none, so segments may be missing."""
    folder = root / boundaries_path(split)
    if not (folder / "index.json").exists():
        return
    for decode, data in StoredShards(folder).samples():
        sample = decode(data)
        check_version(sample["format_version"], _FORMAT_VERSION, str(folder))
        yield sample["document_tokens"]


def _visible_ends(view: StoredView) -> Iterator[int]:
    """Yields the token offset at which each short sequence ends, since a document ends there, and lastly the total."""
    offset = 0
    for (sequence,) in view.samples():
        offset += len(sequence)
        if len(sequence) < view.room:
            yield offset
    yield offset


def inferred(views: Sequence[StoredView]) -> Iterator[Ids]:
    """Yields the token counts that unpacked views show. A document whose end no view shows is joined to the next."""
    sizes = []
    segment_start = 0
    previous = 0
    all_ends = heapq.merge(*map(_visible_ends, views))
    for end, _ in itertools.groupby(all_ends):  # An end that several views show counts once.
        sizes.append(end - previous)
        previous = end
        if end - segment_start >= INFERRED_TOKENS_PER_SEGMENT:
            yield np.array(sizes)
            sizes = []
            segment_start = end
    if sizes:
        yield np.array(sizes)
