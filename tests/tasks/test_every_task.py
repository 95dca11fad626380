"""What a task gets with no code of its own: ranks, resumes, `evaluate`, suites, export, serving and SageMaker."""

import json
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from helpers import NO_DROPOUT, assert_same_run, command, metrics, moments, predictions, results, train, write_lines
from inference.test_serve import serving
from ranks import finish_on_ranks
from sagemaker.test_container import mock_root
from tasks.cases import pairs, questions, summaries, write_rows, writer

from bert_recipes.encoders.loading import restore
from bert_recipes.tasks.catalog import predictor_for


@dataclass
class Case:
    recipe: str
    rows: object
    keys: list
    no_dropout: list
    metric: str
    request: object


QUESTION = {"question": "w5 w6", "context": "w10 w1 w2 w11"}
CASES = [
    Case("question-answering", questions, ["max_seq_len=32"], NO_DROPOUT, "answer_f1", QUESTION),
    Case("embedding", pairs, [], NO_DROPOUT, "ndcg_at_10", "w1 w2"),
    Case(
        "reranking",
        pairs,
        ["task.margin=null"],
        NO_DROPOUT,
        "ndcg_at_10",
        {"text": "w1", "text_pair": "w31 w60"},
    ),
    Case("summarization", summaries, ["task.max_summary_len=5"], ["model.model_config.dropout_rate=0"], "rougeL", "w1"),
]


@pytest.fixture(params=CASES, ids=lambda case: case.recipe)
def case(request):
    return request.param


@pytest.fixture
def source(case, trained):
    write_rows("train.jsonl", case.rows(17))
    write_rows("dev.jsonl", case.rows(7, seed=1))
    if case.recipe == "summarization":
        writer("t5")
        return Path("writer")
    return trained / "pretrained"


def keys_of(case):
    return [*case.keys, "device=cpu", "precision=fp32", "optimizer.lr=3e-3", "global_train_batch_size=8"]


@pytest.fixture
def run(case, source):
    return [*keys_of(case), f"load_path={source}", "train_file=train.jsonl", "eval_file=dev.jsonl"]


def test_neither_the_ranks_nor_the_microbatch_change_the_result(case, run):
    """Of pairs and summaries, the third step has one row, so the second rank has none."""
    run += [*case.no_dropout, "max_duration=3ba", "optimizer.lr=1e-4"]
    train(*run, "save_folder=one", recipe=case.recipe, microbatch="auto")
    finish_on_ranks(*run, "save_folder=two", "device_train_microbatch_size=1", recipe=case.recipe)
    torch.testing.assert_close(moments("two"), moments("one"), rtol=1e-2, atol=2e-5)
    for one, two in zip(metrics("one"), metrics("two"), strict=True):
        assert two["loss"] == pytest.approx(one["loss"], rel=1e-4, abs=1e-6)
    for name in ("loss", case.metric, "samples"):
        assert results("two")[name] == pytest.approx(results("one")[name], rel=1e-4)


def test_a_run_resumes_exactly_and_every_way_to_score_it_agrees(case, run, capsys):
    run += ["max_duration=4ba", "eval_interval=0ba", "test_file=dev.jsonl", "probes.file=dev.jsonl", "save_folder=run"]
    train(*run, "save_folder=whole", recipe=case.recipe, microbatch=3)
    for stop in ("2ba", "null"):
        train(*run, f"stop_at={stop}", recipe=case.recipe, microbatch=3)
    assert_same_run("whole", "run", slice(-1, None))
    command("export", "whole", "model")
    capsys.readouterr()
    command("evaluate", "whole", "model", "--file", "dev.jsonl", "--json")
    scores = [json.loads(line)[case.metric] for line in capsys.readouterr().out.splitlines()]
    expected = results("whole")
    scores += [expected["test"][case.metric], metrics("whole", f"probe/{case.metric}")[-1][f"probe/{case.metric}"]]
    assert scores == pytest.approx([expected[case.metric]] * 4, rel=1e-5)
    command("evaluate", "model", "--file", "dev.jsonl")
    assert f"{scores[0] * (1 if case.metric == 'answer_f1' else 100):.1f}"[:-1] in capsys.readouterr().out


@pytest.mark.slow
def test_it_goes_through_sagemakers_folders_to_a_server(case, source, capsys, monkeypatch):
    monkeypatch.setenv("BERT_RECIPES_ML_ROOT", "ml")
    monkeypatch.setattr("bert_recipes.durable._mirror", None)
    settings = {"recipe": case.recipe, "max_duration": "1ba", **dict(key.split("=") for key in keys_of(case))}
    settings |= {"task.depth": "4"} if case.recipe == "reranking" else {}  # So few rows are a trial, and are exported.
    mock_root("ml", settings, model=source, train=Path("train.jsonl"), validation=Path("dev.jsonl"))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)}
    try:
        command("sagemaker", "train")
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert case.metric in results("ml/checkpoints")
    trained = restore("ml/model")
    write_rows("inputs.jsonl", [case.request if isinstance(case.request, dict) else {"text": case.request}])
    (expected,) = predictions(capsys, "ml/model", "--file", "inputs.jsonl")
    with serving(predictor_for(trained)(trained)) as client:
        assert client.post("/invocations", json={"inputs": [case.request]}).json() == [expected]


@pytest.mark.slow
def test_it_runs_in_a_suite(case, source):
    task = f"{{task: {case.recipe}, train_file: train.jsonl, eval_file: dev.jsonl}}"
    write_lines(Path("suite.yaml"), ["seeds: [1]", "max_duration: 1ba", f"tasks: {{own: {task}}}"])
    command("suite", "suite.yaml", source, *keys_of(case), "device_train_microbatch_size=8")
    assert results("runs/suite")["tasks"]["own"]["metric"] == case.metric
