"""Reads a vocabulary's entries as text. `##ing` in WordPiece is `ing` in BPE, and `the` is `Ġthe` or `▁the`."""

import json
import re
import unicodedata
from typing import Any, NamedTuple

from transformers.convert_slow_tokenizer import bytes_to_unicode

from bert_recipes.tokenization.tokenizer import Tokenizer

BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")


class Piece(NamedTuple):
    text: bytes  # A byte-level token may hold a part of a character.
    # Whether a space comes before it. WordPiece does not say so for punctuation and Chinese, and then this is None.
    is_spaced: bool | None


def _component_types(node: Any) -> set[str]:
    """Returns every `type` that is named in a part of `tokenizer.json`, at any depth."""
    if isinstance(node, dict):
        return {node.get("type", ""), *(kind for value in node.values() for kind in _component_types(value))}
    return {kind for value in node for kind in _component_types(value)} if isinstance(node, list) else set()


def _stands_alone(token: str) -> bool:
    """Returns whether BERT cuts this character off from its neighbours, whether or not there are spaces."""
    if len(token) != 1:
        return False
    return unicodedata.category(token)[0] == "P" or (token.isascii() and not token.isalnum()) or bool(HAN.match(token))


class Spelling:
    """How one tokenizer marks where words begin."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        stored = json.loads(tokenizer.pretrained.backend_tokenizer.to_str())
        self.vocabulary: dict[str, int] = tokenizer.pretrained.get_vocab()
        self.prefix: str = stored["model"].get("continuing_subword_prefix") or ""
        self.marks_word_ends = bool(stored["model"].get("end_of_word_suffix"))
        self.is_byte_level = "ByteLevel" in _component_types([stored["pre_tokenizer"], stored["decoder"]])
        self.marks_spaces = not self.prefix and (
            self.is_byte_level or any(token.startswith("▁") for token in self.vocabulary)
        )

    def is_hardly_used(self, token: str) -> bool:
        """Returns whether another token takes this one's place in any text: `.` that of `##.`, or of `<0x2E>`."""
        is_inner = bool(self.prefix) and token.startswith(self.prefix)
        byte = FALLBACK_BYTE.fullmatch(token)
        if byte and int(byte[1], 16) < 128:
            return chr(int(byte[1], 16)).replace(" ", "▁") in self.vocabulary
        return is_inner and _stands_alone(bare := token.removeprefix(self.prefix)) and bare in self.vocabulary

    def piece(self, token: str) -> Piece:
        if not self.marks_spaces:
            if self.prefix and token.startswith(self.prefix) and token != self.prefix:
                return Piece(token.removeprefix(self.prefix).encode(), False)
            return Piece(token.encode(), None if _stands_alone(token) else True)
        if self.is_byte_level and {*token} <= BYTE_OF.keys():
            text = bytes(map(BYTE_OF.__getitem__, token))
        elif byte := FALLBACK_BYTE.fullmatch(token):
            text = bytes.fromhex(byte[1])
        else:
            text = token.replace("▁", " ").encode()
        return Piece(text.removeprefix(b" "), text.startswith(b" "))
