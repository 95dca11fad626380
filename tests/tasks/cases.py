"""Small data and models for question answering, embeddings and summaries."""

import json
import random
from pathlib import Path

import torch
import transformers
from helpers import WORDS, make_tokenizer, write_lines


def write_rows(path, rows):
    return write_lines(Path(path), map(json.dumps, rows))


def questions(count, seed=0, longest=30):
    """The answer is `w1 w2`, and a third of the contexts lack it."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        before, after = (" ".join(rng.choices(WORDS[10:20], k=rng.randint(1, longest))) for _ in range(2))
        answers = (
            {"text": ["w1 w2"], "answer_start": [len(before) + 1]} if number % 3 else {"text": [], "answer_start": []}
        )
        context = f"{before} w1 w2 {after}" if number % 3 else f"{before} {after}"
        rows.append({"id": f"q{number}", "question": "w5 w6", "context": context, "answers": answers})
    return rows


def pairs(count, seed=0):
    """A query is one word, and its positive is about the word that is 30 further."""
    rng = random.Random(seed)
    return [
        {
            "query": WORDS[n % 30],
            "positive": " ".join([WORDS[n % 30 + 30], *rng.choices(WORDS[60:90], k=rng.randint(1, 5))]),
        }
        for n in range(count)
    ]


def summaries(count, seed=0):
    """A text has one word several times, and its summary has it and another. Each seed has other texts."""
    rng = random.Random(seed)
    return [
        {"text": " ".join([WORDS[n % 4]] * (rng.randint(1, 6) + 6 * seed)), "summary": f"w{n % 4} w{n % 4 + 4}"}
        for n in range(count)
    ]


def writer(kind, folder="writer", **changes):
    """Writes a tiny encoder-decoder. As T5's, its tokenizer has no mask token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(make_tokenizer(Path(folder)))
    tokenizer.mask_token = None
    tokenizer.init_kwargs.pop("mask_token", None)
    tokenizer.save_pretrained(folder)
    shared = {"vocab_size": 100, "d_model": 32, "pad_token_id": 0, "eos_token_id": 3, "decoder_start_token_id": 0}
    own = {"d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.05}
    if kind != "t5":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        own = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
        own |= {"bos_token_id": 2, "forced_eos_token_id": None, "max_position_embeddings": 512, "init_std": 0.2}
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(
        transformers.AutoConfig.for_model(kind, **shared | own | changes)
    )
    model.save_pretrained(folder)
    return model.eval()
