"""Tells from the names of local files whether they are a data set's splits.

Splits have names that differ only in the split's word, as `wiki.train.raw` and `wiki.valid.raw` do. In a title, such
as `the-acid-test.txt`, that word means nothing. Where the names can be read both ways, the user is asked.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from bert_recipes.console import notice
from bert_recipes.errors import UserError
from bert_recipes.readers.files import file_kind, unpacked_name
from bert_recipes.readers.folders import PROSE_ENDINGS
from bert_recipes.readers.inputs import VALIDATION_NAMES

SplitByName = Literal["auto", "yes", "no"]

_SPLITS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    **dict.fromkeys(VALIDATION_NAMES, "val"),
}
_HDF5_SPLITS = _SPLITS | {"test": "val", "eval": "val"}  # NVIDIA's and MLPerf's words.
_FILLERS = ("", "data", "dataset", "set", "split", "shard", "shards", "part", "text", "texts", "corpus")
_SHARD_NUMBER = re.compile(r"\d+-of-\d+(-[0-9a-f]+\b)?")


class _Mark(NamedTuple):
    """A split's word in the name of a file, or of a folder above it."""

    word: str
    split: str
    rest: tuple[str, str]  # The name's words before and after it, without numbers and fillers.
    folder: tuple[str, ...]  # Where that name is.

    @property
    def is_bare(self) -> bool:
        return not any(self.rest)

    @property
    def is_validation(self) -> bool:
        """Whether the word is `val`, `valid` or `validation`. The others are everyday words too."""
        return self.word.startswith("val")


def _marks(path: Path) -> Iterator[_Mark]:
    """Yields the marks of a relative path, the outermost first."""
    splits = _HDF5_SPLITS if file_kind(path) == "HDF5" else _SPLITS
    file = unpacked_name(path)
    stem = file.stem if file_kind(path) or file.suffix in PROSE_ENDINGS else file.name  # `wiki.valid` has no ending.
    for depth, name in enumerate([*path.parts[:-1], stem]):
        words = [word for word in re.split(r"[\W\d_]+", _SHARD_NUMBER.sub("", name.lower())) if word not in _FILLERS]
        for place, word in enumerate(words):
            if word in splits:
                rest = " ".join(words[:place]), " ".join(words[place + 1 :])
                yield _Mark(word, splits[word], rest, path.parts[:depth])


class _Layout:
    """The marks of all files. A mark is paired if one of the other side, training or held out, has the same rest."""

    def __init__(self, files: Sequence[Path]) -> None:
        paths = [Path(os.path.normpath(file.absolute())) for file in files]
        common = os.path.commonpath([path.parent for path in paths])
        self._paths = {file: path.relative_to(common) for file, path in zip(files, paths, strict=True)}
        self.marks = {file: [*_marks(path)] for file, path in self._paths.items()}
        self._folders = defaultdict[tuple[bool, tuple[str, str]], set[tuple[str, ...]]](set)
        for marks in self.marks.values():
            for mark in marks:
                self._folders[mark.split == "train", mark.rest].add(mark.folder)
        self.has_train = any(is_train for is_train, _ in self._folders)
        self.paired = {file: first for file, marks in self.marks.items() if (first := self._first_paired(marks))}
        self.unmarked = [file for file, marks in self.marks.items() if not marks]
        unpaired = (file for file in files if file not in self.paired)
        self.stray = {file: mark for file in unpaired for mark in self.marks[file] if mark.split != "train"}

    def _partners(self, mark: _Mark) -> set[tuple[str, ...]]:
        return self._folders.get((mark.split != "train", mark.rest), set())

    def _first_paired(self, marks: list[_Mark]) -> _Mark | None:
        side_by_side = [mark for mark in marks if mark.folder in self._partners(mark)]
        return next(iter(side_by_side or filter(self._partners, marks)), None)

    def _odd_one_among_pairs(self) -> Path | None:
        """Returns a file beside or below the paired names that makes them doubtful as splits."""
        marks = {*self.paired.values()}
        scopes = {mark.folder if mark.folder in self._partners(mark) else () for mark in marks}
        certain = {mark.folder for mark in marks if mark.is_validation and mark.folder in self._partners(mark)}
        for file in (*self.stray, *self.unmarked):
            folder = self._paths[file].parts[:-1]
            is_near = any(folder[:depth] in scopes for depth in range(len(folder) + 1))
            if is_near and (file in self.stray or folder not in certain):
                return file
        return None

    def verdict(self) -> bool | tuple[Path, Path]:
        """Returns whether the names are splits. If that is unclear, it returns two files that show why."""
        if not self.has_train or not (self.paired or self.stray):
            return False
        if self.paired:
            held_out = next(file for file, mark in self.paired.items() if mark.split != "train")
            return (held_out, odd) if (odd := self._odd_one_among_pairs()) else True
        strays = self.stray.values()
        if not self.unmarked and all(mark.is_bare for mark in strays) and any(mark.is_validation for mark in strays):
            return True  # As in wiki-train.txt, books-train.txt and val.txt.
        trains = {file: mark for file, marks in self.marks.items() for mark in marks if mark.split == "train"}
        has_bare_train = any(mark.is_bare for mark in trains.values())
        for file, mark in self.stray.items():
            is_data_file = file_kind(file, named=True) != "text"  # It has many documents, so its name is no title.
            signs = (mark.is_bare or has_bare_train, mark.is_validation, not self.unmarked)
            if is_data_file or sum(signs) > 1:
                return file, next(iter(trains))
        return False


def splits_by_name(files: Sequence[Path], answer: SplitByName | None) -> dict[Path, str]:
    """Returns the split of each file that names one, or nothing if they are all ordinary documents.

    `answer` is the value of `--split_by_name`. It is None for a command that lacks the flag.
    """
    if answer == "no":
        return {}
    layout = _Layout(files)
    if answer == "yes" or (file_kind(files[0]) == "HDF5" and (layout.has_train or layout.unmarked)):
        return {file: layout.paired.get(file, marks[-1]).split for file, marks in layout.marks.items() if marks}
    verdict = layout.verdict()
    if isinstance(verdict, tuple):
        fix = "Pass --split_by_name yes to split the files by their names, or no to train on them all."
        raise UserError(
            f"{verdict[0]} may be a held-out split or, beside {verdict[1]}, ordinary text. "
            + (fix if answer else "Name the files or the folder that you mean.")
        )
    if verdict:
        return {file: mark.split for file, mark in (layout.paired or layout.stray).items()}
    doubtful = [file for file, mark in layout.stray.items() if layout.has_train or mark.is_bare]
    if answer and doubtful:
        notice(f"{doubtful[0]} is read as ordinary text. If it is a split, pass --split_by_name yes.")
    return {}
