"""Allows only one writer in a folder of an object store, which has no locks.

The holder rewrites a small object every few seconds. A newcomer watches that object, and takes over if it stops
changing. No clocks are compared, and nothing has to be cleaned up after a holder that was killed.
"""

import contextlib
import itertools
import threading
import time
import uuid

from bert_recipes.console import say
from bert_recipes.errors import UserError
from bert_recipes.stores.location import Location, Store

RENEW_SECONDS = 5.0
_RENEWALS_MISSED = 4
_NAME = ".lease"


class Lease:
    """Holds the folder for the length of a `with` block.

    `taken` is the error message for a folder that has a live holder. `dead_owner` names a holder that is known to have
    died, so its lease is taken over without waiting.
    """

    def __init__(self, address: str, taken: str, dead_owner: str = "") -> None:
        self.owner = uuid.uuid4().hex
        self._store = Store(address)
        self._taken = taken
        self._dead_owner = dead_owner
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "Lease":
        seen = self._store.read_text(_NAME)
        if seen and seen.partition(" ")[0] != self._dead_owner:
            wait = _RENEWALS_MISSED * RENEW_SECONDS
            say(f"{self._store} is claimed. Watching for {wait:.0f} s whether its writer is alive.")
            for _ in range(_RENEWALS_MISSED):
                time.sleep(RENEW_SECONDS)
                if self._store.read_text(_NAME) not in (seen, ""):
                    raise UserError(self._taken)
        self._store.write_text(_NAME, f"{self.owner} 0")
        self._renewer.start()
        return self

    def check(self, store: Location) -> None:
        """Raises if another writer holds the lease. Call it before each write.

        Two writers may have started at the same moment, or another may have taken over during an outage.
        """
        if store.read_text(_NAME).partition(" ")[0] not in (self.owner, ""):
            raise UserError(self._taken)

    def _write(self, text: str) -> None:
        with contextlib.suppress(UserError):  # The writer's next request will meet the same error, and report it.
            self.check(self._store)
            self._store.write_text(_NAME, text)

    def _renew(self) -> None:
        for count in itertools.count(1):
            if self._released.wait(RENEW_SECONDS):
                self._write("")  # An empty object marks the folder as free.
                return
            self._write(f"{self.owner} {count}")

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join(RENEW_SECONDS)
