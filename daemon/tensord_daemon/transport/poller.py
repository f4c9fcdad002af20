"""Lets a pool of threads share sockets without handing work from one thread to another.

Every idle thread waits on the same epoll. Its events are edge-triggered, so each wakes one thread and not
all. That thread takes the lock which guards the sockets, calls `read`, and can then work on what it has
received while the others go on waiting.
"""

import os
import select
from collections.abc import Callable

Events = list[tuple[int, int]]

HUNG_UP = select.EPOLLRDHUP | select.EPOLLHUP | select.EPOLLERR
"""The flags of an event which say that the peer has left."""

_WATCHED = select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET


class Poller:
    """`wait` and `wake_one` need no lock. The other methods need the one that guards the sockets."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[int], None]] = {}
        self._wake_up = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._epoll.register(self._wake_up, _WATCHED)
        self.wait: Callable[[float, int], Events] = self._epoll.poll
        """Takes the seconds to wait, or -1 for no limit, and the most events to return."""

    def read(self, events: Events) -> None:
        for fd, flags in events:
            if reader := self._readers.get(fd):
                reader(flags)

    def watch(self, fd: int, reader: Callable[[int], None]) -> None:
        """`reader` gets the event's flags, once for whatever has arrived, and sometimes for nothing."""
        os.set_blocking(fd, False)
        self._epoll.register(fd, _WATCHED)
        self._readers[fd] = reader

    def unwatch(self, fd: int) -> None:
        del self._readers[fd]
        self._epoll.unregister(fd)

    def revisit(self, fd: int) -> None:
        """For a reader that may have left something unread: it is called again, after the other sockets."""
        self._epoll.modify(fd, _WATCHED)

    def wake_one(self) -> None:
        # Each write is an event of its own, so the eventfd's count never has to be read.
        os.eventfd_write(self._wake_up, 1)
