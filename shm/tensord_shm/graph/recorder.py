"""Records a graph call by call, and refuses each mistake as soon as it shows.

The client records the user's calls through this, and the worker replays a serialised graph through it,
so both apply the same rules. What takes shape inference is left to the lowering.
"""

import heapq
import math
import operator
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from tensord_shm.errors import InvalidArgumentError, InvalidStateError
from tensord_shm.graph import RecordedGraph, RecordedOperation, RecordedTensor
from tensord_shm.graph.operations import DTYPES, OPERATIONS, REQUIRED, OperationType
from tensord_shm.specs import DYNAMIC, ITEM_SIZES, MAX_PORTS, MAX_RANK, QuantParams, Shape

MAX_OPERATIONS = 50_000
MAX_TENSORS = 250_000
MAX_TENSOR_BYTES = 2**32 - 1
MAX_NAME_LENGTH = 1024

_QUANTIZED_DTYPES = ("int8", "uint8", "int16", "int32")
_FLOAT32_RANGE = (1.1754944e-38, 3.4028234e38)
_CYCLE_SEARCH_STEPS = 256
"""Keeps building linear. `finish` finds any cycle that this is too little for."""


def describe_tensor(graph: RecordedGraph, index: int) -> str:
    name = graph.tensors[index].name
    return f"tensor {index} ({name!r})" if name else f"tensor {index}"


def describe_operation(graph: RecordedGraph, index: int) -> str:
    return f"operation {index} ({graph.operations[index].op})"


