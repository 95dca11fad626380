"""One writer to a folder in an object store, which has no locks.

The holder rewrites a small object every few seconds. A newcomer watches that object, and takes over if it stands
still. No clocks are compared, and a holder that was killed needs no cleaning up after.
"""

import contextlib
import itertools
import threading
import time
import uuid

from bert_recipes.console import say
from bert_recipes.errors import UserError
from bert_recipes.stores.store import Store

RENEW_SECONDS = 5.0
_RENEWALS_MISSED = 4
_NAME = ".lease"


class Lease:
    """`taken` is the message for a folder that has a live holder. `dead_owner` is one that need not be watched."""

    def __init__(self, location: str, taken: str, dead_owner: str = "") -> None:
        self.owner = uuid.uuid4().hex
        self._store, self._taken, self._dead_owner = Store(location), taken, dead_owner
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "Lease":
        seen = self._store.read_text(_NAME)
        if seen and seen.partition(" ")[0] != self._dead_owner:
            wait = _RENEWALS_MISSED * RENEW_SECONDS
            say(f"{self._store.location} is claimed. Watching for {wait:.0f} s whether its writer is alive.")
            for _ in range(_RENEWALS_MISSED):
                time.sleep(RENEW_SECONDS)
                if self._store.read_text(_NAME) not in (seen, ""):
                    raise UserError(self._taken)
        self._store.write_text(_NAME, f"{self.owner} 0")
        self._renewer.start()
        return self

    def check(self, store: Store) -> None:
        """For before a write: two may have started at once, or another may have taken over during an outage."""
        if store.read_text(_NAME).partition(" ")[0] not in (self.owner, ""):
            raise UserError(self._taken)

    def _write(self, text: str) -> None:
        with contextlib.suppress(UserError):  # The writer's own next request meets the same trouble, and reports it.
            self.check(self._store)
            self._store.write_text(_NAME, text)

    def _renew(self) -> None:
        for count in itertools.count(1):
            if self._released.wait(RENEW_SECONDS):
                return self._write("")
            self._write(f"{self.owner} {count}")

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join(RENEW_SECONDS)
