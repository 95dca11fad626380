"""Entities from tags, as the CoNLL-2003 scorer reads them. It takes IO, IOB1, IOB2, IOBES and BILOU."""

import re
from collections.abc import Container, Iterator, Sequence

ENTITY_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?")


def has_entities(names: Sequence[str]) -> bool:
    return "O" in names or all(map(ENTITY_TAG.fullmatch, names))


def spans(tags: Sequence[str], sentence_starts: Container[int] = ()) -> Iterator[tuple[str, int, int]]:
    """Each entity's type, its first word, and the word after its last."""
    kind, start, closed = None, 0, False
    for index, tag in enumerate([*tags, "O"]):
        entity = ENTITY_TAG.fullmatch(tag)
        role, own = (entity[1], entity[2] or "") if entity else ("I", None if tag == "O" else tag)
        if own != kind or role in "BSU" or closed or index in sentence_starts:
            if kind is not None:
                yield kind, start, index
            kind, start = own, index
        closed = role in "ESLU"
