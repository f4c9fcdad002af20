import numpy as np
import pytest

from tensord_drivers.model import operators as ops
from tensord_drivers.model.description import EntryPoint
from tensord_drivers.model.ports import ROOMY, default_shapes, signature_of
from tensord_drivers.model.shapes import infer
from tensord_shm.specs import same_ports
from tests.support.descriptions import Described
from tests.support.drivers import compile_model, open_driver
from tests.support.needs import corpus, corpus_names


def output_shape(d, output):
    graph = d.graph
    graph.outputs, inputs = (output,), default_shapes(graph)
    entry = EntryPoint("", 0, tuple(map(str, graph.inputs)), ("y",))
    return (
        signature_of(graph, entry, inputs, [infer(graph, inputs).shapes[output]], zero_copy=True)
        .outputs[0]
        .shape
    )


@pytest.mark.parametrize("claim", [(1, 3), (-1, -1), (1, -1), ()])
def test_dynamic_sizes_are_inferred_whatever_the_file_claims(claim):
    d = Described()
    assert output_shape(d, d.apply(ops.Unary("ABS"), d.input((-1, 3)), shape=claim)) == (-1, 3)


def test_unknown_sizes_that_cancel_out_leave_a_fixed_one():
    d = Described()
    x = d.input((-1, 4, 4))
    batch = d.apply(ops.Slice(), d.apply(ops.ShapeOf(), x, dtype="int32"), d.constant([0]), d.constant([1]))
    wanted = d.apply(ops.Concatenate(), batch, d.constant([-1]))
    assert output_shape(d, d.apply(ops.Reshape(), x, wanted, shape=(1, 16))) == (-1, 16)


def test_a_size_that_an_inputs_value_decides_is_dynamic():
    d = Described()
    sizes = d.input((2,), "int32")
    y = d.apply(ops.Resize("NEAREST"), d.input((1, 4, 4, 3)), sizes, shape=(1, 8, 8, 3))
    assert output_shape(d, y) == (1, -1, -1, 3)


def test_nothing_is_promised_of_what_an_unknown_operator_gives():
    d = Described()
    assert output_shape(d, d.apply(ops.Opaque("Mine"), d.input((2, 3)), shape=(2, 3))) == (-1, -1)


def test_dynamic_sizes_start_larger_where_the_windows_need_it():
    d = Described()
    d.apply(ops.Convolution(), d.input((1, -1, -1, 1)), d.constant(np.ones((1, 3, 3, 1)), "float32"))
    assert default_shapes(d.graph) == ((1, ROOMY, ROOMY, 1),)


@pytest.mark.parametrize(
    "name", corpus_names("tflite/m[lu]*_int8.tflite") + corpus_names("tflite/*seanet*.tflite")
)
def test_a_file_has_the_same_ports_on_native_and_on_litert(name):
    programs = [compile_model(open_driver(device), corpus(name)) for device in ("native", "litert")]
    assert same_ports(*(program.signatures for program in programs))
