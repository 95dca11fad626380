"""Sends a job's request to SageMaker, unless another job is using its checkpoints."""

import itertools
import os
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from bert_recipes.errors import UserError
from bert_recipes.stores.location import Store

_LONGEST_LIFE = timedelta(days=60)  # A job may wait 28 days for capacity, and then last 30.
_LARGEST_PAGE = 100
_ATTEMPTS = 10  # SageMaker throttles its listings.


def _active_jobs(client: Any) -> Iterator[str]:
    """Yields the names of the jobs that are running or stopping."""
    # SageMaker filters each page after reading it, so its status filter would walk through every job ever run.
    pages = client.get_paginator("list_training_jobs").paginate(
        SortBy="CreationTime", SortOrder="Descending", PaginationConfig={"PageSize": _LARGEST_PAGE}
    )
    earliest = datetime.now(timezone.utc) - _LONGEST_LIFE
    jobs = (job for page in pages for job in page["TrainingJobSummaries"])
    for job in itertools.takewhile(lambda job: job["CreationTime"] >= earliest, jobs):
        if job["TrainingJobStatus"] in ("InProgress", "Stopping"):
            yield job["TrainingJobName"]


def send(request: dict[str, Any], uploads: dict[str, str]) -> str:
    """Uploads the texts to their addresses, creates the job, and returns its ARN."""
    folder = request["CheckpointConfig"]["S3Uri"]
    attempts = {} if "AWS_MAX_ATTEMPTS" in os.environ else {"total_max_attempts": _ATTEMPTS}
    try:
        client = boto3.client("sagemaker", config=Config(retries={"mode": "standard", **attempts}))
        for name in _active_jobs(client):
            other = client.describe_training_job(TrainingJobName=name)
            if other.get("CheckpointConfig", {}).get("S3Uri", "").rstrip("/") == folder.rstrip("/"):
                raise UserError(f"The job {name} is using {folder}. Wait, or name another --output.")
        for uri, text in uploads.items():
            parent, _, file_name = uri.rpartition("/")
            Store(parent).write_text(file_name, text)
        return client.create_training_job(**request)["TrainingJobArn"]
    except (BotoCoreError, ClientError) as error:
        raise UserError(f"The job is not submitted: {' '.join(str(error).split())}") from None
