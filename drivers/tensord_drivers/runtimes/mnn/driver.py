from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tensord_drivers.adapters import (
    MemoryFile,
    Target,
    captured_output,
    checked_signature,
    processor_features,
    support_by_message,
    unhonoured,
)
from tensord_drivers.interface import CostAtShapes, Driver, Instance, ModelSource, Program
from tensord_drivers.model.ports import ROOMY
from tensord_drivers.runtimes.mnn.net import looks_like_mnn, read_net
from tensord_drivers.runtimes.mnn.session import STDOUT, MnnSession, dtype_of, runtime
from tensord_shm.errors import (
    DeviceUnavailableError,
    InvalidModelError,
    UnsupportedModelError,
)
from tensord_shm.specs import DYNAMIC, CompileOptions, Cost, DeviceSettings, PortSpec, Shape, Signature

_CPU = "CPU"
_BACKENDS = {_CPU: 0, "CUDA": 2, "OPENCL": 3, "VULKAN": 7, "TRT": 9}
_OPTIONS = ("memory", "numThread", "power")
_HIGH, _LOW = 1, 2
"""Precisions."""
_COMPLAINTS = (b"Compute Shape Error", b"Reshape error", b"Broad cast error", b"Error for concat")
"""What MNN prints about a shape that does not fit."""


class MnnDriver(Driver):
    auto_rank = 50
    estimate_loads_model = True

    def __init__(self, settings: DeviceSettings) -> None:
        self.version = runtime().version()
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
        if self._backend not in _BACKENDS or not runtime().Interpreter.createRuntime((config,))[1][0]:
            raise DeviceUnavailableError(
                f"this MNN cannot start the backend {self._backend}; name one of {', '.join(_BACKENDS)} "
                f"that it was built with"
            )

    @classmethod
    def recognizes(cls, source: ModelSource) -> bool:
        return looks_like_mnn(source.data)

    def companions(self, source: ModelSource) -> Sequence[str]:
        return _companions(source)

    def operations(self, source: ModelSource) -> Sequence[tuple[str, bool]]:
        names = read_net(source.data).operations
        return support_by_message(names, lambda: self.compile(source, CompileOptions(), None).close())

    def compile(self, source: ModelSource, options: CompileOptions, exported: ModelSource | None) -> Program:
        build = partial(_MnnProgram, source, _weights(source), options)
        configured = partial(build, {"backend": self._backend, **self._settings.options})
        if self._target is None:
            return configured()
        return self._target.compile(configured, partial(build, {"backend": _CPU}))

    @classmethod
    def estimate_cost(
        cls, source: ModelSource, signature: int, shapes: Sequence[Shape], usual: CostAtShapes
    ) -> Cost:
        """Only a session knows MNN's shapes and arithmetic, so this takes one, on the CPU."""
        weights = _weights(source)
        file = MemoryFile("mnn", source.data) if weights else source
        config = {"backend": _CPU, "numThread": 1, "precision": _HIGH}
        return MnnSession(file.path, weights, read_net(source.data), config, counting=True).cost(shapes)


def _companions(source: ModelSource) -> list[str]:
    return [f"{source.name}.weight"] if read_net(source.data).has_external_weights else []


def _weights(source: ModelSource) -> MemoryFile | None:
    for name in _companions(source):
        if name not in source.companions:
            raise InvalidModelError(f"the model's weights, {name}, did not come with it; compile it by path")
        return MemoryFile("mnn-weights", source.companions[name])
    return None


