"""The second path: the Interpreter, which copies each tensor once but runs every model and delegate."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_drivers.adapters import CopyingInstance, deliver, reason
from tensord_drivers.formats.tflite.survey import SurveyedEntry
from tensord_drivers.runtimes.litert.padding import padded_tensors
from tensord_shm.errors import DeviceUnavailableError, RunFailedError, UnsupportedModelError
from tensord_shm.specs import Shape

_RESOLVERS = {"reference": "BUILTIN_REF", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "xnnpack": "AUTO"}
_FAILURES = (ValueError, RuntimeError)
_WHATEVER_THE_SHAPES = re.compile(
    "unresolved custom op|Select TensorFlow|not (currently )?supported|[Uu]nsupported"
)


class ShapesRefusedError(UnsupportedModelError):
    """The runtime has all the model's operators, and may take inputs of other shapes."""


@dataclass
class _Shared:
    """What the instances of signatures with one state have in common."""

    interpreter: Any
    has_allocated: bool = False


class InterpreterInstance(CopyingInstance):
    """Raises UnsupportedModelError if the runtime refuses the model at these input shapes."""

    def __init__(
        self,
        module: ModuleType,
        path: str,
        entries: Sequence[SurveyedEntry],
        entry: SurveyedEntry,
        shapes: tuple[Shape, ...] | None,
        *,
        kernels: str,
        threads: int,
        new_delegate: Callable[[], Any] | None = None,
    ) -> None:
        """In the file at `path`, the entry's padded tensors must be inputs too. Without `shapes`, the
        instance is prepared at those of its first run.

        Each interpreter has a delegate object of its own. Some delegates keep a model's buffers in that object,
        and some free them only with it.
        """
        delegate = new_delegate() if new_delegate else None
        self._padded = padded_tensors(entry.graph)
        self._entry = entry
        self._shapes: tuple[Shape, ...] | None = None
        self._entries = entries
        self._new_interpreter = partial(
            module.Interpreter,
            model_path=path,
            num_threads=threads,
            experimental_delegates=[delegate] if delegate else None,
            experimental_op_resolver_type=module.OpResolverType[_RESOLVERS[kernels]],
        )
        self._has_delegate = delegate is not None
        try:
            self._shared = _Shared(self._new_interpreter())
            self.delegated = self._count_delegated() if delegate else 0
            """How many operations of the main subgraph the delegate took."""
        except _FAILURES as error:
            raise UnsupportedModelError(f"LiteRT cannot run the model: {reason(error)}") from error
        try:
            if shapes is not None:
                self._resize(shapes)
        except _FAILURES as error:
            kind = UnsupportedModelError if _WHATEVER_THE_SHAPES.search(str(error)) else ShapesRefusedError
            raise kind(f"LiteRT cannot run the model: {reason(error)}") from error

    def sibling(self, signature: int) -> "InterpreterInstance":
        sibling = copy.copy(self)
        sibling._entry = entry = self._entries[signature]
        sibling._padded, sibling._shapes = padded_tensors(entry.graph), None
        return sibling

    @property
    def _wrapper(self) -> Any:
        """Only it reaches every subgraph without further copies. The Interpreter forbids keeping it."""
        return self._shared.interpreter._interpreter

    def output_shapes(self) -> list[Shape]:
        subgraph = self._entry.point.subgraph
        return [tuple(self._wrapper.TensorSize(i, subgraph).tolist()) for i in self._entry.graph.outputs]

    def run(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> list[NDArray[Any]]:
        entry = self._entry
        try:
            if (shapes := tuple(array.shape for array in inputs)) != self._shapes:
                self._resize(shapes)
            wrapper = self._wrapper
            for index, array in zip(entry.graph.inputs, inputs, strict=True):
                if array.size:
                    wrapper.SetTensor(index, array, entry.point.subgraph)
            for index in self._padded:
                wrapper.tensor(wrapper, index, entry.point.subgraph).fill(0)
            wrapper.Invoke(entry.point.subgraph)
            results = []
            for index, buffer, shape in zip(entry.graph.outputs, outputs, self.output_shapes(), strict=True):
                if 0 in shape:
                    results.append(np.empty(shape, entry.graph.tensors[index].dtype))
                else:
                    results.append(deliver(wrapper.tensor(wrapper, index, entry.point.subgraph), buffer))
        except _FAILURES as error:
            if self._accelerator_failed(error):
                raise DeviceUnavailableError(
                    f"the accelerator failed ({reason(error)}); check that it is plugged in"
                ) from error
            raise RunFailedError(f"LiteRT failed on these inputs: {reason(error)}") from error
        return results

    def run_on_zeros(self) -> None:
        """Unless it is waiting for real shapes."""
        if self._shapes is None:
            return
        graph = self._entry.graph
        shapes = zip(graph.inputs, self._shapes, strict=True)
        inputs = [np.zeros(shape, graph.tensors[index].dtype) for index, shape in shapes]
        self.run(inputs, [np.empty(0, np.uint8)] * len(graph.outputs))

    def close(self) -> None:
        self._shared.interpreter = None
        self._new_interpreter.keywords.clear()  # With these two goes the delegate object.

    def _accelerator_failed(self, error: Exception) -> bool:
        """An accelerator's nodes, which follow the file's, fail for their hardware and not for an input."""
        own = len(self._entry.graph.operations)
        nodes = re.findall(r"Node number (\d+) \((.*?)\) failed to invoke", str(error))
        return bool(self.delegated) and any(int(n) >= own and "XNNPack" not in name for n, name in nodes)

    def _resize_inputs(self, shapes: tuple[Shape, ...]) -> None:
        if self._entry.graph.resizable:
            for index, shape in zip(self._entry.graph.inputs, shapes, strict=True):
                self._wrapper.ResizeInputTensor(
                    index, np.array(shape, np.int32), False, self._entry.point.subgraph
                )

    def _resize(self, shapes: tuple[Shape, ...]) -> None:
        self._shapes = None
        if not self._shared.has_allocated:
            self._allocate_first(shapes)
        self._resize_inputs(shapes)
        self._wrapper.AllocateTensors(self._entry.point.subgraph)
        self._shapes = shapes

    def _allocate_first(self, shapes: tuple[Shape, ...]) -> None:
        """This is when XNNPACK takes what is left. It gets one chance, so a failure needs a new interpreter."""
        shared = self._shared
        try:
            self._resize_inputs(shapes)
            shared.interpreter.allocate_tensors()
        except _FAILURES as error:
            if self._entry.point.subgraph == 0 or _WHATEVER_THE_SHAPES.search(str(error)):
                if not self._has_delegate:
                    shared.interpreter = self._new_interpreter()
                raise
            # The main subgraph is another signature's, which may be waiting for shapes of its own.
        shared.has_allocated = True

    def _count_delegated(self) -> int:
        """A delegate's nodes follow the file's, and stand for all between their inputs and outputs."""
        wrapper = self._wrapper
        nodes = range(wrapper.NumNodes())
        own = [node for node in nodes if wrapper.NodeName(node) != "DELEGATE"]
        producers = {tensor: node for node in own for tensor in wrapper.NodeOutputs(node).tolist()}
        taken = set()
        for partition in nodes[len(own) :]:
            border = set(wrapper.NodeInputs(partition).tolist())
            pending = wrapper.NodeOutputs(partition).tolist()
            while pending:
                tensor = pending.pop()
                if tensor not in border and tensor in producers and producers[tensor] not in taken:
                    taken.add(producers[tensor])
                    pending += wrapper.NodeInputs(producers[tensor]).tolist()
        return len(taken)
