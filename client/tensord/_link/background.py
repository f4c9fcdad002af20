"""The thread behind an executor's `submit`."""

import queue
import threading
import weakref
from collections.abc import Callable


class Background:
    """Calls functions in order. The thread ends with this object, and never keeps the process from exiting."""

    def __init__(self) -> None:
        jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.put = jobs.put
        threading.Thread(target=_work, args=(jobs,), name="tensord-submit", daemon=True).start()
        weakref.finalize(self, jobs.put, None).atexit = False


def _work(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while job := jobs.get():
        job()
        del job  # It refers to the executor.
