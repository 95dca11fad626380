"""`bert-recipes plan`."""

import contextlib
import dataclasses
import json
import math
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Sequence
from typing import Any

from bert_recipes.cli.messages import Parser, count, user_errors
from bert_recipes.config.load import load_recipe
from bert_recipes.config.resolve import check_batches_divide
from bert_recipes.config.schema import Recipe
from bert_recipes.console import amount, notice
from bert_recipes.errors import UserError, suggest
from bert_recipes.training.hardware.gpus import GPUS, Gpu, gpu_key


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"'{text}' is not a number above 0")


def add_gpu_flags(parser: Parser) -> None:
    parser.add_argument("--gpu", help=f"one of {', '.join(GPUS)}")
    parser.add_argument("--gpu_memory", type=_positive, metavar="GIB", help="for another GPU")
    parser.add_argument("--gpu_tflops", type=_positive, help="for another GPU: its dense bf16 peak")
    parser.add_argument("--gpus", type=count, help="how many, on all machines; the default is 1")


def chosen_gpu(args: Namespace) -> Gpu | None:
    if args.gpu is None:
        if bool(args.gpu_memory) != bool(args.gpu_tflops):
            raise UserError("Give both --gpu_memory and --gpu_tflops, or name a --gpu.")
        return Gpu(args.gpu_memory, args.gpu_tflops, args.gpu_tflops / 2) if args.gpu_memory else None
    if (gpu := GPUS.get(gpu_key(args.gpu))) is None:
        raise UserError(
            f"There is no GPU '{args.gpu}' in the table. {suggest(args.gpu, GPUS, 'names')} "
            "For another, give --gpu_memory and --gpu_tflops."
        )
    return dataclasses.replace(gpu, gib=args.gpu_memory or gpu.gib, tflops=args.gpu_tflops or gpu.tflops)


def _span(hours: dict[str, float]) -> str:
    units = (("days", 1 / 24), ("hours", 1), ("minutes", 60), ("seconds", 3600))
    unit, factor = next((unit for unit in units if hours["low"] * unit[1] >= 2), units[-1])
    return f"{hours['low'] * factor:,.1f} to {hours['high'] * factor:,.1f} {unit}"


def _advice(chosen: dict[str, Any]) -> list[str]:
    wanted, own = chosen["vocab_size"], chosen["corpus_vocab_size"]
    vocabulary = f"A vocabulary of {wanted:,} suits it."
    if own and not wanted / 1.5 <= own <= wanted * 1.5:
        vocabulary += f" The corpus has {own:,}: run `bert-recipes tokenizer --vocab_size {wanted}`, and convert again."
    summary = f"Recommended: {chosen['recipe']} for {chosen['max_duration']}, with a dropout of {chosen['dropout']:g}."
    return [summary, vocabulary, "", f"  {chosen['command']}"]


def as_text(found: dict[str, Any]) -> str:
    disk, cost = ", ".join(f"{name} {amount(size)}" for name, size in found["disk"].items()), found["cost"]
    rows = {
        "parameters": f"{found['parameters']:,}",
        "steps": f"{found['steps']:,}",
        "real tokens": f"about {found['tokens']:,}",
        "passes": "unknown without the data" if found["passes"] is None else f"{found['passes']:,.4g}",
        "microbatch": f"{found['microbatch_size']} ({found['largest_microbatch_size']} of a rank's batch would fit)",
        "accumulation": f"{found['accumulation_steps']} microbatch(es) a step, on each of {found['ranks']} rank(s)",
        "peak memory": f"about {found['peak_memory_bytes'] / 2**30:.1f} GiB a rank, in {found['precision']}",
        "checkpoint": f"about {amount(found['checkpoint_bytes'])}",
        "disk to rent": f"about {amount(found['disk_bytes'])} ({disk})",
        "time": _span(found["hours"]),
        "cost": f"{cost['low']:,.2f} to {cost['high']:,.2f}" if cost else "give --price",
    }
    table = [f"  {name:<14}{value}" for name, value in rows.items()]
    assumptions = [f"  - {text}" for text in found["assumptions"]]
    advice = _advice(found["recommendation"]) if "recommendation" in found else []
    return "\n".join([*advice, "", "Estimates:", *table, "", "They assume:", *assumptions])


def _named_recipe(args: Namespace) -> Recipe:
    if not args.recipe:
        raise UserError("Name a recipe, or give --hours or --budget to have one recommended.")
    return load_recipe(args.recipe, args.overrides)


def _recipe_to_advise_on(args: Namespace) -> Recipe:
    """Leaves all the words in `args.overrides`, and returns the smallest of the recipes that are chosen from."""
    if args.hours and args.budget:
        raise UserError("--hours and --budget say the same thing in two ways. Keep one of them.")
    if args.budget and not args.price:
        raise UserError("--budget needs --price, which is that of one GPU for an hour.")
    if args.recipe and "=" in args.recipe:
        args.overrides = [args.recipe, *args.overrides]
    elif args.recipe:
        notice(f"The recommendation is one of the encoder recipes, so {args.recipe} is not used.")
    return load_recipe("encoder-tiny", args.overrides)


def main(argv: Sequence[str], prog: str) -> None:
    description = "Make a run's checks, and estimate what it takes. Without a GPU's name, for this machine."
    parser = Parser(prog=prog, description=description)
    parser.add_argument("recipe", nargs="?", help="a YAML file, or the name of a shipped recipe")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    add_gpu_flags(parser)
    parser.add_argument("--price", type=_positive, help="of one GPU for an hour")
    parser.add_argument("--hours", type=_positive, help="recommend a recipe for this much time, and data_local=CORPUS")
    parser.add_argument("--budget", type=_positive, metavar="DOLLARS", help="the same for this much money, at --price")
    parser.add_argument("--json", action="store_true", help="print JSON, and all else to stderr")
    with user_errors():
        args = parser.parse_intermixed_args(argv)
        is_advice = bool(args.hours or args.budget)
        recipe = _recipe_to_advise_on(args) if is_advice else _named_recipe(args)
        gpu = chosen_gpu(args)
        check_batches_divide(recipe, args.gpus or 1)

        from bert_recipes.planning.advice import recommend
        from bert_recipes.planning.estimate import estimate
        from bert_recipes.planning.speed import own_gpus

        ranks = args.gpus or 1
        if gpu is None and recipe.device != "cpu" and (own := own_gpus()):
            gpu, ranks = own[0], args.gpus or own[1]
        if args.gpus and gpu is None:
            raise UserError("--gpus needs a --gpu, since this run would be on a CPU.")
        with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
            if is_advice:
                hours = args.hours or args.budget / args.price / ranks
                found = recommend(args.overrides, hours, gpu, ranks, args.price)
            else:
                found = estimate(recipe, gpu, ranks, args.price)
        print(json.dumps(found, indent=2) if args.json else as_text(found))
