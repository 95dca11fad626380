"""The flags of `serve` on SageMaker, which starts the image with no arguments and sets only variables."""

import os
import shlex
import sys

from bert_recipes.errors import UserError
from bert_recipes.sagemaker.contract import ml_root

OWN_FLAGS = "BERT_RECIPES_SERVE_FLAGS"
_DEFAULT_PAYLOAD_MB = 6
_MOST_CONCURRENT_TRANSFORMS = 100


def _batch_transform_flags() -> list[str]:
    """Batch Transform fills each request with as many lines as fit in its payload, and fails the job on a refusal."""
    text = os.environ.get("SAGEMAKER_MAX_PAYLOAD_IN_MB", str(_DEFAULT_PAYLOAD_MB))
    if not text.isdecimal():
        raise UserError(f"SAGEMAKER_MAX_PAYLOAD_IN_MB is '{text}'. Set it to a whole number of megabytes.")
    size = int(text) * 2**20 or sys.maxsize  # SageMaker's 0 stands for no limit.
    sizes = [f"--max_body_bytes={size}", f"--max_batch={size}", f"--max_answer_bytes={sys.maxsize}"]
    return [*sizes, f"--max_waiting={_MOST_CONCURRENT_TRANSFORMS}"]


def serve_arguments() -> list[str]:
    """The user's own flags come last, so they win."""
    host, port = os.environ.get("BERT_RECIPES_HOST", "0.0.0.0"), os.environ.get("SAGEMAKER_BIND_TO_PORT", "8080")
    arguments = [str(ml_root() / "model"), "--host", host, "--port", port]
    if os.environ.get("SAGEMAKER_BATCH", "").lower() == "true":
        arguments += _batch_transform_flags()
    try:
        return arguments + shlex.split(os.environ.get(OWN_FLAGS, ""))
    except ValueError as error:
        raise UserError(f"{OWN_FLAGS} cannot be read: {error}. Write it as you would write flags in a shell.") from None
