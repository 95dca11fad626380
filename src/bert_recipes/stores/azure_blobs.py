"""Accesses Azure Blob Storage through the client that Streaming installs. Composer's client would need libcloud."""

import contextlib
import os
from pathlib import Path

from azure.core.exceptions import ResourceNotFoundError
from azure.identity import AzureCliCredential, ChainedTokenCredential, DefaultAzureCredential
from azure.storage.blob import BlobServiceClient, ContainerClient, ExponentialRetry

from bert_recipes.errors import UserError


def open_container(host: str, path: str, timeout: float) -> tuple["AzureContainer", str]:
    """Returns the container that azure://HOST/PATH names, and the path inside it.

    Streaming reads HOST as the account, and Composer reads it as the container. Both forms are taken here.
    """
    # The client's own pauses add up to a minute, and a wrong address should be reported sooner.
    retries = ExponentialRetry(initial_backoff=1, increment_base=2, retry_total=2, random_jitter_range=1)
    service = None
    if connection_string := os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
        service = BlobServiceClient.from_connection_string(
            connection_string, retry_policy=retries, read_timeout=timeout
        )
    account = os.environ.get("AZURE_ACCOUNT_NAME") or (service and service.account_name)
    container = host
    host_is_account = "." in host or host == account or not account
    if host_is_account:
        account = host.partition(".")[0]
        container, _, path = path.partition("/")
    if not container:
        raise UserError(
            f"azure://{host} names no container. Write azure://ACCOUNT.blob.core.windows.net/CONTAINER/PATH."
        )
    if service is None or service.account_name != account:
        key = os.environ.get("AZURE_ACCOUNT_ACCESS_KEY")
        credential = key or ChainedTokenCredential(AzureCliCredential(), DefaultAzureCredential())
        url = f"https://{host}" if ".blob." in host else f"https://{account}.blob.core.windows.net"
        service = BlobServiceClient(url, credential, retry_policy=retries, read_timeout=timeout)
    return AzureContainer(service.get_container_client(container)), path


class AzureContainer:
    def __init__(self, client: ContainerClient) -> None:
        self._client = client

    def keys(self, prefix: str) -> list[str]:
        return [blob.name for blob in self._client.list_blobs(name_starts_with=prefix or None)]

    def download(self, key: str, target: Path) -> None:
        try:
            blob = self._client.download_blob(key)
        except ResourceNotFoundError as error:
            if getattr(error, "error_code", None) != "BlobNotFound":  # The container itself may be missing.
                raise
            raise FileNotFoundError(f"There is no object {key}") from None
        with target.open("wb") as file:
            blob.readinto(file)

    def upload(self, key: str, source: Path) -> None:
        with source.open("rb") as file:
            self._client.upload_blob(key, file, overwrite=True)

    def copy(self, key: str, new_key: str) -> None:
        """Copies through this machine, since Azure's server-side copy may still be running when its call returns."""
        self._client.upload_blob(new_key, self._client.download_blob(key).chunks(), overwrite=True)

    def delete(self, key: str) -> None:
        # As on S3, deleting a missing object is no error, so the request can be retried.
        with contextlib.suppress(ResourceNotFoundError):
            self._client.delete_blob(key)
