import gc
from pathlib import Path

import pytest
import torch
from helpers import NO_DROPOUT, masked_lm, metrics, train
from ranks import CountEvents, Fault, finish_on_ranks
from torch.utils.flop_counter import FlopCounterMode
from transformers import BertConfig, BertForMaskedLM

from bert_recipes.benchmarks import Case
from bert_recipes.benchmarks.step import useful_flops
from bert_recipes.data.batch import worst_case
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM
from bert_recipes.training.callbacks import timing
from bert_recipes.training.callbacks.timing import Split, Stragglers
from bert_recipes.training.hardware.flops import count_flops
from bert_recipes.training.hardware.gpus import by_device_name

RUN = Path("runs/test")


def test_a_steps_line_has_its_split_and_its_gradient_before_clipping(data):
    train(*data, *NO_DROPOUT, "algorithms.gradient_clipping.clipping_threshold=1e-3", "max_duration=7ba")
    lines = metrics(RUN)
    for line in lines:
        parts = [line[f"{part}_seconds"] for part in ("data", "compute", "wait", "optimizer")]
        assert min(parts) > 0
        assert sum(parts) == pytest.approx(line["seconds"])
        assert line["padding_share"] == 1 - line["tokens"] / (8 * 128)
        assert line["grad_norm"] > 0.1
        assert 0 < line["mfu"] < 1
    for pause in ("checkpoint", "evaluation"):
        assert [line["step"] for line in lines if line[f"{pause}_seconds"]] == [6]
    assert [line["seconds_left"] > 0 for line in lines] == [True] * 6 + [False]
    assert gc.isenabled()


def test_a_stall_in_one_ranks_loader_is_laid_at_its_door(data):
    output = finish_on_ranks(*data, fault=Fault("stall", step=8, rank=1, in_loader=True))
    line = metrics(RUN)[7]
    assert (line["late_rank"], line["late_cause"]) == (1, "data")
    assert line["wait_seconds"] > 1.0 > line["data_seconds"]
    assert "Rank 1 was 1." in output
    assert "it waited for its data loader" in output


def test_gradients_are_summed_once_a_step_with_automatic_collection_off(data):
    finish_on_ranks(*data, "max_duration=3ba", "device_train_microbatch_size=1", fault=CountEvents(""))
    assert Path("events").read_text().splitlines() == ["reduce False"] * 3


USUAL = Split(0.0, 0.2, 0.01, 0.0, 1000)


@pytest.mark.parametrize(
    ("splits", "verdict"),
    [
        ([USUAL, USUAL._replace(compute=1.0, tokens=4000), USUAL], {"late_rank": 1, "late_cause": "longer_batch"}),
        ([USUAL, USUAL, USUAL._replace(compute=1.0)], {"late_rank": 2, "late_cause": "compute"}),
        ([USUAL._replace(checkpoint=0.8), USUAL], {"late_rank": 0, "late_cause": "checkpoint"}),
        ([USUAL._replace(data=0.8)] * 2, {"late_cause": "data"}),
        ([USUAL, USUAL], {"late_cause": "other"}),
    ],
)
def test_ranks_compare_times_only_at_a_spike_and_name_its_cause(monkeypatch, splits, verdict):
    judge, exchanges = Stragglers(), []
    monkeypatch.setattr(timing.distributed, "all_gather", lambda own: exchanges.append(own) or [USUAL] * 2)
    assert not any(judge.judge(step, 0.21, USUAL) for step in range(1, 101))
    assert len(exchanges) == 6
    monkeypatch.setattr(timing.distributed, "all_gather", lambda own: splits)
    among = {"late_among": len(splits)} if "late_rank" in verdict else {}
    assert judge.judge(101, 1.01, splits[0]) == verdict | among


@pytest.mark.parametrize(
    ("split", "verdict", "words"),
    [
        (USUAL._replace(data=0.8), {"late_rank": 0, "late_cause": "data"}, "0.21 s. It waited for its data loader"),
        (USUAL, {"late_cause": "other"}, "0.21 s. The time went outside the loader"),
    ],
)
def test_a_process_that_runs_alone_is_not_called_a_late_rank(capsys, split, verdict, words):
    judge = Stragglers()
    assert not any(judge.judge(step, 0.21, USUAL) for step in range(1, 10))
    assert judge.judge(10, 1.01, split) == verdict
    said = capsys.readouterr().err
    assert words in said
    assert "rank" not in said.lower()


def test_a_delay_of_some_tenths_of_a_second_is_logged_and_gets_no_notice(capsys):
    judge = Stragglers()
    assert not any(judge.judge(step, 0.21, USUAL) for step in range(1, 10))
    assert judge.judge(10, 0.51, USUAL._replace(data=0.3))["late_cause"] == "data"
    assert capsys.readouterr().err == ""


def test_counted_flops_are_those_of_the_formula_and_of_a_real_step():
    case, batch = Case(2, 64, 32, 3), worst_case(3, 32, 0.3, 4)
    flops = count_flops(masked_lm(MosaicBertForMaskedLM(MosaicBertConfig(30522, **case.sizes))).eval())
    grid = {"attention_mask": torch.ones(3, 32, dtype=torch.long), "labels": torch.from_numpy(batch.labels)}
    assert flops.of(batch.lengths, batch.target_count) == pytest.approx(useful_flops(case, grid))
    stock = masked_lm(BertForMaskedLM(BertConfig(vocab_size=500, **case.sizes)))
    with FlopCounterMode(display=False) as counter:
        stock(batch).backward()
    assert count_flops(stock.eval()).of(batch.lengths, batch.target_count) == pytest.approx(counter.get_total_flops())


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("Tesla T4", 65),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA H100 PCIe", None),
        ("NVIDIA L40S", None),
    ],
)
def test_a_gpus_peak_is_found_by_its_name(name, tflops):
    assert getattr(by_device_name(name), "tflops", None) == tflops


def test_tokens_that_a_sampled_softmax_leaves_out_are_not_counted():
    config = MosaicBertConfig.for_vocabulary(640, num_hidden_layers=1, hidden_size=48, intermediate_size=16)
    flops = count_flops(masked_lm(MosaicBertForMaskedLM(config)).eval(), has_sampled_softmax=True)
    assert flops.of([20], 5) - flops.of([20], 5, unscored_tokens=500) == pytest.approx(6 * 48 * 5 * 500)
