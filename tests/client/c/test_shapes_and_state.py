"""Shapes to start from, state and optional inputs, through libtensord."""

import numpy as np
import pytest

import tensord
from tests.support.drivers import open_driver
from tests.support.subjects import onnx_model

SUM = """(float[N] x, float[2] sum, float[1] gain) => (float[2] next, float[2] y) <float[1] gain = {1}>
    { next = Add(x, sum) y = Mul(next, gain) }"""


def test_two_executors_share_a_carried_state_and_one_sets_an_optional_input(c, shared_daemon):
    open_driver("onnxruntime")
    data = onnx_model(SUM).SerializeToString()
    x, total, following = (c.ffi.new("char[]", name) for name in (b"x", b"sum", b"next"))
    shape = c.ffi.new("tensord_input_shape *", [x, [1, [2]]])
    pair = c.ffi.new("tensord_state_pair *", [following, total])
    options = c.struct("compile_options", shape_count=1, shapes=shape, state_count=1, state=pair)

    def step(executor):
        c.array(executor, "input")[...] = [1, 2]
        c.executor_run(executor, 60000)
        return c.array(executor, "output").tolist()

    with (
        c.runtime(shared_daemon.runtime_dir) as runtime,
        c.handle("model", "compile_bytes", runtime, data, len(data), options) as model,
        c.handle("executor", "create_executor", model, None) as first,
        c.handle(
            "executor", "create_executor", model, c.struct("executor_options", state_of=first)
        ) as second,
        c.handle("executor", "create_executor", model, None) as stranger,
    ):
        signature = c.raw.tensord_executor_get_signature(first)
        assert (signature.input_count, signature.output_count, signature.optional_input_count) == (1, 1, 1)
        assert [step(first), step(second), step(stranger)] == [[1, 2], [2, 4], [1, 2]]
        c.executor_set_optional_input(first, b"gain", np.float32(10).tobytes(), 4, None)
        assert [step(first), step(second)] == [[30, 60], [4, 8]]
        c.executor_reset_state(second)
        c.executor_set_optional_input(first, b"gain", None, 0, None)
        assert [step(first), step(second)] == [[1, 2], [2, 4]]
        with pytest.raises(tensord.NotFoundError, match="choose from 'gain'"):
            c.executor_set_optional_input(first, b"x", b"1234", 4, None)
        with pytest.raises(tensord.InvalidArgumentError, match="takes 4 bytes"):
            c.executor_set_optional_input(first, b"gain", b"12345678", 8, None)
