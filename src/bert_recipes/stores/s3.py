"""Accesses a bucket on S3, or on a server that speaks its protocol.

Composer and Streaming have clients of their own, but both report a refusal as a missing file, and Composer's listing
comes back empty if one of its pages does. Either would make a run pass over its checkpoints.
"""

import os
from pathlib import Path
from typing import Any

import boto3
import botocore.session
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import ClientError

from bert_recipes.stores.outages import MissingOrDenied, status_of

_AWS_HOSTS = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")


def _client(timeout: float, connection: dict[str, Any]) -> Any:
    session = boto3.Session()
    config = Config(read_timeout=timeout, retries={"mode": "adaptive"})
    client = session.client("s3", config=config, **connection)
    if client.meta.endpoint_url.rstrip("/").endswith(_AWS_HOSTS):
        return client
    # Other servers reject the checksums that boto3 adds by default, or store them as a part of the object.
    profile = botocore.session.get_session().get_scoped_config()  # The user's own settings take precedence.
    checksums = {
        name: os.environ.get(f"AWS_{name.upper()}", profile.get(name, "when_required")) for name in _CHECKSUM_SETTINGS
    }
    return session.client("s3", config=config.merge(Config(**checksums)), **connection)


class S3Bucket:
    """A `Bucket` on boto3. `connection` holds the arguments of boto3's `client` that name a server and credentials."""

    def __init__(self, name: str, timeout: float, use_threads: bool, **connection: Any) -> None:
        self._name = name
        self._client = _client(timeout, connection)
        self._transfer = TransferConfig(use_threads=use_threads)
        # Streaming and Composer document these two variables.
        paid_for = map(str.strip, os.environ.get("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "").split(","))
        self._reading = {"RequestPayer": "requester"} if name in paid_for else {}
        self._writing = {"ACL": acl} if (acl := os.environ.get("S3_CANNED_ACL")) else {}

    def sizes(self, prefix: str) -> dict[str, int]:
        """Returns the size in bytes of each object whose key starts with `prefix`."""
        # A page may have no keys and still be followed by others.
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._name, Prefix=prefix, **self._reading
        )
        return {entry["Key"]: entry["Size"] for page in pages for entry in page.get("Contents", [])}

    def keys(self, prefix: str) -> list[str]:
        return list(self.sizes(prefix))

    def download(self, key: str, target: Path) -> None:
        try:
            self._client.download_file(self._name, key, str(target), {**self._reading}, Config=self._transfer)
        except ClientError as error:
            if status_of(error) == 404:
                raise FileNotFoundError(f"There is no object {key}") from None
            if status_of(error) in (400, 403):
                self._raise_the_reason(key)
            raise

    def _raise_the_reason(self, key: str) -> None:
        """Repeats a failed download as a GET request, whose error gives the reason.

        A download starts with a HEAD request, and the answer to that has no body.
        """
        try:
            self._client.get_object(Bucket=self._name, Key=key, Range="bytes=0-0", **self._reading)["Body"].close()
        except ClientError as error:
            # S3 also denies access to a missing object, unless the credentials may list the whole bucket.
            if error.response["Error"].get("Code") == "AccessDenied" and not self._is_listed(key):
                raise FileNotFoundError(f"There is no object {key}") from None
            raise

    def _is_listed(self, key: str) -> bool:
        try:
            return key in self.sizes(key)
        except ClientError as error:
            if status_of(error) == 403:
                raise MissingOrDenied(
                    f"Access to {key} is denied, or it is missing. Without s3:ListBucket, the store does not say which"
                ) from None
            raise

    def upload(self, key: str, source: Path) -> None:
        self._client.upload_file(str(source), self._name, key, {**self._writing}, Config=self._transfer)

    def copy(self, key: str, new_key: str) -> None:
        self._client.copy({"Bucket": self._name, "Key": key}, self._name, new_key, {**self._writing})

    def delete(self, key: str) -> None:
        self._client.delete_object(Bucket=self._name, Key=key)
