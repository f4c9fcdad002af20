"""Requests share the bridge's executors, and see nothing of each other."""

from tests.daemon.bridges.kserve.calls import await_models, call, write_models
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
