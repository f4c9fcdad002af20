"""`tensord service` under a real systemd, from a plain pip install: one without systemd-python."""

import json

import pytest

from tests.support.container import Container, run
from tests.support.resident import Resident, furnish
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("packaging"), pytest.mark.timeout(900)]

VENV = "/opt/edge tools 100%n"
PYTHON, TENSORD = f"'{VENV}/bin/python'", f"'{VENV}/bin/tensord'"
CONFIG = "/etc/tensord/tensord.toml"
WRITTEN = "find /etc/systemd /etc/sysusers.d /home/*/.config/systemd -name 'tensord*'"


@pytest.fixture(scope="module")
def booted(debian_root, wheel):
    with Container(debian_root) as container:
        furnish(container)
        run(
            "/usr/bin/python3", "-m", "pip", "download", f"--dest={container.root}/srv/wheels", wheel, cwd="/"
        )
        container.sh(
            f"useradd --create-home pi; python3 -m venv --without-pip '{VENV}';"
            f"python3 -m pip --python={PYTHON} install --no-index --find-links=/srv/wheels tensord"
        )
        yield container


@pytest.fixture
def board(booted):
    yield booted
    print(booted.sh("journalctl --lines=20 --no-pager").stdout)
    booted.sh(f"{TENSORD} service uninstall; rm -rf /etc/tensord")


def written(board):
    return board.sh(WRITTEN, check=False).stdout.split()


def test_one_command_installs_a_watched_service_and_one_removes_it(board):
    said = board.sh(f"umask 077; SUDO_USER=pi {TENSORD} service install").stdout
    assert "sudo usermod -aG tensord pi" in said
    board.sh("usermod -aG tensord pi")
    assert [board.show(unit, "UnitFileState") for unit in ("tensord", "tensord.socket")] == ["enabled"] * 2
    bridges = ("frigate", "kserve", "mqtt", "web")
    assert {board.show(f"tensord-{name}", "UnitFileState") for name in bridges} == {"disabled"}

    board.write("/run/systemd/system/tensord.service.d/test.conf", "[Service]\nWatchdogSec=5s\n")
    board.sh(
        "systemctl daemon-reload; systemctl restart tensord; rm -r /run/systemd/system/tensord.service.d"
    )
    with Resident(board, "pi", PYTHON) as client:
        client.check_run()
        hung = board.show("tensord", "MainPID")
        fed = board.show("tensord", "WatchdogTimestampMonotonic")
        wait_until(lambda: board.show("tensord", "WatchdogTimestampMonotonic") != fed)
        board.sh(f"kill -STOP {hung}")
        wait_until(lambda: board.show("tensord", "MainPID") not in (hung, "0"))
        client.check_run()

    mine = '[models.absent]\nmodel_path = "/srv/absent.tflite"\n'
    board.write(CONFIG, mine)
    board.sh(f"{TENSORD} service install")
    errors = "journalctl --identifier=tensord --priority=err --output=cat"
    wait_until(lambda: "cannot load the model absent" in board.sh(errors).stdout)

    board.sh(f"{TENSORD} service uninstall")
    assert not written(board)
    assert not board.sh("systemctl list-units --state=active --no-legend 'tensord*'").stdout
    assert not board.path("/run/tensord/control.sock").exists()
    assert board.path(CONFIG).read_text() == mine


def test_a_user_needs_no_root(board):
    board.sh("loginctl enable-linger pi; systemctl start user@$(id -u pi)")
    session = "export XDG_RUNTIME_DIR=/run/user/$(id -u);"
    board.sh(f"{session} {TENSORD} service install --user", user="pi")
    with Resident(board, "pi", f"{session} {PYTHON}") as client:
        client.check_run()
        board.sh(
            f"{session} systemctl --user reload tensord; systemctl --user stop tensord.service", user="pi"
        )
        client.check_run()
    findings = json.loads(board.sh(f"{session} {TENSORD} doctor --json", user="pi").stdout)
    assert "/run/user/" in findings[0]["text"]

    board.sh(f"{session} systemctl --user stop tensord.socket", user="pi")
    assert (
        "systemctl --user restart tensord.socket"
        in board.sh(f"{session} {TENSORD} doctor", user="pi", check=False).stdout
    )
    board.sh(f"{session} {TENSORD} service uninstall --user", user="pi")
    assert not written(board)


def test_without_root_it_names_the_command_to_run(board):
    refusal = board.sh(f"{TENSORD} service install", user="pi", check=False)
    assert refusal.returncode == 1
    assert f"sudo {PYTHON} -m tensord_daemon service install" in refusal.stderr


def test_a_python_in_a_closed_home_is_refused_and_the_named_fix_works(board):
    board.sh(f"chmod 700 /home/pi; cp -al '{VENV}' /home/pi/venv")
    install = "/home/pi/venv/bin/python -m tensord_daemon service install"
    refusal = board.sh(install, check=False)
    assert refusal.returncode == 1
    assert "chmod o+x /home/pi\n" in refusal.stderr
    assert not written(board)

    board.sh(f"chmod o+x /home/pi; {install}")
    assert board.show("tensord", "ActiveState") == "active"


def test_a_python_that_the_sandbox_hides_is_refused(board):
    board.sh(f"cp -al '{VENV}' /var/tmp/venv")
    refusal = board.sh("/var/tmp/venv/bin/python -m tensord_daemon service install", check=False)
    assert "the service has a /var/tmp of its own" in refusal.stderr
    assert not written(board)


def test_a_bad_configuration_stops_the_install_before_it_changes_anything(board):
    board.write(CONFIG, "[servise]\n")
    assert "did you mean 'service'" in board.sh(f"{TENSORD} service install", check=False).stderr
    assert not written(board)


def test_a_daemon_that_was_started_by_hand_keeps_its_socket(board):
    with board.start(f"{TENSORD} serve & cat; kill $!; wait"):
        wait_until(lambda: not board.sh(f"{TENSORD} status", check=False).returncode)
        assert "another tensord is serving" in board.sh(f"{TENSORD} service install", check=False).stderr
        board.sh(f"{TENSORD} status")
    assert not written(board)


def test_a_unit_of_the_administrators_own_is_neither_replaced_nor_removed(board):
    unit, text = "/etc/systemd/system/tensord.service", "[Service]\nExecStart=/bin/true\n"
    board.write(unit, text)
    try:
        assert "move it away first" in board.sh(f"{TENSORD} service install", check=False).stderr
        assert "nothing to remove" in board.sh(f"{TENSORD} service uninstall").stdout
        assert board.path(unit).read_text() == text
    finally:
        board.path(unit).unlink()
