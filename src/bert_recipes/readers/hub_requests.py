"""Makes requests to the Hugging Face hub, waits out rate limits and outages, and explains refusals.

Errors are told apart by their HTTP status and their package, since `huggingface_hub` changed its HTTP client at 1.0.
"""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from bert_recipes.console import notice
from bert_recipes.errors import UserError, first_line

T = TypeVar("T")

PATIENCE_SECONDS = 3600
_LONGEST_PAUSE_SECONDS = 60  # Unless the hub asks for a longer one.
_HTTP_CLIENTS = ("requests", "urllib3", "httpx", "httpcore")
LOG_IN = "set HF_TOKEN to a token from your Hugging Face account"


class BrokenTransfer(ConnectionError):
    """A download ended before the file was whole."""


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yields the error and those that led to it. `datasets` reports a rate limit as a missing file, for one."""
    pending = [error]
    seen = set()
    while pending:
        link = pending.pop(0)
        if id(link) not in seen:
            seen.add(id(link))
            yield link
            pending += filter(None, (link.__cause__, link.__context__))


def failed_response(error: BaseException) -> Any:
    """Returns the hub's answer that caused the error, or None if there was no answer."""
    responses = (getattr(link, "response", None) for link in _chain(error))
    return next((response for response in responses if getattr(response, "status_code", 0) >= 400), None)


def _is_network_error(error: BaseException) -> bool:
    is_from_client = type(error).__module__.startswith(_HTTP_CLIENTS)
    has_answer = getattr(error, "response", None) is not None
    return isinstance(error, ConnectionError | TimeoutError) or (is_from_client and not has_answer)


def _will_pass(error: BaseException) -> bool:
    response = failed_response(error)
    if response is None:
        return any(map(_is_network_error, _chain(error)))
    return response.status_code in (408, 429) or response.status_code >= 500


def _seconds_asked_for(headers: Any) -> float | None:
    """Reads `Retry-After`, in seconds or as a date, and the hub's own `RateLimit: "resolvers";r=0;t=55`."""
    asked = [float(seconds) for seconds in re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))]
    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        asked.append(float(retry_after))
    elif retry_after:
        with contextlib.suppress(ValueError, TypeError):
            asked.append((parsedate_to_datetime(retry_after) - datetime.now(timezone.utc)).total_seconds())
    return max(asked, default=None)


def _trouble(error: BaseException) -> str:
    from huggingface_hub import get_token

    response = failed_response(error)
    if response is None:
        return f"The connection to the hub failed ({first_line(error)[:200]})."
    if response.status_code != 429:
        return f"The hub is out of service (HTTP {response.status_code})."
    if get_token():
        return "The hub's rate limit is reached (HTTP 429), which all jobs that use your HF_TOKEN or login share."
    return f"The hub's rate limit is reached (HTTP 429). For a higher one, {LOG_IN}."


def _refusal(response: Any, what: str) -> UserError:
    status = response.status_code
    code = response.headers.get("X-Error-Code")
    if code == "GatedRepo":
        cause, fix = "is gated", f"Accept the terms on its page on the hub, and {LOG_IN}"
    elif code == "RevisionNotFound":
        cause, fix = "has no such revision", "Pass one that it has as --data_revision, such as main"
    elif code == "EntryNotFound":
        cause, fix = "is not on the hub", "Check --data_subset and --data_revision"
    elif status in (401, 404):  # To a user who is not logged in, the hub answers 401 for what does not exist.
        cause = "is no local path, and the hub does not have it or does not accept your token"
        fix = f"Check the name. If the data set is private, {LOG_IN}"
    else:
        cause = f"is refused by the hub: {response.headers.get('X-Error-Message', 'no reason is given').rstrip('.')}"
        fix = "Check that your HF_TOKEN may read it"
    return UserError(f"{what} {cause} (HTTP {status}). {fix}.")


def ask_hub(request: Callable[[], T], what: str, seconds_without_answer: float = PATIENCE_SECONDS) -> T:
    """Repeats `request` until the hub serves it. An error that is not about the hub is raised as it is."""
    waited = 0.0
    failures = 0
    while True:
        try:
            return request()
        except UserError:
            raise
        except Exception as error:
            response = failed_response(error)
            if not _will_pass(error):
                if response is None:
                    raise
                raise _refusal(response, what) from None
            if waited >= (seconds_without_answer if response is None else PATIENCE_SECONDS):
                raise UserError(
                    f"{what} cannot be fetched, after waiting for {waited:,.0f} s. {_trouble(error)} "
                    "Check --dataset and the network, then run the same command. It keeps what is done."
                ) from None
            asked = None if response is None else _seconds_asked_for(response.headers)
            # The extra second makes up for the hub's rounding.
            pause = min(2**failures, _LONGEST_PAUSE_SECONDS) if asked is None else max(asked, 0) + 1
            notice(f"{_trouble(error)} Asking for {what} again in {pause:,.0f} s.")
        time.sleep(pause)
        waited += pause
        failures += 1
