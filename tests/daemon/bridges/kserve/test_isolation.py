"""Requests share the bridge, and neither see nor harm each other."""

import pytest

from tests.daemon.bridges.kserve.calls import PATIENT, await_models, call, command, write_models
from tests.support import fake
from tests.support.bridges import Bridge
from tests.support.drivers import open_driver
from tests.support.subjects import ANCHORS, detector_inputs, tflite_detector


def test_a_reply_holds_none_of_the_boxes_of_the_request_before(start_daemon, tmp_path):
    open_driver("litert")
    daemon = start_daemon(write_models(tmp_path, detector=tflite_detector()) + 'device = "litert"')
    await_models(daemon)

    def values(count):
        inputs = [
            {"name": f"tensor{n}", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
            for n, x in enumerate(detector_inputs(count))
        ]
        _, reply = call(bridge, "/v2/models/detector/infer", {"inputs": inputs})
        return [value for output in reply["outputs"] for value in output["data"]]

    with Bridge(daemon, "kserve") as bridge:
        assert all(values(ANCHORS))
        assert not any(values(0))


@pytest.mark.system
def test_one_callers_crashing_inputs_take_the_model_from_no_other(start_daemon, tmp_path):
    daemon = start_daemon(write_models(tmp_path, obedient=fake.model()) + 'device = "fake"')
    await_models(daemon)
    rogue = "127.0.0.2"
    with Bridge(daemon, "kserve", prelude=PATIENT) as bridge:
        for _ in range(3):
            assert "worker died" in call(bridge, *command(1, fake.CRASH), source=rogue)[1]["error"]
        status, reply = call(bridge, *command(1), source=rogue)
        assert status == 503 and f"set aside for the caller '{rogue}'" in reply["error"]
        assert call(bridge, *command(5))[1]["outputs"][0]["data"] == [5] * 4
        assert call(bridge, "/v2/models/obedient/ready")[0] == 200
    assert rogue in daemon.status().models[0].reason
