import ctypes

import psutil
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tensord_daemon.cameras.address import Medium, SourceAddress, hide_passwords
from tensord_shm.errors import InvalidArgumentError


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://cam.local:554/Streaming/Channels/101", "rtsp://cam.local:554/Streaming/Channels/101"),
        (" RTSP://me:sesame@[::1]:554/door?x=sesame\n", "RTSP://[::1]:554/door"),
        ("rtsp://me:a@sesame@cam/door", "rtsp://cam/door"),
        ("rtsp://cam/user=me_password=sesame_channel=1.sdp", "rtsp://cam/..."),
        ("rtsp://cam/live/admin/sesame/1", "rtsp://cam/live/..."),
        ("rtsp://me:sesame@cam/live/sesame", "rtsp://cam/live/..."),
        ("rtsps://cam:7441/sesame4XbT9qLm2Z?enableSrtp", "rtsps://cam:7441/..."),
        ("http://cam/video.cgi?user=me&pwd=4@sesame", "http://cam/video.cgi"),
        ("rtsp://me:1234/sesame@cam/door", "rtsp://..."),
    ],
)
def test_a_name_keeps_only_what_cannot_be_a_password(url, name):
    address = SourceAddress.parse(url)
    assert (address.name, address.medium, address.location) == (
        name,
        Medium.NETWORK,
        url.strip().replace("RTSP", "rtsp"),
    )
    assert "sesame" not in repr(address)
    assert hide_passwords(f"invalid: '{url.strip()}' and more") == f"invalid: '{name}' and more"


@given(st.text("a1#/?@:&=%[ ", max_size=4), st.text("a1#/?@:&=%[ ", max_size=4))
@example("//", "?")
def test_no_password_shows_whatever_it_holds(before, after):
    for form in (
        "rtsp://me:{}@cam/1",
        "http://cam:80/v?pwd={}",
        "rtsp://cam/user=me&password={}",
        "me:{}@cam/1",
        "rstp://me:{}@cam/1",
        "rtsp:/me:{}@cam/1",
        "rtsp//me:{}@cam/1",
        "rtsp/me:{}@cam/1",
        "//me:{}@cam/1",
    ):
        try:
            shown = SourceAddress.parse(form.format(f"{before}7777{after}")).name
        except InvalidArgumentError as error:
            shown = str(error)
        assert "7777" not in shown


def test_every_scheme_that_pyavs_ffmpeg_reads_is_taken():
    pytest.importorskip("av")
    library = next(each.path for each in psutil.Process().memory_maps() if "libavformat" in each.path)
    next_protocol, position = ctypes.CDLL(library).avio_enum_protocols, ctypes.c_void_p()
    next_protocol.restype = ctypes.c_char_p
    schemes = {name.decode() for name in iter(lambda: next_protocol(ctypes.byref(position), 0), None)}
    assert "http" in schemes
    for scheme in schemes - {"file"} | {"rtsp", "RTSPS", "srt", "crypto+https"}:
        assert SourceAddress.parse(f"{scheme}://cam:554/1").medium is Medium.NETWORK
    assert SourceAddress.parse("udp://@:1234").medium is Medium.NETWORK


@pytest.mark.parametrize("password", ["open/sesame", "open?sesame", "12#sesame"])
def test_a_password_that_would_be_taken_for_a_host_is_refused(password):
    with pytest.raises(InvalidArgumentError, match="percent-encode"):
        SourceAddress.parse(f"rtsp://me:{password}@cam/door")


@pytest.mark.parametrize(
    ("text", "medium", "location"),
    [
        ("/dev/video99", Medium.DEVICE, "/dev/video99"),
        ("/dev/null", Medium.DEVICE, "/dev/null"),
        ("12:30.mp4", Medium.FILE, "12:30.mp4"),
        ("file:///clips/front%20door.mp4", Medium.FILE, "/clips/front door.mp4"),
    ],
)
def test_paths(text, medium, location):
    assert SourceAddress.parse(text) == SourceAddress(location, medium, location)
