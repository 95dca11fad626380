"""Cards and drivers that the installed torch cannot use. tests/mock_gpu has the refusals of whole runs."""

import os
from pathlib import Path

import pytest
import torch
from helpers import metrics, refusal, train

from bert_recipes.training.hardware.cards import has_kernels

LOCKED = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
LATEST = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"]


@pytest.mark.parametrize(
    ("capability", "locked", "latest"),
    [((7, 0), True, False), ((8, 9), True, True), ((9, 0), True, True), ((10, 0), False, True), ((12, 0), False, True)],
)
def test_machine_code_serves_its_own_generation(capability, locked, latest):
    assert (has_kernels(capability, LOCKED), has_kernels(capability, LATEST)) == (locked, latest)


def test_ptx_serves_every_later_card():
    assert has_kernels((12, 0), ["sm_90", "compute_90"])
    assert not has_kernels((8, 0), ["sm_90", "compute_90"])


@pytest.fixture
def unusable_card(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPU")
    Path("nvidia-smi").write_text("#!/bin/sh\necho NVIDIA GH200\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("cuda", "fix"), [(None, "make install-latest"), ("12.6", "driver to 525"), ("13.0", "make install STACK=locked")]
)
def test_a_card_that_torch_cannot_see_does_not_send_the_run_to_the_cpu(
    corpus, capsys, monkeypatch, unusable_card, cuda, fix
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    message = refusal(capsys, train, f"data_local={corpus}")
    assert all(words in message for words in ("NVIDIA GH200", fix, "device=cpu"))


def test_a_card_that_the_user_has_hidden_is_left_alone(corpus, monkeypatch, unusable_card):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    train(f"data_local={corpus}", "max_duration=1ba")
    assert len(metrics("runs/test")) == 1
