"""The connection to a real mosquitto, which is absent, refuses, restarts, or is cut off."""

import contextlib
import itertools
import logging
import select
import signal
import socket
import threading

import pytest

from tensord_daemon.bridges.mqtt.broker import Broker, BrokerAddress, BrokerLogin, tls_context
from tensord_daemon.bridges.mqtt.outbox import BrokerOutbox
from tensord_daemon.bridges.mqtt.topics import BoardTopics
from tests.support.container import run
from tests.support.mosquitto import Mosquitto, Subscriber
from tests.support.needs import program
from tests.support.waiting import wait_until

pytest.importorskip("paho.mqtt")
from tensord_daemon.bridges.mqtt import link

TOPICS = BoardTopics("tensord", "pi")
CONNECTED = "publishing to"
UNKNOWN_VERSION = b"\x20\x02\x00\x01"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(link, "_SHORTEST_PAUSE", 0.02)
    monkeypatch.setattr(link, "_LONGEST_PAUSE", 0.05)


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO)
    return lambda text: wait_until(lambda: text in caplog.text)


@contextlib.contextmanager
def linked(port, *, host="127.0.0.1", username=None, password_file=None, tls=None):
    """Gives the outbox."""
    outbox = BrokerOutbox(1000, TOPICS.missed_events)
    address, login = BrokerAddress(host, port, bool(tls)), BrokerLogin(username, password_file)
    made = link.BrokerLink(Broker(address, login, tls), TOPICS, outbox, lambda *_: None)
    thread = threading.Thread(target=made.run, daemon=True)
    thread.start()
    try:
        yield outbox
    finally:
        made.stop()
        thread.join(60)
    assert not thread.is_alive()


def add_events(outbox, numbers):
    for number in numbers:
        outbox.add_event("events", b"%d" % number)


