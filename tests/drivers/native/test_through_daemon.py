"""The native device as an application meets it."""

import pytest

import tensord
from tests.support.drivers import assert_same
from tests.support.engine.models import example, model_bytes


@pytest.mark.parametrize("name", ["person_detect_int8", "ssd_mobilenet_v1_coco_uint8_postprocess"])
def test_auto_picks_it_and_gets_the_references_answer(runtime, name):
    inputs, expected = example(name, "photo")
    with runtime.compile(model_bytes(name)) as model:
        assert model.device == "native"
        assert_same(model(*inputs), expected)


def test_auto_moves_on_from_a_model_that_it_refuses(runtime):
    pytest.importorskip("ai_edge_litert")
    with pytest.raises(tensord.UnsupportedModelError, match="UNIDIRECTIONAL_SEQUENCE_LSTM"):
        runtime.compile(model_bytes("lstm_mnist_int8"), device="native")
    with runtime.compile(model_bytes("lstm_mnist_int8")) as model:
        assert model.device == "litert"


def test_a_configured_device_can_force_the_instruction_set(start_daemon):
    daemon = start_daemon('[devices.plain]\ndriver = "native"\noptions = { instruction_set = "portable" }\n')
    inputs, expected = example("mlperf_kws_dscnn_int8", "noise")
    with daemon.connect().compile(model_bytes("mlperf_kws_dscnn_int8"), device="plain") as model:
        assert_same(model(*inputs), expected)
    assert "portable" in daemon.cli("devices").stdout
