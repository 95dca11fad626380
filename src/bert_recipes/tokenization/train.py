"""Trains WordPiece, byte-level BPE and Unigram tokenizers, in such a way that no script loses its letters.

Imported vocabularies get the same special tokens, templates and normalization.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from bert_recipes.console import notice
from bert_recipes.errors import UserError

# Each kind has the special tokens of BERT, RoBERTa or ALBERT. They are listed by role, in the order of their ids.
SPECIAL = {
    "wordpiece": {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"},
    "bpe": {"cls": "<s>", "pad": "<pad>", "sep": "</s>", "unk": "<unk>", "mask": "<mask>"},
    "unigram": {"pad": "<pad>", "unk": "<unk>", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"},
}
_COVERAGE = 0.9995  # The alphabet covers at least this share of the text.
# WordPiece makes a longer word unknown. Thai has longer runs between spaces, so such runs are cut first.
_LONGEST_WORD = 100
# Unlike GPT-2's pattern, this one keeps combining marks, such as the vowels of Hindi, inside a word.
_BPE_WORDS = r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class Folding:
    """The differences of case and accents that a tokenizer ignores."""

    lowercase: str | None = None  # It is "default", "turkish", or None to keep the case.
    strip_accents: bool = False

    def steps(self) -> list[normalizers.Normalizer]:
        steps = [normalizers.NFC()]
        if self.lowercase == "turkish":
            steps.append(normalizers.Replace("I", "ı"))
        if self.lowercase:  # Unicode's lower case of İ is an i with a second dot above it.
            steps += [normalizers.Replace("İ", "i"), normalizers.Lowercase()]
        if self.strip_accents:  # The library's `StripAccents` would also remove the vowels of Hindi and Thai.
            steps += [normalizers.NFD(), normalizers.Replace(Regex("[\u0300-\u036f]"), ""), normalizers.NFC()]
        return steps


def finished(backend: Backend, kind: str, special: dict[str, str]) -> PreTrainedTokenizerFast:
    """Adds the special tokens and the templates to `backend`, and wraps it for transformers.

    It uses the generic class, since BERT's and ALBERT's classes would restore their own normalization on loading.
    """
    backend.add_special_tokens(
        [
            AddedToken(name, lstrip=role == "mask" and kind != "wordpiece", normalized=False, special=True)
            for role, name in special.items()
        ]
    )
    first, last = special["cls"], special["sep"]
    if kind == "bpe":  # RoBERTa doubles the separator, and has no segment ids.
        pair = [first, "$A", last, last, "$B", last]
        inputs = ["input_ids", "attention_mask"]
    else:
        pair = [first, "$A", last, "$B:1", f"{last}:1"]
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
    ids = [(name, backend.token_to_id(name)) for name in (first, last)]
    backend.post_processor = processors.TemplateProcessing([first, "$A", last], pair, ids)
    added = backend.get_added_tokens_decoder()
    roles = {f"{role}_token": added[backend.token_to_id(name)] for role, name in special.items()}
    if kind != "wordpiece":
        roles |= {"bos_token": roles["cls_token"], "eos_token": roles["sep_token"]}
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **roles)


def _too_small(size: int, least: int) -> UserError:
    return UserError(f"--vocab_size is {size:,}, but this text's characters alone need {least:,}. Raise it.")


def _alphabet(backend: Backend, texts: Sequence[str], size: int, entries_each: int) -> list[str]:
    """Returns all characters of the texts, or only the common ones if all would fill over half of the vocabulary.

    `entries_each` is the number of vocabulary entries that one character takes.
    """
    counts = Counter[str]()
    for text in texts:
        counts.update(backend.normalizer.normalize_str(text))
    del counts[" "]
    kept: list[str] = []
    left = total = counts.total()
    for character, count in sorted(counts.items(), key=lambda pair: (-pair[1], pair[0])):
        if len(kept) * entries_each >= size // 2 and left <= (1 - _COVERAGE) * total:
            notice(f"The {len(counts) - len(kept):,} rarest characters stay unknown. A larger --vocab_size keeps them.")
            break
        kept.append(character)
        left -= count
    return sorted(kept)


def _wordpiece(texts: Sequence[str], size: int, folding: Folding) -> Backend:
    backend = Backend(models.WordPiece())
    special = list(SPECIAL["wordpiece"].values())
    # BERT's own cleaning would also remove the joiners that Persian and Hindi are written with.
    spaces = normalizers.Replace(Regex(r"[\s\p{Cc}]+"), " ")
    spaced_han = normalizers.BertNormalizer(False, handle_chinese_chars=True, strip_accents=False, lowercase=False)
    backend.normalizer = normalizers.Sequence([*folding.steps(), spaces, spaced_han])
    long_runs = pre_tokenizers.Split(Regex(rf"\S{{{_LONGEST_WORD - 20}}}\p{{M}}{{0,20}}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([long_runs, pre_tokenizers.BertPreTokenizer()])
    alphabet = _alphabet(backend, texts, size, entries_each=2)
    normalize = backend.normalizer.normalize_str
    split_words = backend.pre_tokenizer.pre_tokenize_str
    # A character that can stand inside a word also needs its continuation token.
    inner = [f"##{character}" for character in alphabet if len(split_words(normalize(f"a{character}"))) == 1]
    if (least := len(special) + len(alphabet) + len(inner)) > size:
        raise _too_small(size, least)
    # The trainer would number `inner` in hash order, and so break ties differently on each run. Passing them as special
    # tokens fixes their order. It trains a scratch copy, so that they are ordinary tokens in the result.
    options = {"special_tokens": [*special, *inner], "initial_alphabet": alphabet, "limit_alphabet": len(alphabet)}
    scratch = Backend.from_str(backend.to_str())
    scratch.train_from_iterator(texts, trainers.WordPieceTrainer(vocab_size=size, show_progress=False, **options))
    backend.model = models.WordPiece(scratch.get_vocab(), unk_token="[UNK]", max_input_chars_per_word=_LONGEST_WORD)
    backend.decoder = decoders.WordPiece(cleanup=False)
    return backend


def _bpe(texts: Sequence[str], size: int, folding: Folding) -> Backend:
    backend = Backend(models.BPE())
    special = list(SPECIAL["bpe"].values())
    if (least := len(special) + 256) > size:
        raise _too_small(size, least)
    backend.normalizer = normalizers.Sequence(folding.steps())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_BPE_WORDS), "isolated"), as_bytes])
    backend.decoder = decoders.ByteLevel()
    options = {"special_tokens": special, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    return backend


def untrained_unigram(folding: Folding) -> Backend:
    backend = Backend(models.Unigram())
    spaces = [normalizers.Replace(Regex(r"[\s\p{Cc}]+"), " "), normalizers.Strip()]
    backend.normalizer = normalizers.Sequence([*folding.steps(), *spaces])
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])
    backend.decoder = decoders.Metaspace()
    return backend


def _unigram(texts: Sequence[str], size: int, folding: Folding) -> Backend:
    backend = untrained_unigram(folding)
    special = list(SPECIAL["unigram"].values())
    alphabet = {*_alphabet(backend, texts, size, entries_each=1), "▁"}
    if (least := len(special) + len(alphabet) + 1) > size:
        raise _too_small(size, least)
    # The trainer keeps every character that it meets, so those outside the alphabet are replaced with spaces.
    normalized = map(backend.normalizer.normalize_str, texts)
    known = (text.translate({ord(rare): " " for rare in set(text) - alphabet}) for text in normalized)
    options = {"special_tokens": special, "unk_token": SPECIAL["unigram"]["unk"]}
    backend.train_from_iterator(known, trainers.UnigramTrainer(vocab_size=size, show_progress=False, **options))
    return backend


def train_tokenizer(kind: str, texts: Sequence[str], size: int, folding: Folding) -> PreTrainedTokenizerFast:
    if not texts:
        raise UserError("There is too little text to train on and to hold some out. Give more.")
    if folding.lowercase == "default" and sum("ı" in text for text in texts) > len(texts) / 10:
        notice("This text has the letter ı, whose capital is I. For Turkish and Azeri, pass `--lowercase turkish`.")
    train = {"wordpiece": _wordpiece, "bpe": _bpe, "unigram": _unigram}[kind]
    backend = train(texts, size, folding)
    if (made := backend.get_vocab_size()) < size:
        notice(f"The text gives only {made:,} tokens, not {size:,}.")
    return finished(backend, kind, SPECIAL[kind])
