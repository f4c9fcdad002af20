"""The unit files, as systemd's own tools judge them. test_debian_package.py and test_pip_service.py run them."""

import re
import sys
from pathlib import Path

import pytest

import tensord
from tensord_daemon import cli, config
from tensord_daemon.cli.service import units
from tensord_daemon.cli.service.check import check
from tensord_daemon.supervisor.main import read_config
from tests.support.container import run
from tests.support.needs import ROOT, program

FOLDER = ROOT / "packaging/systemd"


def test_the_installed_templates_are_these_files():
    assert {*units.UNITS, "tensord.sysusers", "tensord.toml"} == {path.name for path in FOLDER.iterdir()}
    for path in FOLDER.iterdir():
        assert units.template(path.name) == path.read_text(), "install tensord again"


@pytest.mark.parametrize("name", [units.SERVICE, *units.BRIDGES])
def test_the_exposure_is_at_most_two_and_a_half(name):
    run(program("systemd-analyze"), "security", "--offline=true", "--threshold=25", FOLDER / name)


@pytest.mark.parametrize(
    ("bridge", "options", "reason"),
    [
        ("frigate", ["--priority", "urgent"], "invalid choice"),
        ("frigate", ["--state-dir", ".", "--endpoint", "detector.sock"], "ipc://PATH"),
        ("frigate", ["--state-dir", "/dev/null/state"], "--state-dir"),
        ("kserve", ["--listen", "8000"], "HOST:PORT"),
        ("kserve", ["--token-file", "absent"], "token file"),
        ("mqtt", ["--broker", "127.0.0.1", "--topic-prefix", "#"], "wildcards"),
    ],
)
def test_a_bad_option_ends_a_bridge_with_a_status_on_which_its_unit_does_not_restart(
    monkeypatch, tmp_path, bridge, options, reason
):
    monkeypatch.chdir(tmp_path)
    unit = (FOLDER / f"tensord-{bridge}.service").read_text()
    final = re.search(r"^RestartPreventExitStatus=(.*)", unit, re.MULTILINE)[1].split()
    ended = run(sys.executable, "-m", "tensord_daemon", "bridge", bridge, *options, check=False)
    assert reason in ended.stderr
    assert str(ended.returncode) in final


def test_nothing_hides_an_accelerator():
    keys = set(re.findall(r"^\w+(?==)", (FOLDER / units.SERVICE).read_text(), re.MULTILINE))
    assert "ExecStart" in keys
    hiding = {
        "PrivateDevices",
        "DevicePolicy",
        "DeviceAllow",
        "ProtectClock",
        "PrivateUsers",
        "PrivateNetwork",
    }
    assert keys.isdisjoint(hiding)


@pytest.mark.parametrize("user", [False, True])
def test_systemd_accepts_the_units_of_a_pip_install(tmp_path, user):
    python = tmp_path / "a b %n é;" / "python"
    python.parent.mkdir()
    python.symlink_to(sys.executable)
    for path, text in units.render(units.UnitScope(user), python).items():
        (tmp_path / path.name).write_text(text)
        assert not (
            user and re.search(r"^(User|Group|SocketGroup|LogRate\w+|Protect\w+)=", text, re.MULTILINE)
        )
    verify = [program("systemd-analyze"), "verify", "--recursive-errors=no"]
    assert not run(*verify, *(tmp_path / name for name in units.UNITS)).stderr


@pytest.mark.parametrize("folder", ["a\nExecStartPre=x", 'a"b', "a'b", "a\\b", "${HOME}", "a\udcffb"])
def test_a_path_that_would_change_the_units_meaning_is_refused(folder):
    with pytest.raises(tensord.InvalidArgumentError, match="/opt/tensord"):
        units.render(units.UnitScope(user=False), Path("/opt", folder, "python"))


def test_the_shipped_configuration_is_the_default_and_its_examples_are_valid(tmp_path):
    assert config.load(FOLDER / "tensord.toml") == config.Config()
    examples = tmp_path / "examples.toml"
    examples.write_text(
        re.sub(r"^# (?=\[|\w+ = )", "", (FOLDER / "tensord.toml").read_text(), flags=re.MULTILINE)
    )
    loaded = config.load(examples)
    assert loaded.models and loaded.cameras and loaded.devices and loaded.metrics


def test_check_says_whether_a_configuration_is_valid(tmp_path):
    command = [sys.executable, "-m", "tensord_daemon", "service", "check"]
    assert "is valid" in run(*command, FOLDER / "tensord.toml").stdout
    (tmp_path / "bad.toml").write_text('[devices.coral]\ndriver = "litrt"\n')
    refusal = run(*command, tmp_path / "bad.toml", check=False)
    assert refusal.returncode == 1
    assert "did you mean 'litert'" in refusal.stderr


def test_check_gives_each_fault_a_line_of_its_own(tmp_path, capsys):
    (path := tmp_path / "tensord.toml").write_text(
        'models.good = { model_path = "m", labels = ["cat", "dog"] }\n'
        'models.bad = { model_path = "m", labels = [] }\n'
        'cameras.door.source = "rstp://me:hunter2@127.0.0.1/1"\n'
    )
    assert cli.main(["service", "check", str(path)]) == 1
    labels, door = capsys.readouterr().err.splitlines()
    assert "models.bad.labels" in labels and "empty" in labels
    assert door.startswith("  camera door: a URL has the unknown scheme 'rstp'")


def test_check_warns_of_each_file_that_is_not_there(tmp_path):
    (tmp_path / "there.txt").write_text("cat")
    (path := tmp_path / "tensord.toml").write_text(
        'models.m = { model_path = "bset.tflite", labels = "there.txt" }\n'
        'cameras.a.source = "127.0.0.1/door"\ncameras.b.source = "rtsp://127.0.0.1:1/door"\n'
        'cameras.c.source = "camera:b"\ncameras.d.source = "program"'
    )
    assert check(path) == [
        f"models.m.model_path: there is no file {tmp_path}/bset.tflite",
        f"cameras.a.source: there is no file {tmp_path}/127.0.0.1/door",
    ]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('device = "corall"', "models.door.device: there is no device 'corall'; did you mean 'coral'"),
        ('device = ""', "models.door.device"),
        ('device = "AUTO"', "did you mean 'auto'"),
        ("mean = [1, 2]", "models.door.mean"),
        ("scale = [1, 2, 3, 4]", "models.door.scale"),
        ('labels = "."', "models.door.labels: .* is a folder"),
        ('labels = "utf-16.txt"', "models.door.labels: .* not UTF-8"),
        ('device = "coral"\nthreads = 2', "models.door.threads applies to devices on the CPU"),
        ('device = "coral"\nisolate = true', "models.door.isolate needs a second process"),
        ("threads = 3\n[service]\nthreads = 2", "models.door.threads: 3 is more than service.threads"),
        ('[cameras.yard]\nsource = "/dev/video0"\nmodel = "dor"', "camera yard"),
    ],
)
def test_check_refuses_what_can_never_load_although_the_daemon_would_start(tmp_path, text, fault):
    path = tmp_path / "tensord.toml"
    (tmp_path / "utf-16.txt").write_text("cat\ndog\n", "utf-16")
    sound = '[devices.coral]\ndriver = "litert"\ntarget = "libedgetpu.so.1"\n'
    sound += '[models.door]\nmodel_path = "not yet mounted.tflite"\n'
    path.write_text(sound + 'device = "coral"\nmean = [1, 2, 3]')
    check(path)
    path.write_text(sound + text)
    read_config(path)
    with pytest.raises(tensord.ConfigError, match=fault):
        check(path)
