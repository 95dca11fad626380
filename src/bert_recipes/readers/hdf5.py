"""Reads NVIDIA's and DeepSpeed's BERT shards, of fixed or variable length, and undoes their masking."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bert_recipes.errors import UserError, first_line

_NEEDED = ("input_ids", "segment_ids", "masked_lm_positions", "masked_lm_ids")
_ROWS_PER_READ = 4096
_USUAL_LENGTHS = (128, 512)


@dataclass(frozen=True)
class Framed:
    """A sequence that has its special tokens already."""

    ids: NDArray[np.int64]
    segments: NDArray[np.uint8]
    masked_with: int | None  # The id that stood at most of the masked positions, which tells the tokenizer.
    next_sentence_label: int = -1  # 0 if the second segment follows the first, 1 if not, and -1 if the file has none.

    def __len__(self) -> int:
        return len(self.ids)

    def encode(self) -> bytes:
        return self.ids.tobytes() + self.segments.tobytes()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            if missing := [name for name in _NEEDED if not isinstance(file.get(name), h5py.Dataset)]:
                raise UserError(f"{path} has no {missing[0]}, so it is no BERT pre-training shard. Leave it out.")
            yield file
    except (OSError, ValueError, IndexError, TypeError) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}. Replace the file, or leave it out.") from None


def _blocks(file: Any, names: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
    for start in range(0, len(file["input_ids"]), _ROWS_PER_READ):
        yield from zip(*(file[name][start : start + _ROWS_PER_READ] for name in names), strict=True)


def sequence_length(path: Path) -> int:
    """Returns the rows' width. If it varies, returns the length that names a parent folder, or one that fits all."""
    with _opened(path) as file:
        if file["input_ids"].ndim == 2:
            return file["input_ids"].shape[1]
        if named := [int(part) for part in path.parts[-3:-1] if part in ("64", "128", "256", "384", "512", "1024")]:
            return named[-1]
        longest = max((len(ids) for (ids,) in _blocks(file, ("input_ids",))), default=0)
    return min((length for length in _USUAL_LENGTHS if length >= longest), default=longest)


def row_count(path: Path) -> int:
    with _opened(path) as file:
        return len(file["input_ids"])


def read_hdf5(path: Path) -> Iterator[Framed]:
    with _opened(path) as file:
        names = (*_NEEDED, "input_mask") if "input_mask" in file else _NEEDED
        labels = np.ravel(file["next_sentence_labels"]) if "next_sentence_labels" in file else None
        for row, (stored, segments, positions, originals, *mask) in enumerate(_blocks(file, names), 1):
            length = int(np.count_nonzero(mask[0])) if mask else len(np.trim_zeros(stored, "b"))
            ids = stored.astype(np.int64)
            count = int(np.argmin(np.append(positions, 0) != 0))  # The positions are padded with zeros.
            positions = positions[:count]
            if count and not 0 < positions.min() <= positions.max() < length:
                raise UserError(f"{path}, row {row}, has a masked position outside its text. Replace the file.")
            values, times = np.unique(ids[positions], return_counts=True)
            masked_with = int(values[times.argmax()]) if count > 9 and times.max() > 0.7 * count else None
            ids[positions] = originals[:count]
            label = -1 if labels is None else int(labels[row - 1])
            yield Framed(ids[:length], segments[:length].astype(np.uint8), masked_with, label)
