"""The tensors of one subgraph, by LiteRT's indices and under its rules: resize, allocate, set, invoke, get."""

import contextlib
import operator
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensord._executor import Executor
from tensord.compat._daemon import raising, run
from tensord.compat._unsupported import unsupported
from tensord.compat.litert._file import FileTensor, ModelFile
from tensord.compat.litert._variants import Variant, Variants
from tensord_shm.errors import Error, RunFailedError
from tensord_shm.specs import Shape


@dataclass
class _Allocation:
    variant: Variant
    executor: Executor
    inputs: dict[int, NDArray[Any]]
    """The executor's shared memory, by the tensors' indices."""
    process: int
    has_run: bool = False
    output_shapes: list[Shape] | None = None
    """What they will be. Found when first asked for, if that is before a run."""


class InterpreterTensors:
    def __init__(self, file: ModelFile, subgraph: int, variants: Variants) -> None:
        self.graph = file.subgraphs[subgraph]
        self._file = file
        self._subgraph = subgraph
        self._variants = variants
        self._shapes = {index: self.graph.tensors[index].shape for index in self.graph.inputs}
        self._allocation: _Allocation | None = None
        """The latest, which is stale after a resize."""
        self._allocated = False
        self._has_variable_tensors = any(tensor.is_variable for tensor in self.graph.tensors)

    def details(self, index: int) -> dict[str, Any]:
        tensor = self._tensor(index)
        shape = self._shapes.get(index, tensor.shape)
        if self._allocation and index in self.graph.outputs and index not in self._shapes:
            shape = self._output_shape(self._own(self._allocation), self.graph.outputs.index(index))
        return tensor.details(shape)

    def resize(self, index: int, sizes: ArrayLike, strict: bool) -> None:
        array = np.array(sizes, np.int32)
        if array.ndim != 1:
            raise ValueError(f"a shape has one dimension, not {array.ndim}")
        shape = tuple(array.tolist())
        if not 0 <= operator.index(index) < len(self.graph.tensors):
            raise RuntimeError(f"the model has no tensor {index}")
        if index not in self._shapes:
            raise unsupported(f"resizing tensor {index}, which is no input")
        tensor = self.graph.tensors[index]
        if min(shape, default=0) < 0 or (strict and not tensor.takes(shape)):
            allowed = tensor.shape_signature or tensor.shape
            raise RuntimeError(f"cannot resize input {index}, of the shape {allowed}, to {shape}")
        if shape != self._shapes[index]:
            self._allocated = False
            self._shapes[index] = shape

    def allocate(self) -> None:
        if self._allocated:
            return
        former = self._allocation
        inputs = {}
        for index, shape in self._shapes.items():
            if former and former.inputs[index].shape == shape:
                inputs[index] = former.inputs[index]
            else:
                inputs[index] = np.zeros(shape, self.graph.tensors[index].dtype)
        self.reset_variables()  # As LiteRT does whenever it allocates anew.
        self._allocation = self._allocate_for(inputs)
        self._allocated = True

    def view(self, index: int) -> NDArray[Any]:
        """The tensor's own memory."""
        tensor = self._tensor(index)
        if index not in self._shapes and index not in self.graph.outputs:
            if (values := self._file.constant(tensor)) is None:
                raise unsupported(f"access to tensor {index}, which is no input, output or constant")
            return values
        allocation = self._ready(ValueError)
        if index in allocation.inputs:
            return allocation.inputs[index]
        position = self.graph.outputs.index(index)
        if allocation.has_run and allocation.executor.has_run:
            return allocation.executor.get_output(position)
        return np.zeros(self._output_shape(allocation, position), tensor.dtype)

    def set(self, index: int, value: ArrayLike) -> None:
        tensor, array = self._tensor(index), np.asarray(value)
        if index not in self._shapes:
            raise unsupported(f"setting tensor {index}, which is no input")
        if array.dtype != tensor.dtype or array.shape != self._shapes[index]:
            raise ValueError(
                f"cannot set input {index} ({tensor.name!r}): it takes {np.dtype(tensor.dtype)} "
                f"{self._shapes[index]}, not {array.dtype} {array.shape}"
            )
        self._ready(ValueError).inputs[index][...] = array

    def invoke(self) -> None:
        allocation = self._ready(RuntimeError)
        self._variants.claim_state(allocation.variant)
        allocation.has_run = True
        try:
            run(allocation.executor)
        except Error as error:
            raise RuntimeError(str(error)) from error

    def reset_variables(self) -> None:
        """LiteRT resets variable tensors, such as an LSTM's, and leaves resource variables as they are."""
        if self._has_variable_tensors and self._allocation:
            with raising(RuntimeError):
                self._own(self._allocation).executor.reset_state()
            self._variants.release_state()

    def _tensor(self, index: int) -> FileTensor:
        if not 0 <= operator.index(index) < len(self.graph.tensors):
            raise ValueError(f"the model has no tensor {index}: it has {len(self.graph.tensors)}")
        return self.graph.tensors[index]

    def _ready(self, kind: type[Exception]) -> _Allocation:
        if not (self._allocated and self._allocation):
            raise kind("the tensors are not allocated; call allocate_tensors() first")
        return self._own(self._allocation)

    def _own(self, allocation: _Allocation) -> _Allocation:
        """A forked child must not use its parent's executor or memory, so it gets its own, with the same inputs."""
        if allocation.process == os.getpid():
            return allocation
        self._allocation = self._allocate_for(allocation.inputs)
        return self._allocation

    def _allocate_for(self, values: dict[int, NDArray[Any]]) -> _Allocation:
        with raising(RuntimeError):
            variant = self._variants.for_shapes(
                self._subgraph, {i: array.shape for i, array in values.items()}
            )
            executor = variant.executor(self._subgraph)
            inputs = {}
            for position, index in enumerate(self.graph.inputs):
                executor.set_input(position, values[index])
                inputs[index] = executor.get_input(position)
        return _Allocation(variant, executor, inputs, os.getpid())

    def _output_shape(self, allocation: _Allocation, position: int) -> Shape:
        if allocation.has_run and allocation.executor.has_run:
            return allocation.executor.get_output(position).shape
        if allocation.output_shapes is None:
            with raising(RuntimeError):
                allocation.output_shapes = self._predict_output_shapes(allocation)
        return allocation.output_shapes[position]

    def _predict_output_shapes(self, allocation: _Allocation) -> list[Shape]:
        """The daemon tells them for the inputs' default shapes. For others it takes a run."""
        ports = allocation.variant.ports(self._subgraph)
        arrays = [allocation.inputs[index] for index in self.graph.inputs]
        if [array.shape for array in arrays] != [port.default_shape for port in ports.inputs]:
            # If the run fails, the shapes stay as they were, as do those that LiteRT cannot know beforehand.
            with (
                allocation.variant.spare_executor(self._subgraph) as spare,
                contextlib.suppress(RunFailedError),
            ):
                for position, array in enumerate(arrays):
                    spare.set_input(position, array)
                run(spare)
                return [spare.get_output(position).shape for position in range(len(ports.outputs))]
        return [port.default_shape for port in ports.outputs]
