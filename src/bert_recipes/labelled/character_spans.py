"""Reads entities that are given as offsets in a raw text, and turns them into words with IOB2 tags."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from bert_recipes.errors import UserError
from bert_recipes.labelled.offsets import COUNTINGS, distinct_countings
from bert_recipes.labelled.rows import Row, Sheet, structure_of
from bert_recipes.readers.records import storable
from bert_recipes.tokenization.word_breaks import word_boundaries

_CLEAR_LEAD = 0.25  # Faults for each span that two countings place apart.
_LEAST_LEAD = 2


class _Span(NamedTuple):
    start: int
    end: int
    kind: str
    quoted: str | None

    def fits(self, text: str) -> bool:
        words = text[self.start : self.end].split() if 0 <= self.start < self.end <= len(text) else []
        return bool(words) and (self.quoted is None or self.quoted.replace("\\n", "\n").split() == words)


def _span_list(cell: Any) -> list[Any] | None:
    """Returns the cell's character spans, or None if it holds none."""
    cell = structure_of(cell) if isinstance(cell, str) and cell.lstrip().startswith(("[{", "[[", "[(", "{")) else cell
    if isinstance(cell, dict) and isinstance(cell.get("start"), list):  # The hub has a list for each key.
        return [dict(zip(cell, span, strict=True)) for span in zip(*cell.values(), strict=False)]
    if isinstance(cell, dict) and isinstance(cell.get("entities"), list):
        return cell["entities"]
    return cell if isinstance(cell, list) and cell and isinstance(cell[0], list | dict) else None


def _span(span: Any, where: str) -> _Span:
    try:
        if isinstance(span, dict):
            start, end = (span[key] if key in span else span[f"{key}_offset"] for key in ("start", "end"))
            (kind,) = span["labels"] if "labels" in span else [span["label"]]
        else:
            start, end, kind = span
        quoted = span.get("text") if isinstance(span, dict) else None
        return _Span(start.__index__(), end.__index__(), str(kind), quoted if isinstance(quoted, str) else None)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(f"{where} has a span without a start, an end and one label. Mend it.") from None


def _faults(text: str, span: _Span) -> int:
    """Counts the signs that a span is misplaced."""
    if not span.fits(text):
        return 3
    inside, breaks = text[span.start : span.end], word_boundaries(text)
    is_quoted = span.quoted is not None
    return (inside != inside.strip()) + sum(edge not in breaks and not is_quoted for edge in span[:2])


def _check_ends(spans: Sequence[tuple[Row, _Span]], counting: str) -> None:
    """Raises if most spans lack their word's last letter. An ending such as -s is the same letter each time."""
    rests = [(row, row.texts[0][span.end - 1 : span.end + 2]) for row, span in spans if span.quoted is None]
    short = [
        (row, rest[1]) for row, rest in rests if rest[:2].isalpha() and rest[1:2].islower() and not rest[2:].isalpha()
    ]
    if len(short) > len(spans) / 2 and len({letter for _, letter in short}) > 1:
        raise UserError(
            f"{short[0][0].where} has a span that lacks its word's last letter, as most do. An end is the offset after "
            f"the span, so add 1 to each. If they are right, set span_offsets={counting}."
        )


def _counting_of(spans: Sequence[tuple[Row, _Span]]) -> str:
    """Returns the way of counting by which the spans fit their quotes, or else their texts' words."""
    countings = distinct_countings([(row.texts[0], edge) for row, span in spans for edge in span[:2]])
    placed = {
        name: [span._replace(start=own[2 * n], end=own[2 * n + 1]) for n, (_, span) in enumerate(spans)]
        for name, own in countings.items()
    }
    disputed = [n for n in range(len(spans)) if len({own[n] for own in placed.values()}) > 1]
    faults = {name: sum(_faults(spans[n][0].texts[0], own[n]) for n in disputed) for name, own in placed.items()}
    best, *others = sorted(faults, key=faults.__getitem__)
    for other in others:
        apart = [n for n in disputed if placed[best][n] != placed[other][n]]
        is_possible = all(placed[other][n].fits(spans[n][0].texts[0]) for n in apart)
        needed = max(_CLEAR_LEAD * len(apart), 0 if best == "characters" else _LEAST_LEAD)
        if is_possible and faults[other] - faults[best] < needed:
            row = spans[apart[0]][0]
            choices = (
                f"span_offsets={name} for {row.texts[0][slice(*placed[name][apart[0]][:2])]!r}"
                for name in (best, other)
            )
            raise UserError(f"{row.where} has offsets that can be counted in two ways. Set {', or '.join(choices)}.")
    _check_ends([(row, span) for (row, _), span in zip(spans, placed[best], strict=True)], best)
    return best


def _tag_words(row: Row, spans: Sequence[_Span]) -> None:
    """A word is cut where a span begins or ends inside it."""
    text = row.texts[0]
    edges = sorted({*word_boundaries(text), *(edge for span in spans for edge in span[:2])})
    places = [(start, end) for start, end in itertools.pairwise(edges) if text[start:end].strip()]
    tags = ["O"] * len(places)
    for start, end, kind in sorted({span[:3] for span in spans}):
        first, stop = (bisect.bisect_left(places, (edge, edge)) for edge in (start, end))
        if {*tags[first:stop]} != {"O"}:
            raise UserError(
                f"{row.where} has spans that overlap at character {start}, and a word takes one tag. Keep one."
            )
        tags[first:stop] = [f"B-{kind}", *[f"I-{kind}"] * (stop - first - 1)]
    row.texts, row.labels = [[text[start:end] for start, end in places]], [tags]
    row.spaces = [any(map(str.isspace, text[end - 1 : end + 1])) for _, end in places]


def spans_to_tags(sheet: Sheet, counting: str | None) -> None:
    """If the sheet has raw texts with character spans, this gives each row its words and their tags."""
    if not any(_span_list(row.labels[0]) for row in sheet.rows):
        return
    by_row = []
    for row in sheet.rows:
        listed = [] if row.labels[0] in ([], "[]") else _span_list(row.labels[0])
        if not isinstance(row.texts[0], str) or listed is None:
            raise UserError(f"{row.where} needs a text and a list of spans, as other rows have. For none, write [].")
        row.texts = [storable(row.texts[0])]
        by_row.append([_span(span, row.where) for span in listed])
    pairs = [*zip(sheet.rows, by_row, strict=True)]
    counting = counting or _counting_of([(row, span) for row, own in pairs for span in own])
    for row, own in pairs:
        text, place = row.texts[0], COUNTINGS[counting]
        placed = [span._replace(start=place(text, span.start), end=place(text, span.end)) for span in own]
        for stated, span in zip(own, placed, strict=True):
            if not span.fits(text):
                raise UserError(
                    f"{row.where} has a span from {stated.start} to {stated.end}, which does not match its text. "
                    "Mend the offsets."
                )
        _tag_words(row, placed)
    sheet.form += ", with character spans" + (f" that count as {counting}" if counting != "characters" else "")
