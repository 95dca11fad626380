"""A fine-tuned teacher labels raw text for a student with another tokenizer."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    NO_DROPOUT,
    WORDS,
    assert_same_run,
    finetune,
    labelled_rows,
    make_tokenizer,
    moments,
    predictions,
    refusal,
    results,
    tagged_sentences,
    write_conll,
    write_csv,
    write_lines,
)
from ranks import finish_on_ranks
from transformers import BertConfig, BertModel

from bert_recipes.config.load import load_recipe
from bert_recipes.labelled.overlap import key_of
from bert_recipes.tasks.distilled import outputs
from bert_recipes.tasks.distilled.task import DistilledClassification
from bert_recipes.tasks.distilled.unlabelled import HeldOutText, draw_rows, keys_in
from bert_recipes.training.building import build_objective
from bert_recipes.training.resolve import resolve

RECIPE = "distilled-classification"
SENTENCE = "Hun avslutter, lurt nok, med sin aller største hit, og publikum synger med."


@pytest.fixture
def student():
    """It spells `w42` in three tokens, where the teacher has one."""
    make_tokenizer(Path("student"), ["w3", "w2", "w1", "w", "[", "]", *(f"##{digit}" for digit in range(10))])
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=21, **sizes)).save_pretrained("student")
    return "student"


@pytest.fixture
def keys(trained):
    """The two labelled rows have only two of the twenty words."""
    write_csv("train.csv", [("w0 w0", "low"), ("w10 w10", "high")])
    write_lines(Path("text/a.txt"), [text for text, _ in labelled_rows(400, seed=5)])
    files = ["train_file=train.csv", f"eval_file={trained}/dev.csv", "task.unlabelled=text"]
    return [*files, f"task.teacher={trained}/classifier", "save_folder=run"]


def wanted_of(source, keys, recipe=RECIPE):
    plan = resolve(
        load_recipe(recipe, [f"load_path={source}", "device=cpu", "precision=fp32", *keys, "save_folder=null"])
    )
    objective = build_objective(plan).objective
    return [row.texts for row in plan.task._unlabelled.rows], objective._wanted[~objective._is_labelled], plan.task


def test_the_student_learns_what_the_labels_alone_cannot_teach(trained, keys):
    write_csv("train.csv", [(" ".join([word] * 12), label) for word, label in (("w0", "low"), ("w10", "high"))])
    finetune(trained / "pretrained", *keys, "max_duration=60ba", recipe=RECIPE)
    finetune(trained / "pretrained", *keys[:2], "max_duration=60ba", "eval_interval=0ba")
    assert results("run")["accuracy"] == 1
    assert results()["accuracy"] < 0.9
    assert results("run")["baselines"] == results()["baselines"]


@pytest.mark.parametrize("problem", ["single_label", "multi_label", "regression"])
def test_the_targets_are_what_the_teacher_predicts(trained, student, keys, capsys, problem):
    spelt = {"single_label": ("low", "high"), "multi_label": ("['a']", "['a', 'b']"), "regression": (0.5, 2.5)}[problem]
    write_csv("train.csv", [(text, spelt[label == "high"]) for text, label in labelled_rows(48)])
    keys = [*keys, "eval_file=null", "task.teacher=teacher", "task.unlabelled_rows=20"]
    finetune(trained / "classifier", "train_file=train.csv", "save_folder=teacher")
    order = [f"labels=[{spelt[0]},{spelt[1]}]"] if problem == "single_label" else []
    rows, wanted, task = wanted_of(student, [*keys, *order])
    found = predictions(capsys, "teacher", *(text for (text,) in rows), "--top_k", 2)
    expected = [[{one["label"]: one["score"] for one in row}[name] for name in task.labels.names] for row in found]
    assert len(rows) == 20
    np.testing.assert_allclose(wanted, expected, atol=1e-5)


def test_pairs_are_taught_from_a_table_of_pairs(trained, student, capsys):
    write_csv("train.csv", [(text, "w50", label) for text, label in labelled_rows(48)], ("text", "text_pair", "label"))
    write_csv("pairs.csv", [(text, "w51 w52") for text, _ in labelled_rows(20, seed=3)], ("text", "text_pair"))
    finetune(trained / "pretrained", "train_file=train.csv", "save_folder=teacher")
    rows, wanted, _ = wanted_of(student, ["train_file=train.csv", "task.teacher=teacher", "task.unlabelled=pairs.csv"])
    found = predictions(capsys, "teacher", *(text for text, _ in rows), *["--pair", "w51 w52"] * 20, "--top_k", 2)
    np.testing.assert_allclose(
        wanted[:, 0], [own["score"] for row in found for own in row if own["label"] == "high"], atol=1e-5
    )


def test_a_tagger_is_taught_word_by_word(trained, student, capsys):
    write_conll("train.conll", tagged_sentences(4))
    write_lines(Path("text.txt"), [" ".join(word for word, _ in words) for words in tagged_sentences(400, seed=7)])
    keys = ["train_file=train.conll", f"eval_file={trained}/dev.conll", "task.unlabelled=text.txt"]
    keys += [f"task.teacher={trained}/tagger"]
    rows, wanted, task = wanted_of(student, keys, "distilled-token-classification")
    words = [word for (own,) in rows for word in own]
    first, later = ([task.labels.names[number] for number in half.argmax(1)] for half in np.split(wanted, 2))
    assert {(first[n], later[n]) for n, word in enumerate(words) if word == "w1"} == {("B-PER", "I-PER")}
    assert {first[n] for n, word in enumerate(words) if word == "w3"} == {"B-LOC"}
    finetune(student, *keys, "max_duration=2ep", "save_folder=run", recipe="distilled-token-classification")
    assert results("run")["f1"] > 0.95


def test_the_teacher_labels_once_and_the_run_resumes_exactly_without_it(trained, student, keys, monkeypatch):
    shutil.copytree(trained / "classifier", "teacher", symlinks=True)
    write_lines(Path("text/a.txt"), [" ".join(random.Random(n).choices(WORDS, k=9)) for n in range(300)])
    keys += ["task.teacher=teacher", "max_duration=4ba", "task.unlabelled_rows=600"]
    finetune(student, *keys, "save_folder=whole", recipe=RECIPE)

    real, starts = DistilledClassification._teacher_logits, []

    def failing_once(task, part):
        starts.append(part.start)
        if starts == [0, 256]:
            raise MemoryError
        return real(task, part)

    monkeypatch.setattr(DistilledClassification, "_teacher_logits", failing_once)
    monkeypatch.setattr(outputs, "_SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises((MemoryError, SystemExit)):
        finetune(student, *keys, recipe=RECIPE)
    finetune(student, *keys, "stop_at=2ba", recipe=RECIPE)
    shutil.rmtree("teacher")
    finetune(student, *keys, recipe=RECIPE)
    assert starts == [0, 256, 256, 512]
    assert_same_run("whole", "run", slice(-1, None))


def test_two_ranks_share_the_labelling_and_train_as_one_does(student, keys):
    write_lines(Path("text/a.txt"), [" ".join(random.Random(n).choices(WORDS, k=9)) for n in range(300)])
    keys += [*NO_DROPOUT, "max_duration=2ba", "optimizer.lr=1e-4", "task.unlabelled_rows=600"]
    finetune(student, *keys, recipe=RECIPE)
    same = [f"load_path={student}", "device=cpu", "precision=fp32", "global_train_batch_size=8"]
    finish_on_ranks(*same, *keys, "save_folder=two", recipe=RECIPE)
    one, two = (json.loads(Path(run, outputs.FILE).read_text()) for run in ("run", "two"))
    assert one == two
    torch.testing.assert_close(moments("two"), moments("run"), rtol=1e-2, atol=2e-5)


def test_evaluation_text_is_not_taught_and_a_later_test_file_leaves_out_what_was(trained, student, keys, capsys):
    dev, test, other = (" ".join(WORDS[first : first + 12]) for first in (20, 40, 60))
    write_csv("dev.csv", [(dev, "low"), ("w1", "high")])
    write_csv("test.csv", [(test, "low"), ("w2", "high")])
    write_lines(Path("text/a.txt"), [dev.upper(), test, other, "w1", "w3"])
    keys += ["eval_file=dev.csv", "max_duration=1ba", "task.unlabelled_rows=50"]
    write_csv("train.csv", [(" ".join([word] * 20), label) for word, label in (("w0", "low"), ("w10", "high"))])
    rows, _, _ = wanted_of(student, keys)
    assert sorted(rows) == sorted([[test], [other], ["w3"]])
    finetune(student, *keys, "test_file=test.csv", "save_folder=tested", recipe=RECIPE)
    assert "unlabelled: 2 rows; 3 more are left out" in capsys.readouterr().out
    assert results("tested")["test"]["rows_left_out"] == 0
    finetune(student, *keys, recipe=RECIPE)
    finetune(student, *keys, "test_file=test.csv", recipe=RECIPE)
    assert results("run")["test"]["rows_left_out"] == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hun avslutter , lurt nok , med sin aller største hit , og publikum synger med .", True),
        (f"Før det. {SENTENCE} Etter det.", True),
        (SENTENCE[13:65], True),
        ("Ja. Bra plate! Men kort.", True),
        ("Så? Nei. Aldri. Kanskje.", True),
        ("En bra plate! Hun avslutter med en annen låt.", False),
    ],
)
def test_held_out_text_is_found_however_it_is_cut(text, expected):
    assert HeldOutText([SENTENCE, "Bra plate!", "Nei. Aldri.", ""]).is_in((text,)) is expected


def test_a_taught_sentence_is_known_apart_from_its_neighbours():
    assert keys_in([("Ja. Bra plate!",)]) == {*map(key_of, ["ja .", "bra plate !", "Ja. Bra plate!"])}


def test_rows_that_the_teacher_learnt_are_not_scored_and_classes_are_weighted(trained, student, keys):
    write_csv("dev.csv", [*labelled_rows(64)[:5], ("w0 w50", "low"), ("w10 w50", "high")])
    write_csv("train.csv", [("w0 w51", "low"), ("w0 w52", "low"), ("w10 w51", "high")])
    keys += [f"load_path={student}", "device=cpu", "eval_file=dev.csv", "task.name=distilled-classification"]
    plan = resolve(load_recipe(RECIPE, keys))
    assert (plan.task.results()["rows_left_out"], plan.recipe.class_weights) == (5, "balanced")


def test_rows_are_whole_sentences_of_the_labelled_length_in_any_order_of_the_files():
    documents = [" ".join(f"Setning {n} i nummer {number}." for n in range(6)) for number in range(10, 40)]
    drawn = [
        draw_rows([str(write_lines(Path("a.txt"), lines))], [("x" * 50,)], 12, Path("run"), lambda texts: False)[0]
        for lines in (documents, documents[::-1])
    ]
    assert drawn[0] == drawn[1]
    assert [text.count(".") for (text,) in drawn[0]] == [2] * 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("task.teacher={trained}/tagger", "has no head for single-label"),
        ("task.teacher={trained}/pretrained", "has no head for single-label"),
        ("task.teacher=null", "task.teacher"),
        ("task.unlabelled=absent", "task.unlabelled: absent does not exist"),
        ("task.unlabelled=latin.txt", "save the file as UTF-8 text"),
        ("task.unlabelled=train.csv", "no text but that of the labelled files"),
        ("train_file=other.csv eval_file=other.csv", "do not share these labels: high, mid"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(trained, student, keys, capsys, change, message):
    write_csv("other.csv", [("w1", "low"), ("w2", "mid")])
    Path("latin.txt").write_bytes("blåbær".encode("latin-1"))
    changes = change.format(trained=trained).split()
    assert message in refusal(capsys, finetune, student, *keys, *changes, recipe=RECIPE)
    assert not Path("run").exists()
