"""The Debian packages, installed under a real systemd."""

import json
import re
import shutil

import pytest
from PIL import Image

from tensord_daemon.cli import COMMANDS
from tests.support import spots
from tests.support.clips import write_clip
from tests.support.container import Container, run
from tests.support.needs import ROOT, corpus, program
from tests.support.resident import MODEL, Resident, furnish
from tests.support.subjects import dense, onnx_dense, sample
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("packaging"), pytest.mark.timeout(900)]

CONFIG = "/etc/tensord/tensord.toml"
DROP_IN = "/run/systemd/system/tensord.service.d/test.conf"
PYTHON = "/usr/lib/tensord/env/bin/python"
DETECTOR = "tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite"
SERVED = f'[models.dense]\nmodel_path = "{MODEL}"\n'
CAMERAS = """
[cameras]
clip = { source = "/srv/cameras/clip.mp4", loop = true, model = "spots" }
gate = { source_file = "gate.url", model = "spots", rate = 2, group = 777 }
fed = { source = "program", model = "spots" }
usb = { source = "/dev/video9" }
"""
SUBSCRIBER = """
import sys, tensord
with tensord.connect(timeout=60) as runtime:
    seen = runtime.subscribe(sys.argv[1]).get(60)
    picture = seen.frame.to_rgb()
    assert picture[56, 40, 0] > 200 and not seen.frame.array.flags.writeable
    results, feed = runtime.subscribe(sys.argv[2]), runtime.feed(sys.argv[2], 128, 128, "rgb")
    feed.put(picture)
    print(*(each.label for result in (seen, results.get(60)) for each in result.detections()))
"""
COUNT_DEVICES = """
#include <neural_network_runtime/neural_network_runtime.h>
int main(void) {
  const size_t *ids = 0;
  uint32_t count = 0;
  return OH_NNDevice_GetAllDevicesID(&ids, &count) != OH_NN_SUCCESS || count == 0;
}
"""


@pytest.fixture(scope="module")
def booted(debian_root):
    with Container(debian_root) as container:
        furnish(container)
        container.sh("useradd --create-home member; useradd --create-home stranger")
        yield container


@pytest.fixture
def board(booted, debs):
    """With the package installed and running, and left as it was found."""
    if not booted.path("/usr/bin/tensord").exists():
        booted.apt_install(debs["tensord"])
        booted.sh("usermod -aG tensord member")
    shipped = booted.path(CONFIG).read_bytes()
    yield booted
    print(booted.sh("journalctl --unit='tensord*' --lines=60 --no-pager").stdout)
    if booted.path("/usr/bin/tensord").exists() and (
        booted.path(DROP_IN).exists() or booted.path(CONFIG).read_bytes() != shipped
    ):
        booted.write(CONFIG, shipped)
        booted.sh(f"rm -f {DROP_IN}; systemctl daemon-reload; systemctl restart tensord")


def drop_in(board, settings):
    board.write(DROP_IN, f"[Service]\n{settings}\n")
    board.sh("systemctl daemon-reload; systemctl restart tensord")


def doctor(board, user="member", prefix=""):
    result = board.sh(f"{prefix} tensord doctor --json", user=user, check=False)
    assert not result.stderr
    return result.returncode, json.loads(result.stdout)


def found(findings, check):
    (finding,) = (entry for entry in findings if entry["check"] == check)
    return finding


def status(board):
    code = "import msgspec, tensord; print(msgspec.json.encode(tensord.connect().status()).decode())"
    return json.loads(board.sh(f"python3 -c '{code}'").stdout)


def test_a_member_runs_a_model_straight_after_the_install(board):
    assert board.show("tensord", "ActiveState") == "active"
    with Resident(board, "member") as client:
        client.check_run()
    assert doctor(board)[0] == 0
    assert board.sh(f"stat -c %U /proc/{board.show('tensord', 'MainPID')}").stdout == "tensord\n"
    assert not board.sh("find /dev/shm -mindepth 1").stdout


def test_a_stranger_is_refused_and_the_doctor_names_the_fix(board):
    refusal = board.sh("python3 -c 'import tensord; tensord.connect()'", user="stranger", check=False)
    assert "PermissionDeniedError: no permission to open /run/tensord/control.sock" in refusal.stderr
    code, findings = doctor(board, "stranger")
    assert code == 1
    assert "sudo usermod -aG tensord stranger" in found(findings, "group")["fix"]


