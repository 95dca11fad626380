"""Implements `bert-recipes serve`, which answers prediction requests over HTTP."""

import contextlib
import socket
from collections.abc import Sequence

from bert_recipes.cli.export import SOURCES
from bert_recipes.cli.messages import Parser, count, user_errors
from bert_recipes.cli.predict import add_model_flags, load_predictor
from bert_recipes.console import say
from bert_recipes.errors import UserError, first_line
from bert_recipes.sagemaker.hosting import OWN_FLAGS


def _check_hosted_gpu(wanted: str | None) -> None:
    """Checks the GPU, and adds advice for SageMaker to the error, since no driver can be installed there."""
    from bert_recipes.training.hardware.cards import usable_device

    try:
        usable_device(wanted)
    except UserError as error:
        raise UserError(
            f"{error} On SageMaker, the endpoint's InferenceAmiVersion or the transform job's TransformAmiVersion "
            f"chooses the driver, and flags go in the variable {OWN_FLAGS}. See docs/cloud.md."
        ) from None


def main(argv: Sequence[str], prog: str, is_hosted: bool = False) -> None:
    parser = Parser(prog=prog, description="Answer /ping and /invocations over HTTP. There is no authentication.")
    add = parser.add_argument
    add("checkpoint", metavar="model", help=SOURCES)
    add("--host", default="127.0.0.1", help="the default is this machine alone")
    add("--port", type=int, default=8080, help="0 takes a free one")
    add("--max_body_bytes", type=count, default=1_000_000)
    add("--max_batch", type=count, default=64, help="inputs in a request")
    add("--max_waiting", type=count, default=64, help="requests")
    add("--max_answer_bytes", type=count, help="the default is ten times --max_body_bytes, and at least 10 MB")
    add("--upload_timeout", type=count, default=20, help="seconds for a request's headers, and again for its body")
    add_model_flags(parser)
    with user_errors():
        args = parser.parse_args(argv)
        if is_hosted:
            _check_hosted_gpu(args.device)
        predictor = load_predictor(args)
        is_v6 = ":" in args.host
        try:
            listener = socket.create_server((args.host, args.port), family=socket.AF_INET6 if is_v6 else socket.AF_INET)
        except (OSError, OverflowError) as error:
            raise UserError(
                f"{args.host}:{args.port} cannot be served: {first_line(error)}. Try another --port."
            ) from None

    from bert_recipes.inference.server import Limits, build_app, build_server

    answer_bytes = args.max_answer_bytes or max(10 * args.max_body_bytes, Limits.answer_bytes)
    app = build_app(
        predictor, Limits(args.max_body_bytes, args.max_batch, args.max_waiting, answer_bytes, args.upload_timeout)
    )
    host = f"[{args.host}]" if is_v6 else args.host
    address = f"http://{host}:{listener.getsockname()[1]}"
    limits = f"for up to {args.max_batch} inputs and {args.max_body_bytes:,} bytes"
    say(f"Serving {predictor.task} at {address}, {limits}, on {predictor.device}")
    with listener, contextlib.suppress(KeyboardInterrupt):
        build_server(app, args.upload_timeout, log_level="warning").run([listener])
