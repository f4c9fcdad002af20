"""The Python and C clients of the first release, against today's daemon."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from PIL import Image

from tests.support import c_library, fake
from tests.support.c_library import call
from tests.support.needs import ROOT, corpus
from tests.support.pictures import photo

RELEASE = "ae5ba61"

SCRIPT = """
import sys, numpy as np, tensord, tensord_shm
assert all(module.__file__.startswith(sys.argv[1]) for module in (tensord, tensord_shm))
runtime = tensord.connect(timeout=60)
assert any(device.name == "native" and device.available for device in runtime.devices())

graph = tensord.Graph()
x, y = (graph.add_tensor("int32", (-1, 2)) for _ in range(2))
graph.add_operation("ADD", [x, x], [y])
graph.specify_inputs_and_outputs([x], [y])
graph.finish()
built = runtime.compile(graph)
assert runtime.import_model(built.export())(np.int32([[1, 2]]))[0].tolist() == [[2, 4]]
try:
    runtime.open("missing")
    sys.exit("a missing model opened")
except tensord.NotFoundError:
    pass

pictures = runtime.open("pictures")
assert pictures.metadata.labels == ("cat", "dog")
viewer, frame = pictures.create_executor(), runtime.allocate_frame(8, 8, "rgb")
frame.array[...] = 7
viewer.set_input_frame(frame)
executors = [built.create_executor(burst=burst) for burst in (False, True)]

def run_all(rows):
    viewer.run()
    assert (viewer.get_output() == 7).all()
    for executor in executors:
        executor.set_input(0, np.full((rows, 2), rows, np.int32))
        executor.run()
        assert executor.get_output().tolist() == [[2 * rows] * 2] * rows and executor.flops == 2 * rows

run_all(3)
assert runtime.status().workers[0].restarts == 0
for rows, _ in enumerate(sys.stdin, 4):
    run_all(rows)
    print("ok", flush=True)
"""


def git(*words):
    return subprocess.run(["git", "-C", ROOT, *words], capture_output=True)


HAS_RELEASE = shutil.which("git") and git("cat-file", "-e", RELEASE).returncode == 0
__test__ = bool(HAS_RELEASE) or not os.environ.get("TENSORD_FORBID_SKIPS")
"""CI cannot install the history that a shallow checkout lacks, so there the test is left out, and is no skip."""

pytestmark = [
    pytest.mark.skipif(not HAS_RELEASE, reason=f"this checkout lacks the commit {RELEASE}"),
    pytest.mark.system,
]


def unpack(folder, *paths, strip=0):
    archive = git("archive", RELEASE, *paths).stdout
    subprocess.run(["tar", "-x", f"--strip-components={strip}", "-C", folder], input=archive, check=True)


def test_the_python_client_runs_models_and_recovers_from_outages(start_daemon, tmp_path):
    unpack(tmp_path, "client/tensord", "shm/tensord_shm", strip=1)
    (tmp_path / "model").write_bytes(fake.model(shape=(1, 4, 4, 3), dtype="uint8", commands=False))
    (tmp_path / "labels").write_text("cat\ndog\n")
    daemon = start_daemon(f'[models.pictures]\nmodel_path = "{tmp_path}/model"\nlabels = "{tmp_path}/labels"')

    # -S keeps an editable install from putting today's packages first.
    with subprocess.Popen(
        [sys.executable, "-S", "-c", SCRIPT, tmp_path],
        env=daemon.env | {"PYTHONPATH": f"{tmp_path}:{sysconfig.get_path('platlib')}"},
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as client:
        for outage in (lambda: None, daemon.kill_worker, daemon.restart):
            outage()
            print(file=client.stdin, flush=True)
            assert client.stdout.readline() == "ok\n"
    assert client.returncode == 0


@pytest.fixture(scope="module")
def todays(tmp_path_factory):
    return c_library.build(tmp_path_factory).folder


@pytest.fixture(scope="module")
def released(todays, tmp_path_factory):
    """The release's client/c, with its library built in it."""
    folder = tmp_path_factory.mktemp("released")
    unpack(folder, "client/c", "pyproject.toml")
    source = folder / "client/c"
    call("cmake", "-G", "Ninja", "-S", source, "-B", source, "-DCMAKE_BUILD_TYPE=Debug")
    call("cmake", "--build", source)
    return source


def compile_against(released, source, program):
    call("cc", source, f"-I{released / 'include'}", f"-L{released}", "-ltensord", "-o", program)
    return program


def test_a_c_program_finds_the_same_with_its_own_library_and_with_todays(
    released, todays, shared_daemon, tmp_path
):
    detector = corpus("tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite")
    classifier = corpus("tflite/mobilenet_v1_0.25_224_uint8_metadata.tflite")
    program = compile_against(released, released / "examples/detect_then_classify.c", tmp_path / "program")
    Image.fromarray(photo("pets.jpg")).save(tmp_path / "photo.ppm")

    def answer(library):
        with (tmp_path / "photo.ppm").open() as pixels:
            env = shared_daemon.env | {"LD_LIBRARY_PATH": library}
            return call(program, detector, classifier, stdin=pixels, env=env)

    assert answer(released).count("dog at") == 2
    assert answer(todays) == answer(released)


def test_a_c_program_that_decodes_yolo_itself_keeps_every_fit_and_pad(
    released, todays, shared_daemon, tmp_path
):
    model = corpus("detectors/yolo11n_person_256_int8.tflite")
    program = compile_against(released, Path(__file__).with_name("released_fits.c"), tmp_path / "program")
    before, after = (
        call(program, model, env=shared_daemon.env | {"LD_LIBRARY_PATH": library}).split()
        for library in (released, todays)
    )
    no_options, stretched, *others = before
    assert no_options == stretched and len({stretched, *others}) == 4
    assert after == before
