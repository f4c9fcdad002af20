"""Turns pictures and arrays into a model's inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tensord import _preprocess
from tensord_daemon.media.photos import usual_filter
from tensord_daemon.quantize.formats.interface import Arrays
from tensord_daemon.quantize.running import SampleRunner
from tensord_native.frames import Converter
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.protocol.frames import FrameLayout
from tensord_shm.specs import DYNAMIC, PortSpec, image_sides, sized_shape


class Feeder:
    def __init__(
        self, model: SampleRunner, filter: _preprocess.Filter | None, size: tuple[int, int] | None
    ) -> None:
        self.metadata = model.metadata
        """With the size that the pictures get."""
        self._model = model
        self._ports = model.signature.inputs
        self._filter = filter or usual_filter(model.metadata.task)
        self._converter = Converter()
        if size:
            if model.picture is None or DYNAMIC not in model.picture.shape:
                raise InvalidArgumentError("--size is for a model that takes pictures of any size")
            self.metadata = replace(model.metadata, input_shape=sized_shape(model.picture.shape, *size))

    def check_takes_pictures(self) -> None:
        """Raises for what would be wrong with any picture."""
        shape, further = self.metadata.input_shape, self._model.head.size_input is not None
        if shape is None or len(self._ports) > 1 + further:
            raise InvalidArgumentError(
                f"the model takes {self._wanted()}, not one picture; give .npy or .npz files"
            )
        if DYNAMIC in shape:
            raise InvalidArgumentError("the model takes pictures of any size; choose one with --size WxH")
        layout = FrameLayout.create(1, 1, "rgb")
        self.from_frame(layout, np.zeros(layout.nbytes, np.uint8))

    def from_frame(self, layout: FrameLayout, frame: NDArray[np.uint8]) -> Arrays:
        picture, shape = self._model.picture, self.metadata.input_shape
        assert picture is not None and shape is not None
        port = replace(picture.port, dtype="float32") if picture.port.dtype == "float16" else picture.port
        record = _preprocess.plan(layout, port, shape, self.metadata, filter=self._filter).record
        tensor = np.empty(shape, port.dtype)
        self._converter.convert(record, frame.ctypes.data, frame.nbytes, tensor.ctypes.data, tensor.nbytes)
        return [
            tensor if each is picture.port else np.array([image_sides(shape)], each.dtype)
            for each in self._ports
        ]

    def stacks(self, arrays: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """For each input, its samples along a first axis. `arrays` are those of one file, by their names."""
        names = [port.name for port in self._ports]
        if not arrays.keys() >= set(names):
            names = list(arrays)
            if len(self._ports) == 1 and len(names) > 1:  # Such as a data set's samples, beside their labels.
                names = [name for name in names if _stack(self._ports[0], arrays[name]) is not None]
            elif len(self._ports) > 1 and names != [f"arr_{at}" for at in range(len(self._ports))]:
                names = []
        if len(names) != len(self._ports):
            raise InvalidArgumentError(
                f"the model takes {self._wanted()}; save one array for each in an .npz file, under the input's name"
            )
        stacks = [_checked_stack(port, arrays[name]) for port, name in zip(self._ports, names, strict=True)]
        if len(counts := {len(stack) for stack in stacks} - {1}) > 1:
            raise InvalidArgumentError(f"its arrays hold different numbers of samples: {sorted(counts)}")
        return [np.broadcast_to(stack, (max(counts, default=1), *stack.shape[1:])) for stack in stacks]

    def from_stacks(self, stacks: Arrays, index: int) -> Arrays:
        with np.errstate(over="ignore"):
            inputs = [
                np.array(stack[index], port.dtype) for port, stack in zip(self._ports, stacks, strict=True)
            ]
        if not all(np.isfinite(array).all() for array in inputs):
            raise InvalidArgumentError(f"its sample {index} holds NaN or infinity")
        return inputs

    def _wanted(self) -> str:
        return ", ".join(f"{port.name!r} of shape {port.shape}" for port in self._ports)


def _checked_stack(port: PortSpec, array: NDArray[Any]) -> NDArray[Any]:
    if (stack := _stack(port, array)) is None:
        raise InvalidArgumentError(
            f"its shape {array.shape} is neither one nor several of the input {port.name!r}, which is {port.shape}"
        )
    # Integers for a float input are raw pixels or quantized values, and would calibrate for what never comes.
    if array.dtype.kind not in ("f" if port.dtype.startswith("float") else "iub"):
        raise InvalidArgumentError(
            f"it holds {array.dtype}, but the input {port.name!r} takes {port.dtype}; "
            "save the values exactly as the model gets them"
        )
    return stack


def _stack(port: PortSpec, array: NDArray[Any]) -> NDArray[Any] | None:
    """An array may hold one sample or several, with or without the input's batch axis."""
    readings = [array[None], array]
    if port.shape[:1] in ((1,), (DYNAMIC,)) and array.ndim:
        readings = [array[:, None], array[None, None], *readings]
    for stack in readings:
        sizes = stack.shape[1:]
        fits = (wanted in (DYNAMIC, size) and size for wanted, size in zip(port.shape, sizes, strict=False))
        if stack.ndim and len(sizes) == len(port.shape) and all(fits):
            return stack
    return None
