"""The system calls that tensord makes for itself, since some builds of Python lack them."""

import fcntl
import os
import re
import select
import subprocess

import pytest

from tensord_shm import linux
from tests.support.needs import ROOT


def test_a_memfd_can_be_sealed_and_is_not_inherited():
    with os.fdopen(linux.memfd_create("test"), "r+b", buffering=0) as file:
        file.write(b"four")
        fcntl.fcntl(file, linux.F_ADD_SEALS, linux.F_SEAL_SHRINK)
        assert fcntl.fcntl(file, linux.F_GET_SEALS) == linux.F_SEAL_SHRINK
        assert not os.get_inheritable(file.fileno())
        with pytest.raises(PermissionError):
            file.truncate(1)


def test_a_pidfd_tells_of_the_end_of_its_process():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        pidfd = linux.pidfd_open(child.pid)
        assert not select.select([pidfd], [], [], 0)[0]
        child.terminate()
        assert select.select([pidfd], [], [], 60)[0]
    os.close(pidfd)


def test_nothing_uses_the_names_that_some_builds_lack():
    lacking = re.compile(r"\b(os\.(memfd_|MFD_|pidfd_|P_PIDFD)|signal\.pidfd_|fcntl\.F_\w*SEAL)")
    folders = ("shm", "client", "native", "drivers", "daemon", "tests")
    sources = [
        path for folder in folders for path in (ROOT / folder).rglob("*.py") if path.name != "linux.py"
    ]
    assert [str(path) for path in sources if lacking.search(path.read_text())] == []