class GraphRecorder:
    """A call that raises has changed nothing."""

    def __init__(self) -> None:
        self.form = RecordedGraph()
        self.order: list[int] | None = None
        """Once finished: the operations' indices, each after those whose results it reads."""
        self._producers: dict[int, int] = {}
        self._consumers: dict[int, list[int]] = {}

    def add_tensor(
        self,
        dtype: str,
        shape: Iterable[int],
        name: str,
        quantization: QuantParams | None,
        data: bytes | memoryview | None,
        default_shape: Iterable[int] | None,
    ) -> int:
        self._check_open("add a tensor")
        index = len(self.form.tensors)
        if index >= MAX_TENSORS:
            raise InvalidArgumentError(f"a graph can have at most {MAX_TENSORS:,} tensors")
        if not isinstance(name, str) or len(name) > MAX_NAME_LENGTH or not name.isprintable():
            raise InvalidArgumentError(
                f"tensor {index}: a name is up to {MAX_NAME_LENGTH} printable characters, "
                f"not {reprlib.repr(name)}"
            )
        who = f"tensor {index} ({name!r})" if name else f"tensor {index}"
        if dtype not in DTYPES:
            raise InvalidArgumentError(
                f"{who}: the dtype {reprlib.repr(dtype)} is not one of {', '.join(DTYPES)}"
            )
        tensor = RecordedTensor(dtype=dtype, shape=_checked_shape(who, shape, dtype), name=name)
        if default_shape is not None:
            tensor.default_shape = _checked_default_shape(who, default_shape, tensor)
        if quantization is not None:
            tensor.quantization = _checked_quantization(who, quantization, tensor)
        if data is not None:
            tensor.data = _checked_data(who, data, tensor)
        self.form.tensors.append(tensor)
        return index

    def tensor_to_change(self, index: int, action: str) -> int:
        self._check_open(action)
        return self._indices(f"cannot {action}", [index])[0]

    def set_data(self, index: int, data: bytes | memoryview) -> None:
        index = self.tensor_to_change(index, "set a tensor's data")
        who = describe_tensor(self.form, index)
        if source := self._source(index):
            raise InvalidArgumentError(f"{who} cannot be given data: it is already {source}")
        self.form.tensors[index].data = _checked_data(who, data, self.form.tensors[index])

    def set_quantization(self, index: int, quantization: QuantParams) -> None:
        index = self.tensor_to_change(index, "set a tensor's quantization")
        tensor = self.form.tensors[index]
        tensor.quantization = _checked_quantization(describe_tensor(self.form, index), quantization, tensor)

    def add_operation(
        self, op: str, inputs: Iterable[int], outputs: Iterable[int], attributes: Mapping[str, Any]
    ) -> int:
        self._check_open("add an operation")
        index = len(self.form.operations)
        if index >= MAX_OPERATIONS:
            raise InvalidArgumentError(f"a graph can have at most {MAX_OPERATIONS:,} operations")
        if not isinstance(op, str) or op.upper() not in OPERATIONS:
            import difflib  # Most processes never need it.

            close = difflib.get_close_matches(str(op)[:40].upper(), OPERATIONS, 1)
            advice = f"did you mean {close[0]}?" if close else "docs/reference/graphs.md lists the operations"
            raise InvalidArgumentError(f"operation {index}: there is no {reprlib.repr(op)}; {advice}")
        op = op.upper()
        who, kind = f"operation {index} ({op})", OPERATIONS[op]
        operation = RecordedOperation(
            op=op,
            inputs=self._indices(who, inputs),
            outputs=self._indices(who, outputs),
            attributes=_checked_attributes(who, kind, attributes),
        )
        _check_count(who, "input", operation.inputs, kind.inputs)
        _check_count(who, "output", operation.outputs, kind.outputs)
        for output in operation.outputs:
            source = "one of its outputs" if operation.outputs.count(output) > 1 else self._source(output)
            if source:
                raise InvalidArgumentError(
                    f"{who} cannot produce {describe_tensor(self.form, output)}: it is already {source}"
                )
        if (looped := self._find_loop(operation)) is not None:
            raise InvalidArgumentError(
                f"{who} would close a cycle: its input, {describe_tensor(self.form, looped)}, "
                f"depends on its output"
            )
        self.form.operations.append(operation)
        self._producers.update(dict.fromkeys(operation.outputs, index))
        for tensor in operation.inputs:
            self._consumers.setdefault(tensor, []).append(index)
        return index

    def specify_ports(self, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        self._check_open("specify inputs and outputs")
        if self.form.outputs:
            raise InvalidStateError("the graph's inputs and outputs are already specified")
        inputs, outputs = self._ports("input", inputs), self._ports("output", outputs)
        for index in inputs:
            if source := "an output" if index in outputs else self._source(index):
                raise InvalidArgumentError(
                    f"{describe_tensor(self.form, index)} cannot be an input of the graph: it is {source}"
                )
        for index, tensor in enumerate(self.form.tensors):
            if tensor.default_shape is not None and index not in inputs:
                raise InvalidArgumentError(
                    f"{describe_tensor(self.form, index)} has a default shape, but is no input of the graph"
                )
        seen = set()
        for index in inputs + outputs:
            if (name := port_name(self.form, index)) in seen:
                raise InvalidArgumentError(
                    f"{describe_tensor(self.form, index)} is listed twice, or has the name of another port"
                )
            seen.add(name)
        self.form.inputs, self.form.outputs = inputs, outputs

    def finish(self) -> None:
        self._check_open("finish it again")
        if not self.form.operations:
            raise InvalidStateError("cannot finish a graph that has no operations")
        if not self.form.outputs:
            raise InvalidStateError("cannot finish the graph before specify_inputs_and_outputs")
        for tensor, readers in self._consumers.items():
            if not self._source(tensor):
                raise InvalidArgumentError(
                    f"{describe_operation(self.form, readers[0])} reads "
                    f"{describe_tensor(self.form, tensor)}, which has no producer; "
                    f"give it data, make it an input, or add the operation that writes it"
                )
        for tensor in self.form.outputs:
            if tensor not in self._producers:
                raise InvalidArgumentError(
                    f"the graph's output, {describe_tensor(self.form, tensor)}, has no producer"
                )
        self.order = self._sorted_operations()

    def _check_open(self, action: str) -> None:
        if self.order is not None:
            raise InvalidStateError(f"the graph is finished, so you cannot {action}; build a new graph")

    def _source(self, tensor: int) -> str | None:
        """Where a tensor's value comes from, in words."""
        if tensor in self._producers:
            return f"produced by {describe_operation(self.form, self._producers[tensor])}"
        if self.form.tensors[tensor].data is not None:
            return "a constant"
        return "an input of the graph" if tensor in self.form.inputs else None

    def _indices(self, who: str, given: Iterable[int]) -> tuple[int, ...]:
        indices = _as_integers(f"{who}: tensors are named by the indices that add_tensor returned", given)
        for index in indices:
            if not 0 <= index < len(self.form.tensors):
                raise InvalidArgumentError(
                    f"{who}: there is no tensor {index}; the graph has {len(self.form.tensors)}"
                )
        return indices

    def _ports(self, role: str, given: Iterable[int]) -> tuple[int, ...]:
        indices = self._indices(f"the graph's {role}s", given)
        _check_count("a graph", role, indices, range(1, MAX_PORTS + 1))
        return indices

    def _find_loop(self, operation: RecordedOperation) -> int | None:
        """An input that the outputs lead to. Nothing reads them yet if operations come in their order."""
        inputs, reached = set(operation.inputs), set(operation.outputs)
        pending = list(operation.outputs)
        steps = 0
        while pending:
            tensor = pending.pop()
            if tensor in inputs:
                return tensor
            for reader in self._consumers.get(tensor, ()):
                outputs = self.form.operations[reader].outputs
                steps += len(outputs)
                if steps > _CYCLE_SEARCH_STEPS:
                    break
                pending += set(outputs) - reached
                reached.update(outputs)
        return None

    def _sorted_operations(self) -> list[int]:
        """Keeps the user's order where it is valid, since it decides how long activations live."""
        operations = self.form.operations
        waiting = [sum(tensor in self._producers for tensor in op.inputs) for op in operations]
        ready = [index for index, count in enumerate(waiting) if count == 0]
        order = []
        while ready:
            order.append(heapq.heappop(ready))
            for tensor in operations[order[-1]].outputs:
                for reader in self._consumers.get(tensor, ()):
                    waiting[reader] -= 1
                    if waiting[reader] == 0:
                        heapq.heappush(ready, reader)
        if len(order) < len(operations):
            raise self._cycle_error(waiting)
        return order

    def _cycle_error(self, waiting: list[int]) -> InvalidArgumentError:
        """Every operation that still waits does so for another, so going back from one ends in a cycle."""
        index = next(i for i, count in enumerate(waiting) if count)
        awaited: dict[int, int] = {}
        while index not in awaited:
            inputs = self.form.operations[index].inputs
            awaited[index] = next(t for t in inputs if t in self._producers and waiting[self._producers[t]])
            index = self._producers[awaited[index]]
        return InvalidArgumentError(
            f"the graph has a cycle: {describe_operation(self.form, index)} reads "
            f"{describe_tensor(self.form, awaited[index])}, which depends on its output"
        )


def port_name(graph: RecordedGraph, index: int) -> str:
    return graph.tensors[index].name or f"tensor_{index}"


def _as_integers(rule: str, given: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, given))
    except TypeError:
        raise InvalidArgumentError(f"{rule}, in a list; got {reprlib.repr(given)}") from None


