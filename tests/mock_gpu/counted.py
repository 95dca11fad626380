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
import transformers
from torch._dynamo.utils import counters

from bert_recipes.cli.main import main
from bert_recipes.cli.train import run_rank
from bert_recipes.doctor import checks
from bert_recipes.model import backends
from bert_recipes.training.callbacks.step_setup import StepSetup

DRIVER = ctypes.CDLL(None)
NOTABLE_KERNELS = ("fmha_cutlassB_f16_aligned_64x64_k64", "fmha_cutlassB_f16_aligned_128x64_k128", "SoftMaxBackward")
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


def waive_values():
    """No kernel computes anything, so a check of values would fail, and Composer would miss an epoch's end."""
    backends.relative_error = lambda *arguments, **options: 0.0
    checks.sum_over_ranks = lambda backend, ranks: 0.0  # The mock has no NCCL.
    checks._has_learned = lambda losses: len(losses) >= 3
    # ModernBERT's sparse head would read the number of masked tokens back from the device.
    build = transformers.ModernBertForMaskedLM.__init__
    transformers.ModernBertForMaskedLM.__init__ = lambda model, config: (
        config.update({"sparse_prediction": False}) or build(model, config)
    )
    add = torch.Tensor.__iadd__

    def add_to_flag(tensor, other):
        is_flag = tensor.is_cuda and tensor.dtype == torch.uint8
        return tensor.copy_(tensor.cpu() + other) if is_flag else add(tensor, other)

    torch.Tensor.__iadd__ = add_to_flag

    def step_despite_overflow(scaler, optimizer, state, *arguments, **options):
        """The scaler's flag holds whatever was in that memory before. Reading it still counts as a synchronisation."""
        for flag in state["found_inf_per_device"].values():
            flag.item()
        return optimizer.step(*arguments, **options)

    torch.amp.GradScaler._maybe_opt_step = step_despite_overflow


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
