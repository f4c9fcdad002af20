"""A release build, installed, and programs that find it as a user's would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import c_library, needs, pictures
from tests.support.c_library import call

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("libtensord")]

EXAMPLES = c_library.SOURCE / "examples"
SSD = "tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite"
CLASSIFIER = "tflite/mobilenet_v1_0.25_224_uint8_metadata.tflite"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    options = ["-DTENSORD_WERROR=ON", "-DCMAKE_INSTALL_LIBDIR=lib"]
    call(needs.program("cmake"), "-S", c_library.SOURCE, "-B", folder / "build", *options)
    call("cmake", "--build", folder / "build", "--parallel", "2")
    for component in ("runtime", "development"):
        call("cmake", "--install", folder / "build", "--component", component, "--prefix", folder / "prefix")
    return folder / "prefix"


def compile_with_pkg_config(prefix, source):
    program = prefix / source.stem
    if not program.exists():
        env = os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
        flags = [
            *call("pkg-config", "--cflags", "--libs", "tensord", env=env).split(),
            f"-Wl,-rpath,{prefix}/lib",
        ]
        call("cc", "-std=c11", *c_library.WARNINGS, source, *flags, "-o", program)
    return program


def test_cmake_finds_the_package_for_a_cpp_program(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(user CXX)\nfind_package(tensord 0.1 REQUIRED)\n"
        "add_executable(user user.cpp)\ntarget_link_libraries(user tensord::tensord)\n"
    )
    (tmp_path / "user.cpp").write_text(
        "#include <tensord.h>\nint main() { return tensord_dtype_size(TENSORD_INT32) != 4; }"
    )
    call("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", tmp_path / "build")
    call(tmp_path / "build" / "user")


@pytest.mark.parametrize(
    ("name", "module"),
    [
        (SSD, "numpy"),
        ("tflite/mobilenet_v2_1.0_224_uint8.tflite", "numpy"),
        ("tflite/mlperf_kws_dscnn_int8.tflite", "numpy"),
        ("tflite/int16x8_seanet_add16.tflite", "numpy"),
        ("tflite/lstm_mnist_float.tflite", "ai_edge_litert"),
        ("onnx/ultraface_rfb_320.onnx", "onnxruntime"),
    ],
)
def test_run_gives_the_same_bytes_as_python(name, module, prefix, runtime, shared_daemon, tmp_path):
    pytest.importorskip(module)
    model = runtime.compile(needs.corpus(name))
    inputs = [
        np.random.default_rng(port.index).integers(0, 100, np.abs(port.shape)).astype(port.dtype)
        for port in model.inputs
    ]
    paths = [tmp_path / f"input{port.index}" for port in model.inputs]
    for array, path in zip(inputs, paths, strict=True):
        array.tofile(path)
    program = compile_with_pkg_config(prefix, EXAMPLES / "run.c")
    found = subprocess.check_output([program, needs.corpus(name), *paths], env=shared_daemon.env)
    assert any(found)
    assert found == b"".join(output.tobytes() for output in model(*inputs))


@pytest.mark.parametrize(
    "classifier", [CLASSIFIER, "tflite/mobilenet_v1_0.25_128_uint8.tflite"], ids=["names", "no names"]
)
def test_detect_then_classify_prints_what_pythons_does(classifier, prefix, shared_daemon, tmp_path):
    models, photo = [needs.corpus(SSD), needs.corpus(classifier)], tmp_path / "photo.ppm"
    Image.fromarray(pictures.photo("pets.jpg")).save(photo)
    expected = call(
        sys.executable,
        EXAMPLES.parents[1] / "examples" / "detect_then_classify.py",
        *models,
        photo,
        env=shared_daemon.env,
    )
    with photo.open() as file:
        program = compile_with_pkg_config(prefix, EXAMPLES / "detect_then_classify.c")
        assert call(program, *models, stdin=file, env=shared_daemon.env) == expected
    assert "dog at" in expected


def test_the_camera_finds_pythons_boxes_before_and_after_a_restart(prefix, start_daemon):
    daemon = start_daemon()
    runtime = daemon.connect()
    executor = runtime.compile(needs.corpus(SSD)).create_executor()
    frame = runtime.allocate_frame(1280, 720, "nv12")
    executor.set_input_frame(frame)
    command = [compile_with_pkg_config(prefix, EXAMPLES / "camera_ffmpeg.c"), needs.corpus(SSD)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=daemon.env) as camera:
        for sequence, name in enumerate(["cat_720p.jpg", "pets.jpg", "grace_hopper.bmp"]):
            if sequence == 2:
                daemon.restart()
            rgb = np.asarray(Image.fromarray(pictures.photo(name)).resize((1280, 720)))
            frame.array[...] = np.vstack(pictures.encode(rgb, "nv12"))
            executor.run()
            boxes = "".join(f" {found.label} {found.box}" for found in executor.detections())
            camera.stdin.write(frame.array.tobytes())
            camera.stdin.flush()
            assert boxes
            assert camera.stdout.readline().decode() == f"{sequence}:{boxes}\n"
        assert camera.communicate()[0] == b"3 frames done, 0 dropped\n"


def test_the_manuals_program_runs(prefix, shared_daemon, tmp_path):
    pytest.importorskip("ai_edge_litert")
    program, *fragments = re.findall(
        r"^```c\n(.*?)^```", (needs.ROOT / "docs/howto/c.md").read_text(), re.DOTALL | re.MULTILINE
    )
    start, closing = program.split("  tensord_executor_close(executor);")
    source = tmp_path / "manual.c"
    source.write_text(
        f"#include <poll.h>\n{start}{''.join(fragments)}tensord_executor_close(executor);{closing}"
    )
    (tmp_path / Path(CLASSIFIER).name).symlink_to(needs.corpus(CLASSIFIER))
    (tmp_path / "yolo11n.tflite").symlink_to(needs.corpus("detectors/yolo11n_416_int8.tflite"))
    np.vstack(pictures.encode(pictures.photo("pets.jpg"), "nv12")).tofile(tmp_path / "pets.nv12")
    output = call(compile_with_pkg_config(prefix, source), cwd=tmp_path, env=shared_daemon.env)
    assert re.fullmatch(r"\d+ [\w ]+ 0\.\d\d\n(dog at \([\d, ]+\): [\w -]+\n){2}3 6\n", output)


def test_what_calls_the_library_from_python_is_clean_under_the_sanitizers(tmp_path_factory):
    """Python leaks by design, so the scenarios look for leaks."""
    env = os.environ | {
        "TENSORD_TEST_LIBRARY_FOLDER": str(
            c_library.build(tmp_path_factory, sanitize="address,undefined").folder
        ),
        "LD_PRELOAD": call("cc", "-print-file-name=libasan.so").strip(),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    names = "test_same_as_python or confined or download_cache or sought or each_answer"
    call(sys.executable, "-m", "pytest", Path(__file__).parent, "-k", names, "-s", env=env, cwd=needs.ROOT)
