"""A real API server accepts the manifests. It has no nodes: test_containers.py runs the pods' containers."""

import contextlib
import json
import subprocess

import pytest

from tests.support.container import run
from tests.support.needs import ROOT, program
from tests.support.ports import reserved_port
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("kubernetes"), pytest.mark.timeout(300)]

MANIFESTS = ROOT / "packaging/kubernetes"


@pytest.fixture(scope="module")
def ports():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(reserved_port()) for _ in range(3)]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory, ports):
    etcd, server, client = map(program, ("etcd", "kube-apiserver", "kubectl"))
    folder = tmp_path_factory.mktemp("kubernetes")
    store_port, peer_port, port = ports
    store, peer = f"http://127.0.0.1:{store_port}", f"http://127.0.0.1:{peer_port}"
    run(program("openssl"), "genrsa", "-out", folder / "accounts.key", "2048")
    (folder / "tokens.csv").write_text("secret,tester,1,system:masters\n")
    (folder / "kubeconfig").touch()

    def kubectl(*words, **keywords):
        access = [f"--server=https://127.0.0.1:{port}", "--token=secret", "--insecure-skip-tls-verify"]
        return run(
            client, *access, f"--kubeconfig={folder}/kubeconfig", f"--cache-dir={folder}", *words, **keywords
        )

    with contextlib.ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, cwd=folder))
            stack.callback(process.kill)

        start(
            *(etcd, f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster=default={peer}",
        )
        start(
            *(server, f"--etcd-servers={store}", "--bind-address=127.0.0.1", f"--secure-port={port}"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--cert-dir=."),
            *("--token-auth-file=tokens.csv", "--service-cluster-ip-range=192.0.2.0/24"),
            *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
            "--service-account-issuer=tensord-test",
        )
        wait_until(lambda: kubectl("get", "--raw=/readyz", check=False).returncode == 0, timeout=180)
        applied = kubectl("apply", "--validate=strict", "--warnings-as-errors", "--kustomize", MANIFESTS)
        assert applied.stdout.count(" created") == 4
        # On a cluster a controller makes this.
        kubectl("create", "serviceaccount", "default", "--namespace=tensord")
        yield kubectl


def stored(kubectl, kind):
    (item,) = json.loads(kubectl("get", kind, "--namespace=tensord", "--output=json").stdout)["items"]
    return item


def test_the_daemonsets_pod_and_the_example_client_are_admitted(kubectl):
    pod = {"apiVersion": "v1", "kind": "Pod"} | stored(kubectl, "daemonset")["spec"]["template"]
    pod["metadata"]["name"] = "on-one-node"
    create = ["create", "--namespace=tensord", "--validate=strict", "--warnings-as-errors", "--filename"]
    assert "created" in kubectl(*create, "-", input=json.dumps(pod)).stdout
    assert "created" in kubectl(*create, MANIFESTS / "client.yaml").stdout


def test_the_service_and_the_configuration_reach_the_pod(kubectl):
    template = stored(kubectl, "daemonset")["spec"]["template"]
    service = stored(kubectl, "service")["spec"]
    assert service["selector"].items() <= template["metadata"]["labels"].items()
    ports = [port["name"] for one in template["spec"]["containers"] for port in one.get("ports", [])]
    assert [port["targetPort"] for port in service["ports"]] == ports
    mounted = [volume["configMap"]["name"] for volume in template["spec"]["volumes"] if "configMap" in volume]
    assert mounted == [stored(kubectl, "configmap")["metadata"]["name"]]
