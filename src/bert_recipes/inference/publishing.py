"""Uploads an export to the Hugging Face hub. The repository is private unless the user says otherwise."""

from collections.abc import Sequence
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

    def check(self) -> None:
        """Refuses now what would otherwise show only after the export."""
        try:
            validate_repo_id(self.name)
        except HFValidationError:
            raise UserError(f"'{self.name}' is no name of a repository. Give --push_to_hub as USER/NAME.") from None

    def _files_in_existing(self, api: HfApi, name: str) -> list[str]:
        info = api.model_info(name)
        if info.private and self.is_public:
            raise UserError(f"{name} exists, and is private. Make it public on the hub, or leave out --public.")
        if not info.private and not self.is_public:
            raise UserError(f"{name} exists, and is public. To publish there, add --public.")
        files = [file.rfilename for file in info.siblings or ()]
        if "config.json" in files and not self.overwrite:
            raise UserError(f"{name} already holds a model. Pass --overwrite to replace it, or name another.")
        return files

    def _upload(self, folder: Path, files: Sequence[str], replaced: Sequence[str]) -> str:
        api = HfApi()
        try:
            name, present = api.create_repo(self.name, private=not self.is_public).repo_id, []
        except HfHubHTTPError as error:
            if _status(error) not in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN):  # A token may serve one repository.
                raise
            name = self.name if "/" in self.name else f"{api.whoami()['name']}/{self.name}"
            if _status(error) == HTTPStatus.FORBIDDEN and not api.repo_exists(name):
                raise
            present = self._files_in_existing(api, name)
        stale = [file for file in present if file not in files and any(fnmatch(file, old) for old in replaced)]
        additions = [CommitOperationAdd(file, folder / file) for file in files]
        api.create_commit(name, [*additions, *map(CommitOperationDelete, stale)], commit_message="Upload the model")
        return name

    def upload(self, folder: Path, files: Sequence[str], replaced: Sequence[str]) -> None:
        """Uploads `files` in one commit, which also deletes an earlier model's files that match `replaced`."""
        again = f"The export is in {folder}. To upload it, run the same command with --overwrite."
        try:
            name = self._upload(folder, files, replaced)
        except UserError as error:
            raise UserError(f"{error} {again}") from None
        except Exception as error:  # The hub's client and its HTTP library each raise their own kinds.
            if _status(error) in _REFUSED:
                cause = "the token may not write there" if get_token() else "there is no token"
                raise UserError(
                    f"The hub refuses {self.name}, as {cause}. Set HF_TOKEN to one with write access. {again}"
                ) from None
            reason = getattr(error, "server_message", None) or first_line(error)
            raise UserError(f"The upload to {self.name} failed: {reason.rstrip('.')}. {again}") from None
        say(f"Uploaded {len(files)} files to {name}, which is {'public' if self.is_public else 'private'}.")
