"""StreamingDataset for random access, with its defects mended. All use of its private parts is in this file."""

import atexit
import bisect
import contextlib
import glob
import itertools
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import streaming.base.dataset
from filelock import FileLock
from streaming import Stream, StreamingDataset
from streaming.base.dataset import _ShardState
from streaming.base.hashing import get_hash

from bert_recipes import distributed
from bert_recipes.console import notice
from bert_recipes.data.downloads import Downloader, remedy
from bert_recipes.errors import UserError, first_line
from bert_recipes.stores.outages import retry_during_outage

_FETCHES = 7
_PARTIAL = re.compile(r"\.(tmp|[0-9a-fA-F]{8})")  # Streaming's ending, and boto3's.


@contextlib.contextmanager
def _replacing(name: str, replacement: object) -> Iterator[None]:
    """StreamingDataset's constructor takes these parts from its module, and has no argument for them."""
    original = getattr(streaming.base.dataset, name)
    setattr(streaming.base.dataset, name, replacement)
    try:
        yield
    finally:
        setattr(streaming.base.dataset, name, original)


def _private_prefix(*_: Any) -> tuple[int, None]:
    """Streaming takes the first free number, which races with other jobs and trips over what dead ones left."""
    prefix = 10**9 + secrets.randbelow(9 * 10**9)  # Ten digits: macOS limits the names to 31 characters.
    return distributed.broadcast(prefix), None


class _Spanner:
    """Finds a sample's shard, and its place there. Streaming's own lists every sample first: 12 GB for C4."""

    def __init__(self, shard_sizes: Iterable[int]) -> None:
        self._starts = [0, *itertools.accumulate(map(int, shard_sizes))]

    def __getitem__(self, sample_id: int) -> tuple[int, int]:
        if not 0 <= sample_id < self._starts[-1]:
            raise IndexError(f"There is no sample {sample_id:,} among {self._starts[-1]:,}.")
        shard_id = bisect.bisect_right(self._starts, sample_id) - 1
        return shard_id, sample_id - self._starts[shard_id]


def _folder(stream: Stream) -> Path:
    return Path(stream.local, stream.split)


def _files_in(folder: Path) -> set[str]:
    """As an index names them, which may be in sub-folders."""
    walk = os.walk(folder)
    return {(Path(parent).relative_to(folder) / name).as_posix() for parent, _, names in walk for name in names}


