"""`export --gguf`, against llama.cpp itself. `make llama-cpp` installs that."""

import contextlib
import json
import os
import shutil
import sys
import threading
import unicodedata
from pathlib import Path

import httpx
import pytest
import torch
from helpers import (
    SMALL_ENCODER,
    command,
    convert,
    finetune,
    predictions,
    refusal,
    started,
    train,
    wait_for,
    write_lines,
)
from ranks import free_port
from tasks.cases import write_rows
from transformers import AutoTokenizer

import bert_recipes

LATIN = [
    "Blåbærsyltetøy på skiva, sa Åse (igjen) - det koster 12,50 kr!",
    "İstanbul'da IŞIK yandı; l'été, d'accord? It's what we'll do.",
    "Ọ̀rọ̀ àwọn ọmọ ilẹ̀ Yorùbá. Tiếng Việt có nhiều dấu.",
    "Привет, мир! Ёлка и йод. Ελληνικά γράμματα.",
]
OTHER_SCRIPTS = [
    "हिन्दी में एक वाक्य।",
    "한국어 문장입니다.",
    "日本語のテキストです。中文也可以。",
    "ภาษาไทยไม่มีช่องว่าง",
    "می‌خواهم بروم",
]
C = "model.model_config"


@contextlib.contextmanager
def llama_server():
    """Serves out/model.gguf on loopback, and gives a function that posts to it."""
    places = os.pathsep.join([f"{sys.prefix}/llama.cpp/bin", os.environ["PATH"]])
    if not (program := shutil.which("llama-server", path=places)):
        pytest.skip("needs llama.cpp, which `make llama-cpp` installs")
    port = free_port()
    flags = ["--model", "out/model.gguf", "--embeddings", "--threads", 1, "--host", "127.0.0.1", "--port", port]
    with started(program, *flags, errors="replace") as server:
        wait_for(server, "listening on")
        threading.Thread(target=server.stdout.read, daemon=True).start()
        yield lambda route, **body: httpx.post(f"http://127.0.0.1:{port}{route}", json=body, timeout=120).json()


def assert_same_tokens(texts):
    with llama_server() as post:
        theirs = [post("/tokenize", content=text, add_special=True)["tokens"] for text in texts]
    assert theirs == AutoTokenizer.from_pretrained("out")(texts).input_ids


def assert_same_vectors(texts, capsys, source="out"):
    with llama_server() as post:
        theirs = torch.tensor([own["embedding"] for own in post("/v1/embeddings", input=texts)["data"]])
    ours = torch.nn.functional.normalize(torch.tensor(predictions(capsys, source, *texts, "--task", "embed")))
    torch.testing.assert_close(theirs, ours, atol=3e-3, rtol=0)


def pretrain(texts, *flags, options=()):
    """Large first weights make every window and base matter to the vectors."""
    for split in ("train", "val"):
        write_lines(Path(f"text/{split}.txt"), [f"{text} {split} {number}" for text in texts for number in range(30)])
    command("tokenizer", "--dataset", "text", "--out", "tokenizer", "--vocab_size", 400, *flags)
    convert("text", "corpus", "--tokenizer", "tokenizer", "--max_seq_len", 64)
    run = ["data_local=corpus", "device=cpu", "max_seq_len=64", "max_duration=2ba", "probes=null"]
    shape = [f"{C}.num_hidden_layers=4", f"{C}.initializer_range=0.2", "cooccurrence_embeddings=false"]
    train(*SMALL_ENCODER, *run, *shape, *options, recipe="encoder-tiny")


@pytest.mark.parametrize("folding", [[], ["--lowercase", "turkish"], ["--lowercase", "--strip_accents"]], ids=str)
def test_a_unigram_tokenizer_gives_the_same_tokens_in_any_script_case_and_form(folding):
    texts = [*LATIN, *OTHER_SCRIPTS]
    pretrain(texts, "--type", "unigram", *folding)
    command("export", "runs/test", "out", "--gguf")
    whole = "  ".join(texts)
    odd = ["  Åse\tsa\u00a0\n\n det\u3000. ", "e\u0301\u0323 é\u0323 ọ\u0300", "sa ☃ det"]
    assert_same_tokens([whole, unicodedata.normalize("NFD", whole), "IŞIK İSTANBUL ÅSE", *odd])


def test_an_embedder_that_was_trained_here_gives_its_vectors(capsys):
    pretrain(LATIN, "--type", "unigram")
    rows = [{"query": text[:20], "positive": text} for text in LATIN]
    files = [f"{key}_file={write_rows('pairs.jsonl', rows)}" for key in ("train", "eval")]
    finetune(
        "runs/test", *files, "max_duration=2ba", "global_train_batch_size=4", "save_folder=tuned", recipe="embedding"
    )
    assert (
        "model.gguf"
        in json.loads((bert_recipes.export("tuned", "out", gguf=True) / "config.json").read_text())["bert_recipes"][
            "files"
        ]
    )
    assert_same_vectors([*LATIN, " ".join(LATIN[:2]), "på"], capsys, "tuned")


def test_a_model_without_windows_gives_the_same_vectors(capsys):
    no_windows = [f"{C}.layer_windows=[0]", f"{C}.local_rope_theta=null"]
    pretrain(LATIN, "--type", "unigram", options=no_windows)
    command("export", "runs/test", "out", "--gguf")
    assert_same_vectors(LATIN, capsys)


@pytest.mark.published
def test_the_published_modernbert_gives_its_tokens_and_vectors(capsys):
    command("export", "answerdotai/ModernBERT-base", "out", "--gguf")
    texts = [*LATIN, *OTHER_SCRIPTS, " ".join(LATIN * 2), "def f(x):\n        return  x"]
    assert_same_tokens(texts)
    assert_same_vectors(texts, capsys)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ([], "always lowercases"),
        (["--lowercase", "--strip_accents"], "own rules for accents"),
        (["--type", "bpe"], "another pattern"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_read_differently_is_refused(capsys, flags, reason):
    pretrain([*LATIN, *OTHER_SCRIPTS], *flags)
    message = refusal(capsys, command, "export", "runs/test", "out", "--gguf")
    assert reason in message
    assert "--type unigram" in message
    assert not Path("out").exists()


def test_the_advice_for_a_refused_tokenizer_works(capsys):
    pretrain(LATIN)
    command("tokenizer", "--dataset", "text", "--out", "unigram", "--vocab_size", 300, "--type", "unigram")
    command("adapt", "runs/test", "moved", "--tokenizer", "unigram")
    command("export", "moved", "out", "--gguf")
    assert_same_vectors(LATIN, capsys)


def test_another_architecture_and_a_classifier_are_refused(trained, data, capsys):
    assert "no ModernBERT" in refusal(capsys, command, "export", trained / "pretrained", "out", "--gguf")
    train(*data, *SMALL_ENCODER, "max_duration=1ba", recipe="encoder-tiny")
    finetune("runs/test", f"train_file={trained}/train.csv", "max_duration=1ba", "save_folder=tuned")
    assert "for embedders" in refusal(capsys, command, "export", "tuned", "out", "--gguf")
