"""Draws the text that a tokenizer is trained on: a seeded sample in which every passage has the same chance."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator

from bert_recipes.console import notice
from bert_recipes.corpus.documents import texts_of
from bert_recipes.errors import UserError
from bert_recipes.readers.inputs import Source
from bert_recipes.readers.plain import parts

_PASSAGE = 2000  # Documents are cut into passages of this many characters, so that no long one fills the sample.
_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 2000
_SAMPLES_STREAMED = 10  # A hub data set is read only until it has given this many times the sample's size.


def _training_texts(source: Source, size: int) -> Iterator[str]:
    if source.lengths:
        raise UserError("HDF5 shards hold token ids, not text. Import their vocabulary with --import_file vocab.txt.")
    if "train" not in source.splits:
        raise UserError(f"The source has no split 'train', only {', '.join(source.splits)}. Give one that has.")
    if not source.is_hub and (others := sorted(source.splits.keys() - {"train"})):
        notice(f"The files of {' and '.join(others)} are not read. To read them too, pass --split_by_name no.")
    return texts_of(source, ["train"], _SAMPLES_STREAMED * size if source.is_hub else None)


def sample_passages(texts: Iterable[str], size: int, seed: int) -> list[str]:
    """Returns distinct passages of up to `size` bytes in all, in an order that looks random.

    Each passage is ranked by a seeded hash of its text, and those with the highest ranks are kept.
    """
    heap: list[tuple[int, str]] = []
    ranks: set[int] = set()
    kept_bytes = 0
    floor = -1  # The highest rank that has been dropped.
    for passage in filter(None, (part.strip() for text in texts for part in parts(text, _PASSAGE))):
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
    return [passage for _, passage in sorted(heap)]


def draw(source: Source, size: int, seed: int) -> tuple[list[str], list[str]]:
    """Returns passages to train on and passages to hold out, of up to `size` bytes in all."""
    passages = sample_passages(_training_texts(source, size), size, seed)
    count = min(max(round(_HELD_OUT_SHARE * len(passages)), 1), _MOST_HELD_OUT)
    return passages[count:], passages[:count]
