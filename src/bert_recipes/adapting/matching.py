"""Finds, for each token of a new vocabulary, the old tokens that its embedding starts from."""

import unicodedata
from dataclasses import dataclass

from bert_recipes.errors import UserError
from bert_recipes.tokenization.spelling import Piece, Spelling
from bert_recipes.tokenization.tokenizer import Tokenizer

_OPENING = ("Ps", "Pi", "Sc")  # Brackets, quotes and currency signs, which usually have a space before them.


@dataclass(frozen=True)
class Matches:
    """Each list has an entry for every new id."""

    sources: list[list[int]]  # The old ids. There are none if the old tokenizer knows no part of the token.
    is_shared: list[bool]  # Whether the old vocabulary has the token itself.

    @property
    def new_ids(self) -> list[int]:
        return [number for number, is_shared in enumerate(self.is_shared) if not is_shared]


def _spelling(tokenizer: Tokenizer) -> Spelling:
    spelling = Spelling(tokenizer)
    if spelling.marks_word_ends:
        raise UserError(
            f"The tokenizer {tokenizer.name} marks where words end, and tokens are matched by where they begin. "
            "Use a WordPiece, byte-level BPE or Unigram tokenizer."
        )
    return spelling


def _is_usually_spaced(piece: Piece) -> bool:
    if piece.is_spaced is not None:
        return piece.is_spaced
    return unicodedata.category(piece.text.decode()) in _OPENING


class _OldVocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.spelling = _spelling(tokenizer)
        self._special = {*tokenizer.special_ids}
        entries = sorted(self.spelling.vocabulary.items(), key=lambda entry: -entry[1])  # The lowest id wins a tie.
        self._ids = {
            self.spelling.piece(token): number
            for token, number in entries
            if number not in self._special and not self.spelling.is_hardly_used(token)
        }
        self._bare_space = self._ids.get(Piece(b"", True))

    def id_of(self, piece: Piece) -> int | None:
        """Returns the token with the same text, at the same place in a word."""
        usual = _is_usually_spaced(piece)
        places = (None, usual, not usual) if piece.is_spaced is None else (usual, None)
        return next((self._ids[own] for place in places if (own := Piece(piece.text, place)) in self._ids), None)

    def _longest_first(self, text: bytes, is_spaced: bool) -> list[int]:
        """Splits bytes into the longest tokens from the left, and passes over what no token has."""
        ids = []
        start = 0
        while start < len(text):
            for stop in range(len(text), start, -1):
                if (found := self.id_of(Piece(text[start:stop], is_spaced and start == 0))) is not None:
                    ids.append(found)
                    break
            start = stop
        return ids

    def pieces_of(self, piece: Piece) -> list[int]:
        """Returns the tokens that the old tokenizer would have made of this text."""
        try:
            text = piece.text.decode()
        except UnicodeDecodeError:
            return self._longest_first(piece.text, bool(piece.is_spaced))
        is_spaced = _is_usually_spaced(piece)
        # With no space before it, `The` opens a text or a quotation. WordPiece spells that as any word's beginning.
        if is_spaced or (len(text) > 1 and text.istitle() and not self.spelling.marks_spaces):
            ids = self._tokenizer.encode([" " * is_spaced + text])[0].tolist()
            return [number for number in ids if number not in self._special and number != self._bare_space]
        normalized = self._tokenizer.normalized(text).strip().lstrip("▁")
        return self._longest_first(normalized.encode(), False)


def _special_tokens(old: Tokenizer, new: Tokenizer) -> dict[int, int]:
    """Returns the old id for each new special token that has the same role, such as `<s>` for `[CLS]`."""
    pairs = [
        (getattr(new.pretrained, f"{role}_token_id"), getattr(old.pretrained, f"{role}_token_id"))
        for role in ("bos", "eos", "cls", "sep", "unk", "pad", "mask")
    ]
    pairs += [*zip(new.prefix, old.prefix, strict=False), *zip(new.suffix, old.suffix, strict=False)]
    return {own: earlier for own, earlier in pairs if own is not None and earlier is not None}


def match_tokens(old: Tokenizer, new: Tokenizer) -> Matches:
    known, spelling = _OldVocabulary(old), _spelling(new)
    by_role = _special_tokens(old, new)
    matches = Matches([[] for _ in range(new.size)], [False] * new.size)
    for token, number in spelling.vocabulary.items():
        piece = spelling.piece(token)
        is_unchanged = token in known.spelling.vocabulary and known.spelling.piece(token) == piece
        shared = by_role.get(number, known.spelling.vocabulary[token] if is_unchanged else known.id_of(piece))
        matches.is_shared[number] = shared is not None
        matches.sources[number] = known.pieces_of(piece) if shared is None else [shared]
    return matches
