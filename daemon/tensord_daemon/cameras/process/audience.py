"""A camera's subscribers. It runs on the event loop, and never waits for any of them."""

from __future__ import annotations

import itertools
import socket
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from tensord_daemon.cameras import loans
from tensord_daemon.cameras.process.ring import FrameSlot, Ring
from tensord_daemon.cameras.process.shots import Shot
from tensord_daemon.link import Link
from tensord_shm import memory
from tensord_shm.errors import ProtocolError
from tensord_shm.protocol import cameras, control

_MAX_MESSAGE_BYTES = 256


class Post(NamedTuple):
    message: cameras.State | cameras.Result | cameras.Event
    shot: Shot | None = None
    """A result's, if its frame is in shared memory."""
    jpeg: bytes = b""
    is_pictured: bool = True
    """False for an event whose picture was not kept, since nobody wanted JPEGs when it was taken."""


class Audience:
    def __init__(self) -> None:
        self.topics: frozenset[str] = frozenset()
        """What anybody has subscribed to. Other threads read it, to spare themselves work that nobody needs."""
        self.wants_jpegs = False
        self._subscribers: list[_Subscriber] = []

    def __len__(self) -> int:
        return len(self._subscribers)

    def admit(
        self, number: int, request: control.Subscribe, sock: socket.socket, state: cameras.State
    ) -> _Subscriber:
        subscriber = _Subscriber(number, request, sock, self)
        self._set([*self._subscribers, subscriber])
        subscriber.offer(Post(state))
        subscriber.flush()
        return subscriber

    def withhold(self, number: int, reason: control.Failure | None, state: cameras.State) -> None:
        """As `commands.Withhold` says, if that subscriber is one of these. `state` is the camera's true one."""
        for subscriber in self._subscribers:
            if subscriber.number == number:
                subscriber.withhold(reason, state)

    def remove(self, subscriber: _Subscriber) -> None:
        self._set([other for other in self._subscribers if other is not subscriber])

    def publish(self, posts: Sequence[Post]) -> None:
        for subscriber in self._subscribers:
            for post in posts:
                subscriber.offer(post)
            subscriber.flush()

    def _set(self, subscribers: list[_Subscriber]) -> None:
        self._subscribers = subscribers
        self.topics = frozenset(subscriber.topic for subscriber in subscribers)
        self.wants_jpegs = any(subscriber.wants_jpegs for subscriber in subscribers)


class _Subscriber:
    def __init__(
        self, number: int, request: control.Subscribe, sock: socket.socket, audience: Audience
    ) -> None:
        self.number = number
        self.topic = request.to
        self.wants_jpegs = request.to == "events" and request.jpegs
        self._max_holds = request.holds
        self._audience = audience
        self._link = Link(sock, _MAX_MESSAGE_BYTES, lambda: None)
        self._ids = itertools.count()
        self._held: dict[int, Shot | None] = {}
        self._borrowed: WeakKeyDictionary[FrameSlot, Ring] = WeakKeyDictionary()
        self._is_withheld = False
        self._waiting: deque[Post] = deque()
        self._waiting_bytes = 0
        self._missed = 0

    async def serve(self) -> None:
        """Until the subscriber leaves, or answers what it was not sent."""
        try:
            while (envelope := await self._link.receive()) and envelope.id in self._held:
                envelope.open(cameras.FROM_SUBSCRIBER)
                del self._held[envelope.id]
                await self._link.drained.wait()
                self.flush()
        except ProtocolError:
            pass
        finally:
            self._link.close()
            self._audience.remove(self)
            # It will never say when these frames are free, so they are never written again.
            held = {shot.slot for shot in self._held.values() if shot}
            for slot, ring in list(self._borrowed.items()):
                if slot in held or loans.is_kept_by(slot.file, self.number):
                    ring.give_up(slot)
            self._held.clear()
            self._waiting.clear()

    def withhold(self, reason: control.Failure | None, state: cameras.State) -> None:
        self._is_withheld = bool(reason)
        self._waiting.clear()
        self._replace(Post(msgspec.structs.replace(state, state="ended", error=reason) if reason else state))
        self.flush()

    def offer(self, post: Post) -> None:
        message = post.message
        if self._is_withheld:
            self._missed += isinstance(message, cameras.Result)
        elif self.topic == "events":
            if not isinstance(message, cameras.Result) and (post.is_pictured or not self.wants_jpegs):
                self._queue(post if self.wants_jpegs else Post(message))
        elif isinstance(message, cameras.State):
            self._replace(post)
        elif isinstance(message, cameras.Result):
            if self.topic == "results":
                self._missed += self._replace(post._replace(shot=None))
            elif post.shot:  # One that has none was made before this subscriber came.
                self._missed += self._replace(post)

    def flush(self) -> None:
        while self._waiting and self._link.drained.is_set():
            if isinstance(self._waiting[0].message, cameras.State):
                self._link.send(0, self._pop().message)
            elif len(self._held) < self._max_holds:
                self._send(self._pop())
            else:
                break

    def _replace(self, post: Post) -> bool:
        """Let it take the place of a waiting one of its kind. Says whether there was one."""
        before = len(self._waiting)
        self._waiting = deque(each for each in self._waiting if type(each.message) is not type(post.message))
        self._waiting.append(post)
        return len(self._waiting) == before

    def _queue(self, post: Post) -> None:
        self._waiting.append(post)
        self._waiting_bytes += len(post.jpeg)
        while (
            len(self._waiting) > cameras.MAX_WAITING_EVENTS
            or self._waiting_bytes > cameras.MAX_WAITING_JPEG_BYTES
        ):
            self._pop()
            self._missed += 1

    def _pop(self) -> Post:
        self._waiting_bytes -= len(self._waiting[0].jpeg)
        return self._waiting.popleft()

    def _send(self, post: Post) -> None:
        files = []
        if post.shot and (slot := post.shot.slot):
            self._borrowed[slot] = post.shot.ring
            files.append(loans.lend(slot.file, self.number))
        try:
            files += [memory.immutable([post.jpeg])] if post.jpeg else []
        except OSError:
            self._missed += 1
            return
        if self._missed:
            self._link.send(0, cameras.Missed(count=self._missed))
            self._missed = 0
        message_id = next(self._ids) % (2**32 - 1) + 1
        self._held[message_id] = post.shot
        self._link.send(message_id, post.message, files)
