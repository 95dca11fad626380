"""Reads documents from Parquet and Arrow files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bert_recipes.readers.decoding import unreadable
from bert_recipes.readers.records import column_in, text_of

_ROWS_PER_BATCH = 256


@contextlib.contextmanager
def opened(path: Path, is_parquet: bool) -> Iterator[Any]:
    """Yields pyarrow's reader of the file."""
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        with pyarrow.OSFile(str(path)) as file:
            yield parquet.ParquetFile(file, buffer_size=1 << 20) if is_parquet else ipc.open_stream(file)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise unreadable(path, error) from None


def share_of_first_rows(path: Path, rows: int, is_parquet: bool) -> float:
    """Returns the part of a Parquet or Arrow file that its first rows take, going by the sizes of its row groups."""
    with opened(path, is_parquet) as reader:
        if is_parquet:
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            sizes = [(group.num_rows, group.total_byte_size) for group in groups]
        else:
            sizes = [(batch.num_rows, batch.nbytes) for batch in reader]
    row_ends, byte_ends = np.cumsum([(0, 0), *sizes], axis=0).T
    return float(np.interp(rows, row_ends, byte_ends) / byte_ends[-1])


def read_columnar(path: Path, column: str, is_parquet: bool) -> Iterator[str]:
    with opened(path, is_parquet) as reader:
        name = column_in(str(path), (reader.schema_arrow if is_parquet else reader.schema).names, column)
        for batch in reader.iter_batches(_ROWS_PER_BATCH, columns=[name]) if is_parquet else reader:
            yield from (text_of(row, name, str(path)) for row in batch.select([name]).to_pylist())
