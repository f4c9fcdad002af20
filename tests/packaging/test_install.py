"""tensord as its users get it: installed outside the checkout, without extras."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.container import run
from tests.support.needs import ROOT, program
from tests.support.subjects import dense, sample, tflite_dense

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("packaging"), pytest.mark.timeout(900)]


class Environment:
    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        run(python, "-m", "venv", "--without-pip", folder / "venv")
        self.python = folder / "venv/bin/python"

    def install(self, *requirements):
        self.run(
            sys.executable, "-m", "pip", f"--python={self.python}", "install", "--no-compile", *requirements
        )
        return self

    def run(self, *command, **variables):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
        return run(*command, cwd=self.folder, env=env)

    def evaluate(self, code, *arguments, **variables):
        return json.loads(self.run(self.python, "-c", code, *arguments, **variables).stdout)

    def check_demo(self):
        result = self.run(self.folder / "venv/bin/tensord", "demo", "--json", "--cameras=2", "--seconds=1")
        cameras = json.loads(result.stdout)["cameras"]
        assert (len(cameras), result.stderr) == (2, "")
        assert all(camera["done"] and camera["right"] >= 0.9 * camera["done"] - 1 for camera in cameras)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, wheel):
    return Environment(tmp_path_factory.mktemp("plain")).install(wheel)


def oldest_python():
    """Python 3.10 from the PATH or from pyenv, or else this one."""
    candidates = [shutil.which("python3.10")]
    if pyenv := shutil.which("pyenv"):
        candidates += Path(run(pyenv, "root").stdout.strip()).glob("versions/3.10.*/bin/python")
    working = (
        path
        for path in candidates
        if path and not subprocess.run([path, "-V"], capture_output=True).returncode
    )
    return next(working, sys.executable)


def test_the_demo_runs_from_a_wheel(plain):
    plain.check_demo()
    installed = plain.evaluate(
        "import json, pkgutil; print(json.dumps([m.name for m in pkgutil.iter_modules()]))"
    )
    assert {"ai_edge_litert", "onnxruntime", "tests"}.isdisjoint(installed)


def test_the_wheel_has_the_page_and_says_which_extra_serves_it(plain):
    (package,) = plain.folder.glob("venv/lib/*/site-packages/tensord_daemon")
    page = {file.name for file in (ROOT / "daemon/tensord_daemon/bridges/web/page").iterdir()}
    assert {file.name for file in (package / "bridges/web/page").iterdir()} == page
    assert (package / "cli/demo/parcels/parcels.tflite").is_file()
    for words in (["demo", "--web"], ["bridge", "web"]):
        result = subprocess.run([plain.folder / "venv/bin/tensord", *words], capture_output=True, text=True)
        assert result.returncode and "pip install 'tensord[web]'" in result.stderr


def test_the_demo_runs_from_a_git_url(tmp_path, sdist):
    """The repository is made of the working tree's files, so that what is not yet committed is tested too."""
    with tarfile.open(sdist) as archive:
        names = [name.partition("/")[2] for name in archive.getnames()]
    repository = tmp_path / "repository"
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    git = [program("git"), "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "--message=Test"]):
        run(*git, *words)
    environment = Environment(tmp_path).install(f"git+{repository.as_uri()}")
    shutil.rmtree(repository)
    environment.check_demo()


def test_on_the_oldest_python_and_numpy_it_changes_neither_and_talks_to_a_new_daemon(
    tmp_path, wheel, shared_daemon
):
    old = Environment(tmp_path, oldest_python())
    # numpy 1.24 has no wheels from Python 3.12 on.
    version = "1.24.4" if old.evaluate("import sys; print(sys.version_info.minor)") < 12 else "1.26.4"
    old.install(f"numpy=={version}").install(wheel)
    (tmp_path / "dense.tflite").write_bytes(tflite_dense("int8"))
    x = sample(1, "int8", batch=3)
    seen, y = old.evaluate(
        "import json, sys, numpy, tensord\n"
        "(y,) = tensord.connect().compile('dense.tflite')(numpy.array(json.loads(sys.argv[1]), 'int8'))\n"
        "print(json.dumps([numpy.__version__, y.tolist()]))",
        x.tolist(),
        TENSORD_RUNTIME_DIR=str(shared_daemon.runtime_dir),
    )
    assert np.__version__.startswith("2."), "the daemon is meant to be on numpy 2"
    assert (seen, y) == (version, dense(x).tolist())
    old.check_demo()
