"""The TFLite schema as data: the fields of each table, and which options belong to which operator.

The `tflite` package holds the schema only as generated code. Its functions are called once with a stand-in
for the builder, which notes the slot, type and default of each field.
"""

import importlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, Literal

IDENTIFIER = b"TFL3"
VERSION = 3
CUSTOM_PREFIX = "CUSTOM:"
RAW_OPTIONS = "custom_options"
"""The only attribute of a custom operator whose options are not a flat FlexBuffer map: their bytes."""

_STRUCT_CODES = {
    "Bool": "?", "Int8": "b", "Uint8": "B", "Int16": "h", "Uint16": "H", "Int32": "i", "Uint32": "I",
    "Int64": "q", "Uint64": "Q", "Float32": "f", "Float64": "d",
}  # fmt: skip

# Generated code does not say which integers are enums.
_ENUM_OF_FIELD = {
    "padding": "Padding",
    "fused_activation_function": "ActivationFunctionType",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "kernel_type": "LSTMKernelType",
    "combiner": "CombinerType",
    "mode": "MirrorPadMode",
    "reduce_function": "ReduceWindowFunction",
    "comparison_direction": "StablehloComparisonDirection",
    "compare_type": "StablehloComparisonType",
    "algorithm": "RngAlgorithm",
    "quantized_bias_type": "TensorType",
    "output_type": "TensorType",
    "out_type": "TensorType",
    "idx_out_type": "TensorType",
    "in_data_type": "TensorType",
    "out_data_type": "TensorType",
    "key_dtype": "TensorType",
    "value_dtype": "TensorType",
}

# Operators whose options are not named after them.
_OPTIONS_OF_OPERATOR = {
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "L2_POOL_2D": "Pool2DOptions",
    "L2_NORMALIZATION": "L2NormOptions",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNNOptions",
    "CONV_3D_TRANSPOSE": "Conv3DOptions",
    "MEAN": "ReducerOptions",
    "SUM": "ReducerOptions",
    "REDUCE_MAX": "ReducerOptions",
    "REDUCE_MIN": "ReducerOptions",
    "REDUCE_PROD": "ReducerOptions",
    "REDUCE_ANY": "ReducerOptions",
    "REDUCE_ALL": "ReducerOptions",
    "RANDOM_UNIFORM": "RandomOptions",
    "RANDOM_STANDARD_NORMAL": "RandomOptions",
    "MULTINOMIAL": "RandomOptions",
}


@dataclass(frozen=True)
class Field:
    slot: int
    kind: Literal["scalar", "vector", "reference"]
    """A reference is a string, a table or a vector of either. In options it is always a string."""
    add: Callable[[Any, Any], None]
    """The generated function that gives the field's value to a builder."""
    code: str = ""
    """The scalar's or the elements' type, as `struct` and numpy spell it."""
    default: Any = None
    enum: Mapping[int, str] | None = None


@cache
def enum_names(enum: str) -> dict[int, str]:
    members = vars(_generated_class(enum))
    return {value: name for name, value in members.items() if not name.startswith("_")}


@cache
def enum_values(enum: str) -> dict[str, int]:
    return {name: value for value, name in enum_names(enum).items()}


@cache
def fields(table: str) -> dict[str, Field]:
    """A table's fields, by the names that the schema gives them."""
    module = importlib.import_module(f"tflite.{table}")
    prefix = f"{table}Add"
    found = {}
    for function, add in vars(module).items():
        if function.startswith(prefix):
            accessor = function.removeprefix(prefix)
            name = re.sub(r"(?<=.)([A-Z])", r"_\1", accessor).lower()
            found[name] = _field(table, name, accessor, add)
    return found


def slots(table: str) -> SimpleNamespace:
    """A table's slot numbers, as attributes."""
    return SimpleNamespace(**{name: field.slot for name, field in fields(table).items()})


@cache
def options_of(operator: str) -> tuple[str, str] | None:
    """The union that holds a builtin operator's options, and their table. None if it has none."""
    wanted = _OPTIONS_OF_OPERATOR.get(operator, operator.replace("_", "") + "Options").lower()
    for union in ("BuiltinOptions", "BuiltinOptions2"):
        for table in enum_values(union):
            if table.lower() == wanted:
                return union, table
    return None


def _generated_class(name: str) -> Any:
    return getattr(importlib.import_module(f"tflite.{name}"), name)


class _Recorder:
    """Takes any one method call, and keeps its name and arguments."""

    call: tuple[str, tuple[Any, ...]]

    def __getattr__(self, method: str) -> Callable[..., int]:
        def record(*arguments: Any) -> int:
            self.call = method, arguments
            return 1

        return record


def _field(table: str, name: str, accessor: str, add: Callable[[Any, Any], None]) -> Field:
    recorder = _Recorder()
    add(recorder, 0)
    method, (slot, _, default) = recorder.call
    code = _STRUCT_CODES.get(method.removeprefix("Prepend").removesuffix("Slot"))
    if code:
        enum = "LSHProjectionType" if table == "LSHProjectionOptions" else _ENUM_OF_FIELD.get(name)
        default = bool(default) if code == "?" else default
        return Field(slot, "scalar", add, code, default, enum_names(enum) if enum else None)
    as_numpy = getattr(_generated_class(table), f"{accessor}AsNumpy", None)
    if as_numpy is None:
        return Field(slot, "reference", add)
    as_numpy(SimpleNamespace(_tab=recorder))
    element_type = recorder.call[1][0]
    return Field(slot, "vector", add, _STRUCT_CODES[element_type.name.capitalize()])
