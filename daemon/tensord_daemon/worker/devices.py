"""Opens drivers, and hands them models."""

import contextlib
import functools
import logging
import threading
from collections.abc import Sequence

from tensord_daemon.installed_drivers import import_driver, installed_drivers
from tensord_daemon.worker_protocol import DeviceRecipe, Recipe
from tensord_drivers import Driver, ModelSource
from tensord_shm.errors import DeviceUnavailableError, Error, PermissionDeniedError
from tensord_shm.memory import Descriptor
from tensord_shm.model_files import ModelFiles

log = logging.getLogger(__name__)

_opened: list[tuple[DeviceRecipe, Driver]] = []
_opening = threading.Lock()


@functools.cache
def driver_class(name: str) -> type[Driver]:
    try:
        loaded: type[Driver] = import_driver(name)
    except Exception as error:
        raise _fault_of_driver(name, "cannot be loaded", error) from error
    return loaded


def driver_classes() -> dict[str, type[Driver]]:
    """All that can be loaded. One broken driver must not stop the others."""
    found = {}
    for name in installed_drivers():
        with contextlib.suppress(DeviceUnavailableError):
            found[name] = driver_class(name)
    return found


def open_device(device: DeviceRecipe) -> Driver:
    """Each device is opened once. A failure is not remembered: the hardware may be there next time."""
    with _opening:
        for recipe, driver in _opened:
            if (recipe.driver, recipe.settings) == (device.driver, device.settings):
                return driver
        try:
            driver = driver_class(device.driver)(device.settings)
        except Error:
            raise
        except Exception as error:
            raise _fault_of_driver(device.driver, f"failed to open {device.name!r}", error) from error
        _opened.append((device, driver))
        return driver


def _fault_of_driver(name: str, what: str, error: Exception) -> DeviceUnavailableError:
    log.error("the driver %r %s", name, what, exc_info=error)
    return DeviceUnavailableError(
        f"the driver {name!r} {what}: {error!r}. The daemon's log has the traceback"
    )


def driver_for(recipe: Recipe) -> Driver:
    """The open driver of a model's device, if the model may use it."""
    if driver_class(recipe.device.driver).executes_code and not recipe.trusted:
        raise PermissionDeniedError(
            f"models for {recipe.device.name!r} can execute code, so they come only from the daemon's "
            "configuration: name the file under [models.NAME] and use runtime.open(NAME)"
        )
    return open_device(recipe.device)


class _OpenModelSource(ModelSource):
    """Keeps open the descriptor that `path` names."""

    file: Descriptor


def source_of(files: ModelFiles) -> ModelSource:
    view = files.file.view()
    data, *others = (view[part.offset : part.offset + part.nbytes] for part in files.parts)
    companions = {part.name: other for part, other in zip(files.parts[1:], others, strict=True)}
    source = _OpenModelSource(files.name, data, f"/proc/self/fd/{files.file.fileno()}", companions)
    source.file = files.file
    return source


def sources_of(recipe: Recipe, descriptors: Sequence[Descriptor]) -> tuple[ModelSource, ModelSource | None]:
    """The model, and the exported program if the command brought one."""
    exported = source_of(ModelFiles.whole(descriptors[1])) if len(descriptors) > 1 else None
    return source_of(ModelFiles(descriptors[0], recipe.parts)), exported
