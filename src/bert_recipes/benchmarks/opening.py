"""The time and memory that one rank needs to open a corpus the size of C4, and to get its first batch."""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from streaming import MDSWriter

from bert_recipes.benchmarks.report import Row, spread
from bert_recipes.config.load import load_recipe
from bert_recipes.config.schema import PretrainingRecipe
from bert_recipes.tasks.catalog import build_task
from bert_recipes.tokenization.tokenizer import Tokenizer
from bert_recipes.training.setup import make_setup

# C4 at 128 tokens has 1.56 billion samples, in shards of 64 MiB.
_SHARDS, _SAMPLES_PER_SHARD, _LENGTH = 6_240, 250_000, 128
_STEPS = (0, 380_000)  # The second is near the end of the first epoch, at 4,096 samples a batch.


def _write_corpus(folder: Path, tokenizer: Tokenizer) -> None:
    """Writes one shard and links all others to it, so that the corpus takes the disk space of one."""
    ids = np.resize(np.arange(tokenizer.size), tokenizer.room(_LENGTH))
    sample = {"input_ids": tokenizer.frame(ids).astype(np.uint16)}
    with MDSWriter(out=str(folder), columns={"input_ids": "ndarray:uint16"}, hashes=["xxh64"]) as writer:
        for _ in range(_SAMPLES_PER_SHARD):
            writer.write(sample)
    index = json.loads((folder / "index.json").read_text())
    (first,) = index["shards"]
    for number in range(1, _SHARDS):
        name = f"shard.{number:05}.mds"
        (folder / name).hardlink_to(folder / first["raw_data"]["basename"])
        index["shards"].append({**first, "raw_data": {**first["raw_data"], "basename": name}})
    (folder / "index.json").write_text(json.dumps(index))


def _peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _open(recipe: PretrainingRecipe, step: int) -> dict[str, float]:
    start, before = time.perf_counter(), _peak_mb()
    setup = make_setup(build_task(recipe))
    opened = {"seconds_to_open": time.perf_counter() - start, "mb_to_open": _peak_mb() - before}
    setup.train_loader.step, setup.train_loader.cursor = step, setup.timeline.at(step).cursor
    next(iter(setup.train_loader))
    return {**opened, "seconds_to_batch": time.perf_counter() - start, "mb_to_batch": _peak_mb() - before}


def _in_a_new_process(recipe: PretrainingRecipe, step: int) -> dict[str, float]:
    """A process's peak memory never falls, so each round needs a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_open, recipe, step).result()


def measure_opening(tokenizer_name: str, rounds: int) -> list[Row]:
    """Memory is the rise of the peak resident size, over that of a process that has imported the libraries."""
    with tempfile.TemporaryDirectory() as folder:
        _write_corpus(Path(folder, "train"), Tokenizer(tokenizer_name))
        places = [f"data_local={folder}", f"save_folder={folder}/run", f"tokenizer_name={tokenizer_name}"]
        alone = ["device=cpu", "eval_loader=null", "train_loader.num_workers=0"]
        recipe = load_recipe("mosaic-bert-base", [*places, *alone, f"max_duration={_STEPS[-1] + 1}ba"])
        assert isinstance(recipe, PretrainingRecipe)
        rows: list[Row] = []
        for step in _STEPS:
            found = [_in_a_new_process(recipe, step) for _ in range(rounds)]
            figures = {name: spread([one[name] for one in found]) for name in found[0]}
            rows.append({"samples": _SHARDS * _SAMPLES_PER_SHARD, "after_step": step, **figures})
    return rows
