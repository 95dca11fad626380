"""The paired difference between two models, and how `evaluate` shows it."""

import json
import re

import numpy as np
import pytest
from helpers import WORDS, command, make_documents, make_tokenizer, train, write_lines
from transformers import BertConfig, BertForMaskedLM

from bert_recipes.evaluation.estimates import mean_loss, proportion
from bert_recipes.evaluation.paired import difference, verdict
from bert_recipes.evaluation.scorer import Means
from bert_recipes.tasks.classification.metrics import Classes, Numbers
from bert_recipes.tasks.tag_scores import Entities


def losses(rng, count):
    """Documents differ in length, in how hard they are, and in which model they favour."""
    sizes, hardness = rng.integers(1, 80, count), rng.gamma(9, 0.5, count)
    return [mean_loss(sizes * (hardness + rng.normal(shift, 0.2, count)), sizes, range(count)) for shift in (0.1, 0)]


def accuracies(rng, count):
    hardness = rng.random(count)
    return [proportion(hardness + rng.normal(0, 0.1, count) < skill, 1, range(count)) for skill in (0.8, 0.85)]


def rankings(rng, count):
    units = rng.integers(count // 4, size=count)
    scores = [(rng.normal(skill, 0.2, count)[units] + rng.normal(0, 0.2, count)).clip(0, 1) for skill in (0.6, 0.7)]
    return [Means({"ndcg": own}, units).estimates(["ndcg"])["ndcg"] for own in scores]


def score_of(comparison, name):
    return comparison.scores()[name] if comparison.units > 9999 else comparison.estimates([name])[name]


def guesses(rng, true, units, classes):
    hardness = rng.random(len(true))[units]
    is_right = [hardness + rng.normal(0, 0.15, len(true))[units] < skill for skill in (0.65, 0.75)]
    return [np.where(own, true, rng.integers(classes, size=len(true))) for own in is_right]


def macro_f1(rng, count):
    true, rows = rng.choice(3, count, p=[0.6, 0.3, 0.1]), np.arange(count)
    return [score_of(Classes("abc", own, true, rows), "macro_f1") for own in guesses(rng, true, rows, 3)]


def span_f1(rng, count):
    """A sentence's words are right or wrong together."""
    true, sentences = rng.choice(3, 4 * count, p=[0.6, 0.3, 0.1]), np.repeat(np.arange(count), 4)
    names = ["O", "B-X", "I-X"]
    return [score_of(Entities(names, own, true, sentences), "f1") for own in guesses(rng, true, sentences, 3)]


def spearman(rng, count):
    true, shared = rng.normal(size=(2, count))
    sides = (true + shared + rng.normal(0, noise, count) for noise in (0.8, 0.3))
    return [score_of(Numbers(["x"], own, true, np.arange(count)), "spearman") for own in sides]


@pytest.mark.parametrize("models", [losses, accuracies, rankings, macro_f1, span_f1, spearman])
def test_the_interval_covers_the_true_difference(models, monkeypatch):
    monkeypatch.setattr("bert_recipes.evaluation.scorer._RESAMPLES", 25)
    rng = np.random.default_rng(0)
    first, second = (getattr(score, "value", score) for score in models(rng, 20_000))
    changes = [difference(*models(rng, 100)) for _ in range(100)]
    assert 0.9 <= np.mean([change.low < second - first < change.high for change in changes]) < 1
    spread = np.std([change.value for change in changes])
    assert np.mean([change.high - change.low for change in changes]) == pytest.approx(3.92 * spread, rel=0.25)


@pytest.mark.parametrize(("wins", "expected"), [(0, "within_noise"), (4, "within_noise"), (7, "better")])
def test_a_few_disagreements_are_noise_as_in_the_sign_test(wins, expected):
    first, second = (proportion(np.arange(100) < right, 1, range(100)) for right in (50, 50 + wins))
    assert second.low < first.value
    assert verdict("accuracy", difference(first, second)) == expected


def test_a_lower_loss_is_better_and_one_document_settles_nothing():
    first, second = losses(np.random.default_rng(0), 200)
    assert verdict("loss/stream/a", difference(first, second)) == "better"
    assert verdict("loss", difference(second, first)) == "worse"
    assert verdict("loss", difference(mean_loss([9], 1, [0]), mean_loss([1], 1, [0]))) == "within_noise"


def lines_of(capsys, *arguments):
    capsys.readouterr()
    command("evaluate", *arguments, "--json")
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_two_checkpoints_of_one_run(data, capsys, tmp_path):
    keys = ["max_duration=12ba", "save_interval=2ba", "save_num_checkpoints_to_keep=-1", "optimizer.lr=1e-2"]
    train(*data, *keys, "save_folder=run")
    text = write_lines(tmp_path / "a.txt", [" ".join(WORDS[:3] * size) for size in range(1, 9)])
    models = [next(tmp_path.glob("run/*-ba2-*")), tmp_path / "run/latest-rank0.pt"]
    early, late = lines_of(capsys, *models, "--text", text)
    assert (early["step"], late["step"], late["compared_with"]) == (2, 12, str(models[0]))
    assert "differences" not in early
    for name in ("loss", "accuracy", "bits_per_character", "word_order"):
        assert late["differences"][name]["difference"] == pytest.approx(late[name] - early[name])
    command("evaluate", *models, "--text", text)
    table = capsys.readouterr().out
    assert re.match(rf"score \(95% interval\) +{models[0].name} +latest-rank0.pt \(step 12\)\n", table)
    assert f"{late['differences']['loss']['difference']:+.3f} (" in table
    assert "tokens" not in table


def test_other_tokenizers_and_unknown_tokens(capsys, tmp_path):
    config = BertConfig(vocab_size=100, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    for name, words in (("all", WORDS), ("few", WORDS[:30])):
        BertForMaskedLM(config).save_pretrained(make_tokenizer(tmp_path / name, words))
    write_lines(tmp_path / "a.txt", make_documents(30))
    whole, few = lines_of(capsys, "all", "few", "--text", "a.txt")
    assert few["differences"]["loss"]["verdict"] == few["differences"]["accuracy"]["verdict"] == "unpaired"
    assert "interval" in few["differences"]["bits_per_character"]
    assert whole["unreliable"] == {}
    assert few["unreliable"].keys() >= {"loss", "accuracy", "bits_per_character", "word_order"}
    command("evaluate", "all", "few", "--text", "a.txt")
    table = capsys.readouterr().out
    assert re.search("Masked-LM loss +- +not comparable, .* the tokenizers differ", table)
    assert re.search(r"For few, \d+% of the tokens are unknown", table)


def test_a_fine_tuned_model_beats_its_random_twin_in_every_metric(trained, capsys):
    models = [f"random:{trained}/tagger", trained / "tagger"]
    _, tuned = lines_of(capsys, *models, "--file", trained / "dev.conll")
    verdicts = {name: change["verdict"] for name, change in tuned["differences"].items()}
    assert verdicts == dict.fromkeys(["loss", "f1", "precision", "recall", "accuracy"], "better")
