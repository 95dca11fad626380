"""Keeps loader workers alive when the whole process group is signalled, so the run can finish its step and save."""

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
    """Blocks the stop signals while workers are forked. They inherit the mask, so no signal can end one early."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_only(parent: int, worker_id: int) -> None:
    """Sets up a new worker so that it exits only when its parent signals it or is gone."""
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
