"""Uploads an export to the Hugging Face hub. The repository is private unless the user says otherwise."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from bert_recipes.console import say
from bert_recipes.errors import UserError, first_line

_REFUSED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@dataclass(frozen=True)
class Repository:
    name: str
    is_public: bool = False
    overwrite: bool = False

    def _existing_files(self, api: HfApi) -> list[str] | None:
        """Returns None if there is no such repository. It raises if the upload would do what was not asked for."""
        name = self._full_name(api)
        try:
            info = api.model_info(name)
        except HfHubHTTPError as error:
            if _status(error) != HTTPStatus.NOT_FOUND:
                raise
            return None
        if info.private and self.is_public:
            raise UserError(f"{name} exists, and is private. Make it public on the hub, or leave out --public.")
        if not info.private and not self.is_public:
            raise UserError(f"{name} exists, and is public. To publish there, add --public.")
        files = [file.rfilename for file in info.siblings or ()]
        if "config.json" in files and not self.overwrite:
            raise UserError(f"{name} already holds a model. Pass --overwrite to replace it, or name another.")
        return files

    def _full_name(self, api: HfApi) -> str:
        return self.name if "/" in self.name else f"{api.whoami()['name']}/{self.name}"

    @contextlib.contextmanager
    def _explained(self, outcome: str) -> Iterator[HfApi]:
        try:
            yield HfApi()
        except UserError as error:
            raise UserError(f"{error} {outcome}") from None
        except Exception as error:  # The hub's client and its HTTP library each raise their own kinds.
            if _status(error) in _REFUSED or not get_token():
                cause = "the token may not write there" if get_token() else "there is no token"
                raise UserError(
                    f"The hub refuses {self.name}, as {cause}. Set HF_TOKEN to one with write access. {outcome}"
                ) from None
            reason = getattr(error, "server_message", None) or first_line(error)
            raise UserError(f"The upload to {self.name} failed: {reason.rstrip('.')}. {outcome}") from None

    def check(self) -> None:
        """Refuses before the export what would otherwise show only after it."""
        try:
            validate_repo_id(self.name)
        except HFValidationError:
            raise UserError(f"'{self.name}' is no name of a repository. Give --push_to_hub as USER/NAME.") from None
        with self._explained("Nothing is written.") as api:
            self._existing_files(api)

    def upload(self, folder: Path, files: Sequence[str], replaced: Sequence[str]) -> None:
        """Uploads `files` in one commit, which also deletes an earlier model's files that match `replaced`."""
        with self._explained(f"The export is in {folder}. To upload it, run the same command with --overwrite.") as api:
            name, present = self._full_name(api), self._existing_files(api)
            if present is None:
                api.create_repo(name, private=not self.is_public)
            stale = [
                file for file in present or () if file not in files and any(fnmatch(file, old) for old in replaced)
            ]
            additions = [CommitOperationAdd(file, folder / file) for file in files]
            api.create_commit(name, [*additions, *map(CommitOperationDelete, stale)], commit_message="Upload the model")
        say(f"Uploaded {len(files)} files to {name}, which is {'public' if self.is_public else 'private'}.")
