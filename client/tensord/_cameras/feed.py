"""Delivering a program's pictures to a camera, in memory that only this program can write."""

from __future__ import annotations

import threading
import time
import weakref
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensord import _memory
from tensord._calls import Mutex
from tensord._cameras.line import CameraLine
from tensord._link.control_thread import start_thread
from tensord._link.session import DaemonSession
from tensord._memory import CameraMemory, Frame
from tensord._owner import Closeable
from tensord_shm import memory
from tensord_shm.errors import Error, InvalidArgumentError, InvalidStateError, as_error, typed_system_errors
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import cameras, control
from tensord_shm.protocol.frames import FrameLayout

_MAX_UNANSWERED = 12
"""More than a camera ever holds, so only one that is stuck makes pictures wait."""
_GLANCE_SECONDS = 0.1
_CLOSING_SECONDS = 1.0


class _FeedBuffer(NamedTuple):
    file: Descriptor
    array: NDArray[np.uint8]


class _FedPicture(NamedTuple):
    buffer: _FeedBuffer
    picture: cameras.Picture


class Feed(Closeable):
    """It never waits for the camera, and outlives its restarts. While there is none, the newest picture waits."""

    def __init__(self, session: DaemonSession, name: str, layout: FrameLayout) -> None:
        self.submitted = 0
        self._session = session
        self._name = name
        self._layout = layout
        self._mutex = Mutex()
        self._lent: weakref.WeakKeyDictionary[Frame, _FeedBuffer] = weakref.WeakKeyDictionary()
        self._sender = _PictureSender(session, name)
        weakref.finalize(self, self._sender.close)
        session.adopt(self)

    def acquire(self) -> Frame:
        """A frame to write the next picture into, and then to `submit`."""
        self._check_open()
        try:
            buffer = self._sender.free.get_nowait()
        except Empty:
            with typed_system_errors():
                file, mapping = memory.for_one_writer(self._layout.nbytes)
            memory.reserve(file, self._layout.nbytes)
            buffer = _FeedBuffer(file, np.frombuffer(mapping, np.uint8))
        frame = Frame(CameraMemory(self._session, buffer.array, buffer.file), self._layout, owns_memory=False)
        self._lent[frame] = buffer
        return frame

    def submit(self, frame: Frame, *, captured: float | None = None) -> int:
        """Hand an acquired frame to the camera, and write to it no more. Returns the `sequence` of its result.

        `captured` is by default now, by `time.monotonic`.
        """
        self._check_open()
        if captured is not None and not (isinstance(captured, int | float) and abs(captured) < 2**40):
            raise InvalidArgumentError(f"captured must be seconds by time.monotonic, not {captured!r}")
        return self._mutex.hold(
            self._enqueue, frame, time.monotonic() if captured is None else float(captured)
        )

    def put(self, picture: ArrayLike, *, captured: float | None = None) -> int:
        """`acquire`, copy the picture in, and `submit`."""
        frame = self.acquire()
        _memory.fill(frame, picture, "feed")
        return self.submit(frame, captured=captured)

    def close(self) -> None:
        """The camera still takes the last picture, and then goes offline."""
        self._sender.close()

    def __repr__(self) -> str:
        layout = self._layout
        return f"<tensord.Feed of {layout.width}x{layout.height} {layout.format} to {self._name}>"

    def _check_open(self) -> None:
        self._session.check_open()
        if error := self._sender.error:
            self._sender.error = None
            raise error
        if self._sender.closed:
            raise InvalidStateError("the feed is closed")

    def _enqueue(self, frame: Frame, captured: float) -> int:
        if not isinstance(frame, Frame) or frame not in self._lent:
            raise InvalidArgumentError("submit takes a frame from this feed's acquire, once")
        picture = cameras.Picture(sequence=self.submitted, captured=captured, layout=self._layout)
        self.submitted += 1
        self._sender.inbox.put(_FedPicture(self._lent.pop(frame), picture))
        frame.close()
        return picture.sequence


class _PictureSender:
    """The thread's side. It does not refer to the feed, so that forgetting that closes it."""

    def __init__(self, session: DaemonSession, name: str) -> None:
        self.inbox: SimpleQueue[_FedPicture | None] = SimpleQueue()
        self.free: SimpleQueue[_FeedBuffer] = SimpleQueue()
        self.closed = False
        self.error: Error | None = None
        """Why the camera has refused a picture or the feed, until that is raised."""
        self._session = session
        self._line = CameraLine(session, lambda handle: control.Feed(feed=handle, camera=name))
        self._waiting: _FedPicture | None = None
        self._unanswered: dict[int, _FeedBuffer] = {}
        self._line.open()
        self._thread = threading.Thread(target=self._work, name="tensord-feed", daemon=True)
        start_thread(self._thread)

    def close(self) -> None:
        self.closed = True
        self.inbox.put(None)
        if not self._session.forked and self._thread.ident != threading.get_ident():
            self._thread.join(2 * _CLOSING_SECONDS)

    def _work(self) -> None:
        try:
            while not (self.closed and self.inbox.empty()):
                self._step()
            deadline = time.monotonic() + _CLOSING_SECONDS
            while self._waiting and self._line.socket and time.monotonic() < deadline:
                self._step()
            self._line.finish(_CLOSING_SECONDS)
        except Exception as fault:
            self.error, self.closed = as_error(fault), True
        self._line.drop()

    def _step(self) -> None:
        self._take_next_shot()
        self._line.mend()
        self._read_answers()
        self._send_waiting_shot()

    def _take_next_shot(self) -> None:
        try:
            shot = self.inbox.get(timeout=_GLANCE_SECONDS)
        except Empty:
            return
        if shot:
            if self._waiting:
                self.free.put(self._waiting.buffer)
            self._waiting = shot

    def _read_answers(self) -> None:
        while self._line.is_readable:
            for envelope in self._line.receive():
                answer, buffer = envelope.open(cameras.TO_FEED), self._unanswered.pop(envelope.id, None)
                if isinstance(answer, control.Failure):
                    self.error = answer.error()
                elif buffer and isinstance(answer, control.Done):
                    self.free.put(buffer)
        if not self._line.socket:
            self._unanswered.clear()  # Subscribers may still hold these, so they are never written again.
            if self._waiting and self._line.is_refused:
                self.error = self._line.refusal

    def _send_waiting_shot(self) -> None:
        if self._waiting and self._line.socket and len(self._unanswered) < _MAX_UNANSWERED:
            (buffer, picture), self._waiting = self._waiting, None
            picture_id = picture.sequence % (2**32 - 1) + 1
            self._unanswered[picture_id] = buffer
            self._line.send(picture_id, picture, [buffer.file])