def test_the_doctor_notices_a_session_older_than_the_membership(board):
    _, findings = doctor(board, "root", "setpriv --reuid=member --regid=member --clear-groups env HOME=/")
    assert found(findings, "group")["fix"].startswith("log in again")


def test_debians_own_libraries_are_used_and_satisfy_every_requirement(board):
    where = board.sh(
        f"{PYTHON} -c 'import cffi, numpy, zmq; print(cffi.__file__, numpy.__file__, zmq.__file__)'"
    )
    assert all(path.startswith("/usr/lib/python3/dist-packages/") for path in where.stdout.split())
    board.sh(f"{PYTHON} -m pip install --no-index --dry-run 'tensord[kserve,mqtt,web]'")


def test_the_first_connection_starts_the_daemon(board):
    board.sh("systemctl stop tensord.service")
    with Resident(board, "member") as client:
        client.check_run()
    assert board.show("tensord", "ActiveState") == "active"


def test_a_daemon_started_by_hand_leaves_systemds_socket_alone(board):
    board.sh("systemctl stop tensord.service")
    refusal = board.sh("timeout 60 tensord serve", check=False)
    assert (refusal.returncode, "tensord.socket" in refusal.stderr) == (78, True)
    board.sh("systemctl start tensord.service")
    assert status(board)["pid"] == int(board.show("tensord", "MainPID"))


def test_the_doctors_fix_brings_back_a_socket_that_was_deleted(board):
    board.sh("rm /run/tensord/control.sock")
    board.sh(re.search("`sudo (.*?)`", found(doctor(board)[1], "socket")["fix"])[1])
    assert status(board)["pid"] == int(board.show("tensord", "MainPID"))


def test_the_manual_page_has_every_command(board):
    page = board.sh("zcat /usr/share/man/man1/tensord.1.gz").stdout.partition(".SH COMMANDS")[2]
    assert set(re.findall(r"^\.TP\n\.B ([a-z]+)", page, re.MULTILINE)) == set(COMMANDS)


def test_the_watchdog_restarts_a_hung_daemon_and_its_client_resumes(board):
    drop_in(board, "WatchdogSec=5s")
    with Resident(board, "member") as client:
        client.check_run()
        hung, fed = board.show("tensord", "MainPID"), board.show("tensord", "WatchdogTimestampMonotonic")
        wait_until(lambda: int(board.show("tensord", "WatchdogTimestampMonotonic")) > int(fed) + 5e6)
        assert board.show("tensord", "MainPID") == hung, "it was restarted while it was well"

        board.sh(f"kill -STOP {hung}")
        wait_until(lambda: board.show("tensord", "MainPID") not in (hung, "0"))
        client.check_run()
    log = board.sh("journalctl --sync; journalctl --unit=tensord --output=cat").stdout
    assert "Watchdog timeout" in log
    assert "Fatal Python error: Aborted" in log


def test_systemd_never_gives_up_on_a_daemon_that_keeps_dying(board):
    with Resident(board, "member") as client:
        for _ in range(7):  # By default it would after five starts.
            client.check_run()
            killed = board.show("tensord", "MainPID")
            board.sh(f"kill -KILL {killed}")
            wait_until(lambda killed=killed: board.show("tensord", "MainPID") not in (killed, "0"))
        client.check_run()


def containment(board):
    """A prefix for a command. Another uid, its own IPC, PID, network and mounts, and the directory elsewhere."""
    board.write(
        "/srv/contain.sh",
        """
        mount --bind /run/tensord /mnt
        for folder in /run /tmp /dev/shm /etc/tensord /var; do mount -t tmpfs tmpfs $folder; done
        export TENSORD_RUNTIME_DIR=/mnt HOME=/
        exec setpriv --reuid=4242 --regid=4242 "$@"
        """,
    )
    return "unshare --ipc --pid --net --mount --fork --mount-proc sh -e /srv/contain.sh"


