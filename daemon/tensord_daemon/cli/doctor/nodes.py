"""Whether the daemon can open the accelerators' device nodes.

That depends on the daemon's account and mounts, not on those of whoever asks, so they are read from /proc.
"""

import contextlib
import os
import shlex
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tensord_daemon.cli.doctor.finding import Finding, group_name, user_name
from tensord_shm.protocol.status import Status

_PATTERNS = (
    "dri/renderD*",  # GPUs, and Rockchip's NPU.
    "accel/accel*",  # Intel's and other NPUs.
    "apex_*",  # Coral on PCIe.
    "hailo*",
    "nvidia[0-9]*",
    "nvidiactl",
    "nvidia-uvm",  # CUDA's unified memory.
    "nvmap",  # Jetson.
    "kfd",  # ROCm.
    "mali[0-9]*",
    "rknpu",
    "galcore",  # Vivante, on i.MX and Amlogic.
    "ethosu[0-9]*",  # i.MX 93.
    "fastrpc-cdsp",  # Qualcomm's Hexagon.
)
_CORAL_USB = {("1a6e", "089a"), ("18d1", "9302")}
"""Vendor and product, before and after its firmware is loaded."""
_GROUP, _OTHERS = stat.S_IRGRP | stat.S_IWGRP, stat.S_IROTH | stat.S_IWOTH


@dataclass(frozen=True)
class Process:
    uid: int
    groups: frozenset[int]
    has_private_dev: bool

    @classmethod
    def read(cls, pid: int) -> "Process":
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
        fields = {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
        groups = frozenset(map(int, [fields["Gid"][-1], *fields["Groups"]]))
        return cls(int(fields["Uid"][-1]), groups, _dev_file_system(pid) != _dev_file_system(os.getpid()))

    def can_open(self, node: Path) -> bool:
        if (self.uid, self.groups) == (os.geteuid(), frozenset({os.getegid(), *os.getgroups()})):
            return os.access(node, os.R_OK | os.W_OK)  # This also heeds the ACL that a desktop's user gets.
        info = node.stat()
        needed = _GROUP if info.st_gid in self.groups else _OTHERS
        return self.uid in (0, info.st_uid) or info.st_mode & needed == needed


def daemon_process(status: Status) -> Process | None:
    """None where its pid means nothing, or cannot be looked at."""
    if any(client.pid == os.getpid() for client in status.clients):
        with contextlib.suppress(OSError):
            return Process.read(status.pid)
    return None


def check(daemon: Process | None, root: Path = Path("/")) -> Iterator[Finding]:
    if daemon is None:
        yield Finding(
            "note", "node", "the daemon's process is not visible from here; run this as root on its host"
        )
        return
    nodes = sorted([*(node for name in _PATTERNS for node in root.glob(f"dev/{name}")), *_usb_nodes(root)])
    if not nodes:
        yield Finding("note", "node", "no accelerator's device node is present")
    for node in nodes:
        yield judge(daemon, node)


def judge(daemon: Process, node: Path) -> Finding:
    if daemon.has_private_dev:
        return Finding(
            "warning",
            "node",
            f"the daemon has a /dev of its own, which may lack {node}",
            "remove PrivateDevices from its unit, or give its container the device",
        )
    if daemon.can_open(node):
        return Finding("ok", "node", f"the daemon can open {node}")
    info = node.stat()
    user, group = user_name(daemon.uid), group_name(info.st_gid)
    if info.st_gid and info.st_mode & _GROUP == _GROUP:
        fix = f"run `{shlex.join(['sudo', 'usermod', '-aG', group, user])}`, then restart the daemon"
    else:
        fix = 'give the node GROUP="tensord", MODE="0660" in a udev rule'
    owners = f"{stat.filemode(info.st_mode)} {user_name(info.st_uid)}:{group}"
    return Finding("warning", "node", f"the daemon's account, {user}, cannot open {node} ({owners})", fix)


def _usb_nodes(root: Path) -> Iterator[Path]:
    for device in root.glob("sys/bus/usb/devices/*"):
        try:
            vendor, product, bus, number = (
                (device / name).read_text().strip() for name in ("idVendor", "idProduct", "busnum", "devnum")
            )
        except OSError:  # An interface, not a device.
            continue
        if (vendor, product) in _CORAL_USB:
            yield from root.glob(f"dev/bus/usb/{bus:0>3}/{number:0>3}")


def _dev_file_system(pid: int) -> str:
    """The major:minor of what is mounted last on /dev."""
    mounts = map(str.split, Path(f"/proc/{pid}/mountinfo").read_text(errors="replace").splitlines())
    return {fields[4]: fields[2] for fields in mounts}.get("/dev", "")
