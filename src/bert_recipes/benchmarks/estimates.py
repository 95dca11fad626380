"""Compares the estimates of `plan` with what real runs take. Each command runs in a process of its own."""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bert_recipes.benchmarks.report import Row
from bert_recipes.errors import UserError
from bert_recipes.runlog import METRICS, parse_log

_COMMAND = [sys.executable, "-c", "from bert_recipes.cli.main import main; main()"]


def _run(command: Sequence[str]) -> tuple[str, int]:
    """Runs a command, and returns its output and its peak resident memory in bytes."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
    if status:
        raise UserError("A command of the benchmark failed. Its own message is above.")
    return output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure_plan(corpus: str, layers: int, width: int, length: int, batch: int, steps: int) -> Row:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": width // 64}
    run = [f"model.model_config.{key}={value}" for key, value in {**sizes, "intermediate_size": 4 * width}.items()]
    run += [f"data_local={corpus}", f"max_seq_len={length}", f"global_train_batch_size={batch}", "device=cpu"]
    # The log times the middle checkpoint and evaluation. The last ones are not logged, and are taken to last as long.
    run += [f"max_duration={2 * steps}ba", f"save_interval={steps}ba", f"eval_interval={steps}ba"]
    with tempfile.TemporaryDirectory() as folder:
        run = ["mosaic-bert-small", *run, "eval_subset_num_batches=2", f"save_folder={folder}"]
        planned = json.loads(_run([*_COMMAND, "plan", *run, "--json"])[0])
        memory = _run([sys.executable, "-m", "bert_recipes.cli.train", *run])[1]
        lines = [line for line in parse_log(Path(folder, METRICS).read_text()) if "seconds" in line]
        size = Path(folder, "latest-rank0.pt").stat().st_size
    seconds = sum(line["seconds"] + 2 * (line["checkpoint_seconds"] + line["evaluation_seconds"]) for line in lines)
    planned_seconds = 3600 * math.sqrt(planned["hours"]["low"] * planned["hours"]["high"])
    return {
        "case": f"{layers}x{width},{length},{batch}",
        "peak_mib": memory / 2**20,
        "planned_over_real_memory": planned["peak_memory_bytes"] / memory,
        "seconds": seconds,
        "planned_over_real_time": planned_seconds / seconds,
        "checkpoint_mb": size / 1e6,
        "planned_over_real_checkpoint": planned["checkpoint_bytes"] / size,
    }
