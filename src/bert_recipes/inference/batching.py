"""Groups sequences of like length into batches of a bounded size. Predictors and scorers both use it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bert_recipes.data.inputs import Encoded

Input = TypeVar("Input", bound=Encoded)
Output = TypeVar("Output")

MOST_LOGITS = 1 << 26  # In one batch, which makes 256 MB.
ROWS_SORTED_AT_ONCE = 16384


def _batches(sequences: Sequence[Encoded], most_tokens: int, most_rows: int) -> Iterator[list[int]]:
    order = sorted(range(len(sequences)), key=lambda number: -len(sequences[number].ids))
    start = 0
    while start < len(order):
        rows = min(max(most_tokens // len(sequences[order[start]].ids), 1), most_rows)
        yield order[start : start + rows]
        start += rows


def in_batches(
    sequences: Iterable[Input],
    step: Callable[[list[Input]], Iterable[Output]],
    most_tokens: int,
    most_rows: int,
    mapped: Callable[[Any, Any], Iterable[Any]] = map,
) -> Iterator[Output]:
    """Yields what `step` returns for each sequence, in their order. `most_tokens` includes a batch's padding."""
    rest = iter(sequences)
    while chunk := list(itertools.islice(rest, ROWS_SORTED_AT_ONCE)):
        results: dict[int, Output] = {}
        batches = [*_batches(chunk, most_tokens, most_rows)]
        outputs = mapped(step, [[chunk[number] for number in numbers] for numbers in batches])
        for numbers, own in zip(batches, outputs, strict=True):
            results.update(zip(numbers, own, strict=True))
        yield from (results[number] for number in range(len(chunk)))


def padded_arrays(rows: Sequence[Encoded], pad_id: int) -> dict[str, NDArray[Any]]:
    """Returns the three inputs of a `transformers` model, padded on the right."""
    lengths = np.array([len(row.ids) for row in rows])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    ids, segments = np.full(is_real.shape, pad_id, np.int64), np.zeros(is_real.shape, np.int64)
    ids[is_real] = np.concatenate([row.ids for row in rows])
    segments[is_real] = np.concatenate([row.segments for row in rows])
    return {"input_ids": ids, "attention_mask": is_real.astype(np.int64), "token_type_ids": segments}