class ShardCache(StreamingDataset):
    """Reads samples by number, and downloads, unpacks and evicts shards on the way. Workers must be forked."""

    def __init__(self, streams: Sequence[Stream], cache_limit: int | str | None, retry_seconds: float) -> None:
        self._retry_seconds, self._checked = retry_seconds, set[int]()
        self._client_owner: dict[int, int] = {}
        for stream in streams:
            if stream.remote:
                stream._downloader = Downloader(stream.remote)
        with _replacing("get_shm_prefix", _private_prefix), _replacing("Spanner", _Spanner):
            super().__init__(streams=streams, cache_limit=cache_limit)
        # Every rank has mapped the shared memory by now, and forked workers inherit it. Without a name it goes away
        # with the last process, however that ends.
        arrays = (self._shared_barrier._arr, self._next_epoch.arr, self._cache_usage.arr)
        for array in (*arrays, self._shard_states, self._shard_access_times):
            for segment in array.shm.created_shms:
                segment.unlink()
            atexit.unregister(array.shm.cleanup)  # It would keep two descriptors open for each, to the process's end.
        # Streaming's lock file would be a new one in the temporary folder for each run.
        written = [stream for stream, shard in self._streams_and_shards() if stream.remote or shard.compression]
        self.fetches = bool(written)
        self._cache_filelock_path = str(_folder((written or streams)[0]) / ".usage.lock")

    def _streams_and_shards(self) -> list[tuple[Stream, Any]]:
        return [(self.streams[index], shard) for index, shard in zip(self.stream_per_shard, self.shards, strict=True)]

    def _stream(self, shard_id: int) -> Stream:
        return self.streams[self.stream_per_shard[shard_id]]

    def name_of(self, shard_id: int) -> str:
        """Where the original is."""
        stream, shard = self._stream(shard_id), self.shards[shard_id]
        return f"{stream.remote or stream.local}/{stream.split}/{(shard.zip_data or shard.raw_data).basename}"

    def _recount(self) -> None:
        """Streaming counts only what this dataset fetched, but others may fill the same cache and evict from it."""
        listings = {id(stream): _files_in(_folder(stream)) for stream in self.streams}
        usage = sum(stream.get_index_size() for stream in self.streams)
        for shard_id, (stream, shard) in enumerate(self._streams_and_shards()):
            size = sum(file.bytes for file in shard.file_pairs[0] if file and file.basename in listings[id(stream)])
            if size and self._shard_states[shard_id] != _ShardState.LOCAL:
                self._shard_access_times[shard_id] = time.time_ns()  # Someone else is reading it.
            self._shard_states[shard_id] = _ShardState.LOCAL if size else _ShardState.REMOTE
            usage += size
        self.cache_usage = usage

    def _fetch(self, shard_id: int) -> None:
        stream, shard = self._stream(shard_id), self.shards[shard_id]
        with contextlib.ExitStack() as stack:
            if self.cache_limit:  # Eviction spans the streams.
                stack.enter_context(FileLock(_folder(self.streams[0]) / ".evict.lock"))
            stack.enter_context(FileLock(_folder(stream) / ".download.lock"))
            if (_folder(stream) / shard.raw_data.basename).exists():
                return
            for partial in _folder(stream).glob(f"{glob.escape(shard.raw_data.basename)}.*"):
                if stream.remote and _PARTIAL.fullmatch(partial.suffix):  # Left by a download that was killed.
                    partial.unlink()
            if self.cache_limit:
                self._recount()
            # Whoever set another state has failed or died, and Streaming would wait for it for ever.
            self._shard_states[shard_id] = _ShardState.REMOTE
            # A forked worker must not share its parent's connections, so each process makes its own client.
            if self._client_owner.get(id(stream)) != os.getpid():
                stream._downloader.clean_up()
                self._client_owner[id(stream)] = os.getpid()
            try:
                super().prepare_shard(shard_id)
            except Exception:
                self._discard(shard_id)
                raise

    def _discard(self, shard_id: int) -> bool:
        """Deletes what can be fetched or unpacked again. False if the shard is its own original."""
        stream, shard = self._stream(shard_id), self.shards[shard_id]
        copies = shard.file_pairs[0] if stream.remote else [shard.zip_data and shard.raw_data]
        for file in filter(None, copies):
            (_folder(stream) / file.basename).unlink(missing_ok=True)
        return any(copies)

    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        """Holds a lock that other jobs see too, and that the system frees if this process dies.

        Only a `blocking` call waits for a store that is away.
        """
        stream, shard = self._stream(shard_id), self.shards[shard_id]
        if (_folder(stream) / shard.raw_data.basename).exists():
            return
        try:
            retry_during_outage(lambda: self._fetch(shard_id), str(stream.remote), self._retry_seconds * blocking)
        except Exception as error:  # Each storage back end has its own kinds.
            raise UserError(
                f"The shard {self.name_of(shard_id)} cannot be fetched: {first_line(error)}. {remedy(error)}"
            ) from None

    def _bytes_of(self, shard_id: int) -> bytes:
        file = _folder(self._stream(shard_id)) / self.shards[shard_id].raw_data.basename
        for _ in range(_FETCHES - 1):
            self.prepare_shard(shard_id)
            with contextlib.suppress(FileNotFoundError):  # Another job has evicted it.
                return file.read_bytes()
        self.prepare_shard(shard_id)
        return file.read_bytes()

    def hash_of(self, shard_id: int) -> str:
        """Returns a hash of a shard's content, which is fetched and checked for that."""
        try:
            self._check(shard_id)
            return get_hash("xxh64", self._bytes_of(shard_id))
        except OSError as error:
            name = self.name_of(shard_id)
            raise UserError(f"The shard {name} cannot be read: {first_line(error)}. {remedy(error)}") from None

    def _is_whole(self, shard_id: int) -> bool:
        expected, data = self.shards[shard_id].raw_data, self._bytes_of(shard_id)
        kind = next(iter(sorted(expected.hashes, key=lambda kind: not kind.startswith("xxh"))), None)
        return len(data) == expected.bytes and (kind is None or get_hash(kind, data) == expected.hashes[kind])

    def _check(self, shard_id: int) -> None:
        """Each process checks a shard before its first sample. Streaming would hand out damaged bytes as tokens."""
        if shard_id not in self._checked:
            if not self._is_whole(shard_id):
                if not self._discard(shard_id) or not self._is_whole(shard_id):
                    self._discard(shard_id)
                    raise UserError(
                        f"The shard {self.name_of(shard_id)} is corrupt: its size or checksum is not the one in "
                        "index.json. Restore it, then run the same command."
                    )
                notice(f"The local copy of {self.name_of(shard_id)} was corrupt, and has been made again.")
            self._checked.add(shard_id)

    def get_item(self, sample_id: int, retry: int = _FETCHES) -> Any:
        self._check(self.spanner[sample_id][0])
        return super().get_item(sample_id, retry)
