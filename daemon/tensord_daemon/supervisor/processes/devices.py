"""The devices that users can name, and the place where a device or an unknown model is examined."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from importlib import metadata

from tensord_daemon import config, worker_protocol
from tensord_daemon.supervisor.processes.child import THROWAWAY_OOM_SCORE, Answered, Child
from tensord_daemon.supervisor.processes.workers import CPU, Workers
from tensord_shm.errors import ConfigError, DeviceUnavailableError, Error, NotFoundError, WorkerLostError
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import status
from tensord_shm.specs import DeviceSettings
from tensord_shm.text import choices

AUTO = "auto"
_THROWAWAYS = 4
_RECHECK_SECONDS = 2.0


@dataclass(frozen=True)
class Device:
    recipe: worker_protocol.DeviceRecipe
    hardware: str = CPU
    exclusive: bool = False
    """It admits one process, so only its worker may open it."""

    @property
    def name(self) -> str:
        return self.recipe.name


def catalogue(configured: dict[str, config.Device]) -> dict[str, Device]:
    """Every installed driver on the CPU, and what the configuration adds."""
    drivers = sorted(metadata.entry_points(group="tensord.drivers").names)
    devices = {name: Device(worker_protocol.DeviceRecipe(name, name, DeviceSettings())) for name in drivers}
    for name, entry in configured.items():
        if name == AUTO or name in drivers:
            raise ConfigError(f"devices.{name}: that name is taken; choose another")
        if entry.driver not in drivers:
            raise ConfigError(
                f"devices.{name}.driver: there is no {entry.driver!r}; {choices(entry.driver, drivers)}"
            )
        settings = DeviceSettings(target=entry.target, options=entry.options, cpu_fallback=entry.cpu_fallback)
        hardware = entry.hardware or (name if entry.target else CPU)
        recipe = worker_protocol.DeviceRecipe(name, entry.driver, settings)
        devices[name] = Device(recipe, hardware, entry.exclusive and hardware != CPU)
    return devices


class CrashError(Error):
    """The process that examined something died of it."""


class Examiner:
    """One request's throwaway process, started when first needed and again after a crash."""

    def __init__(self, workers: Workers, permits: asyncio.Semaphore) -> None:
        self._workers = workers
        self._permits = permits
        self._child: Child | None = None

    async def ask(
        self, device: Device | None, command: worker_protocol.TrialCommand, files: Sequence[Descriptor] = ()
    ) -> Answered:
        timeout = self._workers.settings.load_timeout
        try:
            if device and device.exclusive:
                life = await self._workers.of(device.hardware).ready()
                return await life.child.ask(command, files)
            if self._child is None:
                await self._permits.acquire()
                try:
                    self._child = await Child.start(THROWAWAY_OOM_SCORE)
                except BaseException:
                    self._permits.release()
                    raise
            return await asyncio.wait_for(self._child.ask(command, files), timeout)
        except asyncio.TimeoutError:
            self.close()
            raise CrashError(f"it took longer than load_timeout ({timeout:g} s)") from None
        except WorkerLostError as error:
            self.close()
            raise CrashError(str(error).replace("the worker", "the process that tried it", 1)) from None

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None
            self._permits.release()


class Devices:
    def __init__(self, known: dict[str, Device], workers: Workers) -> None:
        self.known = known
        self._workers = workers
        self._permits = asyncio.Semaphore(_THROWAWAYS)
        self._probing = asyncio.Lock()
        self._probed: dict[str, tuple[Device, status.Device, float]] = {}

    def find(self, name: str) -> Device:
        if name not in self.known:
            raise NotFoundError(f"there is no device {name!r}; {choices(name, [AUTO, *self.known])}")
        return self.known[name]

    @contextlib.asynccontextmanager
    async def examiner(self) -> AsyncIterator[Examiner]:
        with contextlib.closing(Examiner(self._workers, self._permits)) as examiner:
            yield examiner

    async def in_auto_order(self, examiner: Examiner) -> list[Device]:
        """The devices that `auto` chooses from."""
        ranked = (await examiner.ask(None, worker_protocol.RankDrivers())).message
        assert isinstance(ranked, worker_protocol.Ranking)
        return [self.known[driver] for driver in ranked.drivers if driver in self.known]

    async def describe(self) -> list[status.Device]:
        async with self._probing, self.examiner() as examiner:
            return [await self._probe(examiner, device) for device in list(self.known.values())]

    async def _probe(self, examiner: Examiner, device: Device) -> status.Device:
        if device.name in self._probed:
            probed, report, when = self._probed[device.name]
            lasting = report.available and device.hardware == CPU
            if probed == device and (lasting or time.monotonic() - when < _RECHECK_SECONDS):
                return report
        version = reason = ""
        try:
            version = await probe(examiner, device)
        except Error as error:
            reason = str(error)
        report = status.Device(
            name=device.name,
            driver=device.recipe.driver,
            hardware=device.hardware,
            available=not reason,
            version=version,
            reason=reason,
        )
        self._probed[device.name] = (device, report, time.monotonic())
        return report


async def probe(examiner: Examiner, device: Device) -> str:
    """The runtime's version."""
    try:
        answer = (await examiner.ask(device, worker_protocol.ProbeDevice(device=device.recipe))).message
    except CrashError as error:
        target = device.recipe.settings.target
        raise DeviceUnavailableError(
            f"cannot open the device {device.name!r}{f' ({target})' if target else ''}: {error}. "
            "Check that its libraries were built for this CPU and for the installed runtime"
        ) from None
    assert isinstance(answer, worker_protocol.Probed)
    return answer.version
