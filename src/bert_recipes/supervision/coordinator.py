"""Lets the ranks agree on why a run ends. It uses c10d's key-value store, as they may be stuck in a collective.

Any rank may post a notice. Rank 0 then saves, holds a roll call to find dead ranks, and posts the verdict.
The store lives in rank 0, so for the others its loss means that rank 0 is gone.
"""

import contextlib
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, PrefixStore, TCPStore

from bert_recipes.distributed import nccl_failure
from bert_recipes.supervision.endings import GO_ON, Ending, vanished

_ANSWER_SECONDS = 5.0  # A live rank answers within a fraction of a second.
_STORE_TIMEOUT = timedelta(minutes=5)


class Coordinator:
    def __init__(self, rank: int, ranks: int) -> None:
        self._rank = rank
        self._others = range(1, ranks)
        client = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_STORE_TIMEOUT)
        # It is typed as `Any`, since torch's stubs lack `check`.
        self._store: Any = PrefixStore(f"bert-recipes-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", client)
        self._lost = False

    def _get(self, *keys: str) -> Ending | None:
        """Returns the value of the first of `keys` that is set. If the store is lost, it reports rank 0 as dead."""
        try:
            found = None if self._lost else next((key for key in keys if self._store.check([key])), None)
            if found:
                return Ending.from_json(self._store.get(found))
        except DistError:
            self._lost = True
        return vanished(0) if self._lost else None

    def _set(self, key: str, ending: Ending) -> None:
        """Sets `key`, unless it has a value already."""
        with contextlib.suppress(DistError):
            if not self._lost:
                self._store.compare_set(key, "", ending.to_json())

    def post(self, ending: Ending) -> None:
        self._set("stop" if ending.is_stop else "failure", ending)

    def notice(self) -> Ending | None:
        """Returns the first failure that was posted, since later ones follow from it, or else the first stop."""
        return self._get("failure", "stop")

    def check_exchanges(self) -> None:
        """Posts a failure if NCCL has met one. It raises nothing in the main thread, which would wait for ever."""
        if error := nccl_failure():
            self.post(Ending(1, f"Its exchange with the other ranks failed (NCCL: {error}). {GO_ON}", self._rank))

    def roll_call(self) -> Ending | None:
        """Returns the ending that rank 0 has announced, or None if its roll call has not begun."""
        return self._get("roll call")

    def _missing(self, key: str, ranks: set[int]) -> set[int]:
        """Waits briefly for each of `ranks` to answer under `key`, and returns those that did not."""
        deadline = time.monotonic() + _ANSWER_SECONDS
        while (ranks := {rank for rank in ranks if not self._get(f"{key} {rank}")}) and time.monotonic() < deadline:
            time.sleep(0.02)
        return ranks

    def decide(self, ending: Ending, judge: Callable[[Ending], Ending]) -> Ending:
        """On rank 0, holds the roll call and posts the verdict, which `judge` makes from the root cause."""
        self._set("roll call", ending)
        gone = self._missing("here", {*self._others})
        verdict = judge(vanished(min(gone)) if gone else ending)
        self._set("verdict", verdict)
        self._missing("told", {*self._others} - gone)  # Keep the store alive until they have read the verdict.
        return verdict

    def await_verdict(self, ending: Ending) -> Ending:
        """On any other rank, answers the roll call and waits for the verdict."""
        self._set(f"here {self._rank}", ending)
        while not (verdict := self._get("verdict")):
            time.sleep(0.05)
        self._set(f"told {self._rank}", ending)
        return verdict

    @property
    def is_lost(self) -> bool:
        return self._lost
