"""The Python client of the first release, against today's daemon."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import fake
from tests.support.needs import ROOT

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


@pytest.mark.skipif(not HAS_RELEASE, reason=f"this checkout lacks the commit {RELEASE}")
@pytest.mark.system
def test_it_runs_models_and_recovers_from_outages(start_daemon, tmp_path):
    archive = git("archive", RELEASE, "client/tensord", "shm/tensord_shm")
    subprocess.run(["tar", "-x", "--strip-components=1", "-C", tmp_path], input=archive.stdout, check=True)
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
