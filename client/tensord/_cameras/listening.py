"""Turns what one camera sends into results or events, and answers it."""

from __future__ import annotations

import time
import weakref
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tensord._cameras.line import CameraLine
from tensord._cameras.records import CameraResult, Event, from_wire
from tensord._link.session import DaemonSession
from tensord._memory import CameraMemory, Frame, map_file
from tensord_shm.errors import Error
from tensord_shm.protocol import cameras, control
from tensord_shm.protocol.frames import FrameLayout
from tensord_shm.protocol.framing import Envelope

Topic = Literal["frames", "results", "events"]
News = CameraResult | Event | cameras.Missed


class Listener(CameraLine):
    def __init__(self, session: DaemonSession, camera: str, topic: Topic, jpegs: bool) -> None:
        super().__init__(
            session,
            lambda handle: control.Subscribe(
                subscription=handle, camera=camera, to=topic, holds=control.MAX_HOLDS, jpegs=jpegs
            ),
        )
        self.camera = camera
        self._topic = topic
        self._state: cameras.State | None = None
        """The latest on the present socket."""
        self._has_listened = False
        self._online = False
        self._held: dict[int, weakref.ref[NDArray[np.uint8]]] = {}
        """By the id of its result, the array that every view of a frame keeps alive."""

    @property
    def has_ended(self) -> bool:
        return self._state.state == "ended" if self._state else self.is_refused

    @property
    def error(self) -> Error | None:
        if self._state:
            return self._state.error.error() if self._state.error else None
        return self.refusal

    @property
    def holds_older_frames(self) -> bool:
        return len(self._held) > 1

    def read(self) -> list[News]:
        """For when the socket is readable."""
        news: list[News] = []
        for envelope in self.receive():
            try:
                news += self._take(envelope)
            except (Error, OSError):  # This process is out of memory or descriptors.
                news.append(cameras.Missed(count=1))
                self._answer(envelope.id)
        if not self.socket:
            # The camera never writes to a frame that was held when the socket closed.
            self._held.clear()
            self._state = None
            news += self._note_presence(False, time.time())
        return news

    def give_back_unused_frames(self) -> None:
        for result_id in [result_id for result_id, pixels in self._held.items() if pixels() is None]:
            del self._held[result_id]
            self._answer(result_id)

    def _take(self, envelope: Envelope) -> list[News]:
        message = envelope.open(cameras.TO_SUBSCRIBER)
        if isinstance(message, cameras.State):
            return self._take_state(message)
        if isinstance(message, cameras.Result):
            return [CameraResult(self.camera, message, self._take_frame(envelope, message.layout))]
        if isinstance(message, cameras.Event):
            event = Event(
                kind=message.kind,
                camera=self.camera,
                time=message.time,
                detection=from_wire(message.detection),
                name=message.name,
                direction=message.direction,
                jpeg=bytes(envelope.descriptors[0].view()) if envelope.descriptors else None,
            )
            self._answer(envelope.id)
            return [*self._note_presence(True, message.time), event]
        return [message]

    def _take_state(self, state: cameras.State) -> list[News]:
        # A socket is lost only when its camera stops, so the events of the next one so far were all missed.
        missed = state.events if self._topic == "events" and self._has_listened and not self._state else 0
        self._state, self._has_listened = state, True
        gap = [cameras.Missed(count=missed)] if missed else []
        return [*gap, *self._note_presence(state.state == "streaming", state.time)]

    def _note_presence(self, online: bool, when: float) -> list[Event]:
        was_online, self._online = self._online, online
        if self._topic != "events" or online == was_online:
            return []
        return [Event(kind="online" if online else "offline", camera=self.camera, time=when)]

    def _take_frame(self, envelope: Envelope, layout: FrameLayout) -> Frame | None:
        if not envelope.descriptors:
            self._answer(envelope.id)
            return None
        self.give_back_unused_frames()
        (file,) = envelope.descriptors
        array = map_file(file, 0, layout.nbytes)
        if len(self._held) < control.MAX_HOLDS - 1:
            self._held[envelope.id] = weakref.ref(array)
            return Frame(CameraMemory(self._session, array, file), layout, owns_memory=False)
        # The last hold is never kept, or the camera would send no more.
        copy = array.copy()
        copy.flags.writeable = False
        self._answer(envelope.id)
        return Frame(CameraMemory(self._session, copy, None), layout, owns_memory=False)

    def _answer(self, message_id: int) -> None:
        if message_id:
            self.send(message_id, control.Done())
