from pathlib import Path

import pytest
import torch
from helpers import masked_lm, refusal, train, write_lines
from hypothesis import given
from hypothesis import strategies as st
from transformers import BertConfig, BertForMaskedLM

from bert_recipes.data.batch import worst_case
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM
from bert_recipes.training.hardware import memory, microbatch
from bert_recipes.training.hardware.memory import PeakTracker, on_fake_tensors
from bert_recipes.training.hardware.microbatch import trial_step

MIB = 2**20


@given(st.integers(1, 600), st.integers(0, 700))
def test_the_search_finds_the_fewest_microbatches_that_fit(batch, room):
    size = microbatch.largest_that_fits(batch, lambda rows: rows <= room)
    assert size <= min(room, batch)
    assert size == 0 if room == 0 else -(-batch // size) == -(-batch // min(room, batch))


@pytest.mark.parametrize(
    ("membership", "group", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        ("0::/path/on/the/host", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_cgroup_limit_bounds_the_available_memory(membership, group, files):
    write_lines(Path("proc/self/cgroup"), ["1:cpu:/", membership])
    write_lines(Path("sys/fs/cgroup/job/step/memory.max"), ["max"])
    folder, (limit, usage, cache) = Path("sys/fs/cgroup", group), files
    write_lines(folder / limit, [str(100 * MIB)])
    write_lines(folder / usage, [str(70 * MIB)])
    write_lines(folder / "memory.stat", ["anon 5", f"{cache} {10 * MIB}"])
    assert memory.available_memory(2, Path()) == 20 * MIB


@pytest.mark.parametrize("kind", ["mosaic_bert", "hf_bert"])
def test_fake_tensors_count_what_real_ones_do(kind):
    sizes = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = (
        MosaicBertForMaskedLM(MosaicBertConfig(**sizes))
        if kind == "mosaic_bert"
        else BertForMaskedLM(BertConfig(**sizes))
    )
    objective, batch = masked_lm(model), worst_case(6, 64, 0.3, 4)
    generator = torch.get_rng_state()
    estimate = on_fake_tensors(lambda: trial_step(objective, "fp32", batch)).peak
    assert torch.equal(torch.get_rng_state(), generator)
    with PeakTracker() as real:
        trial_step(objective, "fp32", batch)
    assert estimate == pytest.approx(real.peak, rel=0.05)
    assert all(p.grad is None for p in model.parameters())


def test_auto_follows_the_memory_and_a_resume_keeps_its_size(data, capsys, monkeypatch):
    def settled(available, *overrides):
        monkeypatch.setattr(microbatch, "available_memory", lambda ranks: available)
        train(*data, "eval_loader=null", *overrides, microbatch="auto")
        output = capsys.readouterr()
        return int(output.out.partition("microbatch: ")[2].split()[0]), output.err

    tight, _ = settled(4 * MIB, "stop_at=1ba")
    assert 1 < tight < 8
    assert settled(4000 * MIB, "stop_at=2ba") == (tight, "")
    smaller, warning = settled(2 * MIB)
    assert smaller < tight
    assert "the resume is not exact" in warning
    assert settled(4000 * MIB, "save_folder=roomy")[0] == 8
    assert "gradient_checkpointing" in refusal(capsys, settled, 1000, "save_folder=none")
