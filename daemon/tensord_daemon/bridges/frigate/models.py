"""Which of the stored models are loaded, and keeping them warm through restarts of the daemon."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import tensord
from tensord_daemon.bridges.frigate.detector import Detector
from tensord_daemon.bridges.frigate.store import Store
from tensord_shm.specs import Priority

log = logging.getLogger(__name__)

MAX_LOADED = 4
_PATIENCE = 2.0
_RETRY_SECONDS = 0.1

_T = TypeVar("_T")


@dataclass
class _Loaded:
    detector: Detector
    warmed_by: tuple[int | None, ...]
    """The daemon's processes at the time."""
    used: float


class Models:
    """Any thread may call. A `deadline`, on time.monotonic, is how long to wait for an absent daemon."""

    def __init__(self, store: Store, runtime_dir: Path | None, device: str, priority: Priority) -> None:
        self._store = store
        self._runtime_dir = runtime_dir
        self._device = device
        self._priority = priority
        self._runtime: tensord.Runtime | None = None
        self._loaded: dict[str, _Loaded] = {}
        self._loading = threading.Lock()
        self._closed = threading.Event()

    def get(self, name: str, deadline: float) -> Detector:
        """For a frame: a model that is loaded costs no lock and no word with the daemon."""
        if not (loaded := self._loaded.get(name)):
            return self.check(name, deadline)
        loaded.used = time.monotonic()
        return loaded.detector

    def check(self, name: str, deadline: float) -> Detector:
        """The stored model, warm. It is loaded, or run, only if it has to be."""

        def work(runtime: tensord.Runtime) -> Detector:
            if not (loaded := self._loaded.get(name)):
                assert path is not None
                return self._keep(name, self._load(runtime, path))
            if loaded.warmed_by != _processes(runtime):
                loaded.detector.warm_up()
                loaded.warmed_by = _processes(runtime)
            return loaded.detector

        with self._loading:
            if not (path := self._store.find(name)):
                self._loaded.pop(name, None)
                raise tensord.NotFoundError(f"the model {name!r} has not been uploaded")
            return self._with_daemon(work, deadline)

    def upload(self, name: str, data: memoryview, deadline: float) -> None:
        with self._loading:
            with self._store.receiving(name, data) as path:
                loaded = self._with_daemon(lambda runtime: self._load(runtime, path), deadline)
            self._keep(name, loaded)

    def abandon(self, name: str, older_than: float) -> None:
        if loaded := self._loaded.get(name):
            loaded.detector.abandon(older_than)

    def close(self) -> None:
        """Calls in progress fail."""
        self._closed.set()
        if self._runtime:
            self._runtime.close()

    def _load(self, runtime: tensord.Runtime, path: Path) -> _Loaded:
        detector = Detector(runtime.compile(path, device=self._device), self._priority)
        detector.warm_up()
        return _Loaded(detector, _processes(runtime), time.monotonic())

    def _keep(self, name: str, loaded: _Loaded) -> Detector:
        self._loaded[name] = loaded
        if len(self._loaded) > MAX_LOADED:
            del self._loaded[min(self._loaded, key=lambda other: self._loaded[other].used)]
        self._store.note_load(name)
        log.info("loaded %s on %s", name, loaded.detector.device)
        return loaded.detector

    def _with_daemon(self, work: Callable[[tensord.Runtime], _T], deadline: float) -> _T:
        """Frigate never repeats a first handshake that failed, so outlast a daemon that is starting."""
        while not self._closed.is_set():
            try:
                self._runtime = self._runtime or tensord.connect(self._runtime_dir, timeout=_PATIENCE)
                return work(self._runtime)
            except (tensord.DaemonUnavailableError, tensord.WorkerLostError):
                if time.monotonic() >= deadline:
                    raise
            self._closed.wait(_RETRY_SECONDS)
        raise tensord.InvalidStateError("the bridge is stopping")


def _processes(runtime: tensord.Runtime) -> tuple[int | None, ...]:
    status = runtime.status()
    return status.pid, *(worker.pid for worker in status.workers)
