"""Puts the supervisor together, accepts clients, and follows signals."""

import asyncio
import itertools
import logging
import resource
import signal
import socket
import struct
import time
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

from tensord_daemon import __version__, config
from tensord_daemon.machine_limits import thread_budget
from tensord_daemon.supervisor.clients.budgets import Budgets, Ledger
from tensord_daemon.supervisor.clients.resources import Process
from tensord_daemon.supervisor.clients.session import Session
from tensord_daemon.supervisor.directory import RuntimeDirectory
from tensord_daemon.supervisor.models.cache import Cache, default_folder
from tensord_daemon.supervisor.models.exports import Exports
from tensord_daemon.supervisor.models.served import ServedModels, Version
from tensord_daemon.supervisor.models.store import Models
from tensord_daemon.supervisor.models.trials import Trials
from tensord_daemon.supervisor.processes.devices import Device, Devices, catalogue
from tensord_daemon.supervisor.processes.workers import CPU, Workers
from tensord_daemon.supervisor.report import report
from tensord_daemon.supervisor.systemd import ServiceManager
from tensord_daemon.supervisor.tasks import spawn
from tensord_shm.errors import ConfigError
from tensord_shm.protocol.control import SOCKET_NAME

log = logging.getLogger(__name__)

_CREDENTIALS = struct.Struct("iII")


def read_config(path: Path | None) -> tuple[config.Config, dict[str, Device]]:
    loaded = config.load(path)
    try:
        return loaded, catalogue(loaded.devices)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


class Supervisor:
    def __init__(self, runtime_dir: Path, config_path: Path | None) -> None:
        self._config_path = config_path
        self.config, known = read_config(config_path)
        self.config_error = ""
        self.started = time.monotonic()
        self.stopping = asyncio.Event()
        self._manager = ServiceManager()
        self._directory = RuntimeDirectory(runtime_dir)

        settings = self.config.service
        self.budgets = Budgets(self.config.limits)
        self.workers = Workers(self._directory, settings, settings.threads or thread_budget())
        self.devices = Devices(known, self.workers)
        self.trials = Trials(self.devices, Cache(default_folder("cache"), settings.cache_size))
        self.exports = Exports(default_folder("state"), self.devices, self.trials)
        self.models = Models(self.devices, self.trials, self.workers, self.budgets)
        self.served = ServedModels(self.models, self._swap)
        self.sessions: set[Session] = set()
        self._processes: WeakValueDictionary[int, Process] = WeakValueDictionary()
        self._ids = itertools.count(1)

    async def run(self, on_ready: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self.stopping.set)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        if self.config.metrics:
            from tensord_daemon.supervisor import metrics

            metrics.serve(
                self.config.metrics, lambda: asyncio.run_coroutine_threadsafe(report(self), loop).result()
            )

        await self._directory.outlive_old_workers()
        with self._manager.listener or self._directory.listen() as listener:
            self.workers.of(CPU)
            self.served.apply(self.config.models)
            chores = [spawn(self._accept(listener)), spawn(self._feed_watchdog())]
            log.info(
                "tensord %s serves %s with %d threads",
                __version__,
                self._directory.path,
                self.workers.threads,
            )
            self._manager.notify("READY=1")
            on_ready()
            await self.stopping.wait()
            self._manager.notify("STOPPING=1")
            for chore in chores:
                chore.cancel()
            await asyncio.wait(chores)
        if not self._manager.listener:
            (self._directory.path / SOCKET_NAME).unlink(missing_ok=True)
        self.served.apply({})
        await self.workers.stop()  # First, so that clients see a death, which they know how to recover from.
        for session in list(self.sessions):
            session.close()

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.error("cannot accept a client: %s", error.strerror)
                await asyncio.sleep(0.1)
                continue
            pid, uid, _ = _CREDENTIALS.unpack(
                sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            )
            number = next(self._ids)
            process = Process(number, Ledger(self.budgets, overall=False))
            # It is 0 for a client outside our PID namespace, whose connections then each count alone.
            if pid:
                process = self._processes.setdefault(pid, process)
            Session(self, sock, number, pid, uid, process)
            del sock, process
            await asyncio.sleep(0)

    async def _feed_watchdog(self) -> None:
        while self._manager.watchdog_seconds:
            self._manager.notify("WATCHDOG=1")
            await asyncio.sleep(self._manager.watchdog_seconds / 3)

    def _reload(self) -> None:
        try:
            new, known = read_config(self._config_path)
        except ConfigError as error:
            self.config_error = str(error)
            log.error("the old configuration stays: %s", error)
            return
        if (new.service.threads, new.metrics) != (self.config.service.threads, self.config.metrics):
            log.warning("service.threads and metrics change only when the daemon restarts")
        self.config, self.config_error = new, ""
        self.budgets.limits = new.limits
        self.devices.known = known
        self.trials.cache.max_bytes = new.service.cache_size
        self.workers.settings = new.service
        self.workers.retune()
        self.models.pardon()
        self.served.apply(new.models)
        log.info("reloaded the configuration")

    async def _swap(self, name: str, version: Version) -> None:
        if moves := [move for session in self.sessions for move in session.resources.follow(name, version)]:
            await asyncio.wait(moves)
