"""Runs `bert-recipes` commands under the mock driver, and counts what each training step asks of the device.

The environment's STUCK_AT names a step whose gradient exchange never ends. The process is then told to stop.
"""

import ctypes
import itertools
import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch._dynamo.utils import counters
from waivers import waive_values

from bert_recipes.cli.main import main, run_rank
from bert_recipes.training.callbacks.step import StepSetup

DRIVER = ctypes.CDLL(None)
NOTABLE_KERNELS = (
    "flash_bwd_dq_dk_dv",
    "fmha_cutlassF_f32",
    "fmha_cutlassB_f16_aligned_64x64_k64",
    "fmha_cutlassB_f16_aligned_128x64_k128",
    "SoftMaxBackward",
)
steps = []


def variable(name):
    return ctypes.c_long.in_dll(DRIVER, f"mock_{name}")


def totals():
    counts = {name: variable(name).value for name in ("kernels", "matrix_calls", "syncs")}
    return {**counts, "graphs": counters["stats"]["unique_graphs"]}


def since(earlier):
    return {name: value - earlier[name] for name, value in totals().items()}


def count_steps():
    """A step is counted from its start to the start of the next, so its evaluation and checkpoint are in it."""
    set_up = StepSetup.batch_start

    def batch_start(callback, state, logger):
        set_up(callback, state, logger)
        steps.append({"step": int(state.timestamp.batch) + 1, "began": totals()})
        torch.cuda.reset_peak_memory_stats()

    def after_backward(callback, state, logger):
        steps[-1]["computed"] = totals()
        if str(steps[-1]["step"]) == os.environ.get("STUCK_AT"):
            variable("is_stuck").value = 1
            os.kill(os.getpid(), signal.SIGTERM)

    def batch_end(callback, state, logger):
        steps[-1]["optimizer_matrix_calls"] = since(steps[-1].pop("computed"))["matrix_calls"]
        steps[-1]["peak_bytes"] = torch.cuda.max_memory_allocated()

    StepSetup.batch_start, StepSetup.after_backward, StepSetup.batch_end = batch_start, after_backward, batch_end


def run(arguments):
    torch._dynamo.reset()
    steps.clear()
    before = totals()
    run_rank(arguments[1:]) if arguments[0] == "train" else main(arguments)
    marks = [before, *(step.pop("began") for step in steps), totals()]
    start, *spans = ({name: later[name] - mark[name] for name in mark} for mark, later in itertools.pairwise(marks))
    launched = [name for name in NOTABLE_KERNELS if DRIVER.mock_has_launched(name.encode())]
    return {
        "start": start,
        "steps": [step | span for step, span in zip(steps, spans, strict=True)],
        "launched": launched,
    }


if __name__ == "__main__":
    count_steps()
    waive_values()
    report = {name: run(arguments) for name, arguments in json.loads(sys.argv[1]).items()}
    Path("counts.json").write_text(json.dumps(report, indent=1))
