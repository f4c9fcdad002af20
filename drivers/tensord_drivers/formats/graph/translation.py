"""Walks a built graph, applies each operation's recipe and holds the results to what the graph declares."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tensord_drivers.formats import layout
from tensord_drivers.formats.builder import Encoding, GraphBuilder, Operand, constant, quantized
from tensord_drivers.formats.graph.call import GraphOperation
from tensord_drivers.formats.graph.encodings import convert, narrow
from tensord_drivers.formats.graph.recipes import RECIPES
from tensord_drivers.formats.tflite.writer import MAX_CONSTANT_BYTES, write_model
from tensord_drivers.model.description import Subgraph
from tensord_drivers.model.refusals import MalformedError, UnsupportedOperationError
from tensord_drivers.model.shapes import infer
from tensord_drivers.model.sizes import differ, with_unknowns
from tensord_shm.errors import InvalidArgumentError, InvalidModelError, UnsupportedModelError
from tensord_shm.graph import RecordedGraph, RecordedTensor
from tensord_shm.graph.format import deserialize
from tensord_shm.graph.operations import OPERATIONS
from tensord_shm.graph.recorder import describe_operation, describe_tensor, port_name
from tensord_shm.specs import DYNAMIC, ITEM_SIZES, Shape

_TRIAL_SIZES = (1, 2, 3, 4, 8, 12, 16, 32, 64, 96, 128, 224, 256, 512)
_MAX_TRIAL_SIZES = 32
_MAX_TENSORS_IN_MESSAGE = 6


def lower(data: memoryview) -> bytes:
    """The TFLite file for an untrusted serialised graph, or InvalidModelError or UnsupportedModelError."""
    graph, order = deserialize(data)
    translation = _Translation(graph)
    for index in order:
        translation.apply(index)
    return translation.file()


def supported_operations(data: memoryview, supports: Callable[[bytes], Sequence[bool]]) -> list[bool]:
    """Whether a device runs each operation. `supports` answers the same for a TFLite file's operators."""
    graph, order = deserialize(data)
    translation = _Translation(graph)
    spans: dict[int, slice] = {}
    for index in order:
        start = len(translation.builder.operators)
        try:
            translation.apply(index)
            spans[index] = slice(start, len(translation.builder.operators))
        except UnsupportedModelError:
            del translation.builder.operators[start:]
            translation.bypass(index)
    whole = len(spans) == len(order)
    answers = supports(translation.file(strict=whole)) if translation.builder.operators else []
    return [index in spans and all(answers[spans[index]]) for index in range(len(order))]


