"""A class's name stands for one thing in all our packages, so that a search for it finds that thing alone."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
WIRE = {"shm/tensord_shm/protocol/control.py", "shm/tensord_shm/protocol/cameras.py"}
"""The classes of these are named by the protocol: each name is a message's "type"."""


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for package in ROOT.glob("*/tensord*/__init__.py"):
        for path in package.parent.rglob("*.py"):
            file = path.relative_to(ROOT).as_posix()
            for node in ast.parse(path.read_bytes()).body:
                if isinstance(node, ast.ClassDef) and file not in WIRE:
                    files[node.name.lstrip("_")].append(file)
    assert files["Executor"] == ["client/tensord/_executor.py"]
    assert {name: where for name, where in files.items() if len(where) > 1} == {}
