"""What is wrong with a configuration, as far as that shows without opening a model or a device.

The daemon starts in spite of these faults, since each concerns only one model or camera.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensord_daemon.cameras.plans import CameraPlan, plan_cameras
from tensord_daemon.config import Config, ServedModel
from tensord_daemon.supervisor.main import read_config
from tensord_daemon.supervisor.models.served import labels_of
from tensord_daemon.supervisor.models.store import check_placement
from tensord_daemon.supervisor.processes.devices import AUTO, KnownDevice
from tensord_shm.errors import ConfigError, Error, InvalidArgumentError, PermissionDeniedError
from tensord_shm.text import choices

_CHANNEL_COUNTS = (1, 3)


def check(path: Path) -> list[str]:
    """Raises for a fault, and returns warnings."""
    config, devices = read_config(path)
    faults = [
        f"models.{name}.{fault}"
        for name, model in config.models.items()
        for fault in _faults_of(model, devices, config.service.threads)
    ]
    plans = plan_cameras(config)
    faults += [str(plan) for plan in plans.values() if isinstance(plan, ConfigError)]
    if faults:
        raise ConfigError(f"{path}: " + "\n  ".join(faults))
    return [f"{key}: there is no file {file}" for key, file in _files(config, plans) if _is_absent(file)]


def _files(config: Config, plans: Mapping[str, CameraPlan | ConfigError]) -> Iterator[tuple[str, str]]:
    """With their keys. One that is absent is no fault, since it may be on a disk that is mounted later."""
    for name, model in config.models.items():
        for key, file in (("model_path", model.model_path), ("labels", model.label_file)):
            if file:
                yield f"models.{name}.{key}", str(file)
    for name, plan in plans.items():
        if isinstance(plan, CameraPlan) and Path(plan.source).is_absolute():
            yield f"cameras.{name}.source", plan.source


def _is_absent(file: str) -> bool:
    """Not if the caller merely may not look: the daemon's account may have more rights."""
    try:
        Path(file).stat()
    except (OSError, ValueError) as error:
        return not isinstance(error, PermissionError)
    return False


def _faults_of(model: ServedModel, devices: dict[str, KnownDevice], threads: int | None) -> Iterator[str]:
    """Each begins with its key. `threads` is None where it depends on the machine that the daemon will run on."""
    if model.device in devices:
        try:
            check_placement(devices[model.device], model.threads, isolate=model.isolate)
        except Error as error:
            yield str(error)
    elif model.device != AUTO:
        yield f"device: there is no device {model.device!r}; {choices(model.device, [AUTO, *devices])}"
    if threads and model.threads > threads:
        yield f"threads: {model.threads} is more than service.threads, which is {threads}"
    for key, values in (("mean", model.mean), ("scale", model.scale)):
        if isinstance(values, tuple) and len(values) not in _CHANNEL_COUNTS:
            yield f"{key}: a picture has one channel or three, so give one number or three, not {len(values)}"
    for key, file in (("model_path", model.model_path), ("labels", model.label_file)):
        if file and os.path.isdir(file):  # noqa: PTH112  Path.is_dir raises where the caller may not look.
            yield f"{key}: {file} is a folder; name the file"
    if not model.label_file or os.path.isfile(model.label_file):  # noqa: PTH113
        try:
            labels_of(model)
        except InvalidArgumentError as error:
            yield f"labels: {error}"
        except PermissionDeniedError:
            pass  # The daemon's account may have more rights than the caller.