def _check_count(who: str, role: str, indices: tuple[int, ...], allowed: range) -> None:
    if len(indices) not in allowed:
        wanted = str(allowed[0]) if len(allowed) == 1 else f"{allowed[0]} to {allowed[-1]}"
        plural = "" if wanted == "1" else "s"
        raise InvalidArgumentError(
            f"{who} takes {wanted} {role}{plural}, not the tensors {reprlib.repr(indices)}"
        )


def _checked_shape(who: str, given: Iterable[int], dtype: str) -> Shape:
    shape = _as_integers(f"{who}: a shape is made of integers", given)
    if len(shape) > MAX_RANK or not all(size == DYNAMIC or 0 < size < 2**31 for size in shape):
        raise InvalidArgumentError(
            f"{who}: a shape has up to {MAX_RANK} sizes, each positive or -1 for dynamic; "
            f"got {reprlib.repr(shape)}"
        )
    if abs(math.prod(shape)) * ITEM_SIZES[dtype] > MAX_TENSOR_BYTES:
        raise InvalidArgumentError(f"{who}: {dtype} of the shape {shape} takes 4 GiB or more")
    return shape


def _checked_default_shape(who: str, given: Iterable[int], tensor: RecordedTensor) -> Shape:
    shape = _checked_shape(who, given, tensor.dtype)
    fits = all(wanted in (DYNAMIC, size) for wanted, size in zip(tensor.shape, shape, strict=False))
    if not fits or len(shape) != len(tensor.shape) or DYNAMIC in shape:
        raise InvalidArgumentError(f"{who}: the default shape {shape} must fill in the -1s of {tensor.shape}")
    return shape


