"""Every operation, built through NNRt's calls and held against numpy."""

import ctypes
import itertools
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int32, c_size_t, c_uint32, c_void_p

import numpy as np
import pytest

from tensord_shm.graph.format import deserialize
from tensord_shm.graph.operations import DTYPES, OPERATIONS
from tests.support import nnrt
from tests.support.graph_cases import GENERATORS, trial

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("nnrt")]

NUMBERS = nnrt.constants()
INT32_CHOICES = ("round_mode", "padding_mode", "norm_region")
LEAST_INPUTS = {
    **dict.fromkeys(("CONV2D", "CONV2D_TRANSPOSE", "DEPTHWISE_CONV2D_NATIVE", "SCALE"), 3),
    **dict.fromkeys(("CAST", "CONCAT", "STACK"), 2),
    "RANGE": 1,
}
"""Where NNRt asks for more than a Graph does."""
TYPES_OF_THE_HEADER = {
    ("LAYER_NORM", "begin_norm_axis"): np.int32,
    ("LAYER_NORM", "begin_param_axis"): np.int32,
    ("PAD", "constant_value"): np.int32,
    ("RESIZE_BILINEAR", "coordinate_transform_mode"): np.int32,
    ("TOP_K", "axis"): np.int32,
}
"""Where NNRt's header names another type than its code takes."""


class Indices(ctypes.Structure):
    _fields_ = (("data", POINTER(c_uint32)), ("size", c_uint32))


class Quantization(ctypes.Structure):
    _fields_ = (
        ("count", c_uint32), ("bits", POINTER(c_uint32)), ("scales", POINTER(c_double)), ("zeros", POINTER(c_int32))
    )  # fmt: skip


class Tensor(ctypes.Structure):
    _fields_ = (
        ("dtype", c_int), ("rank", c_uint32), ("shape", POINTER(c_int32)),
        ("quantization", POINTER(Quantization)), ("tag", c_int),
    )  # fmt: skip


def array(kind, values):
    return (kind * len(values))(*values) if len(values) else None


def indices(values):
    return byref(Indices(array(c_uint32, values), len(values)))


def tensor(dtype, shape, q=None, tag=0):
    if q is not None:
        count = len(q.scales)
        lists = array(c_uint32, [8] * count), array(c_double, q.scales), array(c_int32, q.zero_points)
        q = ctypes.pointer(Quantization(count, *lists))
    return byref(Tensor(NUMBERS[str(dtype).upper()], len(shape), array(c_int32, shape), q, tag))


def span(values):
    return c_void_p(values.ctypes.data), c_size_t(values.nbytes)


def attribute_tensor(op, name, value):
    """The value in the data type that NNRt wants."""
    if isinstance(value, str) and "inf" not in value:
        choices = OPERATIONS[op].attributes[name].wanted.split("'")[1::2]
        if value in DTYPES:
            return np.array([NUMBERS[value.upper()]], np.int64)
        wide = name in INT32_CHOICES or op == "DEPTH_TO_SPACE"
        return np.array([choices.index(value)], np.int32 if wide else np.int8)
    if isinstance(value, bool) and op != "ALL" and name != "exclude_outside":
        return np.array([value])
    return np.array(value, np.float32 if isinstance(value, float | str) else np.int64).reshape(-1)


@pytest.fixture(scope="module")
def api(tmp_path_factory, shared_daemon):
    """Calls a function, and asserts that it succeeds."""
    pytest.importorskip("ai_edge_litert")
    library = ctypes.CDLL(nnrt.build(tmp_path_factory, sanitize="").folder / "libneural_network_core.so")
    library.tensord_nnrt_last_error.restype = c_char_p

    def api(name, *arguments):
        function, makes = getattr(library, f"OH_NN{name}"), name.endswith("Construct")
        function.restype = c_void_p if makes else None if name.endswith("Destroy") else c_int
        result = function(*arguments)
        assert bool(result) == makes, library.tensord_nnrt_last_error()
        return c_void_p(result)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORD_RUNTIME_DIR", str(shared_daemon.runtime_dir))
        yield api


