"""Implements `bert-recipes benchmark`. The step benchmark needs no Composer, so this module also runs by itself."""

import contextlib
import re
import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from bert_recipes.benchmarks import MODELS
from bert_recipes.cli.messages import Parser, user_errors
from bert_recipes.errors import UserError

if TYPE_CHECKING:
    import torch


class _Benchmark(NamedTuple):
    default_rounds: int
    flags: tuple[str, ...]  # The flags that apply to it. The first is required, except for `step`.


_CPU_CASES = ("4x256,128,32", "4x256,512,8", "12x768,128,16", "12x768,512,4")
_PLAN_CASES = ("2x128,128,32", "2x128,512,8", "4x256,128,32", "4x256,512,8")
_GPU_CASES = ("12x768,128,128", "12x768,512,32")
_BENCHMARKS = {
    "step": _Benchmark(5, ("cases", "full_rows", "models", "device", "precision")),
    "trainer": _Benchmark(20, ("corpus",)),
    "loader": _Benchmark(5, ("corpus",)),
    "resume": _Benchmark(9, ("corpus",)),
    "open": _Benchmark(5, ("tokenizer",)),
    "plan": _Benchmark(12, ("corpus", "cases")),
    "convert": _Benchmark(3, ("dataset", "tokenizer")),
}


def _parser(prog: str | None) -> Parser:
    parser = Parser(prog=prog, description="Measure this machine. Peers take turns within one run.")
    add = parser.add_argument
    add("what", nargs="?", choices=list(_BENCHMARKS), default="step", help="the default is step")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--rounds", type=int, help="timed turns of each peer")
    add(
        "--cases",
        nargs="+",
        metavar="LAYERSxWIDTH,LENGTH,BATCH",
        help=f"step and plan: for step, {' '.join(_CPU_CASES)}",
    )
    add("--full_rows", action="store_true", help="step: only rows with no padding, and not C4's lengths too")
    add("--models", nargs="+", choices=MODELS, help="step: the default is all of them")
    add("--device", choices=["cpu", "gpu"], help="step: the default is a GPU if there is one")
    add(
        "--precision", choices=["auto", "fp32", "amp_bf16", "amp_fp16"], help="step: for all peers; the default is auto"
    )
    add("--corpus", help="trainer, loader, resume and plan: a folder of shards")
    add("--dataset", nargs="+", help="convert: text files or folders")
    add("--tokenizer", help="open and convert: for convert, the default is bert-base-uncased")
    return parser


def _check(args: Namespace) -> None:
    own = _BENCHMARKS[args.what].flags
    others = [flag for benchmark in _BENCHMARKS.values() for flag in benchmark.flags if flag not in own]
    if flag := next((flag for flag in others if getattr(args, flag)), None):
        raise UserError(f"--{flag} has no effect on the {args.what} benchmark. Leave it out.")
    if args.what != "step" and not getattr(args, own[0]):
        raise UserError(f"The {args.what} benchmark needs --{own[0]}.")
    if args.rounds is not None and args.rounds < 1:
        raise UserError("--rounds must be at least 1.")


def _sizes(case: str) -> tuple[int, int, int, int]:
    """Returns the layers, width, sequence length and batch size of a case such as `4x256,128,32`."""
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*),([1-9]\d*),([1-9]\d*)", case)
    if not match or int(match[2]) % 64:
        raise UserError(f"'{case}' is not a case. Write it like {_CPU_CASES[0]}, with a width that 64 divides.")
    return int(match[1]), int(match[2]), int(match[3]), int(match[4])


def _measure(args: Namespace, device: "torch.device", rounds: int) -> list[dict[str, Any]]:
    if args.what == "step":
        from bert_recipes.benchmarks import step

        cases = [_sizes(case) for case in args.cases or (_GPU_CASES if device.type == "cuda" else _CPU_CASES)]
        settings = (device, rounds, args.precision or "auto", [*dict.fromkeys(args.models or MODELS)])
        fillings = (True,) if args.full_rows else (False, True)
        return [row for sizes in cases for full in fillings for row in step.measure(step.Case(*sizes, full), *settings)]

    if args.what == "plan":
        from bert_recipes.benchmarks.estimates import measure_plan

        cases = [_sizes(case) for case in args.cases or _PLAN_CASES]
        return [measure_plan(args.corpus, *sizes, rounds) for sizes in cases]

    if args.what == "open":
        from bert_recipes.benchmarks.opening import measure_opening

        return measure_opening(args.tokenizer, rounds)

    from bert_recipes.benchmarks import pipeline
    from bert_recipes.config.load import load_recipe
    from bert_recipes.config.schema import DEFAULT_TOKENIZER, PretrainingRecipe

    if args.what == "convert":
        return pipeline.measure_conversion(args.dataset, args.tokenizer or DEFAULT_TOKENIZER, rounds)
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"data_local={args.corpus}", *pipeline.trainer_overrides(rounds, folder)]
        workers = ["train_loader.num_workers=1"] if args.what == "loader" else []
        recipe = load_recipe("mosaic-bert-small", [*overrides, *workers])
        assert isinstance(recipe, PretrainingRecipe)
        if args.what == "trainer":
            return pipeline.measure_trainer(recipe)
        if args.what == "loader":
            return pipeline.measure_loader(recipe, rounds)
        return pipeline.measure_resume(recipe, rounds)


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    with user_errors():
        args = _parser(prog).parse_args(argv)
        _check(args)

        from bert_recipes.benchmarks.report import print_report
        from bert_recipes.training.hardware.cards import usable_device
        from bert_recipes.training.hardware.precision import precisions_of

        device = usable_device(args.device if args.what == "step" else "cpu")
        if args.precision not in (None, "auto", *precisions_of(device)):
            raise UserError(f"This device has no {args.precision}. Pass --precision auto.")
        with contextlib.redirect_stdout(sys.stderr):  # Only the report goes to stdout.
            rows = _measure(args, device, args.rounds or _BENCHMARKS[args.what].default_rounds)
        print_report(rows, device, args.json)


if __name__ == "__main__":
    main()
