"""Descriptions of tensors and models."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

import msgspec

from tensord_shm.errors import InvalidArgumentError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

Shape = tuple[int, ...]

DYNAMIC = -1
MAX_RANK = 10
MAX_PORTS = 200
"""Inputs of one signature, and outputs of one signature."""
ALIGNMENT = 64
"""A tensor in shared memory starts at a multiple of this many bytes."""

ITEM_SIZES = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "uint16": 2,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
    "uint64": 8,
    "float16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}
"""The dtypes that a port can have, by numpy's names."""


class QuantParams(msgspec.Struct, frozen=True):
    """How integers stand for reals: `real = scale * (q - zero_point)`.

    There is one scale and zero point for the tensor, or one for each index along `axis`.
    The integers have `num_bits` bits, and are unsigned unless `signed`.
    """

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    num_bits: int = 8
    axis: int | None = None
    signed: bool = True

    def __post_init__(self) -> None:
        try:
            msgspec.structs.force_setattr(self, "scales", tuple(map(float, self.scales)))
            msgspec.structs.force_setattr(self, "zero_points", tuple(map(int, self.zero_points)))
        except (TypeError, ValueError, OverflowError):
            raise InvalidArgumentError(
                "scales and zero_points are sequences of numbers, as in [0.5], [0]"
            ) from None
        if not self.scales or len(self.scales) != len(self.zero_points):
            raise InvalidArgumentError(
                f"quantization needs one zero point for each scale, and at least one; "
                f"got {len(self.scales)} scales and {len(self.zero_points)} zero points"
            )
        for scale in self.scales:
            if not 0 < scale < math.inf:
                raise InvalidArgumentError(f"a quantization scale must be positive and finite, not {scale}")
        if len(self.scales) > 1 and self.axis is None:
            raise InvalidArgumentError(f"{len(self.scales)} scales need the axis that they run along")
        if not 2 <= self.num_bits <= 64:
            raise InvalidArgumentError(f"num_bits must be from 2 to 64, not {self.num_bits}")

    # The supervisor handles these records but no tensors, so numpy is imported only where it is used.

    def quantize(self, x: ArrayLike) -> NDArray[Any]:
        """Round reals to the nearest integers, ties away from zero, and saturate."""
        import numpy as np

        reals = np.asarray(x, np.float64)
        scales, zero_points = self._along_axis(reals)
        steps = reals / scales
        rounded = np.copysign(np.floor(np.abs(steps) + 0.5), steps) + zero_points
        low = -(2 ** (self.num_bits - 1)) if self.signed else 0
        high = low + 2**self.num_bits - 1
        dtype = np.min_scalar_type(low if self.signed else high)
        # Above 53 bits the nearest double to `high` lies beyond it.
        ceiling = high if float(high) == high else math.nextafter(high, 0)
        return np.asarray(np.clip(rounded, low, ceiling), dtype)

    def dequantize(self, q: ArrayLike) -> NDArray[Any]:
        """The float32 values that these integers stand for."""
        import numpy as np

        integers = np.asarray(q, np.float64)
        scales, zero_points = self._along_axis(integers)
        return np.asarray((integers - zero_points) * scales, np.float32)

    def _along_axis(self, tensor: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        import numpy as np

        shape = [1] * tensor.ndim
        if self.axis is not None and len(self.scales) > 1:
            if not -tensor.ndim <= self.axis < tensor.ndim or tensor.shape[self.axis] != len(self.scales):
                raise InvalidArgumentError(
                    f"{len(self.scales)} scales along axis {self.axis} do not fit the shape {tensor.shape}"
                )
            shape[self.axis] = -1
        return np.reshape(self.scales, shape), np.reshape(self.zero_points, shape)


class PortSpec(msgspec.Struct, frozen=True, kw_only=True):
    """An input or output of a model."""

    name: str
    dtype: str
    """A key of ITEM_SIZES."""
    shape: Shape
    """DYNAMIC where the caller, or for an output the run, decides. Such an output may also change its rank."""
    default_shape: Shape
    """An input's shape until it is resized, or the best guess at the output's shape for those inputs."""
    quantization: QuantParams | None = None
    zero_copy: bool = False
    """Whether the runtime itself reads or writes the shared memory."""
    any_rank: bool = False
    """The model does not state this input's rank, so `shape` does not bind the caller."""

    @property
    def dynamic(self) -> bool:
        return self.any_rank or DYNAMIC in self.shape

    def nbytes(self, shape: Shape) -> int:
        return math.prod(shape) * ITEM_SIZES[self.dtype]

    def takes(self, shape: Shape) -> bool:
        """Whether this input can have the shape."""
        fits = self.any_rank or (
            len(shape) == len(self.shape)
            and all(wanted in (DYNAMIC, given) for wanted, given in zip(self.shape, shape, strict=True))
        )
        # An empty tensor takes no memory, so its other sizes need a bound of their own.
        sane = all(0 <= size < 2**31 for size in shape) and math.prod(filter(None, shape)) < 2**48
        return fits and sane and len(shape) <= MAX_RANK

    def check_shape(self, shape: Shape) -> None:
        if not self.takes(shape):
            hint = " (-1 is any size)" if self.dynamic else ""
            raise InvalidArgumentError(f"input {self.name!r} takes the shape {self.shape}{hint}, not {shape}")


class Signature(msgspec.Struct, frozen=True, kw_only=True):
    """One entry point of a model. Formats without signatures have one, named ""."""

    name: str = ""
    inputs: tuple[PortSpec, ...]
    outputs: tuple[PortSpec, ...]
    optional_inputs: tuple[PortSpec, ...] = ()
    """Inputs for which the model has a value of its own, which it uses in any run that does not give one."""


def same_ports(first: Sequence[Signature], second: Sequence[Signature]) -> bool:
    """Whether buffers that were made for one model suit the other, and mean the same."""

    def essence(signature: Signature) -> object:
        inputs = [msgspec.structs.replace(port, zero_copy=False) for port in signature.inputs]
        outputs = [
            msgspec.structs.replace(port, zero_copy=False, default_shape=()) for port in signature.outputs
        ]
        optional = [(port.name, port.dtype, port.shape) for port in signature.optional_inputs]
        return signature.name, inputs, outputs, optional

    return list(map(essence, first)) == list(map(essence, second))


Task = Literal["classify", "detect", "pose", "segment"]
ChannelOrder = Literal["rgb", "bgr"]
Fit = Literal["stretch", "letterbox", "center_crop", "top_left"]
Decoder = Literal[
    "ssd", "boxes", "count_first", "flat_list", "yolov5", "yolov7_grids", "yolov8", "yolov9_split", "yolov10",
    "yolox", "nanodet", "rtdetr", "rfdetr", "movenet", "class_map",
]  # fmt: skip


class Metadata(msgspec.Struct, frozen=True, kw_only=True):
    """What is known about a model beyond its ports. An image input wants `(pixel - mean) * scale`."""

    labels: tuple[str, ...] = ()
    """By class index."""
    mean: tuple[float, ...] | None = None
    """One value, or one per channel, for pixels from 0 to 255."""
    scale: tuple[float, ...] | None = None
    channel_order: ChannelOrder | None = None
    task: Task | None = None
    decoder: Decoder | None = None
    fit: Fit | None = None
    pad: int | None = None
    """The gray level of the bars that `fit` leaves."""
    keypoint_names: tuple[str, ...] = ()
    input_shape: Shape | None = None
    """What a frame becomes, if the model takes a picture. Its sides are DYNAMIC if nothing says which to use."""


def image_sides(shape: Shape) -> tuple[int, int]:
    """The width and height of a `Metadata.input_shape`."""
    return (shape[-2], shape[-3]) if shape[-1] in (1, 3) else (shape[-1], shape[-2])


def sized_shape(shape: Shape, width: int, height: int) -> Shape:
    """A `Metadata.input_shape` with these sides."""
    return (*shape[:-3], height, width, shape[-1]) if shape[-1] in (1, 3) else (*shape[:-2], height, width)


class Cost(msgspec.Struct, frozen=True, kw_only=True):
    """What one run takes, at given input shapes."""

    flops: int
    """Two for each multiply-add."""
    working_bytes: int
    """Activations and scratch memory of one instance, without weights."""


CompileMode = Literal["none", "default", "reduce_overhead", "max_autotune"]


class CompileOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options that change what a driver builds. Clients share a model only if these match."""

    threads: int = 1
    """Threads that one run may keep busy, the calling one included."""
    mixed_precision: bool = False
    compile_mode: CompileMode = "none"
    optimization_level: int | None = None
    """From 0 to 3, or None for the runtime's default."""
    shapes: dict[str, Shape] = {}
    """What the inputs of these names start from. The worker checks them and makes them the default shapes."""
    state: dict[str, str] = {}
    """Outputs, each with the input that it becomes in the next run. The worker does that for every driver."""


class DeviceSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What the administrator's configuration tells a driver. The default is the driver on the CPU."""

    target: str | None = None
    """A delegate library, an execution provider, or the runtime's own name for a device."""
    options: dict[str, str | int | float | bool] = {}
    """Handed to the target."""
    cpu_fallback: bool = False
    """Whether a model may run on the CPU when the target is absent or refuses it."""


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """How to run a model: the keys of `[models.NAME]` and, but for `model_path`, the keywords of `compile`."""

    model_path: str | None = None
    device: str = "auto"
    batch_size: int = 1
    """Waiting runs, of any clients, that may be merged into one."""
    num_workers: int | None = None
    """Runs of this model that may be in progress at once. By default, as many as there are lanes."""
    threads: int = 1
    """Threads for one run. Each takes a lane."""
    pin_memory: bool = False
    mixed_precision: bool = False
    compile_mode: CompileMode = "none"
    optimization_level: int | None = None
    shapes: dict[str, Shape] = {}
    """The shapes that dynamic inputs start from, by name."""
    state: dict[str, str] = {}
    """Outputs, each with the input that it becomes in the next run. Neither is then a port."""

    def __post_init__(self) -> None:
        for name, low, high in (
            ("batch_size", 1, 256),
            ("num_workers", 1, 256),
            ("threads", 1, 256),
            ("optimization_level", 0, 3),
        ):
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InvalidArgumentError(f"{name} must be from {low} to {high}, not {value}")
        if self.compile_mode not in get_args(CompileMode):
            modes = ", ".join(get_args(CompileMode))
            raise InvalidArgumentError(f"compile_mode must be one of {modes}, not {self.compile_mode!r}")
        self._check_shapes_and_state()

    def _check_shapes_and_state(self) -> None:
        for option in ("shapes", "state"):
            names = getattr(self, option)
            if not isinstance(names, dict):
                raise InvalidArgumentError(f"{option} is a dict by the ports' names, not {names!r:.80}")
            if len(names) > MAX_PORTS:
                raise InvalidArgumentError(f"{option} names more than {MAX_PORTS} ports")
            # In one order, so that those who say the same share a model.
            msgspec.structs.force_setattr(self, option, dict(sorted(names.items())))
        for name, shape in self.shapes.items():
            if len(shape) > MAX_RANK or not all(0 <= size < 2**31 for size in shape):
                raise InvalidArgumentError(
                    f"the shape of {name!r} must have up to {MAX_RANK} sizes from 0, not {shape!r:.80}"
                )
        if len(set(self.state.values())) < len(self.state):
            raise InvalidArgumentError(f"state gives one input two outputs: {self.state!r:.200}")


def compile_options(config: ModelConfig) -> CompileOptions:
    return CompileOptions(**{name: getattr(config, name) for name in CompileOptions.__struct_fields__})


Priority = Literal["low", "medium", "high"]
