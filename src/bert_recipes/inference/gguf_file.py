"""Writes a ModernBERT embedder as one GGUF file, for llama.cpp.

llama.cpp has its own code for each kind of tokenizer, and takes only a vocabulary and a few settings. So each kind
has a function here that says why llama.cpp would give other tokens, and one that writes it.
"""

import io
import json
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer as Backend

from bert_recipes.console import notice
from bert_recipes.encoders.loading import Trained
from bert_recipes.encoders.modernbert import ITS_OPTIONS
from bert_recipes.encoders.sentence import SentenceHead, sentence_head_of
from bert_recipes.encoders.versions import MODERNBERT, in_common_keys, needs_version_5
from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.tokenization.train import Folding, untrained_unigram

_POOLING = {"mean": gguf.PoolingType.MEAN, "cls": gguf.PoolingType.CLS, "lasttoken": gguf.PoolingType.LAST}
_ARCHITECTURE = gguf.MODEL_ARCH.MODERN_BERT

Description = dict[str, Any]  # The content of tokenizer.json.

_ACCENTS = [*map(chr, range(0x300, 0x334))]


def _description(backend: Backend) -> Description:
    return json.loads(backend.to_str())


def _steps(description: Description) -> tuple[Any, Any]:
    return description["normalizer"], description["pre_tokenizer"]


def _tokens(tokenizer: Tokenizer) -> list[str]:
    return tokenizer.pretrained.convert_ids_to_tokens([*range(tokenizer.size)])


# Unigram. llama.cpp normalizes by a table of replacements, which is made here from what the tokenizer does.


def _unigram_obstacle(description: Description) -> str | None:
    foldings = [Folding(case, strips) for case in (None, "default", "turkish") for strips in (False, True)]
    if _steps(description) not in [_steps(_description(untrained_unigram(folding))) for folding in foldings]:
        return "it is a Unigram tokenizer that normalizes or splits in another way than those that are trained here"
    return None


def _replacements(normalize: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Yields what becomes of each character, of each decomposed one, and of those with a further accent."""
    for character in map(chr, range(1, sys.maxunicode + 1)):
        if unicodedata.category(character) in ("Cn", "Co", "Cs"):
            continue
        decomposed = unicodedata.normalize("NFD", character)
        for text in {character, decomposed}:
            normal = normalize(text)
            if normal != text:
                yield text, normal
            if decomposed[-1] in _ACCENTS:
                longer = ((text + accent, normalize(text + accent), normalize(accent)) for accent in _ACCENTS)
                yield from ((source, whole) for source, whole, accent in longer if whole != normal + accent)


def _character_map(backend: Backend) -> bytes:
    """Compiles the replacements into SentencePiece's format. The bars keep spaces from being stripped."""
    rules = dict(_replacements(lambda text: backend.normalizer.normalize_str(f"|{text}|")[1:-1]))
    lines = (
        "\t".join(" ".join(f"{ord(letter):X}" for letter in side) for side in rule) + "\n" for rule in rules.items()
    )
    model = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "rules.tsv")
        table.write_text("".join(lines))
        # Only its trainer hands the compiled table out, so it trains a model of one letter.
        options = {"model_type": "char", "normalization_rule_tsv": str(table), "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter("a"), model_writer=model, **options)
    return sentencepiece_model_pb2.ModelProto.FromString(model.getvalue()).normalizer_spec.precompiled_charsmap


def _add_unigram(writer: gguf.GGUFWriter, tokenizer: Tokenizer, description: Description) -> None:
    scores = [score for _, score in description["model"]["vocab"]]
    writer.add_tokenizer_model("t5")
    writer.add_token_list(_tokens(tokenizer))
    writer.add_token_scores(scores + [0.0] * (tokenizer.size - len(scores)))
    writer.add_precompiled_charsmap(_character_map(tokenizer.pretrained.backend_tokenizer))
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(True)


# Byte-level BPE. llama.cpp splits words by one of its built-in patterns, and does not normalize.


def _bpe_obstacle(description: Description) -> str | None:
    normalizer, splitter = (step or {} for step in _steps(description))
    model = description["model"]
    if (splitter.get("type"), splitter.get("use_regex"), splitter.get("add_prefix_space")) != (
        "ByteLevel",
        True,
        False,
    ):
        return "it is a BPE tokenizer that splits words by another pattern than GPT-2's and ModernBERT's"
    if normalizer.get("type") not in (None, "NFC"):
        return "it is a BPE tokenizer that changes the text first, which llama.cpp's does not"
    options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
    return next((f"it is a BPE tokenizer with {name}" for name in options if model.get(name)), None)


def _add_bpe(writer: gguf.GGUFWriter, tokenizer: Tokenizer, description: Description) -> None:
    if description["normalizer"]:
        notice("Give llama.cpp text in Unicode's form NFC, as most text is. It cannot normalize for this tokenizer.")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("modern-bert")
    writer.add_token_list(_tokens(tokenizer))
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])


