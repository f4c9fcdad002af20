"""Building a model in code."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tensord_shm.errors import InvalidArgumentError, InvalidStateError
from tensord_shm.graph.format import serialize
from tensord_shm.graph.recorder import GraphRecorder, describe_tensor
from tensord_shm.specs import QuantParams, Shape


class Graph:
    """A model made of tensors and operations, after OpenHarmony's NNRt. Finish it, then compile it.

    A call that raises leaves the graph as it was. Shapes are checked against each other by `compile`.
    """

    def __init__(self) -> None:
        self._recorder = GraphRecorder()

    def add_tensor(
        self,
        dtype: DTypeLike,
        shape: Iterable[int],
        *,
        name: str | None = None,
        quantization: QuantParams | None = None,
        data: ArrayLike | None = None,
        default_shape: Iterable[int] | None = None,
    ) -> int:
        """Add a tensor and return its index.

        A size of -1 is dynamic in an input, and elsewhere left to inference. `default_shape` gives a dynamic
        input the shape that it has until it is resized. `data` makes a constant, as `set_tensor_data` does.
        """
        index = len(self._recorder.form.tensors)
        who = f"tensor {index} ({name!r})" if name else f"tensor {index}"
        dtype_name = _dtype_name(who, dtype)
        shape = tuple(shape) if isinstance(shape, Iterable) else shape
        encoded = None if data is None else _encode(who, data, dtype_name, shape)
        name = "" if name is None else name
        return self._recorder.add_tensor(dtype_name, shape, name, quantization, encoded, default_shape)

    def set_tensor_data(self, index: int, data: ArrayLike) -> None:
        """Make a tensor a constant. The data is copied.

        It is raw little-endian bytes, or numbers, either flat or in the tensor's shape. A quantized tensor
        takes its integers, which `QuantParams.quantize` gives.
        """
        index = self._recorder.tensor_to_change(index, "set a tensor's data")
        form = self._recorder.form
        tensor = form.tensors[index]
        self._recorder.set_data(
            index, _encode(describe_tensor(form, index), data, tensor.dtype, tensor.shape)
        )

    def set_tensor_quantization(self, index: int, quantization: QuantParams) -> None:
        """Say which reals an integer tensor stands for. The tensor's dtype decides whether it is signed."""
        self._recorder.set_quantization(index, quantization)

    def add_operation(self, op: str, inputs: Iterable[int], outputs: Iterable[int], **attributes: Any) -> int:
        """Add an operation, such as "CONV2D", and return its index. Operations may come in any order."""
        return self._recorder.add_operation(op, inputs, outputs, attributes)

    def specify_inputs_and_outputs(self, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        """Name the tensors that become the model's ports, in their order."""
        self._recorder.specify_ports(inputs, outputs)

    def finish(self) -> None:
        """Check that the graph is whole. It cannot change afterwards."""
        self._recorder.finish()

    def _serialize(self) -> bytes:
        if self._recorder.order is None:
            raise InvalidStateError("the graph is not finished; call its finish() first")
        return serialize(self._recorder.form)


def _dtype_name(who: str, dtype: DTypeLike | None) -> str:
    try:
        if dtype is not None:  # numpy would take it for float64.
            return np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        pass
    raise InvalidArgumentError(f"{who}: {dtype!r} is not a dtype")


def _encode(who: str, data: ArrayLike, dtype: str, shape: Shape) -> bytes:
    """Floats may round, but no other value may change."""
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    try:
        given = np.asarray(data)
    except ValueError as error:
        raise InvalidArgumentError(f"{who}: the data is not an array: {error}") from None
    if given.dtype.kind not in "biuf":
        raise InvalidArgumentError(f"{who}: the data must be numbers, not {given.dtype}")
    if given.ndim > 1 and given.shape != shape:
        raise InvalidArgumentError(f"{who} has the shape {shape}, but its data has {given.shape}")
    if given.dtype == dtype:
        return given.tobytes()
    with np.errstate(invalid="ignore", over="ignore"):
        converted = given.astype(dtype)
    if converted.dtype.kind == "f":
        intact = np.array_equal(np.isfinite(converted), np.isfinite(given))
    else:
        intact = np.array_equal(converted, given)
    if not intact:
        raise InvalidArgumentError(
            f"{who}: its data has values that {dtype} cannot hold; convert or quantize it first"
        )
    return converted.tobytes()