def test_a_client_in_a_container_needs_only_the_directory_and_outlives_restarts(board):
    contained = containment(board)
    group = board.path("/run/tensord").stat().st_gid
    inode = board.path("/run/tensord").stat().st_ino
    with Resident(board, "root", f"{contained} --groups={group} python3") as client:
        client.check_run()
        for command in ("restart tensord", "stop tensord.socket tensord; systemctl start tensord"):
            board.sh(f"systemctl {command}")
            assert board.path("/run/tensord").stat().st_ino == inode
            client.check_run()
    assert doctor(board, "root", f"{contained} --groups={group}")[0] == 0
    assert doctor(board, "root", f"{contained} --clear-groups")[0] == 1


def test_reload_serves_a_new_model_and_reports_a_bad_file(board):
    pid = board.show("tensord", "MainPID")
    board.write(CONFIG, SERVED)
    board.sh("systemctl reload tensord")
    wait_until(lambda: [model["state"] for model in status(board)["models"] if model["served"]] == ["ready"])

    board.write(CONFIG, "[modells]\n")
    assert board.sh("systemctl reload tensord", check=False).returncode
    assert "did you mean 'models'" in found(doctor(board)[1], "configuration")["text"]
    board.sh("python3 -c 'import tensord; tensord.connect().open(\"dense\")'", user="member")
    assert board.show("tensord", "MainPID") == pid


def test_a_bad_configuration_is_not_retried_until_a_client_asks(board):
    good = board.path(CONFIG).read_bytes()
    board.write(CONFIG, "[modells]\n")
    assert board.sh("systemctl restart tensord", check=False).returncode
    assert board.show("tensord", "SubState") == "failed"
    code, findings = doctor(board)
    assert code == 1
    assert "did you mean 'models'" in found(findings, "configuration")["text"]

    board.write(CONFIG, good)
    with Resident(board, "member") as client:
        client.check_run()


def test_the_journal_gets_structured_fields(board):
    board.write(CONFIG, '[models.absent]\nmodel_path = "/srv/models/absent.tflite"\n')
    board.sh("systemctl reload tensord")
    line = wait_until(lambda: board.sh("journalctl TENSORD_MODEL=absent --output=json --lines=1").stdout)
    entry = json.loads(line)
    assert (entry["PRIORITY"], entry["_SYSTEMD_UNIT"]) == ("3", "tensord.service")
    assert entry["MESSAGE"].startswith("cannot load the model absent")


