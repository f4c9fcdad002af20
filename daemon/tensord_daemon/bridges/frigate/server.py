"""The socket. One thread reads and writes it, and never waits for a model or a disk."""

import contextlib
import logging
import os
import signal
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import zmq

import tensord
from tensord_daemon.bridges.frigate import wire
from tensord_daemon.bridges.frigate.models import Models
from tensord_daemon.bridges.frigate.store import Store
from tensord_daemon.bridges.sockets import binding_to
from tensord_shm.text import size

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 30.0
"""How long Frigate waits for the reply to a check or an upload."""
DAEMON_WAIT_SECONDS = 25.0
MAX_FRAMES = 32
"""In flight. Each of Frigate's detectors has one."""
MAX_HANDSHAKES = 64
_MAX_PEERS = 1024
_MAX_FRAME_BYTES = 64 << 20
_WITHHOLD_FOR_TIMEOUTS = 15


@dataclass
class _Exchange:
    envelope: list[bytes]
    """The route back, which starts with ZeroMQ's name for the connection."""
    request: wire.Check | wire.Upload | wire.Frame
    arrived: float
    reply: list[bytes] | None = None
    error: Exception | None = None


class Server:
    def __init__(self, store: Store, models: Models, *, timeout: float, max_model_bytes: int) -> None:
        """`timeout` is how many seconds Frigate waits for a frame's result."""
        self._store = store
        self._models = models
        self._timeout = timeout
        self._max_model_bytes = max_model_bytes
        self._counts = wire.Counts()
        self._peers: OrderedDict[bytes, str] = OrderedDict()
        """The model that each connection named in its handshake."""
        self._frame_threads = ThreadPoolExecutor(MAX_FRAMES, "frame")
        self._handshake_thread = ThreadPoolExecutor(1, "handshake")
        self._frames = self._handshakes = self._upload_bytes = 0
        """What those threads have been given and have not finished."""
        self._finished: deque[_Exchange] = deque()
        self._withheld: deque[tuple[float, list[bytes]]] = deque(maxlen=_MAX_PEERS)
        self._bell, self._ringer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._stopping = False
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self._socket.set(zmq.LINGER, 0)
        self._socket.set(zmq.RCVHWM, 2)
        # ZeroMQ hangs up on a larger part without a word. Up to here, the sender is told why it is refused.
        self._socket.set(zmq.MAXMSGSIZE, max_model_bytes + _MAX_FRAME_BYTES)

    def bind(self, endpoint: str) -> str:
        """Returns the endpoint, with any port that the system chose."""
        scheme, _, address = endpoint.partition("://")
        if scheme not in ("ipc", "tcp") or not address:
            raise tensord.ConfigError(f"an endpoint is ipc://PATH or tcp://HOST:PORT, not {endpoint!r}")
        is_file = scheme == "ipc" and not address.startswith("@")
        self._socket.set(zmq.IPV6, address.startswith("["))
        try:
            with binding_to(Path(address)) if is_file else contextlib.nullcontext():
                self._socket.bind(endpoint)
        except (OSError, zmq.ZMQError) as error:
            raise tensord.ConfigError(f"cannot listen at {endpoint}: {error}") from None
        return self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def run(self, on_ready: Callable[[], None]) -> None:
        """Until SIGTERM or SIGINT."""
        signal.set_wakeup_fd(self._ringer, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._bell, zmq.POLLIN)
        self._handshake_thread.submit(self._preload)
        on_ready()
        try:
            while not self._stopping:
                for source, _ in poller.poll(100 if self._withheld else None):
                    if source is self._socket:
                        self._receive()
                    else:
                        os.read(self._bell, 4096)
                while self._finished:
                    self._finish(self._finished.popleft())
                while self._withheld and self._withheld[0][0] <= time.monotonic():
                    self._socket.send_multipart(self._withheld.popleft()[1])
        finally:
            self._socket.close()
            self._models.close()
            self._frame_threads.shutdown(cancel_futures=True)
            self._handshake_thread.shutdown(cancel_futures=True)
            counts = self._counts
            log.info("stopped after %d frames: %d failed, %d late", counts.frames, counts.failed, counts.late)

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _receive(self) -> None:
        parts = [self._socket.recv(copy=False)]
        while parts[-1].more:
            parts.append(self._socket.recv(copy=False))
        # A REQ socket ends the route with an empty part. A DEALER may leave that out.
        start = next((index + 1 for index, part in enumerate(parts[:-1]) if not len(part)), 1)
        envelope = [part.bytes for part in parts[:start]]
        try:
            request = wire.parse([part.buffer for part in parts[start:]])
        except tensord.Error as error:
            log.warning("refused a request: %s", error)
            self._socket.send_multipart(envelope + wire.error_reply(str(error)))
            return
        exchange = _Exchange(envelope, request, time.monotonic())
        try:
            if isinstance(request, wire.Frame):
                self._frames += 1
                self._start_frame(exchange, request)
            else:
                self._handshakes += 1
                self._upload_bytes += _upload_bytes(request)
                self._start_handshake(exchange, request)
        except tensord.Error as error:
            exchange.error = error
            self._finish(exchange)

    def _start_handshake(self, exchange: _Exchange, request: wire.Check | wire.Upload) -> None:
        self._remember(exchange.envelope[0], request.name)
        deadline = exchange.arrived + DAEMON_WAIT_SECONDS
        if (nbytes := _upload_bytes(request)) > self._max_model_bytes:
            raise tensord.BudgetExceededError(
                f"the model has {size(nbytes)}, over the limit of {size(self._max_model_bytes)}; "
                f"raise --max-model-mib"
            )
        if self._handshakes > MAX_HANDSHAKES or (nbytes and self._upload_bytes > 4 * self._max_model_bytes):
            raise tensord.BusyError("too many checks and uploads are waiting; try again")
        if isinstance(request, wire.Check):
            # A check is what Frigate sends when it has given up on a frame.
            self._models.abandon(request.name, self._timeout)

        def work() -> None:
            if isinstance(request, wire.Upload):
                self._models.upload(request.name, request.data, deadline)
            else:
                self._models.check(request.name, deadline)

        self._handshake_thread.submit(self._perform, exchange, work)

    def _start_frame(self, exchange: _Exchange, frame: wire.Frame) -> None:
        if self._frames > MAX_FRAMES:
            raise tensord.BusyError(f"{MAX_FRAMES} frames are in flight already")
        peer = exchange.envelope[0]
        if (name := self._peers.get(peer)) is None:
            # When the bridge restarts, ZeroMQ reconnects by itself and Frigate notices nothing.
            names = self._store.names_for(frame.kind)
            if len(names) != 1:
                raise tensord.NotFoundError("the frame came without a check or an upload to name its model")
            (name,) = names
        self._remember(peer, name)

        def work() -> None:
            detector = self._models.get(name, exchange.arrived + self._timeout)
            if self._store.is_news(name, frame.kind):
                self._handshake_thread.submit(self._store.note_frame, name, frame.kind)
            exchange.reply = wire.frame_reply(detector.detect(frame))

        self._frame_threads.submit(self._perform, exchange, work)

    def _remember(self, peer: bytes, name: str) -> None:
        self._peers[peer] = name
        self._peers.move_to_end(peer)
        if len(self._peers) > _MAX_PEERS:
            self._peers.popitem(last=False)

    def _perform(self, exchange: _Exchange, work: Callable[[], None]) -> None:
        """On a helper thread."""
        try:
            work()
        except Exception as error:
            if not isinstance(error, tensord.Error):
                log.exception("a request failed")
            exchange.error = error.with_traceback(None)
        self._finished.append(exchange)
        with contextlib.suppress(BlockingIOError):
            os.write(self._ringer, b"\0")

    def _finish(self, exchange: _Exchange) -> None:
        request, error = exchange.request, exchange.error
        waited = time.monotonic() - exchange.arrived
        is_frame = isinstance(request, wire.Frame)
        if waited > (self._timeout if is_frame else HANDSHAKE_SECONDS):
            self._counts.late += 1
            log.warning(
                "a reply took %.0f ms, too late for Frigate (%d so far)", waited * 1e3, self._counts.late
            )
        if isinstance(request, wire.Frame):
            self._frames -= 1
            self._counts.frames += 1
            if error and not isinstance(error, tensord.RunCancelledError):
                self._counts.failed += 1
                log.warning("a frame got no detections: %s", error)
            reply = exchange.reply or wire.error_reply(str(error))
            if isinstance(error, tensord.NotFoundError):
                # Only a timeout makes Frigate name its model again. Whoever waits longer gets the reason.
                due = time.monotonic() + _WITHHOLD_FOR_TIMEOUTS * self._timeout
                self._withheld.append((due, exchange.envelope + reply))
                return
        else:
            self._handshakes -= 1
            self._upload_bytes -= _upload_bytes(request)
            if error and not (isinstance(request, wire.Check) and self._is_missing(request.name, error)):
                log.error("cannot load %r: %s", request.name, error)
            reply = wire.handshake_reply(request, self._counts, str(error or ""))
        self._socket.send_multipart(exchange.envelope + reply)

    def _is_missing(self, name: str, error: Exception) -> bool:
        """Which is how every first handshake begins."""
        return isinstance(error, tensord.NotFoundError) and not self._store.find(name)

    def _preload(self) -> None:
        if name := self._store.latest():
            try:
                self._models.check(name, time.monotonic() + DAEMON_WAIT_SECONDS)
            except tensord.Error as error:
                log.warning("cannot load %r yet: %s", name, error)


def _upload_bytes(request: wire.Check | wire.Upload) -> int:
    return len(request.data) if isinstance(request, wire.Upload) else 0
