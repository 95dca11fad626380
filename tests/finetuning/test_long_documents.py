"""A classifier reads a long text in windows, and pools them."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    NO_DROPOUT,
    ROOT,
    WORDS,
    assert_same_run,
    command,
    finetune,
    metrics,
    moments,
    refusal,
    results,
    write_csv,
)
from hypothesis import given
from hypothesis import strategies as st
from inference.test_serve import serving

import bert_recipes
from bert_recipes.config.load import load_recipe
from bert_recipes.data.batch import Request
from bert_recipes.encoders.loading import restore
from bert_recipes.tasks.catalog import predictor_for
from bert_recipes.tasks.classification.documents import encode_documents, windows_of
from bert_recipes.tasks.classification.windows import document_logits
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.hardware.memory import on_fake_tensors
from bert_recipes.training.resolve import resolve

RUN = "runs/classification"


def late_evidence(count, seed=0):
    """A text is `yes` if it has a run of `w1`, which is never in its first 20 words."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        words = rng.choices(WORDS[10:20], k=rng.randint(26, 40))
        start = rng.randrange(20, len(words) - 5)
        words[start : start + 6] = ["w1" if number % 2 else "w2"] * 6
        rows.append((" ".join(words), "yes" if number % 2 else "no"))
    return rows


@pytest.fixture(scope="module")
def folder(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    write_csv(folder / "train.csv", late_evidence(96))
    write_csv(folder / "dev.csv", [*late_evidence(20, 1), ("w10" + " w1" * 6, "yes")])
    return folder


@pytest.fixture(scope="module")
def job(trained, folder):
    files = [f"train_file={folder}/train.csv", f"eval_file={folder}/dev.csv"]
    return [trained / "pretrained", *files, "max_seq_len=16", "eval_interval=0ba"]


@pytest.fixture
def small_job(job):
    file = write_csv("few.csv", late_evidence(4))
    return [*job, f"train_file={file}", f"eval_file={file}", "global_train_batch_size=2"]


@pytest.fixture(scope="module")
def model(job, folder):
    finetune(*job, "max_duration=40ba", "task.max_document_len=100", f"save_folder={folder}/run")
    return folder / "run"


@pytest.fixture(scope="module")
def tokenizer(tokenizer_dir):
    return Tokenizer(str(tokenizer_dir))


@given(st.lists(st.integers(0, 45), min_size=1, max_size=2), st.integers(8, 24))
def test_the_windows_hold_every_token_and_begin_as_a_cut_text_does(tokenizer, sizes, length):
    texts = [" ".join(WORDS[45 * side : 45 * side + size]) for side, size in enumerate(sizes)]
    (whole,) = encode_documents(tokenizer, [texts], length, {"max_document_len": 45, "overlap": 2})
    (cut,) = encode_documents(tokenizer, [texts], length, {})
    windows = windows_of(whole)
    assert {*whole.ids} == {*tokenizer.pretrained(*texts).input_ids} | {3}
    assert not whole.is_cut
    assert max(len(window.ids) for window in windows) <= length
    assert (windows[0].ids.tolist(), windows[0].second_from) == (cut.ids.tolist(), cut.second_from)
    assert (len(windows) > 1) == cut.is_cut


def test_it_learns_what_cutting_cannot(job, model, capsys):
    finetune(*job, "max_duration=10ba", "task.max_document_len=0")
    assert "train.csv are cut to max_seq_len=16 tokens" in capsys.readouterr().err
    assert results()["accuracy"] < 0.75
    assert (results(model)["accuracy"], results(model)["samples"]) == (1, 21)


def test_every_command_reads_as_training_did_and_counts_what_it_cuts(model, folder, capsys):
    rows = [*late_evidence(20, 1), ("w10" + " w1" * 6, "yes")]
    command("export", model, "out")
    found = bert_recipes.predict("out", [text for text, _ in rows], batch_size=3)
    assert [entry["label"] for entry in found] == [label for _, label in rows]
    loss = pytest.approx(results(model)["loss"], abs=1e-5)
    assert -torch.tensor([entry["score"] for entry in found]).log().mean() == loss
    capsys.readouterr()
    command("evaluate", "out", "--file", folder / "dev.csv", "--json")
    assert json.loads(capsys.readouterr().out)["loss"] == loss
    trained = restore("out")
    with serving(predictor_for(trained)(trained)) as client:
        answer = client.post("/invocations", json={"inputs": [rows[1][0], "w10 " * 100, "w10 " * 101]})
    assert answer.json()[0] == {"label": "yes", "score": pytest.approx(found[1]["score"], abs=1e-5)}
    assert answer.headers["X-Inputs-Cut"] == "1"


@pytest.mark.parametrize("kind", ["texts", "pairs with a number"])
def test_the_gradient_is_the_same_in_any_microbatch(small_job, kind):
    """With microbatches of 2, a document runs in parts."""
    run = [*small_job, *NO_DROPOUT, "max_duration=1ba"]
    if kind != "texts":
        rows = [(text, text[: 10 * number], number / 7) for number, (text, _) in enumerate(late_evidence(4), 1)]
        run += [f"train_file={write_csv('a.csv', rows, ('text', 'text_pair', 'label'))}", "eval_file=a.csv"]
    for size in (64, 2):
        finetune(*run, f"device_train_microbatch_size={size}", f"save_folder=by-{size}")
    torch.testing.assert_close(moments("by-2"), moments("by-64"), rtol=1e-3, atol=1e-7)
    assert metrics("by-2")[0]["loss"] == pytest.approx(metrics("by-64")[0]["loss"], rel=1e-5)


@pytest.mark.parametrize("labels", [("a", "b"), ("['a']", "['a', 'b']"), (0.5, 1.5)], ids=["texts", "sets", "pairs"])
def test_the_code_in_the_card_gives_the_same_scores(job, labels):
    long = late_evidence(1)[0][0]
    inputs = [(long, "w3 w4"), ("w5", long)] if labels[0] == 0.5 else [(long,), ("w5",)]
    header = (*("text", "text_pair")[: len(inputs[0])], "label")
    write_csv("a.csv", [(*texts, label) for texts, label in zip(inputs, labels, strict=True)], header)
    finetune(*job, "train_file=a.csv", "eval_file=a.csv", "max_duration=2ba", "optimizer.lr=3e-2")
    command("export", RUN, "out")
    (code,) = [block for block in Path("out/README.md").read_text().split("```python") if "def scores" in block]
    exec(code.partition("```")[0].replace("PATH_TO_THIS_FOLDER", "out"), names := {})
    for texts, found in zip(inputs, bert_recipes.predict("out", inputs, top_k=2), strict=True):
        ours = [entry["score"] for entry in sorted(found, key=lambda entry: entry["label"])]
        assert names["scores"](*texts).tolist() == pytest.approx(ours, abs=1e-6)


def test_a_long_document_needs_no_more_memory_than_the_worst_case(job, model):
    write_csv("a.csv", [("w10 " * 288, "yes"), ("w11", "no")])
    keys = [f"load_path={model}", *job[1:], "train_file=a.csv", "device=cpu"]
    data, encoder = resolve(load_recipe("classification", keys)).train_loader.dataset, restore(str(model)).encoder

    def peak(batch):
        return on_fake_tensors(lambda: torch.autograd.grad(document_logits(encoder, batch, False).sum(), weight)).peak

    weight = encoder.model.get_input_embeddings().weight
    (document,) = data.batch(Request([0], 0, 0)).split(8)
    assert (len(document.lengths), data.worst_case(8).lengths) == (24, [16] * 8)
    assert peak(document) < 1.2 * peak(data.worst_case(8))


def test_a_run_with_dropout_resumes_exactly(small_job):
    run = [*small_job, "max_duration=3ba", "device_train_microbatch_size=2"]
    finetune(*run, "save_folder=whole")
    for stop in ("2ba", "null"):
        finetune(*run, f"stop_at={stop}")
    assert_same_run(RUN, "whole", slice(-1, None))


def test_a_model_and_a_run_from_before_windows_go_on_cutting(small_job, monkeypatch):
    with monkeypatch.context() as patch:  # The run then stores no limit, as earlier releases did.
        patch.setattr("bert_recipes.tasks.classification.task.MAX_DOCUMENT_LEN", 0)
        finetune(*small_job, "max_duration=2ba", "stop_at=1ba")
    finetune(*small_job, "max_duration=2ba")
    assert [line["tokens"] for line in metrics(RUN)] == [2 * 16] * 2
    shutil.copytree(ROOT / "tests/release/6c9e282/files/tuned", "tuned", symlinks=True)
    short, long = bert_recipes.predict("tuned", ["w1 " * 300, "w1 " * 300 + "w11 " * 300])
    assert short == long


def test_a_tagger_refuses_the_limit(trained, capsys):
    run = [trained / "pretrained", f"train_file={trained}/train.conll", "task.max_document_len=99"]
    assert "has no effect on a tagger" in refusal(capsys, finetune, *run, recipe="token-classification")