@contextlib.contextmanager
def server(serve):
    """Calls `serve` with each connection in turn. Gives the port."""

    def accept():
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                return
            with connection, contextlib.suppress(OSError):
                serve(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def relay(near, port, loses=lambda is_request: False, answer_to_5=None):
    """Carries a connection to the broker, until `loses` says that a read is lost.

    With `answer_to_5` it stands for a broker that knows only MQTT 3.1.1, and answers the newer version so.
    """
    if answer_to_5 is not None and b"MQTT\x05" in near.recv(999, socket.MSG_PEEK):
        near.recv(999)
        return near.sendall(answer_to_5)
    with socket.create_connection(("127.0.0.1", port)) as far:
        while True:
            source = select.select([near, far], [], [])[0][0]
            if not (data := source.recv(64)) or loses(source is near):
                return None
            (far if source is near else near).sendall(data)


def test_events_wait_for_an_absent_broker_and_arrive_once_and_in_order(tmp_path, logged, caplog):
    with Mosquitto(tmp_path) as broker, Subscriber(broker.port) as heard:
        broker.stop()
        with linked(broker.port) as outbox:
            add_events(outbox, range(50))
            logged(f"cannot reach the broker at 127.0.0.1:{broker.port}: Connection refused")
            broker.start()
            wait_until(lambda: len(heard.payloads("events")) >= 50)
            heard.flush()
            broker.stop()
            add_events(outbox, range(50, 100))
            broker.start()
            wait_until(lambda: b"99" in heard.payloads("events"))
        assert heard.events("events") == list(range(100))
        heard.await_latest({TOPICS.status: b"offline"})


def test_a_bridge_that_is_stopped_between_two_attempts_still_delivers(tmp_path, logged, monkeypatch):
    monkeypatch.setattr(link, "_SHORTEST_PAUSE", 3600)
    with Mosquitto(tmp_path) as broker, Subscriber(broker.port) as heard:
        broker.stop()
        with linked(broker.port) as outbox:
            logged("cannot reach")
            add_events(outbox, range(30))
            broker.start()
        wait_until(lambda: heard.events("events") == list(range(30)))


def test_a_broker_that_has_forgotten_everything_gets_the_retained_topics_again(tmp_path):
    with Mosquitto(tmp_path) as broker, linked(broker.port) as outbox:
        outbox.retain("count", b"2")
        with Subscriber(broker.port) as heard:
            heard.await_latest({"count": b"2"})
        broker.stop(signal.SIGKILL)
        assert not broker.database.exists()
        broker.start()
        with Subscriber(broker.port) as heard:
            heard.await_latest({"count": b"2"})


@pytest.mark.parametrize("version", ["5", "3.1.1"])
@pytest.mark.parametrize("loses_requests", [True, False])
def test_a_connection_that_breaks_in_mid_flight_neither_loses_nor_repeats_an_event(
    tmp_path, logged, caplog, loses_requests, version
):
    cuts = []

    def serve(near):
        """Each of the first connections carries a few more reads than the one before, and loses the next."""
        reads = itertools.count()

        def loses(is_request):
            if CONNECTED not in caplog.text or len(cuts) == 6 or is_request != loses_requests:
                return False
            if is_lost := next(reads) > len(cuts):
                cuts.append(near)
            return is_lost

        relay(near, broker.port, loses, None if version == "5" else UNKNOWN_VERSION)

    with (
        Mosquitto(tmp_path) as broker,
        Subscriber(broker.port) as heard,
        server(serve) as port,
        linked(port) as outbox,
    ):
        add_events(outbox, range(200))
        wait_until(lambda: b"199" in heard.payloads("events"))
        assert len(cuts) == 6 and heard.events("events") == list(range(200))
    assert f"in MQTT {version}" in caplog.text and "does not take" not in caplog.text


@pytest.mark.parametrize(
    "answer", [UNKNOWN_VERSION, b"", b"\x20\x02\x00\x00"], ids=["refuses", "hangs up", "accepts in 3.1.1"]
)
def test_a_broker_that_does_not_know_mqtt_5_is_spoken_to_in_3_1_1(tmp_path, caplog, answer):
    with (
        Mosquitto(tmp_path) as broker,
        Subscriber(broker.port) as heard,
        server(lambda near: relay(near, broker.port, answer_to_5=answer)) as port,
    ):
        with linked(port) as outbox:
            outbox.retain(TOPICS.status, b"online")
            add_events(outbox, range(20))
        heard.await_latest({TOPICS.status: b"offline", "events": b"19"})
        assert heard.events("events") == list(range(20)) and not caplog.text


def test_a_broker_may_be_replaced_by_an_older_one(tmp_path, logged):
    answers = [None]
    with (
        Mosquitto(tmp_path) as broker,
        server(lambda near: relay(near, broker.port, answer_to_5=answers[-1])) as port,
        linked(port),
    ):
        logged("in MQTT 5")
        answers.append(UNKNOWN_VERSION)
        broker.stop()
        broker.start()
        logged("in MQTT 3.1.1")


def test_events_pass_an_old_broker_that_hangs_up_on_a_snapshot(tmp_path, logged):
    with (
        Mosquitto(tmp_path, "allow_anonymous true\nmax_packet_size 1000") as broker,
        Subscriber(broker.port) as heard,
        server(lambda near: relay(near, broker.port, answer_to_5=UNKNOWN_VERSION)) as port,
        linked(port) as outbox,
    ):
        outbox.retain("snapshot", bytes(2000), qos=0)
        logged("give --no-snapshots")
        add_events(outbox, range(20))
        wait_until(lambda: heard.events("events") == list(range(20)))


def test_events_that_the_brokers_access_list_denies_are_reported_and_counted(tmp_path, logged):
    (tmp_path / "acl").write_text("topic readwrite tensord/#\n")
    with (
        Mosquitto(tmp_path, f"allow_anonymous true\nacl_file {tmp_path}/acl") as broker,
        Subscriber(broker.port) as heard,
        linked(broker.port) as outbox,
    ):
        add_events(outbox, range(50))
        logged("the broker does not take events: Not authorized")
        heard.await_latest({TOPICS.missed_events: b"50"})


def test_a_refused_login_is_told_once_and_a_mended_password_file_is_taken_up(tmp_path, logged, caplog):
    (tmp_path / "users").touch()
    run(program("mosquitto_passwd"), "-b", tmp_path / "users", "me", "pä ss")
    password = tmp_path / "password"
    password.write_text("wrong secret\n")
    with (
        Mosquitto(tmp_path, f"password_file {tmp_path}/users") as broker,
        linked(broker.port, username="me", password_file=password),
    ):
        broker.await_log("not authorised", 3)
        assert caplog.text.count("refused the login of 'me'") == 1 and "secret" not in caplog.text
        password.write_text("pä ss\r\n", encoding="utf-8")
        logged(CONNECTED)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("max_packet_size 1000", "does not take snapshot: it has 2018 bytes"),
        ("message_size_limit 1000", CONNECTED),
        ("max_qos 1", CONNECTED),
        ("max_inflight_messages 1", CONNECTED),
        ("acl_file ACL", "does not take tensord/pi/missed_events: Not authorized"),
    ],
)
def test_a_brokers_limits_hold_up_nothing_else(tmp_path, logged, caplog, setting, message):
    (tmp_path / "acl").write_text("topic readwrite events\ntopic write tensord/pi/status\n")
    settings = f"allow_anonymous true\n{setting.replace('ACL', str(tmp_path / 'acl'))}"
    with (
        Mosquitto(tmp_path, settings) as broker,
        Subscriber(broker.port) as heard,
        linked(broker.port) as outbox,
    ):
        outbox.retain("snapshot", bytes(2000), qos=0)
        add_events(outbox, range(20))
        wait_until(lambda: heard.events("events") == list(range(20)))
        logged(message)
        assert caplog.text.count(CONNECTED) == 1


