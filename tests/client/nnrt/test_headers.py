"""The headers, against NNRt's published numbers and layouts."""

import pytest

from tensord_shm.graph.operations import DTYPES, OPERATIONS
from tests.support import nnrt
from tests.support.c_library import WARNINGS, call
from tests.support.needs import program

FACTS = """
#include <neural_network_runtime/{header}.h>
#include <neural_network_runtime/neural_network_runtime_type.h>
#include <assert.h>
#define POINTER sizeof(void *)
static_assert(sizeof(OH_NN_FuseType) == 1 && OH_NN_FUSED_RELU6 == 2, "");
static_assert(OH_NN_UNAVALIDABLE_DEVICE == 7 && OH_NN_UNAVAILABLE_DEVICE == 14, "");
static_assert(OH_NN_OPS_GELU == 56 && OH_NN_OPS_GATHER_ND == 108 && OH_NN_REDUCE_L2_COEFF == 162, "");
static_assert(offsetof(OH_NN_UInt32Array, size) == POINTER && offsetof(OH_NN_Memory, length) == POINTER, "");
static_assert(offsetof(OH_NN_QuantParam, numBits) == POINTER && offsetof(OH_NN_QuantParam, scale) == 2 * POINTER, "");
static_assert(offsetof(OH_NN_Tensor, dimensions) == 8 && offsetof(OH_NN_Tensor, type) == 8 + 2 * POINTER, "");
"""


@pytest.mark.parametrize("header", ["neural_network_runtime", "neural_network_core", "tensord_nnrt"])
@pytest.mark.parametrize(("compiler", "language"), [("cc", "c"), ("c++", "c++")])
def test_a_header_stands_alone_and_has_nnrts_layouts(compiler, language, header):
    flags = [f"-x{language}", f"-std={language}11", "-pedantic", *WARNINGS, f"-I{nnrt.INCLUDE}"]
    assert call(program(compiler), *flags, "-fsyntax-only", "-", input=FACTS.format(header=header)) == ""


def test_there_are_75_functions():
    assert len({function.name for function in nnrt.declared_functions()}) == 75


def test_the_headers_and_the_daemon_know_the_same_operations_and_attributes():
    constants = nnrt.constants()
    operations = {name.removeprefix("OPS_"): n for name, n in constants.items() if name.startswith("OPS_")}
    assert operations.keys() == OPERATIONS.keys()
    assert sorted(operations.values()) == list(range(1, 109))
    tags = [constants[f"{op}_{tag.upper()}"] for op, kind in OPERATIONS.items() for tag in kind.attributes]
    assert sorted(tags) == list(range(1, 163))
    assert [constants[dtype.upper()] for dtype in DTYPES] == list(range(1, 13))