def _checked_data(who: str, data: bytes | memoryview, tensor: RecordedTensor) -> bytes | memoryview:
    if DYNAMIC in tensor.shape:
        raise InvalidArgumentError(f"{who} has the dynamic shape {tensor.shape}, so it cannot be a constant")
    nbytes = math.prod(tensor.shape) * ITEM_SIZES[tensor.dtype]
    if len(data) != nbytes:
        raise InvalidArgumentError(
            f"{who}: {tensor.dtype} of the shape {tensor.shape} takes {nbytes} bytes of data, not {len(data)}"
        )
    return data


def _checked_quantization(who: str, given: QuantParams, tensor: RecordedTensor) -> QuantParams:
    """The parameters with a positive axis, or none for one scale, and with the dtype's sign and width."""
    if not isinstance(given, QuantParams):
        raise InvalidArgumentError(f"{who}: quantization must be a QuantParams, not {reprlib.repr(given)}")
    if tensor.dtype not in _QUANTIZED_DTYPES:
        raise InvalidArgumentError(
            f"{who} is {tensor.dtype}; only {', '.join(_QUANTIZED_DTYPES)} can have quantization"
        )
    bits, signed = 8 * ITEM_SIZES[tensor.dtype], not tensor.dtype.startswith("u")
    if given.num_bits > bits:
        raise InvalidArgumentError(f"{who}: {tensor.dtype} cannot hold num_bits={given.num_bits}")
    low = -(2 ** (bits - 1)) if signed else 0
    if min(given.zero_points) < low or max(given.zero_points) >= low + 2**bits:
        raise InvalidArgumentError(f"{who}: a zero point lies outside the range of {tensor.dtype}")
    if min(given.scales) < _FLOAT32_RANGE[0] or max(given.scales) > _FLOAT32_RANGE[1]:
        raise InvalidArgumentError(f"{who}: a scale lies outside the range of float32")
    axis, rank = given.axis, len(tensor.shape)
    if axis is not None:
        (axis,) = _as_integers(f"{who}: an axis is an integer", [axis])
        if not -rank <= axis < rank or tensor.shape[axis] != len(given.scales):
            raise InvalidArgumentError(
                f"{who}: {len(given.scales)} scales along axis {axis} do not fit the shape {tensor.shape}"
            )
        axis = axis % rank if len(given.scales) > 1 else None
    # 8 is the default and all that NNRt lets a program state, so it is no wish to narrow a wider dtype.
    num_bits = bits if given.num_bits == 8 else int(given.num_bits)
    return msgspec.structs.replace(given, axis=axis, signed=signed, num_bits=num_bits)


def _checked_attributes(who: str, kind: OperationType, given: Mapping[str, Any]) -> dict[str, Any]:
    attributes = {}
    for name, value in given.items():
        tag = kind.tag(name)
        if tag is None:
            known = ", ".join(kind.attributes) or "none"
            raise InvalidArgumentError(f"{who} has no attribute {reprlib.repr(name)}; it has {known}")
        if tag in attributes:
            raise InvalidArgumentError(f"{who}: {tag} is given twice")
        try:
            attributes[tag] = kind.attributes[tag].parse(value)
        except (TypeError, ValueError, OverflowError):
            wanted = kind.attributes[tag].wanted
            raise InvalidArgumentError(f"{who}: {tag} must be {wanted}, not {reprlib.repr(value)}") from None
    for tag, attribute in kind.attributes.items():
        if attribute.default is REQUIRED and tag not in attributes:
            raise InvalidArgumentError(f"{who} needs the attribute {tag}: {attribute.wanted}")
    if "pad" in attributes and "pad_mode" in attributes:
        raise InvalidArgumentError(f"{who} takes either pad or pad_mode, not both")
    return attributes
