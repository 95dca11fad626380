"""Wraps a Hugging Face tokenizer in what conversion and masking need, and gives it a fingerprint to store."""

import contextlib
import functools
import hashlib
import json
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, processors
from tokenizers import Tokenizer as Backend

from bert_recipes.console import say
from bert_recipes.errors import UserError, first_line
from bert_recipes.paths import check_tokenizer, no_such_tokenizer, path_or_hub_id
from bert_recipes.readers.plain import parts

Ids = NDArray[np.integer[Any]]

MANY_UNKNOWN = 0.05  # With a larger share of unknown tokens, a score means little.
_STRAY_UNKNOWN = 5

# This text is part of every stored fingerprint, so it can never change. It tells apart tokenizers that share a
# vocabulary but treat case, accents, digits, spaces or scripts differently.
_SPECIMEN = "The QUICK fox's 12,345.6 café İstanbul'da ıŞık blåbær Straße ﬁn 中文字 हिन्दी ภาษาไทย Привет  a\tb\nc"

_CHARACTERS_AT_ONCE = 1 << 16  # Encoding takes over 100 bytes a character, so longer texts are cut at spaces.
_TOKENS_SHOWN = 60


def is_much_unknown(unknown: int, tokens: int) -> bool:
    """A few emoji in a few lines are no sign of the wrong tokenizer."""
    return unknown > min(MANY_UNKNOWN * tokens + _STRAY_UNKNOWN, tokens / 2)


def _with_special_names_as_text(backend: Backend, special_ids: set[int]) -> Backend:
    """Returns a copy of `backend` that reads the name of a special token, such as `[MASK]`, as ordinary text.

    The library's `encode_special_tokens` is not enough, since the model would still find the name in its vocabulary.
    The copy's special tokens are therefore renamed.
    """
    stored = json.loads(backend.to_str())
    model = stored["model"]
    names = {token["id"]: f" special {token['id']}" for token in stored["added_tokens"] if token["id"] in special_ids}
    if model["type"] == "Unigram":
        model["vocab"] = [[names.get(number, piece), score] for number, (piece, score) in enumerate(model["vocab"])]
    elif model["type"] in ("WordPiece", "WordLevel"):
        model["unk_token"] = names.get(model["vocab"].get(model["unk_token"]), model["unk_token"])
        model["vocab"] = {names.get(number, piece): number for piece, number in model["vocab"].items()}
    else:  # BPE produces only the results of its merges, so it needs no renaming.
        names = {}
    for token in stored["added_tokens"]:
        token["content"] = names.get(token["id"], token["content"])
        token["special"] |= token["id"] in special_ids
    copy = Backend.from_str(json.dumps({**stored, "truncation": None, "padding": None}))
    copy.encode_special_tokens = True
    return copy


def _refuse_bare_vocabulary(name: str, folder: Path) -> None:
    is_one = folder.is_file() and folder.suffix in (".txt", ".model")
    vocabularies = [folder] if is_one else [*folder.glob("vocab.txt"), *folder.glob("*.model")]
    if vocabularies and not any(folder.glob("*config.json")):
        raise UserError(
            f"{name} is only a vocabulary, which does not say how text is prepared. Make a tokenizer of it: "
            f"`bert-recipes tokenizer --import_file {vocabularies[0]} --out FOLDER`."
        ) from None


@contextlib.contextmanager
def _temporary_folder() -> Iterator[str]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield folder
    except OSError as error:
        raise UserError(
            f"A copy of the tokenizer cannot be written to the temporary folder: {first_line(error)}. "
            "Make room there, or set TMPDIR to another."
        ) from None


@dataclass(frozen=True)
class Conventions:
    """What `transformers` knows of a tokenizer beyond its tokenizer.json. An absent token has the id -1."""

    mask_id: int
    pad_id: int
    unknown_id: int
    special_ids: list[int]
    keeps_start: bool  # Of a text that is cut.
    has_segments: bool
    splits_special_tokens: bool


