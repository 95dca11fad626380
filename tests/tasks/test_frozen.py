"""A head on a frozen encoder."""

import pytest
import torch
from helpers import labelled_rows, results, state, train, write_csv
from torch.nn import functional as F

from bert_recipes.tasks.frozen import fitted_layer


def test_the_fit_finds_a_linear_rule_in_inputs_of_any_scale():
    generator = torch.Generator().manual_seed(0)
    plain, rule = torch.randn(400, 6, generator=generator), torch.randn(6, 1, generator=generator)
    inputs = torch.cat([plain * torch.logspace(-2, 2, 6) + 5, torch.ones(400, 1)], 1)
    weight, bias = fitted_layer(inputs, plain @ rule + 3, 1, F.mse_loss)
    torch.testing.assert_close(F.linear(inputs, weight, bias), plain @ rule + 3, atol=0.03, rtol=0)


def test_the_fit_does_not_learn_noise():
    generator = torch.Generator().manual_seed(0)
    inputs, answers = torch.randn(100, 200, generator=generator), torch.randint(2, (100,), generator=generator)
    weight, bias = fitted_layer(inputs, answers, 2, F.cross_entropy)
    assert F.linear(torch.randn(100, 200, generator=generator), weight, bias).softmax(1).amax(1).mean() < 0.7


@pytest.mark.parametrize(
    ("recipe", "kind", "metric"), [("classification", "csv", "macro_f1"), ("token-classification", "conll", "f1")]
)
def test_only_the_output_layer_is_learnt(trained, recipe, kind, metric):
    files = [f"train_file={trained}/train.{kind}", f"eval_file={trained}/dev.{kind}", "save_folder=run"]
    train(f"load_path={trained}/pretrained", *files, "device=cpu", "baselines=false", recipe=f"frozen-{recipe}")
    assert results("run")[metric] > (0.75 if kind == "csv" else 0.99)
    assert "baselines" not in results("run")
    before, after = state(trained / "pretrained")["model"], state("run")["model"]
    shared = [name for name in after if name in before]
    assert len(shared) > 10
    assert all(torch.equal(before[name], after[name]) for name in shared)


def test_a_sample_of_long_texts_with_numbers_is_fitted(trained, capsys):
    write_csv("rows.csv", [(f"{text} {text}", 0.5 if label == "low" else 2.5) for text, label in labelled_rows(200)])
    keys = ["train_file=rows.csv", "max_seq_len=12", "task.fitted_rows=150", "device=cpu"]
    train(f"load_path={trained}/pretrained", *keys, recipe="frozen-classification")
    assert "frozen states of 150 rows" in capsys.readouterr().out
    assert results("runs/frozen-classification")["mse"] < 0.7  # The mean would have 1.
