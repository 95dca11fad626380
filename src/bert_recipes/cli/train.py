"""`main.py`, which is one rank of a run, and `bert-recipes train`, which starts the ranks."""

import contextlib
import io
import os
import sys
import textwrap
from collections.abc import Sequence

from bert_recipes.cli.messages import Parser, user_errors
from bert_recipes.config.files import shipped_recipes
from bert_recipes.config.load import load_recipe
from bert_recipes.config.parsing import all_keys
from bert_recipes.config.resolve import check_batches_divide
from bert_recipes.config.schema import Recipe


def _parser(prog: str | None) -> Parser:
    keys = ", ".join(key for key in all_keys(Recipe) if "." not in key)
    lists = {"shipped recipes": ", ".join(shipped_recipes()), "top-level keys": keys}
    wrap = textwrap.TextWrapper(100, "  ", "  ", break_on_hyphens=False).fill
    epilog = "\n\n".join(f"{title}:\n{wrap(text)}" for title, text in lists.items())
    parser = Parser(prog=prog, description="Pre-train an encoder. The same command resumes the run.", epilog=epilog)
    parser.add_argument("recipe", help="a YAML file, or the name of a shipped recipe")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as optimizer.lr=1e-4")
    return parser


def _train(recipe: Recipe) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Loader workers are forked, and are the parallelism.
    from bert_recipes.training.run import train

    train(recipe)


def run_rank(argv: Sequence[str] | None = None) -> None:
    with user_errors():
        # What argparse takes for a flag is left to `load_recipe`, which explains how overrides are written.
        args, flags = _parser(None).parse_known_args(argv)
        recipe = load_recipe(args.recipe, [*flags, *args.overrides])
        check_batches_divide(recipe, int(os.environ.get("WORLD_SIZE", "1")))
        _train(recipe)


def launch(argv: Sequence[str], prog: str) -> None:
    parser = _parser(prog)
    parser.add_argument("-n", "--nproc", type=int, help="ranks on this machine (default: one per GPU, or one)")
    with user_errors():
        args, rest = parser.parse_known_args(argv)
        overrides = [*rest, *args.overrides] if any(r.startswith("-") for r in rest) else [*args.overrides, *rest]
        if args.nproc is not None and args.nproc < 1:
            parser.error("--nproc must be at least 1")
        with contextlib.redirect_stderr(io.StringIO()):  # The ranks print the notices.
            recipe = load_recipe(args.recipe, overrides)
        ranks = args.nproc or int(os.environ.get("LOCAL_WORLD_SIZE", "0")) or _gpus(recipe) or 1
        world = max(ranks, int(os.environ.get("WORLD_SIZE", "1")))
        check_batches_divide(recipe, world)
    if world == 1:
        run_rank([args.recipe, *overrides])
    else:
        launcher = [sys.executable, "-m", "composer", "-n", str(ranks), "-m", __name__]
        os.execv(sys.executable, [*launcher, args.recipe, *overrides])


def _gpus(recipe: Recipe) -> int:
    import torch

    return 0 if recipe.device == "cpu" else torch.cuda.device_count()


if __name__ == "__main__":
    run_rank()
