"""Draws the text that a tokenizer is trained on: a seeded sample in which every passage has the same chance."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator

from bert_recipes.console import notice, say
from bert_recipes.corpus.routing import documents_of
from bert_recipes.errors import UserError
from bert_recipes.readers.inputs import Source
from bert_recipes.readers.plain import parts

_PASSAGE = 2000  # Documents are cut into passages of this many characters, so that no long one fills the sample.
_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 2000
_SAMPLES_STREAMED = 10  # A hub data set is read only until it has given this many times the sample's size.


def _passages(source: Source, size: int) -> Iterator[str]:
    if source.lengths:
        raise UserError("HDF5 shards hold token ids, not text. Import their vocabulary with --import_file vocab.txt.")
    if "train" not in source.splits:
        raise UserError(f"The source has no split 'train', only {', '.join(source.splits)}. Give one that has.")
    if not source.is_hub and (others := sorted(source.splits.keys() - {"train"})):
        notice(f"The files of {' and '.join(others)} are not read. To read them too, pass --split_by_name no.")
    streamed = 0
    for entry in source.splits["train"]:
        tally = Counter[str]()
        for document in map(str, documents_of(entry, tally)):
            yield from filter(None, map(str.strip, parts(document, _PASSAGE)))
            streamed += len(document)
            if source.is_hub and streamed > _SAMPLES_STREAMED * size:
                notice(f"The sample is drawn from the first {tally['read']:,} documents of {entry.name}.")
                return
        say(f"{entry.name} ({entry.form()}): {tally['read']:,} documents read")


def draw(source: Source, size: int, seed: int) -> tuple[list[str], list[str]]:
    """Returns distinct passages to train on and passages to hold out, of up to `size` bytes in all.

    Each passage is ranked by a seeded hash of its text, and those with the highest ranks are kept.
    """
    heap: list[tuple[int, str]] = []
    ranks: set[int] = set()
    kept_bytes = 0
    floor = -1  # The highest rank that has been dropped.
    for passage in _passages(source, size):
        data = passage.encode()
        rank = int.from_bytes(hashlib.blake2b(data, digest_size=8, key=str(seed).encode()[:64]).digest(), "big")
        if rank > floor and rank not in ranks:
            heapq.heappush(heap, (rank, passage))
            ranks.add(rank)
            kept_bytes += len(data)
            while kept_bytes > size and len(heap) > 2:
                floor, dropped = heapq.heappop(heap)
                ranks.remove(floor)
                kept_bytes -= len(dropped.encode())
    passages = [passage for _, passage in sorted(heap)]
    count = min(max(round(_HELD_OUT_SHARE * len(passages)), 1), _MOST_HELD_OUT)
    return passages[count:], passages[:count]
