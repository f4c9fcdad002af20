"""`batch_size` never lets one caller's values change another's answer."""

import numpy as np
import pytest

from tensord_daemon.worker.trials.isolation import merging_obstacle
from tests.support.drivers import compile_model, open_driver
from tests.support.subjects import SUBJECTS, onnx_model

PORTS = "(float[N, 4] x) => (float[N, 4] y)"
DYNAMIC_QUANTIZATION = f"{PORTS} {{ q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }}"
WEIGHTS = {
    "table": np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32) * np.float32([[1], [9]]),
    "zero": np.float32(0),
    "limit": np.float32(1e6),
    "first": np.int64(0),
}
MIXERS = {
    "dynamic quantization": DYNAMIC_QUANTIZATION,
    "of two tokens' embeddings": """(int64[N, L] ids) => (float[N, L, 4] y) {
        e = Gather(table, ids) q, s, z = DynamicQuantizeLinear(e) y = DequantizeLinear(q, s, z) }""",
    "softmax over the batch": f"{PORTS} {{ y = Softmax <axis = 0> (x) }}",
    "running sum": f"{PORTS} {{ y = CumSum(x, first) }}",
    "only large values": f"{PORTS} {{ m = ReduceMax(x) big = Greater(m, limit) y = Where(big, zero, x) }}",
    "only NaN": f"{PORTS} {{ m = ReduceSum(x) n = Mul(m, zero) y = Add(x, n) }}",
    "the batch's size": f"{PORTS} {{ n = Size(x) f = Cast <to = 1> (n) y = Div(x, f) }}",
    "more rows": "(float[N, 4] x) => (float[M, 4] y) { y = Concat <axis = 0> (x, x) }",
    "no evidence": f"{PORTS} {{ y = RandomUniformLike <low = 0.0, high = 0.0> (x) }}",
}


@pytest.mark.parametrize("rows", [2, 8])
@pytest.mark.parametrize("name", MIXERS)
def test_the_trial_finds_each_way_to_mix_rows(name, rows):
    model = onnx_model(MIXERS[name], **WEIGHTS).SerializeToString()
    assert merging_obstacle(compile_model(open_driver("onnxruntime"), model), 0, rows)


@pytest.mark.parametrize("subject", [subject for subject in SUBJECTS if subject.device != "torch"], ids=str)
def test_it_lets_independent_rows_merge(subject):
    assert merging_obstacle(compile_model(open_driver(subject.device), subject.model), 0, 4) == ""


def test_a_model_that_mixes_rows_says_so_and_gives_each_caller_its_lone_answer(runtime):
    open_driver("onnxruntime")
    source = onnx_model(DYNAMIC_QUANTIZATION).SerializeToString()
    small, large = np.float32([[0.1, 0.2, 0.3, 0.4]]), np.full((1, 4), 255, np.float32)
    [alone] = runtime.compile(source, device="onnxruntime")(small)
    with pytest.warns(RuntimeWarning, match="batch_size has no effect.*changes the answer for another"):
        model = runtime.compile(source, device="onnxruntime", batch_size=2)
    executors = [model.create_executor() for _ in range(2)]
    for executor, x in zip(executors, (small, large), strict=True):
        executor.set_input(0, x)
    for _ in range(20):
        for future in [executor.submit() for executor in executors]:
            future.result()
        np.testing.assert_array_equal(executors[0].get_output(), alone)
