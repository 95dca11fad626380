"""That the benchmarks run and count right. How fast anything is, is no matter for a test."""

import importlib.util
import itertools
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import make_documents, refusal, shell, write_lines
from torch.utils.flop_counter import FlopCounterMode
from transformers import BertConfig, BertModel

from bert_recipes.benchmarks import MODELS, Case, pipeline, step
from bert_recipes.cli.main import main
from bert_recipes.encoders import modernbert
from bert_recipes.encoders.interface import HEADS
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM, attention, backends


@pytest.mark.slow
def test_the_step_benchmark_runs_without_the_training_stack():
    for name in ("composer", "streaming", "omegaconf", "pydantic", "datasets", "torchmetrics"):
        write_lines(Path(f"blocked/{name}.py"), ["raise ImportError('not installed')"])
    arguments = ["--cases", "1x64,16,2", "--rounds", 2, "--device", "cpu", "--json"]
    done = shell(sys.executable, "-m", "bert_recipes.cli.benchmark", *arguments, env={"PYTHONPATH": "blocked"})
    report = json.loads(done.stdout)
    assert report["hardware"]["torch"] == torch.__version__
    assert [(row["rows"], row["model"]) for row in report["results"]] == [*itertools.product(("c4", "full"), MODELS)]
    assert report["results"][2]["over_modernbert"] == {"median": 1, "min": 1, "max": 1}
    assert report["results"][1]["over_stock"] == {"median": 1, "min": 1, "max": 1}
    assert all(row["tokens_per_second"]["min"] > 0 and row["peak_mib"] > 22 for row in report["results"])


def test_the_encoders_peer_is_the_same_model():
    case, cpu = Case(4, 64, 40, 3), torch.device("cpu")
    ours, theirs = (step._model(name, case, cpu, torch.float32) for name in ("encoder", "modernbert"))
    weights = modernbert.stock_model(ours, HEADS["fill-mask"], None).state_dict()
    with torch.no_grad():
        theirs.decoder.bias.fill_(-1e4)  # Its table is padded, as ours is.
        for name, weight in theirs.state_dict().items():
            weight[: len(weights[name])] = weights[name]
    batch = step.make_batch(case, 0)
    assert theirs.config.sparse_prediction
    torch.testing.assert_close(theirs.train()(**batch).loss, ours.train()(**batch).loss)


def test_useful_flops_are_what_pytorch_counts(monkeypatch):
    monkeypatch.setitem(backends.BACKENDS, "sdpa", attention.textbook)
    case = Case(2, 64, 200, 4)
    batch, model = step.make_batch(case, 0), MosaicBertForMaskedLM(MosaicBertConfig(step.VOCAB, **case.sizes))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.train()(**batch)
    assert step.useful_flops(case, batch) == 3 * counter.get_total_flops()


def test_lengths_are_like_c4s():
    lengths = step.make_batch(Case(1, 64, 512, 4000), 0)["attention_mask"].sum(1)
    assert lengths.median() == pytest.approx(270, rel=0.05)
    assert step.make_batch(Case(1, 64, 512, 8, full_rows=True), 0)["attention_mask"].all()


@pytest.mark.parametrize(
    ("what", "columns"),
    [
        ("trainer", "share_of_bare diagnosis_percent"),
        ("loader", "sequences_per_second"),
        ("resume", "seconds_to_next_batch"),
        ("convert", "mb_per_second"),
    ],
)
def test_the_other_benchmarks_print_a_table(corpus, tokenizer_dir, capsys, monkeypatch, what, columns):
    monkeypatch.setattr(pipeline, "_SEQUENCES_PER_ROUND", 64)
    text = write_lines(Path("a.txt"), make_documents(20))
    flags = ["--dataset", text, "--tokenizer", tokenizer_dir] if what == "convert" else ["--corpus", corpus]
    main(["benchmark", what, "--rounds", "1", *map(str, flags)])
    hardware, header, first, *_ = capsys.readouterr().out.splitlines()
    assert "cores:" in hardware
    assert {*columns.split()} <= {*header.split()}
    assert " to " in first


def test_both_trainers_learn_the_same_data_and_without_accelerate_there_is_advice(trained, tokenizer_dir, capsys):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=100, initializer_range=0.1, **sizes)).save_pretrained("model")
    shutil.copytree(tokenizer_dir, "model", dirs_exist_ok=True)
    files = ["--train_file", f"{trained}/train.csv", "--eval_file", f"{trained}/dev.csv"]
    arguments = ["benchmark", "finetune", "--source", "model", *files, "--rounds", "15", "--json"]
    if not importlib.util.find_spec("accelerate"):
        assert "pip install accelerate" in refusal(capsys, main, arguments)
        return
    main(arguments)
    ours, theirs = json.loads(capsys.readouterr().out)["results"]
    assert ours["macro_f1"] == theirs["macro_f1"] == theirs["over_transformers"] == 1
    assert ours["over_transformers"] == pytest.approx(ours["rows_per_second"] / theirs["rows_per_second"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("loader", "needs --corpus"), ("--corpus x", "no effect"), ("--cases 4x100,8,8", "64 divides")],
)
def test_a_mistake_is_named(capsys, arguments, message):
    assert message in refusal(capsys, main, ["benchmark", *arguments.split()])
