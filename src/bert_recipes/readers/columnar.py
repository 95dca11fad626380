"""Reads documents from Parquet and Arrow files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bert_recipes.errors import UserError
from bert_recipes.readers.decoding import unreadable
from bert_recipes.readers.records import find_column, no_column

_ROWS_PER_BATCH = 256


def share_of_first_rows(path: Path, rows: int, is_parquet: bool) -> float:
    """Returns the part of a Parquet or Arrow file that its first rows take, going by the sizes of its row groups."""
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        with pyarrow.memory_map(str(path)) as file:
            if is_parquet:
                metadata = parquet.read_metadata(file)
                groups = map(metadata.row_group, range(metadata.num_row_groups))
                sizes = [(group.num_rows, group.total_byte_size) for group in groups]
            else:
                sizes = [(batch.num_rows, batch.nbytes) for batch in ipc.open_stream(file)]
    except (pyarrow.ArrowException, OSError) as error:
        raise unreadable(path, error) from None
    row_ends, byte_ends = np.cumsum([(0, 0), *sizes], axis=0).T
    return float(np.interp(rows, row_ends, byte_ends) / byte_ends[-1])


def read_columnar(path: Path, column: str, is_parquet: bool) -> Iterator[str]:
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        with pyarrow.OSFile(str(path)) as file:
            reader = parquet.ParquetFile(file, buffer_size=1 << 20) if is_parquet else ipc.open_stream(file)
            names = (reader.schema_arrow if is_parquet else reader.schema).names
            if (name := find_column(names, column)) is None:
                raise no_column(str(path), names, column)
            for batch in reader.iter_batches(_ROWS_PER_BATCH, columns=[name]) if is_parquet else reader:
                for value in batch.column(name).to_pylist():
                    if not isinstance(value, str | None):
                        raise UserError(f"{path} has {type(value).__name__} in '{name}', not text. See --text_column.")
                    yield value or ""
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise unreadable(path, error) from None
