"""The engine's steps, as typed records. native/engine/steps/ has a struct for each, and says what its fields mean.

A field that names memory is declared `Read` or `Written`. The order of steps, the lifetimes of buffers and the
removal of unused steps all follow from that.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, NamedTuple, TypeVar, get_type_hints

import numpy as np

from tensord_drivers.model.arithmetic import RANGES
from tensord_drivers.runtimes.native.steps.values import Buffer, Value, View
from tensord_drivers.runtimes.native.steps.window import Window
from tensord_native.engine import InstructionSet

Read = Annotated[Value | View | None, "read"]
Written = Annotated[Value | View | None, "written"]
"""None where the step does without."""
T = TypeVar("T")
Nested = Annotated[T, "read", "written"]
"""Records within a record, which reads and writes whatever they do."""

RoundingRule = Literal["round_twice", "round_wide", "round_real", "round_even"]
"""How a sum times a factor becomes an integer. The first three are TFLite's rules, and the last is ONNX's."""


@dataclass(frozen=True, kw_only=True)
class Record:
    """A struct that names memory. A string in one of its fields stands for the enumerator TD_STRING."""

    @classmethod
    @functools.cache
    def _fields_with_access(cls, access: str) -> list[str]:
        hints = get_type_hints(cls, include_extras=True)
        return [name for name, hint in hints.items() if access in getattr(hint, "__metadata__", ())]

    def _buffers(self, access: str) -> Iterator[Buffer]:
        for name in self._fields_with_access(access):
            field = getattr(self, name)
            for part in field if isinstance(field, tuple) else (field,):
                if isinstance(part, Record):
                    yield from part._buffers(access)
                elif part is not None:
                    yield part.buffer

    @functools.cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(self._buffers("read"))

    @functools.cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(self._buffers("written"))


@dataclass(frozen=True, kw_only=True)
class Step(Record):
    kind: ClassVar[str]
    """Its member of the union in td_step."""

    tasks: int = 1
    scratch_bytes: int = 0
    instruction_set: InstructionSet | None = None
    """Whose kernels run it, and so whose layouts its constants have. By default the builder's."""
    operation: int = 0
    """The index of the operation that it serves, which the builder fills in."""

    @property
    def operations(self) -> tuple[int, ...]:
        """Those whose products it computes."""
        return (self.operation,)


# The parts of steps


class Loops(NamedTuple):
    sizes: Sequence[int]
    output: Sequence[int]
    first: Sequence[int]
    second: Sequence[int] = ()


SAMPLE = np.dtype([("lower", "<i4"), ("upper", "<i4"), ("fixed", "<i4"), ("fraction", "<f4")])
"""struct td_sample."""


class Scale(NamedTuple):
    multiplier: int
    shift: int


class LinearTerms(NamedTuple):
    first: int
    second: int
    bias: int


class OutputRange(NamedTuple):
    zero_point: int
    low: int
    high: int
    output_bytes: int

    @classmethod
    def of(cls, output: Value, limits: tuple[int, int], zero_point: int) -> OutputRange:
        """From the output's own integers to those that are stored."""
        offset = output.offset
        return cls(zero_point - offset, limits[0] - offset, limits[1] - offset, output.itemsize)


class Narrowing(NamedTuple):
    mode: Literal["raw", "rectified", "small", "general", "floating"] = "raw"
    zero_point: int = 0
    low: int = 0
    high: int = 0
    flip: int = 0

    @classmethod
    def of(cls, output: Value, limits: tuple[int, int], rounding: RoundingRule = "round_twice") -> Narrowing:
        """From the output's own integers to unsigned bytes."""
        least = RANGES[output.dtype][0]
        zero_point, low, high = (number - least for number in (output.zero_point, *limits))
        return cls("floating" if rounding == "round_even" else "general", zero_point, low, high, output.flip)


class Staging(NamedTuple):
    row_bytes: int
    phases: int = 0
    plane_width: int = 0
    operand_bytes: int = 0
    padding: int = 0


# Steps that make each element by itself


@dataclass(frozen=True, kw_only=True)
class CopyStep(Step):
    kind = "copy"
    input: Read
    output: Written
    loops: Loops
    element_bytes: int
    flip: int


@dataclass(frozen=True, kw_only=True)
class LookupStep(Step):
    kind = "lookup"
    input: Read
    output: Written
    table: Read
    count: int
    input_bytes: int
    output_bytes: int


@dataclass(frozen=True, kw_only=True)
class PairStep(Step):
    """What the functions of two tensors have in common."""

    first: Read
    second: Read
    output: Written
    loops: Loops


@dataclass(frozen=True, kw_only=True)
class PairLookupStep(PairStep):
    kind = "pair_lookup"
    table: Read


@dataclass(frozen=True, kw_only=True)
class LinearStep(PairStep):
    kind = "linear"
    upper: LinearTerms
    lower: LinearTerms
    shift: int
    first_flip: int
    second_flip: int
    narrowing: Narrowing


