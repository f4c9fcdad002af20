"""The KServe bridge's parsers and its rules for listening. Nothing here opens a socket."""

import argparse
import json

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tensord import ConfigError, InvalidArgumentError
from tensord_daemon.bridges.access import ListenAddress, read_token
from tensord_daemon.bridges.kserve import wire
from tensord_daemon.cli import bridge

DTYPES = st.sampled_from(list(wire.DATATYPES))


def read(text, shape, dtype):
    target = np.empty(shape, dtype)
    flat = wire.flatten(wire.RequestInput("x", shape, "", data=msgspec.Raw(text)))
    wire.read_json("x", flat, target.reshape(-1))
    return target


@given(st.data(), DTYPES, arrays.array_shapes(min_side=0, max_side=3))
def test_json_carries_every_finite_tensor_exactly_flat_or_nested(data, dtype, shape):
    finite = arrays.from_dtype(dtype, allow_nan=False, allow_infinity=False)
    array = data.draw(arrays.arrays(dtype, shape, elements=finite))
    for text in (bytes(wire.write_json(array)), json.dumps(array.tolist(), indent=1).encode()):
        assert read(text, shape, dtype).tobytes() == array.tobytes()


def test_a_tensor_of_many_pieces_is_read_whole():
    array = np.random.default_rng(0).integers(-(2**62), 2**62, 50_000)
    assert np.array_equal(read(bytes(wire.write_json(array)), array.shape, array.dtype), array)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("1,[] "),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a"), inner, max_size=1),
)


@given(st.lists(VALUES, max_size=3), DTYPES, st.integers(0, 3))
def test_any_other_data_is_refused(values, dtype, count):
    def leaves(value):
        return [leaf for each in value for leaf in leaves(each)] if isinstance(value, list) else [value]

    try:
        array = read(json.dumps(values).encode(), (count,), dtype)
    except InvalidArgumentError:
        return
    assert array.tolist() == (
        np.array(leaves(values), float).astype(dtype).tolist() if dtype.kind == "f" else leaves(values)
    )


def allowed(text, **given):
    flags = {"has_token": False, "allow_unauthenticated": False, "shared_memory": False} | given
    try:
        ListenAddress.parse(text).check_exposure(**flags)
    except ConfigError:
        return False
    return True


@pytest.mark.parametrize(
    "text", ["127.0.0.1:8000", "127.8.9.1:0", "[::1]:8000", "localhost:80", "unix:some.sock"]
)
def test_a_local_address_needs_no_token(text):
    assert allowed(text, shared_memory=True)


@pytest.mark.parametrize("text", ["0.0.0.0:8000", "0:8000", "[::]:8000", "192.0.2.1:8000"])
def test_any_other_needs_a_token_or_the_opt_out_and_never_has_shared_memory(text):
    assert not allowed(text)
    assert allowed(text, has_token=True)
    assert allowed(text, allow_unauthenticated=True)
    assert not allowed(text, has_token=True, shared_memory=True)


def run_without_listening(monkeypatch, *words):
    monkeypatch.setattr(ListenAddress, "listen", lambda address: pytest.fail(f"it would listen at {address}"))
    parser = argparse.ArgumentParser()
    bridge.add_arguments(parser)
    arguments = parser.parse_args(["kserve", *words])
    arguments.bridge(arguments)


def test_the_command_refuses_before_it_listens(monkeypatch):
    with pytest.raises(ConfigError, match="--token-file"):
        run_without_listening(monkeypatch, "--listen", "0.0.0.0:8000")


def test_the_default_is_loopback(monkeypatch):
    pytest.importorskip("uvloop")
    with pytest.raises(pytest.fail.Exception, match=r"listen at 127\.0\.0\.1:8000"):
        run_without_listening(monkeypatch)


@pytest.mark.parametrize(
    "text", ["", "8000", ":8000", "127.0.0.1", "127.0.0.1:65536", "127.0.0.1:http", "unix:"]
)
def test_a_malformed_address_is_refused(text):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        ListenAddress.parse(text)


@pytest.mark.parametrize("content", ["", "\n", "short", "two tokens in one file", "x" * 5000])
def test_a_file_without_a_sound_token_is_refused(tmp_path, content):
    (tmp_path / "token").write_text(content)
    with pytest.raises(ConfigError, match="one token"):
        read_token(tmp_path / "token")
