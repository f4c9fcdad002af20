"""Frigate's three exchanges: the check, the upload and the frame.

A handshake is a check and, if the model is "not available", an upload. Frigate makes one when a detector
starts, and another whenever a frame has timed out. Two facts about it shape what follows:

- A check gives only a file's name, which does not tell whether the file has changed. So every check is
  answered "not available", and a connection gets the very model that it then uploads.
- A detector whose first handshake fails never tries again, and one that spends 10 s on a later handshake is
  killed. So an upload succeeds whether or not the daemon is there, unless the file itself is of no use.
"""

import logging
import threading
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import tensord
from tensord_daemon.bridges.frigate import wire
from tensord_daemon.bridges.frigate.endpoint import Endpoint, ReturnAddress
from tensord_daemon.bridges.frigate.models import FrigateModels
from tensord_daemon.bridges.frigate.store import Store
from tensord_shm.text import size

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 30.0
"""How long Frigate waits for the reply to a check or an upload."""
FIRST_LOAD_SECONDS = 8.0
"""How long the upload of a new file waits to hear whether the daemon refuses it."""
MAX_FRAMES = 32
"""In flight. Each of Frigate's detectors has one."""
MAX_UPLOADS = 64
_LARGEST_UPLOADS_AT_ONCE = 4
_MAX_PEERS = 1024
_MAX_FRAME_BYTES = 64 << 20
_WITHHOLD_FOR_TIMEOUTS = 15
_FAULTS_OF_THE_FILE = (tensord.InvalidModelError, tensord.UnsupportedModelError)


