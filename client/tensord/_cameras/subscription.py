"""The results or the events of some cameras. A thread receives them, so that no interrupt cuts a message in two."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Generic, Literal, TypeVar

from tensord._calls import Call, Monitor
from tensord._cameras.backlog import Backlog, NewestResults, OrderedEvents
from tensord._cameras.line import Errand, wait_for_news
from tensord._cameras.listening import Listener, News, Topic
from tensord._cameras.records import Event
from tensord._frame_result import Result
from tensord._link.control_thread import start_thread
from tensord._link.session import DaemonSession
from tensord._memory import whole_number
from tensord._owner import Closeable
from tensord_shm.errors import ConfigError, Error, NotFoundError, as_error
from tensord_shm.protocol import cameras, control

_LISTING_SECONDS = 1.0
"""How often a subscription to all cameras looks for new ones."""

_T = TypeVar("_T", Result, Event)


class Subscription(Closeable, Generic[_T]):
    """It outlives restarts of a camera, a worker and the daemon. Any thread may use it."""

    def __init__(self, session: DaemonSession, receiver: _Receiver[_T]) -> None:
        self._session = session
        self._receiver: _Receiver[_T] = receiver
        weakref.finalize(self, receiver.close)
        session.adopt(self)

    @property
    def dropped(self) -> int:
        """How many results were overtaken, or events were missed, because nobody took them in time."""
        return self._receiver.dropped

    def get(self, timeout: float | None = None) -> _T | None:
        """The next one, or None if the timeout passes, the subscription is closed, or its cameras have all ended.

        If one of them has ended with an error, that is raised first, once.
        """
        return self._take(timeout) or None

    def __iter__(self) -> Iterator[_T]:
        # No variable holds on to a result, and so to its frame, while the application works or waits.
        return iter(self.get, None)

    async def __aiter__(self) -> AsyncIterator[_T]:
        import asyncio  # Only for those who use it: with OpenSSL it takes several megabytes.

        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(changed.set)

        self._receiver.wakers.add(wake)
        try:
            while (item := self._take(0)) is not False:
                if item:
                    yield item
                else:
                    await changed.wait()
                    changed.clear()
        finally:
            self._receiver.wakers.discard(wake)

    def close(self) -> None:
        """Results that were handed out keep their frames."""
        self._receiver.close()

    def __repr__(self) -> str:
        return f"<tensord.Subscription to {self._receiver}: {self.dropped} dropped>"

    def _take(self, timeout: float | None) -> _T | Literal[False] | None:
        deadline = Call(timeout).deadline
        if self._session.forked:
            self._session.check_open()
        return self._receiver.monitor.wait_for(self._receiver.take, deadline)


class _Receiver(Generic[_T]):
    """The thread's side. It does not refer to the subscription, so that forgetting that closes it."""

    def __init__(
        self,
        session: DaemonSession,
        names: Sequence[str],
        topic: Topic,
        backlog: Backlog[_T],
        jpegs: bool = True,
    ) -> None:
        self.dropped = 0
        self.monitor = Monitor()
        self.wakers: set[Callable[[], None]] = set()
        self._session = session
        self._names = names
        self._topic = topic
        self._jpegs = jpegs
        self._backlog: Backlog[_T] | None = backlog
        """None once it is closed."""
        self._listeners: dict[str, Listener] = {}
        self._listing = Errand(
            session, lambda connection: connection.call(control.ListCameras(), control.Cameras)[0]
        )
        self._had_news = False
        self._has_ended = False
        self._error: Error | None = None
        try:
            self._open()
            start_thread(threading.Thread(target=self._work, name="tensord-subscription", daemon=True))
        except BaseException:
            self.close()
            raise

    def take(self) -> _T | Literal[False] | None:
        """For the holder of the monitor: None to go on waiting, and False at the end."""
        if self._backlog is None:
            return False
        if item := self._backlog.take():
            return item
        if error := self._error:
            self._error = None
            raise error
        return False if self._has_ended else None

    def close(self) -> None:
        if not self._session.forked:
            self._change(setattr, self, "_backlog", None)
            for listener in list(self._listeners.values()):
                listener.interrupt()

    def __str__(self) -> str:
        return f"the {self._topic} of {', '.join(self._names) or 'all cameras'}"

    def _open(self) -> None:
        for name in self._names:
            self._listen_to(name).open()
        if not self._names:
            self._listing.put_off(_LISTING_SECONDS)
            for camera in self._session.request(control.ListCameras(), control.Cameras)[0].cameras:
                with contextlib.suppress(ConfigError, NotFoundError):  # A reload may mend it.
                    self._listen_to(camera.name).open()

    def _listen_to(self, name: str) -> Listener:
        if name not in self._listeners:
            self._listeners[name] = Listener(self._session, name, self._topic, self._jpegs)
        return self._listeners[name]

    def _work(self) -> None:
        try:
            while self._backlog is not None:
                self._receive()
        except Exception as fault:
            self._change(self._end, True, as_error(fault))
        for listener in self._listeners.values():
            listener.drop()

    def _receive(self) -> None:
        listeners = list(self._listeners.values())
        # A loop lets go of a frame as it takes the next. If the camera hears of that soon, it needs one frame less.
        briefly = self._had_news and any(listener.holds_older_frames for listener in listeners)
        readable = wait_for_news(listeners, briefly=briefly)
        self._had_news = bool(readable)
        for listener in listeners:
            listener.give_back_unused_frames()
        if news := [item for listener in readable for item in listener.read()]:
            self._change(self._add, news)
        if not self._names:
            self._follow_the_configuration()
        elif (ended := all(listener.has_ended for listener in listeners)) != self._has_ended:
            errors = (listener.error for listener in listeners if ended)
            self._change(self._end, ended, next(filter(None, errors), None))

    def _follow_the_configuration(self) -> None:
        if listing := self._listing.poll():
            self._listing.put_off(_LISTING_SECONDS)
        if isinstance(listing, control.Cameras):
            names = [camera.name for camera in listing.cameras]
            for name in names:
                self._listen_to(name)
            for name, listener in list(self._listeners.items()):
                if name not in names and not listener.socket:
                    del self._listeners[name]

    def _change(self, work: Callable[..., None], *arguments: object) -> None:
        self.monitor.change(work, *arguments)
        for wake in list(self.wakers):
            wake()

    def _add(self, news: list[News]) -> None:
        if (backlog := self._backlog) is not None:
            for item in news:
                self.dropped += item.count if isinstance(item, cameras.Missed) else backlog.add(item)

    def _end(self, ended: bool, error: Error | None) -> None:
        self._has_ended, self._error = ended, error


def subscribe_to_results(
    session: DaemonSession, names: Sequence[str], frames: bool, backlog: int
) -> Subscription[Result]:
    waiting = NewestResults(whole_number("backlog", backlog, 1))
    topic: Topic = "frames" if frames else "results"
    return Subscription(session, _Receiver(session, list(dict.fromkeys(names)), topic, waiting))


def subscribe_to_events(session: DaemonSession, names: Sequence[str], jpegs: bool) -> Subscription[Event]:
    return Subscription(
        session, _Receiver(session, list(dict.fromkeys(names)), "events", OrderedEvents(), jpegs)
    )
