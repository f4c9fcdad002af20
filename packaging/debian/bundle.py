"""Installs tensord into a folder, with every dependency that Debian lacks or has too old.

Prints the others as the substitution variable python:Depends. Usage: bundle.py FOLDER
"""

import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

EXTRAS = ("kserve", "mqtt", "web")
DEBIAN_NAMES = {
    "attrs": "python3-attr",
    "pillow": "python3-pil",
    "pyyaml": "python3-yaml",
    "pyzmq": "python3-zmq",
}


def main(folder: Path) -> None:
    if not output("apt-get", "indextargets"):
        sys.exit("apt does not know what Debian offers; run `sudo apt-get update`")
    # The bundled extension modules fit one minor release of Python.
    minor = sys.version_info.minor
    depends = {f"python3 (>= 3.{minor}~)", f"python3 (<< 3.{minor + 1})"}
    bundled = set()
    pending = install(folder, ".", "tensord", EXTRAS)
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if relation := from_debian(requirement):
            depends.add(relation)
        elif name not in bundled:
            bundled.add(name)
            pending += install(folder, f"{name}{requirement.specifier}", name, tuple(requirement.extras))
    for record in folder.glob("*.dist-info/direct_url.json"):  # It names the build's folder.
        record.unlink()
    print(f"python:Depends={', '.join(sorted(depends))}")


def install(folder: Path, source: str, name: str, extras: tuple[str, ...]) -> list[Requirement]:
    """Returns what it requires in turn."""
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--root-user-action=ignore"]
    subprocess.run([*pip, f"--target={folder}", source], stdout=sys.stderr, check=True)
    shutil.rmtree(folder / "bin", ignore_errors=True)
    (distribution,) = metadata.distributions(name=name, path=[str(folder)])
    return [
        requirement
        for requirement in map(Requirement, distribution.requires or ())
        if not requirement.marker
        or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    ]


def from_debian(requirement: Requirement) -> str | None:
    name = canonicalize_name(requirement.name)
    package = DEBIAN_NAMES.get(name, f"python3-{name}")
    policy = output("apt-cache", "policy", f"^{package}$")
    offer = re.search(r"Candidate: (?P<epoch>\d+:|)(?P<release>\d+(\.\d+)*)", policy)
    if not offer or offer["release"] not in requirement.specifier:
        return None
    floors = [clause.version for clause in requirement.specifier if clause.operator == ">="]
    return f"{package} (>= {offer['epoch']}{floors[0]})" if floors else package


def output(*command: str) -> str:
    return subprocess.run(command, env={"LC_ALL": "C"}, stdout=subprocess.PIPE, text=True, check=True).stdout


if __name__ == "__main__":
    main(Path(sys.argv[1]))