@dataclass(frozen=True, kw_only=True)
class PairProductStep(PairStep):
    kind = "pair_product"
    scales: Read
    first_flip: int
    second_flip: int
    first_zero: int
    second_zero: int
    narrowing: Narrowing


@dataclass(frozen=True, kw_only=True)
class ArithmeticStep(PairStep):
    kind = "arithmetic"
    function: str
    headroom: int
    first_scale: Scale
    second_scale: Scale
    output_scale: Scale
    low: int
    high: int


@dataclass(frozen=True, kw_only=True)
class QuantizeStep(Step):
    kind = "quantize"
    input: Read
    output: Written
    count: int
    scale: float
    range: OutputRange
    ties_to_even: bool = False


@dataclass(frozen=True, kw_only=True)
class DequantizeStep(Step):
    kind = "dequantize"
    input: Read
    output: Written
    count: int
    type: str
    zero_point: int
    scale: float


@dataclass(frozen=True, kw_only=True)
class RescaleStep(Step):
    kind = "rescale"
    input: Read
    upper: Read
    output: Written
    channels: Read
    rows: int
    channel_count: int
    rounding: RoundingRule
    has_upper: bool
    range: OutputRange


# Steps with weights


@dataclass(frozen=True, kw_only=True)
class ImagePart(Record):
    input: Read
    channels: int
    pixel_stride: int
    flip: int


@dataclass(frozen=True, kw_only=True)
class JoinedImage(Record):
    sources: Nested[tuple[ImagePart, ...]]


@dataclass(frozen=True, kw_only=True)
class Epilogue(Record):
    looks_up: bool = False
    adds: bool = False
    table: Read = None
    sum: Nested[LinearStep | None] = None


@dataclass(frozen=True, kw_only=True)
class WeightedStep(Step):
    """What the ways to convolve have in common."""

    image: Nested[JoinedImage]
    output: Written
    weights: Read
    scales: Read
    window: Window
    staging: Staging
    narrowing: Narrowing
    epilogue: Nested[Epilogue] = Epilogue()


@dataclass(frozen=True, kw_only=True)
class ConvolutionStep(WeightedStep):
    kind = "convolution"
    pixels: Read
    segments: Read
    output_channels: int
    slice_channels: int
    band_rows: int
    line_rows: int
    segment_count: int
    segment_bytes: int
    summed_bytes: int
    panel_bytes: int
    weight_offset: int
    terms_offset: int
    full_range: bool
    has_partial_sums: bool = False
    partial_sums: Read = None
    origins: Read = None


@dataclass(frozen=True, kw_only=True)
class WinogradStep(WeightedStep):
    kind = "winograd"
    output_channels: int
    slice_channels: int
    task_tiles: int
    blocks: int
    panel_bytes: int
    points_offset: int


@dataclass(frozen=True, kw_only=True)
class DepthwiseStep(WeightedStep):
    kind = "depthwise"
    taps: Read
    band_rows: int
    tap_count: int
    period: int
    parts: int


@dataclass(frozen=True, kw_only=True)
class ExpansionStep(Step):
    kind = "expansion"
    pointwise: Nested[ConvolutionStep]
    depthwise: Nested[DepthwiseStep]
    offset: int

    @property
    def operations(self) -> tuple[int, ...]:
        return self.pointwise.operation, self.depthwise.operation


# Steps that make an element from many


@dataclass(frozen=True, kw_only=True)
class PoolStep(Step):
    kind = "pool"
    input: Read
    output: Written
    window: Window
    type: str
    offset: int
    average: bool
    range: OutputRange


@dataclass(frozen=True, kw_only=True)
class ReductionStep(Step):
    """What the steps that reduce the middle one of three axes have in common."""

    input: Read
    output: Written
    outer: int
    size: int
    inner: int
    type: str


@dataclass(frozen=True, kw_only=True)
class SumStep(ReductionStep):
    kind = "sum"


@dataclass(frozen=True, kw_only=True)
class ArgExtremeStep(ReductionStep):
    kind = "arg_extreme"
    output_bytes: int
    smallest: bool


@dataclass(frozen=True, kw_only=True)
class SoftmaxStep(Step):
    kind = "softmax"
    input: Read
    output: Written
    exponentials: Read
    reciprocals: Read
    rows: int
    size: int
    type: str
    input_scale: Scale
    range: OutputRange


@dataclass(frozen=True, kw_only=True)
class ResizeStep(Step):
    kind = "resize"
    input: Read
    output: Written
    rows: Read
    columns: Read
    height: int
    width: int
    channels: int
    output_height: int
    output_width: int
    interpolation: str
    type: str
    offset: int


@dataclass(frozen=True, kw_only=True)
class DetectionStep(Step):
    kind = "detection"
    encodings: Read
    scores: Read
    anchors: Read
    output_boxes: Written
    output_classes: Written
    output_scores: Written
    output_count: Written
    box_count: int
    encoding_size: int
    score_count: int
    class_count: int
    max_detections: int
    classes_per_detection: int
    detections_per_class: int
    score_threshold: float
    overlap_threshold: float
    divisors: Sequence[float]
    per_class: bool
