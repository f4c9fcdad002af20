"""Damaged models: with bytes changed blindly, or with one part of a well-formed file made absurd."""

import math

import msgspec
import numpy as np

from tensord_drivers.formats.tflite.operators import OPERATORS
from tensord_drivers.model.operators import Opaque
from tensord_drivers.runtimes.native.planner import Planner
from tensord_shm.errors import InvalidModelError, UnsupportedModelError
from tensord_shm.specs import ITEM_SIZES
from tests.support.engine.case import floats_allowed
from tests.support.engine.makers import MAKERS, make_case

_NUMBERS = (0, 1, 2, 3, 5, -1, -2, 64, 4096, 4097, 65536, 2**31 - 1, -(2**31))
_REALS = (1e-44, 1e-38, 1e-12, 1e-3, 1.0, 300.0, 1e12, 3e38)
_QUICK_BYTES, _QUICK_MACS = 16 << 20, 1 << 27


def _resize(case, tensor):
    shape = list(tensor.shape)
    if shape and case.pick(True, True, False):
        shape[case.between(0, len(shape) - 1)] = case.pick(0, 1, 2, 3, 5, 64, 4097, 2**31 - 1)
    else:
        shape = case.pick(shape[1:], [*shape, 1], [], shape[::-1])
    _fill(tensor, tensor.dtype, tuple(shape))


def _fill(tensor, dtype, shape):
    nbytes = math.prod(shape) * ITEM_SIZES[dtype]
    if tensor.data is None or nbytes < 1 << 20:
        tensor.dtype, tensor.shape = dtype, shape
        tensor.data = tensor.data and np.resize(np.frombuffer(tensor.data, np.uint8), nbytes or 8).tobytes()


def _requantize(case, tensor):
    if old := tensor.quantization:
        change = case.pick({"scales": _REALS}, {"zero_points": _NUMBERS})
        change = {name: [case.pick(*values)] * len(old.scales) for name, values in change.items()}
        tensor.quantization = case.pick(None, *[msgspec.structs.replace(old, **change)] * 4)


def _rewrite(case, tensor):
    if tensor.data and tensor.dtype in ("int32", "int64"):
        numbers = np.frombuffer(tensor.data, tensor.dtype).copy()
        numbers[case.between(0, len(numbers) - 1)] = case.pick(*_NUMBERS)
        tensor.data = numbers.tobytes()


def _reconfigure(case, operation):
    name = case.pick(*operation.operator.options, None)
    value = operation.operator.options.get(name)
    if isinstance(value, float):
        operation.operator.options[name] = case.pick(*_REALS, 0.0, -1.0, math.inf, math.nan)
    elif isinstance(value, int) and not isinstance(value, bool):
        operation.operator.options[name] = case.pick(*_NUMBERS)
    else:
        operation.operator = Opaque(case.pick(operation.operator.name, *OPERATORS))


def _rewire(case, operation):
    side = case.pick("inputs", "inputs", "outputs")
    indices = list(getattr(operation, side))
    other = case.between(-(side == "inputs"), len(case.graph.tensors) - 1)
    at = case.between(0, len(indices))
    indices[at : at + 1] = case.pick([other], [other], [])
    setattr(operation, side, tuple(indices))


def _retype(case, tensor):
    _fill(tensor, case.pick(*ITEM_SIZES), tensor.shape)


def mutated_graph(seed):
    case = make_case(list(MAKERS)[seed % len(MAKERS)], seed)
    for _ in range(case.pick(1, 1, 2, 3)):
        change = case.pick(
            _resize, _requantize, _rewrite, _rewrite, _retype, _reconfigure, _reconfigure, _rewire
        )
        change(
            case,
            case.pick(*case.graph.operations if change in (_reconfigure, _rewire) else case.graph.tensors),
        )
    return case.model


def mutated_bytes(model, seed):
    rng = np.random.default_rng(seed)
    data = np.frombuffer(model, np.uint8).copy()
    # Small numbers in aligned words are the file's structure; the rest is mostly weights and names.
    words = data[: len(data) // 4 * 4].view(np.int32)
    for at in rng.choice(np.flatnonzero(np.abs(words) < 4096), rng.integers(1, 3)):
        words[at] = rng.choice([*_NUMBERS, *(int(words[at]) ^ bit for bit in (1, 2, 4))])
    data[rng.integers(len(data), size=rng.integers(3))] = rng.integers(256)
    return data.tobytes()


def plan_or_refusal(model, instruction_set, threads=1):
    """A plan, or None if the model is refused in the documented way."""
    try:
        with floats_allowed():
            planner = Planner(memoryview(model), instruction_set, threads)
        planner.check()
    except (InvalidModelError, UnsupportedModelError):
        return None
    return planner.attempt(min(planner.subgraphs)).plan


def is_quick(plan):
    return (
        sum(buffer.nbytes for buffer in plan.buffers) + plan.scratch_bytes < _QUICK_BYTES
        and plan.multiply_adds(plan.steps) < _QUICK_MACS
    )
