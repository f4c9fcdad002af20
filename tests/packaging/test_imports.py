import sys

from tests.support.container import run


def test_importing_the_client_loads_no_runtime_and_nothing_of_the_daemon():
    code = "import sys; before = set(sys.modules); import tensord; print(*set(sys.modules) - before)"
    loaded = {name.partition(".")[0] for name in run(sys.executable, "-c", code).stdout.split()}
    assert {name for name in loaded if name.startswith("tensord")} == {"tensord", "tensord_shm"}
    runtimes = {
        "ai_edge_litert",
        "tflite_runtime",
        "tflite",
        "onnx",
        "onnxruntime",
        "openvino",
        "MNN",
        "torch",
    }
    assert loaded.isdisjoint({*runtimes, "PIL", "av", "cffi", "rich", "prometheus_client"})
