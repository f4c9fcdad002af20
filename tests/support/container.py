"""A Debian of this machine's release, booted under a real systemd, without a network. It needs root."""

import contextlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.needs import program
from tests.support.waiting import wait_until

_BASE_PACKAGES = "systemd,systemd-container,dbus,libpam-systemd,python3,python3-pip,python3-venv"
_ENVIRONMENT = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "DEBIAN_FRONTEND": "noninteractive",
}

_ENTER_CGROUP = 'echo $$ > "$1/cgroup.procs" && shift && exec "$@"'
# The root's own nspawn runs, so that this machine needs none. The fresh mounts hide this machine's init from it.
# Without CAP_IPC_LOCK, nspawn's own filter would refuse mlock, as no real board does.
_BOOT = """
mount -t tmpfs tmpfs /run
mount -t cgroup2 cgroup2 /sys/fs/cgroup
LD_LIBRARY_PATH=$(echo "$1"/usr/lib/*-linux-gnu*/systemd) exec "$1/usr/bin/systemd-nspawn" \
    --quiet --register=no --keep-unit --private-network --link-journal=no --capability=CAP_IPC_LOCK \
    --directory="$1" --boot
"""


def run(*command, check=True, **keywords):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert not (check and result.returncode), f"{command}: {result.stdout[-4000:]}{result.stderr[-4000:]}"
    return result


@contextlib.contextmanager
def folder_in_memory():
    """On a disk, dpkg's syncs and the deletion afterwards would take longer than the tests."""
    if os.geteuid():
        pytest.skip("only root can boot a container")
    with tempfile.TemporaryDirectory(prefix="tensord-container-") as folder:
        run("mount", "--types=tmpfs", "--options=mode=700", "tmpfs", folder)
        try:
            yield Path(folder)
        finally:
            run("umount", "--lazy", folder)


def bootstrap(root):
    debootstrap, apt = program("debootstrap"), program("apt-get")
    release = platform.freedesktop_os_release().get("VERSION_CODENAME")
    mirrors = run(apt, "indextargets", "--format=$(REPO_URI)", "Label: Debian", f"Codename: {release}").stdout
    if not mirrors:
        pytest.skip("apt knows no Debian mirror for this machine's release")
    run(debootstrap, "--variant=minbase", f"--include={_BASE_PACKAGES}", release, root, mirrors.split()[0])


class Container:
    """Boots a copy of a root that `bootstrap` made."""

    def __init__(self, pristine):
        self._pristine = pristine

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.root = stack.enter_context(folder_in_memory()) / "root"
            run("cp", "-a", self._pristine, self.root)
            self._cgroup = Path(tempfile.mkdtemp(prefix="tensord-test-", dir=_own_cgroup()))
            stack.callback(self._cgroup.rmdir)
            self._boot()
            stack.callback(self._halt)
            self._await_boot()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def reboot(self):
        """As after a power cut."""
        self._halt()
        self._boot()
        self._await_boot()

    def path(self, inside):
        """Where this process finds a file of the running container."""
        return Path(f"/proc/{self._init}/root{inside}")

    def write(self, inside, data):
        path = self.path(inside)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        path.chmod(0o644)

    def sh(self, script, *, user="root", check=True):
        return run(*self._command(script, user), env=_ENVIRONMENT, stdin=subprocess.DEVNULL, check=check)

    def start(self, script, *, user="root"):
        """A process with pipes. Closing its standard input has to end it."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(self._command(script, user), env=_ENVIRONMENT, text=True, **pipes)

    def show(self, unit, name):
        return self.sh(f"systemctl show --value --property={name} {unit}").stdout.strip()

    def apt_install(self, *packages):
        """Install these files or names, and from Debian exactly what they declare to depend on."""
        pool = self.root / "srv/pool"
        shutil.rmtree(pool, ignore_errors=True)
        (pool / "partial").mkdir(parents=True)
        state = [f"-oDir::State::status={self.root}/var/lib/dpkg/status", f"-oDir::Cache::archives={pool}"]
        apart = ["-oDir::Cache::pkgcache=", "-oDir::Cache::srcpkgcache=", "-oDebug::NoLocking=1"]
        apart.append(f"-oDir::State::extended_states={self.root}/var/lib/apt/extended_states")
        run(
            "apt-get",
            *state,
            *apart,
            "install",
            "-y",
            "--download-only",
            "--no-install-recommends",
            *packages,
        )
        for package in packages:
            if isinstance(package, Path):
                shutil.copy(package, pool)
        return self.sh(
            "apt-get install -y --no-install-recommends -oDpkg::Options::=--force-confold /srv/pool/*.deb"
        )

    def _command(self, script, user):
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        home = "/root" if user == "root" else f"/home/{user}"
        return [
            "nsenter",
            f"--target={self._init}",
            "--all",
            *become,
            "env",
            f"HOME={home}",
            "sh",
            "-ec",
            script,
        ]

    def _boot(self):
        apart = ["unshare", "--mount", "--cgroup", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with self.root.with_name("console").open("wb") as console:
            self._process = subprocess.Popen(
                ["sh", "-c", _ENTER_CGROUP, "sh", self._cgroup, *apart, "sh", "-ec", _BOOT, "sh", self.root],
                env=_ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )

    def _await_boot(self):
        def init():
            assert self._process.poll() is None, self.root.with_name("console").read_text(errors="replace")
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    if child.name() == "systemd" and child.parent().name() == "systemd-nspawn":
                        return child.pid
            return None

        self._init = wait_until(init)
        wait_until(
            lambda: (
                self.sh("systemctl is-system-running", check=False).stdout.strip() in ("running", "degraded")
            )
        )

    def _halt(self):
        self._process.kill()
        self._process.wait()
        wait_until(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            if Path(folder) != self._cgroup:
                Path(folder).rmdir()


def _own_cgroup():
    mounts = [mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.fstype == "cgroup2"]
    if not mounts:
        pytest.skip("no cgroup2 file system is mounted")
    return Path(mounts[0], Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
