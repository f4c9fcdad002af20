"""The native device as an application meets it."""

import numpy as np
import pytest

import tensord
from tensord_shm.specs import QuantParams
from tests.support.drivers import assert_same
from tests.support.engine.case import Case
from tests.support.engine.models import WAKE_WORD, example, model_bytes
from tests.support.engine.variables import Stateful


@pytest.mark.parametrize("name", ["person_detect_int8", "ssd_mobilenet_v1_coco_uint8_postprocess"])
def test_auto_picks_it_and_gets_the_references_answer(runtime, name):
    inputs, expected = example(name, "photo")
    with runtime.compile(model_bytes(name)) as model:
        assert model.device == "native"
        assert_same(model(*inputs), expected)


def test_each_executor_has_its_own_variables_until_it_resets_them(runtime):
    case = Stateful(total=[0, 100])
    case.assign("total", case.apply("ADD", [case.read("total"), case.input("int32", (2,))]))
    with (
        runtime.compile(case.model) as model,
        model.create_executor() as one,
        model.create_executor() as other,
    ):
        assert model.device == "native"

        def add(executor, amount):
            executor.get_input()[...] = amount
            executor.run()
            return executor.get_output().tolist()

        assert [add(one, 1), add(other, 5), add(one, 1)] == [[1, 101], [5, 105], [2, 102]]
        one.reset_state()
        assert [add(one, 1), add(other, 5)] == [[1, 101], [10, 110]]


def test_a_wake_word_needs_no_runtime(runtime):
    with runtime.compile(model_bytes(WAKE_WORD)) as model:
        assert model.device == "native"
        assert model(np.zeros(model.inputs[0].shape, np.int8))[0].shape == (1, 1)


def test_auto_moves_on_from_a_model_that_it_refuses(runtime):
    pytest.importorskip("ai_edge_litert")
    with pytest.raises(tensord.UnsupportedModelError, match="UNIDIRECTIONAL_SEQUENCE_LSTM"):
        runtime.compile(model_bytes("lstm_mnist_int8"), device="native")
    with runtime.compile(model_bytes("lstm_mnist_int8")) as model:
        assert model.device == "litert"


def test_auto_times_it_where_it_may_be_slower_and_takes_the_faster(runtime):
    """The engine looks up each of these sums by itself, which takes several times as long as XNNPACK's vectors."""
    pytest.importorskip("ai_edge_litert")
    case, unit = Case(0), QuantParams((1.0,), (0,))
    operands = [case.tensor("int8", shape, unit) for shape in ((256, 4096), (256, 1))]
    case.graph.inputs = tuple(operands)
    total = case.apply("ADD", operands, final=False)
    case.graph.tensors[total].shape, case.graph.outputs = (256, 4096), (total,)
    assert runtime.compile(case.model, device="native").device == "native"
    assert runtime.compile(case.model).device == "litert"


def test_a_configured_device_can_force_the_instruction_set(start_daemon):
    daemon = start_daemon('[devices.plain]\ndriver = "native"\noptions = { instruction_set = "portable" }\n')
    inputs, expected = example("mlperf_kws_dscnn_int8", "noise")
    with daemon.connect().compile(model_bytes("mlperf_kws_dscnn_int8"), device="plain") as model:
        assert_same(model(*inputs), expected)
    assert "portable" in daemon.cli("devices").stdout
