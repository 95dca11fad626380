"""Splits token ids into words, in any script and for any tokenizer.

Where a script has no spaces, no word can be found without a dictionary. Each token then stands for a word.
"""

import functools
import itertools
import re
import unicodedata
from typing import NamedTuple

import numpy as np

from bert_recipes.data.masking import Words
from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer

# Thai, Lao, Tibetan, Myanmar, Khmer, the kana, Han and Yi.
UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\ua000-\ua48f\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
_INCOMPLETE = "\ufffd"  # Decoding gives this for a part of a UTF-8 character.
_MOST_BYTES_A_CHARACTER = 4


class Word(NamedTuple):
    start: int
    stop: int
    text: str  # It has no white space and no marks of the tokenizer. It is empty for a special or unknown token.
    folded: str  # The text without case and accents, on which different tokenizers agree.
    form: tuple[bool, bool]  # Whether its first token has a space before it, and whether it has WordPiece's ##.


class Segmenter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.pretrained.backend_tokenizer
        self._prefix: str = getattr(self._backend.model, "continuing_subword_prefix", None) or ""
        self._special = {*tokenizer.special_ids}
        self._text = functools.lru_cache(1 << 16)(self._decode)
        try:
            self._words: Words | None = Words(tokenizer)
        except UserError:  # A vocabulary of whole words or of characters marks no beginnings, so each token is a word.
            self._words = None

    def _decode(self, ids: tuple[int, ...]) -> tuple[str, str]:
        """Returns the tokens' text, and its folded form."""
        if self._special.intersection(ids):
            return "", ""
        if self._prefix:
            text = "".join(self._backend.id_to_token(token).removeprefix(self._prefix) for token in ids)
        else:
            text = self._backend.decode([*ids]).replace("▁", "")
        text = unicodedata.normalize("NFC", "".join(text.split()))
        letters = unicodedata.normalize("NFKD", text.casefold())
        return text, "".join(letter for letter in letters if not unicodedata.combining(letter))

    def _begins_unspaced(self, ids: list[int], place: int) -> bool:
        """Returns whether the token begins with a letter of a script that has no spaces. Its bytes may go on."""
        for size in range(1, _MOST_BYTES_A_CHARACTER + 1):
            text, _ = self._text(tuple(ids[place : place + size]))
            if not text.startswith(_INCOMPLETE):
                return bool(UNSPACED.match(text)) and unicodedata.category(text[0])[0] != "M"
        return False

    def _form(self, token: int) -> tuple[bool, bool]:
        name = self._backend.id_to_token(token) or ""
        return name.startswith(("▁", "Ġ")), bool(self._prefix) and name.startswith(self._prefix)

    def words(self, tokens: Ids) -> list[Word]:
        """Returns the words, which cover all the tokens. A punctuation mark is one too."""
        ids = tokens.tolist()
        places = np.arange(len(ids))
        begins = (self._words.starts(tokens.astype(np.int64), places) if self._words else places) == places
        starts = [place for place, is_start in enumerate(begins) if is_start or self._begins_unspaced(ids, place)]
        return [
            Word(start, stop, *self._text(tuple(ids[start:stop])), self._form(ids[start]))
            for start, stop in itertools.pairwise([*starts, len(ids)])
        ]
