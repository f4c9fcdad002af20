"""What we need of TFLite's schema.

The tables that give a file its structure are declared here, so that `flatbuffer` can read them with every
access checked. Operators' options are many and small, and go through the `tflite` package's generated code.
"""

import re
from enum import IntEnum
from functools import cache
from typing import Any

import tflite

IDENTIFIER = b"TFL3"
VERSION = 3
CUSTOM_PREFIX = "CUSTOM:"
RAW_OPTIONS = "custom_options"
"""The only option of a custom operator whose options are not a flat FlexBuffer map: their bytes."""


def _slots(table: str, fields: str) -> Any:
    return IntEnum(table, fields, start=0)


MODEL = _slots(
    "Model",
    "version operator_codes subgraphs description buffers metadata_buffer metadata signature_defs "
    "external_buffer_groups",
)
OPERATOR_CODE = _slots("OperatorCode", "deprecated_builtin_code custom_code version builtin_code")
BUFFER = _slots("Buffer", "data offset size")
SUBGRAPH = _slots("SubGraph", "tensors inputs outputs operators")
TENSOR = _slots("Tensor", "shape type buffer name quantization is_variable sparsity shape_signature")
QUANTIZATION = _slots(
    "QuantizationParameters", "min max scale zero_point details_type details quantized_dimension"
)
OPERATOR = _slots(
    "Operator",
    "opcode_index inputs outputs builtin_options_type builtin_options custom_options custom_options_format "
    "mutating_variable_inputs intermediates large_custom_options_offset large_custom_options_size "
    "builtin_options2_type builtin_options2",
)
SIGNATURE = _slots("SignatureDef", "inputs outputs signature_key deprecated_tag subgraph_index")
TENSOR_MAP = _slots("TensorMap", "name tensor_index")
METADATA = _slots("Metadata", "name buffer")

ENUM_OF_OPTION = {
    "padding": "Padding",
    "fused_activation_function": "ActivationFunctionType",
    "mode": "MirrorPadMode",
    **dict.fromkeys(("quantized_bias_type", "output_type", "out_type"), "TensorType"),
}
"""The options that are given by name. Generated code does not say which integers are enums."""

_OPTIONS_OF_OPERATOR = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), "Pool2DOptions"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), "ReducerOptions"),
    **dict.fromkeys(("REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL"), "ReducerOptions"),
    **dict.fromkeys(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"), "RandomOptions"),
    "L2_NORMALIZATION": "L2NormOptions",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNNOptions",
    "CONV_3D_TRANSPOSE": "Conv3DOptions",
}
"""For the operators whose options are not named after them."""


@cache
def enum_values(enum: str) -> dict[str, int]:
    return {name: value for name, value in vars(getattr(tflite, enum)).items() if not name.startswith("_")}


@cache
def enum_names(enum: str) -> dict[int, str]:
    return {value: name for name, value in enum_values(enum).items()}


@cache
def fields(table: str) -> dict[str, str]:
    """From the schema's name for each field of a table to generated code's, as from stride_w to StrideW."""
    names = [name for name in vars(getattr(tflite, table)) if hasattr(tflite, f"{table}Add{name}")]
    return {re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower(): name for name in names}


@cache
def options_of(operator: str) -> tuple[str, str, int] | None:
    """For a builtin that has options: the Operator's field that holds them, their table, and its number."""
    wanted = _OPTIONS_OF_OPERATOR.get(operator, operator.replace("_", "") + "Options").lower()
    for field, union in (("builtin_options", "BuiltinOptions"), ("builtin_options2", "BuiltinOptions2")):
        for table, number in enum_values(union).items():
            if table.lower() == wanted:
                return field, table, number
    return None
