"""Tokenizes documents on all cores, and keeps their order."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from bert_recipes.corpus.routing import Item
from bert_recipes.errors import UserError
from bert_recipes.readers.hdf5 import Framed
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer

_CHARACTERS_PER_BATCH = 1 << 18

# The item, what to write for it, its number of tokens without special ones, and how many of those are unknown.
Tokenized = tuple[Item, Any, int, int]


def chunks_of(
    items: Iterable[Item], characters: int, must_end: Callable[[], bool] = lambda: False
) -> Iterator[Iterator[Item]]:
    """Splits the items into chunks of about `characters`. Each chunk must be read to its end before the next."""
    rest = iter(items)

    def chunk(item: Item | None) -> Iterator[Item]:
        size = 0
        while item:
            yield item
            size += len(item.document)
            item = next(rest, None) if size < characters and not must_end() else None

    return map(chunk, rest)


def _checked_tokens(item: Item, sequence: Framed, tokenizer: Tokenizer) -> Ids:
    """Returns an HDF5 sequence's tokens without the special ones, and raises if it shows another tokenizer's ids.

    The shards do not name their vocabulary, so the range of ids and the special ids are all that can be compared.
    """
    ids = sequence.ids
    if not 0 <= ids.min() <= ids.max() < tokenizer.size or [ids[0]] != tokenizer.prefix[:1]:
        evidence = f"a sequence starts with id {ids[0]} and goes up to {ids.max():,}"
    elif sequence.masked_with not in (None, tokenizer.mask_id):
        evidence = f"its mask token has id {sequence.masked_with}, not {tokenizer.mask_id}"
    else:
        return ids[1:][ids[1:] != tokenizer.suffix[-1]]
    raise UserError(
        f"{item.input} was not made with the tokenizer {tokenizer.name}: {evidence}. "
        "Pass its own as --tokenizer. `bert-recipes tokenizer --import_file vocab.txt` makes one of a vocabulary."
    )


def _tokenize(batch: list[Item], tokenizer: Tokenizer) -> list[Tokenized]:
    documents: list[Any] = [item.document for item in batch]
    if isinstance(documents[0], Framed):
        tokens = [_checked_tokens(item, sequence, tokenizer) for item, sequence in zip(batch, documents, strict=True)]
    else:
        tokens = documents = tokenizer.encode(documents)
    return [
        (item, document, len(ids), int(np.count_nonzero(ids == tokenizer.unknown_id)))
        for item, document, ids in zip(batch, documents, tokens, strict=True)
    ]


@contextlib.contextmanager
def _library_threads_off() -> Iterator[None]:
    """Turns off the thread pool of `tokenizers`, which reads this variable at each call."""
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("TOKENIZERS_PARALLELISM", None)
        else:
            os.environ["TOKENIZERS_PARALLELISM"] = before


def tokenized(items: Iterable[Item], tokenizer: Tokenizer | None, workers: int) -> Iterator[Tokenized]:
    """Yields each item with its tokens, in order.

    Each thread gets a batch of its own. The library's pool would share one batch, and wait for its longest document.
    """
    if tokenizer is None:
        yield from ((item, item.document, 0, 0) for item in items)
        return
    pending: deque[Future[list[Tokenized]]] = deque()
    with _library_threads_off(), ThreadPoolExecutor(workers) as pool:
        for batch in chunks_of(items, _CHARACTERS_PER_BATCH):
            pending.append(pool.submit(_tokenize, list(batch), tokenizer))
            if len(pending) > 4 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
