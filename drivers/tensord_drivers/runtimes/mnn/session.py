"""An MNN session, and getting tensors into it and out of it with as few copies as its Python classes allow."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_drivers.adapters import (
    CopyingInstance,
    MemoryFile,
    captured_output,
    deliver,
    import_runtime,
    reason,
)
from tensord_drivers.runtimes.mnn.net import Net
from tensord_shm.errors import InvalidModelError, RunFailedError, UnsupportedModelError
from tensord_shm.specs import Cost, Shape

STDOUT = 1

_MEMORY_MIB, _MILLION_MULTIPLY_ADDS, _BACKEND, _RESIZE_STATUS = range(4)
"""What `getSessionInfo` can be asked."""
_DEBUG_MODE, _RELEASE_MODE, _DEFER_RESIZE = 0, 1, 7


@cache
def runtime() -> Any:
    # Never MNN.tools, whose import installs a logging client with pip.
    with captured_output(STDOUT, noise=(b"CPU Group", b"The device support")):
        mnn = import_runtime("MNN", extra="mnn")
        mnn.Interpreter.createRuntime(({"backend": "CPU", "numThread": 1},))
    return mnn


def dtype_of(tensor: Any) -> str:
    mnn = runtime()
    kinds = {"float32": mnn.Halide_Type_Float, "int32": mnn.Halide_Type_Int, "uint8": mnn.Halide_Type_Uint8}
    return next((name for name, kind in kinds.items() if tensor.getDataType() is kind), "unknown")


class MnnSession(CopyingInstance):
    def __init__(
        self, path: str, weights: MemoryFile | None, net: Net, config: dict[str, Any], *, counting: bool
    ) -> None:
        """Only a `counting` session knows its arithmetic, and it is slower."""
        try:
            self._interpreter = interpreter = runtime().Interpreter(path)
        except Exception as error:  # MNN raises nothing more specific.
            raise InvalidModelError(f"the MNN file is truncated or damaged: {reason(error)}") from error
        interpreter.setSessionMode(_DEBUG_MODE if counting else _RELEASE_MODE)
        interpreter.setSessionMode(_DEFER_RESIZE)
        if weights is not None:
            interpreter.setExternalFile(weights.path)
        try:
            self._session = interpreter.createSession(config)
            inputs = interpreter.getSessionInputAll(self._session)
            self.inputs = [inputs[name] for name in net.inputs]
        except Exception as error:
            raise UnsupportedModelError(
                "MNN's sessions cannot run the model; they take no control flow and no shapes set by values"
            ) from error
        outputs = interpreter.getSessionOutputAll(self._session)  # In alphabetical order.
        self.outputs = {name: outputs[name] for name in net.outputs if name in outputs} | outputs
        self._detections = [names for names in net.detections if not outputs.keys().isdisjoint(names[:-1])]
        if any(names[-1] not in outputs for names in self._detections):
            raise UnsupportedModelError(
                "on MNN the count of a DetectionPostProcess must be an output; use litert"
            )
        self._on_host = config["backend"] == "CPU"
        self._shapes: tuple[Shape, ...] | None = None
        """Those that the passages are made for."""
        self._entrances: list[_TensorAccess] = []
        self._exits: list[_TensorAccess] = []

    def backend(self) -> int:
        return int(self._info(_BACKEND))

    def cost(self, shapes: Sequence[Shape]) -> Cost:
        if not self.resize(tuple(shapes)):
            return Cost(flops=0, working_bytes=0)
        return Cost(
            flops=round(2e6 * self._info(_MILLION_MULTIPLY_ADDS)),
            working_bytes=round(2**20 * self._info(_MEMORY_MIB)),
        )

    def resize(self, shapes: tuple[Shape, ...]) -> bool:
        self._shapes = None
        for tensor, shape in zip(self.inputs, shapes, strict=True):
            self._interpreter.resizeTensor(tensor, shape)
        self._interpreter.resizeSession(self._session)
        return not self._info(_RESIZE_STATUS)

    def run(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> list[NDArray[Any]]:
        shapes = tuple(array.shape for array in inputs)
        if shapes != self._shapes:
            if not self.resize(shapes):
                raise RunFailedError(f"MNN cannot resize the model to inputs of the shapes {shapes}")
            self._entrances = [_TensorAccess(tensor, self._on_host) for tensor in self.inputs]
            self._exits = [_TensorAccess(tensor, self._on_host) for tensor in self.outputs.values()]
            self._shapes = shapes
        for entrance, array in zip(self._entrances, inputs, strict=True):
            entrance.write(array)
        if status := self._interpreter.runSession(self._session):
            raise RunFailedError(f"MNN failed on these inputs, with error code {status}")
        results = {
            name: deliver(way.read(), buffer)
            for name, way, buffer in zip(self.outputs, self._exits, outputs, strict=True)
        }
        for *padded, count in self._detections:
            for name in results.keys() & padded:
                results[name][:, int(results[count].flat[0]) :] = 0
        return list(results.values())

    def close(self) -> None:
        self.inputs, self.outputs, self._entrances, self._exits = [], {}, [], []
        self._session = self._interpreter = None

    def _info(self, what: int) -> float:
        return float(self._interpreter.getSessionInfo(self._session, what))


class _TensorAccess:
    """Access to a session's tensor: direct if it is laid out as numpy would, or else through a plain twin."""

    def __init__(self, tensor: Any, on_host: bool) -> None:
        self._tensor = tensor
        self._twin = runtime().Tensor(tensor, tensor.getDimensionType())
        if on_host and self._is_plain():
            self._twin = None

    def write(self, array: NDArray[Any]) -> None:
        if self._twin is None:
            self._tensor.getNumpyData()[...] = array
        else:
            self._twin.getNumpyData()[...] = array
            self._tensor.copyFrom(self._twin)

    def read(self) -> Any:
        """A view, until the next run."""
        if self._twin is None:
            return self._tensor.getNumpyData()
        self._tensor.copyToHostTensor(self._twin)
        return self._twin.getNumpyData()

    def _is_plain(self) -> bool:
        """MNN does not tell packed channels or narrowed floats from plain ones, so a ramp is sent through."""
        if 0 in self._tensor.getShape():
            return False
        before = self.read().copy()  # An output that depends on shapes alone has its value already.
        ramp = (np.arange(before.size) + 1).astype(before.dtype)
        self.write(ramp.reshape(before.shape))
        stored = self._tensor.getNumpyData().reshape(-1)
        # Floats that are kept as int8 take a quarter of the bytes, and only so much is surely there to read.
        quarter = slice(before.size // 4)
        plain = np.array_equal(stored[quarter], ramp[quarter]) and np.array_equal(stored, ramp)
        self.write(before)
        return plain
