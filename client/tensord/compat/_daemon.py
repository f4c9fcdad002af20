"""The connection that a process's stand-ins share, and the choice of a device for a model."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensord._executor import Executor
from tensord._model import CompiledModel
from tensord._runtime import Runtime, Source, connect
from tensord_shm import exec_settings
from tensord_shm.errors import DeviceUnavailableError, Error, WorkerLostError
from tensord_shm.protocol import control
from tensord_shm.protocol.status import Device

_CPU = "cpu"
_runtimes: dict[tuple[int, Path], Runtime] = {}


def runtime() -> Runtime:
    """A forked child gets a connection of its own."""
    key = (os.getpid(), control.runtime_dirs(None)[0])
    return _runtimes.get(key) or _runtimes.setdefault(key, connect())


@contextlib.contextmanager
def raising(kind: type[Exception]) -> Iterator[None]:
    """Turn tensord's errors into the kind that the real runtime raises at this point."""
    try:
        yield
    except Error as error:
        raise kind(str(error)) from error


def run(executor: Executor) -> None:
    """A program that was written for a library does not expect a restart of the daemon, so a lost run is repeated.

    Only once, since its own inputs may be the cause. If the model's state was lost too, the second run says so.
    """
    try:
        executor.run(timeout=None)
    except WorkerLostError:
        executor.run(timeout=None)


def version_of(driver: str) -> str:
    """The release of the runtime that the daemon has."""
    (device,) = (device for device in _devices_of(driver) if device.name == driver)
    if not device.available:
        raise DeviceUnavailableError(device.reason)
    return device.version.split()[-1]


def accelerators(driver: str) -> list[Device]:
    return [device for device in _devices_of(driver) if device.target]


def _devices_of(driver: str) -> Sequence[Device]:
    return runtime()._session.request(control.ListDevices(driver=driver), control.Devices)[0].devices


def no_accelerator(driver: str, target: str) -> str:
    return (
        f"tensord has no device with the target {target}, and does not move to the CPU unasked. Add a table "
        f'[devices.NAME] with driver = "{driver}" and target = "{target}" to the daemon\'s configuration, '
        "with cpu_fallback = true if the CPU may take the place of that hardware"
    )


def best_match(devices: Sequence[Device], options: Mapping[Any, Any]) -> Device:
    """Of devices with one target, that whose options are most like the program's, as for the second of two sticks.

    A program's options never reach the hardware, which others share, so a difference gives a warning.
    """

    def differences(device: Device) -> list[str]:
        configured = {key: str(value).lower() for key, value in device.options.items()}
        return [f"{k}={v}" for k, v in options.items() if configured.get(str(k)) != str(v).lower()]

    device = min(devices, key=lambda device: (len(differences(device)), not device.available))
    if not device.available:
        raise DeviceUnavailableError(f"tensord's device {device.name!r} is unavailable: {device.reason}")
    if unused := differences(device):
        warnings.warn(
            f"tensord's device {device.name!r} has the options of the daemon's configuration, "
            f"and not the program's {', '.join(unused)}",
            RuntimeWarning,
            stacklevel=2,
        )
    return device


@dataclass(frozen=True)
class DeviceChoice:
    """Where and how a model runs."""

    device: str
    threads: int
    optimization_level: int | None

    def compile(self, source: Source) -> CompiledModel:
        return runtime().compile(
            source, device=self.device, threads=self.threads, optimization_level=self.optimization_level
        )


def place(
    driver: str, accelerator: Device | None, device: str | None, threads: int | None, level: int | None
) -> DeviceChoice:
    """`driver` is the runtime that is stood in for. The rest is what the program asked for, or None."""
    settings = exec_settings.current()
    if accelerator and device:
        raise ValueError(f"the device is named as {device!r}, but {accelerator.name!r} is asked for too")
    device = accelerator.name if accelerator else device or settings.device or driver
    if level is None and (accelerator or device == driver):
        level = 3  # The runtime's own default. Without a level, the driver may improve on its arithmetic.
    threads = threads or settings.threads
    return DeviceChoice(device, 1 if threads == 1 else min(threads, _most_threads(driver, device)), level)


def _most_threads(driver: str, device: str) -> int:
    """A program counts the machine's cores, but the daemon may have been given fewer."""
    daemon = runtime()
    if device not in (driver, "auto") and any(
        d.name == device and d.hardware != _CPU for d in daemon.devices()
    ):
        return 1
    return daemon._session.control.welcome.max_threads
