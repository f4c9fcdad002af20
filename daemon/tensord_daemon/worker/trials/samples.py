"""Seeded inputs for a model of which only the ports are known, and how far apart two answers are."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensord_daemon.worker.buffers import RunBuffers, private_buffers
from tensord_daemon.worker.instances import ManagedInstance
from tensord_drivers import Program
from tensord_drivers.adapters import TYPICAL_SIZE, enlarged
from tensord_shm.errors import DeviceUnavailableError
from tensord_shm.specs import DYNAMIC, PortSpec, Shape, Signature

Arrays = list[NDArray[Any]]

_SIZES_TO_TRY = (64, None, 1024)
"""For dynamic dimensions. None stands for the default, which is often 1 and then hides most faults."""
_SIZES_TO_TIME = (TYPICAL_SIZE, 64, 1024, 16)
_MOST_ELEMENTS = 1 << 22
_MOST_FLOPS = 20 * 10**9
"""A second or two on a small board."""
_MOST_ADDED_BYTES = 64 << 20


class Values(NamedTuple):
    """A kind of input. Quantized and 8-bit tensors take the part of their range that `share` says."""

    low: float
    high: float
    """The bounds of floats."""
    share: tuple[float, float]
    indices: tuple[int, int]
    """The least and the greatest of wider integers, which are indices, masks or sizes, and of booleans."""


ZEROS = Values(0, 0, (0, 0), (0, 0))
PLAIN = Values(0, 1, (0, 1), (0, 0))
FRACTIONS = Values(0, 1, (0, 1), (0, 1))
SIGNED = Values(-2, 2, (0.4, 0.6), (1, 1))
PIXELS = Values(0, 255, (0.5, 1), (0, 9))
HUGE = Values(-1e30, 1e30, (1, 1), (0, 99))
NOT_NUMBERS = Values(math.nan, math.nan, (0, 0.1), (0, 1))


def make_inputs(signature: Signature, shapes: Sequence[Shape], values: Values) -> Arrays:
    generator = np.random.default_rng(0)
    return [
        _fill(port, generator.random(shape), values)
        for port, shape in zip(signature.inputs, shapes, strict=True)
    ]


def _fill(port: PortSpec, fractions: NDArray[np.float64], values: Values) -> NDArray[Any]:
    dtype = np.dtype(port.dtype)
    if dtype.kind in "fc":
        with np.errstate(over="ignore"):
            return np.asarray(values.low + fractions * (values.high - values.low)).astype(dtype)
    least, greatest = values.indices
    if dtype.kind != "b" and (port.quantization or dtype.itemsize == 1):
        limits = np.iinfo(dtype)
        least, greatest = (limits.min + round(share * (limits.max - limits.min)) for share in values.share)
    return np.asarray(np.floor(least + fractions * (greatest + 1 - least))).astype(dtype)


def shapes_to_try(signature: Signature) -> list[tuple[Shape, ...]]:
    """Input shapes, the most telling first. The first dimension keeps its default."""

    def resized(port: PortSpec, size: int | None) -> Shape:
        sizes = enumerate(zip(port.shape, port.default_shape, strict=True))
        return tuple(
            size if size and axis and stated == DYNAMIC else default for axis, (stated, default) in sizes
        )

    found = []
    for size in _SIZES_TO_TRY:
        shapes = tuple(resized(port, size) for port in signature.inputs)
        if shapes not in found and (size is None or sum(map(math.prod, shapes)) <= _MOST_ELEMENTS):
            found.append(shapes)
    return found


def shapes_to_time(program: Program, stated: Mapping[str, Shape]) -> Iterator[tuple[Shape, ...]]:
    """For the first signature, the most like real use first. The default shapes are not among them."""
    ports = program.signatures[0].inputs
    defaults = tuple(port.default_shape for port in ports)
    for size in _SIZES_TO_TIME:
        shapes = tuple(enlarged(port, stated, size) for port in ports)
        if shapes != defaults and _is_affordable(program, shapes, defaults):
            yield shapes


def _is_affordable(program: Program, shapes: Sequence[Shape], defaults: Sequence[Shape]) -> bool:
    """Nobody has asked for these shapes, and at 256 by 256 pixels a model with attention would take 34 GB."""
    if sum(map(math.prod, shapes)) > _MOST_ELEMENTS:
        return False
    try:
        cost, usual = program.cost(0, shapes), program.cost(0, defaults)
    except Exception:  # As in `answer`, that is how a driver refuses them.
        return False
    return cost.flops <= _MOST_FLOPS and cost.working_bytes - usual.working_bytes <= _MOST_ADDED_BYTES


def buffers_holding(signature: Signature, inputs: Arrays) -> RunBuffers:
    buffers = private_buffers(signature, [array.shape for array in inputs])
    for target, array in zip(buffers.inputs, inputs, strict=True):
        target.array[...] = array
    return buffers


def default_sample(signature: Signature, values: Values) -> RunBuffers:
    shapes = [port.default_shape for port in signature.inputs]
    return buffers_holding(signature, make_inputs(signature, shapes, values))


def answer(instance: ManagedInstance, inputs: Arrays) -> Arrays | None:
    """Copies of the outputs, or None if the model refuses the inputs."""
    buffers = buffers_holding(instance.signature, inputs)
    try:
        with instance.results(buffers) as results:
            return [np.array(result) for result in results]
    except DeviceUnavailableError:
        raise
    except Exception:  # A driver that somebody else wrote may raise anything.
        return None
    finally:
        instance.retire([buffers])


def identical(outputs: Arrays, others: Arrays) -> bool:
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(outputs, others, strict=True))


def deviation(output: NDArray[Any], reference: NDArray[Any]) -> float:
    """The largest difference, as a share of the range of the reference's values. 1 if they cannot be compared."""
    if output.shape != reference.shape:
        return 1.0
    differs = (output != reference) & ((output == output) | (reference == reference))  # NaN agrees with NaN.
    if not differs.any():
        return 0.0
    output, reference = output.real.astype(np.float64), reference.real.astype(np.float64)
    if not (np.isfinite(output[differs]).all() and np.isfinite(reference[differs]).all()):
        return 1.0
    finite = reference[np.isfinite(reference)]
    spread = np.ptp(finite) or np.abs(finite).max() or 1
    return min(float(np.abs(output[differs] - reference[differs]).max() / spread), 1.0)
