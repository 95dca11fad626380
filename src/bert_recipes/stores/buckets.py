"""Opens the client for the bucket that an address names. Each client is imported only when an address needs it."""

import os
from pathlib import Path
from typing import Protocol
from urllib.parse import urlparse

_TIMEOUT_SECONDS = 60.0


class Bucket(Protocol):
    """The operations that every store supports."""

    def keys(self, prefix: str) -> list[str]: ...

    def download(self, key: str, target: Path) -> None:
        """Raises `FileNotFoundError` only for an object that is known to be missing."""

    def upload(self, key: str, source: Path) -> None: ...


class Editable(Protocol):
    """A bucket whose objects can also be renamed and deleted."""

    def copy(self, key: str, new_key: str) -> None: ...

    def delete(self, key: str) -> None: ...


class _ComposerBucket:
    """Wraps Composer's client, for the stores that have no client here. It cannot delete objects."""

    def __init__(self, address: str) -> None:
        from composer.utils import maybe_create_object_store_from_uri

        self._objects = maybe_create_object_store_from_uri(address)

    def keys(self, prefix: str) -> list[str]:
        return self._objects.list_objects(prefix)

    def download(self, key: str, target: Path) -> None:
        self._objects.download_object(key, target, overwrite=True)

    def upload(self, key: str, source: Path) -> None:
        self._objects.upload_object(key, source)


def _split(address: str) -> tuple[str, str, str]:
    """Returns an address's scheme, host and path."""
    parts = urlparse(address.replace("AZURE_BLOBS://", "azure://"))  # Composer takes this spelling too.
    return parts.scheme, parts.netloc, parts.path.lstrip("/")


def has_native_client(address: str) -> bool:
    """Returns whether this package has its own client for the store, and needs neither Composer's nor Streaming's."""
    scheme = _split(address)[0]
    return scheme in ("s3", "azure") or (scheme == "gs" and {"GCS_KEY", "GCS_SECRET"} <= os.environ.keys())


def is_editable(address: str) -> bool:
    """Returns whether objects may be renamed and deleted there.

    None are on Google Cloud Storage, so that it behaves the same with either kind of credentials.
    """
    return _split(address)[0] in ("s3", "azure")


def open_bucket(address: str, timeout: float = _TIMEOUT_SECONDS, use_threads: bool = True) -> tuple[Bucket, str]:
    """Returns the bucket of `address`, and the path inside it."""
    scheme, host, path = _split(address)
    if not has_native_client(address):
        return _ComposerBucket(address), path
    if scheme == "azure":
        from bert_recipes.stores.azure_blobs import open_container

        return open_container(host, path, timeout)

    from bert_recipes.stores.s3 import S3Bucket

    connection = {"endpoint_url": os.environ.get("S3_ENDPOINT_URL")}
    if scheme == "gs":  # With an HMAC key, Google Cloud Storage speaks S3's protocol.
        connection = {
            "endpoint_url": os.environ.get("STORAGE_EMULATOR_HOST", "https://storage.googleapis.com"),
            "region_name": "auto",
            "aws_access_key_id": os.environ["GCS_KEY"],
            "aws_secret_access_key": os.environ["GCS_SECRET"],
        }
    return S3Bucket(host, timeout, use_threads, **connection), path


def download_url(url: str, copy: Path) -> None:
    """Downloads a file from the web, or raises `FileNotFoundError`. Like Composer, it follows a `.symlink` file."""
    from composer.utils import get_file

    get_file(url, str(copy), progress_bar=False)