def test_a_worker_dies_first_when_memory_runs_out(board):
    pids = board.show("tensord", "MainPID"), wait_until(lambda: status(board)["workers"][0]["pid"])
    supervisor, worker = (int(board.path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in pids)
    assert supervisor <= 0 < worker
    assert board.show("tensord", "OOMPolicy") == "continue"


def test_the_sandbox_admits_accelerators_and_the_doctor_follows_the_daemons_rights(board):
    """The nodes are /dev/null under other names."""
    assert (board.show("tensord", "DevicePolicy"), board.show("tensord", "DeviceAllow")) == ("auto", "")
    board.sh(
        "groupadd --force apex; mkdir /dev/dri; mknod -m 660 /dev/dri/renderD128 c 1 3; mknod -m 660 /dev/apex_0 c 1 3;"
        "chgrp render /dev/dri/renderD128; chgrp apex /dev/apex_0"
    )
    try:
        drop_in(board, "ExecStartPre=/bin/sh -c ': <> /dev/dri/renderD128'")
        apex, render = (entry for entry in doctor(board)[1] if entry["check"] == "node")
        assert render["level"] == "ok"
        assert apex["level"] == "warning"
        assert "/dev/apex_0" in apex["text"]
        assert "sudo usermod -aG apex tensord" in apex["fix"]

        board.sh("usermod -aG apex tensord; systemctl restart tensord")
        assert {entry["level"] for entry in doctor(board)[1] if entry["check"] == "node"} == {"ok"}

        drop_in(board, "PrivateDevices=yes")
        assert all("PrivateDevices" in entry["fix"] for entry in doctor(board)[1] if entry["check"] == "node")
    finally:
        board.sh("rm -r /dev/dri /dev/apex_0; groupdel apex")


def test_runtimes_that_the_administrator_adds_work_in_the_sandbox(board, wheel):
    board.write("/srv/models/dense.onnx", onnx_dense(batch=1))
    run(
        "/usr/bin/python3",
        "-m",
        "pip",
        "download",
        f"--dest={board.root}/srv/wheels",
        f"{wheel}[litert,onnx]",
        cwd="/",
    )
    board.sh(
        f"{PYTHON} -m pip install --no-index --find-links=/srv/wheels --no-compile 'tensord[litert,onnx]'"
    )
    board.sh("systemctl restart tensord")
    with Resident(board, "member", device="litert") as client:
        client.check_run()
    with Resident(
        board, "member", model="/srv/models/dense.onnx", device="onnxruntime", dtype="float32"
    ) as client:
        client.check_run()
    assert not board.sh("dpkg --verify tensord").stdout
    assert board.sh("python3 -c 'import onnxruntime'", check=False).returncode, (
        "it leaked into the system's Python"
    )


def test_cameras_work_in_the_sandbox_for_subscribers_of_other_users_and_containers(board, wheel, tmp_path):
    red = spots.picture(("red", 2, 3))
    write_clip(tmp_path / "clip.mp4", [red] * 10)
    Image.fromarray(red).save(tmp_path / "still.jpg", quality=95)
    models = spots.served(tmp_path).replace(str(tmp_path), "/srv/cameras")
    for file in tmp_path.iterdir():
        board.write(f"/srv/cameras/{file.name}", file.read_bytes())
    download = "/usr/bin/python3", "-m", "pip", "download", f"--dest={board.root}/srv/wheels"
    run(*download, f"{wheel}[video]", cwd="/")
    board.sh(f"{PYTHON} -m pip install --no-index --find-links=/srv/wheels --no-compile 'tensord[video]'")
    # The node is that of /dev/null, so the daemon can open it and then finds that it is no camera.
    board.sh(
        "mknod --mode=660 /dev/video9 c 1 3; chgrp video /dev/video9\n"
        "systemd-run --unit=snapshots python3 -m http.server --bind 127.0.0.1 --directory /srv/cameras 8080\n"
        "echo http://127.0.0.1:8080/still.jpg > /etc/tensord/gate.url\n"
        "chown tensord /etc/tensord/gate.url; chmod 600 /etc/tensord/gate.url"
    )
    board.write(CONFIG, models + CAMERAS)
    board.write("/srv/subscribe.py", SUBSCRIBER)
    board.sh("systemctl restart tensord")
    try:
        assert board.sh("python3 /srv/subscribe.py clip fed", user="member").stdout == "red red\n"
        contained = f"{containment(board)} --groups={board.path('/run/tensord').stat().st_gid}"
        assert board.sh(f"{contained},777 python3 /srv/subscribe.py gate fed").stdout == "red red\n"
        assert (
            "PermissionDenied" in board.sh(f"{contained} python3 /srv/subscribe.py gate", check=False).stderr
        )
        assert (
            "as a V4L2 camera"
            in next(each for each in status(board)["cameras"] if each["name"] == "usb")["error"]
        )
        assert board.path("/var/lib/tensord/track-numbers.json").exists()
    finally:
        board.sh("systemctl stop snapshots; rm -f /dev/video9 /etc/tensord/gate.url /var/lib/tensord/track-*")


def test_it_is_serving_after_a_power_cut(board):
    board.write(CONFIG, SERVED)
    board.reboot()
    assert board.show("tensord", "ActiveState") == "active"
    board.sh("python3 -c 'import tensord; tensord.connect().open(\"dense\")'", user="member")


def test_the_frigate_bridge_is_off_until_enabled_and_answers_from_its_sandbox(board):
    assert (board.show("tensord-frigate", "UnitFileState"), board.show("tensord-frigate", "MainPID")) == (
        "disabled",
        "0",
    )
    board.write("/srv/models/detector.tflite", corpus(DETECTOR).read_bytes())
    board.write(
        "/srv/frigate.py",
        """
import json, zmq
def ask(header, *data):
    link.send_multipart([json.dumps(header).encode(), *data])
    return link.recv_multipart()[-1]
link = zmq.Context().socket(zmq.REQ)
link.RCVTIMEO, link.LINGER = 60_000, 0
link.connect("ipc:///run/tensord-frigate/detector.sock")
ask({"model_request": True, "model_name": "detector.tflite"})
model = open("/srv/models/detector.tflite", "rb").read()
print(ask({"model_data": True, "model_name": "detector.tflite"}, model).decode())
""",
    )
    # An option of the administrator's must not move the socket.
    options = '[Service]\nEnvironment="OPTIONS=--priority high"\n'
    board.write("/run/systemd/system/tensord-frigate.service.d/test.conf", options)
    board.sh("systemctl daemon-reload; systemctl start tensord-frigate")
    try:
        reply = json.loads(board.sh("python3 /srv/frigate.py", user="member").stdout)
        assert reply["model_saved"] and reply["model_loaded"], reply
    finally:
        board.sh("systemctl stop tensord-frigate")
    assert board.show("tensord-frigate", "Result") == "success"


def test_the_kserve_bridge_is_off_until_enabled_and_answers_from_its_sandbox(board):
    assert (board.show("tensord-kserve", "UnitFileState"), board.show("tensord-kserve", "MainPID")) == (
        "disabled",
        "0",
    )
    x = sample(1, "int8")
    request = {"inputs": [{"name": "x", "shape": x.shape, "datatype": "INT8", "data": x.ravel().tolist()}]}
    board.write("/srv/request.json", json.dumps(request))
    board.write(
        "/srv/kserve.py",
        """
from urllib.request import Request, urlopen
body, headers = open("/srv/request.json", "rb").read(), {"Content-Type": "application/json"}
print(urlopen(Request("http://127.0.0.1:8000/v2/models/dense/infer", body, headers)).read().decode())
""",
    )
    board.write(CONFIG, SERVED)
    board.sh("systemctl reload tensord; systemctl start tensord-kserve")
    try:
        reply = json.loads(board.sh("python3 /srv/kserve.py").stdout)
        assert reply["outputs"][0]["data"] == dense(x).ravel().tolist()
    finally:
        board.sh("systemctl stop tensord-kserve")
    assert board.show("tensord-kserve", "Result") == "success"


def test_the_mqtt_bridge_is_off_until_enabled_and_logs_in_from_its_sandbox(board):
    assert board.show("tensord-mqtt", "UnitFileState") == "disabled"
    # The container has a network of its own. This stands in for the broker, and prints what it is sent first.
    listen = 'import socket; print(socket.create_server(("127.0.0.1", 1883)).accept()[0].recv(999))'
    options = "--broker 127.0.0.1 --username me --password-file /etc/tensord/mqtt-password"
    board.write(
        "/run/systemd/system/tensord-mqtt.service.d/test.conf",
        f'[Service]\nEnvironment="OPTIONS={options}"\n',
    )
    board.sh("echo sesame | install --owner=tensord-mqtt --mode=600 /dev/stdin /etc/tensord/mqtt-password")
    try:
        login = board.sh(f"systemctl daemon-reload; systemctl start tensord-mqtt; python3 -c '{listen}'")
        assert "sesame" in login.stdout and "/status" in login.stdout
        wait_until(lambda: "the daemon has no camera" in board.sh("journalctl --unit=tensord-mqtt").stdout)
    finally:
        board.sh("systemctl stop tensord-mqtt; rm /etc/tensord/mqtt-password")
    assert board.show("tensord-mqtt", "Result") == "success"


def test_the_web_bridge_is_off_until_enabled_and_serves_its_page_from_its_sandbox(board):
    assert board.show("tensord-web", "UnitFileState") == "disabled"
    fetch = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read())"
    board.sh("systemctl start tensord-web")
    try:
        address = board.sh("cat /var/lib/tensord-web/web/address").stdout.split()[0]
        assert "<html" in board.sh(f"python3 -c '{fetch}' '{address}'", user="member").stdout
        assert board.sh("cat /var/lib/tensord-web/web/address", user="tensord-bridge", check=False).returncode
        assert address.rpartition("=")[2] not in board.sh("journalctl --unit=tensord-web").stdout
    finally:
        board.sh("systemctl stop tensord-web")
    assert board.show("tensord-web", "Result") == "success"


