"""Puts an export's files into a folder, so that a kill at any point leaves the earlier export or the new one.

The folder may be a mount point and may hold the user's own files, so it cannot be swapped as a whole. Instead, each of
the export's names first becomes a link through `.export/current`. One rename then turns them all from old to new.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from bert_recipes.checkpoints.metadata import read_metadata
from bert_recipes.checkpoints.reader import EXTRAS_FILE
from bert_recipes.console import notice
from bert_recipes.durable import flush_to_disk, write_durably
from bert_recipes.encoders import sentence
from bert_recipes.encoders.mosaic import CONFIGURATION, MODELING
from bert_recipes.errors import UserError, first_line
from bert_recipes.inference.edits import CONFIG, edited_in, files_in

# What exports wrote before they recorded their files.
STANDARD_FILES = (
    *("config.json", "README.md", "model.onnx", EXTRAS_FILE, f"{CONFIGURATION}.py", f"{MODELING}.py"),
    *("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", *sentence.FILES),
)
_SCRATCH = ".export"
_JOURNAL = f"{_SCRATCH}/files.json"  # The names of both exports' files. It exists while they are being swapped.


def _inside(names: list[str]) -> list[str]:
    return [name for name in names if not Path(name).is_absolute() and ".." not in Path(name).parts]


def _journal(out: Path) -> list[str]:
    return _inside(json.loads((out / _JOURNAL).read_bytes())) if (out / _JOURNAL).exists() else []


def _recorded_files(out: Path) -> list[str]:
    """Returns the files of the export in `out`. There are none if it holds no export."""
    try:
        metadata = read_metadata(json.loads((out / "config.json").read_bytes()))
        usual = [path.relative_to(out).as_posix() for pattern in STANDARD_FILES for path in out.glob(pattern)]
        return _inside(metadata.get("files", usual)) if metadata else []
    except (OSError, ValueError, TypeError):
        return []


def _refuse_edited(out: Path) -> None:
    if not (names := [name for name in _recorded_files(out) if (out / name).is_file()]):
        return
    try:
        config = json.loads((out / CONFIG).read_bytes())
        edited = edited_in(out, config, names)
    except OSError as error:
        raise UserError(f"{out} cannot be read: {first_line(error)}. Name another folder.") from None
    if edited:
        fix = "Name another folder" + ("" if CONFIG in edited else ", or move what has changed out of this one")
        raise UserError(f"{', '.join(edited)} in {out} changed after the export, and the changes would be lost. {fix}.")


def check_destination(out: Path, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Name a new or empty folder.")
    if not out.is_dir():
        return
    if _recorded_files(out):
        if not (overwrite or (out / _SCRATCH / "first").exists()):  # That export was killed, and this is its rerun.
            raise UserError(f"{out} holds an earlier export. Pass --overwrite to replace it, or name another folder.")
        _refuse_edited(out)
    elif not _journal(out) and any(path.name[0] != "." and path.name != "lost+found" for path in out.iterdir()):
        raise UserError(f"{out} holds files that are no earlier export. Name a new or empty folder.")


def _link(path: Path, target: Path, scratch: Path) -> None:
    (scratch / "link").unlink(missing_ok=True)
    (scratch / "link").symlink_to(os.path.relpath(target, path.parent))
    (scratch / "link").replace(path)


def _settle(out: Path) -> None:
    """Replaces each link by the file that it leads to. That finishes a swap, or undoes one that had not happened."""
    for path in (out / name for name in _journal(out)):
        if path.is_symlink() and _SCRATCH in path.readlink().parts:
            if path.exists():
                path.resolve().replace(path)
            else:
                path.unlink()
        if path.parent != out:
            with contextlib.suppress(OSError):  # It is not empty.
                path.parent.rmdir()


def _can_link(out: Path, old: list[str]) -> bool:
    """Gives the old files second names in the scratch folder. Mounted buckets have no links."""
    scratch = out / _SCRATCH
    try:
        for name in (name for name in old if (out / name).exists()):
            (scratch / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            os.link((out / name).resolve(), scratch / "old" / name)
        _link(scratch / "current", scratch / "old", scratch)
    except OSError:
        return False
    return True


def _swap(out: Path, staged: Path) -> None:
    scratch = out / _SCRATCH
    old = sorted({*_recorded_files(out), *_journal(out)})
    new = files_in(staged)
    _refuse_edited(out)  # Again, as the export may have taken minutes.
    if theirs := [name for name in new if name not in old and os.path.lexists(out / name)]:
        raise UserError(f"{out / theirs[0]} is no file of the earlier export, and would be replaced. Move it away.")
    for name in new:
        (staged / name).chmod(out.stat().st_mode & 0o666)  # safetensors writes for its owner alone.
        flush_to_disk(staged / name)
    if not old:
        (scratch / "first").touch()
    write_durably(out / _JOURNAL, json.dumps(sorted({*old, *new})))
    for name in _journal(out):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
    if _can_link(out, old):
        for name in _journal(out):
            _link(out / name, scratch / "current" / name, scratch)
        _link(scratch / "current", staged, scratch)
        return
    if old:
        notice(f"{out} cannot hold links, so for a moment it holds neither export. After a kill, run this again.")
    for name in sorted(old, key=lambda name: name != "config.json"):  # That file makes the folder a model.
        (out / name).unlink(missing_ok=True)
    for name in sorted(new, key=lambda name: name == "config.json"):
        (staged / name).replace(out / name)


def _clear(out: Path) -> None:
    """Removes the scratch files, once no name leads through them."""
    _settle(out)
    for leftover in (*out.glob(f"{_SCRATCH}/*"), *out.glob(".export-*")):
        if leftover.is_dir() and not leftover.is_symlink():
            shutil.rmtree(leftover)


@contextlib.contextmanager
def replacing_export(out: Path, name: str) -> Iterator[Path]:
    """Yields a folder called `name`. Its files then replace the export in `out`, and no other file is touched."""
    is_new = not out.exists()
    try:
        _clear(out)
        (out / _SCRATCH).mkdir(parents=True, exist_ok=True)
        yield out / _SCRATCH / name
        _swap(out, out / _SCRATCH / name)
        _clear(out)
        shutil.rmtree(out / _SCRATCH)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{out} cannot be written: {first_line(error)}. Make room, or name another folder.") from None
    finally:
        with contextlib.suppress(OSError):
            _clear(out)
            (out / _SCRATCH).rmdir()  # It stays if it has a journal, which lets the next export go on.
        with contextlib.suppress(OSError):
            if is_new:
                out.rmdir()
