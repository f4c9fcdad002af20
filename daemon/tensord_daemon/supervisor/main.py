"""Starts and stops the supervisor, accepts clients, and follows signals."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable
from pathlib import Path

import msgspec

from tensord_daemon import __version__, config
from tensord_daemon.link import Link
from tensord_daemon.supervisor.clients.peers import Peers
from tensord_daemon.supervisor.clients.session import ClientSession
from tensord_daemon.supervisor.directory import RuntimeDirectory
from tensord_daemon.supervisor.models.served import ServedVersion
from tensord_daemon.supervisor.processes.devices import KnownDevice, catalogue
from tensord_daemon.supervisor.processes.workers import CPU
from tensord_daemon.supervisor.report import report
from tensord_daemon.supervisor.services import Services
from tensord_daemon.supervisor.systemd import ServiceManager
from tensord_daemon.supervisor.tasks import spawn
from tensord_shm.errors import BudgetExceededError, ConfigError
from tensord_shm.protocol.control import SOCKET_NAME, Failure
from tensord_shm.protocol.status import Status
from tensord_shm.text import printable

log = logging.getLogger(__name__)

_COLLECTION_SECONDS = 2.0


def read_config(path: Path | None) -> tuple[config.Config, dict[str, KnownDevice]]:
    loaded = config.load(path)
    try:
        return loaded, catalogue(loaded.devices)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


class Supervisor:
    def __init__(self, runtime_dir: Path, config_path: Path | None) -> None:
        self._config_path = config_path
        self._reloads = 0
        loaded, devices = read_config(config_path)
        self.stopping = asyncio.Event()
        self._manager = ServiceManager()
        self._directory = RuntimeDirectory(runtime_dir)
        self._services = Services(self._directory, loaded, devices, self._swap)
        self._peers = Peers(self._services.budgets, self._services.cameras.serves_cameras)
        self._sessions: set[ClientSession] = set()

    async def run(self, on_ready: Callable[[], None]) -> None:
        loop, services = asyncio.get_running_loop(), self._services
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self.stopping.set)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        if services.config.metrics:
            from tensord_daemon.supervisor import metrics

            metrics.serve(
                services.config.metrics,
                lambda: asyncio.run_coroutine_threadsafe(self._status(), loop).result(),
            )

        await self._directory.outlive_old_workers()
        with self._manager.listener or self._directory.listen() as listener:
            services.workers.of(CPU)
            services.served.apply(services.config.models)
            services.cameras.apply(services.config)
            chores = [spawn(self._accept(listener)), spawn(self._feed_watchdog()), spawn(_collect_cycles())]
            log.info(
                "tensord %s serves %s with %d threads, and %s",
                __version__,
                self._directory.path,
                services.workers.threads,
                f"the configuration {self._config_path}"
                if self._config_path
                else "no configuration (--config)",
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
        await services.cameras.stop()
        services.served.apply({})
        await (
            services.workers.stop()
        )  # First, so that clients see a death, which they know how to recover from.
        for session in list(self._sessions):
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
            self._admit(sock)
            await asyncio.sleep(0)

    def _admit(self, sock: socket.socket) -> None:
        try:
            peer = self._peers.arrive(sock)
        except BudgetExceededError as error:
            Link(sock, 0, lambda: None).refuse(Failure.of(error))
            return
        session = ClientSession(sock, peer, self._services, self._status)
        self._sessions.add(session)

        def forget(_: object) -> None:
            self._sessions.remove(session)
            peer.depart()

        session.task.add_done_callback(forget)

    async def _status(self) -> Status:
        reloads = self._reloads  # First, so that the rest is no older.
        path = printable(str(self._config_path.absolute())) if self._config_path else ""
        status = await report(self._services, self._sessions)
        return msgspec.structs.replace(status, config_path=path, reloads=reloads)

    async def _feed_watchdog(self) -> None:
        while self._manager.watchdog_seconds:
            self._manager.notify("WATCHDOG=1")
            await asyncio.sleep(self._manager.watchdog_seconds / 3)

    def _reload(self) -> None:
        services = self._services
        try:
            new, devices = read_config(self._config_path)
        except ConfigError as error:
            services.config_error = str(error)
            log.error("the old configuration stays: %s", error)
            self._reloads += 1
            return
        if (new.service.threads, new.metrics) != (services.config.service.threads, services.config.metrics):
            log.warning("service.threads and metrics change only when the daemon restarts")
        services.reconfigure(new, devices)
        log.info("reloaded the configuration")
        spawn(self._count_reload())

    async def _count_reload(self) -> None:
        for served in list(self._services.served.by_name.values()):
            await served.attempted.wait()
        self._reloads += 1

    async def _swap(self, name: str, version: ServedVersion) -> None:
        if moves := [move for session in self._sessions for move in session.resources.follow(name, version)]:
            await asyncio.wait(moves)
        self._services.cameras.follow(name)


async def _collect_cycles() -> None:
    """A failed future and its error refer to each other through the traceback, whose frames can hold a model's file.

    Python collects such cycles only as it allocates, which an idle supervisor hardly does.
    """
    gc.freeze()  # The modules then cost a collection nothing.
    while True:
        await asyncio.sleep(_COLLECTION_SECONDS)
        gc.collect()
