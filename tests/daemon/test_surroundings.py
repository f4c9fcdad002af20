"""Odd places to be started in: old kernels, containers, and applications that have detached or vendor tensord."""

import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
import venv

import pytest

import tensord
from tensord_daemon.machine_limits import thread_budget, usable_memory
from tensord_daemon.supervisor.models.cache import default_folder
from tests.support import fake
from tests.support.daemon import FAKE_SITE, Daemon
from tests.support.needs import ROOT, program
from tests.support.waiting import wait_until


@pytest.mark.parametrize("group", ["system.slice", "."], ids=["on the host", "in a container"])
def test_the_budgets_follow_cgroup_v1(tmp_path, group):
    own = "/system.slice/tensord.service"
    (tmp_path / "self").write_text(f"5:cpuset:/\n4:memory:{own}\n3:cpu,cpuacct:{own}\n0::{own}\n")
    cpu, memory = tmp_path / "cpu" / group, tmp_path / "memory" / group
    cpu.mkdir(parents=True)
    memory.mkdir(parents=True)
    (cpu / "cpu.cfs_period_us").write_text("100000\n")
    for quota, threads in [(-1, len(os.sched_getaffinity(0))), (50000, 1)]:
        (cpu / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        assert thread_budget(tmp_path, tmp_path / "self") == threads
    (memory / "memory.limit_in_bytes").write_text(f"{256 << 20}\n")
    assert usable_memory(tmp_path, tmp_path / "self") == 256 << 20


def test_a_detached_application_launches_the_tensord_that_it_vendors(tmp_path):
    """Its interpreter has nothing installed, and it has no descriptors 0, 1 and 2."""
    venv.create(tmp_path / "bare", symlinks=True)
    script = f"""
import os, pathlib, site
site.addsitedir({sysconfig.get_path("platlib")!r})
site.addsitedir({str(FAKE_SITE)!r})
import tensord
os.closerange(0, 3)
with tensord.launch() as runtime:
    executor = runtime.compile({fake.model(add=7, commands=False)!r}, device="fake").create_executor()
    os.write(1, b"This must reach no socket.")
    executor.run()
    pathlib.Path("answer").write_text(str(executor.get_output()[0]))
"""
    variables = {"XDG_CACHE_HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
    subprocess.run([tmp_path / "bare/bin/python", "-c", script], env=variables, cwd=tmp_path, check=True)
    assert (tmp_path / "answer").read_text() == "7"


def test_a_launch_without_a_temporary_folder_says_so(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.devnull)
    with pytest.raises(tensord.DaemonUnavailableError, match="set TMPDIR"):
        tensord.launch()


def test_the_daemon_serves_without_a_home_and_without_standard_streams(tmp_path):
    shell = ["sh", "-c", 'cd "$0" && exec "$@" <&- >&- 2>&-', tmp_path]
    homeless = {"HOME": "nowhere", "XDG_CACHE_HOME": "", "XDG_STATE_HOME": "relative"}
    with Daemon(env=homeless, prefix=shell) as daemon:
        assert fake.run(daemon.connect().compile(fake.model(add=1), device="fake").create_executor(), 1) == 2
    assert not any(tmp_path.iterdir())


def test_the_daemon_needs_none_of_its_starters_signal_settings():
    starter = (
        "import os, sys; from signal import *; signal(SIGCHLD, SIG_IGN); pthread_sigmask(SIG_BLOCK, [SIGTERM]); "
        "os.execvp(sys.argv[1], sys.argv[1:])"
    )
    with Daemon(prefix=[sys.executable, "-c", starter]) as daemon:
        daemon.worker().kill()
        wait_until(lambda: "died of signal 9" in daemon.log())
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0


def test_a_user_who_is_in_no_list_of_accounts_is_told_how_to_keep_a_cache(monkeypatch, caplog):
    for name in ("HOME", "CACHE_DIRECTORY", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert default_folder("cache").is_relative_to(os.devnull)
    assert "set XDG_CACHE_HOME" in caplog.text


@pytest.mark.system
def test_a_32_bit_userland_on_a_64_bit_kernel_is_told_so_when_it_installs(tmp_path):
    if platform.machine() != "x86_64":
        pytest.skip("only x86's compiler also makes 32-bit code")
    as_32_bits = ["-DCMAKE_C_FLAGS=-m32", "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY"]
    done = subprocess.run(
        [program("cmake"), "-S", ROOT, "-B", tmp_path, *as_32_bits], capture_output=True, text=True
    )
    assert done.returncode and "tensord needs a 64-bit system" in done.stderr
