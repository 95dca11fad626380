"""A model that gives nearly all rows one answer is not handed over as a good one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import command, finetune, labelled_rows, refusal, results, write_conll, write_csv
from tasks.cases import pairs, write_rows
from transformers import BertConfig, BertModel

from bert_recipes.config.load import load_recipe
from bert_recipes.tasks.collapse import is_collapsed, is_collapsed_embedding, is_collapsed_regression
from bert_recipes.training.callbacks.results import Results
from bert_recipes.training.resolve import resolve


def outcomes(*cells):
    """Each cell is a count, a prediction and a right answer."""
    counts, *sides = zip(*cells, strict=True)
    return [np.repeat(side, counts, axis=0) for side in sides]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([(408, 1, 1), (169, 1, 0), (6, 0, 0)], True),  # 577 of 583.
        ([(990, 1, 0), (10, 1, 1)], True),  # All get the rare class.
        ([(970, 0, 0), (15, 0, 1), (15, 1, 0)], True),  # As many exceptions as there should be, but all are wrong.
        ([(988, 0, 0), (4, 0, 1), (6, 1, 1), (2, 1, 0)], False),  # A good model for a class of 1%.
        ([(99, 0, 0), (1, 0, 1)], False),  # One miss shows nothing.
        ([(100, 0, 0)], False),
        ([(25, a, b) for a in (0, 1) for b in (0, 1)], False),  # It guesses, which the baselines show.
        ([(60, [1, 0], [1, 0]), (40, [1, 0], [1, 1])], True),
        ([(95, [0, 0], [0, 0]), (5, [1, 0], [1, 1])], False),  # No rare set is right, but half of their labels are.
    ],
)
def test_predictions_are_judged_against_the_answers(cells, expected):
    assert is_collapsed(*outcomes(*cells)) is expected


@pytest.mark.parametrize(("slope", "expected"), [(0, True), (0.01, True), (np.nan, True), (0.3, False), (1, False)])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_a_regression_is_judged_by_its_spread_on_any_scale(slope, expected, scale):
    true = scale * np.arange(20.0)[:, None]
    assert is_collapsed_regression(scale + slope * true, true) is expected


@pytest.mark.parametrize(("noise", "expected"), [(0, True), (1e-3, True), (np.nan, True), (0.05, False), (9, False)])
def test_vectors_are_judged_by_their_directions(noise, expected):
    """With 0.05, the cosines are 0.997, which is usual for a masked-LM's mean states."""
    random = np.random.default_rng(0)
    lengths = random.uniform(1, 100, (20, 1))
    assert is_collapsed_embedding(lengths * (1 + noise * random.normal(size=(20, 64)))) is expected


@pytest.mark.parametrize("is_dead", [True, False])
def test_an_embedder_that_gives_one_vector_is_not_exported(tokenizer_dir, capsys, is_dead):
    model = BertModel(BertConfig(vocab_size=100, hidden_size=16, num_hidden_layers=1, num_attention_heads=2))
    if is_dead:
        norm = model.encoder.layer[0].output.LayerNorm
        norm.weight.data.zero_(), norm.bias.data.fill_(1)
    model.save_pretrained(shutil.copytree(tokenizer_dir, "source"))
    write_rows("train.jsonl", pairs(120))
    keys = ["train_file=train.jsonl", "eval_fraction=0.4", "max_duration=2ba", "optimizer.lr=1e-5", "save_folder=run"]
    finetune("source", *keys, recipe="embedding")
    assert results("run")["collapsed"] is is_dead
    if is_dead:
        assert "collapsed: it gives one vector" in results("run")["warnings"][0]
        assert "pass --allow_collapsed" in refusal(capsys, command, "export", "run", "out")


@pytest.mark.parametrize("answer", ["class", "set of labels", "value", "tag"])
def test_a_run_says_that_it_has_collapsed_and_what_to_try(trained, capsys, answer):
    """All texts are alike, so that nothing can be learnt."""
    usual, rare = {"set of labels": ("['a']", "['a', 'b']"), "value": (0.5, 1.5)}.get(answer, ("O", "B-PER"))
    rows = [("w1", usual if number % 5 else rare) for number in range(40)]
    file = write_conll("a.conll", [[row] for row in rows]) if answer == "tag" else write_csv("a.csv", rows)
    run = [f"train_file={file}", f"eval_file={file}", "max_duration=1ep", "save_folder=run"]
    finetune(trained / "pretrained", *run, recipe="token-classification" if answer == "tag" else "classification")
    found = results("run")
    assert found["collapsed"]
    assert f"collapsed: it predicts a single {answer}" in found["warnings"][0]
    assert "optimizer.lr" in found["warnings"][0]
    assert found["warnings"][0] in capsys.readouterr().err
    command("predict", "run", "w1")
    assert "has collapsed" in capsys.readouterr().err
    for source in ("run", "run/latest-rank0.pt"):
        assert "pass --allow_collapsed" in refusal(capsys, command, "export", source, "out")
    if answer == "class":
        command("export", "run", "out", "--allow_collapsed")
        assert "has collapsed" in Path("out/README.md").read_text()


@pytest.mark.parametrize(("named", "winner"), [("null", 1), ("macro_f1", 0)])
def test_a_collapsed_evaluation_wins_only_by_a_named_metric(trained, named, winner):
    """With a class of 5%, a model that is right on 60% of each class has a lower macro-F1 than a constant."""
    keys = [f"load_path={trained}/pretrained", f"train_file={trained}/train.csv", f"best_metric={named}", "device=cpu"]
    merit = Results(resolve(load_recipe("classification", keys)), "macro_f1")._merit
    evaluations = [{"macro_f1": 0.487, "collapsed": 1}, {"macro_f1": 0.435, "collapsed": 0}]
    assert max(evaluations, key=merit) is evaluations[winner]


def test_a_good_model_on_imbalanced_data_has_not_collapsed(trained):
    rows = [row for number, row in enumerate(labelled_rows(200, 2)) if row[1] == "low" or number < 8]
    files = [f"train_file={trained}/train.csv", f"eval_file={write_csv('a.csv', rows)}"]
    finetune(trained / "classifier", *files, "max_duration=1ba")
    assert (results()["collapsed"], results()["macro_f1"]) == (False, 1)
    assert not any("collapsed" in warning for warning in results()["warnings"])
