"""A framed socket on the event loop. asyncio's own streams cannot carry descriptors."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Sequence

from tensord_shm.errors import ProtocolError
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import framing
from tensord_shm.protocol.control import Failure
from tensord_shm.protocol.framing import Envelope, Message

_READ_AHEAD = 4
"""Messages that may wait for `receive`. Reading on meanwhile is what notices a peer that has left."""


class Link:
    def __init__(self, sock: socket.socket, max_bytes: int, on_close: Callable[[], object]) -> None:
        sock.setblocking(False)
        self.closed = False
        self._socket = sock
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._reader = framing.EnvelopeReader(max_bytes)
        self._inbox: asyncio.Queue[Envelope | None] = asyncio.Queue()
        self._outbox: deque[tuple[memoryview, Sequence[Descriptor]]] = deque()
        self._reading = True
        self._waiting_descriptors = 0
        self.drained = asyncio.Event()
        """Set while nothing waits to be sent."""
        self.drained.set()
        self._loop.add_reader(sock, self._read)

    async def receive(self) -> Envelope | None:
        """The next message, or None once the link is closed."""
        envelope = await self._inbox.get()
        self._waiting_descriptors -= len(envelope.descriptors) if envelope else 0
        if not self._reading and not self.closed and not self._is_full():
            self._reading = True
            self._loop.add_reader(self._socket, self._read)
        return envelope

    def send(self, message_id: int, message: Message, descriptors: Sequence[Descriptor] = ()) -> None:
        if not self.closed:
            self._outbox.append(
                (memoryview(framing.encode(message_id, message, len(descriptors))), descriptors)
            )
            if len(self._outbox) == 1:
                self._write()

    def refuse(self, failure: Failure) -> None:
        """Say why the connection ends, if the peer still listens, and close it."""
        self.send(0, failure)
        self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        self._outbox.clear()
        self.drained.set()
        self._inbox.put_nowait(None)
        self._on_close()

    def _is_full(self) -> bool:
        """Descriptors are scarce, so only one message that brings some may wait."""
        return self._inbox.qsize() >= _READ_AHEAD or self._waiting_descriptors > 0

    def _read(self) -> None:
        try:
            self._reader.receive(self._socket)
            while envelope := self._reader.pop():
                self._inbox.put_nowait(envelope)
                self._waiting_descriptors += len(envelope.descriptors)
        except BlockingIOError:
            pass
        except ProtocolError as error:
            self.refuse(Failure.of(error))
        except OSError:
            self.close()
        if not self.closed and self._is_full():
            self._reading = False
            self._loop.remove_reader(self._socket)

    def _write(self) -> None:
        try:
            while self._outbox:
                data, descriptors = self._outbox[0]
                sent = framing.send_some(self._socket, data, descriptors)
                if sent < len(data):
                    self._outbox[0] = (data[sent:], ())
                else:
                    self._outbox.popleft()
        except BlockingIOError:
            self.drained.clear()
            self._loop.add_writer(self._socket, self._write)
        except OSError:
            self.close()
        else:
            if not self.drained.is_set():
                self._loop.remove_writer(self._socket)
                self.drained.set()
