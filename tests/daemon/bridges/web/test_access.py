"""Who gets in, and where the token goes."""

import os
import socket
import stat
import subprocess
import sys
import urllib.parse

import psutil
import pytest

from tensord import ConfigError
from tensord_daemon.bridges.access import ListenAddress
from tensord_daemon.bridges.web.tokens import kept_token, page_addresses
from tensord_daemon.cli import main
from tests.support.needs import ROOT

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec_WebSocket_Version": "13",
    "Sec_WebSocket_Key": "A" * 22 + "==",
}


@pytest.mark.parametrize(
    "path", ["hello", "live", "events/1/snapshot", "events/1/thumbnail", "answer", "x/y"]
)
def test_everything_but_the_pages_own_files_needs_the_token(bridge, path):
    body = b"photo" if path == "answer" else None
    status, error = bridge.refusal(f"/api/{path}?token={bridge.token}", body, Authorization=None)
    assert (status, error) == (401, "the page needs a token; open the address that the bridge printed")
    for wrong in (bridge.token[:-1], bridge.token + "0", bridge.token.upper(), "\xe9"):
        status, error = bridge.refusal(f"/api/{path}", body, Authorization=f"Bearer {wrong}")
        assert status == 401 and error.startswith("the token is wrong")
    assert bridge.request("/api/hello")[0] == 200


def test_a_websocket_needs_the_token_and_the_pages_origin(bridge):
    def status(protocols, **headers):
        headers |= {"Authorization": None, "Sec_WebSocket_Protocol": protocols}
        return bridge.request("/api/live", **UPGRADE, **headers)[0]

    offer = f"token.{bridge.token.encode().hex()}"
    assert status(f"tensord, {offer}", Origin=f"http://{bridge.address}") == 101
    assert status(f"tensord, {offer}", Origin="http://other.example") == 403
    assert status(f"tensord, {offer}0") == status("tensord") == 401
    assert status(offer) == 400 and offer not in bridge.log()


@pytest.mark.parametrize(
    "host", ["localhost:9", "LOCALHOST.", "192.0.2.7:80", "[::1]:8642", "board.example", socket.gethostname()]
)
def test_addresses_and_known_names_pass(bridge, host):
    for scheme in ("http", "https"):
        assert bridge.request("/api/hello", Host=host, Origin=f"{scheme}://{host}")[0] == 200


@pytest.mark.parametrize("host", ["other.example", "localhost.other.example", "127.0.0.1.other.example:80"])
def test_a_foreign_name_gets_not_even_the_page(bridge, host):
    for path in ("/", "/api/hello"):
        status, error = bridge.refusal(path, Host=host)
        assert status == 403 and host.partition(":")[0] in error and "--allow-host" in error


@pytest.mark.parametrize("host", ["", "a@localhost", "localhost/x", "<b>"])
def test_a_malformed_host_is_refused(bridge, host):
    assert bridge.refusal("/", Host=host) == (400, "the request has no valid Host header")


@pytest.mark.parametrize(
    "origin", ["null", "", "http://other.example", "http://127.0.0.1:1", "http://127.0.0.1"]
)
def test_another_origin_is_refused_even_with_the_token(bridge, origin):
    status, error = bridge.refusal("/api/answer?model=parcels", b"photo", Origin=origin)
    assert status == 403 and "another origin" in error


def test_the_page_comes_whole_from_the_package_under_a_strict_policy(bridge):
    for file in (ROOT / "daemon/tensord_daemon/bridges/web/page").iterdir():
        status, headers, body = bridge.request(f"/{file.name}", Authorization=None)
        assert (status, body) == (200, file.read_bytes())
        policy = headers["Content-Security-Policy"]
        assert (
            "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        )
        assert headers["Cache-Control"] == "no-store" and "Set-Cookie" not in headers
    for path in ("/app.py", "/..%2Fapp.py", "/../app.py"):
        assert bridge.request(path)[0] == 404


def test_only_its_user_can_find_the_token(bridge):
    assert bridge.url == f"http://{bridge.address}/#token={bridge.token}"
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in bridge.folder.glob("web/*")}
    assert modes == {"token": 0o600, "address": 0o600}
    process = psutil.Process(bridge.process.pid)
    assert bridge.token not in repr((process.cmdline(), process.environ(), bridge.log()))
    assert str(bridge.folder / "web/address") in bridge.log()


def test_the_token_is_made_once(tmp_path):
    token = kept_token(tmp_path / "a/web")
    assert len(token) >= 32 and kept_token(tmp_path / "a/web") == token != kept_token(tmp_path / "b")
    with pytest.raises(ConfigError, match="--state-dir"):
        kept_token(tmp_path / "b/token/web")


def test_the_addresses_are_ones_that_a_browser_can_open():
    def addresses(family, host):
        return page_addresses(ListenAddress(family, (host, 80)), b"a&b+c")

    assert addresses(socket.AF_INET6, "::1") == ["http://[::1]:80/#token=a%26b%2Bc"]
    hosts = {urllib.parse.urlsplit(each).hostname for each in addresses(socket.AF_INET, "0.0.0.0")}
    assert {"127.0.0.1", socket.gethostname().lower()} <= hosts and "0.0.0.0" not in hosts


@pytest.mark.system
@pytest.mark.parametrize("is_journal", [False, True])
def test_the_address_is_printed_but_never_into_the_journal(tmp_path, is_journal):
    pytest.importorskip("aiohttp")
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfthe-owners-own-token\r\n")
    options = ["--listen=127.0.0.1:0", f"--state-dir={tmp_path}/state", f"--token-file={tmp_path}/token"]
    with (tmp_path / "out").open("w") as out:
        info = os.fstat(out.fileno())
        env = os.environ | {"JOURNAL_STREAM": f"{info.st_dev}:{info.st_ino}" if is_journal else ""}
        command = [sys.executable, "-m", "tensord_daemon", "bridge", "web", *options]
        with subprocess.Popen(command, env=env, stdout=out, stderr=subprocess.PIPE, text=True) as process:
            assert any("listening at" in line for line in process.stderr)
            process.terminate()
    address = (tmp_path / "state/address").read_text()
    assert process.returncode == 0 and address.endswith("/#token=the-owners-own-token\n")
    printed = (tmp_path / "out").read_text()
    assert printed == "" if is_journal else address in printed


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--listen=8642", "HOST:PORT"),
        ("--listen={taken}", "choose another with --listen"),
        ("--token-file=/nonexistent", "cannot read the token file"),
        ("--state-dir=/dev/null/web", "--state-dir"),
    ],
)
def test_an_option_that_cannot_work_is_named(bridge, monkeypatch, caplog, option, message):
    monkeypatch.setattr("tensord_daemon.logs.configure", lambda level: None)
    assert (
        main(["bridge", "web", "--listen=127.0.0.1:0", option.format(taken=bridge.address)]) == os.EX_CONFIG
    )
    assert message in caplog.text
