"""The threads behind an executor's `submit`."""

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

from tensord._link.control_thread import start_thread

_Inbox = SimpleQueue[object]


class Background:
    """Its threads end with it, and never keep the process from exiting.

    A job ends by completing a future. That calls the application's callbacks and takes the future's lock, which an
    interrupt can leave taken. So the next job never waits for a thread that is not back yet, but gets another.
    """

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []

    def start(self, job: Callable[[], None]) -> None:
        """For one thread at a time."""
        inbox = self._idle.pop() if self._idle else self._new_thread()
        inbox.put(job)

    def _new_thread(self) -> _Inbox:
        inbox: _Inbox = SimpleQueue()
        end = weakref.ref(self, inbox.put)
        arguments = (inbox, self._idle, end)
        start_thread(threading.Thread(target=_work, args=arguments, name="tensord-submit", daemon=True))
        return inbox


def _work(inbox: _Inbox, idle: list[_Inbox], end: object) -> None:
    while (job := inbox.get()) is not end and callable(job):
        job()
        del job  # It refers to the executor.
        idle.append(inbox)
