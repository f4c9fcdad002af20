"""Trains the demo's model and writes it as int8 TFLite: python -m tensord_daemon.cli.demo.train OUTPUT

The network is three 3x3 convolutions of stride 2 and one fully connected layer. It learns from the frames that
the demo's cameras draw, converted as the daemon converts them. All randomness is seeded.
"""

from __future__ import annotations

import argparse
import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord._preprocess import plan
from tensord_daemon.cli.demo.scene import HEIGHT, WIDTH, DigitScene
from tensord_drivers.formats.tflite.writer import write_model
from tensord_drivers.model import operators as ops
from tensord_drivers.model.description import Operation, Subgraph, Tensor
from tensord_native.frames import Converter
from tensord_shm.protocol.frames import FrameLayout
from tensord_shm.specs import Metadata, PortSpec, QuantParams, Shape

Array = NDArray[Any]

SIDE = 32
CHANNELS = (1, 16, 32, 32)
CLASSES = 10
BATCH = 64
PEAK_RATE = 4e-3
SEED = 1_000_003
"""The cameras use small seeds, so they never draw a frame that the model has seen."""

PIXELS = QuantParams((1 / 255,), (-128,))
PROBABILITIES = QuantParams((1 / 256,), (-128,))


@dataclass
class TrainedLayer:
    weights: Array
    """(outputs, inputs). A convolution's inputs are 3 x 3 x channels."""
    bias: Array


def draw_samples(count: int, seed: int) -> tuple[Array, Array]:
    """The model's int8 inputs for this many frames, and their digits."""
    shape = (1, SIDE, SIDE, 1)
    port = PortSpec(name="image", dtype="int8", shape=shape, default_shape=shape)
    layout = FrameLayout.create(WIDTH, HEIGHT, "nv12")
    record = plan(layout, port, shape, Metadata(), fit="center_crop", filter="area").record
    scene, converter, frame = DigitScene(seed), Converter(), np.empty((HEIGHT * 3 // 2, WIDTH), np.uint8)
    images, digits = np.empty((count, *shape[1:]), np.int8), np.empty(count, int)
    for index, image in enumerate(images):
        digits[index] = scene.draw(frame)
        converter.convert(record, frame.ctypes.data, frame.nbytes, image.ctypes.data, image.nbytes)
    return images, digits


def _windows(padded: Array) -> list[Array]:
    """The nine views that a 3x3 kernel of stride 2 multiplies."""
    side = padded.shape[1] - 1
    return [padded[:, y : y + side : 2, x : x + side : 2] for y in range(3) for x in range(3)]


def forward(layers: list[TrainedLayer], images: Array) -> tuple[list[Array], list[Array]]:
    """What each layer multiplied by its weights, and what it gave. The last gives logits."""
    operands, results, x = [], [], images
    for layer in layers[:-1]:
        # TFLite's SAME padding, for an even side and a stride of 2, adds one row and column at the end.
        operands.append(np.concatenate(_windows(np.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)])), axis=3))
        x = np.maximum(np.tensordot(operands[-1], layer.weights, (3, 1)) + layer.bias, 0)
        results.append(x)
    operands.append(x.reshape(len(x), -1))
    results.append(operands[-1] @ layers[-1].weights.T + layers[-1].bias)
    return operands, results


def gradients(layers: list[TrainedLayer], images: Array, digits: Array) -> list[Array]:
    """Of the mean cross entropy, for the weights and the bias of each layer in turn."""
    operands, results = forward(layers, images)
    slope = np.exp(results[-1] - results[-1].max(axis=1, keepdims=True))
    slope /= slope.sum(axis=1, keepdims=True)
    slope[np.arange(len(digits)), digits] -= 1
    slope /= len(digits)

    found: list[Array] = []
    for index in reversed(range(len(layers))):
        weights = layers[index].weights
        rows = slope.reshape(-1, len(weights))
        found = [rows.T @ operands[index].reshape(len(rows), -1), rows.sum(axis=0), *found]
        if index == 0:
            break
        slope, below = (rows @ weights).reshape(operands[index].shape), results[index - 1]
        if slope.ndim == 4:
            padded = np.zeros(np.add(below.shape, (0, 1, 1, 0)), np.float32)
            for window, part in zip(_windows(padded), np.split(slope, 9, axis=3), strict=True):
                window += part
            slope = padded[:, :-1, :-1]
        slope = slope.reshape(below.shape) * (below > 0)
    return found


