"""Downloads whole files of one commit of a hub data set, and checks them against the hub's listing.

Every request waits out rate limits and outages, and explains a refusal. Errors are told apart by their HTTP status and
their package, since `huggingface_hub` changed its HTTP client at 1.0.
"""

import contextlib
import hashlib
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub

from bert_recipes.console import alert, amount
from bert_recipes.errors import UserError, first_line
from bert_recipes.stores.outages import Failure, retry

T = TypeVar("T")

RETRY_SECONDS = 3600
_LONGEST_PAUSE_SECONDS = 60  # Unless the hub asks for a longer one.
_HTTP_CLIENTS = ("requests", "urllib3", "httpx", "httpcore")
LOG_IN = "set HF_TOKEN to a token from your Hugging Face account"
_BYTES_HASHED_AT_ONCE = 1 << 20
_DOWNLOADS_OF_A_DAMAGED_FILE = 3


class BrokenTransfer(ConnectionError):
    """A download ended before the file was whole."""


class _Damaged(UserError):
    """A download has another size or hash than the hub lists."""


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
    """Reads `Retry-After`, in seconds or as a date, and the hub's `RateLimit: "resolvers";r=0;t=55`."""
    asked = [float(seconds) for seconds in re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))]
    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        asked.append(float(retry_after))
    elif retry_after:
        with contextlib.suppress(ValueError, TypeError):
            asked.append((parsedate_to_datetime(retry_after) - datetime.now(timezone.utc)).total_seconds())
    return max(asked, default=None)


def _trouble(error: BaseException) -> str:
    response = failed_response(error)
    if response is None:
        return f"The connection to the hub failed ({first_line(error)[:200]})."
    if response.status_code != 429:
        return f"The hub is out of service (HTTP {response.status_code})."
    if huggingface_hub.get_token():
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


def ask_hub(request: Callable[[], T], what: str, seconds_without_answer: float = RETRY_SECONDS) -> T:
    """Repeats `request` until the hub serves it. An error that is not about the hub is raised as it is."""

    def pause_after(failure: Failure) -> float | None:
        error = failure.error
        if isinstance(error, UserError):
            return None
        response = failed_response(error)
        if not _will_pass(error):
            if response is None:
                return None
            raise _refusal(response, what) from None
        if failure.waited >= (seconds_without_answer if response is None else RETRY_SECONDS):
            raise UserError(
                f"{what} cannot be fetched, after waiting for {failure.waited:,.0f} s. {_trouble(error)} "
                "Check --dataset and the network, then run the same command. It keeps what is done."
            ) from None
        asked = None if response is None else _seconds_asked_for(response.headers)
        # The extra second makes up for the hub's rounding.
        pause = min(2 ** (failure.count - 1), _LONGEST_PAUSE_SECONDS) if asked is None else max(asked, 0) + 1
        alert(f"{_trouble(error)} Asking for {what} again in {pause:,.0f} s.")
        return pause

    return retry(request, pause_after)


@dataclass
class Download:
    """One file to download. With no `folder` it goes to the hub's cache, from which nothing is ever deleted."""

    dataset: str
    revision: str
    name: str  # The path in the repository.
    size: int
    sha256: str | None  # The hub lists it for large files only.
    folder: Path | None
    _checked: Path | None = None

    def __str__(self) -> str:
        return f"{self.name} of {self.dataset}"

    def _copies(self) -> list[Path]:
        """Returns the finished copies on this machine, which may be damaged."""
        cached = huggingface_hub.try_to_load_from_cache(
            self.dataset, self.name, revision=self.revision, repo_type="dataset"
        )
        places = [self.folder / self.name] if self.folder else []
        places += [Path(cached)] if isinstance(cached, str) else []
        return [path for path in places if path.is_file()]

    def bytes_to_fetch(self) -> int:
        return 0 if self._copies() else self.size

    def _is_intact(self, path: Path) -> bool:
        if path.stat().st_size != self.size:
            return False
        if self.sha256 is None:
            return True
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(_BYTES_HASHED_AT_ONCE):
                digest.update(block)
        return digest.hexdigest() == self.sha256

    def path(self) -> Path:
        """Returns an intact copy, which is downloaded if this machine has none."""
        if self._checked is None:
            self._checked = next(filter(self._is_intact, self._copies()), None) or self._download()
        return self._checked

    def _download(self) -> Path:
        def pause_after(failure: Failure) -> float | None:
            return 0 if isinstance(failure.error, _Damaged) and failure.count < _DOWNLOADS_OF_A_DAMAGED_FILE else None

        return retry(self._download_once, pause_after)

    def _download_once(self) -> Path:
        target = self.folder or Path(huggingface_hub.constants.HF_HUB_CACHE)
        if damaged := self._copies():
            alert(f"{damaged[0]} is not what the hub lists, so the file is downloaded again.")
        try:
            self._check_room(target)
            path = ask_hub(self._request, str(self))
        except OSError as error:
            raise UserError(
                f"{self} cannot be saved in {target}: {first_line(error)}. Mend that, and run the same command."
            ) from None
        if not self._is_intact(path):
            raise _Damaged(
                f"{self} arrives damaged each time. Check your proxy or HF_ENDPOINT, and run the same command."
            )
        self._delete_unfinished_downloads()
        return path

    def _delete_unfinished_downloads(self) -> None:
        """Deletes the partial files that killed downloads leave, since newer clients give each try its own file."""
        for path in [*self.folder.rglob("*.incomplete")] if self.folder else ():
            path.unlink()

    def _check_room(self, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        usage = shutil.disk_usage(target)
        arrived = sum(path.stat().st_size for path in target.rglob("*.incomplete")) if self.folder else 0
        if usage.total and usage.free + arrived < self.size:
            raise UserError(
                f"There is too little disk space: {self} needs {amount(self.size)}, and {target} has "
                f"{amount(usage.free)} free. Make room, and run the same command. It keeps what is done."
            )

    def _request(self) -> Path:
        try:
            path = huggingface_hub.hf_hub_download(
                self.dataset,
                self.name,
                repo_type="dataset",
                revision=self.revision,
                local_dir=self.folder,
                force_download=bool(self._copies()),  # The client would hand back the damaged copy.
            )
        except Exception as error:
            is_about_the_disk = isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError)
            if is_about_the_disk or failed_response(error) is not None:
                raise
            # A short file is a bare OSError, and the Xet transfer's failures have no class of their own either.
            raise BrokenTransfer(first_line(error)) from error
        return Path(path)

    def release(self) -> None:
        if self.folder:
            (self.folder / self.name).unlink(missing_ok=True)
            self._checked = None
