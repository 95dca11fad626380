"""Loader workers that outlive a signal to the whole process group, so that the run can finish its step and save."""

import contextlib
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator

from bert_recipes.supervision.endings import STOP_SIGNALS


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Around the fork. Workers inherit the mask, so there is no moment at which a signal could end one."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_only(parent: int, worker_id: int) -> None:
    """In a new worker: it ends when its parent says so, or is gone."""
    gc.enable()  # The trainer collects at steps, and a worker has none.
    signal.set_wakeup_fd(-1)
    if sys.platform == "darwin":  # It cannot tell who sent a signal. The run still saves, when its worker dies.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return

    def wait() -> None:
        while os.getppid() == parent:
            if (received := signal.sigtimedwait(STOP_SIGNALS, 0.5)) and received.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
