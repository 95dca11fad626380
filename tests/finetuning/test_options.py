"""Layer-wise rate decay, class weights and early stopping."""

from pathlib import Path

import pytest
import torch
from helpers import (
    NO_DROPOUT,
    finetune,
    metrics,
    refusal,
    results,
    write_conll,
    write_csv,
)
from torch.nn import functional as F

from bert_recipes.encoders.loading import restore


def files(trained):
    return [f"train_file={trained}/train.csv", f"eval_file={trained}/dev.csv"]


@pytest.mark.parametrize("optimizer", ["decoupled_adamw", "muon"])
def test_each_layer_steps_by_its_share_of_the_rate(trained, optimizer):
    run = [*files(trained), "max_duration=1ba", "scheduler.t_warmup=0ba", "optimizer.weight_decay=0"]
    run += [f"optimizer.name={optimizer}"]
    finetune(trained / "classifier", *run, "save_folder=plain")
    finetune(trained / "classifier", *run, "save_folder=decayed", "optimizer.layer_lr_decay=0.5")
    start, plain, decayed = (
        restore(str(run)).model.state_dict() for run in (trained / "classifier", "plain", "decayed")
    )
    for name in start:
        share = 0.125 if "embeddings" in name else 0.25 if ".0." in name else 0.5 if ".1." in name else 1
        assert (plain[name] != start[name]).any()
        torch.testing.assert_close(
            decayed[name] - start[name], share * (plain[name] - start[name]), atol=3e-7, rtol=1e-3
        )


ROWS = [(f"w{number} w{number + 1}", "low" if number % 4 else "high") for number in range(8)]
ONE_STEP = ["train_file=rows.csv", "eval_file=rows.csv", "max_duration=1ba", *NO_DROPOUT]


def logits_of_rows(source):
    trained = restore(str(source))
    return trained.model(**trained.tokenizer.pretrained([text for text, _ in ROWS], return_tensors="pt")).logits


@pytest.mark.parametrize(
    ("setting", "weights"), [("class_weights=balanced", [3.0, 1.0]), ("class_weights.high=5", [5.0, 1.0])]
)
@pytest.mark.parametrize("microbatch", [8, 3])
def test_class_weights_give_pytorchs_weighted_loss_at_any_microbatch(trained, setting, weights, microbatch):
    write_csv("rows.csv", ROWS)
    finetune(trained / "classifier", *ONE_STEP, setting, f"device_train_microbatch_size={microbatch}")
    answers = torch.tensor([label == "low" for _, label in ROWS]).long()
    expected = F.cross_entropy(logits_of_rows(trained / "classifier"), answers, torch.tensor(weights))
    assert metrics("runs/classification")[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)
    unweighted = F.cross_entropy(logits_of_rows("runs/classification"), answers)
    assert results()["loss"] == pytest.approx(unweighted.item(), rel=1e-4)


def test_among_several_labels_the_weights_are_those_of_the_positive_rows(trained):
    write_csv("rows.csv", ROWS)
    finetune(trained / "classifier", *ONE_STEP, "class_weights=balanced", "problem_type=multi_label")
    answers = torch.tensor([[label == "high", label == "low"] for _, label in ROWS]).float()
    logits = logits_of_rows(trained / "classifier")
    expected = F.binary_cross_entropy_with_logits(logits, answers, pos_weight=torch.tensor([3, 1 / 3]))
    assert metrics("runs/classification")[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_a_tagger_takes_class_weights(trained):
    run = [f"train_file={trained}/train.conll", f"eval_file={trained}/dev.conll", "max_duration=1ba"]
    for folder, more in (("plain", []), ("weighted", ["class_weights.O=0.1"])):
        finetune(trained / "tagger", *run, *more, f"save_folder={folder}", recipe="token-classification")
    assert metrics("weighted")[0]["loss"] != pytest.approx(metrics("plain")[0]["loss"], rel=0.01)


def test_a_taggers_balanced_weights_count_the_later_tokens_of_words(trained, capsys):
    write_conll("rows.conll", [[("[w5]", "B-LOC"), ("w4", "O")], [("w1", "B-LOC"), ("w2", "I-LOC")]])
    run = ["train_file=rows.conll", "eval_file=rows.conll", "max_duration=1ba", "class_weights=balanced"]
    finetune(trained / "pretrained", *run, recipe="token-classification")
    assert "class weights: O 2, B-LOC 1, I-LOC 0.667" in capsys.readouterr().out  # `[w5]` has three tokens.


def test_class_weights_that_cannot_act_are_refused(trained, capsys):
    source = trained / "pretrained"
    assert "Did you mean 'high'" in refusal(capsys, finetune, source, *files(trained), "class_weights.hihg=2")
    write_csv("rows.csv", [(text, number / 2) for number, (text, _) in enumerate(ROWS)])
    assert "on a regression" in refusal(capsys, finetune, source, *ONE_STEP, "class_weights=balanced")


def test_class_weights_are_refused_where_an_objective_of_ones_own_would_ignore_them(trained, capsys):
    Path("ignoring.py").write_text(
        "from bert_recipes.extend import Classification, LabelledObjective\n"
        "class Task(Classification):\n"
        "    def objective(self, setup, encoder):\n"
        "        return LabelledObjective(encoder, self.labels.targets, self.metrics)\n"
    )
    run = [*files(trained), "task._target_=ignoring.Task", "class_weights=balanced"]
    assert "would have no effect" in refusal(capsys, finetune, trained / "pretrained", *run)


def test_early_stopping_watches_the_best_metric(trained):
    """At this rate the loss keeps falling, while the accuracy stays what it is."""
    run = [*files(trained), "optimizer.lr=1e-5", "max_duration=9ep", "callbacks.early_stopper.patience=1ep"]
    finetune(trained / "classifier", *run, *NO_DROPOUT)
    evaluations = metrics("runs/classification", "eval_loss")
    assert [line["step"] for line in evaluations] == [8, 16, 24]
    assert evaluations[-1]["eval_loss"] < evaluations[0]["eval_loss"]
    assert results()["finished"]
