"""The commands for SageMaker: `sagemaker submit` outside the container, and `sagemaker train` inside it."""

import contextlib
import os
import re
import signal
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bert_recipes.api.options import as_overrides, chosen_gpu
from bert_recipes.api.outcomes import RankFailed, Run, Stopped
from bert_recipes.api.signatures import Count, PathLike, Positive, command
from bert_recipes.console import held_notices, notice
from bert_recipes.errors import UserError, first_line

_PORT = 29500


@command
def sagemaker_submit(
    recipe: PathLike,
    /,
    *overrides: str,
    image: str,
    role: str,
    output: str,
    instance_type: str,
    instance_count: Count = 1,
    data: str | None = None,
    channel: Sequence[str] = (),
    max_hours: Count | None = None,
    env: Sequence[str] = (),
    dry_run: bool = False,
    gpu: str | None = None,
    gpu_memory: Positive | None = None,
    gpu_tflops: Positive | None = None,
    gpus: Count | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Plans a run, and submits it as a managed spot job.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        overrides: Recipe keys, such as max_duration=2h.
        image: This project's image, in ECR.
        role: The ARN of the job's IAM role.
        output: An s3:// folder for checkpoints and the model. The same one resumes the run.
        instance_type: Such as ml.p4d.24xlarge.
        instance_count: The number of instances.
        data: An s3:// folder with the corpus, or with train.* and dev.* files.
        channel: Another input, such as model=s3://BUCKET/PATH. Repeat it for more.
        max_hours: The default is a quarter over the slow end of the plan.
        env: A variable for the job. Without a value, it has this shell's. Repeat it for more.
        dry_run: Make the request, and submit nothing.
        gpu: For an instance type that is not known: its GPU, named as for `plan`.
        gpu_memory: Or that GPU's memory in GiB.
        gpu_tflops: With --gpu_memory: its dense bf16 peak.
        gpus: For an instance type that is not known: the GPUs of all instances.
        keys: Recipe keys, as for `train`.

    Returns:
        The `plan`, the `request` with its variables' values hidden, and the job's `arn`, which is None in a dry run.
    """
    from bert_recipes.sagemaker import submission

    known = submission.gpus_of(instance_type)
    card = chosen_gpu(gpu or (known[0] if known and not gpu_memory else None), gpu_memory, gpu_tflops)
    gpus = gpus or (known[1] * instance_count if known else None)
    if not card or not gpus:
        raise UserError(f"The GPUs of {instance_type} are not in the table. Describe them with --gpu and --gpus.")
    channels, variables = _channels(data, channel, output), submission.named_variables(env)
    if stack := submission.only_stack_for(instance_type):
        notice(f"The GPUs of {instance_type} need an --image that was built with --build-arg STACK={stack}.")
    job = submission.Job(
        recipe=os.fspath(recipe),
        overrides=[*overrides, *as_overrides(keys)],
        channels=channels,
        output=output,
        image=image,
        role=role,
        instance_type=instance_type,
        instances=instance_count,
        gpu=card,
        gpus=gpus,
        max_hours=max_hours,
        environment=variables,
    )
    request, plan, uploads = submission.build_request(job)
    arn = None if dry_run else submission.send(request, uploads)
    return {"plan": plan, "request": submission.without_values(request), "arn": arn}


def _channels(data: str | None, others: Sequence[str], output: str) -> dict[str, str]:
    """Returns each channel's address by its name."""
    channels = {"data": data} if data else {}
    for text in others:
        name, _, channels[name] = text.partition("=")
    for what, uri in {**channels, "--output": output}.items():
        if not re.match(r"s3://[^/]", uri) or not re.fullmatch(r"[\w-]+", what):
            raise UserError(f"{what} must be an s3:// address, and is '{uri}'. A --channel is NAME=s3://BUCKET/PATH.")
    return channels


@command
def sagemaker_train() -> Run:
    """Runs the job that SageMaker has laid out in $BERT_RECIPES_ML_ROOT, else in /opt/ml, and exports its model."""
    from bert_recipes.api.ranks import restored_signal_handlers
    from bert_recipes.sagemaker.container import ml_root
    from bert_recipes.supervision.endings import STOP_SIGNALS

    root = ml_root()
    failure = root / "output/failure"

    def record_failure(cause: str, details: str = "") -> None:
        """Only the first 1,024 characters reach the user, so the cause comes before any traceback."""
        with contextlib.suppress(OSError):
            failure.parent.mkdir(parents=True, exist_ok=True)
            failure.write_text(f"{cause}\n{details}".rstrip() + "\n", "utf-8", "backslashreplace")

    def stop(number: int, frame: object) -> None:
        raise Stopped(128 + number)

    try:
        failure.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as scratch, restored_signal_handlers():
            for number in STOP_SIGNALS:  # A container's first process hears only the signals that have a handler.
                signal.signal(number, stop)
            return _run_job(root, Path(scratch))
    except RankFailed as error:
        ending = error.ending
        record_failure(f"{ending.message} (rank {ending.rank})", f"{ending.aftermath}\n{ending.trace}")
        raise
    except UserError as error:
        record_failure(str(error))
        raise
    except Exception as error:
        record_failure(f"{type(error).__name__}: {first_line(error)}", traceback.format_exc())
        raise


def _run_job(root: Path, scratch: Path) -> Run:
    from bert_recipes.api.models import export
    from bert_recipes.api.ranks import count_gpus, launch
    from bert_recipes.config.checks import check_recipe_paths
    from bert_recipes.config.load import load_recipe
    from bert_recipes.durable import set_mirror
    from bert_recipes.sagemaker.container import CheckpointSync, join_hosts, recipe_and_overrides
    from bert_recipes.supervision.launcher import Node

    name, settings = recipe_and_overrides(root, scratch)
    overrides = [f"{key}={value}" for key, value in settings.items()]
    with held_notices():  # The ranks print the notices.
        recipe = load_recipe(name, overrides)
    if recipe.algorithms.alibi or recipe.algorithms.gated_linear_units:
        raise UserError("A BERT with algorithms.alibi or gated_linear_units cannot be exported. Use mosaic_bert.")
    check_recipe_paths(recipe)  # Counting the GPUs imports torch.
    hosts, place, address = join_hosts(root)
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or count_gpus(recipe) or 1)
    node = Node(ranks, hosts * ranks, place, address, int(os.environ.get("MASTER_PORT", _PORT)) if hosts > 1 else None)
    set_mirror(CheckpointSync())
    run = launch(recipe, [name, *overrides], node, "sagemaker")
    if place == 0:
        export(str(run.folder), root / "model", overwrite=True)
    return run
