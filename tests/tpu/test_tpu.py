"""`make test-tpu`: device=tpu on two devices of XLA's CPU runtime."""

from pathlib import Path

import pytest
import torch
from helpers import (
    NO_DROPOUT,
    assert_same_weights,
    convert,
    make_documents,
    metrics,
    refusal,
    state,
    train,
    write_lines,
)
from torch_xla import _XLAC

from bert_recipes.training.hardware.xla import FixedGrid, open_xla

open_xla()  # Before any backward pass, as in a real run: autograd counts the devices only once.
ALBERT = ["model.name=hf_bert", "model.model_type=albert", "model.model_config.embedding_size=16"]
OPTIONS = ["pre_norm=true", "rope_theta=10000", "layer_windows=[0,4]", "input_mixing=true", "neighbour_mixing=true"]
ENCODER = [*(f"model.model_config.{option}" for option in OPTIONS), "causal_until=3ba"]


@pytest.mark.parametrize("model", [[], ENCODER, ALBERT, ["optimizer.name=muon"], ["optimizer.name=lamb"]])
def test_it_follows_the_cpu_stops_compiling_and_resumes(corpus, model, capsys):
    run = [f"data_local={corpus}", "max_seq_len=64", "max_duration=18ba", "precision=fp32", *NO_DROPOUT, *model]
    train(*run, "device=cpu", "save_folder=cpu")
    train(*run, "device=tpu", "save_folder=tpu", microbatch=3)
    assert "device: 2 x CPU through XLA" in capsys.readouterr().out
    for key in ("loss", "eval_loss", "eval_accuracy"):
        expected = [line[key] for line in metrics("cpu", key)]
        assert [line[key] for line in metrics("tpu", key)] == pytest.approx(expected, abs=1e-3)
    compilations = [line["xla_compilations"] for line in metrics("tpu")]
    assert compilations[-1] == compilations[10] > 0, compilations  # Saves and evaluations come at steps 5, 10 and 15.
    assert {tensor.device.type for tensor in state("tpu")["model"].values()} == {"cpu"}
    train(*run, "device=tpu", "save_folder=again", "stop_at=7ba", microbatch=3)
    train(*run, "device=tpu", "save_folder=again", microbatch=3)
    assert_same_weights("tpu", "again")


def test_rows_are_spread_over_the_cores_and_dropout_resumes(tokenizer_dir, monkeypatch):
    text = write_lines(Path("a.txt"), make_documents(200, longest=20))
    convert(text, "packed", "--tokenizer", tokenizer_dir, "--max_seq_len", 64, "--pack", "--val_fraction", 0.2)
    layouts, spread = set(), FixedGrid._spread

    def watched(self, array):
        layouts.add(_XLAC._get_xla_sharding_spec(tensor := spread(self, array)))
        return tensor

    monkeypatch.setattr(FixedGrid, "_spread", watched)
    run = ["data_local=packed", "max_seq_len=64", "max_duration=4ba", "device=tpu", "whole_word_masking=true"]
    for overrides in (["save_folder=whole"], ["stop_at=2ba"], []):
        train(*run, *overrides, microbatch="auto")
    assert layouts == {"{devices=[2,1]0,1}"}
    assert_same_weights("whole", "runs/test")
    train(*run, "precision=amp_bf16", "save_folder=half")
    losses = [torch.tensor([line["loss"] for line in metrics(folder)]) for folder in ("whole", "half")]
    torch.testing.assert_close(*losses, atol=0.05, rtol=0)


def test_a_probe_that_was_asked_for_is_refused(corpus, capsys):
    run = [f"data_local={corpus}", "device=tpu", "probes.word_order=true"]
    assert "does not run on a TPU" in refusal(capsys, train, *run)
