"""Uploads an export to the Hugging Face hub. The repository is private unless the user says otherwise."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, validate_repo_id

from bert_recipes.checkpoints.metadata import read_metadata
from bert_recipes.console import notice, say
from bert_recipes.errors import UserError, first_line
from bert_recipes.inference.edits import CARD, CONFIG, edited_files
from bert_recipes.inference.replacing import STANDARD_FILES

_OF_ANY_MODEL = ("*.bin", "*.safetensors", "*.onnx", "*.gguf", "*.model", "vocab.*", "merges.txt", "added_tokens.json")
_REFUSED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@dataclass(frozen=True)
class _Contents:
    """What a repository holds at one commit."""

    commit: str | None
    files: list[str]
    of_model: list[str] = field(default_factory=list)  # Those that go when its model is replaced.
    is_export: bool = False  # Then `of_model` are exactly what was uploaded from here.


def _download(info: ModelInfo, file: str) -> bytes:
    url = f"{HfApi().endpoint}/{info.id}/resolve/{info.sha or 'main'}/{quote(file)}"
    response = get_session().get(url, headers=build_hf_headers(), timeout=60)
    hf_raise_for_status(response)
    return response.content


def _export_config(info: ModelInfo, files: list[str]) -> dict[str, Any]:
    """Returns the repository's config if it is that of an export, and else an empty one."""
    content = _download(info, CONFIG) if CONFIG in files else b"{}"
    with contextlib.suppress(ValueError, TypeError):
        if read_metadata(config := json.loads(content)):
            return config
    return {}


def _refuse_edited(info: ModelInfo, config: dict[str, Any], files: list[str]) -> None:
    large = {file.rfilename: file.lfs.sha256 for file in info.siblings or () if file.lfs}

    def sha256(file: str) -> str:
        return large.get(file) or hashlib.sha256(_download(info, file)).hexdigest()

    if edited := edited_files(config, files, sha256, lambda file: _download(info, file)):
        raise UserError(
            f"{', '.join(edited)} in {info.id} changed after the upload, and the changes would be lost. "
            "Rename or delete what has changed on the hub, or name another repository."
        )


@dataclass(frozen=True)
class Repository:
    name: str
    is_public: bool = False
    overwrite: bool = False

    def _contents(self, api: HfApi) -> _Contents | None:
        """Returns None if there is no such repository. It raises if the upload would do what was not asked for."""
        name = self._full_name(api)
        try:
            info = api.model_info(name, files_metadata=True)
        except HfHubHTTPError as error:
            if _status(error) != HTTPStatus.NOT_FOUND:
                raise
            return None
        if info.private and self.is_public:
            raise UserError(f"{name} exists, and is private. Make it public on the hub, or leave out --public.")
        if not info.private and not self.is_public:
            raise UserError(f"{name} exists, and is public. To publish there, add --public.")
        files = [file.rfilename for file in info.siblings or ()]
        usual = [file for file in files if any(fnmatch(file, pattern) for pattern in STANDARD_FILES)]
        in_the_way = usual or [file for file in files if any(fnmatch(file, pattern) for pattern in _OF_ANY_MODEL)]
        if in_the_way and not self.overwrite:
            held = "a model" if CONFIG in usual else ", ".join(in_the_way)
            raise UserError(f"{name} already holds {held}. Pass --overwrite to upload over it, or name another.")
        if not (config := _export_config(info, files)):
            return _Contents(info.sha, files, [file for file in usual if file != CARD])
        ours = [file for file in files if file in read_metadata(config).get("files", usual)]
        if CARD in ours and b"- bert-recipes" not in _download(info, CARD):  # The user's own card has none of our tags.
            ours.remove(CARD)
        _refuse_edited(info, config, ours)
        return _Contents(info.sha, files, ours, is_export=True)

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
            self._contents(api)

    def upload(self, folder: Path, files: Sequence[str]) -> None:
        """Uploads `files` in one commit, which also deletes the rest of an earlier model. The user's own card stays."""
        with self._explained(f"The export is in {folder}. To upload it, run the same command with --overwrite.") as api:
            name = self._full_name(api)
            if (held := self._contents(api)) is None:
                api.create_repo(name, private=not self.is_public)
                held = _Contents(None, [])
            theirs = [file for file in files if file in held.files and file not in held.of_model]
            if (others := [file for file in theirs if file != CARD]) and (held.is_export or not self.overwrite):
                raise UserError(
                    f"{others[0]} in {name} is no file of an export, and would be replaced. Rename it there."
                )
            if CARD in theirs:
                notice(f"The {CARD} of {name} is your own, so it stays. This model's card is {folder / CARD}.")
            additions = [
                CommitOperationAdd(file, folder / file) for file in files if file != CARD or CARD not in theirs
            ]
            deletions = [CommitOperationDelete(file) for file in held.of_model if file not in files]
            api.create_commit(
                name, [*additions, *deletions], commit_message="Upload the model", parent_commit=held.commit
            )
        say(f"Uploaded {len(additions)} files to {name}, which is {'public' if self.is_public else 'private'}.")
