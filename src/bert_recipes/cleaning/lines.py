"""Removes the lines that repeat across many documents, such as menus and cookie banners.

A line goes only if it is in many more documents than its document's main text is. An article that was copied a hundred
times thus stays whole, for the step that keeps one copy. A page with no text of its own loses the lines that mostly go
from other pages. A line is known by its first and last words, without numbers, so that a date does not make it new.

The count is a join on disk: each shard writes its sorted keys, and each counting task takes one range of all of them.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bert_recipes.cleaning.shards import save_array
from bert_recipes.tokenization.shingles import HashedWords, Hashes, HashIndex, Indices

MANY_DOCUMENTS = 5
_TIMES_THE_MAIN_TEXT = 2
_MOST_REPRINTS = 25  # Text that is most of its page, and in fewer, is an article above each site's own comments.
_KEY_WORDS = 8
_PAGES_COMPARED = 1000
_KEYS_A_TASK = 20_000_000
_MAIN_CHARACTERS, _MAIN_SHARES = 80, (0.1, 0.3)  # The main text is a document's rarest lines, up to this much.
_NUMBER = re.compile(r"\d(?<![A-Za-z\d]\d)\d*(?![A-Za-z\d])")  # A pattern that starts with a class is faster.
_SENTENCE_END = re.compile(r"[.!?…。！？؟।]\W{0,3}$")
_REPLY_WORDS = 4


def _keys(text: str) -> tuple[Indices, Hashes]:
    """Returns the numbers of the lines that have words, and two rows of keys: for their starts, and for their ends."""
    words = HashedWords(_NUMBER.sub("0", text))
    bounds = np.concatenate([[0], words.starts.searchsorted((words.codes == ord("\n")).nonzero()[0]), [len(words)]])
    (numbers,) = (bounds[1:] > bounds[:-1]).nonzero()
    firsts, stops = bounds[numbers], bounds[numbers + 1]
    taken = np.minimum(stops - firsts, _KEY_WORDS)
    return numbers, words.between(np.array([firsts, stops - taken]), np.array([firsts + taken, stops]))


def _is_reply(line: str) -> bool:
    """Returns whether a line is like “Yes, sir.”, or like a number in a table."""
    is_sentence = _SENTENCE_END.search(line.rstrip()) and len(HashedWords(line)) <= _REPLY_WORDS
    return bool(is_sentence) or not any(map(str.isalpha, line))


def keys_of(text: str) -> Hashes:
    return np.unique(_keys(text)[1])


def counting_tasks(key_count: int) -> int:
    return max(math.ceil(key_count / _KEYS_A_TASK), 1)


def _in_range(keys: Hashes, task: int, tasks: int) -> Hashes:
    start, stop = (np.uint64(min((number << 64) // tasks, (1 << 64) - 1)) for number in (task, task + 1))
    return np.array(keys[np.searchsorted(keys, start) : np.searchsorted(keys, stop)])


def count(key_files: Sequence[Path], folder: Path, tasks: int, task: int) -> None:
    """Writes the keys of one range that many documents have, above their counts."""
    own = np.concatenate([_in_range(np.load(path, "r"), task, tasks) for path in key_files])
    keys, counts = np.unique(own, return_counts=True)
    save_array(
        folder / f"{task}.npy", np.stack([keys, counts.astype(np.uint64)])[:, counts >= MANY_DOCUMENTS].copy("C")
    )


class RepeatedLines:
    """Holds the counts that one shard needs. `texts` are its documents, of which it reads the first."""

    def __init__(self, key_file: Path, folder: Path, tasks: int, texts: Iterable[str]) -> None:
        own, found = np.unique(np.load(key_file)), []
        for task in range(tasks):
            table, wanted = np.load(folder / f"{task}.npy", "r"), _in_range(own, task, tasks)
            places = np.searchsorted(table[0], wanted)
            is_inside = places < table.shape[1]
            columns = table[:, places[is_inside]]
            found.append(columns[:, columns[0] == wanted[is_inside]])
        keys, self._counts = np.concatenate(found, axis=1)
        self._index = HashIndex(keys)
        seen, gone = Counter[int](), Counter[int]()
        pages = [(text, self._repeated(text, text.split("\n"))) for text in itertools.islice(texts, _PAGES_COMPARED)]
        self._compared = dict(pages)
        for _, (_, names, is_repeated) in pages:
            seen.update({*names.tolist()})
            gone.update({*names[is_repeated].tolist()})
        self._usual = {name for name, count in gone.items() if count > 1 and count > seen[name] / 2}

    def _repeated(self, text: str, lines: list[str]) -> tuple[Indices, Hashes, NDArray[np.bool_]]:
        """Returns the numbers of the lines that have words, one key for each, and whether the counts condemn it."""
        numbers, keys = _keys(text)
        names = keys[0] * np.uint64(3) + keys[1]
        counts = np.ones(keys.size, np.int64)
        where, places = self._index.find(keys.ravel())
        if not len(where):
            return numbers, names, np.zeros(len(numbers), bool)
        counts[where] = self._counts[places]
        fewest, most = np.sort(counts.reshape(2, -1), axis=0)
        order = np.argsort(most, kind="stable")
        sizes = np.cumsum([len(lines[number]) for number in numbers[order]])
        least, greatest = (share * sizes[-1] for share in _MAIN_SHARES)
        of_main_text = most[order[np.searchsorted(sizes, min(max(_MAIN_CHARACTERS, least), greatest))]]
        is_repeated = fewest >= max(MANY_DOCUMENTS, _TIMES_THE_MAIN_TEXT * of_main_text)
        if sum(len(lines[number]) for number in numbers[is_repeated & (fewest < _MOST_REPRINTS)]) > sizes[-1] / 2:
            is_repeated &= fewest >= _MOST_REPRINTS
        return numbers, names, is_repeated

    def stripped(self, text: str) -> tuple[str, list[str]]:
        """Returns what is left, and the lines that are removed. A short reply between two other lines stays."""
        if len(lines := text.split("\n")) == 1:
            return text, []
        numbers, names, is_repeated = self._compared.get(text) or self._repeated(text, lines)
        is_repeated = is_repeated | np.array([name in self._usual for name in names.tolist()], bool)
        gone = set()
        for place in np.flatnonzero(is_repeated):
            is_at_edge = is_repeated[:place].all() or is_repeated[place:].all()
            if is_at_edge or not _is_reply(lines[numbers[place]]):
                gone.add(int(numbers[place]))
        return "\n".join(line for n, line in enumerate(lines) if n not in gone), [lines[n] for n in sorted(gone)]
