"""The devices that users can name, and whether each is available."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tensord_daemon import config, worker_protocol
from tensord_daemon.installed_drivers import installed_drivers
from tensord_daemon.supervisor.blame import ModelIdentity
from tensord_daemon.supervisor.processes.child import Answered
from tensord_daemon.supervisor.processes.trial_process import CrashError, TrialProcess
from tensord_daemon.supervisor.processes.workers import CPU, Workers
from tensord_shm.errors import ConfigError, DeviceUnavailableError, Error, NotFoundError
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import status
from tensord_shm.specs import DeviceSettings
from tensord_shm.text import choices

AUTO = "auto"
_RECHECK_SECONDS = 2.0


@dataclass(frozen=True)
class KnownDevice:
    recipe: worker_protocol.DeviceRecipe
    hardware: str = CPU
    exclusive: bool = False
    """It admits one process, so only its worker may open it."""

    @property
    def name(self) -> str:
        return self.recipe.name

    async def ask(
        self,
        trial: TrialProcess,
        command: worker_protocol.TrialCommand,
        files: Sequence[Descriptor] = (),
        model: ModelIdentity | None = None,
    ) -> Answered:
        """Send a command to whichever process may open the device."""
        if self.exclusive:
            return await trial.ask_worker(self.hardware, command, files, model)
        return await trial.ask(command, files)

    async def probe(self, trial: TrialProcess) -> str:
        """Open the device, and return its runtime's version."""
        try:
            answer = (await self.ask(trial, worker_protocol.ProbeDevice(device=self.recipe))).message
        except CrashError as error:
            target = self.recipe.settings.target
            raise DeviceUnavailableError(
                f"cannot open the device {self.name!r}{f' ({target})' if target else ''}: {error}. "
                "Check that its libraries were built for this CPU and for the installed runtime"
            ) from None
        assert isinstance(answer, worker_protocol.Probed)
        return answer.version


def catalogue(configured: dict[str, config.DeviceTable]) -> dict[str, KnownDevice]:
    """Every installed driver on the CPU, and what the configuration adds."""
    drivers = installed_drivers()
    devices = {
        name: KnownDevice(worker_protocol.DeviceRecipe(name, name, DeviceSettings())) for name in drivers
    }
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
        devices[name] = KnownDevice(recipe, hardware, entry.exclusive and hardware != CPU)
    return devices


class DeviceRegistry:
    def __init__(self, known: dict[str, KnownDevice], workers: Workers) -> None:
        self.known = known
        self._workers = workers
        self._probing = asyncio.Lock()
        self._probed: dict[str, tuple[KnownDevice, status.Device, float]] = {}

    def find(self, name: str) -> KnownDevice:
        if name not in self.known:
            raise NotFoundError(f"there is no device {name!r}; {choices(name, [AUTO, *self.known])}")
        return self.known[name]

    async def in_auto_order(self, trial: TrialProcess) -> list[KnownDevice]:
        """The devices that `auto` chooses from."""
        ranked = (await trial.ask(worker_protocol.RankDrivers())).message
        assert isinstance(ranked, worker_protocol.Ranking)
        return [self.known[driver] for driver in ranked.drivers if driver in self.known]

    async def describe(self, driver: str | None) -> list[status.Device]:
        """This has a throwaway of its own, so that it waits for nobody's trials."""
        async with self._probing:
            with contextlib.closing(TrialProcess(self._workers)) as trial:
                devices = [each for each in self.known.values() if driver in (None, each.recipe.driver)]
                return [await self._describe(trial, device) for device in devices]

    async def _describe(self, trial: TrialProcess, device: KnownDevice) -> status.Device:
        if device.name in self._probed:
            probed, report, when = self._probed[device.name]
            lasting = report.available and device.hardware == CPU
            if probed == device and (lasting or time.monotonic() - when < _RECHECK_SECONDS):
                return report
        version = reason = ""
        try:
            version = await device.probe(trial)
        except Error as error:
            reason = str(error)
        report = status.Device(
            name=device.name,
            driver=device.recipe.driver,
            hardware=device.hardware,
            available=not reason,
            version=version,
            reason=reason,
            target=device.recipe.settings.target,
            options=device.recipe.settings.options,
        )
        self._probed[device.name] = (device, report, time.monotonic())
        return report
