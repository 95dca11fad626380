"""The commands that examine this machine: `doctor` and `benchmark`.

`doctor` and the step benchmark need only torch and transformers.
"""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bert_recipes.api.options import open_dataset, path_text
from bert_recipes.api.signatures import Device, PathLike, PathLikes, command
from bert_recipes.benchmarks import MODELS, Case, ModelName, Row
from bert_recipes.errors import UserError
from bert_recipes.paths import check_corpus, check_model, check_tokenizer


class _Benchmark(NamedTuple):
    default_rounds: int
    flags: tuple[str, ...]  # The flags that apply to it. The first is required: for `step` none, for `finetune` all.


_CPU_CASES = ("4x256,128,32", "4x256,512,8", "12x768,128,16", "12x768,512,4")
_GPU_CASES = ("12x768,128,128", "12x768,512,32")
_PLAN_CASES = ("2x128,128,32", "2x128,512,8", "4x256,128,32", "4x256,512,8")
_BENCHMARKS = {
    "step": _Benchmark(5, ("cases", "full_rows", "models", "device", "precision")),
    "trainer": _Benchmark(20, ("corpus",)),
    "loader": _Benchmark(5, ("corpus",)),
    "resume": _Benchmark(9, ("corpus",)),
    "open": _Benchmark(5, ("tokenizer",)),
    "plan": _Benchmark(12, ("corpus", "cases")),
    "convert": _Benchmark(3, ("dataset", "tokenizer")),
    "finetune": _Benchmark(2, ("source", "train_file", "eval_file")),
}


@command
def doctor(*, device: Device | None = None, on_check: Callable[[Row], None] | None = None) -> dict[str, Any]:
    """Checks this machine's card, driver and kernels, and times a step.

    It takes real steps, and times them beside stock BERT and ModernBERT. The exit status is 1 if a check fails.

    Args:
        device: The default is a GPU if there is one.
        on_check: Gets each check's `name`, `status` and `detail` as soon as it has ended.

    Returns:
        The report, as `--json` prints it. A failed check raises nothing, and makes its `ok` false.
    """
    from bert_recipes.benchmarks.doctor import examine

    return examine(device, on_check or (lambda check: None))


@command
def benchmark(
    what: Literal["step", "trainer", "loader", "resume", "open", "plan", "convert", "finetune"] = "step",
    *,
    rounds: int | None = None,
    cases: Sequence[str] | None = None,
    full_rows: bool = False,
    models: Sequence[ModelName] | None = None,
    device: Device | None = None,
    precision: Literal["auto", "fp32", "amp_bf16", "amp_fp16"] | None = None,
    corpus: PathLike | None = None,
    dataset: PathLikes | None = None,
    tokenizer: PathLike | None = None,
    source: PathLike | None = None,
    train_file: PathLike | None = None,
    eval_file: PathLike | None = None,
) -> dict[str, Any]:
    """Measures the speed of a step, or of what surrounds it, on this machine.

    Peers take turns within one run.

    Args:
        what: The step, the trainer, the loader, a resume, opening a corpus, the estimates of plan, conversion, or
            fine-tuning beside the Trainer of transformers.
        rounds: The timed turns of each peer. For finetune, they are epochs.
        cases: For step and plan: each is LAYERSxWIDTH,LENGTH,BATCH, such as {_CPU_CASES[0]}.
        full_rows: For step: only rows with no padding, and not C4's lengths too.
        models: For step. The default is all of them.
        device: For step. The default is a GPU if there is one.
        precision: For step: that of all peers. The default is auto.
        corpus: For trainer, loader, resume and plan: a folder of shards.
        dataset: For convert: text files or folders.
        tokenizer: For open and convert. For convert, the default is bert-base-uncased.
        source: For finetune: a hub id or a folder of a stock model.
        train_file: For finetune: labelled texts.
        eval_file: For finetune: those that both models are scored on.

    Returns:
        The `hardware` and the `results`, as `--json` prints them.
    """
    _check_flags(what, locals())
    rounds = rounds or _BENCHMARKS[what].default_rounds
    sizes = [*map(_case, cases or ())]
    if what == "step":
        return _benchmark_step(sizes, full_rows, [*dict.fromkeys(models or MODELS)], device, precision, rounds)

    from bert_recipes.options import DEFAULT_TOKENIZER

    if source:
        check_model(os.fspath(source))
    check_tokenizer(path_text(tokenizer))
    if corpus:
        check_corpus(os.fspath(corpus))
    text = open_dataset(dataset, {}, Path(tempfile.gettempdir())) if dataset else None

    from bert_recipes.benchmarks import pipeline, step
    from bert_recipes.training.hardware.cards import usable_device

    if text:
        rows = pipeline.measure_conversion(text, path_text(tokenizer) or DEFAULT_TOKENIZER, rounds)
    elif what == "finetune":
        from bert_recipes.benchmarks.finetuning import measure_finetuning

        rows = measure_finetuning(str(source), str(train_file), str(eval_file), rounds)
    elif what == "open":
        rows = pipeline.measure_opening(str(tokenizer), rounds)
    elif what == "plan":
        rows = [pipeline.measure_plan(str(corpus), case, rounds) for case in sizes or map(_case, _PLAN_CASES)]
    else:
        measures = {"trainer": pipeline.measure_trainer, "loader": pipeline.measure_loader}
        rows = measures.get(what, pipeline.measure_resume)(str(corpus), rounds)
    return {"hardware": step.describe_machine(usable_device("cpu")), "results": rows}


def _check_flags(what: str, flags: dict[str, Any]) -> None:
    applicable = _BENCHMARKS[what].flags
    others = [flag for other in _BENCHMARKS.values() for flag in other.flags if flag not in applicable]
    if flag := next((flag for flag in others if flags[flag]), None):
        raise UserError(f"--{flag} has no effect on the {what} benchmark. Leave it out.")
    for flag in {"step": (), "finetune": applicable}.get(what, applicable[:1]):
        if not flags[flag]:
            raise UserError(f"The {what} benchmark needs --{flag}.")
    if flags["rounds"] is not None and flags["rounds"] < 1:
        raise UserError("--rounds must be at least 1.")


def _case(text: str) -> Case:
    """Parses a case such as `4x256,128,32`."""
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*),([1-9]\d*),([1-9]\d*)", text)
    if not match or int(match[2]) % 64:
        raise UserError(f"'{text}' is not a case. Write it like {_CPU_CASES[0]}, with a width that 64 divides.")
    return Case(int(match[1]), int(match[2]), int(match[3]), int(match[4]))


def _benchmark_step(
    cases: list[Case], full_rows: bool, models: list[str], wanted_device: str | None, precision: str | None, rounds: int
) -> dict[str, Any]:
    from bert_recipes.benchmarks import step
    from bert_recipes.training.hardware.cards import precisions_of, usable_device

    device = usable_device(wanted_device)
    if precision not in (None, "auto", *precisions_of(device)):
        raise UserError(f"This device has no {precision}. Pass --precision auto.")
    rows = []
    for case in cases or map(_case, _GPU_CASES if device.type == "cuda" else _CPU_CASES):
        for full in (True,) if full_rows else (False, True):
            rows += step.measure(replace(case, full_rows=full), device, rounds, precision or "auto", models)
    return {"hardware": step.describe_machine(device), "results": rows}