_KINDS = {"Unigram": (_unigram_obstacle, _add_unigram), "BPE": (_bpe_obstacle, _add_bpe)}


def tokenizer_obstacle(tokenizer: Tokenizer) -> str | None:
    """Returns why llama.cpp would give other tokens, or None."""
    description = _description(tokenizer.pretrained.backend_tokenizer)
    kind = description["model"]["type"]
    if kind == "WordPiece":  # Not even an uncased one agrees: it keeps an accent that is a character of its own.
        return "its WordPiece always lowercases, and has its own rules for accents, Hangul and kana"
    if kind not in _KINDS:
        return f"it has no {kind} tokenizer"
    if len(tokenizer.prefix) != 1 or len(tokenizer.suffix) != 1:
        return "it puts exactly one special token before a text, and one after it"
    for token in description["added_tokens"]:
        is_matched_as_it_is = kind == "BPE" and not any(token[flag] for flag in ("lstrip", "rstrip", "single_word"))
        if not (token["special"] or is_matched_as_it_is):
            return f"it would match the added token '{token['content']}' in another way"
    return _KINDS[kind][0](description)


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    description, pretrained = _description(tokenizer.pretrained.backend_tokenizer), tokenizer.pretrained
    _KINDS[description["model"]["type"]][1](writer, tokenizer, description)
    types = [gguf.TokenType.NORMAL] * tokenizer.size
    for token in description["added_tokens"]:
        types[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    writer.add_token_types(types)
    writer.add_bos_token_id(tokenizer.prefix[0])
    writer.add_eos_token_id(tokenizer.suffix[0])
    writer.add_sep_token_id(tokenizer.suffix[0])
    writer.add_pad_token_id(tokenizer.pad_id)
    writer.add_mask_token_id(tokenizer.mask_id)
    if pretrained.unk_token_id is not None:
        writer.add_unk_token_id(pretrained.unk_token_id)
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)


def _model_obstacle(trained: Trained) -> str | None:
    config = in_common_keys(trained.model.config.to_dict())
    head = sentence_head_of(trained.source) or SentenceHead()
    if config["model_type"] != MODERNBERT:
        return "it is no ModernBERT, as the models of today's encoder recipes are"
    if trained.head.name not in ("embed", "fill-mask"):
        return f"it has a head for --task {trained.head.name}, and the file is for embedders"
    in_blocks = ("hidden_activation", "norm_bias", "attention_bias", "mlp_bias")
    if name := needs_version_5(config) or next((name for name in in_blocks if config[name] != ITS_OPTIONS[name]), None):
        return f"llama.cpp has nothing for its {name}"
    if any(head.settings.layers):
        return "llama.cpp would leave out the dense layer after its pooling"
    if len(head.settings.pooling) > 1 or head.settings.pooling[0] not in _POOLING:
        return f"it pools by {' and '.join(head.settings.pooling)}, and llama.cpp by one of {', '.join(_POOLING)}"
    if head.settings.prompts.get("truncate_dim") or not head.settings.include_prompt:
        return "llama.cpp would pool every token, and give every dimension"
    if head.prepared("A") != "A":
        return "llama.cpp would not apply its folder's default prompt or its lower case"
    return None if trained.tokenizer else "it has no tokenizer, which --tokenizer can add"


def check_gguf(trained: Trained) -> None:
    """Refuses a model whose vectors would be other ones in llama.cpp."""
    path = trained.source.path
    if reason := _model_obstacle(trained):
        raise UserError(f"{path} has no GGUF export: {reason}. Leave out --gguf.")
    assert trained.tokenizer
    if reason := tokenizer_obstacle(trained.tokenizer):
        raise UserError(
            f"llama.cpp would tokenize text for {path} differently: {reason}. Leave out --gguf. Or make a tokenizer "
            "with `bert-recipes tokenizer --type unigram`, move the model to it with `adapt`, and train it again."
        )


def write_gguf(trained: Trained, path: Path) -> None:
    """Writes the weights in fp32. The model must have passed `check_gguf`."""
    assert trained.tokenizer
    config = in_common_keys(trained.model.config.to_dict())
    head = sentence_head_of(trained.source) or SentenceHead()
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURE])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(trained.finetuned_length or trained.default_length)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(_POOLING[head.settings.pooling[0]])
    writer.add_rope_freq_base(config["global_rope_theta"])
    if (period := config["global_attn_every_n_layers"]) > 1:
        writer.add_sliding_window(config["local_attention"])
        writer.add_sliding_window_pattern(period)
        writer.add_rope_freq_base_swa(config["local_rope_theta"])
    add_tokenizer(writer, trained.tokenizer)
    names = gguf.get_tensor_name_map(_ARCHITECTURE, config["num_hidden_layers"])
    for key, weight in trained.model.base_model.state_dict().items():
        rows = weight[: trained.tokenizer.size] if "tok_embeddings" in key else weight
        writer.add_tensor(str(names.get_name(key, try_suffixes=(".weight",))), rows.numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
