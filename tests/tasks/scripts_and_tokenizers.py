"""Text in several scripts, and a tokenizer of each kind whose tokens run across the ends of its names."""

import random

import torch
from helpers import CLS, SEP, SPECIAL
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import BertConfig, BertForMaskedLM, PreTrainedTokenizerFast

KINDS = ("wordpiece", "bpe", "unigram")
# For each script: its names, and what stands between them.
SCRIPTS = {
    "latin": (
        ["Oslo", "Jean-Paul", "U.S.", "Royal Bank of Scotland", "Tromsø"],
        [" in ", ". ", " (", "), ", "s ", "/"],
    ),
    "korean": (["서울", "민수", "부산 대학교"], ["는 ", "에서 ", " 일한다. ", ", "]),
    "chinese": (["北京", "北京大学", "李明", "IBM"], ["是", "在", "。", "的学生", "「", "」"]),
    "thai": (["กรุงเทพ", "สมชาย"], ["อยู่ที่", "ไป", " ", "และ"]),
    "hindi": (["दिल्ली", "राम प्रसाद"], [" में ", "। ", " 😀 ", "-"]),
}


def written(parts):
    """Takes what stands before each name, and the name. It returns the text, and the names' spans."""
    text, spans = "", []
    for before, name in parts:
        text += before
        spans.append([len(text), len(text) + len(name), "AB"[len(name) % 2]])
        text += name
    return text + parts[0][0], spans


def sample(script, count, seed=0, longest=12):
    rng, (names, others) = random.Random(seed), SCRIPTS[script]
    return [
        written([(rng.choice(others), rng.choice(names)) for _ in range(rng.randint(1, longest))]) for _ in range(count)
    ]


def _backend(kind):
    texts = [text for script in SCRIPTS for text, _ in sample(script, 30)]
    words = {word for text in texts for word in f"{text} where?".split()}
    pieces = sorted({word[at : at + size] for word in words for size in (1, 2, 3) for at in range(len(word))})
    if kind == "wordpiece":
        tokens = [*SPECIAL, *pieces, *(f"##{piece}" for piece in pieces)]
        backend = Tokenizer(models.WordPiece({token: n for n, token in enumerate(tokens)}, unk_token="[UNK]"))
        backend.normalizer = normalizers.BertNormalizer(lowercase=False)
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "unigram":
        tokens = [*SPECIAL, "▁", *pieces, *(f"▁{piece}" for piece in pieces if len(piece) == 2)]
        backend = Tokenizer(models.Unigram([(token, -1 - n / 1e5) for n, token in enumerate(tokens)], 1))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=520, special_tokens=SPECIAL, initial_alphabet=alphabet)
        backend.train_from_iterator(texts, trainer)
    backend.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    return backend


def make_model(kind, folder):
    roles = dict(zip(["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"], SPECIAL, strict=True))
    inputs = ["input_ids", *["token_type_ids"] * (kind == "wordpiece"), "attention_mask"]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=_backend(kind), model_input_names=inputs, **roles)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    BertForMaskedLM(BertConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes)).save_pretrained(folder)
    return folder
