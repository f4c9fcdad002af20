"""What the daemon says of itself. It probes its drivers from inside its own sandbox."""

from collections.abc import Iterator, Sequence

from tensord_daemon import __version__
from tensord_daemon.cli.common import model_name
from tensord_daemon.cli.doctor.finding import Finding
from tensord_shm.protocol.status import Device, Status

SAME_RELEASE = "install the same release on both sides; after an upgrade, restart the daemon"
RELOAD = "run `tensord reload`, or for the service `sudo systemctl reload tensord`"


def of_daemon(status: Status) -> Iterator[Finding]:
    if status.version == __version__:
        yield Finding("ok", "version", f"the daemon and this client are tensord {__version__}")
    else:
        text = f"the daemon is tensord {status.version}, and this client is {__version__}"
        yield Finding("warning", "version", text, SAME_RELEASE)
    if status.config_error:
        text = f"the latest reload was refused: {status.config_error}"
        yield Finding("problem", "configuration", text, f"correct the file, then {RELOAD}")
    for worker in status.workers:
        if worker.last_death:
            text = f"the worker {worker.name} {worker.last_death} (restarts so far: {worker.restarts})"
            yield Finding("warning", "worker", text, "the daemon's log shows what came before")


def of_devices(devices: Sequence[Device]) -> Iterator[Finding]:
    """A driver's reason says what to install."""
    for device in sorted(devices, key=lambda device: not device.available):
        if device.available:
            yield Finding("ok", "device", f"{device.name}: {device.version}, on {device.hardware}")
        else:
            # Our own kernels and what the configuration names have to work. The other runtimes are optional.
            wanted = device.name == "native" or device.name != device.driver
            yield Finding("problem" if wanted else "note", "device", f"{device.name}: {device.reason}")


def of_models(status: Status) -> Iterator[Finding]:
    for model in status.models:
        name = model_name(model)
        if model.state in ("failed", "set_aside"):
            text = f"{name} is not loaded: {model.reason}"
            yield Finding("problem", "model", text, f"remove the cause, then {RELOAD}")
        elif model.reason:
            text = f"{name} still serves its old version: {model.reason}"
            yield Finding("problem", "model", text, f"remove the cause, then {RELOAD}")
        elif model.on_fallback:
            text = f"{name} runs on {model.backend}, in place of {model.device}"
            yield Finding(
                "warning", "model", text, f"check that device's hardware and library, then {RELOAD}"
            )
        elif model.state == "loading":
            yield Finding("note", "model", f"{name} is loading")
        elif model.served:
            yield Finding("ok", "model", f"{name} is ready on {model.device}: {model.backend}")
