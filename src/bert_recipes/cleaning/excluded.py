"""Removes the sentences that overlap the files of `--exclude`.

Every text in such a file counts, whichever column or key it is in, so none has to be named.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bert_recipes.cleaning.addresses import masked
from bert_recipes.console import held_notices, say
from bert_recipes.errors import UserError
from bert_recipes.labelled.columns import ColumnSpec
from bert_recipes.labelled.load import has_a_tag_a_word, read_file
from bert_recipes.labelled.options import LabelledOptions
from bert_recipes.labelled.row_labels import items_of
from bert_recipes.readers.decoding import record_lines
from bert_recipes.readers.files import content_kind, read_documents
from bert_recipes.readers.folders import expand, files_in
from bert_recipes.readers.options import ReadOptions, without_settings
from bert_recipes.readers.records import json_records, open_columnar
from bert_recipes.readers.tables import open_table, parsed_rows, split_line
from bert_recipes.tokenization.shingles import HashedWords, Hashes, HashIndex, hashed_words
from bert_recipes.tokenization.word_breaks import UNSPACED, sentences

_RUN = 10  # So many words in a row are an overlap. A shorter text must be there whole.
_FEWEST_ANYWHERE = 6  # A text of fewer words must also be a whole sentence there.
_FEWEST_WORDS = 3  # Anything shorter is a label, an id or a stock phrase.
_OPTIONS = ReadOptions()
_FASTTEXT_LABEL = re.compile(r"__label__\S+")
_SPACE_IN_UNSPACED = re.compile(f"(?<={UNSPACED.pattern}) (?={UNSPACED.pattern})")


def _texts_in(value: Any) -> Iterator[str]:
    """Yields the texts of a record, at any depth. A list of words is one text."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list) and value and all(isinstance(item, str) and " " not in item for item in value):
        yield from (" ".join(value), *value)
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _cells(path: Path) -> Iterator[str]:
    """Where quote marks can be read in two ways, it yields both readings."""
    delimiter = open_table(path, _OPTIONS, lambda cells: False).delimiter
    for _, cells, lines in parsed_rows(path, _OPTIONS, delimiter, 0, quoting=True):
        yield from cells or ()
        if cells is None or len(lines) > 1:
            yield from (cell for line in lines for cell in split_line(line, delimiter))


def _texts_of(path: Path) -> Iterator[str]:
    kind = content_kind(path, _OPTIONS)
    if kind in ("text", "table") and has_a_tag_a_word(LabelledOptions(train_file=str(path))):
        rows = read_file(str(path), _OPTIONS, ColumnSpec(tagging=True)).rows
        yield from (" ".join(map(str, items_of(row.texts[0]))) for row in rows)
    if kind == "json":
        yield from (text for _, record in json_records(path, _OPTIONS, "text") for text in _texts_in(record))
    elif kind in ("Parquet", "Arrow"):
        with open_columnar(path, kind == "Parquet") as reader:
            for batch in reader.iter_batches() if kind == "Parquet" else reader:
                yield from _texts_in(batch.to_pylist())
    elif kind == "table":
        yield from _cells(path)
    elif kind == "FASTA":
        yield from map(str, read_documents(path, _OPTIONS))
    elif kind == "text" and ".conll" not in path.name.lower():
        yield from (cell for line in record_lines(path, _OPTIONS) for cell in _FASTTEXT_LABEL.sub("", line).split("\t"))


def _files_of(name: str, out: Path) -> list[Path]:
    files = []
    for path in expand(name, _OPTIONS):
        if not path.exists():
            raise UserError(f"--exclude: {path} does not exist. Give labelled files, BEIR folders or plain text.")
        folder = path.parent.parent if path.parent.name == "qrels" else path
        if (folder / "qrels").is_dir():
            files += sorted([*folder.glob("corpus.jsonl*"), *folder.glob("queries.jsonl*")])
        elif path.is_dir():
            tagged = sorted(path.rglob("[!.]*.conll*"))
            others = {file for file in path.rglob("[!.]*") if file.is_file()} - {*tagged}
            files += tagged + (files_in(path, _OPTIONS, out) if others else [])
        else:
            files.append(path)
    return files


def _hashes_of(texts: Iterable[str]) -> tuple[list[Hashes], set[int]]:
    hashes, sizes = [], set()
    for text in (form for written in texts for form in {written, masked(written, Counter())}):
        if len(words := HashedWords(_SPACE_IN_UNSPACED.sub("", text))) >= _FEWEST_WORDS:
            hashes.append(words.shingles(_RUN))
            sizes.add(min(len(words), _RUN))
    return hashes, sizes


def read_excluded(names: Sequence[str], out: Path) -> tuple[Hashes, list[int]]:
    """Returns the sorted hashes of what must not be in the corpus, and the numbers of words that they stand for."""
    hashes: list[Hashes] = []
    sizes: set[int] = set()
    for name in names:
        with without_settings("--exclude"), held_notices():
            own, own_sizes = _hashes_of(text for file in _files_of(name, out) for text in _texts_of(file))
        if not own:
            raise UserError(f"--exclude: {name} has no text of {_FEWEST_WORDS} words or more. Give other files.")
        say(f"exclude: {name}, {len(own):,} texts")
        hashes.append(np.unique(np.concatenate(own)))
        sizes |= own_sizes
    return np.unique(np.concatenate(hashes)), sorted(sizes)


class Excluded:
    def __init__(self, hashes: Hashes, sizes: Sequence[int]) -> None:
        self._index = HashIndex(hashes)
        self._sizes = sizes

    def stripped(self, text: str) -> tuple[str, list[str]]:
        """Returns what is left, and the sentences that are removed."""
        words = hashed_words(text)
        runs = [words.runs(size) for size in self._sizes]
        if not len(self._index.find(np.concatenate(runs))[0]):
            return text, []
        by_size = zip(self._sizes, runs, strict=True)
        found = [(first, first + size) for size, own in by_size for first in self._index.find(own)[0]]
        pieces = sentences(text)
        ends = np.fromiter(itertools.accumulate(map(len, pieces)), np.int64)
        sentence_of = [-1, *np.searchsorted(ends, words.starts, side="right").tolist(), -1]  # From word -1.
        gone: set[int] = set()
        for first, stop in found:
            is_whole = sentence_of[first] != sentence_of[first + 1] and sentence_of[stop] != sentence_of[stop + 1]
            if is_whole or stop - first >= _FEWEST_ANYWHERE:
                gone.update(range(sentence_of[first + 1], sentence_of[stop] + 1))
        kept: list[str] = []
        for number, piece in enumerate(pieces):
            if number not in gone:
                kept.append(piece)
            elif kept and piece.endswith("\n") and not kept[-1].endswith("\n"):
                kept[-1] = kept[-1].rstrip(" ") + "\n"
        return "".join(kept), [pieces[number].strip() for number in sorted(gone)]
