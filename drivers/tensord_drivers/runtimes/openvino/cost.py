"""The arithmetic and the memory that one run of an OpenVINO model takes."""

import math
from typing import Any

from tensord_drivers.adapters import smallest
from tensord_drivers.model import products
from tensord_drivers.model.liveness import live_bytes
from tensord_drivers.runtimes.openvino.reading import sizes
from tensord_shm.specs import Cost, Shape


def cost(model: Any) -> Cost:
    """A size that only the run decides counts as 1, the dearer branch of an If counts, and a loop counts once.

    What is computed from constants alone costs nothing.
    """
    nbytes: dict[tuple[int, int], int] = {}
    uses, inner_bytes, flops = [], [], 0
    for node in model.get_ordered_ops():
        sources, kind = [_key(value) for value in node.input_values()], node.get_type_name()
        if kind in ("Parameter", "ReadValue") or any(source in nbytes for source in sources):
            bodies = [cost(body) for body in _bodies(node)]
            flops += 2 * _multiply_adds(node, kind) + max((body.flops for body in bodies), default=0)
            inner_bytes.append(max((body.working_bytes for body in bodies), default=0))
            for output in node.outputs():
                is_port = kind in ("Parameter", "Result")
                nbytes[_key(output)] = (
                    0 if is_port else math.prod(_shape(output)) * output.get_element_type().size
                )
            uses.append([*sources, *map(_key, node.outputs())])
    uses.append([_key(result.input_value(0)) for result in model.get_results()])
    peak = max(map(sum, zip(live_bytes(uses, nbytes), [*inner_bytes, 0], strict=True)))
    return Cost(flops=flops, working_bytes=peak)


def _key(output: Any) -> tuple[int, int]:
    return output.get_node().get_instance_id(), output.get_index()


def constant_bytes(model: Any) -> int:
    return sum(node.get_byte_size() for node in model.get_ops() if node.get_type_name() == "Constant")


def _shape(port: Any) -> Shape:
    return smallest(sizes(port) or ())


def _bodies(node: Any) -> list[Any]:
    """The two branches of an If, or the body of a loop."""
    if hasattr(node, "get_then_body"):
        return [node.get_then_body(), node.get_else_body()]
    return [node.get_function()] if hasattr(node, "get_function") else []


def _multiply_adds(node: Any, kind: str) -> int:
    inputs = [_shape(port) for port in node.inputs()]
    output = _shape(node.output(0)) if node.get_output_size() else ()
    first = (
        1 if kind.startswith("Group") else 0
    )  # The weights' axis for groups comes before that for channels.
    match kind:
        case "Convolution" | "GroupConvolution":
            return products.convolution(output, inputs[1][first:])
        case "ConvolutionBackpropData" | "GroupConvolutionBackpropData":
            return products.convolution(inputs[0], inputs[1][first:])
        case "MatMul":
            return products.matrix_product(
                inputs[0], output, transpose_a=node.get_attributes()["transpose_a"]
            )
        case "LSTMSequence":
            return products.recurrence(inputs[0], inputs[4:6])
        case "GRUSequence" | "RNNSequence":
            return products.recurrence(inputs[0], inputs[3:5])
        case "ScaledDotProductAttention":
            return products.attention(inputs[0], inputs[1:2], output)
        case "Einsum":
            return products.einsum(node.get_attributes()["equation"], inputs)
    return 0
