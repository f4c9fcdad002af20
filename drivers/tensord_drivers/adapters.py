"""What the drivers of other projects' runtimes have in common."""

import ctypes
import importlib
import importlib.util
import math
import os
import re
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_drivers.interface import Binding, Instance, Program
from tensord_shm import linux
from tensord_shm.errors import DeviceUnavailableError, Error, UnsupportedModelError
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

SAFE_WEIGHT = 64
"""Two products of 255 and a weight up to this size fit 16 bits. See `adds_products_in_16_bits`."""

TYPICAL_SIZE = 256
"""Stands for a picture's side or a sequence's length that nobody has stated, where devices are compared."""

_LONGEST_REASON = 600
_redirecting = threading.Lock()


def import_runtime(module: str, *, extra: str, hint: str = "") -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        # What is there may be a vendor's build, and the extra would write over it.
        if importlib.util.find_spec(module.partition(".")[0]):
            raise DeviceUnavailableError(f"{module} is installed, but cannot be imported: {error}") from error
        raise DeviceUnavailableError(
            f"cannot import {module} ({error}); install tensord's extra [{extra}] where the daemon runs{hint}"
        ) from error


def require_release(runtime: ModuleType, oldest: str) -> None:
    """pip does not hold a vendor's or a distribution's build to the floor that an extra declares."""

    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)]

    if numbers(runtime.__version__) < numbers(oldest):
        raise DeviceUnavailableError(
            f"{runtime.__name__} {runtime.__version__} is too old; install {oldest} or later"
        )


def reason(error: object) -> str:
    """A runtime's message on one line. It can quote the model at any length."""
    text = " ".join(str(error).split())
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}..."


class Target:
    """The hardware that a device's settings name, and the rule for when the CPU stands in for it."""

    def __init__(self, settings: DeviceSettings, open_target: Callable[[], None]) -> None:
        """`open_target` raises DeviceUnavailableError. It is called for each model until it succeeds."""
        self._may_fall_back = settings.cpu_fallback
        self._open_target = open_target
        self._opening = threading.Lock()
        self._is_open = False
        try:
            self._open()
        except DeviceUnavailableError as absence:
            self._check_fallback(absence)

    def compile(self, on_target: Callable[[], Program], on_cpu: Callable[[], Program]) -> Program:
        try:
            self._open()
            return on_target()
        except (DeviceUnavailableError, UnsupportedModelError) as refusal:
            self._check_fallback(refusal)
            try:
                program = on_cpu()
            except UnsupportedModelError as unsuited:
                # A model that was compiled for absent hardware is sound, and will load once that is back.
                raise type(refusal)(f"{refusal}. The CPU cannot stand in: {unsuited}") from unsuited.__cause__
            program.on_fallback = True
            program.warnings = [f"running on the CPU: {refusal}", *program.warnings]
            return program

    def _open(self) -> None:
        with self._opening:
            if not self._is_open:
                self._open_target()
                self._is_open = True

    def _check_fallback(self, refusal: Error) -> None:
        if not self._may_fall_back:
            advice = "To use the CPU instead, set cpu_fallback = true for the device"
            raise type(refusal)(f"{refusal}. {advice}") from refusal.__cause__


def unhonoured(options: CompileOptions, runtime: str, *fields: str) -> list[str]:
    """A warning for each of these fields that asks for more than its default."""
    return [
        f"{field}={getattr(options, field)!r} has no effect on {runtime}"
        for field in fields
        if getattr(options, field) != getattr(CompileOptions(), field)
    ]


@cache
def processor_features() -> frozenset[str]:
    return frozenset(Path("/proc/cpuinfo").read_text().split())


def has_float16_arithmetic() -> bool:
    """Without it a runtime emulates float16, more slowly than it computes in float32."""
    return not {"asimdhp", "avx512_fp16"}.isdisjoint(processor_features())


def adds_products_in_16_bits() -> bool:
    """On x86 without VNNI, runtimes add pairs of uint8-by-int8 products with an instruction that saturates."""
    features = processor_features()
    return "sse2" in features and features.isdisjoint({"avx_vnni", "avx512_vnni"})


def smallest(shape: Shape) -> Shape:
    return tuple(1 if size == DYNAMIC else size for size in shape)


def enlarged(port: PortSpec, stated: Mapping[str, Shape], least: int) -> Shape:
    """An input's default shape, with each dynamic size after the batch at least this, unless `stated` names it."""
    if port.name in stated or port.any_rank:
        return port.default_shape
    sizes = enumerate(zip(port.shape, port.default_shape, strict=True))
    return tuple(
        max(default, least) if axis and size == DYNAMIC else default for axis, (size, default) in sizes
    )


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


def deliver(result: NDArray[Any], buffer: NDArray[np.uint8]) -> NDArray[Any]:
    """A copy of an array that is the runtime's: in the output's buffer if it fits there."""
    view = view_of(buffer, result.dtype.name, result.shape)
    if view is None:
        return result.copy()
    view[...] = result
    return view


def operation_support(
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


def support_by_message(names: Sequence[str], compile_all: Callable[[], object]) -> list[tuple[str, bool]]:
    """`operation_support` for a runtime whose refusal names the operators that it lacks."""
    words: set[str] = set()

    def noting_words() -> None:
        try:
            compile_all()
        except UnsupportedModelError as refusal:
            words.update(re.findall(r"\w+", str(refusal.__cause__ or refusal)))
            raise

    return operation_support(names, noting_words, lambda index: names[index].rpartition(":")[2] not in words)


class CopyingInstance(Instance):
    """For a runtime that binds nothing ahead of a run."""

    @abstractmethod
    def run(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> list[NDArray[Any]]:
        """`Binding.run` on these buffers."""

    def bind(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> Binding:
        return _CopyingBinding(self, inputs, outputs)


class _CopyingBinding(Binding):
    def __init__(
        self, instance: CopyingInstance, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]
    ) -> None:
        self._instance = instance
        self._inputs = inputs
        self._outputs = outputs

    def run(self) -> Sequence[NDArray[Any]]:
        return self._instance.run(self._inputs, self._outputs)

    def close(self) -> None:
        self._inputs = self._outputs = ()


class MemoryFile:
    """A file in memory with a path, for a runtime that reads or writes nothing but files."""

    def __init__(self, name: str, content: bytes | memoryview = b"") -> None:
        self.fd = linux.memfd_create(name)
        self.path = f"/proc/self/fd/{self.fd}"
        self.close = weakref.finalize(self, os.close, self.fd)
        with open(self.fd, "wb", closefd=False) as file:
            file.write(content)

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self) -> bytes:
        return Path(self.path).read_bytes()


@contextmanager
def captured_output(fd: int, *, noise: tuple[bytes, ...]) -> Iterator[list[bytes]]:
    """Drop the lines that a runtime prints whatever its log level, known by how they start.

    The descriptor is the whole process's, so other threads' lines are passed on afterwards. The list that this
    gives has all the lines once the block has ended.
    """
    with _redirecting:
        capture = MemoryFile("captured-output")
        original = os.dup(fd)
        os.dup2(capture.fd, fd)
        lines: list[bytes] = []
        try:
            yield lines
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(original, fd)
            os.close(original)
            lines += capture.read().splitlines(keepends=True)
            os.write(fd, b"".join(line for line in lines if not line.startswith(noise)))
