"""What the drivers of other projects' runtimes have in common."""

import importlib
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_shm.errors import DeviceUnavailableError, UnsupportedModelError
from tensord_shm.specs import (
    DYNAMIC,
    ITEM_SIZES,
    MAX_PORTS,
    MAX_RANK,
    CompileOptions,
    DeviceSettings,
    PortSpec,
    Shape,
    Signature,
)

_LONGEST_REASON = 600


def import_runtime(module: str, *, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise DeviceUnavailableError(
            f"cannot import {module} ({error}); install tensord's extra [{extra}] where the daemon runs"
        ) from error


def reason(error: object) -> str:
    """A runtime's message on one line. It can quote the model at any length."""
    text = " ".join(str(error).split())
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}..."


def fall_back(settings: DeviceSettings, refusal: DeviceUnavailableError | UnsupportedModelError) -> str:
    """The warning that the CPU stands in for the target. Raises the refusal unless that is allowed."""
    if not settings.cpu_fallback:
        raise type(refusal)(f"{refusal}. To use the CPU instead, set cpu_fallback = true for the device")
    return f"running on the CPU: {refusal}"


def unhonoured(options: CompileOptions, runtime: str, *fields: str) -> list[str]:
    """A warning for each of these fields that asks for more than its default."""
    return [
        f"{field}={getattr(options, field)!r} has no effect on {runtime}"
        for field in fields
        if getattr(options, field) != getattr(CompileOptions(), field)
    ]


def smallest(shape: Shape) -> Shape:
    return tuple(1 if size == DYNAMIC else size for size in shape)


def checked_signature(inputs: Sequence[PortSpec], outputs: Sequence[PortSpec], name: str = "") -> Signature:
    """Refuse ports that shared memory cannot carry."""
    if max(len(inputs), len(outputs)) > MAX_PORTS:
        raise UnsupportedModelError(f"the model has more than {MAX_PORTS} inputs or outputs")
    for port in (*inputs, *outputs):
        if port.dtype not in ITEM_SIZES:
            raise UnsupportedModelError(
                f"{port.name!r} is of type {port.dtype}, but inputs and outputs must be tensors of "
                f"{', '.join(ITEM_SIZES)}; export the model with such ends"
            )
        if len(port.shape) > MAX_RANK:
            raise UnsupportedModelError(f"{port.name!r} has more than {MAX_RANK} dimensions")
    return Signature(name=name, inputs=tuple(inputs), outputs=tuple(outputs))


def view_of(buffer: NDArray[np.uint8], dtype: str, shape: Shape) -> NDArray[Any] | None:
    """The start of an output's buffer as a tensor, if that fits."""
    nbytes = math.prod(shape) * ITEM_SIZES[dtype]
    return buffer[:nbytes].view(dtype).reshape(shape) if nbytes <= buffer.nbytes else None


def verdicts(
    names: Sequence[str], compile_all: Callable[[], object], runs: Callable[[int], bool]
) -> list[tuple[str, bool]]:
    """Whether each operation is supported, such that all are exactly when `compile_all` succeeds.

    `runs` judges one operation by its index, and is asked only once the whole has been refused. Where it
    finds no culprit, as for an input of a type that cannot be shared, no operation can be said to run.
    """
    try:
        compile_all()
    except UnsupportedModelError:
        answers = [runs(index) for index in range(len(names))]
        return [(name, answer and not all(answers)) for name, answer in zip(names, answers, strict=True)]
    return [(name, True) for name in names]


class MemoryFile:
    """A file in memory with a path, for a runtime that reads or writes nothing but files."""

    def __init__(self, name: str, content: bytes | memoryview = b"") -> None:
        self.fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        self.path = f"/proc/self/fd/{self.fd}"
        self.close = weakref.finalize(self, os.close, self.fd)
        with open(self.fd, "wb", closefd=False) as file:
            file.write(content)

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self) -> bytes:
        with open(self.path, "rb") as file:  # noqa: PTH123
            return file.read()


@contextmanager
def captured_output(fd: int, *, noise: tuple[bytes, ...]) -> Iterator[None]:
    """Drop the lines that a runtime prints whatever its log level, known by how they start.

    The descriptor is the whole process's, so other threads' lines are passed on afterwards.
    """
    capture = MemoryFile("captured-output")
    original = os.dup(fd)
    os.dup2(capture.fd, fd)
    try:
        yield
    finally:
        os.dup2(original, fd)
        os.close(original)
        lines = capture.read().splitlines(keepends=True)
        os.write(fd, b"".join(line for line in lines if not line.startswith(noise)))
