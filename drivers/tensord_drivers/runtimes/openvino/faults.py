"""What OpenVINO takes without complaint and computes wrongly, in a model of any format: refused, or put right."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_drivers.adapters import SAFE_WEIGHT, adds_products_in_16_bits
from tensord_drivers.runtimes.openvino.reading import dtype, import_openvino
from tensord_shm.errors import RunFailedError, UnsupportedModelError

_WIDE_INTEGERS = ("int64", "uint32", "uint64")
"""OpenVINO computes them as int32."""
_ENLARGING = {
    *("Add", "BitwiseLeftShift", "BitwiseNot", "CumSum", "Einsum", "MatMul", "Power"),
    *("ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum", "SquaredDifference", "Subtract"),
}
"""With Multiply, the operators whose result may not fit an int32 although their operands do."""
_INT32 = np.iinfo(np.int32)


def check_model(model: Any) -> None:
    if any(dtype(port) == "float64" for port in (*model.inputs, *model.outputs)):
        raise UnsupportedModelError("OpenVINO computes float64 wrongly, as float32; use another device")
    # Each set has the operations whose results...
    follow_inputs: set[int] = set()  # depend on the values of the inputs;
    unbounded: set[int] = set()  # are wide integers of any size, unlike shapes and positions;
    may_overflow: set[int] = set()  # are wide integers that may have outgrown int32.
    for node in model.get_ordered_ops():
        kind, identity = node.get_type_name(), node.get_instance_id()
        sources = [value.get_node().get_instance_id() for value in node.input_values()]
        if kind != "Parameter" and (kind == "ShapeOf" or follow_inputs.isdisjoint(sources)):
            continue
        follow_inputs.add(identity)
        if kind == "Tile" and sources[1] in follow_inputs:
            raise UnsupportedModelError(
                "OpenVINO computes Tile wrongly when its repeats depend on an input; use another device"
            )
        is_wide = any(dtype(output) in _WIDE_INTEGERS for output in node.outputs())
        if not may_overflow.isdisjoint(sources) and (kind == "Result" or (kind == "Convert" and not is_wide)):
            raise UnsupportedModelError(
                "OpenVINO computes 64-bit and unsigned 32-bit integers as int32, and so this model wrongly "
                "when they are large; use another device"
            )
        if is_wide:
            converted_from = dtype(node.input(0)) if kind == "Convert" else ""
            if kind == "Parameter" or converted_from == "int32" or not unbounded.isdisjoint(sources):
                unbounded.add(identity)
            if (
                converted_from.startswith("float")
                or (identity in unbounded and _can_enlarge(node))
                or not may_overflow.isdisjoint(sources)
            ):
                may_overflow.add(identity)


def _can_enlarge(node: Any) -> bool:
    if node.get_type_name() == "Multiply":  # Exporters multiply an unused input by 0 to keep it.
        factors = (value.get_node() for value in node.input_values())
        return not any(
            factor.get_type_name() == "Constant" and np.isin(factor.get_data(), (0, 1)).all()
            for factor in factors
        )
    return node.get_type_name() in _ENLARGING


def wide_inputs(inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    return [array for array in inputs if array.dtype.name in _WIDE_INTEGERS and array.size]


def check_fits_int32(array: NDArray[Any]) -> None:
    if int(array.max()) > _INT32.max or int(array.min()) < _INT32.min:
        raise RunFailedError(
            f"OpenVINO computes {array.dtype} as int32, and an input does not fit that; use another device"
        )


def avoid_saturation(model: Any) -> None:
    """On an x86 processor without VNNI, have the CPU multiply by a quantized model's weights as floats.

    OpenVINO's 8-bit kernels there add pairs of products in 16 bits, which saturate. That is enough to change
    the class of a picture.
    """
    nodes = model.get_ops()
    if not adds_products_in_16_bits() or not any(node.get_type_name() == "FakeQuantize" for node in nodes):
        return
    for node in nodes:
        if (
            node.get_type_name() == "Convert"
            and dtype(node.input(0)) == "int8"
            and dtype(node.output(0)) == "float32"
        ):
            source = node.input_value(0).get_node()
            if source.get_type_name() == "Constant":
                weights = source.get_data().astype(np.float32)
                if weights.size > 1 and np.abs(weights).max() > SAFE_WEIGHT:
                    node.output(0).replace(import_openvino().opset13.constant(weights).output(0))