@pytest.mark.parametrize(
    ("unit", "option"), [("tensord-frigate", "--endpoint"), ("tensord-kserve", "--listen")]
)
def test_a_bridge_with_a_bad_option_stays_failed(board, unit, option):
    drop_in = f"/run/systemd/system/{unit}.service.d/test.conf"
    board.write(drop_in, f'[Service]\nEnvironment="OPTIONS={option} nowhere"\n')
    try:
        board.sh(f"systemctl daemon-reload; ! systemctl start {unit}")
        assert (board.show(unit, "SubState"), board.show(unit, "ExecMainStatus")) == ("failed", "78")
    finally:
        board.sh(f"rm {drop_in}; systemctl daemon-reload; systemctl reset-failed {unit}")


def test_programs_built_against_the_development_packages_run_on_the_library_packages(board, debs, tmp_path):
    libraries = ["libtensord0", "libtensord-nnrt0", "gstreamer1.0-tensord"]
    for name in (*libraries, "libtensord-dev", "libtensord-nnrt-dev"):
        run("dpkg-deb", "--extract", debs[name], tmp_path)
    (folder,) = tmp_path.rglob("pkgconfig")

    def build(source, module):
        query = [program("pkg-config"), f"--with-path={folder}", "--cflags", "--libs", module]
        flags = [*run(*query).stdout.split(), f"-Wl,-rpath-link={folder.parent}"]
        run(program("cc"), source, *flags, "-o", board.root / "srv" / source.stem)

    build(ROOT / "client/c/examples/run.c", "tensord")
    (tmp_path / "devices.c").write_text(COUNT_DEVICES)
    build(tmp_path / "devices.c", "neural_network_runtime")
    x = sample(1, "int8")
    board.write("/srv/x.bin", x.tobytes())
    board.apt_install(*(debs[name] for name in libraries), "gstreamer1.0-tools")
    try:
        output = board.sh(f"/srv/run {MODEL} /srv/x.bin | od -An -v -td1", user="member").stdout
        assert list(map(int, output.split())) == dense(x).ravel().tolist()
        board.sh("/srv/devices", user="member")
        assert "libgsttensord.so" in board.sh("gst-inspect-1.0 tensordinfer", user="member").stdout
    finally:
        board.sh(f"apt-get purge -y {' '.join(libraries)}")


