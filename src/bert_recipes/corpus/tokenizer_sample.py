"""A seeded sample of bounded size, in which every passage of every input has the same chance."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator

from bert_recipes.console import notice, say
from bert_recipes.corpus.routing import documents_of
from bert_recipes.errors import UserError
from bert_recipes.readers.inputs import Source
from bert_recipes.readers.plain import parts

_PASSAGE = 2000  # Characters, so that one long document cannot be the whole sample.
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 2000
_SAMPLES_STREAMED = 10


def _passages(source: Source, size: int) -> Iterator[str]:
    if source.lengths:
        raise UserError("HDF5 shards hold token ids, not text. Import their vocabulary with --import_file vocab.txt.")
    if "train" not in source.splits:
        raise UserError(f"The source has no split 'train', only {', '.join(source.splits)}. Give one that has.")
    streamed = 0
    for entry in source.splits["train"]:
        tally = Counter[str]()
        for document in map(str, documents_of(entry, tally)):
            yield from filter(None, map(str.strip, parts(document, _PASSAGE)))
            if source.is_hub and (streamed := streamed + len(document)) > _SAMPLES_STREAMED * size:
                return notice(f"The sample is drawn from the first {tally['read']:,} documents of {entry.name}.")
        say(f"{entry.name} ({entry.form()}): {tally['read']:,} documents read")


def draw(source: Source, size: int, seed: int) -> tuple[list[str], list[str]]:
    """Passages of up to `size` bytes in all, to train on and to hold out. Each is taken once."""
    heap: list[tuple[int, str]] = []
    ranks, held, floor = set[int](), 0, -1
    for passage in _passages(source, size):
        data = passage.encode()
        rank = int.from_bytes(hashlib.blake2b(data, digest_size=8, key=str(seed).encode()[:64]).digest(), "big")
        if rank > floor and rank not in ranks:
            heapq.heappush(heap, (rank, passage))
            ranks.add(rank)
            held += len(data)
            while held > size and len(heap) > 2:
                floor, dropped = heapq.heappop(heap)
                ranks.remove(floor)
                held -= len(dropped.encode())
    passages = [passage for _, passage in sorted(heap)]
    count = min(max(round(_HELD_OUT_SHARE * len(passages)), 1), _MOST_HELD_OUT)
    return passages[count:], passages[:count]
