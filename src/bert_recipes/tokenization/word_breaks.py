"""Finds words and sentences in raw text, also in scripts that put no spaces between them."""

import itertools
import re

# Thai, Lao, Myanmar, Khmer, kana and Han.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
UNSPACED = re.compile(f"[{_UNSPACED}]")


def word_boundaries(text: str) -> list[int]:
    """Returns the offsets where words, punctuation and white space begin and end, by ICU's rules and dictionaries."""
    from icu4py.breakers import WordBreaker

    return [*itertools.accumulate(map(len, WordBreaker(text, "und")), initial=0)]


def missing_spaces(text: str, by_character: bool = False) -> list[int]:
    """Returns the offsets where a space would stand between two words, if their script used spaces."""
    if not UNSPACED.search(text):
        return []
    places = range(1, len(text)) if by_character else word_boundaries(text)[1:-1]
    sides = ((place, text[place - 1 : place + 1]) for place in places)
    return [place for place, pair in sides if UNSPACED.search(pair) and not any(map(str.isspace, pair))]


def with_spaces(text: str, gaps: list[int]) -> str:
    return " ".join(text[start:end] for start, end in itertools.pairwise([0, *gaps, len(text)]))


def words(text: str, by_character: bool = False) -> list[str]:
    """Returns the words and the punctuation marks. With `by_character`, a script without spaces is split so."""
    spaced = with_spaces(text, missing_spaces(text, by_character)) if by_character else text
    return [word for pair in itertools.pairwise(word_boundaries(spaced)) for word in spaced[slice(*pair)].split()]


def word_spans(text: str, by_character: bool = False) -> list[tuple[int, int]]:
    """Returns where each of `words` starts and ends."""
    spans, end = [], 0
    for word in words(text, by_character):
        start = text.index(word, end)
        end = start + len(word)
        spans.append((start, end))
    return spans


def sentences(text: str) -> list[str]:
    """Returns the sentences by ICU's rules, each with the white space after it."""
    from icu4py.breakers import SentenceBreaker

    return [*SentenceBreaker(text, "und")]