class _Translation:
    def __init__(self, graph: RecordedGraph) -> None:
        self.builder = GraphBuilder(2 * MAX_CONSTANT_BYTES)
        self._graph = graph
        self._values: dict[int, Operand] = {}
        self._inputs: dict[int, None] = {}
        self._outputs = dict.fromkeys(graph.outputs)
        for index in graph.inputs:
            self._add_input(index)

    def apply(self, index: int) -> None:
        try:
            self._apply(index)
        except MalformedError as error:
            raise InvalidModelError(self._blame(index, "is invalid", error)) from None
        except UnsupportedOperationError as error:
            raise UnsupportedModelError(self._blame(index, "runs on no device", error)) from None

    def bypass(self, index: int) -> None:
        """Leave an operation out. Its results become inputs, so that the rest can still be judged."""
        operation = self._graph.operations[index]
        for tensor in operation.inputs:
            if self._value(tensor).array is None and tensor not in self._inputs:
                self._outputs[tensor] = None
        for tensor in operation.outputs:
            self._outputs.pop(tensor, None)
            self._add_input(tensor)

    def file(self, *, strict: bool = True) -> bytes:
        """Unless `strict`, sizes are estimated where none are found that the graph takes."""
        inputs = [self._values[index] for index in self._inputs]
        subgraph = self.builder.subgraph(inputs, [self._values[index] for index in self._outputs])
        if any(DYNAMIC in value.shape for value in inputs):
            declared = [self._graph.tensors[index] for index in self._inputs]
            for tensor, shape in zip(
                subgraph.tensors, _default_shapes(subgraph, declared, strict), strict=True
            ):
                tensor.default_shape = shape
        try:
            return write_model(subgraph)
        except InvalidArgumentError as error:
            raise InvalidModelError(f"the graph is too large: {error}") from None

    def _add_input(self, index: int) -> None:
        tensor = self._graph.tensors[index]
        name = port_name(self._graph, index)
        self._values[index] = Operand(_encoding(tensor), with_unknowns(tensor.shape), name=name)
        self._inputs[index] = None

    def _value(self, index: int) -> Operand:
        if index not in self._values:
            tensor = self._graph.tensors[index]
            assert tensor.data is not None
            array = np.frombuffer(tensor.data, np.uint8 if tensor.dtype == "bool" else tensor.dtype)
            self._values[index] = constant(array.reshape(tensor.shape), _encoding(tensor))
            self._values[index].name = tensor.name
            self._check_bits(index)
        return self._values[index]

    def _check_bits(self, index: int) -> None:
        q, array = self._graph.tensors[index].quantization, self._values[index].array
        if q is not None and array is not None:
            low = -(2 ** (q.num_bits - 1)) if q.signed else 0
            if int(array.min()) < low or int(array.max()) >= low + 2**q.num_bits:
                raise MalformedError(
                    f"{describe_tensor(self._graph, index)} has values beyond num_bits={q.num_bits}"
                )

    def _apply(self, index: int) -> None:
        operation = self._graph.operations[index]
        if operation.op not in RECIPES:
            raise UnsupportedOperationError("TFLite has nothing like it")
        defaults = {tag: attribute.default for tag, attribute in OPERATIONS[operation.op].attributes.items()}
        call = GraphOperation(
            inputs=[self._value(tensor) for tensor in operation.inputs],
            targets=[_encoding(self._graph.tensors[tensor]) for tensor in operation.outputs],
            attributes=defaults | operation.attributes,
        )
        start = len(self.builder.operators)
        results = RECIPES[operation.op](self.builder, call)
        results = [results] if isinstance(results, Operand) else results
        for tensor, target, result in zip(operation.outputs, call.targets, results, strict=True):
            self._values[tensor] = self._as_declared(tensor, result, target, call)
        fresh = {value for operator in self.builder.operators[start:] for value in operator.outputs}
        for tensor in operation.outputs:
            value = self._values[tensor]
            if value in fresh:
                value.name = self._graph.tensors[tensor].name
            if tensor in self._outputs:
                # A port is a tensor of its own, even where the operation came to nothing.
                self._values[tensor] = value if value in fresh else layout.copy(self.builder, value)
                self._values[tensor].name = port_name(self._graph, tensor)

    def _as_declared(self, index: int, result: Operand, target: Encoding, call: GraphOperation) -> Operand:
        tensor, who = self._graph.tensors[index], describe_tensor(self._graph, index)
        if result.rank != len(tensor.shape) or any(map(differ, result.shape, with_unknowns(tensor.shape))):
            raise MalformedError(f"its result has the shape {result.shape}, but {who} has {tensor.shape}")
        if 0 in result.shape:
            raise MalformedError(f"its result, of the shape {result.shape}, is empty")
        if not _may_hold(target, result.encoding, call):
            raise MalformedError(f"its result is {result.encoding}, but {who} is {target}")
        q = tensor.quantization
        if q is not None and q.num_bits < 8 * ITEM_SIZES[tensor.dtype]:
            return narrow(self.builder, result, target, q.num_bits)
        return convert(self.builder, result, target)

    def _blame(self, index: int, outcome: str, error: Exception) -> str:
        operation = self._graph.operations[index]
        return (
            f"{describe_operation(self._graph, index)} {outcome}: {error}. "
            f"It reads {self._listed(operation.inputs)}, and writes {self._listed(operation.outputs)}"
        )

    def _listed(self, indices: Sequence[int]) -> str:
        entries = []
        for index in indices[:_MAX_TENSORS_IN_MESSAGE]:
            tensor = self._graph.tensors[index]
            shape = self._values[index].shape if index in self._values else tensor.shape
            entries.append(f"{describe_tensor(self._graph, index)}: {_encoding(tensor)} {list(shape)}")
        return "; ".join(entries) or "nothing"


def _encoding(tensor: RecordedTensor) -> Encoding:
    q = tensor.quantization
    return Encoding(tensor.dtype) if q is None else quantized(tensor.dtype, q.scales, q.zero_points, q.axis)


def _may_hold(target: Encoding, result: Encoding, call: GraphOperation) -> bool:
    """Reals may be stored in any way. Integers that were widened to compute go back to an input's dtype."""
    if result.is_real or target.is_real:
        return result.is_real and target.is_real
    return target == result or (result.dtype != "bool" and any(x.encoding == target for x in call.inputs))


def _default_shapes(subgraph: Subgraph, declared: Sequence[RecordedTensor], strict: bool) -> list[Shape]:
    """Every tensor's shape for some inputs that the graph takes. A runtime plans for these when it loads."""
    failure = ""
    for trial in _trials(subgraph, declared):
        inference = infer(subgraph, trial)
        if not inference.failures:
            return inference.shapes
        position, error = next(iter(inference.failures.items()))
        kind = type(subgraph.operations[position].operator).__name__
        failure = failure or f"inputs of the shapes {trial} do not fit operator {position} ({kind}): {error}"
    if not strict:
        return infer(subgraph).shapes
    names = [
        subgraph.tensors[index].name for index in subgraph.inputs if DYNAMIC in subgraph.tensors[index].shape
    ]
    raise InvalidModelError(
        f"found no sizes for the dynamic inputs {names[:_MAX_TENSORS_IN_MESSAGE]} that the graph takes; "
        f"give add_tensor a default_shape that fits. Once lowered, {failure}"
    )


def _trials(subgraph: Subgraph, declared: Sequence[RecordedTensor]) -> Iterator[list[Shape]]:
    """Small sizes first, then those that the graph mentions; each with a batch of one, then throughout."""
    mentioned = (size for tensor in subgraph.tensors for size in tensor.shape if size != DYNAMIC)
    sizes = list(dict.fromkeys(itertools.chain(_TRIAL_SIZES, mentioned)))[:_MAX_TRIAL_SIZES]
    tried = []
    for size in sizes:
        for batch in (1, size):
            trial = [
                tensor.default_shape
                or tuple(
                    n if n != DYNAMIC else size if axis else batch for axis, n in enumerate(tensor.shape)
                )
                for tensor in declared
            ]
            if trial not in tried:
                tried.append(trial)
                yield trial
