"""Where words begin, told from token ids alone, for whole-word masking."""

import json
import re
import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers.convert_slow_tokenizer import bytes_to_unicode

from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Tokenizer

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_PART = "\ufffd"  # Some of a character's bytes.


def _kinds(node: Any) -> set[str]:
    if isinstance(node, dict):
        return {node.get("type", ""), *(kind for value in node.values() for kind in _kinds(value))}
    return {kind for value in node for kind in _kinds(value)} if isinstance(node, list) else set()


def _text(data: bytes) -> str:
    """A character that is cut short stands for its block of Unicode, which tells letters from punctuation."""
    for filler in (b"", b"\x81", b"\x81\x81", b"\x9f\x98\x81"):
        if not (text := (data + filler).decode(errors="replace")).endswith(_PART):
            return text
    return data.decode(errors="replace")


def _in_word(character: str) -> bool:
    return character in (_PART, "\u200c", "\u200d") or unicodedata.category(character)[0] in "LMN"


class Words:
    """A word is what BERT takes for one: it ends at white space and punctuation, and a Chinese token is its own."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        stored = json.loads(tokenizer.pretrained.backend_tokenizer.to_str())
        prefix = stored["model"].get("continuing_subword_prefix")
        kinds = _kinds([stored["pre_tokenizer"], stored["decoder"]])
        self._begins, self._ends = np.ones(tokenizer.size, bool), np.zeros(tokenizer.size, bool)
        vocabulary = tokenizer.pretrained.get_vocab()
        if not prefix and "ByteLevel" not in kinds and not any(token.startswith("▁") for token in vocabulary):
            raise UserError(f"The tokens of {tokenizer.name} do not show where words begin. Drop whole_word_masking.")
        for token, number in vocabulary.items():
            if prefix:
                self._begins[number] = not token.startswith(prefix) or token == prefix
                continue
            if "ByteLevel" in kinds and {*token} <= _BYTE_OF.keys():
                text = _text(bytes(map(_BYTE_OF.__getitem__, token)))
                is_cut = not text.encode().endswith(bytes([_BYTE_OF[token[-1]]])) or len(text.encode()) != len(token)
            elif byte := _FALLBACK_BYTE.fullmatch(token):
                text, is_cut = _text(bytes.fromhex(byte[1])), int(byte[1], 16) > 127
            else:
                text, is_cut = token.replace("▁", " "), False
            self._begins[number] = not _in_word(text[0]) or bool(_HAN.match(text))
            self._ends[number] = (
                not is_cut and text[-1] != " " and (not _in_word(text[-1]) or bool(_HAN.match(text[-1])))
            )
        self._begins[tokenizer.special_ids] = self._ends[tokenizer.special_ids] = True

    def starts(self, tokens: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each token, the index of its word's first. `positions` count from each sequence's start."""
        begins = self._begins[tokens] | np.roll(self._ends[tokens], 1) | (positions == 0)
        return np.maximum.accumulate(np.where(begins, np.arange(len(tokens)), 0))
