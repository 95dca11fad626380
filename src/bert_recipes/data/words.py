"""Finds where words begin from token ids alone, for whole-word masking."""

import unicodedata

import numpy as np
from numpy.typing import NDArray

from bert_recipes.errors import UserError
from bert_recipes.tokenization.spelling import BYTE_OF, FALLBACK_BYTE, HAN, Spelling
from bert_recipes.tokenization.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"  # Decoding gives this for an incomplete UTF-8 character.


def _decode_completed(data: bytes) -> str:
    """Decodes a token's bytes, completing a last character that is cut short.

    The completed character is in the same Unicode block, which is enough to tell letters from punctuation.
    """
    for filler in (b"", b"\x81", b"\x81\x81", b"\x9f\x98\x81"):
        if not (text := (data + filler).decode(errors="replace")).endswith(_INCOMPLETE):
            return text
    return data.decode(errors="replace")


def _in_word(character: str) -> bool:
    return character in (_INCOMPLETE, "\u200c", "\u200d") or unicodedata.category(character)[0] in "LMN"


class Words:
    """Groups tokens into words as BERT does: white space and punctuation end a word, and a Chinese token is one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        spelling = Spelling(tokenizer)
        prefix = spelling.prefix
        self._begins = np.ones(tokenizer.size, bool)  # Whether each token always begins a word.
        self._ends = np.zeros(tokenizer.size, bool)  # Whether each token always ends one.
        if not prefix and not spelling.marks_spaces:
            raise UserError(f"The tokens of {tokenizer.name} do not show where words begin. Drop whole_word_masking.")
        for token, number in spelling.vocabulary.items():
            if prefix:
                self._begins[number] = not token.startswith(prefix) or token == prefix
                continue
            if spelling.is_byte_level and {*token} <= BYTE_OF.keys():
                text = _decode_completed(bytes(map(BYTE_OF.__getitem__, token)))
                is_cut = not text.encode().endswith(bytes([BYTE_OF[token[-1]]])) or len(text.encode()) != len(token)
            elif byte := FALLBACK_BYTE.fullmatch(token):
                text = _decode_completed(bytes.fromhex(byte[1]))
                is_cut = int(byte[1], 16) > 127
            else:
                text = token.replace("▁", " ")
                is_cut = False
            self._begins[number] = not _in_word(text[0]) or bool(HAN.match(text))
            self._ends[number] = (
                not is_cut and text[-1] != " " and (not _in_word(text[-1]) or bool(HAN.match(text[-1])))
            )
        self._begins[tokenizer.special_ids] = self._ends[tokenizer.special_ids] = True

    def starts(self, tokens: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the index of the first token of each token's word. `positions` count from each sequence's start."""
        begins = self._begins[tokens] | np.roll(self._ends[tokens], 1) | (positions == 0)
        return np.maximum.accumulate(np.where(begins, np.arange(len(tokens)), 0))