class _MnnProgram(Program):
    """Sessions of one interpreter cannot run at once, so each instance has its own, weights and all."""

    defines_outputs = True

    def __init__(
        self, source: ModelSource, weights: MemoryFile | None, options: CompileOptions, config: dict[str, Any]
    ) -> None:
        backend = config["backend"]
        # Of all processors, MNN has float16 kernels only for Arm's.
        float16 = options.mixed_precision and (backend != _CPU or "asimdhp" in processor_features())
        self._file = MemoryFile("mnn", source.data) if weights else source
        self._weights = weights
        self._config = {"numThread": options.threads, "precision": _LOW if float16 else _HIGH, **config}
        self._net = read_net(source.data)
        self.backend = f"MNN {runtime().version()}, {backend}{' in float16' if float16 else ''}"
        self.weight_bytes = weights.size if weights else 0
        ignored = ("optimization_level", "compile_mode", *(() if float16 else ["mixed_precision"]))
        self.warnings = unhonoured(options, self.backend, *ignored)

        session = self._session()
        if backend != _CPU and session.backend() != _BACKENDS[backend]:
            raise UnsupportedModelError(f"MNN put the model on another backend than {backend}")
        self.signatures = [_probe(session, self._net.inputs, options.shapes)]

    def _session(self, *, counting: bool = False) -> MnnSession:
        return MnnSession(self._file.path, self._weights, self._net, self._config, counting=counting)

    def instantiate(self, signature: int) -> Instance:
        return self._session()

    def cost(self, signature: int, shapes: Sequence[Shape]) -> Cost:
        return self._session(counting=True).cost(shapes)

    def close(self) -> None:
        del self._file, self._weights


def _probe(session: MnnSession, declared: Mapping[str, Shape], stated: Mapping[str, Shape]) -> Signature:
    """A file states no output's shape, and has 1 for a dynamic batch. Resizing shows both."""

    def starting(name: str, shape: Shape) -> Shape:
        usual = stated.get(name, ())
        if len(usual) != len(shape):
            usual = tuple(ROOMY if axis else 1 for axis in range(len(shape)))
        return tuple(size if n == DYNAMIC else n for n, size in zip(shape, usual, strict=True))

    starts = tuple(starting(name, shape) for name, shape in declared.items())

    def doubling(which: Callable[[int, int], bool]) -> tuple[Shape, ...]:
        """`which` chooses sizes, by their axis and by what the file declares."""
        return tuple(
            tuple(2 * size if which(axis, shape[axis]) else size for axis, size in enumerate(start))
            for shape, start in zip(declared.values(), starts, strict=True)
        )

    def outputs_for(shapes: tuple[Shape, ...]) -> list[Shape] | None:
        return [tensor.getShape() for tensor in session.outputs.values()] if session.resize(shapes) else None

    with captured_output(STDOUT, noise=_COMPLAINTS):
        defaults = outputs_for(starts)
        if defaults is None:
            raise UnsupportedModelError(
                f"MNN lacks one of the model's operators, or cannot work out its shapes from inputs of {starts}; "
                "if it takes others, give them as shapes="
            )
        larger = (
            outputs_for(doubling(lambda _, n: n == DYNAMIC))
            or outputs_for(doubling(lambda axis, n: axis > 0 and n == DYNAMIC))  # It may take no other batch.
            or [()] * len(defaults)
        )
        doubled = outputs_for(doubling(lambda axis, n: axis == 0 and n in (1, DYNAMIC)))
    batches = doubled == [(*(2 * n for n in shape[:1]), *shape[1:]) for shape in defaults]

    def varying(default: Shape, other: Shape) -> Shape:
        sizes = [n if other[axis : axis + 1] == (n,) else DYNAMIC for axis, n in enumerate(default)]
        return (DYNAMIC, *sizes[1:]) if batches and default else tuple(sizes)

    inputs = [
        PortSpec(
            name=name,
            dtype=dtype_of(tensor),
            shape=(DYNAMIC, *shape[1:]) if batches and shape[:1] == (1,) else shape,
            default_shape=default,
        )
        for (name, shape), tensor, default in zip(declared.items(), session.inputs, starts, strict=True)
    ]
    outputs = [
        PortSpec(name=name, dtype=dtype_of(tensor), shape=varying(default, other), default_shape=default)
        for (name, tensor), default, other in zip(session.outputs.items(), defaults, larger, strict=True)
    ]
    return checked_signature(inputs, outputs)
