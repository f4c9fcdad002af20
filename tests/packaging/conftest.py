"""What takes long to build, once for all the tests here. They share an xdist group for that reason."""

import sys

import pytest

from tests.support.container import bootstrap, folder_in_memory, run
from tests.support.needs import ROOT, program


@pytest.fixture(scope="session")
def sdist(tmp_path_factory):
    pytest.importorskip("build")
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="session")
def wheel(tmp_path_factory, sdist):
    """Built from the sdist, which is thereby shown to be whole."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def debian_root():
    with folder_in_memory() as folder:
        bootstrap(folder / "root")
        yield folder / "root"


@pytest.fixture(scope="session")
def debs(tmp_path_factory):
    """By package name."""
    program("dh")
    folder = tmp_path_factory.mktemp("debs")
    run(ROOT / "packaging/debian/build", folder)
    return {path.name.partition("_")[0]: path for path in folder.iterdir()}
