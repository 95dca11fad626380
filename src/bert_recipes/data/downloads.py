"""Downloads the files of a corpus, and tells the user what to do when that fails."""

import errno
import functools
import tempfile
from pathlib import Path

from streaming.base.storage.download import CloudDownloader

from bert_recipes.errors import first_line
from bert_recipes.stores.buckets import Bucket, has_native_client, open_bucket
from bert_recipes.stores.location import Store
from bert_recipes.stores.outages import Failure, MissingOrDenied, is_outage, is_refusal, retry, status_of, unreachable

_FIRST_PAUSE_SECONDS = 0.25


class Downloader:
    """Replaces Streaming's downloader for the folder `root`. A file gets its final name only once it is complete.

    Streaming writes a file from Google Cloud Storage in place, so another worker could find it half written.
    """

    def __init__(self, root: str) -> None:
        self._root = root.rstrip("/") + "/"
        self._opened: tuple[Bucket, str] | None = None

    def download(self, remote: str, local: str, timeout: float) -> None:
        partial = Path(f"{local}.tmp")
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # Streaming would take what a kill has left for a finished download.
        try:
            if has_native_client(self._root):
                # With threads, a run that ends would wait for the shards that are being fetched ahead.
                self._opened = self._opened or open_bucket(self._root, timeout, use_threads=False)
                bucket, prefix = self._opened
                bucket.download(prefix + remote.removeprefix(self._root).lstrip("/"), partial)
            else:
                _through_streaming(remote, partial, timeout)
            partial.replace(local)
        finally:
            partial.unlink(missing_ok=True)

    def clean_up(self) -> None:
        """Drops the client, so that the next download opens its own connections and reads the credentials again."""
        self._opened = None


def _through_streaming(remote: str, target: Path, timeout: float) -> None:
    try:
        CloudDownloader.direct_download(remote, str(target), timeout)
    except Exception as error:  # Each storage back end has its own exception types.
        if status_of(error) == 403:  # These clients cannot list the folder to find out whether the file exists.
            raise MissingOrDenied(first_line(error)) from None
        raise


class RemoteCorpus(Store):
    """A corpus in a store, read with the clients that fetch its shards. Streaming knows more stores than Composer."""

    def __init__(self, address: str, attempts: int, timeout: float) -> None:
        super().__init__(address)
        self._attempts = attempts
        self._timeout = timeout

    def _pause_after(self, failure: Failure) -> float | None:
        return _FIRST_PAUSE_SECONDS * 2 ** (failure.count - 1) if failure.count < self._attempts else None

    def read_bytes(self, name: str) -> bytes:
        """Returns a file's content. Any failure but an outage or a refusal counts as a missing file."""
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "file")
            download = functools.partial(Downloader(self.address).download, f"{self}/{name}", str(copy), self._timeout)
            try:
                retry(download, self._pause_after)
            except Exception as error:  # Each storage back end has its own exception types.
                if is_outage(error) or is_refusal(error):
                    raise unreachable(self.address, error) from None
                raise FileNotFoundError(first_line(error)) from error
            return copy.read_bytes()


def _is_disk_full(error: BaseException | None) -> bool:
    """Returns whether a full disk caused the error. The stores' clients wrap a failed write in their exceptions."""
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return error is not None and (is_full or _is_disk_full(error.__cause__ or error.__context__))


def remedy(error: Exception) -> str:
    """Returns the sentence that tells the user what to do about a shard that cannot be read."""
    if _is_disk_full(error):
        return "Make room in data_local or set the dataset's cache_limit, then run the same command."
    if is_outage(error):
        return "Once the store is back, run the same command."
    if is_refusal(error):
        return "Renew the credentials or give them access, then run the same command."
    if isinstance(error, PermissionError):
        return "Check that it exists and that this account has access, then run the same command."
    return "Restore it, then run the same command."
