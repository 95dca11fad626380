"""`plan --hours` and `--budget`."""

import json
import shlex

import pytest
from helpers import command, metrics, refusal

from bert_recipes.planning import advice


def advised(capsys, *arguments):
    capsys.readouterr()
    command("plan", *arguments, "--json")
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_a_small_corpus_gets_a_small_model_with_dropout_and_a_command_that_runs(corpus, capsys):
    found = advised(capsys, f"data_local={corpus}", "--budget", 1, "--price", 3, "--gpus", 2, "--gpu", "t4")
    chosen = found["recommendation"]
    assert [chosen[key] for key in ("recipe", "max_duration", "dropout", "vocab_size")] == [
        "encoder-tiny",
        "10m",
        0.1,
        2048,
    ]
    assert found["cost"]["low"] < 1 < found["cost"]["high"]
    command(*shlex.split(chosen["command"])[1:], "device=cpu", "max_duration=1ba", "global_train_batch_size=8")
    assert len(metrics("runs/encoder-tiny")) == 1


def test_more_time_buys_a_larger_model_where_the_corpus_allows(corpus, capsys, monkeypatch):
    monkeypatch.setattr(advice, "_PARAMETERS_A_CORPUS_TOKEN", 20_000)  # These 1,600 tokens then count as 32 million.
    run = [f"data_local={corpus}", "global_train_batch_size=50", "--gpu", "h100"]
    sizes = [advised(capsys, *run, "--hours", hours)["recommendation"]["recipe"] for hours in (0.01, 100)]
    assert sizes == ["encoder-tiny", "encoder-small"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a recipe"),
        (["--budget", 5], "needs --price"),
        (["--budget", 5, "--hours", 1], "Keep one"),
        (["--hours", 1, "max_duration=5ba"], "for the recommendation to decide"),
        (["--hours", 1, "data_local=absent"], "absent"),
    ],
)
def test_a_question_without_an_answer_is_refused(capsys, arguments, message):
    assert message in refusal(capsys, command, "plan", *arguments)
