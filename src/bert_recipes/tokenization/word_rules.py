"""Divides a raw text into the words that a tagger tags. Training, scoring and prediction all use these rules."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import regex

from bert_recipes.tokenization.word_breaks import missing_spaces, word_spans

Span = tuple[int, int]

# A run of letters and digits, or any other visible character. Joiners and soft hyphens stay inside a word.
WORD = r"[\p{L}\p{N}](?:[^\P{Cf}\u200b]*[\p{L}\p{N}\p{M}])*|(?![\s\p{Cc}\p{Cf}])\X"
HAN = r"\p{Han}\p{M}*"
_LONGEST_AFFIX = 12
_MOST_CUTS_FOR_ONE = 200
_WORD, _HAN = regex.compile(WORD), regex.compile(HAN)


def is_worth_cutting(needed: int, cut: int) -> bool:
    """Returns whether to cut so many words for so many answers. An annotator's slip must not cut common words."""
    return needed * _MOST_CUTS_FOR_ONE >= cut


def _divided(spans: Iterable[Span], cuts: Collection[int]) -> Iterator[Span]:
    for start, end in spans:
        yield from itertools.pairwise([start, *(place for place in range(start + 1, end) if place in cuts), end])


def _ends(word: str) -> Iterator[tuple[int, str]]:
    """Yields each place where an affix could part from the word, with that affix as `un-` or `-ing`."""
    for size in range(1, min(len(word) - 1, _LONGEST_AFFIX) + 1):
        yield size, f"{word[:size]}-"
        yield len(word) - size, f"-{word[-size:]}"


@dataclass(frozen=True)
class WordRules:
    """An entity can begin and end at any punctuation, Han character or affix. Other tags are for ICU's words."""

    are_entities: bool
    by_character: bool = False  # In scripts without spaces.
    affixes: frozenset[str] = frozenset()

    def spans(self, text: str) -> list[Span]:
        if not self.are_entities:
            return word_spans(text, self.by_character)
        spans = [found.span() for found in _WORD.finditer(text)]
        if gaps := {*missing_spaces(text, self.by_character), *(e for han in _HAN.finditer(text) for e in han.span())}:
            spans = [*_divided(spans, gaps)]
        if not self.affixes:
            return spans
        cuts = {start + at for start, end in spans for at, affix in _ends(text[start:end]) if affix in self.affixes}
        return [*_divided(spans, cuts)]

    def words(self, text: str) -> list[str]:
        return [text[start:end] for start, end in self.spans(text)]

    def affixes_in(self, texts: Iterable[tuple[str, Collection[Span]]]) -> list[str]:
        """Returns what stands in one word with these texts' entities, such as a particle or a case ending."""
        needed, words = Counter[str](), Counter[str]()
        for text, entities in texts:
            starts, stops = ({entity[side] for entity in entities} for side in (0, 1))
            for start, end in self.spans(text):
                words[word := text[start:end]] += 1
                if starts and not (starts | stops).isdisjoint(range(start + 1, end)):
                    needed.update(a for at, a in _ends(word) if start + at in (stops if a[0] == "-" else starts))
        cut = Counter[str]()
        for word, count in words.items() if needed else ():
            cut.update({affix: count for _, affix in _ends(word) if affix in needed})
        return sorted(affix for affix, count in needed.items() if is_worth_cutting(count, cut[affix]))
