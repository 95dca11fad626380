"""StreamingDataset for random access, with its defects mended. All use of its private parts is in this file."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist
from filelock import FileLock
from streaming import Stream, StreamingDataset
from streaming.base.dataset import _ShardState

from bert_recipes.errors import UserError, first_line


def _private_prefix(*_: Any) -> tuple[int, None]:
    """Streaming takes the first free number, which races with other jobs and trips over what dead ones left."""
    prefix = [10**9 + secrets.randbelow(9 * 10**9)]  # Ten digits: macOS limits the names to 31 characters.
    if dist.is_initialized():
        dist.broadcast_object_list(prefix)
    return prefix[0], None


def _folder(stream: Stream) -> Path:
    return Path(stream.local, stream.split)


class ShardCache(StreamingDataset):
    """Reads samples by number, and downloads, unpacks and evicts shards on the way. Workers must be forked."""

    def __init__(self, streams: Sequence[Stream], epoch_size: int | None, cache_limit: int | str | None) -> None:
        with mock.patch("streaming.base.dataset.get_shm_prefix", _private_prefix):
            super().__init__(streams=streams, epoch_size=epoch_size, cache_limit=cache_limit)
        # Every rank has mapped the shared memory by now, and forked workers inherit it. Without a name it goes away
        # with the last process, however that ends.
        arrays = (self._shared_barrier._arr, self._next_epoch.arr, self._cache_usage.arr)
        for array in (*arrays, self._shard_states, self._shard_access_times):
            for segment in array.shm.created_shms:
                segment.unlink()
        # Streaming's lock file would be a new one in the temporary folder for each run.
        written = [stream for stream, shard in self._streams_and_shards() if stream.remote or shard.compression]
        self.fetches = bool(written)
        self._cache_filelock_path = str(_folder((written or streams)[0]) / ".usage.lock")

    def _streams_and_shards(self) -> list[tuple[Stream, Any]]:
        return [(self.streams[index], shard) for index, shard in zip(self.stream_per_shard, self.shards, strict=True)]

    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        """Holds a lock that other jobs see too, and that the system frees if this process dies."""
        stream, shard = self.streams[self.stream_per_shard[shard_id]], self.shards[shard_id]
        if (_folder(stream) / shard.raw_data.basename).exists():
            return
        try:
            with FileLock(_folder(stream) / ".download.lock"):
                if self._shard_states[shard_id] == _ShardState.PREPARING:
                    # Whoever set this has failed or died, and Streaming would wait for it for ever.
                    self._shard_states[shard_id] = _ShardState.REMOTE
                try:
                    super().prepare_shard(shard_id)
                finally:
                    stream._downloader.clean_up()  # Or workers that are forked later would share its connections.
        except Exception as error:  # Each storage back end has its own kinds.
            name = f"{stream.remote or stream.local}/{stream.split}/{(shard.zip_data or shard.raw_data).basename}"
            raise UserError(
                f"The shard {name} cannot be fetched: {first_line(error)}. Restore it, then run the same command."
            ) from None
