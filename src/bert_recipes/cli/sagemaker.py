"""`bert-recipes sagemaker train`, inside the container, and `bert-recipes sagemaker submit`, outside it."""

import contextlib
import io
import json
import os
import re
import signal
import sys
import tempfile
import traceback
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from bert_recipes.cli import plan, train
from bert_recipes.cli.messages import Parser, count, user_errors
from bert_recipes.config.load import load_recipe
from bert_recipes.config.resolve import check_batches_divide
from bert_recipes.console import notice
from bert_recipes.durable import set_mirror
from bert_recipes.errors import UserError, first_line
from bert_recipes.sagemaker.contract import join_hosts, ml_root, recipe_and_overrides
from bert_recipes.sagemaker.environment import named_variables, without_values
from bert_recipes.sagemaker.instances import gpus_of, only_stack_for
from bert_recipes.sagemaker.sync import CheckpointSync
from bert_recipes.supervision.endings import STOP_SIGNALS, Ending
from bert_recipes.supervision.launcher import Node, supervise

_PORT = 29500


def _exit_on_signals() -> None:
    """As a container's first process, this one would otherwise not hear them."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: sys.exit(128 + number))


def _run_job(root: Path, scratch: Path) -> Ending | None:
    _exit_on_signals()
    name, settings = recipe_and_overrides(root, scratch)
    overrides = [f"{key}={value}" for key, value in settings.items()]
    with contextlib.redirect_stderr(io.StringIO()):  # The ranks print the notices.
        recipe = load_recipe(name, overrides)
    if recipe.algorithms.alibi or recipe.algorithms.gated_linear_units:
        raise UserError("A BERT with algorithms.alibi or gated_linear_units cannot be exported. Use mosaic_bert.")
    hosts, place, address = join_hosts(root)
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or train.gpus_for(recipe) or 1)
    node = Node(ranks, hosts * ranks, place, address, int(os.environ.get("MASTER_PORT", _PORT)) if hosts > 1 else None)
    check_batches_divide(recipe, node.world_size)
    set_mirror(CheckpointSync())
    command = [sys.executable, "-m", __name__, name, *overrides]
    ending, folder = supervise(command, node, float(recipe.grace_period.value), train.write_failure)
    _exit_on_signals()
    if ending is None and place == 0:
        from bert_recipes.inference.export import export

        export(str(folder), root / "model", overwrite=True)
    return ending


def run_job() -> None:
    root = ml_root()
    failure = root / "output/failure"

    def fail(cause: str, details: str = "") -> None:
        """Only the first 1,024 characters reach the user, so the cause comes before any traceback."""
        with contextlib.suppress(OSError):
            failure.parent.mkdir(parents=True, exist_ok=True)
            failure.write_text(f"{cause}\n{details}".rstrip() + "\n", "utf-8", "backslashreplace")

    try:
        failure.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            ending = _run_job(root, Path(scratch))
    except UserError as error:
        fail(str(error))
        raise
    except Exception as error:
        fail(f"{type(error).__name__}: {first_line(error)}", traceback.format_exc())
        raise
    if ending:
        if not ending.is_stop:
            fail(f"{ending.message} (rank {ending.rank})", f"{ending.aftermath}\n{ending.trace}")
        raise SystemExit(ending.status)


def _channels(args: Namespace) -> dict[str, str]:
    channels = {"data": args.data} if args.data else {}
    for text in args.channel:
        name, _, channels[name] = text.partition("=")
    for what, uri in {**channels, "--output": args.output}.items():
        if not re.match(r"s3://[^/]", uri) or not re.fullmatch(r"[\w-]+", what):
            raise UserError(f"{what} must be an s3:// address, and is '{uri}'. A --channel is NAME=s3://BUCKET/PATH.")
    return channels


def _submit(args: Namespace) -> None:
    known = gpus_of(args.instance_type)
    args.gpu = args.gpu or (known[0] if known and not args.gpu_memory else None)
    gpu, gpus = plan.chosen_gpu(args), args.gpus or (known and known[1] * args.instance_count)
    if not gpu or not gpus:
        raise UserError(f"The GPUs of {args.instance_type} are not in the table. Describe them with --gpu and --gpus.")
    channels, variables = _channels(args), named_variables(args.env)
    if stack := only_stack_for(args.instance_type):
        notice(f"The GPUs of {args.instance_type} need an --image that was built with --build-arg STACK={stack}.")

    from bert_recipes.sagemaker.request import Order, build_request
    from bert_recipes.sagemaker.submission import send

    places = (channels, args.output, args.image, args.role, args.instance_type, args.instance_count)
    order = Order(args.recipe, args.overrides, *places, gpu, gpus, args.max_hours, variables)
    with contextlib.redirect_stdout(sys.stderr):
        request, found, uploads = build_request(order)
        print(plan.as_text(found))
    print(json.dumps(without_values(request), indent=2) if args.dry_run else f"Submitted {send(request, uploads)}")


def _submit_parser(prog: str) -> Parser:
    parser = Parser(prog=prog, description="Plan a run, and submit it as a managed spot job.")
    add = parser.add_argument
    add("recipe", help="a YAML file, or the name of a shipped recipe")
    add("overrides", nargs="*", default=[], metavar="key=value")
    add("--image", required=True, help="this project's image, in ECR")
    add("--role", required=True, help="the ARN of the job's IAM role")
    add("--output", required=True, help="an s3:// folder for checkpoints and the model; the same one resumes")
    add("--data", help="an s3:// folder with the corpus, or with train.* and dev.* files")
    add("--channel", action="append", default=[], metavar="NAME=URI", help="another, such as model=s3://...")
    add("--instance_type", required=True, help="such as ml.p4d.24xlarge")
    add("--instance_count", type=count, default=1)
    add("--max_hours", type=count, help="the default is a quarter over the slow end of the plan")
    add("--env", action="append", default=[], metavar="NAME[=VALUE]", help="a variable for the job; repeat it for more")
    add("--dry_run", action="store_true", help="print the request, and submit nothing")
    plan.add_gpu_flags(parser)
    return parser


def main(argv: Sequence[str], prog: str) -> None:
    parser = Parser(prog=prog, description="Train inside a SageMaker container, or submit such a job.")
    parser.add_argument("action", choices=["train", "submit"], help="train reads $BERT_RECIPES_ML_ROOT, else /opt/ml")
    with user_errors():
        if parser.parse_args(argv[:1] if argv[:1] == ["submit"] else argv).action == "train":
            return run_job()
        _submit(_submit_parser(f"{prog} submit").parse_intermixed_args(argv[1:]))


if __name__ == "__main__":  # One rank of a job. The disk must also hold the export and SageMaker's archive of it.
    set_mirror(CheckpointSync())
    train.run_rank(copies_to_export=2)
