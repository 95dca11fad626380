"""`main.py`, which is one rank of a run, and `bert-recipes train`, which starts the ranks."""

import gc
import os
import sys
import textwrap
from argparse import Namespace
from collections.abc import Sequence

from bert_recipes.cli.messages import Parser, user_errors
from bert_recipes.config.files import shipped_recipes
from bert_recipes.config.load import load_recipe
from bert_recipes.config.parsing import all_keys
from bert_recipes.config.resolve import check_batches_divide
from bert_recipes.config.schema import LabelledRecipe, PretrainingRecipe, Recipe
from bert_recipes.console import held_notices
from bert_recipes.errors import UserError
from bert_recipes.supervision.endings import FAILURE_FILE
from bert_recipes.supervision.launcher import Node, supervise
from bert_recipes.supervision.watch import Watch


def _parser(prog: str | None) -> Parser:
    shared, *own = (
        [key for key in all_keys(kind) if "." not in key] for kind in (Recipe, PretrainingRecipe, LabelledRecipe)
    )
    lists = {"shipped recipes": ", ".join(shipped_recipes()), "top-level keys": ", ".join(shared)}
    for title, keys in zip(("for pre-training", "for fine-tuning"), own, strict=True):
        lists[title] = ", ".join(key for key in keys if key not in shared)
    wrap = textwrap.TextWrapper(100, "  ", "  ", break_on_hyphens=False).fill
    epilog = "\n\n".join(f"{title}:\n{wrap(text)}" for title, text in lists.items())
    parser = Parser(prog=prog, description="Pre-train or fine-tune. The same command resumes the run.", epilog=epilog)
    parser.add_argument("recipe", help="a YAML file, or the name of a shipped recipe")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as optimizer.lr=1e-4")
    return parser


def run_rank(argv: Sequence[str] | None = None, copies_to_export: int = 0) -> None:
    with user_errors():
        # What argparse takes for a flag is left to `load_recipe`, which explains how overrides are written.
        args, flags = _parser(None).parse_known_args(argv)
        recipe = load_recipe(args.recipe, [*flags, *args.overrides])
        check_batches_divide(recipe, int(os.environ.get("WORLD_SIZE", "1")))
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Loader workers are forked, and are the parallelism.
    with Watch(float(recipe.grace_period.value)) as watch:
        gc.disable()  # Collecting is a ninth of this import's time, and finds nothing.
        from bert_recipes.tasks.catalog import build_task
        from bert_recipes.training.run import train

        gc.enable()
        watch.take_signals()
        train(build_task(recipe), watch, copies_to_export)


def launch(argv: Sequence[str], prog: str) -> None:
    parser = _parser(prog)

    def add(variable: str, *flags: str, kind: type = int, what: str) -> None:
        default = os.environ.get(variable) or None
        parser.add_argument(*flags, type=kind, default=default, help=f"{what} (or ${variable})")

    add("LOCAL_WORLD_SIZE", "-n", "--nproc", what="ranks on this machine; by default one per GPU, or one")
    add("WORLD_SIZE", "--world_size", what="on several machines: the ranks on all of them")
    add("NODE_RANK", "--node_rank", what="on several machines: this one's number, from 0")
    add("MASTER_ADDR", "--master_addr", kind=str, what="on several machines: the address of number 0")
    add("MASTER_PORT", "--master_port", what="on several machines: a free port there")
    with user_errors():
        args, rest = parser.parse_known_args(argv)
        overrides = [*rest, *args.overrides] if any(r.startswith("-") for r in rest) else [*args.overrides, *rest]
        if args.nproc is not None and args.nproc < 1:
            parser.error("--nproc must be at least 1")
        with held_notices():  # The ranks print the notices.
            recipe = load_recipe(args.recipe, overrides)
        node = _node(args, args.nproc or gpus_for(recipe) or 1)
        check_batches_divide(recipe, node.world_size)
    command = [sys.executable, "-m", __name__, args.recipe, *overrides]
    if ending := supervise(command, node, float(recipe.grace_period.value), write_failure)[0]:
        raise SystemExit(ending.status)


def _node(args: Namespace, ranks: int) -> Node:
    nodes, rest = divmod(ranks if args.world_size is None else args.world_size, ranks)
    if rest or nodes < 1:
        raise UserError(f"--world_size is {args.world_size}, but must be a multiple of this machine's {ranks} ranks.")
    if nodes > 1 and (missing := [f for f in ("node_rank", "master_addr", "master_port") if vars(args)[f] is None]):
        raise UserError(f"A run on {nodes} machines needs --{' and --'.join(missing)}.")
    if not 0 <= (args.node_rank or 0) < nodes:
        raise UserError(f"--node_rank is {args.node_rank}, but --world_size makes {nodes} machine(s), counted from 0.")
    return Node(ranks, nodes * ranks, args.node_rank or 0, args.master_addr or Node.master_addr, args.master_port)


def gpus_for(recipe: Recipe) -> int:
    if recipe.device in ("cpu", "tpu"):
        return 0
    import torch

    return torch.cuda.device_count()


def write_failure(location: str, text: str) -> None:
    from bert_recipes.checkpoints.folder import RunFolder

    RunFolder(location).write_text(FAILURE_FILE, text)


if __name__ == "__main__":
    run_rank()
