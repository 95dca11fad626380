"""Tells a store's outages from its refusals, and retries during an outage."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import azure.core.exceptions
import botocore.exceptions
import google.auth.exceptions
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
    azure.core.exceptions.ServiceRequestError,
    azure.core.exceptions.ServiceResponseError,
    azure.core.exceptions.IncompleteReadError,
)
_NO_CREDENTIALS = (
    botocore.exceptions.NoCredentialsError,
    botocore.exceptions.PartialCredentialsError,
    botocore.exceptions.CredentialRetrievalError,
    botocore.exceptions.TokenRetrievalError,
    botocore.exceptions.SSOError,
    google.auth.exceptions.DefaultCredentialsError,
    google.auth.exceptions.RefreshError,
    azure.core.exceptions.ClientAuthenticationError,
)
_BAD_TOKEN_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")  # S3 sends these with status 400.


class MissingOrDenied(PermissionError):
    """A store denies access to an object, and does not say whether it exists."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, and then each one that it wraps."""
    while error is not None:
        yield error
        wrapped = getattr(error, "last_exception", None) or getattr(error, "cause", None) or error.__cause__
        context = None if error.__suppress_context__ else error.__context__
        error = wrapped or context


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status of the store's answer, if there was one. Each client keeps it in another place."""
    for cause in _causes(error):
        if isinstance(cause, botocore.exceptions.ClientError):
            return cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        google_status = getattr(cause, "code", None) if type(cause).__module__.startswith("google.") else None
        status = google_status or getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(status, int) and status >= 300:  # A connection can also break after a good status.
            return status
    return None


def _s3_code(error: BaseException) -> str | None:
    answers = (cause.response for cause in _causes(error) if isinstance(cause, botocore.exceptions.ClientError))
    return next((answer.get("Error", {}).get("Code") for answer in answers), None)


def is_outage(error: BaseException) -> bool:
    """Returns whether waiting might mend the error. That is not so for a missing object or a refusal."""
    if (status := status_of(error)) is not None:
        return status >= 500 or status in (408, 429) or _s3_code(error) == "RequestTimeout"
    return any(isinstance(cause, _NO_ANSWER) for cause in _causes(error))


def is_refusal(error: BaseException) -> bool:
    """Returns whether the credentials are absent, have expired, or lack a permission."""
    if status_of(error) in (401, 403) or _s3_code(error) in _BAD_TOKEN_CODES:
        return True
    return not is_outage(error) and any(isinstance(cause, _NO_CREDENTIALS) for cause in _causes(error))


def unreachable(location: str, error: Exception) -> UserError:
    """Returns the error to show the user for a request that failed."""
    if is_refusal(error):
        return UserError(
            f"{location} refuses access: {first_line(error)}. "
            "Renew the credentials or give them access, then run the same command."
        )
    return UserError(
        f"{location} cannot be reached: {first_line(error)}. "
        "Check the address and the credentials, then run the same command."
    )


def patiently(action: Callable[[], T], location: str, seconds: float) -> T:
    """Returns the result of `action`, which is retried during an outage. After `seconds`, the last error is raised."""
    deadline = time.monotonic() + seconds
    failures = 0
    while True:
        try:
            result = action()
        except Exception as error:  # Each storage back end has its own exception types.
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
