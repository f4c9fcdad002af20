"""Quantized graphs: biases, bit counts, channels, and equal bytes from our kernels and LiteRT's reference."""

import numpy as np
import pytest

from tensord_drivers.formats.tflite.reader import read_model
from tensord_shm.errors import InvalidModelError
from tensord_shm.specs import QuantParams
from tests.support.drivers import assert_same, compile_model, open_driver, run_once
from tests.support.engine.case import floats_allowed
from tests.support.graphs import Sketch, covering, lowered, quantized_network, run_tflite, symmetric


def operators(content):
    return [operation.origin.kind for operation in read_model(memoryview(content)).subgraphs[0].operations]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("seed", range(5))
def test_native_and_the_reference_kernels_give_the_same_bytes(dtype, seed):
    graph, image = quantized_network(dtype, seed)
    content = lowered(graph)
    expected = run_tflite(content, [image], reference=True)
    assert len(np.unique(expected[0])) > 20
    assert_same(run_once(compile_model(open_driver("native"), content), image), expected)


@pytest.mark.parametrize("bias_kind", ["plain", "quantized", "other scale", "float", "input"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("weights_kind", ["per channel", "int8", "uint8"])
def test_each_kind_of_bias_and_weights_means_the_same(bias_kind, dtype, weights_kind):
    rng = np.random.default_rng(0)
    x, weights, bias = rng.uniform(-1, 2, (4, 6)), rng.uniform(-1, 2, (5, 6)), rng.uniform(-9, 9, 5)
    qx = covering(x, dtype)
    qw = symmetric(weights, 0) if weights_kind == "per channel" else covering(weights, weights_kind)
    factor = 7 if bias_kind == "other scale" else 1
    qb = QuantParams(np.multiply(qw.scales, qx.scales[0] * factor), [0] * len(qw.scales), 32, qw.axis)
    expected = qx.dequantize(qx.quantize(x)) @ qw.dequantize(qw.quantize(weights)).T + qb.dequantize(
        qb.quantize(bias)
    )
    qy = covering(expected, dtype)

    sketch, feeds = Sketch(), [qx.quantize(x)]
    inputs = [
        sketch.input(x.shape, dtype, quantization=qx),
        sketch.constant(qw.quantize(weights), quantization=qw),
    ]
    if bias_kind == "input":
        inputs.append(sketch.input([5], "int32"))
        feeds.append(qb.quantize(bias))
    elif bias_kind == "float":
        inputs.append(sketch.constant(bias, "float32"))
    else:
        inputs.append(sketch.constant(qb.quantize(bias), quantization=None if bias_kind == "plain" else qb))
    content = lowered(sketch.finish(sketch.op("FULL_CONNECTION", inputs, [4, 5], dtype, quantization=qy)))

    np.testing.assert_allclose(qy.dequantize(run_tflite(content, feeds)[0]), expected, 0, 1.01 * qy.scales[0])
    has_integer_kernel = bias_kind != "input" and (dtype != "int16" or weights_kind == "per channel")
    assert ("DEQUANTIZE" not in operators(content)) == has_integer_kernel


@pytest.mark.parametrize(
    ("dtype", "q"),
    [
        ("int8", QuantParams([0.25], [1], num_bits=4)),
        ("uint8", QuantParams([0.25], [5], num_bits=5, signed=False)),
        ("int16", QuantParams([0.01], [0], num_bits=10)),
        ("int16", QuantParams([0.001], [77], num_bits=16)),
        ("int32", QuantParams([0.0001], [-5], num_bits=32)),
        ("int8", QuantParams([0.5, 0.1, 0.02], [0, 3, -9], axis=1)),
        ("int8", QuantParams([0.5, 0.1], [0, 3], num_bits=6, axis=0)),
    ],
)
@pytest.mark.parametrize("reference", [True, False])
def test_a_cast_keeps_to_the_bit_count_and_the_channels(dtype, q, reference):
    x = np.random.default_rng(1).uniform(-9, 9, (2, 3, 8)).astype(np.float32)
    axis = {} if q.axis is None else {"axis": q.axis}
    sketch = Sketch()
    stored = sketch.op(
        "QUANT_DTYPE_CAST", [sketch.input(x.shape)], x.shape, dtype, quantization=q, dst_t=dtype, **axis
    )
    restored = sketch.op("QUANT_DTYPE_CAST", [stored], x.shape, src_t=dtype, dst_t="float32", **axis)
    integers, reals = run_tflite(lowered(sketch.finish(stored, restored)), [x], reference=reference)
    np.testing.assert_array_equal(integers, q.quantize(x))
    np.testing.assert_allclose(reals, q.dequantize(integers), 1e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("reference", [True, False])
def test_an_infinite_result_saturates(dtype, reference):
    sketch, limits = Sketch(), np.iinfo(dtype)
    q = QuantParams([0.01], [0], limits.bits)
    graph = sketch.finish(
        sketch.op("RECIPROCAL", [sketch.input([2], dtype, quantization=q)], [2], dtype, quantization=q)
    )
    (result,) = run_tflite(lowered(graph), [np.array([0, 100], dtype)], reference=reference)
    assert result.tolist() == [limits.max, 100]


def on_every_kind_of_kernel(content, x):
    """The first output from LiteRT's reference kernels, from its fast ones, and from ours."""
    on_litert = [run_tflite(content, [x], reference=reference) for reference in (True, False)]
    return [
        outputs[0] for outputs in (*on_litert, run_once(compile_model(open_driver("native"), content), x))
    ]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("op", ["QUANT_DTYPE_CAST", "CONCAT"])
def test_a_huge_float_saturates(op, dtype):
    x = np.tile(np.float32([1e8, -1e8, 3e38, -3e38, np.inf, -np.inf, 1]), 9)
    sketch, limits = Sketch(), np.iinfo(dtype)
    result = sketch.op(op, [sketch.input(x.shape)], x.shape, dtype, quantization=QuantParams([0.01], [0]))
    for stored in on_every_kind_of_kernel(lowered(sketch.finish(result)), x):
        assert stored.tolist() == ([limits.max, limits.min] * 3 + [100]) * 9


@pytest.mark.parametrize("source", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("exponent", [6, 7, 8, 13, 17, 21, 25, 40])
def test_a_cast_to_a_far_finer_scale_saturates(source, dtype, exponent):
    limits, ratio = np.iinfo(dtype), 2**exponent
    x = np.tile(np.array([np.iinfo(source).min, 0, 1, np.iinfo(source).max], source), 9)
    sketch = Sketch()
    coarse = sketch.input(x.shape, source, quantization=QuantParams([ratio], [0]))
    fine = sketch.op("QUANT_DTYPE_CAST", [coarse], x.shape, dtype, quantization=QuantParams([1], [0]))
    for stored in on_every_kind_of_kernel(lowered(sketch.finish(fine)), x):
        np.testing.assert_array_equal(stored, np.clip(x.astype(np.int64) * ratio, limits.min, limits.max))


def test_native_does_not_skip_a_bound_that_matters():
    sketch = Sketch()
    bounded = sketch.op("CLIP", [sketch.input([2])], [2], min=-1, max=1)
    result = sketch.op("QUANT_DTYPE_CAST", [bounded], [2], "int8", quantization=QuantParams([0.1], [0]))
    with floats_allowed():
        program = compile_model(open_driver("native"), lowered(sketch.finish(result)))
    assert run_once(program, np.float32([-5, 5]))[0].tolist() == [-10, 10]


@pytest.mark.parametrize("dtype", ["int16", "int32"])
def test_the_default_bit_count_leaves_a_wide_tensor_its_whole_range(dtype):
    sketch, q = Sketch(), QuantParams([0.01], [0])
    offset = sketch.constant([1000, 1000], dtype, quantization=q)
    total = sketch.op("ADD", [sketch.input([2]), offset], [2], dtype, quantization=q)
    assert run_tflite(lowered(sketch.finish(total)), [np.float32([200, -200])])[0].tolist() == [21000, -19000]


@pytest.mark.parametrize(
    ("dtype", "side", "declared", "attributes"),
    [
        ("int16", 300, 300, {"kernel_size": 300}),
        ("uint8", 3000, 3000, {"global_": True}),
        ("uint8", 3000, -1, {"global_": True}),
    ],
)
def test_an_average_of_more_than_32_bits_can_sum_is_right(dtype, side, declared, attributes):
    sketch, limits = Sketch(), np.iinfo(dtype)
    q, image = QuantParams([1], [0], limits.bits), np.full((1, side, side, 1), limits.max, dtype)
    x = sketch.input([1, declared, declared, 1], dtype, quantization=q)
    graph = sketch.finish(sketch.op("AVG_POOL", [x], [1, 1, 1, 1], dtype, quantization=q, **attributes))
    # So long a sum is not exact in float32 either.
    assert run_tflite(lowered(graph), [image], reference=False)[0].item() == pytest.approx(limits.max, 0.01)


def test_a_cast_of_a_quantized_tensor_gives_its_stored_integers():
    sketch = Sketch()
    graph = sketch.finish(
        sketch.op("CAST", [sketch.input([2], "int8", quantization=QuantParams([0.5], [3]))], [2])
    )
    for reference in (True, False):
        assert run_tflite(lowered(graph), [np.int8([7, -9])], reference=reference)[0].tolist() == [7, -9]


@pytest.mark.parametrize(
    ("attributes", "reason"), [({"src_t": "int8"}, "src_t is int8, but"), ({"axis": 1}, "run along axis 0")]
)
def test_a_cast_must_agree_with_its_tensors(attributes, reason):
    sketch, q = Sketch(), QuantParams([1, 2], [0, 0], axis=0)
    result = sketch.op(
        "QUANT_DTYPE_CAST", [sketch.input([2, 2])], [2, 2], "int8", quantization=q, **attributes
    )
    with pytest.raises(InvalidModelError, match=reason):
        lowered(sketch.finish(result))


def test_a_constant_must_keep_to_its_bit_count():
    sketch = Sketch()
    weights = sketch.constant(np.int8([7, 8]), name="w", quantization=QuantParams([1], [0], num_bits=4))
    with pytest.raises(InvalidModelError, match=r"tensor 0 \('w'\) has values beyond num_bits=4"):
        lowered(sketch.finish(sketch.op("ADD", [sketch.input([2]), weights], [2])))
