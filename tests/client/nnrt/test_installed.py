"""The installed library, used as its users do: through pkg-config, and by NNRt's library names."""

import re

import numpy as np
import pytest

from tests.support import nnrt
from tests.support.c_library import WARNINGS, call
from tests.support.needs import ROOT, corpus, program

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("nnrt")]


@pytest.fixture(scope="module")
def lib(tmp_path_factory):
    return nnrt.build(tmp_path_factory).install(tmp_path_factory.mktemp("prefix")) / "lib"


@pytest.fixture
def run(lib, shared_daemon, tmp_path):
    def run(source, *words):
        env = shared_daemon.env | {"PKG_CONFIG_PATH": str(lib / "pkgconfig"), "LD_LIBRARY_PATH": str(lib)}
        flags = call("pkg-config", "--cflags", "--libs", "neural_network_runtime", env=env).split()
        compiler = program("cc" if source.suffix == ".c" else "c++")
        call(compiler, *WARNINGS, "-fsanitize=address,undefined", source, *flags, cwd=tmp_path)
        return call(tmp_path / "a.out", *words, env=env).splitlines()

    return run


def test_the_float_add_runs_in_both_styles(run):
    pytest.importorskip("ai_edge_litert")
    assert run(nnrt.SOURCE / "examples/add.c") == ["RunSync: 1.5 1 0 14 5.25 0", "Run: 1.5 1 0 14 5.25 0"]


@pytest.mark.parametrize(("device", "needs"), [("native", "numpy"), ("litert", "ai_edge_litert")])
def test_the_quantized_convolution_runs_in_both_styles(run, device, needs):
    pytest.importorskip(needs)
    image = np.reshape([-60, -20, 30, 90, -50, 0, 45, 100, -35, 10, 70, 120, -10, 25, 80, 127], (4, 4))
    filters = np.array([np.outer([1, 2, 1], [-1, 0, 1]), np.outer([1, 2, 1], [1, 2, 1])])
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image + 3, (0, 1)), (3, 3))[::2, ::2]
    reals = (np.einsum("yxij,fij->yxf", windows, filters) + np.array([40, -64])) * [0.25, 0.0625] * 0.5
    expected = " ".join(map(str, np.clip(np.rint(reals / 0.7) + 5, -128, 127).astype(int).ravel()))
    assert run(nnrt.SOURCE / "examples/convolution.cpp", device) == [
        f"RunSync: {expected}",
        f"Run: {expected}",
    ]


def test_the_program_in_the_manual_runs(run, tmp_path):
    (code,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs/howto/nnrt.md").read_text(), re.S)
    (tmp_path / "app.c").write_text(code)
    assert run(tmp_path / "app.c", corpus("tflite/mobilenet_v1_0.25_128_uint8.tflite")) == ["1001 values"]


@pytest.mark.parametrize("name", ["libneural_network_runtime.so", "libneural_network_core.so"])
def test_both_libraries_export_the_api_and_nothing_else(lib, name):
    exported = set(call("nm", "-D", "--defined-only", "--format=just-symbols", lib / name).split())
    assert exported == {function.name for function in nnrt.declared_functions()} | {"tensord_nnrt_last_error"}
    assert "[libneural_network_runtime.so.0]" in call("readelf", "-d", lib / name)
