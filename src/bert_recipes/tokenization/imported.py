"""Imports a `vocab.txt` or a SentencePiece model as a tokenizer in which each token keeps its id."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from bert_recipes.console import notice
from bert_recipes.errors import UserError, first_line
from bert_recipes.readers.decoding import record_lines
from bert_recipes.readers.options import ReadOptions
from bert_recipes.tokenization.train import SPECIAL, Folding, finished

# These are SentencePiece's codes for the types of models and the types of pieces.
_UNIGRAM, _BPE = 1, 2
_NORMAL, _UNKNOWN, _CONTROL = 1, 2, 3


def _special_tokens(path: Path, vocabulary: Collection[str], kind: str) -> dict[str, str]:
    """Returns the special token of each role, under whichever of its usual names the vocabulary has."""
    found = {}
    for role, default in SPECIAL[kind].items():
        usual_names = [default, *(names[role] for names in SPECIAL.values())]
        found[role] = next((name for name in usual_names if name in vocabulary), default)
    if added := [name for name in found.values() if name not in vocabulary]:
        notice(f"{path} lacks {', '.join(added)}, which follow its last token.")
    return found


def _check_folding(path: Path, words: Sequence[str], folding: Folding) -> None:
    """Compares the flags for case and accents with the vocabulary.

    Neither kind of file says how its text was normalized, and a wrong guess makes every capital letter unknown.
    """
    capitals = sum(any(map(str.isupper, word)) for word in words)
    small = sum(any(map(str.islower, word)) for word in words)
    if capitals < small / 1000 and not folding.lowercase:
        raise UserError(f"{path} is in lower case. Pass --lowercase, and --strip_accents for BERT's uncased ones.")
    if capitals > small / 20 and folding.lowercase:
        notice(f"{path} has {capitals:,} tokens with capitals, which --lowercase leaves unused.")
    has_accents = any("\u0300" <= mark <= "\u036f" for mark in unicodedata.normalize("NFD", "".join(words)))
    if small and not has_accents and not folding.strip_accents:
        notice(f"{path} has no accented letter, so such letters are unknown. --strip_accents takes the accents off.")


def _wordpiece(path: Path, folding: Folding, encoding: str) -> PreTrainedTokenizerFast:
    tokens = [line.rstrip("\n") for line in record_lines(path, ReadOptions(encoding=encoding))]
    while tokens and not tokens[-1]:
        tokens.pop()
    if "[UNK]" not in tokens:
        raise UserError(f"{path} has no line [UNK], so it is no WordPiece vocabulary. Give a vocab.txt or a .model.")
    commonest, count = Counter(tokens).most_common(1)[0]
    if count > 1:
        lines = [number for number, token in enumerate(tokens, 1) if token == commonest]
        raise UserError(f"{path} has {commonest!r} on lines {lines[0]} and {lines[1]}. Make the first [unusedN].")
    special = _special_tokens(path, tokens, "wordpiece")
    _check_folding(path, [token for token in tokens if token not in special.values()], folding)
    backend = Backend(models.WordPiece({token: number for number, token in enumerate(tokens)}, unk_token="[UNK]"))
    # The text is normalized as BERT did it, so that the ids match those of existing models and shards.
    bert = normalizers.BertNormalizer(strip_accents=folding.strip_accents, lowercase=bool(folding.lowercase))
    backend.normalizer = normalizers.Sequence([*folding.steps(), bert]) if folding.lowercase == "turkish" else bert
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece(cleanup=False)
    return finished(backend, "wordpiece", special)


def _sentencepiece_model(path: Path, proto: Any) -> models.Model:
    from transformers.convert_slow_tokenizer import generate_merges

    spec = proto.trainer_spec
    scored = [(piece.piece, piece.score) for piece in proto.pieces]
    if spec.model_type not in (_UNIGRAM, _BPE) or spec.treat_whitespace_as_suffix:
        raise UserError(f"{path} is no Unigram or BPE model with leading spaces. Train a new tokenizer instead.")
    unknown = next(number for number, piece in enumerate(proto.pieces) if piece.type == _UNKNOWN)
    if spec.model_type == _UNIGRAM:
        return models.Unigram(scored, unknown, spec.byte_fallback)
    ids = {piece: number for number, (piece, _) in enumerate(scored)}
    merges = generate_merges(ids, [(piece.piece, piece.score) for piece in proto.pieces if piece.type == _NORMAL])
    return models.BPE(ids, merges, unk_token=scored[unknown][0], fuse_unk=True, byte_fallback=spec.byte_fallback)


def _sentencepiece(path: Path, folding: Folding, texts: Sequence[str]) -> PreTrainedTokenizerFast:
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    try:
        original = SentencePieceProcessor(model_proto=path.read_bytes())
        proto = sentencepiece_model_pb2.ModelProto.FromString(original.serialized_model_proto())
        original.encode("a")
    except (OSError, RuntimeError) as error:
        raise UserError(f"{path} is no SentencePiece model ({first_line(error)}). Check the file.") from None
    spec = proto.normalizer_spec
    words = [piece.piece for piece in proto.pieces if piece.type == _NORMAL]
    if original.encode("A") != original.encode("a"):  # Some models fold the case themselves.
        _check_folding(path, words, folding)
    backend = Backend(_sentencepiece_model(path, proto))
    folds = folding.steps() if folding != Folding() else []
    steps = list(folds)
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
    backend.normalizer = normalizers.Sequence(steps)
    scheme = "always" if spec.add_dummy_prefix else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme=scheme, split=proto.trainer_spec.split_by_whitespace
    )
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(prepend_scheme=scheme)])
    special = _special_tokens(path, {piece.piece for piece in proto.pieces}, "unigram")
    special["unk"] = original.id_to_piece(original.unk_id())
    backend.add_special_tokens([AddedToken(p.piece, normalized=False) for p in proto.pieces if p.type == _CONTROL])

    # The result is compared with SentencePiece on a sample of the vocabulary's words, and on the user's texts.
    whole_words = [word[1:] for word in words if word[0] == "▁" and word[1:2].isalpha()]
    passages = [" ".join(whole_words[start : start + 50]) for start in range(0, len(whole_words), 500)]
    names = [piece.piece for piece in proto.pieces if piece.type in (_UNKNOWN, _CONTROL)]
    passages += [text for text in texts if not any(name in text for name in names)]
    fold = normalizers.Sequence(folds).normalize_str
    if differing := sum(backend.encode(text).ids != original.encode(fold(text)) for text in passages):
        notice(f"{differing:,} of {len(passages):,} passages are not cut exactly as SentencePiece cuts them.")
    return finished(backend, "unigram", special)


def import_tokenizer(path: Path, folding: Folding, encoding: str, texts: Sequence[str]) -> PreTrainedTokenizerFast:
    """Imports the file at `path`. For a SentencePiece model, the result is compared with the original on `texts`."""
    is_model = path.suffix.lower() in (".model", ".spm")
    return _sentencepiece(path, folding, texts) if is_model else _wordpiece(path, folding, encoding)
