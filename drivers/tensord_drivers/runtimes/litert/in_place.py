"""The first path: the C API runs on the bound memory, and instances share XNNPACK's packed weights."""

import fcntl
import math
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_drivers.adapters import MemoryFile, view_of
from tensord_drivers.formats.tflite.survey import SurveyedEntry
from tensord_drivers.interface import Binding, Instance, ModelSource
from tensord_drivers.runtimes.litert import capi
from tensord_drivers.runtimes.litert.padding import padded_tensors
from tensord_shm import linux
from tensord_shm.errors import RunFailedError
from tensord_shm.specs import ALIGNMENT, ITEM_SIZES, Shape


class InPlaceModel:
    """Raises RunFailedError for a model that only the Interpreter can run."""

    def __init__(
        self,
        library: capi.Library,
        path: str,
        entries: Sequence[SurveyedEntry],
        cpu_options: str,
        *,
        share_weights: bool,
        exported: ModelSource | None,
    ) -> None:
        self.library = library
        self._model = library.load(path)
        self.entries = entries
        self._cpu_options = cpu_options
        self.weights: ModelSource | MemoryFile | None = None
        """XNNPACK's weight cache, which every instance maps."""
        if share_weights:
            self.weights = exported or MemoryFile("xnnpack-weights")
            self._cpu_options += f'weight_cache_file_path = "{self.weights.path}"\n'
        self.output_shapes = [self._allocate(index) for index in range(len(entries))]
        """Of each entry, for its default inputs."""
        if isinstance(self.weights, MemoryFile):
            # XNNPACK starts a cache afresh if it dislikes it, which would pull it from under other instances.
            fcntl.fcntl(self.weights.fd, linux.F_ADD_SEALS, linux.F_SEAL_SHRINK | linux.F_SEAL_GROW)

    def instantiate(self, signature: int) -> "_InPlaceInstance":
        compiled = self.library.compile(self._model, self._cpu_options)
        return _InPlaceInstance(self, compiled, signature, owns_compiled=True)

    def _allocate(self, signature: int) -> list[Shape]:
        with closing(self.instantiate(signature)) as instance:
            return instance.resize(self.entries[signature].default_shapes)


def _private(dtype: str, shape: Shape) -> NDArray[Any]:
    """A tensor outside the bound buffers, aligned and with the slack that XNNPACK reads into."""
    nbytes = math.prod(shape) * ITEM_SIZES[dtype]
    memory = np.zeros(nbytes + 3 * ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + nbytes].view(dtype).reshape(shape)


class _InPlaceInstance(Instance):
    def __init__(self, model: InPlaceModel, compiled: Any, signature: int, *, owns_compiled: bool) -> None:
        self._owns_compiled = owns_compiled
        self._model = model
        self.library = model.library
        self.compiled = compiled
        self.signature = signature
        self._entry = model.entries[signature]
        self.shapes: tuple[Shape, ...] | None = None
        """Those of the inputs that the tensors are allocated for."""

    def sibling(self, signature: int) -> "_InPlaceInstance":
        return _InPlaceInstance(self._model, self.compiled, signature, owns_compiled=False)

    def resize(self, shapes: tuple[Shape, ...]) -> list[Shape]:
        """Returns the outputs' shapes."""
        self.shapes = None
        for position, shape in enumerate(shapes):
            if shape and self._entry.graph.resizable:
                self.library.resize(self.compiled, self.signature, position, shape)
        output_shapes = self.output_shapes()
        self.shapes = shapes
        return output_shapes

    def output_shapes(self) -> list[Shape]:
        return self.library.output_shapes(self.compiled, self.signature, len(self._entry.graph.outputs))

    def bind(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> Binding:
        shapes = self.resize(tuple(array.shape for array in inputs))
        results = []
        for index, buffer, shape in zip(self._entry.graph.outputs, outputs, shapes, strict=True):
            dtype = self._entry.graph.tensors[index].dtype
            view = view_of(buffer, dtype, shape)
            results.append(_private(dtype, shape) if view is None else view)
        padded = padded_tensors(self._entry.graph)
        to_clear = [
            array for index, array in zip(self._entry.graph.outputs, results, strict=True) if index in padded
        ]
        return _InPlaceBinding(self, inputs, results, to_clear)

    def close(self) -> None:
        if self.compiled is not None and self._owns_compiled:
            self.library.destroy(self.compiled)
        self.compiled = None


class _InPlaceBinding(Binding):
    def __init__(
        self,
        instance: _InPlaceInstance,
        inputs: Sequence[NDArray[Any]],
        outputs: list[NDArray[Any]],
        to_clear: list[NDArray[Any]],
    ) -> None:
        self._instance = instance
        self._shapes = tuple(array.shape for array in inputs)
        self._inputs = inputs
        self._outputs = outputs
        self._to_clear = to_clear
        self._buffers = [instance.library.wrap(array) for array in (*inputs, *outputs)]
        self._invoke = partial(
            instance.library.lib.LiteRtRunCompiledModel,
            instance.compiled,
            instance.signature,
            len(inputs),
            capi.handle_array(self._buffers[: len(inputs)]),
            len(outputs),
            capi.handle_array(self._buffers[len(inputs) :]),
        )
        self._checked = False

    def run(self) -> Sequence[NDArray[Any]]:
        instance = self._instance
        if instance.shapes != self._shapes:
            instance.resize(self._shapes)
        for array in self._to_clear:
            array.fill(0)
        if self._invoke():
            raise instance.library.failure(instance.compiled, "failed on these inputs")
        if not self._checked:
            # A kernel that sizes its output late moves it out of our buffer, and reports success.
            if instance.output_shapes() != [array.shape for array in self._outputs]:
                raise RunFailedError("LiteRT changed the shape of an output during the run")
            self._checked = True
        return self._outputs

    def close(self) -> None:
        self._buffers.clear()
        self._inputs = self._outputs = self._to_clear = []
