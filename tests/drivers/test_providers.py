"""Vendors' builds and plug-ins of ONNX Runtime, on a machine without their hardware."""

import os
import re
import subprocess
import sys
from functools import partial
from importlib.metadata import metadata, requires

import pytest
from packaging.requirements import Requirement

from tensord_drivers import DeviceSettings, DeviceUnavailableError
from tensord_drivers.adapters import import_runtime
from tensord_drivers.runtimes.onnxruntime.sessions import runtime
from tests.support.drivers import open_driver
from tests.support.needs import ROOT

TRY_A_PROVIDER = """
import sys
from tests.support.drivers import *
from tests.support.subjects import onnx_model
try:
    driver = open_driver("onnxruntime", target=sys.argv[1], options=dict(zip(sys.argv[2::2], sys.argv[3::2])))
    program = compile_model(driver, onnx_model("(float[1,2] x) => (float[1,2] y) { y = Relu(x) }").SerializeToString())
    print(program.backend, run_once(program, np.float32([[-1, 2]]))[0].tolist())
except Exception as error:
    print(error)
"""


def test_a_provider_that_is_listed_but_does_not_start_is_unavailable_for_the_reason_in_the_log(
    monkeypatch, capfd
):
    """The stand-in does as onnxruntime-gpu does without CUDA."""
    open_driver("onnxruntime")
    import onnxruntime as ort

    class WithoutCuda(ort.InferenceSession):
        def __init__(self, model, options, providers, **keywords):
            os.write(
                2,
                b"\x1b[1;31m12:00 [E:onnxruntime:Default, a.cc:1 f] a.cc:2 [ONNXRuntimeError] : 1 : FAIL : ",
            )
            os.write(2, b"libcublasLt.so.13: cannot open shared object file\n\x1b[m\n")
            super().__init__(model, options, providers=["CPUExecutionProvider"], **keywords)

    monkeypatch.setattr(ort, "InferenceSession", WithoutCuda)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(DeviceUnavailableError, match=r"did not start: libcublasLt\.so\.13: cannot open"):
        open_driver("onnxruntime", target="CUDAExecutionProvider")
    assert capfd.readouterr().err == ""


def test_a_vendors_build_that_was_overwritten_is_said_to_be(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_gpu-1.23.0.dist-info").mkdir()
    (tmp_path / "onnxruntime_gpu-1.23.0.dist-info/METADATA").write_text("Name: onnxruntime-gpu\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(
        DeviceUnavailableError, match=r"overwritten the files of onnxruntime-gpu.*onnx-reader"
    ):
        open_driver("onnxruntime", target="CUDAExecutionProvider")


@pytest.mark.parametrize(
    ("device", "version"),
    [("onnxruntime", "1.9.0"), ("onnxruntime", "1.22.1"), ("openvino", "2025.4.1-20426-8a")],
)
def test_a_build_below_the_declared_floor_is_refused(device, version, monkeypatch):
    driver = type(open_driver(device))
    [floor] = {found[1] for need in requires("tensord") if (found := re.match(rf"{device}>=([\d.]+)", need))}
    monkeypatch.setattr(sys.modules[device], "__version__", version)
    runtime.cache_clear()
    with pytest.raises(DeviceUnavailableError, match=f"{version} is too old; install {floor} or later"):
        driver(DeviceSettings())


def test_no_advice_would_overwrite_a_runtime_that_is_installed(tmp_path, monkeypatch):
    driver = type(open_driver("onnxruntime"))
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(DeviceUnavailableError, match=r"\[onnx-reader\]"):
        driver(DeviceSettings())
    (tmp_path / "vendors_runtime.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DeviceUnavailableError, match="libcudnn") as absence:
        import_runtime("vendors_runtime", extra="onnx")
    assert "[onnx]" not in str(absence.value)
    extra = [need for need in requires("tensord") if "onnx-reader" in need]
    assert [need.partition(">")[0] for need in extra] == ["onnx"]


@pytest.mark.parametrize(
    ("kernel", "installing"),
    [("5.15.148-tegra", set()), ("6.12.25+rpt-rpi-2712", {"onnx", "standard", "quantize"})],
)
def test_extras_install_onnx_runtime_everywhere_but_on_a_jetson(kernel, installing):
    def installs(extra):
        machine = {"extra": extra, "platform_release": kernel}
        needs = map(Requirement, requires("tensord"))
        return any(
            need.name == "onnxruntime" or (need.name == "tensord" and any(map(installs, need.extras)))
            for need in needs
            if not need.marker or need.marker.evaluate(machine)
        )

    assert set(filter(installs, metadata("tensord").get_all("Provides-Extra"))) == installing


def test_a_plug_in_that_cannot_be_registered_is_named():
    with pytest.raises(DeviceUnavailableError, match="cannot register the plug-in absent_plug_in"):
        open_driver("onnxruntime", target="OtherExecutionProvider", options={"package": "absent_plug_in"})


def try_provider(site, *arguments):
    command = [sys.executable, "-c", TRY_A_PROVIDER, *arguments]
    environment = os.environ | {"PYTHONPATH": str(site)}
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.system
@pytest.mark.timeout(600)
def test_qualcomms_plug_in_is_registered_and_runs_a_model_on_its_simulator(tmp_path):
    open_driver("onnxruntime")
    install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path, "onnxruntime-qnn==2.7.0"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    with_options = partial(try_provider, tmp_path, "QNNExecutionProvider")
    assert "QNNExecutionProvider [[0.0, 2.0]]" in with_options("backend_type", "htp")
    assert "libAbsent.so" in with_options("backend_path", "libAbsent.so")
