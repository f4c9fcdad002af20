"""Writes the demo's int8 detector: python -m tensord_daemon.cli.demo.parcels.detector OUTPUT

Its weights are computed, not learnt. One convolution marks the pixels that have a parcel's colour. A second looks at
overlapping windows: the marks in one, over a parcel's area, are its score, and their centre of mass is the box's.
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

import tensord
from tensord_daemon.cli.demo.parcels.scenes import HEIGHT, PARCEL_SIDE, WIDTH

_SHRINK = 5
_WIDTH, _HEIGHT, _SIDE = WIDTH // _SHRINK, HEIGHT // _SHRINK, PARCEL_SIDE // _SHRINK
_WINDOW, _STRIDE = 36, 6
"""Wherever a parcel is, some window holds all of it."""
_ROWS, _COLUMNS = (_HEIGHT - _WINDOW) // _STRIDE + 1, (_WIDTH - _WINDOW) // _STRIDE + 1
_FRACTIONS = tensord.QuantParams((1 / 255,), (-128,))
_SIGNED = tensord.QuantParams((1 / 220,), (-96,))


def build() -> tensord.Graph:
    graph = tensord.Graph()

    def convolve(source: int, kernel: ArrayLike, bias: ArrayLike, result: int, stride: int) -> None:
        reals = np.asarray(kernel, np.float32)
        scales = np.maximum(np.abs(reals).max(axis=(1, 2, 3)), 1e-3) / 127
        steps = tensord.QuantParams(tuple(scales), (0,) * len(scales), axis=0)
        weights = graph.add_tensor("int8", reals.shape, quantization=steps, data=steps.quantize(reals))
        offsets = graph.add_tensor("float32", [len(scales)], data=bias)
        graph.add_operation("CONV2D", [source, weights, offsets], [result], strides=stride)

    def fractions(*shape: int, name: str = "") -> int:
        return graph.add_tensor("int8", shape, quantization=_FRACTIONS, name=name)

    image, marks = fractions(1, _HEIGHT, _WIDTH, 3, name="image"), fractions(1, _HEIGHT, _WIDTH, 3)
    # A mark rises from 0 to 1 as red exceeds green, green red, or blue green, by 35 to 55 levels.
    differences = np.array([[1, -1, 0], [-1, 1, 0], [0, -1, 1]]).reshape(3, 1, 1, 3)
    convolve(image, differences * 255 / 20, [-35 / 20] * 3, marks, 1)

    offsets = np.arange(_WINDOW) - (_WINDOW - 1) / 2
    kernel = np.zeros((5, _WINDOW, _WINDOW, 3))
    kernel[0], kernel[1], kernel[4] = offsets[:, None] / _WIDTH, offsets[:, None, None] / _HEIGHT, 6
    cells = (1, _ROWS, _COLUMNS, 5)
    within = graph.add_tensor("int8", cells, quantization=_SIGNED)
    convolve(marks, kernel / _SIDE**2, [0, 0, _SIDE / _WIDTH, _SIDE / _HEIGHT, -5.03], within, _STRIDE)

    centres = np.zeros(cells)
    centres[..., 0] = (np.arange(_COLUMNS) * _STRIDE + _WINDOW / 2) / _WIDTH
    centres[..., 1] = (np.arange(_ROWS)[:, None] * _STRIDE + _WINDOW / 2) / _HEIGHT
    grid = graph.add_tensor("int8", cells, quantization=_FRACTIONS, data=_FRACTIONS.quantize(centres))
    placed, rows = fractions(*cells), fractions(1, _ROWS * _COLUMNS, 5)
    boxes = fractions(1, 5, _ROWS * _COLUMNS, name="boxes")
    graph.add_operation("ADD", [within, grid], [placed])
    graph.add_operation("RESHAPE", [placed, graph.add_tensor("int32", [3], data=[1, -1, 5])], [rows])
    graph.add_operation("TRANSPOSE", [rows, graph.add_tensor("int32", [3], data=[0, 2, 1])], [boxes])
    graph.specify_inputs_and_outputs([image], [boxes])
    graph.finish()
    return graph


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the detector of `tensord demo --web`.")
    parser.add_argument("output", type=Path, help="the .tflite file to write")
    output = parser.parse_args().output
    with tensord.launch() as runtime:
        output.write_bytes(runtime.lower(build()))


if __name__ == "__main__":
    main()
