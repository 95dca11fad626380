"""Finds entities in tags, as the CoNLL-2003 scorer does. It takes IO, IOB1, IOB2, IOBES, BILOU and BMES."""

import re
from collections.abc import Container, Iterator, Sequence

MARKED = re.compile(r"(?P<role>[BIMESLU])(?:[-_](?P<kind>.+))?|(?P<kind_first>.+)[-_](?P<role_last>[BIMESLU])", re.I)
OUTSIDE = ("O", "o")
_PARTS_OF_SPEECH = {"NOUN", "VERB", "ADJ", "ADP", "DET", "PRON", "NN", "VB", "JJ", "DT", "N", "V"}


def parse_tag(tag: str) -> tuple[str, str] | None:
    """Returns the role and the entity type of `B-PER`, `b_per` or `PER-B`, or None for a tag with no role."""
    found = MARKED.fullmatch(tag)
    return found and ((found["role"] or found["role_last"]).upper(), found["kind"] or found["kind_first"] or "")


def has_entities(names: Sequence[str]) -> bool:
    """Returns whether tags with these names can mark entities."""
    is_grammar = len(_PARTS_OF_SPEECH & {name.upper() for name in names}) > 1
    return (any(name in OUTSIDE for name in names) and not is_grammar) or all(map(parse_tag, names))


def with_role(tag: str, opens: bool, closes: bool, names: Sequence[str]) -> str:
    """Returns the tag for a word that opens an entity, closes it, or both or neither, in the scheme of `names`."""
    if not (found := MARKED.fullmatch(tag)):
        return tag
    known = {parse_tag(name): name for name in reversed(names)}
    roles = {parsed[0] for parsed in known if parsed}
    single, last = "UL" if roles & {*"UL"} else "SE"
    role = (single if closes else "B") if opens else last if closes else "M" if "M" in roles else "I"
    start, end = found.span("role" if found["role"] else "role_last")
    spelt = tag[:start] + (role if tag[start].isupper() else role.lower()) + tag[end:]
    return tag if spelt == tag else known.get(parse_tag(spelt), spelt)


def continuations(names: Sequence[str], are_entities: bool) -> list[int]:
    """Returns for each tag the number of the tag for a word's later tokens: `I-PER` after `B-PER`, if it exists."""
    tags = [parse_tag(name) if are_entities else None for name in names]
    inner = {tag[1]: number for number, tag in enumerate(tags) if tag and tag[0] in "IM"}
    return [inner.get(tag[1], number) if tag and tag[0] == "B" else number for number, tag in enumerate(tags)]


def spans(tags: Sequence[str], sentence_starts: Container[int] = ()) -> Iterator[tuple[str, int, int]]:
    """Yields each entity's type, the index of its first word, and the index after its last."""
    kind = None
    start = 0
    closed = False
    for index, tag in enumerate([*tags, "O"]):
        role, tag_kind = parse_tag(tag) or ("I", None if tag in OUTSIDE else tag)
        if tag_kind != kind or role in "BSU" or closed or index in sentence_starts:
            if kind is not None:
                yield kind, start, index
            kind = tag_kind
            start = index
        closed = role in "ESLU"