def test_the_package_is_for_one_minor_release_of_python_as_the_manual_says(debs):
    depends = run("dpkg-deb", "--field", debs["tensord"], "Depends").stdout
    least, beyond = (int(re.search(rf"python3 \({sign} 3\.(\d+)", depends)[1]) for sign in (">=", "<<"))
    assert beyond == least + 1
    assert "build the package again on the new release" in (ROOT / "docs/guide/deployment.md").read_text()


def next_release(package, folder):
    """With a changed default configuration, which is when dpkg could replace the user's."""
    tree = folder / "tree"
    run("dpkg-deb", "--raw-extract", package, tree)
    control = tree / "DEBIAN/control"
    control.write_text(re.sub(r"^Version: .*", r"\g<0>+1", control.read_text(), flags=re.MULTILINE))
    with (tree / CONFIG.lstrip("/")).open("a") as config:
        config.write("# A new remark.\n")
    run("dpkg-deb", "--build", "-Znone", tree, folder / "tensord_next.deb")
    shutil.rmtree(tree)
    return folder / "tensord_next.deb"


def test_upgrade_and_removal_keep_the_configuration_and_purge_leaves_nothing(board, debs, tmp_path):
    added = "/usr/lib/tensord/env/lib/python3.*/site-packages"
    board.write(CONFIG, SERVED)
    board.sh(f"cd {added}; touch added_by_hand.py; systemctl enable --now tensord-frigate")
    with Resident(board, "member") as client:
        client.check_run()
        before = {unit: board.show(unit, "MainPID") for unit in ("tensord", "tensord-frigate")}
        upgrade = board.apt_install(next_release(debs["tensord"], tmp_path))
        assert "warning" not in upgrade.stdout + upgrade.stderr
        assert all(board.show(unit, "MainPID") not in (pid, "0") for unit, pid in before.items())
        client.check_run()
    assert board.path(CONFIG).read_text() == SERVED
    board.sh(f"{PYTHON} -c 'import added_by_hand'")

    board.sh("apt-get remove -y tensord")
    assert board.path(CONFIG).read_text() == SERVED
    assert not board.sh("systemctl list-units --state=active --no-legend 'tensord*'").stdout

    board.sh("apt-get purge -y tensord")
    assert not board.sh("find /etc /usr /var /run -name '*tensord*' -not -path '/run/systemd/*'").stdout
