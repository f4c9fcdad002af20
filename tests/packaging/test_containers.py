"""The image, built on a Debian that debootstrap made, and run as the compose file and the DaemonSet run it."""

import json
import os
import sys

import numpy as np
import pytest
import yaml

from tests.support.container import folder_in_memory, run
from tests.support.needs import ROOT
from tests.support.podman import Podman
from tests.support.subjects import dense, sample, tflite_dense
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("packaging"), pytest.mark.timeout(900)]

HTTP_CLIENT = """
import sys, urllib.request
url, token, body = sys.argv[1:]
headers = {"Authorization": f"Bearer {token}"} if token else {}
print(urllib.request.urlopen(urllib.request.Request(url, body.encode() or None, headers)).read().decode())
"""


@pytest.fixture(scope="module")
def podman(debian_root):
    with folder_in_memory() as folder, Podman(folder) as podman:
        podman.import_root(debian_root, "localhost/base")
        containerfile = ROOT / "packaging/container/Containerfile"
        podman.build("--build-arg=BASE=localhost/base", "--tag=tensord", f"--file={containerfile}", ROOT)
        yield podman


@pytest.fixture(autouse=True)
def _remove_containers(podman):
    yield
    for container in podman("ps", "--all", "--quiet").stdout.split():
        podman("rm", "--force", "--time=0", "--depend", "--ignore", container)


def test_the_image_has_the_usual_runtimes_and_no_compiler(podman):
    def inside(*command):
        return podman("run", "--rm", "--network=none", "--entrypoint=", "tensord", *command, check=False)

    devices = json.loads(inside("tensord", "devices", "--json").stdout)
    assert {device["name"] for device in devices if device["available"]} == {
        "native",
        "litert",
        "onnxruntime",
    }
    assert inside("id", "--user").stdout == "10001\n"
    assert inside("sh", "-c", "command -v cc").stdout == ""


def test_the_compose_files_client_is_served_by_its_daemon(podman):
    pytest.importorskip("podman_compose")
    compose = [sys.executable, "-m", "podman_compose", "--in-pod=false", "--project-name=test"]
    compose += [f"--podman-path={podman.program}", "--file", ROOT / "packaging/container/compose.yaml"]
    run(*compose, "up", "--detach", "--no-build", env=podman.env, timeout=120)

    wait_until(lambda: "Next, try your own model" in podman("logs", "test_client_1").stdout, timeout=120)
    assert "digits.tflite" in podman("logs", "test_tensord_1").stderr
    podman("healthcheck", "run", "test_tensord_1")

    # As process 1 the daemon gets only the signals that it handles, and would otherwise be killed in the end.
    podman("stop", "--time=60", "test_tensord_1")
    assert podman("inspect", "--format={{.State.ExitCode}}", "test_tensord_1").stdout == "0\n"


def as_podman_words(pod, container, volumes):
    """What follows `podman run` to do as a kubelet does, for the fields that our manifests use."""
    security = pod["securityContext"] | container.get("securityContext", {})
    capabilities = security.get("capabilities", {})
    words = [f"--name={container['name']}", f"--user={security['runAsUser']}:{security['runAsGroup']}"]
    words += [f"--group-add={group}" for group in security.get("supplementalGroups", [])]
    words += [f"--cap-drop={name}" for name in capabilities.get("drop", [])]
    words += [f"--cap-add={name}" for name in capabilities.get("add", [])]
    if security.get("readOnlyRootFilesystem"):
        words += ["--read-only", "--read-only-tmpfs=false"]
    if security.get("allowPrivilegeEscalation") is False:
        words.append("--security-opt=no-new-privileges")
    for mount in container["volumeMounts"]:
        access = "ro" if mount.get("readOnly") else "rw"
        words.append(f"--volume={volumes / mount['name']}:{mount['mountPath']}:{access}")
    if "command" in container:
        words.append(f"--entrypoint={json.dumps(container['command'])}")
    return ["--network=none", *words, container["image"], *container.get("args", [])]


def test_the_daemonsets_containers_pass_their_probes_and_serve_the_node_and_the_service(podman, tmp_path):
    manifests = ROOT / "packaging/kubernetes"
    pod = yaml.safe_load((manifests / "daemonset.yaml").read_text())["spec"]["template"]["spec"]
    group = pod["securityContext"]["fsGroup"]
    for volume in pod["volumes"]:
        (folder := tmp_path / volume["name"]).mkdir()
        folder.chmod(0o777 if "emptyDir" in volume else 0o755)
    (tmp_path / "models/dense.tflite").write_bytes(tflite_dense("int8"))
    served = '[models.dense]\nmodel_path = "/srv/models/dense.tflite"\n'
    (tmp_path / "config/tensord.toml").write_text((manifests / "tensord.toml").read_text() + served)
    token = "0123456789abcdef" * 4
    (tmp_path / "token/token").write_text(token)
    os.chown(tmp_path / "token/token", 0, group)
    (tmp_path / "token/token").chmod(
        next(v["secret"]["defaultMode"] for v in pod["volumes"] if "secret" in v)
    )

    for container in pod["initContainers"]:
        podman("run", *as_podman_words(pod, container, tmp_path))
    daemon, bridge = pod["containers"]
    for container in (daemon, bridge):
        podman("run", "--detach", *as_podman_words(pod, container, tmp_path))

    def ask(path, token="", body=""):
        url = f"http://127.0.0.1:{bridge['ports'][0]['containerPort']}{path}"
        return podman("exec", bridge["name"], "python", "-c", HTTP_CLIENT, url, token, body, check=False)

    def passes(container, probe):
        if "httpGet" in probe:
            return ask(probe["httpGet"]["path"]).returncode == 0
        return podman("exec", container["name"], *probe["exec"]["command"], check=False).returncode == 0

    probes = [(one, one[key]) for one in (daemon, bridge) for key in one if key.endswith("Probe")]
    assert len(probes) == 5
    wait_until(lambda: all(passes(*probe) for probe in probes), timeout=120)

    x = sample(1, "int8", batch=2)
    name = json.loads(ask("/v2/models/dense", token).stdout)["inputs"][0]["name"]
    request = json.dumps(
        {"inputs": [{"name": name, "datatype": "INT8", "shape": x.shape, "data": x.tolist()}]}
    )
    (output,) = json.loads(ask("/v2/models/dense/infer", token, request).stdout)["outputs"]
    assert np.array_equal(np.reshape(output["data"], output["shape"]), dense(x))
    assert "401" in ask("/v2/models/dense/infer", "", request).stderr

    client = yaml.safe_load((manifests / "client.yaml").read_text())["spec"]
    words = as_podman_words(client, client["containers"][0], tmp_path)
    assert "Next, try your own model" in podman("run", "--rm", *words).stdout
    outsider = podman("run", *(word for word in words if not word.startswith("--group-add")), check=False)
    assert outsider.returncode and "group" in outsider.stderr
