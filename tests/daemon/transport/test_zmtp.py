import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensord_daemon.transport import zmtp
from tensord_shm.errors import ProtocolError

LIMIT = 4096
GREETING = zmtp.OPENING[:64]


def feed(decoder, data):
    messages = []
    while data:
        count = min(len(decoder.room()), len(data))
        decoder.room()[:count], data = data[:count], data[count:]
        messages += decoder.advance(count)
    return messages


def frames(parts):
    """Written from the specification, with the long form of a length throughout."""
    return b"".join(
        struct.pack(">BQ", 2 | (n < len(parts) - 1), len(part)) + part for n, part in enumerate(parts)
    )


@given(
    st.lists(st.lists(st.binary(max_size=300), min_size=1, max_size=4), max_size=5),
    st.lists(st.integers(1, 200), min_size=1),
    st.sampled_from([frames, lambda parts: zmtp.encode(*parts)]),
)
def test_messages_come_out_whole_however_the_bytes_are_cut(messages, cuts, encode):
    data, decoder, found = zmtp.OPENING + b"".join(map(encode, messages)), zmtp.ZmtpDecoder(LIMIT), []
    while data:
        cuts.append(cut := cuts.pop(0))
        found += feed(decoder, data[:cut])
        data = data[cut:]
    assert found == messages and decoder.held_bytes() == 0


def test_memory_for_a_large_part_is_taken_as_it_arrives():
    decoder, part = zmtp.ZmtpDecoder(1 << 30), bytes(range(256)) * 40_000
    feed(decoder, GREETING + frames([part])[:9])
    assert decoder.held_bytes() < len(part)
    assert feed(decoder, part) == [[part]]


@given(st.lists(st.binary(max_size=40)))
def test_any_bytes_are_decoded_or_refused(pieces):
    decoder = zmtp.ZmtpDecoder(LIMIT)
    feed(decoder, GREETING)
    try:
        for piece in pieces:
            feed(decoder, piece)
            assert decoder.held_bytes() <= LIMIT
    except ProtocolError:
        pass


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"GET / HTTP/1.1\r\n" * 4, "ZMTP 3"),
        (GREETING.replace(b"NULL\0", b"CURVE"), "authentication"),
        (GREETING + b"\x01\x00" * 17, "parts"),
        (GREETING + struct.pack(">BQ", 2, LIMIT + 1), "bytes"),
        (GREETING + frames([bytes(LIMIT), b"x"]), "bytes"),
    ],
    ids=["http", "curve", "many parts", "large part", "large in all"],
)
def test_what_is_foreign_or_past_a_limit_is_refused_before_it_is_stored(data, cause):
    with pytest.raises(ProtocolError, match=cause):
        feed(zmtp.ZmtpDecoder(LIMIT), data)
