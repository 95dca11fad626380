"""`evaluate --file`, and fine-tuning's `test_file`."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    command,
    finetune,
    labelled_rows,
    metrics,
    predictions,
    refusal,
    results,
    tagged_sentences,
    write_conll,
    write_csv,
)
from ranks import finish_on_ranks

from bert_recipes.runlog import DIAGNOSTICS


def evaluate(capsys, *arguments):
    capsys.readouterr()
    command("evaluate", *arguments, "--json")
    return json.loads(capsys.readouterr().out)


def assert_same_scores(found, wanted):
    names = [name for name, value in wanted.items() if isinstance(value, float) and name not in DIAGNOSTICS]
    assert len(names) >= 4
    assert {name: found[name] for name in names} == pytest.approx({name: wanted[name] for name in names}, abs=1e-5)
    assert all(found[f"{name}_interval"][0] <= found[name] <= found[f"{name}_interval"][1] for name in names)
    assert found["samples"] == wanted["samples"]


@pytest.mark.parametrize(("run", "file"), [("classifier", "dev.csv"), ("tagger", "dev.conll")])
def test_the_validation_file_scores_as_in_results_json(trained, capsys, run, file):
    command("export", trained / run, "out")
    for source in (trained / run, "out"):
        assert_same_scores(evaluate(capsys, source, "--file", trained / file), results(trained / run))
    command("evaluate", "out", "random:out", "--file", trained / file, "--details")
    table = capsys.readouterr().out
    assert "Masked-LM" not in table
    assert table.count("support") == table.count("predicted") == 2


@pytest.mark.parametrize("label", [lambda row: len(row[0]) / 20, lambda row: f"{row[1]};{'long' * (len(row[0]) > 20)}"])
def test_regression_and_several_labels_score_as_in_results_json(trained, capsys, label):
    write_csv("a.csv", [(row[0], label(row)) for row in labelled_rows(40)])
    problem = "regression" if isinstance(label(("", "")), float) else "multi_label"
    finetune(
        trained / "pretrained", "train_file=a.csv", "eval_file=a.csv", f"problem_type={problem}", "max_duration=6ba"
    )
    assert_same_scores(evaluate(capsys, "runs/classification", "--file", "a.csv"), results())


def test_the_confusion_matrix_counts_the_predictions_and_follows_the_models_label_order(trained, capsys):
    # Only `low` rows are labelled, half of them wrongly, so the file alone would give other numbers to the classes.
    texts = [text for text, _ in labelled_rows(30, seed=5)]
    write_csv("a.csv", [(text, "low") for text in texts], header=("body", "class_name"))
    found = evaluate(
        capsys, trained / "classifier", "--file", "a.csv", "--text_column", "body", "--label_column", "class_name"
    )
    lows = sum(own["label"] == "low" for own in predictions(capsys, trained / "classifier", *texts))
    assert 0 < lows < 30
    assert found["confusion"] == {"labels": ["high", "low"], "counts": [[0, 0], [30 - lows, lows]]}
    assert found["per_class"]["low"]["recall"] == found["accuracy"] == pytest.approx(lows / 30)
    assert found["matthews"] == 0
    # The interval is about that of a proportion among 30.
    assert np.ptp(found["accuracy_interval"]) == pytest.approx(0.34, abs=0.04)


def test_labels_that_the_model_lacks(trained, capsys):
    sentences = tagged_sentences(20, seed=3)
    clean = evaluate(capsys, trained / "tagger", "--file", write_conll("a.conll", sentences))
    command("evaluate", trained / "tagger", "--file", write_conll("b.conll", [*sentences, [("w7", "B-ORG")]]), "--json")
    output = capsys.readouterr()
    assert "1 label(s) that the model cannot predict" in output.err
    found = json.loads(output.out)
    assert found["per_class"]["ORG"] == {"f1": 0, "precision": 0, "recall": 0, "support": 1}
    assert found["loss"] == pytest.approx(clean["loss"], abs=1e-5)

    model = trained / "classifier"
    write_csv("case.csv", [*labelled_rows(9), ("w1", "Low")])
    assert "line 11" in refusal(capsys, command, "evaluate", model, "--file", "case.csv")
    write_csv("other.csv", [(text, label[0]) for text, label in labelled_rows(9, seed=5)])
    assert "the model does not have" in refusal(capsys, command, "evaluate", model, "--file", "other.csv")
    write_csv("pairs.csv", [("w1", "w2", "low")], header=("text", "text_pair", "label"))
    assert "takes single texts" in refusal(capsys, command, "evaluate", model, "--file", "pairs.csv")
    assert "not fine-tuned" in refusal(capsys, command, "evaluate", trained / "pretrained", "--file", "case.csv")
    command("evaluate", model, "--file", write_csv("numbers.csv", [("w1", 1), ("w11", 0)]))
    assert "0 is high, 1 is low" in capsys.readouterr().err


def test_a_model_that_predicts_one_class_has_a_matthews_of_0(trained):
    rows = [("w1", "no" if number % 25 == 0 else "yes") for number in range(100)]
    finetune(trained / "pretrained", f"train_file={write_csv('a.csv', rows)}", "eval_file=a.csv", "max_duration=1ep")
    assert (results()["accuracy"], results()["matthews"]) == (pytest.approx(0.96), 0)


def test_the_test_file_is_scored_on_the_best_checkpoint_also_when_it_is_added_later(trained, capsys):
    # The validation labels are reversed, so the best checkpoint is an early one.
    write_csv("dev.csv", [(text, "low" if label == "high" else "high") for text, label in labelled_rows(20, 1)])
    write_csv("test.csv", labelled_rows(30, 2))
    run = [f"train_file={trained}/train.csv", "eval_file=dev.csv", "max_duration=30ba", "eval_interval=2ba"]
    finetune(trained / "pretrained", *run, "test_file=test.csv", "stop_at=4ba")
    assert "test" not in results()
    finetune(trained / "pretrained", *run, "test_file=test.csv")
    test = results()["test"]
    assert test["step"] == results()["step"] < 30
    assert_same_scores(evaluate(capsys, "runs/classification/best-rank0.pt", "--file", "test.csv"), test)
    assert test["loss"] > evaluate(capsys, "runs/classification/latest-rank0.pt", "--file", "test.csv")["loss"]

    finetune(trained / "pretrained", *run, "save_folder=later")
    log = Path("later/metrics.jsonl").read_text()
    finetune(trained / "pretrained", *run, "save_folder=later", "test_file=test.csv")
    assert results("later")["test"] == test
    assert Path("later/metrics.jsonl").read_text() == log


def test_a_finished_run_takes_the_keys_that_its_test_file_is_read_with(trained, capsys):
    write_csv("rows.csv", [(text, label, f"w1 {text}") for text, label in labelled_rows(16)], ("text", "label", "long"))
    run = [trained / "pretrained", "train_file=rows.csv", "eval_file=rows.csv", "max_duration=1ba"]
    finetune(*run)
    Path("test.csv").write_text("text,label\nw1 café,low\nw2 w3,high\n", "cp1252")
    finetune(*run, "test_file=test.csv", "encoding=cp1252", "delimiter=comma")
    assert results()["test"]["file"] == "test.csv"
    assert "other data" in refusal(capsys, finetune, *run, "text_column=long")


def test_a_bad_test_file_is_refused_before_training(trained, capsys):
    run = [trained / "pretrained", f"train_file={trained}/train.csv"]
    assert "nowhere.csv" in refusal(capsys, finetune, *run, "test_file=nowhere.csv")
    assert "needs a save_folder" in refusal(capsys, finetune, *run, f"test_file={trained}/dev.csv", "save_folder=null")
    assert not Path("runs").exists()


def test_two_ranks_score_the_test_file_and_probe_a_file(trained):
    files = [f"{key}={trained}/dev.conll" for key in ("eval_file", "test_file", "probes.file")]
    run = [f"load_path={trained}/pretrained", f"train_file={trained}/train.conll", *files, "max_duration=3ba"]
    finish_on_ranks(*run, "precision=fp32", "save_folder=run", recipe="token-classification")
    assert_same_scores(results("run")["test"], results("run"))
    assert metrics("run", "probe/f1")[-1]["probe/loss"] == pytest.approx(results("run")["loss"], abs=1e-5)
