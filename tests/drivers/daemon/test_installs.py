"""Drivers in environments of their own."""

import os
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import tensord
from tests.support.daemon import Daemon
from tests.support.delegates import build_delegate, negation
from tests.support.in_process import assert_replays
from tests.support.needs import ROOT, corpus

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]


def pip_install(python, *arguments):
    subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)


def test_the_documented_driver_installs_as_a_package_of_its_own(start_daemon, tmp_path):
    blocks = dict(
        re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/howto/writing-a-driver.md").read_text(), re.DOTALL)
    )
    package = tmp_path / "package"
    package.mkdir()
    (package / "tensord_matrix.py").write_text(blocks["py"])
    (package / "pyproject.toml").write_text(blocks["toml"])
    pip_install(sys.executable, "--target", tmp_path / "site", package)
    runtime = start_daemon(env={"PYTHONPATH": str(tmp_path / "site")}).connect()

    weights = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.save(tmp_path / "weights.npy", weights)
    model = runtime.compile(tmp_path / "weights.npy")
    assert model.device == "matrix"
    assert model(np.float32([1, 2, 3]))[0].tolist() == [8, 26]
    np.save(tmp_path / "cube.npy", weights[None])
    assert runtime.available_operations(tmp_path / "cube.npy", "matrix") == [False]
    with pytest.raises(tensord.UnsupportedModelError, match="float32 matrix"):
        runtime.compile(tmp_path / "cube.npy", device="matrix")


def assert_close(actual, expected, *, fraction):
    """Releases of the runtime round differently."""
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(
            np.float64(got), wanted, atol=fraction * max(np.abs(np.float64(wanted)).max(), 1)
        )


def test_litert_works_where_only_tflite_runtime_is_installed(tmp_path):
    if sys.version_info >= (3, 12):
        pytest.skip("tflite-runtime has no release for Python 3.12 or later")
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip_install(python, f"{ROOT}[tflite-runtime]")
    (tmp_path / "device").touch()
    daemon = Daemon(f"""
        [devices.stick]
        driver = "litert"
        target = "{build_delegate(tmp_path)}"
        options = {{ device = "{tmp_path / "device"}", offset = 0.5 }}
    """)
    daemon.command[daemon.command.index(sys.executable)] = os.fspath(python)
    with daemon:
        runtime = daemon.connect()
        for name, fraction in {
            "mobilenet_v1_0.25_224_float_metadata": 1e-4,
            "mlperf_vww_96_int8": 0.1,
            "lstm_mnist_float": 1e-4,
            "multi_signature_float": 1e-4,
            "int16x8_seanet_transpose_conv4": 1e-3,
        }.items():
            model = runtime.compile(corpus(f"tflite/{name}.tflite"), device="litert")
            assert "tflite-runtime 2.14" in repr(model) and not model.inputs[0].zero_copy
            assert_replays(model, f"tflite/{name}.tflite", partial(assert_close, fraction=fraction))
        assert runtime.compile(negation(2), device="stick")(np.float32([1, 2]))[0].tolist() == [-0.5, -1.5]
        with pytest.raises(tensord.DeviceUnavailableError, match=r"\[onnx\]"):
            runtime.compile(corpus("onnx/mnist_float.onnx"), device="onnxruntime")
        assert "Created TensorFlow Lite" not in daemon.log()
