"""Real models, through a real daemon, against their runtimes in this process."""

import numpy as np
import pytest

import tensord
from tensord_drivers.runtimes.openvino import import_openvino
from tests.support.drivers import assert_same, open_driver
from tests.support.in_process import MODELS, REFUSED_BY_LITERT, assert_replays
from tests.support.needs import corpus
from tests.support.subjects import BIAS, WEIGHTS, dense, onnx_dense, sample, to_mnn, torch_dense


@pytest.mark.system
@pytest.mark.parametrize(("device", "name"), MODELS)
def test_the_daemon_gives_what_the_runtime_gives_in_process(runtime, device, name):
    open_driver(device)
    assert_replays(runtime.compile(corpus(name), device=device), name)


def test_what_litert_refuses_is_refused_with_its_reason(runtime):
    open_driver("litert")
    with pytest.raises(tensord.UnsupportedModelError, match="quantized_dimension"):
        runtime.compile(corpus(REFUSED_BY_LITERT), device="litert")


@pytest.mark.parametrize("device", ["onnxruntime", "openvino"])
def test_onnx_external_data_loads_from_the_models_folder(runtime, device, tmp_path):
    open_driver(device)
    onnx = pytest.importorskip("onnx")
    path = tmp_path / "dense.onnx"
    model = onnx.load_from_string(onnx_dense())
    onnx.save(model, path, save_as_external_data=True, location="dense.data", size_threshold=0)
    assert (tmp_path / "dense.data").stat().st_size >= WEIGHTS.nbytes + BIAS.nbytes
    x = sample(0, "float32", 3)
    assert_same(runtime.compile(path, device=device)(x), [dense(x)])


def test_auto_finds_the_driver_of_a_format_with_its_weights_beside_it(runtime, tmp_path):
    open_driver("openvino")
    ov = import_openvino()
    ov.save_model(ov.Core().read_model(model=onnx_dense()), tmp_path / "dense.xml")
    x = sample(0, "float32", 3)
    for device, path in {
        "openvino": tmp_path / "dense.xml",
        "mnn": to_mnn(onnx_dense(), tmp_path, "--saveExternalData"),
    }.items():
        model = runtime.compile(path)
        assert model.device == device
        assert_same(model(x), [dense(x)])


@pytest.mark.system
def test_torch_runs_only_what_the_configuration_names(start_daemon, tmp_path):
    path = tmp_path / "dense.pt2"
    path.write_bytes(torch_dense())
    runtime = start_daemon(f'[models.dense]\nmodel_path = "{path}"').connect()
    with pytest.raises(tensord.PermissionDeniedError, match="configuration"):
        runtime.compile(path)
    model = runtime.open("dense")
    x = sample(0, "float32", 3)
    assert model.device == "torch"
    assert_same(model(x), [dense(x)])
    assert np.array_equal(model(2 * x)[0], dense(2 * x))