def add_case(api, model, form, first, types):
    """Adds a graph's tensors from the index `first` on, and its operation. Returns the next free index."""
    (operation,) = form.operations
    for index, each in enumerate(form.tensors, first):
        api("Model_AddTensor", model, tensor(each.dtype, each.shape, each.quantization))
        if each.data is not None:
            api("Model_SetTensorData", model, index, bytes(each.data), c_size_t(len(each.data)))
    start = end = first + len(form.tensors)
    for name, value in operation.attributes.items():
        if (values := attribute_tensor(operation.op, name, value)).size:
            values = values.astype(types.get((operation.op, name), values.dtype))
            tag = NUMBERS[f"{operation.op}_{name.upper()}"]
            api("Model_AddTensor", model, tensor(values.dtype, values.shape, tag=tag))
            api("Model_SetTensorData", model, end, *span(values))
            end += 1
    operands = (indices([first + i for i in each]) for each in (operation.inputs, operation.outputs))
    api("Model_AddOperation", model, NUMBERS[f"OPS_{operation.op}"], indices(range(start, end)), *operands)
    return end


def check_together(api, pairs, types=()):
    """The cases go side by side into one model, since each build starts a process in the daemon."""
    model, first, inputs, outputs = api("Model_Construct"), 0, [], []
    for form, _ in pairs:
        inputs += [first + index for index in form.inputs]
        outputs += [first + index for index in form.outputs]
        first = add_case(api, model, form, first, dict(types))
    api("Model_SpecifyInputsAndOutputs", model, indices(inputs), indices(outputs))
    api("Model_Finish", model)
    compilation = api("Compilation_Construct", model)
    api("Compilation_Build", compilation)
    executor = api("Executor_Construct", compilation)
    for index, feed in enumerate(feed.copy(order="C") for _, case in pairs for feed in case.feeds):
        api("Executor_SetInput", executor, index, tensor(feed.dtype, feed.shape), *span(feed))
    results = [
        [np.empty(x.shape, form.tensors[i].dtype) for i, x in zip(form.outputs, case.expected, strict=True)]
        for form, case in pairs
    ]
    for index, result in enumerate(itertools.chain(*results)):
        api("Executor_SetOutput", executor, index, *span(result))
    api("Executor_Run", executor)
    for kind, handle in [("Executor", executor), ("Compilation", compilation), ("Model", model)]:
        api(f"{kind}_Destroy", byref(handle))
    for (_, case), result in zip(pairs, results, strict=True):
        case.check(result)


def cases(op, reals):
    for seed in range(40):
        case = trial(op, seed, reals)
        form = deserialize(memoryview(case.graph._serialize()))[0]
        (operation,) = form.operations
        if len(operation.inputs) >= LEAST_INPUTS.get(op, 0) and all(x.size for x in case.expected):
            yield form, case


def few_cases(op):
    """As few as it takes to use each attribute that the first dozen use."""
    first, *others = itertools.islice(cases(op, "float32"), 12)
    used = set(first[0].operations[0].attributes)
    yield first
    for form, case in others:
        if form.operations[0].attributes.keys() - used:
            used |= form.operations[0].attributes.keys()
            yield form, case


@pytest.mark.parametrize("part", range(3))
def test_each_operation_matches_numpy(api, part):
    check_together(api, [pair for op in sorted(GENERATORS)[part::3] for pair in few_cases(op)])


def test_attributes_may_have_the_types_and_lengths_of_nnrts_header(api):
    def first_with(op, tag, wanted):
        return next(
            pair for pair in cases(op, "float32") if wanted(pair[0].operations[0].attributes.get(tag))
        )

    pairs = [first_with(op, tag, bool) for op, tag in TYPES_OF_THE_HEADER]
    pairs.append(first_with("UNSQUEEZE", "axis", lambda axes: len(axes) > 1))
    check_together(api, pairs, TYPES_OF_THE_HEADER)


def test_per_channel_scales_find_their_axis(api):
    def is_per_channel(pair):
        return any(each.quantization and each.quantization.axis is not None for each in pair[0].tensors)

    ops = ["CONV2D", "CONV2D_TRANSPOSE", "DEPTHWISE_CONV2D_NATIVE", "FULL_CONNECTION", "MATMUL"]
    pairs = [pair for op in ops for pair in itertools.islice(filter(is_per_channel, cases(op, "int8")), 4)]
    assert {form.operations[0].op for form, _ in pairs} == set(ops)
    check_together(api, pairs)
