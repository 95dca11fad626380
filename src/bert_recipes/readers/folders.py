"""Finds the files of documents that paths, folders and patterns stand for. What it leaves out, it names."""

import codecs
import glob
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.readers.decoding import first_bytes
from bert_recipes.readers.files import READABLE, file_kind, unpacked_name
from bert_recipes.readers.options import ReadOptions

PROSE_ENDINGS = (".md", ".markdown", ".rst", ".org", ".adoc", ".tex", ".raw", ".tokens")
# These are not read, even if their bytes look like text. No language's code, such as .pl or .ts, may be among them.
_NO_PROSE = re.compile(
    r"~$|\.(pdf|rtf|eps|svg|x?html?|xml|tmx|conllu?|ipynb|py|sh|bat|js|css|ya?ml|toml|ini|cfg|lock"
    r"|md5|sha\d+|fai|idx|bak|orig|tmp|part|crdownload"
    r"|png|jpe?g|gif|webp|tiff?|mp[34]|wav|docx?|pptx?|xls|od[tsp]|epub|zip|tar|bin|npy|pkl|safetensors)$"
)
_BINARY = re.compile(rb"[\0-\x06]")
_OWN_FILES_OF_DATASETS = re.compile(r"state\.json|dataset_info\.json|.*\.arrow")
CLEANING, CLEANED = ".cleaning", ".report.json"  # In the folder of `clean`: its unfinished work, and its report.
_SIGNS_OF_OUTPUT = ("manifest.json", "config.json", "auto.json", ".incomplete", ".export", CLEANING, CLEANED)


def _is_data(name: str) -> bool:
    """Returns False for a hidden file, the description of a saved data set, or a spreadsheet's lock file."""
    return name != "dataset_dict.json" and not name.startswith((".", "~$"))


def _holds_documents(path: Path, options: ReadOptions) -> bool:
    """Returns whether a file that nobody named is read. If its ending says nothing, its first bytes decide."""
    name = unpacked_name(path)
    if file_kind(path):
        return True
    if _NO_PROSE.search(name.name) or not path.is_file():
        return False
    start = first_bytes(path)
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in " ".encode(options.encoding)
    is_binary = len(_BINARY.findall(start)) > max(len(start) / 100, 1)  # A stray NUL is for the reader to report.
    return bool(start.strip()) and (name.suffix in PROSE_ENDINGS or is_wide or not is_binary)


def note_left_out(files: Sequence[Path], reason: str) -> None:
    """Names the files that are not read, by their endings. An empty one is no loss."""
    if files := [file for file in files if not file.exists() or file.stat().st_size]:
        endings = Counter(unpacked_name(file).suffix or "with no ending" for file in files).most_common(8)
        notice(
            f"{len(files):,} file(s) {reason}, and are left out: {', '.join(f'{n:,} {end}' for end, n in endings)}, "
            f"such as {files[0]}. To read one as text, name it by its path or a pattern."
        )


def _readable(found: Sequence[Path], where: object, options: ReadOptions) -> list[Path]:
    readable = [path for path in found if path.is_dir() or _holds_documents(path, options)]
    if not readable:
        raise UserError(f"{where} has no file that can be read. Give {READABLE} files, or name text files one by one.")
    note_left_out(sorted({*found} - {*readable}), f"in {where} are neither plain text nor of a format that is read")
    return readable


def expand(name: str, options: ReadOptions) -> list[Path]:
    """Returns the path `name`, or its matches if it is a pattern that the shell did not expand."""
    path = Path(name).expanduser()
    if path.exists() or not re.search(r"[*?[]", name):
        return [path]
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    folders = {match for match in matches if match.is_dir()}
    outermost = [match for match in matches if not any(parent in folders for parent in match.parents)]
    kept = [match for match in outermost if match.is_dir() or _is_data(match.name)]
    if not kept:
        raise UserError(f"--dataset: nothing matches {name}. Check the pattern and the current folder.")
    is_named = re.fullmatch(r"\.\w+", path.suffix)  # `*.html` names that ending, and `*` names none.
    return kept if is_named else _readable(kept, name, options)


def _files_among(folder: Path, names: Sequence[str]) -> list[Path]:
    """Returns a folder's files. If `datasets` saved it, that library's caches and descriptions are left out."""
    names = [*filter(_is_data, names)]
    try:
        saved = [folder / file["filename"] for file in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return [folder / name for name in names]
    return saved + [folder / name for name in names if not _OWN_FILES_OF_DATASETS.fullmatch(name)]


def _check_is_output(out: Path) -> None:
    """Refuses an output folder within the input if it has files of the user's, since it is not read."""
    if not any((out / name).exists() for name in _SIGNS_OF_OUTPUT) and any(out.glob("[!.]*")):
        raise UserError(f"{out} is a part of the input, and has files that would not be read. Write to another folder.")


def files_in(folder: Path, options: ReadOptions, out: Path) -> list[Path]:
    """Returns the files of documents in a folder and below it, apart from those in the output folder `out`."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be listed: {error.strerror}. Mend that, or move it away.")

    found = []
    skipped = out.resolve()
    visited = {skipped, folder.resolve()}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if CLEANING in folders and CLEANED not in names:
            raise UserError(f"{parent} has an unfinished cleaning. Run that command again, or delete that folder.")
        real = {Path(parent, name).resolve(): name for name in sorted(folders, reverse=True) if name[0] != "."}
        if skipped in real:
            _check_is_output(out)
        folders[:] = sorted(name for path, name in real.items() if path not in visited)
        visited |= real.keys()
        found += _files_among(Path(parent), names)
    return _readable(sorted(found), folder, options)
