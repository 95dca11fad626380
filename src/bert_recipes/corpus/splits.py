"""Which document goes to which split."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator

from bert_recipes.errors import UserError

# Splits that are the first documents of another.
SMALL_SPLITS = {"train_small": ("train", 100_000), "val_small": ("val", 10_000)}
DEFAULT_VAL_FRACTION = 0.01


def parent_of(split: str) -> str:
    return SMALL_SPLITS[split][0] if split in SMALL_SPLITS else split


def _side(text: str, val_fraction: float) -> str:
    """Decided by the text alone, so that the copies of a document stay on one side."""
    draw = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") / 2**64
    return "val" if draw < val_fraction else "train"


def hold_out(documents: Iterable[str], val_fraction: float) -> Iterator[tuple[str, str]]:
    """Each document with `train` or `val`, in order. The last two fill a side that would be empty."""
    waiting: deque[tuple[str, str]] = deque()
    sides = set()
    for text in documents:
        waiting.append((_side(text, val_fraction), text))
        if len(waiting) > 2:
            sides.add(waiting[0][0])
            yield waiting.popleft()
    if len(waiting) < 2:
        raise UserError(
            "The input is a single document, so none can be held out for validation. "
            "Split it with --documents line or --documents block, add files, or pass --splits train."
        )
    sides |= {side for side, _ in waiting}
    if "val" not in sides:
        waiting[1] = ("val", waiting[1][1])
    if "train" not in sides:
        waiting[0] = ("train", waiting[0][1])
    yield from waiting
