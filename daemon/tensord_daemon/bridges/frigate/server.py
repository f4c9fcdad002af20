"""Frigate's three exchanges: the check, the upload and the frame."""

import logging
import threading
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import tensord
from tensord_daemon.bridges.frigate import wire
from tensord_daemon.bridges.frigate.models import Models
from tensord_daemon.bridges.frigate.router import Router
from tensord_daemon.bridges.frigate.store import Store
from tensord_shm.text import size

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 30.0
"""How long Frigate waits for the reply to a check or an upload."""
DAEMON_WAIT_SECONDS = 25.0
MAX_FRAMES = 32
"""In flight. Each of Frigate's detectors has one."""
MAX_HANDSHAKES = 64
_UPLOADS_AT_ONCE = 4
"""Of the largest size."""
_MAX_PEERS = 1024
_MAX_FRAME_BYTES = 64 << 20
_WITHHOLD_FOR_TIMEOUTS = 15


class Server:
    """Frames run on the threads that listen, of which one is always left. Handshakes take turns on another."""

    def __init__(self, store: Store, models: Models, *, timeout: float, max_model_bytes: int) -> None:
        """`timeout` is how many seconds Frigate waits for a frame's result."""
        self._store = store
        self._models = models
        self._timeout = timeout
        self._max_model_bytes = max_model_bytes
        # With room to spare, so that an upload that is somewhat too large is told why it is refused.
        self._router = Router(max_model_bytes + _MAX_FRAME_BYTES)
        self._listeners = [threading.Thread(target=self._listen) for _ in range(MAX_FRAMES + 1)]
        self._handshake_thread = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        """For what follows."""
        self._counts = wire.Counts()
        self._peers: OrderedDict[bytes, str] = OrderedDict()
        """The model that each connection named in its handshake."""
        self._frames = self._handshakes = self._upload_bytes = 0
        """In flight."""

    def start(self, endpoint: str) -> str:
        """Returns the endpoint, with any port that the system chose."""
        bound = self._router.bind(endpoint)
        self._handshake_thread.submit(self._preload)
        for listener in self._listeners:
            listener.start()
        return bound

    def stop(self) -> None:
        self._router.close()
        self._models.close()
        for listener in self._listeners:
            listener.join()
        self._handshake_thread.shutdown(cancel_futures=True)
        counts = self._counts
        log.info("stopped after %d frames: %d failed, %d late", counts.frames, counts.failed, counts.late)

    def _listen(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """A function of its own, so that no idle thread holds on to an upload."""
        if not (message := self._router.receive()):
            return False
        arrived = time.monotonic()
        try:
            request = wire.parse(message.parts)
        except tensord.Error as error:
            log.warning("refused a request: %s", error)
            self._router.send(message.envelope + wire.error_reply(str(error)))
            return True
        if isinstance(request, wire.Frame):
            self._answer_frame(message.envelope, request, arrived)
        else:
            self._queue_handshake(message.envelope, request, arrived)
        return True

    def _answer_frame(self, envelope: list[bytes], frame: wire.Frame, arrived: float) -> None:
        with self._lock:
            self._frames += 1
            self._counts.frames += 1
            crowded = self._frames > MAX_FRAMES
        try:
            if crowded:
                raise tensord.BusyError(f"{MAX_FRAMES} frames are in flight already")
            name = self._model_for(envelope[0], frame.kind)
            detector = self._models.get(name, arrived + self._timeout)
            if self._store.is_news(name, frame.kind):
                self._handshake_thread.submit(self._store.note_frame, name, frame.kind)
            self._router.send([*envelope, detector.detect(frame)])
        except tensord.RunCancelledError as error:
            self._router.send(envelope + wire.error_reply(str(error)))
        except Exception as error:
            with self._lock:
                self._counts.failed += 1
            log.warning("a frame got no detections: %s", error, exc_info=not isinstance(error, tensord.Error))
            reply = envelope + wire.error_reply(str(error))
            if isinstance(error, tensord.NotFoundError):
                # Only a timeout makes Frigate name its model again. Whoever waits longer gets the reason.
                self._router.send_later(reply, _WITHHOLD_FOR_TIMEOUTS * self._timeout)
            else:
                self._router.send(reply)
        with self._lock:
            self._frames -= 1
        self._count_if_late(arrived, self._timeout)

    def _model_for(self, peer: bytes, kind: wire.FrameKind) -> str:
        if (name := self._peers.get(peer)) is None:
            # When the bridge restarts, ZeroMQ reconnects by itself and Frigate notices nothing.
            names = self._store.names_for(kind)
            if len(names) != 1:
                raise tensord.NotFoundError("the frame came without a check or an upload to name its model")
            (name,) = names
        self._remember(peer, name)
        return name

    def _remember(self, peer: bytes, name: str) -> None:
        with self._lock:
            self._peers[peer] = name
            self._peers.move_to_end(peer)
            if len(self._peers) > _MAX_PEERS:
                self._peers.popitem(last=False)

    def _queue_handshake(
        self, envelope: list[bytes], request: wire.Check | wire.Upload, arrived: float
    ) -> None:
        self._remember(envelope[0], request.name)
        nbytes = len(request.data) if isinstance(request, wire.Upload) else 0

        def finish(error: str) -> None:
            with self._lock:
                self._handshakes -= 1
                self._upload_bytes -= nbytes
            self._router.send(envelope + wire.handshake_reply(request, self._counts, error))
            self._count_if_late(arrived, HANDSHAKE_SECONDS)

        with self._lock:
            self._handshakes += 1
            self._upload_bytes += nbytes
            too_much = nbytes and self._upload_bytes > _UPLOADS_AT_ONCE * self._max_model_bytes
            crowded = self._handshakes > MAX_HANDSHAKES or too_much
        if nbytes > self._max_model_bytes:
            limit = size(self._max_model_bytes)
            finish(
                _logged(request, f"it has {size(nbytes)}, over the limit of {limit}; raise --max-model-mib")
            )
        elif crowded:
            finish(_logged(request, "too many checks and uploads are waiting; try again"))
        else:
            if isinstance(request, wire.Check):  # Frigate sends one when it has given up on a frame.
                self._models.abandon(request.name, self._timeout)
            deadline = arrived + DAEMON_WAIT_SECONDS
            self._handshake_thread.submit(lambda: finish(self._shake_hands(request, deadline)))

    def _shake_hands(self, request: wire.Check | wire.Upload, deadline: float) -> str:
        """Why the model is not ready, or ""."""
        try:
            if isinstance(request, wire.Upload):
                self._models.upload(request.name, request.data, deadline)
            else:
                self._models.check(request.name, deadline)
        except Exception as error:
            is_new = isinstance(error, tensord.NotFoundError) and isinstance(request, wire.Check)
            if not isinstance(error, tensord.Error):
                log.exception("a handshake failed")
            return str(error) if is_new else _logged(request, str(error) or repr(error))
        return ""

    def _count_if_late(self, arrived: float, patience: float) -> None:
        if (waited := time.monotonic() - arrived) > patience:
            with self._lock:
                self._counts.late += 1
                late = self._counts.late
            log.warning("a reply took %.0f ms, too late for Frigate (%d so far)", waited * 1e3, late)

    def _preload(self) -> None:
        if name := self._store.latest():
            try:
                self._models.check(name, time.monotonic() + DAEMON_WAIT_SECONDS)
            except tensord.Error as error:
                log.warning("cannot load %r yet: %s", name, error)


def _logged(request: wire.Check | wire.Upload, error: str) -> str:
    """Frigate shows no reason, so our log is where its user finds it."""
    log.error("cannot load %r: %s", request.name, error)
    return error
