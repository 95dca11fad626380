"""Nothing between opening a corpus and a batch takes memory for each of its samples."""

import contextlib
import json
import resource
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import CLS, SEP, command
from hypothesis import given
from hypothesis import strategies as st
from streaming import MDSWriter
from streaming.base.spanner import Spanner

from bert_recipes.benchmarks import pipeline
from bert_recipes.config.load import load_recipe
from bert_recipes.data.streaming_patches import _Spanner
from bert_recipes.training.resolve import resolve


@given(st.lists(st.integers(0, 700), min_size=1, max_size=8).filter(any))
def test_each_sample_is_found_where_streaming_finds_it(sizes):
    ours, theirs = _Spanner(np.array(sizes)), Spanner(np.array(sizes))
    assert [ours[sample] for sample in range(sum(sizes))] == [theirs[sample] for sample in range(sum(sizes))]
    for outside in (-1, sum(sizes)):
        with pytest.raises(IndexError):
            ours[outside]


@contextlib.contextmanager
def at_most_more_memory(size):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mapped memory against the cap")
def test_five_billion_samples_are_opened_and_entered_near_their_end_under_a_memory_cap(tokenizer_dir):
    """That is three times C4, so that sample ids do not fit in 32 bits. All shards are one file."""
    per_shard, shards, batch_size = 250_000, 20_000, 64
    with MDSWriter(out="big/train", columns={"tokens": "bytes"}) as writer:
        for place in range(per_shard):
            writer.write({"tokens": np.array([CLS, 5 + place % 90, SEP]).tobytes()})
    index = json.loads(Path("big/train/index.json").read_text())
    Path("big/train/index.json").write_text(json.dumps({**index, "shards": index["shards"] * shards}))
    run = ["data_local=big", f"tokenizer_name={tokenizer_dir}", "device=cpu", "eval_loader=null", "max_duration=1ep"]
    run += ["corpora.again=big", "mix.again=0", "mix_phases.late.start=0.5dur", "mix_phases.late.mix.again=0.25"]
    recipe = load_recipe("test/main", [*run, f"global_train_batch_size={batch_size}", "train_loader.num_workers=0"])
    with at_most_more_memory(300_000_000):
        plan = resolve(recipe)
        loader, step = plan.train_loader, per_shard * shards // batch_size - 1
        loader.step, loader.cursor = step, plan.timeline.at(step).cursor
        ids = next(loader.requests()).sample_ids
        batch = next(iter(loader))
    assert sum(sample >= per_shard * shards for sample in ids) == batch_size // 4
    assert max(ids) > 2**32
    words = np.where(batch.labels == -100, batch.input_ids, batch.labels)[1::3]
    assert words.tolist() == [5 + sample % per_shard % 90 for sample in ids]


def test_the_opening_benchmark_runs_through_to_a_batch(tokenizer_dir, monkeypatch, capsys):
    for name, value in (("_SHARDS", 3), ("_SAMPLES_PER_SHARD", 3000), ("_STEPS", (1,))):
        monkeypatch.setattr(pipeline, name, value)
    command("benchmark", "open", "--tokenizer", tokenizer_dir, "--rounds", 1, "--json")
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert (row["samples"], row["after_step"]) == (9000, 1)
    assert 0 < row["seconds_to_open"]["median"] < row["seconds_to_batch"]["median"]
