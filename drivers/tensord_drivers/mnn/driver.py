from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_drivers.adapters import (
    ROOMY,
    CopyingInstance,
    MemoryFile,
    Target,
    captured_output,
    checked_signature,
    deliver,
    has_float16_arithmetic,
    import_runtime,
    reason,
    unhonoured,
    verdicts_by_message,
)
from tensord_drivers.interface import Driver, Instance, ModelSource, Program
from tensord_drivers.mnn.net import looks_like_mnn, read_net
from tensord_shm.errors import (
    DeviceUnavailableError,
    InvalidModelError,
    RunFailedError,
    UnsupportedModelError,
)
from tensord_shm.specs import DYNAMIC, CompileOptions, Cost, DeviceSettings, PortSpec, Shape, Signature

_CPU = "CPU"
_BACKENDS = {_CPU: 0, "CUDA": 2, "OPENCL": 3, "VULKAN": 7, "TRT": 9}
_OPTIONS = ("memory", "numThread", "power")
_MEMORY_MIB, _MILLION_MULTIPLY_ADDS, _BACKEND, _RESIZE_STATUS = range(4)
"""What `getSessionInfo` can be asked."""
_DEBUG_MODE, _RELEASE_MODE, _DEFER_RESIZE = 0, 1, 7
_HIGH, _LOW = 1, 2
"""Precisions."""
_COMPLAINTS = (b"Compute Shape Error", b"Reshape error", b"Broad cast error", b"Error for concat")
"""What MNN prints about a shape that does not fit."""
_STDOUT = 1


@cache
def _runtime() -> Any:
    # Never MNN.tools, whose import installs a logging client with pip.
    with captured_output(_STDOUT, noise=(b"CPU Group", b"The device support")):
        mnn = import_runtime("MNN", extra="mnn")
        mnn.Interpreter.createRuntime(({"backend": _CPU, "numThread": 1},))
    return mnn


class MnnDriver(Driver):
    auto_rank = 50

    def __init__(self, settings: DeviceSettings) -> None:
        self.version = _runtime().version()
        self._settings = settings
        self._backend = settings.target or _CPU
        for key, value in settings.options.items():
            if key not in _OPTIONS or not isinstance(value, int):
                raise DeviceUnavailableError(
                    f"mnn's options are the integers {', '.join(_OPTIONS)}, not {key}"
                )
        self._target = None if self._backend == _CPU else Target(settings, self._start_backend)

    def _start_backend(self) -> None:
        config = {"backend": self._backend}
        if self._backend not in _BACKENDS or not _runtime().Interpreter.createRuntime((config,))[1][0]:
            raise DeviceUnavailableError(
                f"this MNN cannot start the backend {self._backend}; name one of {', '.join(_BACKENDS)} "
                f"that it was built with"
            )

    @classmethod
    def recognizes(cls, source: ModelSource) -> bool:
        return looks_like_mnn(source.data)

    def companions(self, source: ModelSource) -> Sequence[str]:
        return [f"{source.name}.weight"] if read_net(source.data).has_external_weights else []

    def operations(self, source: ModelSource) -> Sequence[tuple[str, bool]]:
        names = read_net(source.data).operations
        return verdicts_by_message(names, lambda: self.compile(source, CompileOptions(), None).close())

    def compile(self, source: ModelSource, options: CompileOptions, exported: ModelSource | None) -> Program:
        weights = None
        for name in self.companions(source):
            if name not in source.companions:
                raise InvalidModelError(
                    f"the model's weights, {name}, did not come with it; compile it by path"
                )
            weights = MemoryFile("mnn-weights", source.companions[name])
        build = partial(_MnnProgram, source, weights, options)
        configured = partial(build, {"backend": self._backend, **self._settings.options})
        if self._target is None:
            return configured()
        return self._target.compile(configured, partial(build, {"backend": _CPU}))


class _MnnProgram(Program):
    """Sessions of one interpreter cannot run at once, so each instance has its own, weights and all."""

    def __init__(
        self, source: ModelSource, weights: MemoryFile | None, options: CompileOptions, config: dict[str, Any]
    ) -> None:
        backend = config["backend"]
        float16 = options.mixed_precision and (backend != _CPU or has_float16_arithmetic())
        self._file = MemoryFile("mnn", source.data) if weights else source
        self._weights = weights
        self._config = {"numThread": options.threads, "precision": _LOW if float16 else _HIGH, **config}
        self._inputs = read_net(source.data).inputs
        self.backend = f"MNN {_runtime().version()}, {backend}{' in float16' if float16 else ''}"
        self.weight_bytes = weights.size if weights else 0
        ignored = ("optimization_level", "compile_mode", *(() if float16 else ["mixed_precision"]))
        self.warnings = unhonoured(options, self.backend, *ignored)
        self._cost_at = lru_cache(maxsize=64)(self._measure)

        session = self._session()
        if backend != _CPU and session.info(_BACKEND) != _BACKENDS[backend]:
            raise UnsupportedModelError(f"MNN put the model on another backend than {backend}")
        self.signatures = [_probe(session, self._inputs)]

    def _session(self, mode: int = _RELEASE_MODE) -> "_Session":
        return _Session(self._file.path, self._weights, self._config, list(self._inputs), mode)

    def _measure(self, shapes: tuple[Shape, ...]) -> Cost:
        session = self._session(_DEBUG_MODE)  # The only one that counts arithmetic.
        if not session.resize(shapes):
            return Cost(flops=0, working_bytes=0)
        return Cost(
            flops=round(2e6 * session.info(_MILLION_MULTIPLY_ADDS)),
            working_bytes=round(2**20 * session.info(_MEMORY_MIB)),
        )

    def instantiate(self, signature: int) -> Instance:
        return self._session()

    def cost(self, signature: int, shapes: Sequence[Shape]) -> Cost:
        return self._cost_at(tuple(map(tuple, shapes)))

    def close(self) -> None:
        del self._file, self._weights, self._cost_at