def test_two_bridges_with_one_name_are_told_so(tmp_path, logged):
    with Mosquitto(tmp_path) as broker, linked(broker.port), linked(broker.port):
        logged("if another bridge is also named 'pi', give each a --name")


@pytest.mark.parametrize("answer", [b"HTTP/1.1 400 Bad Request\r\n\r\n" * 9, b"\x20\x03\x00\x77\x00", b""])
def test_a_server_that_is_no_broker_is_named(logged, answer):
    with server(lambda connection: connection.recv(999) and connection.send(answer)) as port, linked(port):
        logged(" MQTT")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Certificates for 127.0.0.1, each its own authority."""
    folder = tmp_path_factory.mktemp("keys")
    for name in ("broker", "board"):
        words = f"req -x509 -newkey ed25519 -nodes -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        run(program("openssl"), *words.split(), "-keyout", f"{name}.key", "-out", f"{name}.pem", cwd=folder)
    return folder


@pytest.mark.parametrize(
    ("host", "files", "message"),
    [
        ("127.0.0.1", ("broker.pem", "board.pem", "board.key"), CONNECTED),
        ("localhost", ("broker.pem", "board.pem", "board.key"), "is not trusted: Hostname mismatch"),
        ("127.0.0.1", (None, "board.pem", "board.key"), "is not trusted: self"),
        ("127.0.0.1", ("broker.pem", None, None), "give --cert-file"),
        ("127.0.0.1", None, "give --tls"),
    ],
)
def test_tls_verifies_the_broker(tmp_path, keys, logged, caplog, host, files, message):
    settings = f"certfile {keys}/broker.pem\nkeyfile {keys}/broker.key\ncafile {keys}/board.pem\n"
    tls = files and tls_context(*(name and keys / name for name in files))
    with (
        Mosquitto(tmp_path, settings + "require_certificate true\nallow_anonymous true") as broker,
        linked(broker.port, host=host, tls=tls) as outbox,
    ):
        outbox.retain("snapshot", bytes(4 << 20), qos=0)
        add_events(outbox, range(20))
        logged(message)
        wait_until(lambda: bool(outbox.waiting_events) != (message == CONNECTED))
    assert caplog.text.count(CONNECTED) == (message == CONNECTED)


def test_tls_never_falls_back_to_a_plain_connection(tmp_path, logged):
    with Mosquitto(tmp_path) as broker, linked(broker.port, tls=tls_context(None, None, None)):
        logged("is that its port for TLS?")
        assert "New client connected" not in broker.log()
