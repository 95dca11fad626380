"""Tells broken text by rules that need no word list, and no length of words or sentences that suits one language."""

import re

import numpy as np

from bert_recipes.tokenization.shingles import HashedWords, hashed_words

_UNREADABLE = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x90\x98-\x9f\ufffd]")
_LATER_BYTE = f"[\x80-\xbf{bytes(range(0x80, 0xA0)).decode('cp1252', 'ignore')}]"
# UTF-8 that was read as Windows-1252. A capital with an accent before a closing quote mark is ordinary text.
_MOJIBAKE = re.compile(
    f"[\xc2\xc3]{_LATER_BYTE}|[\xc4\xc5\xcc-\xdb](?![»”’…]){_LATER_BYTE}|[\xe0-\xf4]{_LATER_BYTE}{{2,3}}"
)
_MARKUP = re.compile(r"</\w+>|<\w+(?: [\w-]+=[^<>]{1,300}| ?/)>|&#?\w{2,7};")
_UNBROKEN = re.compile(r"[!-~]{60,}")
_DIGIT = re.compile(r"\d+")
_FLOOD = re.compile(r"(\S{1,3}?)\1{20,200}")
_FEWEST_RUNS = 20


def _matched(pattern: re.Pattern[str], text: str) -> int:
    return sum(found.end() - found.start() for found in pattern.finditer(text))


def _is_mojibake(text: str, words: HashedWords) -> bool:
    found = _MOJIBAKE.findall(text)
    return len(found) >= 2 and sum(map(len, found)) > np.count_nonzero(words.codes > 127) / 2


def fault_of(text: str) -> str | None:
    """Returns what is wrong with a document, in a few words."""
    words, size = hashed_words(text), len(text)
    visible = np.count_nonzero(words.codes > ord(" "))
    if len(_UNREADABLE.findall(text)) > max(size / 100, 1):
        return "unreadable characters"
    if not text.isascii() and _is_mojibake(text, words):
        return "wrong encoding"
    if _matched(_MARKUP, text) > 0.15 * size:
        return "markup"
    if words.letters - _matched(_DIGIT, text) <= 0.4 * visible:
        return "few letters"
    if max(map(len, text.split()), default=0) >= 60 and _matched(_UNBROKEN, text) > 0.5 * visible:
        return "encoded data or links"
    runs = words.runs(4)
    is_looping = len(runs) >= _FEWEST_RUNS and len(np.unique(runs)) < 0.35 * len(runs)
    is_flooded = len(words) < size / 20 and _matched(_FLOOD, text) > 0.5 * size
    return "repetition" if is_looping or is_flooded else None
