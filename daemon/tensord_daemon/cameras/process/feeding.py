"""Takes a program's pictures to their cameras, in the program's own memory. It runs on the event loop."""

import asyncio
import contextlib
import os
import socket
import time
import weakref
from collections.abc import Callable

from tensord._memory import map_file
from tensord_daemon.cameras import loans
from tensord_daemon.cameras.process.ring import FrameSlot, Ring
from tensord_daemon.cameras.process.shots import Interruption, Moment, Shot
from tensord_daemon.link import Link
from tensord_shm import memory
from tensord_shm.errors import DeviceUnavailableError, Error, PermissionDeniedError, ProtocolError, as_error
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import cameras
from tensord_shm.protocol.control import Done, Failure
from tensord_shm.protocol.framing import Envelope, Message

UNFED = Interruption(DeviceUnavailableError("no program is feeding it"))

_MAX_MESSAGE_BYTES = 4096


class Feeding:
    """One program's connection."""

    def __init__(
        self,
        sock: socket.socket,
        deliver: Callable[[Shot | Interruption], None],
        on_abandoned: Callable[[Descriptor], object],
    ) -> None:
        """`on_abandoned` gets the memory of each frame that a subscriber still has when the camera gives it up."""
        self._link = Link(sock, _MAX_MESSAGE_BYTES, lambda: None)
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._ring = Ring(lambda file: loans.is_kept(file) and on_abandoned(file))
        self._seconds = 0.0

    async def serve(self) -> None:
        try:
            while envelope := await self._link.receive():
                try:
                    self._deliver(self._shot_of(envelope))
                except (Error, OSError) as fault:
                    self._link.send(envelope.id, Failure.of(as_error(fault)))
                await self._link.drained.wait()
                await asyncio.sleep(0)  # A program that never pauses takes turns like the others.
        finally:
            self._link.close()
            self._ring.clear()
            self._deliver(UNFED)

    def _shot_of(self, envelope: Envelope) -> Shot:
        picture = envelope.open(cameras.FROM_FEED)
        if len(envelope.descriptors) != 1:
            raise ProtocolError(f"a picture brings one descriptor, not {len(envelope.descriptors)}")
        layout, (file,) = picture.layout.checked(), envelope.descriptors
        if not (memory.cannot_vanish(file) and memory.refuses_new_writers(file)):
            raise PermissionDeniedError(
                "subscribers could change this memory; seal it with F_SEAL_SHRINK and F_SEAL_FUTURE_WRITE"
            )
        memory.check_window(file, 0, layout.nbytes)
        self._seconds = max(self._seconds, picture.captured)
        when = time.time() - (time.monotonic() - picture.captured)
        moment = Moment(picture.sequence, self._seconds, when, picture.captured)
        shot = Shot(moment, layout, self._ring)
        identity = os.fstat(file.fileno()).st_ino, layout
        shot.slot = self._ring.take(
            shot, identity, lambda: FrameSlot(file, map_file(file, 0, layout.nbytes), layout)
        )
        answer = self._answerer(envelope.id)
        shot.slot.on_given_up = lambda: answer(cameras.Kept())
        weakref.finalize(shot, answer, Done())
        return shot

    def _answerer(self, picture_id: int) -> Callable[[Message], None]:
        """Any thread may call it. The first answer counts."""
        unanswered = [picture_id]

        def answer(message: Message) -> None:
            with contextlib.suppress(IndexError):
                self._loop.call_soon_threadsafe(self._link.send, unanswered.pop(), message)

        return answer
