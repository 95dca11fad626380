"""Telling a store that is away from one that says no, and waiting for the first kind."""

import time
from collections.abc import Callable
from typing import TypeVar

import botocore.exceptions
import requests

from bert_recipes.console import notice
from bert_recipes.errors import UserError, first_line

T = TypeVar("T")

_LONGEST_PAUSE_SECONDS = 10
_NO_ANSWER = (
    ConnectionError,
    TimeoutError,
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    requests.ConnectionError,
    requests.Timeout,
)


def is_outage(error: BaseException | None) -> bool:
    """False for a missing object or a refusal, which waiting would not mend."""
    if error is None:
        return False
    if isinstance(error, botocore.exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status >= 500 or status in (408, 429) or error.response["Error"].get("Code") == "RequestTimeout"
    if type(error).__module__.startswith("google.") and isinstance(status := getattr(error, "code", None), int):
        return status >= 500 or status in (408, 429)
    wrapped = (
        getattr(error, "last_exception", None) or getattr(error, "cause", None) or error.__cause__ or error.__context__
    )
    return isinstance(error, _NO_ANSWER) or is_outage(wrapped)


def unreachable(location: str, error: Exception) -> UserError:
    return UserError(
        f"{location} cannot be reached: {first_line(error)}. "
        "Check the address and the credentials, then run the same command."
    )


def patiently(action: Callable[[], T], location: str, seconds: float) -> T:
    """Tries `action` again while the store is away, for up to `seconds`. Then its last error is raised."""
    deadline, failures = time.monotonic() + seconds, 0
    while True:
        try:
            result = action()
        except Exception as error:  # Each storage back end has its own kinds.
            left = deadline - time.monotonic()
            if left <= 0 or not is_outage(error):
                raise
            if not failures:
                notice(f"{location} does not answer ({first_line(error)}). Waiting for up to {seconds:g} s.")
            failures += 1
            time.sleep(min(failures, _LONGEST_PAUSE_SECONDS, left))
        else:
            if failures:
                notice(f"{location} answers again.")
            return result
