"""One rank's batches, an epoch at a time, and the worker processes that read them."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

from torch import Generator
from torch.utils.data import DataLoader

from bert_recipes import distributed
from bert_recipes.data.batch import Batch, Request, Samples, Stage
from bert_recipes.data.masking import joint_candidates
from bert_recipes.data.options import Loader
from bert_recipes.data.order import Batching, Cursor, even_sample
from bert_recipes.errors import UserError
from bert_recipes.supervision.endings import STOP_SIGNALS

_BATCHES_AHEAD = 100


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Blocks the stop signals while workers are forked. They inherit the mask, so no signal can end one early."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _init_worker(parent: int, worker_id: int) -> None:
    """Sets up a new worker so that it exits only when its parent signals it or is gone.

    It then outlives a signal to the whole process group, and the run can finish its step and save.
    """
    gc.enable()  # The trainer collects garbage by hand between steps, and a worker takes no steps.
    signal.set_wakeup_fd(-1)
    if sys.platform == "darwin":  # macOS cannot tell who sent a signal. The run still saves when its worker dies.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return

    def watch_parent() -> None:
        while os.getppid() == parent:
            if (received := signal.sigtimedwait(STOP_SIGNALS, 0.5)) and received.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=watch_parent, daemon=True).start()


def _as_is(batch: Any) -> Any:
    return batch


def _with_all_ranks_candidates(batch: Batch) -> Batch:
    """Makes a sampled softmax score the global batch's targets, as it does on one rank. All ranks must call this."""
    parts = [part for part in distributed.all_gather(batch.candidates) if part]
    return replace(batch, candidates=joint_candidates(parts)) if batch.candidates else batch


class _Requests:
    def __init__(self, loader: "BatchLoader") -> None:
        self._loader = weakref.proxy(loader)  # In a cycle, the workers would outlive their queues and hang on exit.

    def __iter__(self) -> Iterator[Request]:
        return self._loader.requests()


class BatchLoader:
    """In training, each iteration goes on from `cursor` to its epoch's end. In evaluation, each is the same."""

    def __init__(
        self,
        dataset: Samples,
        config: Loader,
        *,
        global_batch_size: int,
        training: bool,
        max_batches: int = -1,
        rank: int = 0,
        ranks: int = 1,
        workers: int = 0,
    ) -> None:
        self.dataset = dataset
        self._training = training
        self._rank = rank
        self._ranks = ranks
        size = dataset.mix.size if max_batches < 0 else min(dataset.mix.size, max_batches * global_batch_size)
        self._sample = None
        if not training and size < dataset.mix.size:  # Each stream gets at least half of an equal part.
            self._sample = even_sample(dataset.mix, size, least=max(size // (2 * len(dataset.mix.streams)), 1))
            size = self._sample.size
        self.batching = Batching(size, global_batch_size, bool(config.drop_last))
        if not self.batching.steps():
            kind = "train" if training else "eval"
            raise UserError(
                f"The {kind} data has {size:,} samples, too few for one batch of {global_batch_size:,}. "
                f"Lower global_{kind}_batch_size, add data, or pass {kind}_loader.drop_last=false."
            )
        self.mixture: dict[str, Any] = {}  # In training on shards: a `Mixture`, as it is stored.
        self.cursor = Cursor()
        self.step = 0  # Batches taken so far in training.
        self.stage_of: Callable[[int], Stage] = lambda step: Stage()
        self.waited = 0.0  # Seconds spent on getting batches, until someone resets it.
        options: dict[str, Any] = {
            "prefetch_factor": config.prefetch_factor,
            "persistent_workers": config.persistent_workers,
            "timeout": config.timeout,
            "multiprocessing_context": "fork",
            "worker_init_fn": partial(_init_worker, os.getpid()),
        }
        self._batches = DataLoader(
            cast(Any, dataset),
            batch_size=None,
            sampler=_Requests(self),
            collate_fn=_as_is,
            num_workers=workers,
            generator=Generator(),  # Otherwise starting an epoch draws from the generator that dropout uses.
            **(options if workers else {}),
        )

    def requests(self) -> Iterator[Request]:
        cursor, step, mix = self.cursor, self.step, self._sample or self.dataset.mix
        size = self.batching.batch_size
        ahead = self.dataset.predownload
        ahead = _BATCHES_AHEAD * size if ahead is None else ahead * self._ranks
        fetched: set[int] = set()
        for index in range(self.batching.steps(cursor.offset)):
            start = cursor.offset + index * size
            ids = mix.take(cursor.epoch, start, min(start + size, self.batching.samples))
            soon = self.dataset.shards_at(cursor.epoch, start + ahead) if ahead and not self._sample else set()
            mask_step = step + index + 1 if self._training else 0
            rank_ids = ids[self._rank :: self._ranks].tolist()
            yield Request(rank_ids, cursor.epoch, mask_step, tuple(soon - fetched), self.stage_of(mask_step))
            fetched = soon

    def __len__(self) -> int:
        return self.batching.steps()

    def __iter__(self) -> Iterator[Batch]:
        began = time.perf_counter()
        with _stop_signals_blocked():
            batches = iter(self._batches)
        for batch in batches:
            self.waited += time.perf_counter() - began
            if isinstance(batch, UserError):
                raise batch
            if self._training:
                self.cursor, _ = self.batching.advance(self.cursor, 1)
                self.step += 1
                if self._ranks > 1 and self.stage_of(self.step).is_softmax_sampled:
                    batch = _with_all_ranks_candidates(batch)
            yield batch
            began = time.perf_counter()