def train(images: Array, digits: Array, epochs: int) -> list[TrainedLayer]:
    """Adam, from He's initial weights, at a rate that falls to zero."""
    random = np.random.default_rng(SEED)
    shapes = [(outputs, 9 * inputs) for inputs, outputs in itertools.pairwise(CHANNELS)]
    shapes.append((CLASSES, (SIDE >> len(shapes)) ** 2 * CHANNELS[-1]))
    layers = [
        TrainedLayer(
            random.standard_normal(shape, np.float32) * math.sqrt(2 / shape[1]), np.zeros(shape[0], "f")
        )
        for shape in shapes
    ]
    parameters = [array for layer in layers for array in (layer.weights, layer.bias)]
    means, squares = ([np.zeros_like(array) for array in parameters] for _ in range(2))
    batches = [
        batch
        for _ in range(epochs)
        for batch in np.array_split(random.permutation(len(images)), len(images) // BATCH)
    ]
    for step, batch in enumerate(batches, 1):
        rate = PEAK_RATE * (1 - step / len(batches)) * math.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        slopes = gradients(layers, images[batch], digits[batch])
        for parameter, mean, square, slope in zip(parameters, means, squares, slopes, strict=True):
            mean += 0.1 * (slope - mean)
            square += 0.001 * (slope**2 - square)
            parameter -= rate * mean / (np.sqrt(square) + 1e-8)
    return layers


def quantize(layers: list[TrainedLayer], calibration: Array) -> Subgraph:
    """Weights per channel and symmetric; activations over the range that they take on `calibration`."""
    graph = Subgraph()

    def tensor(name: str, shape: Shape, quantization: QuantParams) -> int:
        graph.tensors.append(Tensor(name=name, dtype="int8", shape=shape, quantization=quantization))
        return len(graph.tensors) - 1

    def constant(reals: Array, scales: Array, bits: int) -> int:
        quantization = QuantParams(tuple(scales), (0,) * len(scales), bits, axis=0)
        data = quantization.quantize(reals).tobytes()
        graph.tensors.append(
            Tensor(dtype=f"int{bits}", shape=reals.shape, quantization=quantization, data=data)
        )
        return len(graph.tensors) - 1

    x, step = tensor("image", (1, SIDE, SIDE, 1), PIXELS), PIXELS.scales[0]
    graph.inputs = (x,)
    for index, (layer, result) in enumerate(zip(layers, forward(layers, calibration)[1], strict=True)):
        convolves = result.ndim == 4
        weights = layer.weights.reshape(len(layer.weights), 3, 3, -1) if convolves else layer.weights
        scales = np.abs(layer.weights).max(axis=1 if convolves else None).reshape(-1) / 127
        operands = x, constant(weights, scales, 8), constant(layer.bias, scales * step, 32)
        low = min(float(result.min()), 0)
        step = (float(result.max()) - low) / 255
        x = tensor(f"layer{index}", (1, *result.shape[1:]), QuantParams((step,), (round(-128 - low / step),)))
        convolution = ops.Convolution(padding="same", stride=(2, 2), bounds=ops.RELU)
        graph.operations.append(Operation(convolution if convolves else ops.FullyConnected(), operands, (x,)))
    graph.outputs = (tensor("digit", (1, CLASSES), PROBABILITIES),)
    graph.operations.append(Operation(ops.Softmax(), (x,), graph.outputs))
    return graph


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train the model of `tensord demo`.")
    parser.add_argument("output", type=Path, help="the .tflite file to write")
    parser.add_argument("--samples", type=int, default=12_000, help="frames to learn from")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args(arguments)

    images, digits = draw_samples(options.samples, SEED)
    reals = PIXELS.dequantize(images)
    layers = train(reals, digits, options.epochs)
    options.output.write_bytes(write_model(quantize(layers, reals[:1000])))

    images, digits = draw_samples(options.samples // 10, SEED + 1)
    answers = forward(layers, PIXELS.dequantize(images))[1][-1].argmax(axis=1)
    print(f"before quantization, it reads {np.mean(answers == digits):.1%} of {len(digits)} new frames")


if __name__ == "__main__":
    main()