class Tokenizer:
    def __init__(self, name: str, folder: Path | None = None, needs_mask: bool = True) -> None:
        """Loads `name`, a hub id or a folder. If `folder` is given it is loaded instead, and `name` is for messages."""
        from bert_recipes.tokenization.files import load_tokenizer

        self.name = name
        check_tokenizer(str(folder or name))
        place = path_or_hub_id(str(folder or name))
        try:
            self.pretrained = load_tokenizer(place)
        except Exception as error:  # The hub, the file system and two parsers each raise their own kinds.
            _refuse_bare_vocabulary(name, folder or Path(name).expanduser())
            raise no_such_tokenizer(name, first_line(error)[:300]) from None
        if not self.pretrained.is_fast:
            raise UserError(f"The tokenizer '{name}' has no fast form. Use one that comes with a tokenizer.json.")
        for role in ("mask", "pad") if needs_mask else ("pad",):  # T5's has no mask token.
            if getattr(self.pretrained, f"{role}_token_id") is None:
                raise UserError(f"The tokenizer '{name}' has no {role} token. Use one made for masked-LM training.")
        pretrained = self.pretrained
        ids = (pretrained.mask_token_id, pretrained.pad_token_id, pretrained.unk_token_id)
        mask_id, pad_id, unknown_id = (-1 if number is None else number for number in ids)
        conventions = Conventions(
            mask_id,
            pad_id,
            unknown_id,
            sorted(pretrained.all_special_ids),
            keeps_start=pretrained.truncation_side == "right",
            has_segments="token_type_ids" in pretrained.model_input_names,
            splits_special_tokens=bool(pretrained.split_special_tokens),
        )
        self._set_up(pretrained.backend_tokenizer, conventions)

    @classmethod
    def without_transformers(cls, file: Path, conventions: Conventions) -> "Tokenizer":
        """Loads an export's tokenizer.json. The result has no `pretrained`, and serves only to predict."""
        tokenizer = cls.__new__(cls)
        tokenizer.name = str(file.parent)
        tokenizer._set_up(Backend.from_file(str(file)), conventions)
        return tokenizer

    def _set_up(self, backend: Backend, conventions: Conventions) -> None:
        self.conventions = conventions
        self.mask_id, self.pad_id, self.unknown_id = conventions.mask_id, conventions.pad_id, conventions.unknown_id
        self.size: int = max(backend.get_vocab().values()) + 1
        self.dtype = np.dtype(np.uint16 if self.size <= 1 << 16 else np.uint32)
        added = backend.get_added_tokens_decoder()
        special = {*conventions.special_ids, *(number for number, token in added.items() if token.special)}
        self._stock = backend
        # The copy also drops any truncation and padding that were saved with the tokenizer, and would cut documents.
        self._backend = _with_special_names_as_text(backend, special)
        self.prefix, self.suffix = self._find_prefix_and_suffix()
        self._before = np.array(self.prefix, self.dtype)
        self._after = np.array(self.suffix, self.dtype)
        self.special_ids = sorted({*special, *self.prefix, *self.suffix})

    @property
    def keeps_start(self) -> bool:
        """Whether a text that is cut loses its end."""
        pretrained = vars(self).get("pretrained")
        return self.conventions.keeps_start if pretrained is None else pretrained.truncation_side == "right"

    def _find_prefix_and_suffix(self) -> tuple[list[int], list[int]]:
        """Returns the ids of the special tokens that stand before and after a single text."""
        framed = self._backend.encode("a")
        text = [index for index, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        prefix, suffix = framed.ids[: text[0]], framed.ids[text[-1] + 1 :]
        if prefix or suffix:
            return prefix, suffix
        first, last = self.pretrained.cls_token_id, self.pretrained.sep_token_id
        if first is None or last is None:
            raise UserError(
                f"The tokenizer '{self.name}' has no special tokens to frame a sequence with. "
                "Give it a cls_token and a sep_token, or a post-processor."
            )
        # With this post-processor, fine-tuning and exported models add the same special tokens as pre-training.
        ends = (self.pretrained.sep_token, last), (self.pretrained.cls_token, first)
        self.pretrained.backend_tokenizer.post_processor = processors.BertProcessing(*ends)
        return [first], [last]

    def room(self, max_seq_len: int) -> int:
        """Returns how many tokens of text fit between a sequence's special tokens. It raises if none does."""
        room = max_seq_len - len(self.prefix) - len(self.suffix)
        if room < 1:
            raise UserError(f"A length of {max_seq_len} leaves no room beside the special tokens. Use a larger one.")
        return room

    def frame(self, ids: Ids) -> Ids:
        """Returns `ids` with the special tokens before and after them."""
        return np.concatenate([self._before, ids, self._after], dtype=self.dtype, casting="unsafe")

    @functools.cached_property
    def pair_template(self) -> tuple[list[int], list[int], list[int], int | None]:
        """The ids before, between and after a pair's texts, and how many of those between still have segment 0."""
        (pair,) = self.stock_encodings([("a", "a")], is_framed=True)
        first, second = ([n for n, side in enumerate(pair.sequence_ids) if side == text] for text in (0, 1))
        between = slice(first[-1] + 1, second[0])
        has_segments = self.conventions.has_segments and pair.type_ids[second[0]] == 1
        in_first = pair.type_ids[between].count(0) if has_segments else None
        return pair.ids[: first[0]], pair.ids[between], pair.ids[second[-1] + 1 :], in_first

    def frame_pair(self, first: NDArray[Any], second: NDArray[Any]) -> tuple[NDArray[Any], int]:
        """Returns the ids of two texts with their special tokens, and the position where segment 1 begins."""
        before, between, after, in_first = self.pair_template
        ids = np.concatenate([before, first, between, second, after], dtype=self.dtype, casting="unsafe")
        return ids, len(ids) if in_first is None else len(before) + len(first) + in_first

    def stock_encodings(self, texts: Sequence[str | tuple[str, str]], is_framed: bool = False) -> list[Encoding]:
        """Encodes whole texts as `transformers` does, where the names of special tokens stand for those tokens."""
        self._stock.no_truncation()  # A call of `pretrained` leaves its settings here.
        self._stock.no_padding()
        self._stock.encode_special_tokens = self.conventions.splits_special_tokens
        return self._stock.encode_batch([*texts], add_special_tokens=is_framed)

    def token(self, number: int) -> str:
        """Returns a token as the vocabulary spells it."""
        return self._stock.id_to_token(number)

    def decode(self, ids: Ids | Sequence[int]) -> str:
        return self._stock.decode([*map(int, ids)], skip_special_tokens=False)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Encodes like `encode`, and gives the characters of `text` that each token stands for."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Returns each text's ids, without special tokens around them. A `[MASK]` written in a text stays text."""
        short = iter(self._encode([text for text in texts if len(text) <= _CHARACTERS_AT_ONCE]))
        return [next(short) if len(text) <= _CHARACTERS_AT_ONCE else self._encode_in_parts(text) for text in texts]

    def _encode_in_parts(self, text: str) -> Ids:
        return np.concatenate([self._encode([part])[0] for part in parts(text, _CHARACTERS_AT_ONCE)])

    def _encode(self, texts: list[str]) -> list[Ids]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype=self.dtype) for encoding in encodings]

    def normalized(self, text: str) -> str:
        """Returns the text after the tokenizer's normalization, with composed letters (NFC)."""
        normalizer = self._backend.normalizer
        return unicodedata.normalize("NFC", normalizer.normalize_str(text) if normalizer else text)

    def encode_marker(self, text: str) -> list[int]:
        """Encodes like `encode`, except that the names of special tokens stand for those tokens."""
        return self.pretrained.encode(text, add_special_tokens=False)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the tokenizer's behaviour. Its files would not do, as their layout varies between releases."""
        ids = self._backend.encode(_SPECIMEN, add_special_tokens=False).ids
        identity = [sorted(self.pretrained.get_vocab().items()), self.prefix, self.suffix, self.mask_id, ids]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()

    def to_files(self) -> dict[str, str]:
        """Returns the name and the text of each file that is needed to load the tokenizer again."""
        from bert_recipes.tokenization.files import save_tokenizer

        with _temporary_folder() as folder:
            save_tokenizer(self.pretrained, Path(folder))
            return {path.name: path.read_text("utf-8") for path in sorted(Path(folder).glob("*.json"))}

    @classmethod
    def from_files(cls, name: str, files: dict[str, str], needs_mask: bool = True) -> "Tokenizer":
        with _temporary_folder() as folder:
            for file_name, text in files.items():
                (Path(folder) / Path(file_name).name).write_text(text, "utf-8")
            tokenizer = cls(folder, needs_mask=needs_mask)
        tokenizer.name = name
        return tokenizer


def show_first(tokenizer: Tokenizer, ids: Ids | Sequence[int], answer: str = "") -> None:
    """Prints an example as the model gets it, so that a misread file or a wrong tokenizer shows at once."""
    text = tokenizer.decode(ids[:_TOKENS_SHOWN])
    more = " ..." if len(ids) > _TOKENS_SHOWN else ""
    say(f"first example: {text!r}{more}" + (f" -> {answer}" if answer else ""))