class Server:
    """Frames run on the threads that listen, of which one is always left. Uploads have their own."""

    def __init__(self, store: Store, models: FrigateModels, *, timeout: float, max_model_bytes: int) -> None:
        """`timeout` is how many seconds Frigate waits for a frame's result."""
        self._store = store
        self._models = models
        self._timeout = timeout
        self._max_model_bytes = max_model_bytes
        # With room to spare, so that an upload that is somewhat too large is told why it is refused.
        self._endpoint = Endpoint(
            max_message_bytes=max_model_bytes + _MAX_FRAME_BYTES,
            max_held_bytes=_LARGEST_UPLOADS_AT_ONCE * max_model_bytes + _MAX_FRAME_BYTES,
            max_message_seconds=HANDSHAKE_SECONDS,
        )
        self._listeners = [threading.Thread(target=self._listen) for _ in range(MAX_FRAMES + 1)]
        self._uploaders = ThreadPoolExecutor(MAX_UPLOADS)
        self._lock = threading.Lock()
        """For what follows."""
        self._counts = wire.Counts()
        self._peers: OrderedDict[int, str] = OrderedDict()
        """The key of the model that each connection has uploaded, or "" between its check and its upload."""
        self._frames = self._uploads = self._upload_bytes = 0
        """In flight."""

    def start(self, endpoint: str) -> str:
        """Returns the endpoint, with any port that the system chose."""
        bound = self._endpoint.bind(endpoint)
        if key := self._store.latest():
            self._models.load(key)
        for listener in self._listeners:
            listener.start()
        return bound

    def stop(self) -> None:
        self._endpoint.close()
        self._models.close()
        for listener in self._listeners:
            listener.join()
        self._uploaders.shutdown(cancel_futures=True)
        counts = self._counts
        log.info("stopped after %d frames: %d failed, %d late", counts.frames, counts.failed, counts.late)

    def _listen(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """A function of its own, so that no idle thread holds on to an upload."""
        if not (message := self._endpoint.receive()):
            return False
        arrived = time.monotonic()
        try:
            request = wire.parse(message.parts)
        except tensord.Error as error:
            log.warning("refused a request: %s", error)
            message.sender.reply(wire.error_reply(str(error)))
            return True
        if isinstance(request, wire.FrigateFrame):
            self._answer_frame(message.sender, request, arrived)
        elif isinstance(request, wire.Check):
            self._remember(message.sender.connection.number, "")
            message.sender.reply(wire.check_reply(request, self._counts))
        else:
            self._queue_upload(message.sender, request, arrived)
        return True

    def _answer_frame(self, sender: ReturnAddress, frame: wire.FrigateFrame, arrived: float) -> None:
        with self._lock:
            self._frames += 1
            self._counts.frames += 1
            crowded = self._frames > MAX_FRAMES
        try:
            if crowded:
                raise tensord.BusyError(f"{MAX_FRAMES} frames are in flight already")
            if key := self._key_for(sender.connection.number, frame.kind):
                self._store.note_frame(key, frame.kind)
                sender.reply([self._models.detect(key, frame, sender.connection.owner)])
            else:
                # Only a timeout makes Frigate repeat its handshake. Whoever waits longer gets the reason.
                reply = self._note_failure(tensord.NotFoundError("the frame's model has not been uploaded"))
                self._endpoint.reply_later(sender, reply, _WITHHOLD_FOR_TIMEOUTS * self._timeout)
        except tensord.RunCancelledError as error:
            sender.reply(wire.error_reply(str(error)))
        except Exception as error:
            sender.reply(self._note_failure(error))
        with self._lock:
            self._frames -= 1
        self._count_if_late(arrived, self._timeout)

    def _note_failure(self, error: Exception) -> list[bytes]:
        """Returns the reply to the frame."""
        with self._lock:
            self._counts.failed += 1
        log.warning("a frame got no detections: %s", error, exc_info=not isinstance(error, tensord.Error))
        return wire.error_reply(str(error))

    def _key_for(self, peer: int, kind: wire.FrameKind) -> str | None:
        key = self._peers.get(peer)
        if key is None:  # When the bridge restarts, ZeroMQ reconnects by itself and Frigate notices nothing.
            key = self._store.guess(kind)
        if not key or key not in self._store:
            return None
        self._remember(peer, key)
        return key

    def _remember(self, peer: int, key: str) -> None:
        with self._lock:
            self._peers[peer] = key
            self._peers.move_to_end(peer)
            if len(self._peers) > _MAX_PEERS:
                self._peers.popitem(last=False)

    def _queue_upload(self, sender: ReturnAddress, upload: wire.Upload, arrived: float) -> None:
        self._remember(sender.connection.number, "")
        nbytes = len(upload.data)

        def finish(error: str) -> None:
            with self._lock:
                self._uploads -= 1
                self._upload_bytes -= nbytes
            if error:  # Frigate shows no reason, so our log is where its user finds it.
                log.error("cannot load %r: %s", upload.name, error)
            sender.reply(wire.upload_reply(upload, self._counts, error))
            self._count_if_late(arrived, HANDSHAKE_SECONDS)

        with self._lock:
            self._uploads += 1
            self._upload_bytes += nbytes
            too_much = self._upload_bytes > _LARGEST_UPLOADS_AT_ONCE * self._max_model_bytes
            crowded = self._uploads > MAX_UPLOADS or too_much
        if nbytes > self._max_model_bytes:
            limit = size(self._max_model_bytes)
            finish(f"it has {size(nbytes)}, over the limit of {limit}; raise --max-model-mib")
        elif crowded:
            finish("too many uploads are waiting; try again")
        else:
            self._uploaders.submit(lambda: finish(self._accept(sender.connection.number, upload)))

    def _accept(self, peer: int, upload: wire.Upload) -> str:
        """Returns why the upload is refused, or ""."""
        try:
            key, is_new = self._store.add(upload.name, upload.data)
            self._models.abandon(key, self._timeout)  # Frigate may have given up on a frame.
            load = self._models.load(key)
        except tensord.Error as error:
            return str(error)
        if is_new and load.done.wait(FIRST_LOAD_SECONDS) and isinstance(load.error, _FAULTS_OF_THE_FILE):
            self._store.remove(key)
            return str(load.error)
        self._remember(peer, key)
        return ""

    def _count_if_late(self, arrived: float, patience: float) -> None:
        if (waited := time.monotonic() - arrived) > patience:
            with self._lock:
                self._counts.late += 1
                late = self._counts.late
            log.warning("a reply took %.0f ms, too late for Frigate (%d so far)", waited * 1e3, late)
