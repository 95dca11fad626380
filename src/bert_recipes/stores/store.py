"""A folder in an object store."""

import contextlib
import errno
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from bert_recipes.errors import UserError
from bert_recipes.stores.outages import patiently, unreachable

T = TypeVar("T")


@contextlib.contextmanager
def reaching(location: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each storage back end has its own kinds.
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise UserError(f"The disk is too full for a copy of {location}. Point TMPDIR at a larger one.") from None
        raise unreachable(location, error) from None


class Store:
    """Any failure is a `UserError`. `patience` starts at 0, so that a wrong address is reported at once."""

    def __init__(self, location: str) -> None:
        self.location, self.patience = location.rstrip("/"), 0.0
        # Composer takes seconds to import, which a command on local files does without.
        from composer.utils import S3ObjectStore, maybe_create_object_store_from_uri, parse_uri

        self.prefix = parse_uri(self.location + "/")[2]
        self._objects = self._ask(lambda: maybe_create_object_store_from_uri(location))
        self.can_delete = isinstance(self._objects, S3ObjectStore)  # Composer's interface has no way to.

    def _ask(self, action: Callable[[], T]) -> T:
        with reaching(self.location):
            return patiently(action, self.location, self.patience)

    def names(self) -> list[str]:
        """Of the objects at any depth."""
        return [key.removeprefix(self.prefix) for key in self._ask(lambda: self._objects.list_objects(self.prefix))]

    def download(self, name: str, target: Path) -> bool:
        """False if there is no such object."""

        def attempt() -> bool:
            try:
                self._objects.download_object(self.prefix + name, target, overwrite=True)
            except FileNotFoundError:
                return False
            return True

        return self._ask(attempt)

    def upload(self, name: str, source: Path) -> None:
        self._ask(lambda: self._objects.upload_object(self.prefix + name, source))

    def read_text(self, name: str) -> str:
        """Empty if there is no such object."""
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "object")
            return copy.read_text("utf-8", "replace") if self.download(name, copy) else ""

    def write_text(self, name: str, text: str) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(text.encode())
            file.flush()
            self.upload(name, Path(file.name))

    def delete(self, name: str) -> None:
        self._ask(lambda: self._objects.client.delete_object(Bucket=self._objects.bucket, Key=self.prefix + name))

    def rename(self, name: str, new_name: str) -> None:
        source = {"Bucket": self._objects.bucket, "Key": self.prefix + name}
        self._ask(lambda: self._objects.client.copy(source, self._objects.bucket, self.prefix + new_name))
        self.delete(name)
