"""One inference request: checked against a model, run, and turned into a reply."""

import math
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

import tensord
from tensord import InvalidArgumentError
from tensord_daemon.bridges.executors import shaped_input
from tensord_daemon.bridges.kserve import wire
from tensord_daemon.bridges.kserve.descriptions import picture_format
from tensord_daemon.bridges.kserve.regions import SegmentWindow
from tensord_shm.text import choices

_MAX_ELEMENTS = 1 << 40


class Reply(NamedTuple):
    json: bytes
    tensors: list[bytes]
    """The binary outputs, in the order in which the JSON lists them."""


class _BoundInput(NamedTuple):
    port: tensord.Port
    tensor: wire.RequestInput
    source: memoryview | SegmentWindow | None
    """None if the values are in the JSON."""


class _BoundOutput(NamedTuple):
    port: tensord.Port
    binary: bool
    classes: int = 0
    window: SegmentWindow | None = None


class InferenceCall:
    """Making one is quick, and raises if the request does not suit the model. `run` blocks."""

    def __init__(
        self,
        name: str,
        model: tensord.CompiledModel,
        request: wire.InferenceRequest,
        binary: memoryview,
        find_window: Callable[[wire.RegionPlacement], SegmentWindow],
    ) -> None:
        if request.parameters.sequence_id:
            raise InvalidArgumentError(
                "sequences are not supported: every request starts from the model's initial state"
            )
        self._name = name
        self._id = request.id
        self._labels = model.metadata.labels
        self._find_window = find_window
        tensors = [
            msgspec.structs.replace(tensor, shape=(1, *tensor.shape))
            if len(tensor.shape) == 3 and picture_format(model)
            else tensor
            for tensor in request.inputs
        ]
        self._inputs = self._plan_inputs(model.inputs, tensors, binary)
        self._outputs = self._plan_outputs(model.outputs, request)

    def run(self, executor: tensord.Executor, deadline: float) -> Reply:
        for port, tensor, source in self._inputs:
            text = wire.flatten(tensor) if source is None else b""
            target = shaped_input(executor, port.index, tensor.shape).reshape(-1)
            if source is None:
                wire.read_json(port.name, text, target)
                continue
            if isinstance(source, SegmentWindow):
                source.read_into(_bytes_of(target))
            else:
                _bytes_of(target)[:] = source
            if port.dtype == bool:  # Runtimes take any other byte than 0 and 1 for undefined.
                target[...] = target.view(np.uint8) != 0
        executor.run(timeout=max(deadline - time.monotonic(), 0))

        tensors: list[bytes] = []
        outputs = [
            self._deliver(each, executor.get_output(each.port.index), tensors) for each in self._outputs
        ]
        reply = {"model_name": self._name, "model_version": wire.VERSION, "outputs": outputs}
        return Reply(msgspec.json.encode(reply if self._id is None else {"id": self._id} | reply), tensors)

    def _plan_inputs(
        self, ports: Sequence[tensord.Port], tensors: Sequence[wire.RequestInput], binary: memoryview
    ) -> list[_BoundInput]:
        planned = []
        offset = 0
        for port, tensor in zip(_match(ports, tensors, "input"), tensors, strict=True):
            if tensor.datatype != (datatype := wire.datatype_of(port)):
                raise InvalidArgumentError(f"input {port.name!r} takes {datatype}, not {tensor.datatype!r}")
            if math.prod(side or 1 for side in tensor.shape) > _MAX_ELEMENTS:
                raise InvalidArgumentError(
                    f"the shape {list(tensor.shape)} of input {port.name!r} is too large"
                )
            window, nbytes = self._window(tensor.parameters), tensor.parameters.binary_data_size
            if [window is not None, nbytes is not None, len(tensor.data) > 0].count(True) != 1:
                raise InvalidArgumentError(
                    f"input {port.name!r} needs exactly one of data, binary_data_size and shared_memory_region"
                )
            source: memoryview | SegmentWindow | None = window
            if window:
                nbytes = window.nbytes
            elif nbytes is not None:
                source = binary[offset : offset + nbytes]
                offset += nbytes
            if nbytes not in (None, needed := math.prod(tensor.shape) * port.dtype.itemsize):
                raise InvalidArgumentError(
                    f"input {port.name!r} is given {nbytes} bytes, but {datatype} {list(tensor.shape)} has {needed}"
                )
            planned.append(_BoundInput(port, tensor, source))
        if len(planned) < len(ports):
            missing = [port.name for port in ports if all(port is not each.port for each in planned)]
            raise InvalidArgumentError(f"the request lacks the inputs {', '.join(map(repr, missing))}")
        if offset != len(binary):
            raise InvalidArgumentError(
                f"the inputs' binary_data_size add up to {offset}, but {len(binary)} bytes follow the JSON"
            )
        return planned

    def _plan_outputs(
        self, ports: Sequence[tensord.Port], request: wire.InferenceRequest
    ) -> list[_BoundOutput]:
        by_default = request.parameters.binary_data_output
        if not request.outputs:
            return [_BoundOutput(port, by_default) for port in ports]
        planned = []
        for port, output in zip(_match(ports, request.outputs, "output"), request.outputs, strict=True):
            wish = output.parameters
            window = self._window(wish)
            if window and (wish.classification or wish.binary_data):
                raise InvalidArgumentError(
                    f"output {port.name!r} goes to shared memory, so it cannot have classification or binary_data"
                )
            if window and -1 not in port.shape:
                window.check_room(math.prod(port.shape) * port.dtype.itemsize)
            binary = by_default if wish.binary_data is None else wish.binary_data
            planned.append(_BoundOutput(port, binary, wish.classification, window))
        return planned

    def _window(self, placement: wire.RegionPlacement) -> SegmentWindow | None:
        if placement.shared_memory_region is None and placement.shared_memory_byte_size is None:
            return None
        return self._find_window(placement)

    def _deliver(self, output: _BoundOutput, array: NDArray[Any], tensors: list[bytes]) -> dict[str, object]:
        """The output's entry in the JSON. Everything is copied, since the executor goes to another request."""
        entry = {"name": output.port.name, "datatype": wire.datatype_of(output.port), "shape": array.shape}
        if output.window:
            output.window.write(_bytes_of(array))
            placement = {
                "shared_memory_region": output.window.region,
                "shared_memory_byte_size": array.nbytes,
            }
            return {**entry, "parameters": placement}
        if output.classes:
            lines = _best_classes(array.ravel(), output.classes, self._labels)
            entry |= {"datatype": "BYTES", "shape": (len(lines),)}
            if not output.binary:
                return {**entry, "data": lines}
            tensors.append(b"".join(struct.pack("<I", len(line)) + line for line in map(str.encode, lines)))
        elif output.binary:
            tensors.append(array.tobytes())
        else:
            return {**entry, "data": wire.write_json(array)}
        return {**entry, "parameters": {"binary_data_size": len(tensors[-1])}}


def _match(
    ports: Sequence[tensord.Port], tensors: Sequence[wire.RequestInput | wire.RequestOutput], side: str
) -> list[tensord.Port]:
    unused = {port.name: port for port in ports}
    matched = []
    for tensor in tensors:
        if tensor.name not in unused:
            names = [port.name for port in ports]
            if tensor.name in names:
                raise InvalidArgumentError(f"the request names the {side} {tensor.name!r} twice")
            raise InvalidArgumentError(
                f"the model has no {side} {tensor.name!r}; {choices(tensor.name, names)}"
            )
        matched.append(unused.pop(tensor.name))
    return matched


def _best_classes(values: NDArray[Any], count: int, labels: Sequence[str]) -> list[str]:
    """Triton's "value:index:label", of the values as they are stored."""
    best = np.argsort(-values.astype(np.float64), kind="stable")[:count].tolist()
    labelled = len(labels) == values.size
    return [f"{values[index]!s}:{index}" + (f":{labels[index]}" if labelled else "") for index in best]


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
