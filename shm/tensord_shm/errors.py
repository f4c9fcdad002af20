"""Every failure that tensord reports. A class's `code` is stable and names it on the wire."""

import contextlib
from collections.abc import Iterator
from typing import ClassVar


class Error(Exception):
    """The base of all failures. A message says what was tried, why it failed and what to do."""

    code: ClassVar[str] = "internal"


class DaemonUnavailableError(Error):
    """No daemon is listening, or it went away and has not come back."""

    code = "daemon_unavailable"


class PermissionDeniedError(Error):
    """The caller may not open the socket or a file, or asked for what only the administrator may."""

    code = "permission_denied"


class ProtocolError(Error):
    """The peer sent a malformed or oversized message, or speaks another version."""

    code = "protocol"


class ConfigError(Error):
    """The daemon cannot start, or reload, with this configuration."""

    code = "config"


class InvalidArgumentError(Error, ValueError):
    """An argument has the wrong type, dtype, shape or range."""

    code = "invalid_argument"


class InvalidStateError(Error):
    """The call makes no sense now: the object is closed or finished, or has no result."""

    code = "invalid_state"


class NotFoundError(Error, LookupError):
    """There is no such file, model, device, port, signature or handle."""

    code = "not_found"


class InvalidModelError(Error):
    """The model is empty, damaged or in no known format."""

    code = "invalid_model"


class UnsupportedModelError(Error):
    """The model is sound, but this device cannot run it."""

    code = "unsupported_model"


class ModelSetAsideError(Error):
    """This program's inputs, or loading the model, kept killing its worker. It is refused for a while."""

    code = "model_set_aside"


class DeviceUnavailableError(Error):
    """The device's runtime is not installed, or its hardware is absent."""

    code = "device_unavailable"


class BudgetExceededError(Error):
    """The request needs more than the daemon's limits, or the system's, leave free."""

    code = "budget_exceeded"


class BufferTooSmallError(Error):
    """The memory cannot hold the tensor or frame."""

    code = "buffer_too_small"


class BusyError(Error):
    """A run in flight is using the executor or its memory."""

    code = "busy"


class RunFailedError(Error):
    """The runtime returned an error for these inputs."""

    code = "run_failed"


class DeadlineExceededError(Error, TimeoutError):
    """The call did not finish within its timeout."""

    code = "deadline_exceeded"


class RunCancelledError(Error):
    """The run was cancelled."""

    code = "run_cancelled"


class WorkerLostError(Error):
    """The process that was running the model died. The next run goes to its successor."""

    code = "worker_lost"


class StateLostError(Error):
    """The model's state died with its worker. Raised once; the next run starts from the initial state."""

    code = "state_lost"


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def error_from_code(code: str, message: str) -> Error:
    """Rebuild an error that crossed a process border. A code from a later release gives a plain Error."""
    return _BY_CODE.get(code, Error)(message)


@contextlib.contextmanager
def typed_system_errors() -> Iterator[None]:
    """Raise what the system refuses as one of ours."""
    try:
        yield
    except OSError as fault:
        raise as_error(fault) from None


def as_error(fault: Exception) -> Error:
    """Give a type to whatever went wrong. What the system refuses is, in practice, memory or descriptors."""
    if isinstance(fault, Error):
        return fault
    if isinstance(fault, OSError | MemoryError):
        return BudgetExceededError(f"the system refused: {fault!r}. Check the free memory and `ulimit -n`")
    return Error(f"tensord or a driver failed, please report this: {fault!r}")
