"""Records an export's files with their checksums, so that a later export can tell what has been edited since."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from bert_recipes.checkpoints.metadata import read_metadata, write_metadata
from bert_recipes.inference.earlier_cards import is_as_written

CONFIG = "config.json"
CARD = "README.md"
_CHUNK = 1 << 20


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def _config_sha256(config: dict[str, Any]) -> str:
    """Covers the config's values, but for the checksums, which it holds itself."""
    config = dict(config)
    write_metadata(config, {**read_metadata(config), "sha256": {}})
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()


def with_checksums(config: dict[str, Any], folder: Path, edited: Iterable[str] = ()) -> dict[str, Any]:
    """Returns the config of the export in `folder`, with the names and the checksums of its files.

    The `edited` ones hold a user's work from an earlier export. They get no checksum, and so still count as edited.
    """
    config, names = dict(config), files_in(folder)
    write_metadata(config, {**read_metadata(config), "files": names})
    checksums = {name: _config_sha256(config) if name == CONFIG else file_sha256(folder / name) for name in names}
    write_metadata(config, {**read_metadata(config), "sha256": checksums | dict.fromkeys(edited, "")})
    return config


def edited_files(
    config: dict[str, Any], names: Iterable[str], sha256: Callable[[str], str], read: Callable[[str], bytes]
) -> list[str]:
    """Returns those of an export's files that are not as it wrote them. `sha256` and `read` take a file's name."""
    if (recorded := read_metadata(config).get("sha256")) is None:
        return [name for name in names if name == CARD and not is_as_written(read(name).decode(errors="replace"))]
    return [
        name for name in names if recorded.get(name) != (_config_sha256(config) if name == CONFIG else sha256(name))
    ]


def edited_in(folder: Path, config: dict[str, Any], names: Iterable[str]) -> list[str]:
    """Returns the `edited_files` of an export on this machine."""
    return edited_files(
        config, names, lambda name: file_sha256(folder / name), lambda name: (folder / name).read_bytes()
    )
