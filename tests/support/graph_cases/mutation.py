"""Valid serialised graphs with something changed, which is mostly for the worse."""

import json
import struct

from tensord_shm.graph.operations import DTYPES, OPERATIONS
from tests.support.graph_cases import GENERATORS, trial
from tests.support.graph_cases.draw import Draw

NUMBERS = [-(2**31), -3, -1, 0, 1, 2, 3, 5, 2**31 - 1]


def parts(serialized):
    """The description and the constants, as docs/reference/graphs.md lays them out."""
    _, _, length = struct.unpack_from("<8sII", serialized)
    return json.loads(serialized[16 : 16 + length]), bytearray(serialized[16 + length :])


def joined(description, constants=b"", version=1):
    text = json.dumps(description).encode()
    return memoryview(struct.pack("<8sII", b"TNSDGRPH", version, len(text)) + text + bytes(constants))


def mutant(seed):
    draw = Draw(seed)
    reals = draw.choice(["float32", "float32", "int8", "uint8", "int16"])
    case = trial(draw.choice(sorted(GENERATORS)), seed, reals, dynamic=draw.flag())
    description, constants = parts(case.graph._serialize())
    for index in description["outputs"]:
        description["tensors"][index]["shape"] = [-1] * len(description["tensors"][index]["shape"])
    for _ in range(draw.integer(1, 2)):
        _mutate(draw, description, constants)
    return joined(description, constants)


def _mutate(draw, description, constants):
    (operation,), tensor = description["operations"], draw.choice(description["tensors"])
    kind, tags = draw.integer(0, 7), OPERATIONS[operation["op"]].attributes
    if kind == 0:
        operation["op"], operation["attributes"] = draw.choice(sorted(OPERATIONS)), {}
    elif kind == 1:
        operation["inputs"] = [draw.choice(operation["inputs"] or [0]) for _ in operation["inputs"]]
    elif kind == 2:
        tensor["dtype"] = draw.choice(DTYPES)
    elif kind == 3:
        tensor.pop("default_shape", None)
        tensor["shape"] = [
            draw.choice([size, size, -1, 1, 3]) for size in draw.choice([tensor["shape"], draw.shape(0)])
        ]
    elif kind == 4:
        scale = draw.choice([1e-30, 1e-6, 1.0, 1e4, 1e30])
        quantization = {
            "scales": [scale],
            "zero_points": [draw.integer(0, 1)],
            "num_bits": draw.choice([4, 8]),
        }
        tensor["quantization"] = draw.choice([None, quantization, quantization])
    elif kind == 5 and tensor["dtype"] == "int32" and "data" in tensor:
        position = tensor["data"]["offset"] + 4 * draw.integer(0, max(tensor["data"]["length"] // 4 - 1, 0))
        constants[position : position + 4] = struct.pack("<i", draw.choice(NUMBERS))
    elif tags:
        values = [draw.choice(NUMBERS) for _ in range(draw.choice([0, 1, 1, 1, 2, 4]))]
        operation.setdefault("attributes", {})[draw.choice(tags)] = values
