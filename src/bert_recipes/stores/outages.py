"""Retries failed requests, and tells a store's outages from its refusals.

The clouds' clients take long to import, so their exception types are imported only once there is an error to judge.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from bert_recipes.console import alert
from bert_recipes.errors import UserError, first_line

T = TypeVar("T")

_LONGEST_PAUSE_SECONDS = 10
_BAD_TOKEN_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")  # S3 sends these with status 400.


@dataclass(frozen=True)
class Failure:
    """An attempt that raised."""

    error: Exception
    count: int  # Of the attempts so far, this one included.
    waited: float  # The seconds of all pauses so far.


def retry(action: Callable[[], T], pause_after: Callable[[Failure], float | None]) -> T:
    """Repeats `action` until it returns. `pause_after` gives the seconds to wait, or None to raise the error."""
    waited = 0.0
    count = 0
    while True:
        try:
            return action()
        except Exception as error:  # Each client has its own exception types.
            count += 1
            pause = pause_after(Failure(error, count, waited))
            if pause is None:
                raise
        if pause:
            time.sleep(pause)
            waited += pause


class MissingOrDenied(PermissionError):
    """A store denies access to an object, and does not say whether it exists."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, and then each one that it wraps."""
    while error is not None:
        yield error
        wrapped = getattr(error, "last_exception", None) or getattr(error, "cause", None) or error.__cause__
        context = None if error.__suppress_context__ else error.__context__
        error = wrapped or context


def _s3_answer(error: BaseException) -> dict[str, Any] | None:
    """Returns the response that one of boto3's errors holds, or None for any other error."""
    from botocore.exceptions import ClientError

    return error.response if isinstance(error, ClientError) else None


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status of the store's answer, if there was one. Each client keeps it in another place."""
    for cause in _causes(error):
        if (answer := _s3_answer(cause)) is not None:
            return answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        google_status = getattr(cause, "code", None) if type(cause).__module__.startswith("google.") else None
        status = google_status or getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(status, int) and status >= 300:  # A connection can also break after a good status.
            return status
    return None


def _s3_code(error: BaseException) -> str | None:
    answers = filter(None, map(_s3_answer, _causes(error)))
    return next((answer.get("Error", {}).get("Code") for answer in answers), None)


def _is_unanswered(error: BaseException) -> bool:
    import azure.core.exceptions
    import botocore.exceptions
    import requests

    kinds = (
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
    return any(isinstance(cause, kinds) for cause in _causes(error))


def _lacks_credentials(error: BaseException) -> bool:
    import azure.core.exceptions
    import botocore.exceptions
    import google.auth.exceptions

    kinds = (
        botocore.exceptions.NoCredentialsError,
        botocore.exceptions.PartialCredentialsError,
        botocore.exceptions.CredentialRetrievalError,
        botocore.exceptions.TokenRetrievalError,
        botocore.exceptions.SSOError,
        google.auth.exceptions.DefaultCredentialsError,
        google.auth.exceptions.RefreshError,
        azure.core.exceptions.ClientAuthenticationError,
    )
    return any(isinstance(cause, kinds) for cause in _causes(error))


def is_outage(error: BaseException) -> bool:
    """Returns whether waiting might mend the error. That is not so for a missing object or a refusal."""
    if (status := status_of(error)) is not None:
        return status >= 500 or status in (408, 429) or _s3_code(error) == "RequestTimeout"
    return _is_unanswered(error)


def is_refusal(error: BaseException) -> bool:
    """Returns whether the credentials are absent, have expired, or lack a permission."""
    if status_of(error) in (401, 403) or _s3_code(error) in _BAD_TOKEN_CODES:
        return True
    return not is_outage(error) and _lacks_credentials(error)


def unreachable(address: str, error: Exception) -> UserError:
    """Returns the error to show the user for a request that failed."""
    if is_refusal(error):
        return UserError(
            f"{address} refuses access: {first_line(error)}. "
            "Renew the credentials or give them access, then run the same command."
        )
    return UserError(
        f"{address} cannot be reached: {first_line(error)}. "
        "Check the address and the credentials, then run the same command."
    )


def retry_during_outage(action: Callable[[], T], address: str, seconds: float) -> T:
    """Returns the result of `action`, which is retried during an outage. After `seconds`, the last error is raised."""
    deadline = time.monotonic() + seconds
    is_down = False

    def pause_after(failure: Failure) -> float | None:
        nonlocal is_down
        left = deadline - time.monotonic()
        if left <= 0 or not is_outage(failure.error):
            return None
        if not is_down:
            alert(f"{address} does not answer ({first_line(failure.error)}). Waiting for up to {seconds:g} s.")
            is_down = True
        return min(failure.count, _LONGEST_PAUSE_SECONDS, left)

    result = retry(action, pause_after)
    if is_down:
        alert(f"{address} answers again.")
    return result
