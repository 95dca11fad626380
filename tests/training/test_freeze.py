"""`freeze`, layer-wise rate decay, class weights and early stopping."""

import pytest
import torch
from helpers import NO_DROPOUT, assert_same_run, finetune, metrics, moments, refusal, results, state, train, write_csv
from ranks import finish_on_ranks
from torch.nn import functional as F

from bert_recipes.encoders.loading import restore

BLOCKS = ["freeze.patterns='*.layer.*'", "scheduler.t_warmup=0ba"]
EACH_STEP = ["save_interval=1ba", "save_num_checkpoints_to_keep=-1", "probes=null"]


def moved(folder, first, last):
    before, after = (state(folder, f"ep0-ba{step}-rank0.pt")["model"] for step in (first, last))
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("optimizer", ["name=muon", "name=decoupled_adamw", "name=lamb", "_target_=torch.optim.AdamW"])
def test_frozen_parameters_wait_and_the_run_resumes_exactly_on_either_side(data, optimizer):
    run = [*data, *BLOCKS, *EACH_STEP, "freeze.until=3ba", "max_duration=5ba", f"optimizer.{optimizer}"]
    train(*run, "save_folder=whole")
    everything = {*state("whole")["model"]}
    assert moved("whole", 1, 3) == {name for name in everything if ".layer." not in name}
    assert moved("whole", 3, 4) == everything
    for stop in ("2ba", "3ba", "null"):
        train(*run, f"stop_at={stop}")
    assert_same_run("whole", "runs/test", slice(-1, None))


def test_two_ranks_freeze_as_one_does_and_resume_exactly(data):
    run = [*data, *BLOCKS, *EACH_STEP, *NO_DROPOUT, "freeze.until=2ba", "max_duration=4ba", "precision=fp32"]
    run += ["device_train_microbatch_size=2"]
    finish_on_ranks(*run, "save_folder=whole")
    assert not any(".layer." in name for name in moved("whole", 1, 2))
    finish_on_ranks(*run, "stop_at=1ba")
    finish_on_ranks(*run)
    assert_same_run("whole", "runs/test", slice(-1, None))
    train(*run, "save_folder=alone")
    torch.testing.assert_close(moments("alone"), moments("whole"), rtol=1e-2, atol=1e-5)


def test_what_is_frozen_for_good_has_no_moments_and_trains_in_the_next_phase(data):
    finish_on_ranks(*data, *BLOCKS, *EACH_STEP, "max_duration=2ba")
    assert not any(".layer." in name for name in moments("runs/test"))
    train(*data, *EACH_STEP, "max_duration=3ba", "load_path=runs/test", "load_mode=new_phase", "save_folder=next")
    assert moved("next", 2, 3) == {*state("next")["model"]}


def test_a_run_that_is_made_longer_does_not_freeze_again(data):
    run = [*data, *BLOCKS, *EACH_STEP, "freeze.until=0.5dur", "scheduler.alpha_f=1"]
    train(*run, "max_duration=2ba")
    train(*run, "max_duration=20ba", "stop_at=3ba")
    assert moved("runs/test", 2, 3) == {*state("runs/test")["model"]}


@pytest.mark.parametrize(
    ("patterns", "message"),
    [("embeddings", "matches no parameter"), ("'*'", "nothing would be trained"), ("[]", "not empty")],
)
def test_a_wrong_pattern_is_named(data, capsys, patterns, message):
    assert message in refusal(capsys, train, *data, f"freeze.patterns={patterns}")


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


def test_class_weights_that_cannot_act_are_refused(trained, capsys):
    source = trained / "pretrained"
    assert "Did you mean 'high'" in refusal(capsys, finetune, source, *files(trained), "class_weights.hihg=2")
    write_csv("rows.csv", [(text, number / 2) for number, (text, _) in enumerate(ROWS)])
    assert "on a regression" in refusal(capsys, finetune, source, *ONE_STEP, "class_weights=balanced")


def test_early_stopping_watches_the_best_metric(trained):
    """At this rate the loss keeps falling, while the accuracy stays what it is."""
    run = [*files(trained), "optimizer.lr=1e-5", "max_duration=9ep", "callbacks.early_stopper.patience=1ep"]
    finetune(trained / "classifier", *run, *NO_DROPOUT)
    evaluations = metrics("runs/classification", "eval_loss")
    assert [line["step"] for line in evaluations] == [8, 16, 24]
    assert evaluations[-1]["eval_loss"] < evaluations[0]["eval_loss"]
    assert results()["finished"]
