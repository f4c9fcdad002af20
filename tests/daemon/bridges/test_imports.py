import ast

import tensord
from tests.support.needs import ROOT

ALLOWED = (
    "tensord_daemon.bridges",
    "tensord._answers",  # The vision library, which knows nothing of the daemon.
    "tensord._cameras.records.runs_of_mask",  # Arithmetic on an array.
    "tensord._model.executor_for",  # An ordinary executor, which tells the daemon on whose behalf it runs.
    "tensord._model.meaning_of",
    "tensord_daemon.transport",  # A socket library, which knows nothing of the daemon either.
    "tensord_daemon.heap",
    "tensord_daemon.media.photos",  # Reads photos, with Pillow.
    "tensord_shm.linux.SOMAXCONN",
    "tensord_shm.specs",
    "tensord_shm.protocol.status",
    "tensord_shm.text",
    "tensord_shm.memory.Descriptor",
)


def test_the_bridges_reach_the_daemon_only_through_the_public_client():
    imported = set()
    for path in (ROOT / "daemon/tensord_daemon/bridges").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    public = {"tensord", *(f"tensord.{name}" for name in tensord.__all__)}
    assert "tensord" in imported
    assert not {
        name for name in imported - public if name.startswith("tensord") and not name.startswith(ALLOWED)
    }
