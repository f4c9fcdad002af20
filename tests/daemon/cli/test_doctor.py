"""What needs other accounts or a real systemd is in tests/packaging/test_debian_package.py."""

import grp
import json
import os

import msgspec
import pytest

from tensord_daemon.cli import main
from tensord_daemon.cli.doctor import health, nodes
from tests.support import fake
from tests.support.waiting import wait_until


def test_without_a_daemon_it_says_how_to_start_one(capsys, tmp_path):
    assert main(["doctor", f"--runtime-dir={tmp_path}/a\nb"]) == 1
    problem, fix = capsys.readouterr().out.splitlines()
    assert f"no daemon listens at {tmp_path}/a\\nb/control.sock" in problem
    assert "tensord serve" in fix


def test_it_names_each_fault_and_is_content_once_they_are_mended(start_daemon, tmp_path):
    (tmp_path / "good").write_bytes(fake.model())
    good = f'[models.good]\nmodel_path = "{tmp_path}/good"\n'
    broken = '[models.lost]\nmodel_path = "lost.tflite"\n[devices.npu]\ndriver = "native"\ntarget = "npu"\n'
    daemon = start_daemon(good + broken)

    def run_doctor():
        wait_until(lambda: all(model.state != "loading" for model in daemon.status().models))
        result = daemon.cli("doctor", "--json")
        return result.returncode, json.loads(result.stdout)

    daemon.reload("[modles]")
    code, findings = run_doctor()
    problems = {entry["check"]: entry for entry in findings if entry["level"] == "problem"}
    assert (code, sorted(problems)) == (1, ["configuration", "device", "model"])
    assert "did you mean 'models'" in problems["configuration"]["text"]
    assert problems["device"]["text"].startswith("npu: ")
    assert "lost.tflite" in problems["model"]["text"]

    daemon.reload(good)
    code, findings = run_doctor()
    assert code == 0
    assert {entry["check"] for entry in findings if entry["level"] == "ok"} >= {
        *("socket", "group", "version", "device", "model")
    }
    assert not any("not visible" in entry["text"] for entry in findings)

    (finding,) = health.of_daemon(msgspec.structs.replace(daemon.status(), version="0.0.1"))
    assert finding.level == "warning"
    assert "0.0.1" in finding.text


@pytest.fixture
def board(tmp_path):
    """A Coral on PCIe, one on USB, and a keyboard."""

    def node(name, mode):
        path = tmp_path / "dev" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        path.chmod(mode)
        if not os.geteuid():
            os.chown(path, 0, grp.getgrnam("daemon").gr_gid)

    node("apex_0", 0o660)
    for port, vendor, product, number in (("2-1", "1a6e", "089a", 7), ("2-2", "046d", "c31c", 8)):
        node(f"bus/usb/002/00{number}", 0o644)
        device = tmp_path / "sys/bus/usb/devices" / port
        device.with_name(f"{port}:1.0").mkdir(parents=True)
        device.mkdir()
        for name, value in {"idVendor": vendor, "idProduct": product, "busnum": 2, "devnum": number}.items():
            (device / name).write_text(f"{value}\n")
    return tmp_path


def test_a_node_closed_to_the_daemon_is_named_with_its_group(board):
    gid = (board / "dev/apex_0").stat().st_gid
    pcie, usb = nodes.check(nodes.Process(4242, frozenset({4242}), has_private_dev=False), board)
    assert f"cannot open {board}/dev/apex_0" in pcie.text
    assert f"usermod -aG {grp.getgrgid(gid).gr_name} 4242" in pcie.fix
    assert f"cannot open {board}/dev/bus/usb/002/007" in usb.text
    assert "udev rule" in usb.fix

    pcie, usb = nodes.check(nodes.Process(4242, frozenset({4242, gid}), has_private_dev=False), board)
    assert (pcie.level, usb.level) == ("ok", "warning")


def test_each_node_that_cuda_needs_is_examined(tmp_path):
    (tmp_path / "dev").mkdir()
    for name in ("nvidia0", "nvidiactl", "nvidia-uvm"):
        (tmp_path / "dev" / name).touch(0o600)
    findings = nodes.check(nodes.Process(4242, frozenset({4242}), has_private_dev=False), tmp_path)
    assert ["cannot open" in finding.text for finding in findings] == [True] * 3
