"""The little that the driver reads from an .mnn file itself, since MNN's Python package does not tell it."""

from dataclasses import dataclass

from tensord_drivers.formats.tflite.flatbuffer import Flatbuffer, Table
from tensord_drivers.runtimes.mnn.operators import NAMES
from tensord_shm.errors import InvalidModelError, UnsupportedModelError
from tensord_shm.specs import DYNAMIC, Shape

# Slots of the tables in MNN's schema.
_NET_OPERATIONS, _NET_OUTPUT_NAMES, _NET_TENSOR_NAMES, _NET_SUBGRAPHS = 3, 4, 7, 10
_SUBGRAPH_OPERATIONS = 4
_OP_INPUTS, _OP_PARAMETER_KIND, _OP_PARAMETER, _OP_NAME, _OP_OUTPUTS, _OP_TYPE = range(6)
_OP_EXTERNAL_PATH = 7
_INPUT_SIZES, _CLASSES_PER_DETECTION = 0, 1
_EXTERNAL_DATA = {7: 9, 9: 6, 58: 3, 80: 3, 88: 5, 95: 6}
"""For each kind of parameter that can lie in the .weight file, the slot that says where."""


@dataclass(frozen=True)
class Net:
    inputs: dict[str, Shape]
    outputs: list[str]
    """In the order of the model that was converted. A file need not list them."""
    operations: list[str]
    has_external_weights: bool
    detections: list[tuple[str, ...]]
    """The boxes, classes, scores and count of each detection post-process, which writes only `count` rows."""


def looks_like_mnn(data: memoryview) -> bool:
    """The format has no identifier, so this looks for a flatbuffer with operations and tensor names."""
    try:
        root = Flatbuffer(data).root()
    except InvalidModelError:
        return False
    return bytes(data[4:8]) != b"TFL3" and root.has(_NET_OPERATIONS) and root.has(_NET_TENSOR_NAMES)


def read_net(data: memoryview) -> Net:
    try:
        root = Flatbuffer(data).root()
        main = root.tables(_NET_OPERATIONS)
        nested = [op for graph in root.tables(_NET_SUBGRAPHS) for op in graph.tables(_SUBGRAPH_OPERATIONS)]
        if any(op.has(_OP_EXTERNAL_PATH) for op in main + nested):
            raise UnsupportedModelError(
                "an operation of the model names a file to open; convert the model again"
            )
        return Net(
            inputs=dict(_input(op) for op in main if _type(op) == "Input"),
            outputs=root.strings(_NET_OUTPUT_NAMES),
            operations=[kind for op in main + nested if (kind := _type(op)) not in ("Input", "Const")],
            has_external_weights=any(map(_is_external, main + nested)),
            detections=_detections(main, root.strings(_NET_TENSOR_NAMES)),
        )
    except InvalidModelError as error:
        raise InvalidModelError(f"the MNN file is truncated or damaged: {error}") from error


def _detections(operations: list[Table], names: list[str]) -> list[tuple[str, ...]]:
    steps = [op for op in operations if _type(op) == "DetectionPostProcess"]
    if any(
        (table := op.table(_OP_PARAMETER)) and table.scalar(_CLASSES_PER_DETECTION, "i") > 1 for op in steps
    ):
        raise UnsupportedModelError(
            "MNN leaves gaps in a DetectionPostProcess with several classes a box; use litert"
        )
    found = [op.vector(_OP_OUTPUTS, "I") for op in steps]
    if any(len(outputs) != 4 or max(outputs) >= len(names) for outputs in found):
        raise InvalidModelError("a DetectionPostProcess does not have four outputs")
    padded = {index for outputs in found for index in outputs[:-1]}
    if padded and any(padded.intersection(op.vector(_OP_INPUTS, "I")) for op in operations):
        raise UnsupportedModelError(
            "MNN leaves rows of a DetectionPostProcess undefined, and this model computes on them; use litert"
        )
    return [tuple(names[index] for index in outputs) for outputs in found]


def _type(op: Table) -> str:
    code = op.scalar(_OP_TYPE, "i")
    return NAMES.get(code, f"OpType_{code}")


def _input(op: Table) -> tuple[str, Shape]:
    parameter = op.table(_OP_PARAMETER)
    sizes = parameter.vector(_INPUT_SIZES, "i") if parameter else ()
    return op.string(_OP_NAME), tuple(size if size > 0 else DYNAMIC for size in sizes)


def _is_external(op: Table) -> bool:
    slot = _EXTERNAL_DATA.get(op.scalar(_OP_PARAMETER_KIND, "B"))
    parameter = op.table(_OP_PARAMETER)
    return slot is not None and parameter is not None and bool(parameter.vector(slot, "q"))
