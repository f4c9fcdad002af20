"""Builds of client/c, shared by all tests of a session, and programs that link against them."""

import contextlib
import fcntl
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "client" / "c"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def call(*command, **options):
    """The output of a command that must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


@contextlib.contextmanager
def _locked(folder):
    """Another process of the session may add targets to the tree, which cannot be installed until they are built."""
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@dataclass(frozen=True)
class CBuild:
    folder: Path
    """CMake's build tree. libtensord.so lies at its top."""
    sanitize: str

    def compile(self, program, *sources, flags=()):
        """Link a program against libtensord, under this build's sanitizers. `flags` follow the sources."""
        sanitizers = [f"-fsanitize={self.sanitize}", "-fno-sanitize-recover=all"] if self.sanitize else []
        call(
            *("cc", "-std=gnu11", "-g", "-pthread", *WARNINGS, *sanitizers, f"-I{SOURCE / 'include'}"),
            *("-o", program, *sources, *flags),
            *(f"-L{self.folder}", f"-Wl,-rpath,{self.folder}", "-ltensord", "-lm"),
        )
        return program

    def install(self, prefix):
        with _locked(self.folder):
            call("cmake", "--install", self.folder, "--prefix", prefix)
        return prefix


def build(tmp_path_factory, *options, sanitize="", packages=None):
    """Build libtensord, and what CMake options such as "TENSORD_NNRT" add. A second call costs next to nothing.

    `sanitize` is what -fsanitize takes. `packages` is a folder of pkg-config files that come before the system's.
    """
    for tool in ("cc", "cmake", "ninja", "pkg-config"):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    if subprocess.run(["pkg-config", "--exists", "libzmq", "jansson"]).returncode:
        pytest.skip("libzmq3-dev or libjansson-dev is not installed")
    session = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        session = session.parent
    folder = (
        session / f"libtensord-{sanitize.replace(',', '-') or 'plain'}{'-other-packages' * bool(packages)}"
    )
    folder.mkdir(exist_ok=True)
    with _locked(folder):
        call(
            *("cmake", "-G", "Ninja", "-S", SOURCE, "-B", folder, "-DCMAKE_INSTALL_LIBDIR=lib"),
            *("-DTENSORD_WERROR=ON", f"-DTENSORD_SANITIZE={sanitize}", *(f"-D{name}=ON" for name in options)),
            *("-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_C_FLAGS_DEBUG=-g -Og"),
            env=os.environ | {"PKG_CONFIG_PATH": packages} if packages else None,
        )
        call("cmake", "--build", folder, "--parallel", "2")
    return CBuild(folder, sanitize)
