"""The arithmetic and the memory that one run of an OpenVINO model takes."""

import math
from typing import Any

from tensord_drivers.adapters import smallest
from tensord_drivers.model.liveness import live_bytes
from tensord_drivers.runtimes.openvino.reading import sizes
from tensord_shm.specs import Cost, Shape


def cost(model: Any) -> Cost:
    """A size that only the run decides counts as 1. What is computed from constants alone costs nothing."""
    nbytes: dict[tuple[int, int], int] = {}
    uses, multiply_adds = [], 0
    for node in model.get_ordered_ops():
        sources, kind = [_key(value) for value in node.input_values()], node.get_type_name()
        if kind in ("Parameter", "ReadValue") or any(source in nbytes for source in sources):
            multiply_adds += _multiply_adds(node, kind)
            for output in node.outputs():
                is_port = kind in ("Parameter", "Result")
                nbytes[_key(output)] = (
                    0 if is_port else math.prod(_shape(output)) * output.get_element_type().size
                )
            uses.append([*sources, *map(_key, node.outputs())])
    uses.append([_key(result.input_value(0)) for result in model.get_results()])
    return Cost(flops=2 * multiply_adds, working_bytes=max(live_bytes(uses, nbytes), default=0))


def _key(output: Any) -> tuple[int, int]:
    return output.get_node().get_instance_id(), output.get_index()


def constant_bytes(model: Any) -> int:
    return sum(node.get_byte_size() for node in model.get_ops() if node.get_type_name() == "Constant")


def _shape(port: Any) -> Shape:
    return smallest(sizes(port) or ())


def _multiply_adds(node: Any, kind: str) -> int:
    def elements(index: int, axes: slice = slice(None)) -> int:
        return math.prod(_shape(node.input(index))[axes])

    outputs = math.prod(_shape(node.output(0))) if node.get_output_size() else 0
    match kind:
        case "Convolution":
            return outputs * elements(1, slice(1, None))
        case "GroupConvolution":
            return outputs * elements(1, slice(2, None))
        case "ConvolutionBackpropData":
            return elements(0) * elements(1, slice(1, None))
        case "GroupConvolutionBackpropData":
            return elements(0) * elements(1, slice(2, None))
        case "MatMul":
            transposed = node.get_attributes()["transpose_a"]
            return outputs * elements(0, slice(-2, -1) if transposed else slice(-1, None))
        case "LSTMSequence":
            return elements(0, slice(2)) * (elements(4) + elements(5))
        case "GRUSequence" | "RNNSequence":
            return elements(0, slice(2)) * (elements(3) + elements(4))
        case "ScaledDotProductAttention":
            return (elements(0) + outputs) * elements(1, slice(-2, -1))
    return 0
