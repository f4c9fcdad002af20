"""A Podman with a store of its own, which reaches neither a registry nor this machine's init. It needs root."""

import os
import shutil
import ssl
import subprocess
from pathlib import Path

from tests.support.container import run
from tests.support.needs import program

# The fresh mounts hide this machine's init, and its cgroup v1 if it has one, which crun refuses.
_NAMESPACE = "mount -t tmpfs tmpfs /run && mount -t cgroup2 cgroup2 /sys/fs/cgroup && echo ready && exec cat"


class Podman:
    def __init__(self, folder):
        self._installed = program("podman")
        self.program = folder / "podman"
        """A script that runs Podman in the mount namespace."""
        self._folder = folder
        settings = {
            "CONTAINERS_CONF": f"""
                [containers]
                cgroups = "disabled"
                log_driver = "k8s-file"
                default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
                [network]
                network_backend = "cni"
                network_config_dir = "{folder}/networks"
                [engine]
                cgroup_manager = "cgroupfs"
                events_logger = "none"
                lock_type = "file"
                tmp_dir = "{folder}/tmp"
                conmon_path = ["{program("conmon")}"]
                runtime = "crun"
                runtimes = {{ crun = ["{program("crun")}"] }}
            """,
            "CONTAINERS_STORAGE_CONF": f"""
                [storage]
                driver = "overlay"
                graphroot = "{folder}/store"
                runroot = "{folder}/run"
            """,
            "CONTAINERS_REGISTRIES_CONF": "unqualified-search-registries = []",
        }
        self.env = dict(os.environ)
        for name, text in settings.items():
            (folder / name).write_text(text)
            self.env[name] = str(folder / name)
        self._policy = folder / "policy.json"
        self._policy.write_text('{"default": [{"type": "insecureAcceptAnything"}]}')

    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._namespace = subprocess.Popen(["unshare", "--mount", "sh", "-c", _NAMESPACE], **pipes)
        assert self._namespace.stdout.readline() == b"ready\n"
        self.program.write_text(
            f'#!/bin/sh\nexec nsenter --target={self._namespace.pid} --mount {self._installed} "$@"\n'
        )
        self.program.chmod(0o755)
        return self

    def __exit__(self, *_):
        self._namespace.communicate()

    def __call__(self, *words, **keywords):
        return run(self.program, *words, env=self.env, **keywords)

    def import_root(self, root, tag):
        archive = self._folder / "root.tar"
        run("tar", "--create", "--file", archive, "--directory", root, ".")
        self("import", f"--signature-policy={self._policy}", archive, tag)
        archive.unlink()

    def build(self, *words):
        """The build downloads packages over this machine's network, and trusts the certificates that it trusts."""
        certificates = shutil.copy(Path(ssl.get_default_verify_paths().cafile), self._folder / "trusted.pem")
        (self._folder / "pip.conf").write_text("[global]\ncert = /trusted.pem\n")
        self(
            *(
                "build",
                f"--signature-policy={self._policy}",
                "--pull-never",
                "--isolation=chroot",
                "--network=host",
            ),
            *(
                f"--volume={certificates}:/trusted.pem:ro",
                f"--volume={self._folder}/pip.conf:/etc/pip.conf:ro",
            ),
            *words,
        )
