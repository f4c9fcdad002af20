"""Options, the password file, and names in topics."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import tensord
from tensord_daemon.bridges.mqtt import topics
from tensord_daemon.bridges.mqtt.broker import BrokerAddress, BrokerLogin, tls_context


@given(st.sets(st.text("a/+#%$2Ff \0\n\ufffeé", max_size=4), min_size=2, max_size=10))
@example({"a/b", "a%2Fb", "a_b", "A/b", "", "%", "%25", "x" * 70_000, "x" * 70_001})
def test_each_name_is_one_level_of_its_own(names):
    levels = set(map(topics.level, names))
    assert len(levels) == len(names)
    assert all(0 < len(each) < 300 and each.isprintable() and set(each).isdisjoint("/+#") for each in levels)


def test_ordinary_names_stay_as_they_are():
    names = ["traffic light", "Küche", "a/b #1+"]
    assert list(map(topics.level, names)) == ["traffic light", "Küche", "a%2Fb %231%2B"]


@pytest.mark.parametrize("prefix", ["", "a//b", "/a", "a/#", "+", "$SYS", "a\nb"])
def test_a_prefix_that_is_no_plain_topic_is_refused(prefix):
    assert topics.checked_prefix("--topic-prefix", "home/cameras/") == "home/cameras"
    with pytest.raises(tensord.ConfigError, match="--topic-prefix"):
        topics.checked_prefix("--topic-prefix", prefix)


def test_boards_with_one_host_name_get_different_names(monkeypatch, tmp_path):
    monkeypatch.setattr("socket.gethostname", lambda: "raspberrypi.local")
    monkeypatch.setattr(topics, "_MACHINE_ID", tmp_path / "id")
    names = [topics.board_name(None)]
    for machine in ("a" * 32, "b" * 32):
        (tmp_path / "id").write_text(machine)
        names.append(topics.board_name(None))
    assert names[0] == "raspberrypi" and len(set(names)) == 3


@pytest.mark.parametrize(
    ("text", "tls", "expected"),
    [
        ("hub", False, ("hub", 1883, False)),
        ("hub", True, ("hub", 8883, True)),
        ("hub:8883", False, ("hub", 8883, True)),
        ("[::1]:1884", False, ("::1", 1884, False)),
        ("MQTTS://Hub.local:443/", False, ("hub.local", 443, True)),
    ],
)
def test_a_broker_is_named_as_people_do(text, tls, expected):
    assert BrokerAddress.parse(text, tls=tls) == BrokerAddress(*expected)


@pytest.mark.parametrize(
    "text", ["", "::1", "hub:0", "hub:x", "hub:70000", "a..b", "http://hub", "hub/a", "me:secret@hub"]
)
def test_any_other_broker_is_refused_without_quoting_a_password(text):
    with pytest.raises(tensord.ConfigError, match="--broker") as refusal:
        BrokerAddress.parse(text, tls=False)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("text", ["#pä ss", "#pä ss\n", "\ufeff#pä ss\r\n", "\n#pä ss \n\n"])
def test_a_password_file_is_read_however_it_was_saved(tmp_path, text):
    (tmp_path / "password").write_bytes(text.encode())
    assert BrokerLogin("me", tmp_path / "password").read_password() == "#pä ss"


@pytest.mark.parametrize(
    "data", [b"", b"me\nsecret", b"me\rsecret", "secret".encode("utf-16"), b"s\0e\0", b"secret" * 2000, None]
)
def test_a_file_that_is_not_one_password_is_refused_without_quoting_it(tmp_path, data):
    if data is not None:
        (tmp_path / "password").write_bytes(data)
    with pytest.raises(tensord.ConfigError, match="the password file") as refusal:
        BrokerLogin("me", tmp_path / "password")
    assert "secret" not in str(refusal.value)


def test_an_option_that_lacks_its_partner_or_its_file_is_refused(tmp_path):
    with pytest.raises(tensord.ConfigError, match="needs a --username"):
        BrokerLogin(None, tmp_path)
    with pytest.raises(tensord.ConfigError, match="needs a --cert-file"):
        tls_context(None, None, tmp_path)
    with pytest.raises(tensord.ConfigError, match=r"--ca-file .*No such file"):
        tls_context(tmp_path / "absent", None, None)
