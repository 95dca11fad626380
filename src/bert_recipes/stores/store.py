"""Reads and writes the objects under one folder of an object store."""

import contextlib
import errno
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar, cast

from bert_recipes.errors import UserError
from bert_recipes.stores.buckets import Editable, open_bucket
from bert_recipes.stores.outages import patiently, unreachable

T = TypeVar("T")


@contextlib.contextmanager
def reaching(location: str) -> Iterator[None]:
    """Turns any error in the block into a `UserError` that names `location`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each storage back end has its own exception types.
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise UserError(f"The disk is too full for a copy of {location}. Point TMPDIR at a larger one.") from None
        raise unreachable(location, error) from None


class Store:
    """A folder in an object store. Any failure is raised as a `UserError`.

    `patience` is the number of seconds to retry during an outage. It starts at 0, so that a wrong address is reported
    at once.
    """

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        self.patience = 0.0
        self._bucket, self.prefix = self._request(lambda: open_bucket(self.location + "/"))
        # Nothing is deleted on Google Cloud Storage, so that it behaves the same with either kind of credentials.
        self.can_delete = isinstance(self._bucket, Editable) and not location.startswith("gs://")

    def _request(self, action: Callable[[], T]) -> T:
        with reaching(self.location):
            return patiently(action, self.location, self.patience)

    def names(self) -> list[str]:
        """Returns the names of the objects at any depth, relative to the folder."""
        return [key.removeprefix(self.prefix) for key in self._request(lambda: self._bucket.keys(self.prefix))]

    def download(self, name: str, target: Path) -> bool:
        """Returns False if there is no such object. It raises if access to the object is denied."""

        def attempt() -> bool:
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._bucket.download(self.prefix + name, target)
            except FileNotFoundError:
                return False
            return True

        return self._request(attempt)

    def upload(self, name: str, source: Path) -> None:
        self._request(lambda: self._bucket.upload(self.prefix + name, source))

    def read_text(self, name: str) -> str:
        """Returns the object's text, or an empty string if there is no such object."""
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "object")
            return copy.read_text("utf-8", "replace") if self.download(name, copy) else ""

    def write_text(self, name: str, text: str) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(text.encode())
            file.flush()
            self.upload(name, Path(file.name))

    def delete(self, name: str) -> None:
        """Deletes an object. Like `rename`, it may be called only if `can_delete` is true."""
        self._request(lambda: cast(Editable, self._bucket).delete(self.prefix + name))

    def rename(self, name: str, new_name: str) -> None:
        self._request(lambda: cast(Editable, self._bucket).copy(self.prefix + name, self.prefix + new_name))
        self.delete(name)
