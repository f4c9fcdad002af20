"""The records of the steps for floats, plain integers and indices. unquantized.h says what their fields mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensord_drivers.runtimes.native.steps.records import Loops, PairStep, Read, Step, Written


class Taps(NamedTuple):
    rows: int = 1
    columns: int = 1
    row_stride: int = 0
    column_stride: int = 0


@dataclass(frozen=True, kw_only=True)
class FloatMapStep(PairStep):
    kind = "float_map"
    function: str
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class IntegerMapStep(PairStep):
    kind = "integer_map"
    function: str
    type: str
    output_type: str


@dataclass(frozen=True, kw_only=True)
class CastStep(Step):
    kind = "cast"
    input: Read
    output: Written
    count: int
    type: str
    output_type: str


@dataclass(frozen=True, kw_only=True)
class FoldStep(Step):
    """What the folds of floats and of integers have in common."""

    input: Read
    weights: Read
    output: Written
    loops: Loops
    taps: Taps
    function: str
    type: str
    weight_step: int


@dataclass(frozen=True, kw_only=True)
class FloatFoldStep(FoldStep):
    kind = "float_fold"


@dataclass(frozen=True, kw_only=True)
class IntegerFoldStep(FoldStep):
    kind = "integer_fold"


@dataclass(frozen=True, kw_only=True)
class FloatProductStep(Step):
    kind = "float_product"
    input: Read
    weights: Read
    bias: Read
    output: Written
    loops: Loops
    taps: Taps
    depth: int
    columns: int
    weight_columns: int
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class FloatSoftmaxStep(Step):
    kind = "float_softmax"
    input: Read
    output: Written
    rows: int
    size: int
    beta: float


@dataclass(frozen=True, kw_only=True)
class GatherStep(Step):
    kind = "gather"
    input: Read
    indices: Read
    output: Written
    blocks: int
    blocks_per_batch: int
    count: int
    axes: int
    sizes: Sequence[int]
    slice_bytes: int
    index_type: str
    wraps: bool


@dataclass(frozen=True, kw_only=True)
class SelectStep(Step):
    kind = "select"
    condition: Read
    chosen: Read
    other: Read
    output: Written
    count: int
    element_bytes: int


@dataclass(frozen=True, kw_only=True)
class TopKStep(Step):
    kind = "top_k"
    input: Read
    values: Written
    indices: Written
    rows: int
    size: int
    k: int
    type: str
    index_type: str
