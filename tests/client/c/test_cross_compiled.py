"""libtensord, built for aarch64 as Yocto and Buildroot would build it, talks to this machine's daemon under qemu."""

import os
import re
import subprocess

import numpy as np
import pytest

from tests.support import c_library, needs
from tests.support.c_library import call
from tests.support.subjects import dense, sample, tflite_dense

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]


@pytest.fixture
def sysroot(tmp_path):
    """Debian's arm64 libraries, unpacked. apt keeps its lists and downloads in the test's folder."""
    state, root = tmp_path / "apt", tmp_path / "sysroot"
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    apt = [needs.program("apt-get"), "--quiet=2", "-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64"]
    apt += [f"-oDir::State={state}", f"-oDir::State::status={state}/status", f"-oDir::Cache={state}"]
    call(*apt, "update")
    call(*apt, "install", "--download-only", "--no-install-recommends", "libzmq3-dev", "libjansson-dev")
    for package in state.glob("archives/*.deb"):
        call("dpkg-deb", "--extract", package, root)
    for link in root.rglob("*"):
        if link.is_symlink() and (target := link.readlink()).is_absolute():
            link.unlink()
            link.symlink_to(root / target.relative_to("/"))
    return root


def test_the_manuals_toolchain_file_builds_a_client_for_arm(shared_daemon, tmp_path, request):
    compiler, qemu = needs.program("aarch64-linux-gnu-gcc"), needs.program("qemu-aarch64")
    sysroot = request.getfixturevalue("sysroot")
    (toolchain,) = re.findall(
        r"```cmake\n(.*?)```", (needs.ROOT / "docs/howto/cross-compiling.md").read_text(), re.DOTALL
    )
    (tmp_path / "aarch64.cmake").write_text(toolchain.replace("/opt/board/sysroot", str(sysroot)))
    options = [f"-DCMAKE_TOOLCHAIN_FILE={tmp_path}/aarch64.cmake", "-DCMAKE_INSTALL_PREFIX=/usr"]
    options += ["-DTENSORD_NNRT=ON", "-DTENSORD_WERROR=ON"]
    call(needs.program("cmake"), "-S", c_library.SOURCE, "-B", tmp_path / "build", *options)
    call("cmake", "--build", tmp_path / "build", "--parallel", "2")
    call("cmake", "--install", tmp_path / "build", env=os.environ | {"DESTDIR": str(sysroot)})

    # An application finds the installed package through the same toolchain file.
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(user C)\nfind_package(tensord REQUIRED)\n"
        f"add_executable(run {c_library.SOURCE}/examples/run.c)\ntarget_link_libraries(run tensord::tensord)\n"
    )
    assert compiler in call("cmake", "-S", tmp_path, "-B", tmp_path / "application", options[0])
    call("cmake", "--build", tmp_path / "application")

    x = sample(1, "int8")
    x.tofile(tmp_path / "input")
    (tmp_path / "dense.tflite").write_bytes(tflite_dense("int8", batch=1))
    command = [
        qemu,
        "-L",
        sysroot,
        tmp_path / "application/run",
        tmp_path / "dense.tflite",
        tmp_path / "input",
    ]
    done = subprocess.run(command, env=shared_daemon.env, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert np.array_equal(np.frombuffer(done.stdout, np.int8), dense(x).ravel())
