"""The daemon's served models, as the bridge keeps them open."""

import asyncio
import contextlib
import threading
from pathlib import Path
from typing import get_args

import tensord
from tensord_daemon.bridges.executors import ExecutorPool
from tensord_shm.protocol.status import ModelStatus
from tensord_shm.specs import Priority
from tensord_shm.text import choices

MAX_RUNS = 16
"""Of one model at one priority, in the daemon at once. Further requests wait in the bridge, in order."""
PATIENCE = 2.0
"""Seconds that a request bears with a daemon that is restarting. Then another board may as well have it."""
REFRESH_SECONDS = 1.0


class OpenVersion:
    """One version of a model. It is freed when the last request that uses it has ended."""

    def __init__(self, runtime: tensord.Runtime, status: ModelStatus) -> None:
        self.runtime = runtime
        self.status = status
        self.model = runtime.open(status.name)
        self.executors = {level: ExecutorPool(self.model, level) for level in get_args(Priority)}
        self.turns = {level: asyncio.Semaphore(MAX_RUNS) for level in get_args(Priority)}

    def is_current(self, status: ModelStatus | None) -> bool:
        """After a reload, the daemon itself moves a client to the new version only if it could not tell."""
        if status is None or (status.digest, status.device) != (self.status.digest, self.status.device):
            return False
        with self.runtime.open(status.name) as fresh:
            return fresh.metadata == self.model.metadata


class Repository:
    """Any thread may call. All but `cached` may block."""

    def __init__(self, runtime_dir: Path | None) -> None:
        self._runtime_dir = runtime_dir
        self._runtime: tensord.Runtime | None = None
        self._open: dict[str, OpenVersion] = {}
        self._lock = threading.Lock()

    def statuses(self) -> dict[str, ModelStatus]:
        """Asks over a connection of its own, which waits for nobody, and fails at once without a daemon."""
        with tensord.connect(self._runtime_dir, timeout=PATIENCE) as runtime:
            return _served(runtime)

    def ready_status(self, name: str, *, or_recovering: bool = False) -> ModelStatus:
        statuses = self.statuses()
        if not (status := statuses.get(name)):
            raise tensord.NotFoundError(
                f"the daemon serves no model {name!r:.100}; {choices(name, statuses)}"
            )
        recovering = status.state == "loading" and bool(status.digest)  # A first load has no digest yet.
        if status.state != "ready" and not (or_recovering and recovering):
            raise tensord.DeviceUnavailableError(
                f"the model {name!r} is not ready: {status.reason or status.state}"
            )
        return status

    def cached(self, name: str) -> OpenVersion | None:
        return self._open.get(name)

    def open(self, name: str) -> OpenVersion:
        status = self.ready_status(name, or_recovering=True)
        with self._lock:
            if name not in self._open:
                self._runtime = self._runtime or tensord.connect(self._runtime_dir, timeout=PATIENCE)
                self._open[name] = OpenVersion(self._runtime, status)
            return self._open[name]

    def forget(self, served: OpenVersion) -> None:
        with self._lock:
            if self._open.get(served.status.name) is served:
                del self._open[served.status.name]

    def disconnect(self, runtime: tensord.Runtime) -> None:
        """The daemon is gone. Fail the requests that wait for it together, and not one patience after another."""
        runtime.close()
        with self._lock:
            if self._runtime is runtime:
                self._runtime = None
                self._open.clear()

    def trim(self, *, everything: bool = False) -> None:
        for served in list(self._open.values()):
            for pool in served.executors.values():
                pool.trim(everything=everything)

    def refresh(self) -> None:
        """Let go of models that a reload has changed or removed, and of executors that a past rush needed."""
        if not (runtime := self._runtime) or not (models := list(self._open.values())):
            return
        self.trim()
        try:
            statuses = _served(runtime)
            for served in models:
                if not served.is_current(statuses.get(served.status.name)):
                    self.forget(served)
        except tensord.DaemonUnavailableError:
            self.disconnect(runtime)

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            with contextlib.suppress(tensord.Error):  # A reload is under way. The next round will tell.
                await asyncio.to_thread(self.refresh)

    def close(self) -> None:
        if runtime := self._runtime:
            self.disconnect(runtime)


def _served(runtime: tensord.Runtime) -> dict[str, ModelStatus]:
    return {model.name: model for model in runtime.status().models if model.served}
