"""Runs the checks and then the benchmark, and reports as it goes."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from bert_recipes.benchmarks import MODELS, step
from bert_recipes.benchmarks.report import Row, machine
from bert_recipes.doctor.checks import Checks, Outcome
from bert_recipes.errors import UserError, first_line
from bert_recipes.model.backends import Workload
from bert_recipes.training.hardware.cards import ask_driver, usable_device
from bert_recipes.training.hardware.precision import DTYPES, automatic_precision

FORMAT_VERSION = 1
_ROUNDS = 3
_CPU_CASE = step.Case(4, 256, 128, 16)
_GPU_BATCHES = ((60, 256), (30, 128), (0, 32))  # From this many GiB on, stock BERT and its peers fit this batch.


def _case(device: torch.device) -> step.Case:
    if device.type == "cpu":
        return _CPU_CASE
    gib = torch.cuda.get_device_properties(device).total_memory / 2**30
    return step.Case(12, 768, 128, next(batch for least, batch in _GPU_BATCHES if gib >= least))


def _build(device: torch.device) -> Outcome:
    if device.type == "cpu":
        return "ok", f"torch {torch.__version__} on the CPU"
    cards, driver = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(device)}", ask_driver("driver_version")
    return "ok", f"{cards}, driver {driver or 'unknown'}, torch {torch.__version__} with CUDA {torch.version.cuda}"


def examine(wanted_device: str | None, show: Callable[[Row], None]) -> dict[str, Any]:
    """Each check is given to `show` as soon as it has ended."""
    report: dict[str, Any] = {"format_version": FORMAT_VERSION, "ok": True, "hardware": None, "precision": None}
    report |= {"checks": [], "results": []}

    def attempt(name: str, check: Callable[[], Outcome]) -> None:
        try:
            status, detail = check()
        except UserError as error:
            status, detail = "failed", str(error)
        except Exception as error:  # A broken card, driver or compiler fails in ways of its own.
            status, detail = "failed", f"{type(error).__name__}: {first_line(error)}"
        report["checks"].append({"name": name, "status": status, "detail": detail})
        report["ok"] &= status != "failed"
        show(report["checks"][-1])

    def speed() -> Outcome:
        if not report["ok"]:
            return "skipped", "the speed of wrong results means nothing"
        print("Timing MosaicBERT, stock BERT, ModernBERT and the recommended encoder.", file=sys.stderr)
        report["results"] = step.measure(case, device, _ROUNDS, "auto", MODELS)
        return (
            "ok",
            f"the encoder takes {report['results'][-1]['tokens_per_second']['median']:,.0f} real tokens a second",
        )

    attempt("card, driver and torch", lambda: _build(usable_device(wanted_device)))
    if not report["ok"]:
        return report
    device = usable_device(wanted_device)
    case, precision = _case(device), automatic_precision(device)[0]
    report["hardware"] = {**machine(device), "cuda": torch.version.cuda, "driver": ask_driver("driver_version")}
    report["precision"] = precision
    step.prepare_process(device)
    work = Workload(device, DTYPES[precision], case.width // step.HEAD_SIZE, step.HEAD_SIZE, 0.0)
    architectures = {"encoder": Checks(replace(work, has_alibi=False), step.ENCODER), "MosaicBERT": Checks(work)}
    for name, check in Checks(work).of_machine().items():
        attempt(name, check)
    for architecture, checks in architectures.items():
        for name, check in checks.of_model().items():
            attempt(f"{name} ({architecture})", check)
    attempt("speed", speed)
    return report
