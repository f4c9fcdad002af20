"""Which of the stored models are loaded in the daemon.

Frigate's watchdog kills a detector that waits too long, so models are loaded on a thread of their own, and
each caller decides how long it waits. A load that has failed is tried again when a later frame needs the
model, which is also how detection resumes after an outage of the daemon.
"""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import tensord
from tensord_daemon.bridges.frigate.detector import FRAME_TIMEOUT, Detector
from tensord_daemon.bridges.frigate.store import Store
from tensord_daemon.bridges.frigate.wire import FrigateFrame
from tensord_shm.specs import Priority

log = logging.getLogger(__name__)

MAX_LOADED = 4
MAX_WAITING_FRAMES = 8
"""For one load. Each holds a thread, even after Frigate has given up on it, so the rest fail at once."""
RETRY_SECONDS = 2.0
"""After a load that the daemon refused. Looking for an absent daemon costs little, and needs no pause."""
PATIENCE = 2.0
"""Seconds that a frame bears with a daemon that is restarting."""


@dataclass
class LoadAttempt:
    """One attempt to load a model. Once it is `done`, it has a detector or an error."""

    done: threading.Event = field(default_factory=threading.Event)
    places_to_wait: threading.Semaphore = field(
        default_factory=lambda: threading.Semaphore(MAX_WAITING_FRAMES)
    )
    runtime: tensord.Runtime | None = None
    detector: Detector | None = None
    error: tensord.Error | None = None
    retry_at: float = float("inf")
    used_at: float = 0.0

    def wait_for_detector(self) -> Detector:
        if not self.done.is_set() and self.places_to_wait.acquire(blocking=False):
            self.done.wait(FRAME_TIMEOUT)
            self.places_to_wait.release()
        if self.detector:
            return self.detector
        if self.error:  # A new one, since each raise would add to the traceback of the old.
            raise type(self.error)(str(self.error))
        raise tensord.BusyError("the model is still loading")


class FrigateModels:
    """Any thread may call. A model is named by its key in the store."""

    def __init__(self, store: Store, runtime_dir: Path | None, device: str, priority: Priority) -> None:
        self._store = store
        self._runtime_dir = runtime_dir
        self._device = device
        self._priority = priority
        self._loader = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        """For what follows."""
        self._runtime: tensord.Runtime | None = None
        self._loads: dict[str, LoadAttempt] = {}
        self._closed = False

    def load(self, key: str) -> LoadAttempt:
        """The model's latest load, which this begins if need be. Never blocks."""
        now = time.monotonic()
        with self._lock:
            if self._closed:
                raise tensord.InvalidStateError("the bridge is stopping")
            load = self._loads.get(key)
            if load is None or load.retry_at <= now:
                load = self._loads[key] = LoadAttempt()
                self._loader.submit(self._perform, key, load)
            load.used_at = now
            return load

    def detect(self, key: str, frame: FrigateFrame, caller: str) -> bytes:
        load = self.load(key)
        detector = load.wait_for_detector()
        try:
            return detector.detect(frame, caller)
        except tensord.DaemonUnavailableError:
            self._disconnect(load.runtime)
            raise
        except tensord.InvalidStateError:  # After its restart, the daemon describes the model differently.
            load.retry_at = 0
            raise

    def abandon(self, key: str, older_than: float) -> None:
        if (load := self._loads.get(key)) and load.detector:
            load.detector.abandon(older_than)

    def close(self) -> None:
        """Calls in progress fail."""
        with self._lock:
            self._closed = True
        self._disconnect(self._runtime)
        self._loader.shutdown()

    def _perform(self, key: str, load: LoadAttempt) -> None:
        """On the loader's thread."""
        try:
            path = self._store.path_of(key)
            load.runtime = self._connect()
            detector = Detector(load.runtime.compile(path, device=self._device), self._priority)
            detector.warm_up()
            load.detector = detector
            log.info("loaded %s on %s", path.name, detector.device)
        except tensord.DaemonUnavailableError as error:
            load.error, load.retry_at = error, 0
            self._disconnect(load.runtime)
        except Exception as error:
            if not isinstance(error, tensord.Error):
                log.exception("loading a model failed")
                error = tensord.Error(repr(error))
            load.error = error.with_traceback(None)  # The traceback would keep the model in the daemon.
            load.retry_at = time.monotonic() + RETRY_SECONDS
        self._drop_surplus()
        load.done.set()

    def _drop_surplus(self) -> None:
        with self._lock:
            loaded = [key for key, load in self._loads.items() if load.detector]
            unloaded = sorted(loaded, key=lambda key: self._loads[key].used_at)[:-MAX_LOADED]
            self._loads = {
                key: load for key, load in self._loads.items() if key in self._store and key not in unloaded
            }

    def _connect(self) -> tensord.Runtime:
        runtime = self._runtime or tensord.connect(self._runtime_dir, timeout=PATIENCE)
        with self._lock:
            self._runtime = runtime
        if self._closed:
            runtime.close()
        return runtime

    def _disconnect(self, runtime: tensord.Runtime | None) -> None:
        """Fail together all frames that wait for the daemon. Later ones fail at once, until it is back."""
        if runtime is None:
            return
        with self._lock:
            if self._runtime is runtime:
                self._runtime = None
                self._loads = {key: load for key, load in self._loads.items() if load.runtime is not runtime}
        runtime.close()