def _probe(session: "_Session", declared: dict[str, Shape]) -> Signature:
    """A file states no output's shape, and has 1 for a dynamic batch. Resizing shows both."""

    def filled(size: int, batch: int) -> tuple[Shape, ...]:
        return tuple(
            tuple(batch if n in (1, DYNAMIC) else n for n in shape[:1])
            + tuple(size if n == DYNAMIC else n for n in shape[1:])
            for shape in declared.values()
        )

    def outputs_for(shapes: tuple[Shape, ...]) -> list[Shape] | None:
        return [tensor.getShape() for tensor in session.outputs.values()] if session.resize(shapes) else None

    with captured_output(_STDOUT, noise=_COMPLAINTS):
        size = ROOMY if any(DYNAMIC in shape[1:] for shape in declared.values()) else 1
        defaults = outputs_for(filled(size, 1))
        if defaults is None:
            raise UnsupportedModelError(
                "MNN cannot work out the model's shapes, or lacks one of its operators"
            )
        larger = outputs_for(filled(2 * size, 1)) or [()] * len(defaults)
        doubled = outputs_for(filled(size, 2))
    batches = doubled == [(*(2 * n for n in shape[:1]), *shape[1:]) for shape in defaults]

    def varying(default: Shape, other: Shape) -> Shape:
        sizes = [n if other[axis : axis + 1] == (n,) else DYNAMIC for axis, n in enumerate(default)]
        return (DYNAMIC, *sizes[1:]) if batches and default else tuple(sizes)

    inputs = [
        PortSpec(
            name=name,
            dtype=_dtype(tensor),
            shape=(DYNAMIC, *shape[1:]) if batches and shape[:1] == (1,) else shape,
            default_shape=default,
        )
        for (name, shape), tensor, default in zip(
            declared.items(), session.inputs, filled(size, 1), strict=True
        )
    ]
    outputs = [
        PortSpec(name=name, dtype=_dtype(tensor), shape=varying(default, other), default_shape=default)
        for (name, tensor), default, other in zip(session.outputs.items(), defaults, larger, strict=True)
    ]
    return checked_signature(inputs, outputs)


def _dtype(tensor: Any) -> str:
    mnn = _runtime()
    kinds = {"float32": mnn.Halide_Type_Float, "int32": mnn.Halide_Type_Int, "uint8": mnn.Halide_Type_Uint8}
    return next((name for name, kind in kinds.items() if tensor.getDataType() is kind), "unknown")


class _Session(CopyingInstance):
    """MNN keeps tensors in layouts of its own, so each passes through a plain twin on the host."""

    def __init__(
        self, path: str, weights: MemoryFile | None, config: dict[str, Any], inputs: list[str], mode: int
    ) -> None:
        try:
            self._interpreter = interpreter = _runtime().Interpreter(path)
        except Exception as error:  # MNN raises nothing more specific.
            raise InvalidModelError(f"the MNN file is truncated or damaged: {reason(error)}") from error
        interpreter.setSessionMode(mode)
        interpreter.setSessionMode(_DEFER_RESIZE)
        if weights is not None:
            interpreter.setExternalFile(weights.path)
        try:
            self._session = interpreter.createSession(config)
            by_name = interpreter.getSessionInputAll(self._session)
            self.inputs = [by_name[name] for name in inputs]
        except Exception as error:
            raise UnsupportedModelError(
                "MNN's sessions cannot run the model; they take no control flow and no shapes set by values"
            ) from error
        self.outputs: dict[str, Any] = interpreter.getSessionOutputAll(self._session)
        self._shapes: tuple[Shape, ...] | None = None
        self._input_twins: list[Any] = []
        self._output_twins: list[Any] = []

    def info(self, what: int) -> float:
        return float(self._interpreter.getSessionInfo(self._session, what))

    def resize(self, shapes: tuple[Shape, ...]) -> bool:
        self._shapes = None
        for tensor, shape in zip(self.inputs, shapes, strict=True):
            self._interpreter.resizeTensor(tensor, shape)
        self._interpreter.resizeSession(self._session)
        if self.info(_RESIZE_STATUS):
            return False
        twin = _runtime().Tensor
        self._input_twins = [twin(tensor, tensor.getDimensionType()) for tensor in self.inputs]
        self._output_twins = [twin(tensor, tensor.getDimensionType()) for tensor in self.outputs.values()]
        self._shapes = shapes
        return True

    def run(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> list[NDArray[Any]]:
        shapes = tuple(array.shape for array in inputs)
        if shapes != self._shapes and not self.resize(shapes):
            raise RunFailedError(f"MNN cannot resize the model to inputs of the shapes {shapes}")
        for tensor, twin, array in zip(self.inputs, self._input_twins, inputs, strict=True):
            twin.getNumpyData()[...] = array
            tensor.copyFrom(twin)
        if status := self._interpreter.runSession(self._session):
            raise RunFailedError(f"MNN failed on these inputs, with error code {status}")
        for tensor, twin in zip(self.outputs.values(), self._output_twins, strict=True):
            tensor.copyToHostTensor(twin)
        return [
            deliver(twin.getNumpyData(), buffer)
            for twin, buffer in zip(self._output_twins, outputs, strict=True)
        ]

    def close(self) -> None:
        self.inputs, self.outputs, self._input_twins, self._output_twins = [], {}, [], []
        self._session = self._interpreter = None
