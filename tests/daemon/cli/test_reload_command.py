"""`tensord reload`."""

import os
import re

import pytest
from msgspec.structs import replace

import tensord
from tensord_daemon import cli
from tensord_daemon.cli import reload
from tests.support import spots
from tests.support.waiting import wait_until

CAMERA = '[cameras.yard]\nsource = "program"\nmodel = "spots"\nclasses = ["{}"]\n'


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs it in this process, and gives its status and all that it printed."""
    monkeypatch.setattr("sys.argv", ["pytest"])
    monkeypatch.setattr("warnings.showwarning", None)

    def run(runtime_dir):
        status = cli.main(["reload", "--runtime-dir", str(runtime_dir)])
        return status, "".join(capsys.readouterr())

    return run


def test_it_waits_for_the_models_and_tells_what_came_of_it(start_daemon, tmp_path, command):
    daemon = start_daemon()
    daemon.config_path.write_text(spots.served(tmp_path) + CAMERA.format("red"))
    status, printed = command(daemon.runtime_dir)
    assert status == 0 and printed.startswith(f"reloaded {daemon.config_path}\n")
    assert re.search("^ok +model +spots is ready", printed, re.MULTILINE) and "yard" in printed

    daemon.config_path.write_text("[camera.yard]")
    status, printed = command(daemon.runtime_dir)
    assert status == 1 and re.match("tensord: the old configuration stays: .*did you mean 'cameras'", printed)

    daemon.config_path.write_text('[models.absent]\nmodel_path = "absent.tflite"')
    status, printed = command(daemon.runtime_dir)
    assert status == 1 and re.search("^problem +model +absent is not loaded", printed, re.MULTILINE)


@pytest.mark.system
def test_it_tells_of_a_fault_that_shows_only_once_a_camera_has_its_model(start_daemon, tmp_path, command):
    daemon = start_daemon(spots.served(tmp_path) + CAMERA.format("red"))
    wait_until(lambda: daemon.status().cameras[0].task)  # The command gives a camera only a few seconds.
    daemon.config_path.write_text(spots.served(tmp_path) + CAMERA.format("purple"))
    status, printed = command(daemon.runtime_dir)
    assert status == 1 and "has no class 'purple'" in printed


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"config_path": ""}, "tensord serve --config FILE"), ({"clients": ()}, "not visible from here")],
)
def test_it_sends_no_signal_that_would_do_nothing_or_reach_a_stranger(runtime, monkeypatch, fields, words):
    status = runtime.status()
    name = next(client.name for client in status.clients if client.pid == os.getpid())
    monkeypatch.setattr(os, "kill", lambda *_: pytest.fail("it sent one"))
    with pytest.raises(tensord.Error, match=words):
        reload._signal(replace(status, **fields), name)


def test_an_unknown_argument_shows_the_usage_of_its_own_command(capsys):
    with pytest.raises(SystemExit):
        cli.main(["service", "install", "--usr"])
    assert capsys.readouterr().err.startswith("usage: tensord service install [-h] [--user]")
