"""The steps between checkpoint formats. tests/release and test_reader.py resume the stored files of each."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT

from bert_recipes.checkpoints.reader import read_checkpoint
from bert_recipes.checkpoints.sources import phases_of

FORMAT_1 = Path(__file__).with_name("v1") / "ep0-ba2-rank0.pt"
RELEASED = ROOT / "tests/release/ab7c6ac/files"


def altered(path, change):
    content = torch.load(path, weights_only=False)
    change(content["bert_recipes"], content["state"])
    torch.save(content, "altered.pt")
    return read_checkpoint(Path("altered.pt"))


def test_format_1_gains_all_that_later_formats_added():
    record = read_checkpoint(FORMAT_1).record
    assert (record.recipe["task"], record.is_finetuning, record.precision, record.history) == ("mlm", False, "fp32", [])
    assert record.length == record.recipe["train_loader"]["dataset"]["max_seq_len"]


@pytest.mark.parametrize(
    ("stated", "device", "scaler", "precision"),
    [
        ("amp_bf16", "gpu", {}, "amp_bf16"),
        ("auto", "cpu", {}, "fp32"),
        ("auto", "gpu", {"GradScaler": {"scale": 1024.0}}, "amp_fp16"),
        ("auto", "gpu", {"ClosureGradScaler": {"scale": 1024.0}}, "amp_bf16"),
        ("auto", "tpu", {}, None),
    ],
)
def test_the_precision_of_format_2_follows_from_its_recipe_and_loss_scaler(stated, device, scaler, precision):
    def change(record, state):
        record["recipe"].update(precision=stated, device=device)
        record["format_version"], state["scaler"] = 2, scaler

    assert altered(FORMAT_1, change).precision == precision


def test_earlier_phases_come_from_the_first_checkpoint_while_it_is_there():
    shutil.copytree(RELEASED / "stopped", "first", symlinks=True)
    origin = {"path": "first", "identity": read_checkpoint(Path("first/ep0-ba3-rank0.pt")).identity, "mode": "weights"}
    tuned = altered(RELEASED / "tuned/ep1-ba6-rank0.pt", lambda record, _: record.update(origins=[origin]))
    assert [(phase["kind"], phase["step"]) for phase in phases_of(tuned)] == [("pre-trained", 3), ("fine-tuned", 6)]
    shutil.rmtree("first")
    assert phases_of(tuned)[:-1] == [{"kind": "source"}]
