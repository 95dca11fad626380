"""Sentence order on our shards, and the next sentence from HDF5 labels."""

import random
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import transformers
from helpers import (
    CLS,
    NO_DROPOUT,
    SEP,
    SMALL_ENCODER,
    WORDS,
    assert_same_run,
    convert,
    make_tokenizer,
    metrics,
    moments,
    refusal,
    train,
    write_lines,
)
from ranks import finish_on_ranks
from readers.test_hdf5 import write_shard
from torch.nn.utils.rnn import pad_sequence

from bert_recipes.config.load import load_recipe
from bert_recipes.training.resolve import resolve

STOP = 96  # The id of ".".
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
RUN = ["data_local=shards", "device=cpu", "precision=fp32", "probes=null", "global_train_batch_size=8"]


@pytest.fixture
def tokenizer():
    return make_tokenizer(Path("tokenizer"), [*WORDS[:91], ".", *WORDS[92:]])


@pytest.fixture
def prose(tokenizer):
    """The words of a document count upwards. Every fifth one is a single sentence, and so gives no pair."""
    rng = random.Random(0)
    for split, count in (("train", 60), ("val", 20)):
        runs = [(rng.randrange(2), rng.randint(12, 50) if number % 5 else 3) for number in range(count)]
        lines = [" ".join(f"w{start + n}" + "." * (n % 3 == 2) for n in range(length)) for start, length in runs]
        write_lines(Path(f"text/{split}.txt"), lines)
    convert("text", "shards", "--tokenizer", tokenizer, "--max_seq_len", 128)


def first_batch(*overrides, recipe="test/main"):
    return next(iter(resolve(load_recipe(recipe, [*RUN, *overrides])).train_loader))


def test_a_pair_is_whole_sentences_and_its_label_says_whether_they_are_swapped(prose):
    batch = first_batch("sentence_loss=order", "global_train_batch_size=60")
    assert sorted({*batch.sentence_labels}) == [-1, 0, 1]
    assert np.sum(batch.sentence_labels == -1) == 12
    for row in batch.split(1):
        if (label := row.sentence_labels[0]) == -1:
            continue
        ids = np.where(row.labels == -100, row.input_ids, row.labels)
        first, second = ids[row.segments == 0][1:], ids[row.segments == 1]
        assert (ids[0], *first[-2:], *second[-2:]) == (CLS, STOP, SEP, STOP, SEP)
        words = [
            token for token in np.concatenate([second, first] if label else [first, second]) if token not in (STOP, SEP)
        ]
        assert words == [*range(words[0], words[0] + len(words))]


@pytest.mark.parametrize(("kind", "loss"), [("albert", "order"), ("bert", "next")])
def test_the_loss_is_that_of_the_pretraining_class(request, tokenizer, kind, loss):
    if loss == "order":
        request.getfixturevalue("prose")
    else:
        for name, rows in (("training", 24), ("test", 6)):
            truth = write_shard(f"in/books_{name}_0.hdf5", 128, rows=rows)
            with h5py.File(f"in/books_{name}_0.hdf5", "r+") as file:
                file["next_sentence_labels"][:] = [len(ids) % 2 for ids, _ in truth]
        convert("in", "shards", "--tokenizer", tokenizer)
    torch.manual_seed(0)
    settings = {
        "vocab_size": 100,
        "initializer_range": 0.3,
        "hidden_dropout_prob": 0,
        "attention_probs_dropout_prob": 0,
    }
    settings |= {"embedding_size": 16, "classifier_dropout_prob": 0} if kind == "albert" else {}
    model = transformers.AutoModelForPreTraining.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    )
    shutil.copytree(tokenizer, "published")
    model.save_pretrained("published")
    run = [
        "load_path=published",
        f"sentence_loss={loss}",
        "max_duration=1ba",
        "freeze=null",
        "global_train_batch_size=16",
    ]
    batch = first_batch(*run, recipe="language-transfer")
    assert loss == "order" or batch.sentence_labels.tolist() == [length % 2 for length in batch.lengths]

    def padded(values, padding):
        return pad_sequence(torch.from_numpy(values).split(batch.lengths), batch_first=True, padding_value=padding)

    labels = torch.from_numpy(np.where(batch.sentence_labels < 0, -100, batch.sentence_labels))
    expected = model(
        padded(batch.input_ids, 0),
        padded(np.ones_like(batch.input_ids), 0),
        padded(batch.segments, 0),
        labels=padded(batch.labels, -100),
        **{"sentence_order_label" if kind == "albert" else "next_sentence_label": labels},
    ).loss
    train(*RUN, *run, recipe="language-transfer", microbatch=1)
    assert metrics("runs/language-transfer")[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert 0 <= metrics("runs/language-transfer", "eval_loss")[-1]["eval_sentence_accuracy"] <= 1


def test_two_ranks_compute_what_one_does_through_a_causal_stage(prose):
    run = [*RUN, *NO_DROPOUT, "sentence_loss=order", "causal_until=1ba", "max_duration=3ba"]
    train(*run, "save_folder=one")
    finish_on_ranks(*run, "device_train_microbatch_size=1")
    torch.testing.assert_close(moments("runs/test"), moments("one"), rtol=1e-2, atol=1e-5)
    accuracies = [metrics(folder, "eval_loss")[-1]["eval_sentence_accuracy"] for folder in ("one", "runs/test")]
    assert accuracies[0] == accuracies[1]


def test_the_order_is_learnt_and_the_run_resumes_exactly(prose):
    run = [*SMALL_ENCODER, *RUN, "sentence_loss=order", "causal_until=null", "max_duration=60ba", "eval_interval=0ba"]
    train(*run, "save_folder=whole", "save_interval=58ba", recipe="encoder-tiny")
    assert metrics("whole", "eval_loss")[-1]["eval_sentence_accuracy"] > 0.75
    shutil.copytree("whole", "runs/test", ignore=shutil.ignore_patterns("latest*", "*ba60*"))
    train(*run, recipe="encoder-tiny")
    assert_same_run("whole", "runs/test", slice(-1, None))


def test_shards_without_examples_are_refused(data, trained, capsys):
    assert "three ends of sentences" in refusal(capsys, train, *data, "sentence_loss=order")
    assert "next_sentence_labels" in refusal(capsys, train, *data, "sentence_loss=next")


def test_a_task_whose_objective_would_ignore_it_is_refused(prose, capsys):
    train(*RUN, "max_duration=1ba")
    run = [*RUN, "task.teacher=runs/test", "load_path=runs/test", "sentence_loss=order"]
    assert "would have no effect" in refusal(capsys, train, *run, recipe="distillation")
