"""A compiled model that takes Frigate's frames."""

import contextlib
import functools
import threading
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensord
from tensord._answers import ImageLayout, RunArrays
from tensord._model import meaning_of
from tensord_daemon.bridges.executors import ExecutorPool, shaped_input
from tensord_daemon.bridges.frigate.decoders import OutputDecoder
from tensord_daemon.bridges.frigate.wire import FrigateFrame, pack_rows
from tensord_shm.specs import DYNAMIC, Priority, Shape

FRAME_TIMEOUT = 30.0
"""Far beyond Frigate's patience, since the first run after a crash must have time to bring the model back."""

Size = tuple[int, int]
"""Width and height."""

_LAYOUTS = ("nhwc", "nchw", "hwnc", "hwcn")


class Detector:
    """Any thread may use it. The model is freed with the last reference, so no frame loses it halfway."""

    def __init__(self, model: tensord.CompiledModel, priority: Priority) -> None:
        images = [port for port in model.inputs if _layout_of(port.shape)]
        # D-FINE scales its boxes by a second input, the picture's width and height.
        sizes = [port for port in model.inputs if port.shape in ((1, 2), (DYNAMIC, 2))]
        if len(images) != 1 or len(sizes) > 1 or len(model.inputs) != len(images + sizes):
            ports = ", ".join(f"{port.name!r} {port.shape}" for port in model.inputs)
            raise tensord.UnsupportedModelError(
                f"Frigate sends one colour image, but the model takes {ports}"
            )
        self.device = model.device
        self._image = images[0]
        self._layout = _layout_of(self._image.shape)
        self._sizes = sizes
        self._decoder = OutputDecoder(meaning_of(model).reader)
        self._executors = ExecutorPool(model, priority)
        self._lock = threading.Lock()
        self._running_since: dict[tensord.Executor, float] = {}

    def warm_up(self) -> None:
        # A dynamic model may refuse its default shape. It is loaded all the same.
        with self._executors.borrow("") as executor, contextlib.suppress(tensord.RunFailedError):
            executor.run(timeout=None)

    def detect(self, frame: FrigateFrame, caller: str) -> bytes:
        pixels, size = self._arrange(frame.pixels)
        with self._executors.borrow(caller) as executor:
            shaped_input(executor, self._image.index, pixels.shape)[...] = self._convert(pixels)
            for port in self._sizes:
                shaped_input(executor, port.index, (1, 2))[...] = size
            with self._lock:
                self._running_since[executor] = time.monotonic()
            try:
                executor.run(timeout=FRAME_TIMEOUT)
            finally:
                with self._lock:
                    del self._running_since[executor]
            outputs = [executor.get_output(port.index) for port in executor.outputs]
            run = RunArrays(outputs, ImageLayout(*size, channels_first=self._layout == "nchw"))
            return pack_rows(self._decoder.decode(frame.kind.model_type, run))

    def abandon(self, older_than: float) -> None:
        """Cancel the frames that nobody waits for any more, so that they delay no fresh ones."""
        with self._lock:
            for executor, since in self._running_since.items():
                if time.monotonic() - since > older_than:
                    executor.cancel()

    def _arrange(self, pixels: NDArray[Any]) -> tuple[NDArray[Any], Size]:
        """The frame in the model's layout, and its size."""
        if not (layout := _layout_of(pixels.shape)):
            raise tensord.InvalidArgumentError(f"the shape {pixels.shape} is not that of one colour image")
        arranged = pixels.transpose([layout.index(axis) for axis in self._layout])
        size = _size_of(pixels.shape, layout)
        wanted = _size_of(self._image.shape, self._layout)
        if any(side not in (DYNAMIC, given) for side, given in zip(wanted, size, strict=True)):
            raise tensord.InvalidArgumentError(
                f"the model takes {wanted[0]}x{wanted[1]} frames, not {size[0]}x{size[1]}; "
                f"correct the model's width and height in Frigate's configuration"
            )
        return arranged, size

    def _convert(self, pixels: NDArray[Any]) -> NDArray[Any]:
        port = self._image
        if pixels.dtype.kind == port.dtype.kind == "f" or pixels.dtype == port.dtype:
            return pixels
        if pixels.dtype == np.uint8 and port.dtype == np.int8:
            return pixels.view(np.int8) ^ np.int8(-128)
        if pixels.dtype.kind == "f" and port.quantization:
            return port.quantization.quantize(pixels)
        setting = "float (0 to 1) or float_denorm (0 to 255)" if pixels.dtype == np.uint8 else "int"
        raise tensord.InvalidArgumentError(
            f"the model takes {port.dtype}, not {pixels.dtype}; "
            f"set input_dtype to {setting} in Frigate's configuration"
        )


@functools.lru_cache(maxsize=64)
def _layout_of(shape: Shape) -> str:
    """The layout in which this is one image of three channels, or ""."""
    if len(shape) == 4:
        for channels in (3, DYNAMIC):
            for layout in _LAYOUTS:
                if shape[layout.index("n")] in (1, DYNAMIC) and shape[layout.index("c")] == channels:
                    return layout
    return ""


def _size_of(shape: Shape, layout: str) -> Size:
    return shape[layout.index("w")], shape[layout.index("h")]
