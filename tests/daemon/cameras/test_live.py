"""Cameras that drop, stall, change and return."""

import contextlib
import io
import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from PIL import Image

from tensord_daemon.cameras.address import SourceAddress
from tensord_shm.errors import PermissionDeniedError
from tests.support import http_camera, rtsp
from tests.support.clips import write_clip
from tests.support.needs import ROOT, program
from tests.support.ports import reserved_port

sources = pytest.importorskip("tensord_daemon.cameras.sources")


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """So that a busy machine is not taken for a camera that has stalled."""
    monkeypatch.setattr("tensord_daemon.cameras.sources.reader.SHORTEST_STALL", 60)
    monkeypatch.setattr("tensord_daemon.cameras.sources.source._HASTY_PATIENCE", 60)


@contextlib.contextmanager
def watch(url, **keywords):
    with contextlib.closing(sources.VideoSource(SourceAddress.parse(url), **keywords)) as source:
        yield iter(source)


def until(items, condition):
    """The items up to and with the first that meets the condition."""
    taken = [next(items)]
    while not condition(taken[-1]):
        taken.append(next(items))
    return taken


def shows(level):
    return lambda item: isinstance(item, sources.DecodedPicture) and abs(item.to_rgb().mean() - level) < 3


def only(kind, items):
    return [item for item in items if isinstance(item, kind)]


def pictures(items, count):
    return list(itertools.islice((item for item in items if isinstance(item, sources.DecodedPicture)), count))


def test_a_camera_that_is_absent_at_first_is_reported_once_and_found_later():
    with reserved_port() as port, watch(f"http://127.0.0.1:{port}/") as items:
        outage = next(items)
        assert "Connection refused" in str(outage.error) and not outage.refused
        with http_camera.camera(lambda request, _: request.mjpeg(itertools.repeat(90)), port):
            assert shows(90)(next(items))


def test_numbers_and_times_go_on_rising_when_a_camera_returns_in_another_size():
    def answer(request, number):
        if number == 0:
            request.mjpeg([50] * 8)
        elif number < 3:
            request.send_error(503)
        else:
            request.mjpeg(itertools.repeat(200), size=(96, 32))

    with http_camera.camera(answer) as url, watch(url) as items:
        taken = until(items, shows(200))
    ended, unavailable = only(sources.Outage, taken)
    assert "after 8 frames" in str(ended.error) and "5XX" in str(unavailable.error)
    *_, before, after = only(sources.DecodedPicture, taken)
    assert (before.number, after.layout.width, after.layout.height) == (7, 96, 32) and after.number >= 8
    assert after.time - before.time == pytest.approx(after.captured - before.captured, abs=0.05)


def test_an_rtsp_camera_that_hangs_up_is_called_again():
    with (
        rtsp.camera(np.full((64, 64, 3), 120, np.uint8), 20) as address,
        watch(f"rtsp://{address}/") as items,
    ):
        first = only(sources.DecodedPicture, until(items, lambda item: isinstance(item, sources.Outage)))
        (again,) = pictures(items, 1)
    assert shows(120)(again) and again.number >= 20 and again.time > first[-1].time
    assert first[-1].time - first[-2].time == pytest.approx((first[-1].number - first[-2].number) / rtsp.RATE)


@pytest.mark.system
def test_a_stalled_camera_and_an_attempt_that_hangs_are_both_given_up_early(monkeypatch):
    """FFmpeg itself would wait for 30 and for 10 seconds."""
    monkeypatch.setattr("tensord_daemon.cameras.sources.reader.SHORTEST_STALL", 0.3)
    monkeypatch.setattr("tensord_daemon.cameras.sources.source._HASTY_PATIENCE", 0.5)

    def answer(request, number):
        if number not in (1, 2):
            request.mjpeg(itertools.repeat(200) if number else [50] * 15)
        request.hang()

    with http_camera.camera(answer) as url, watch(url) as items:
        outages = only(sources.Outage, until(items, shows(200)))
    stall, *attempts = (str(outage.error) for outage in outages)
    assert float(stall.partition("no picture for ")[2].split()[0]) < 10
    assert attempts == ["it does not answer, or sends no picture"]


def test_a_camera_without_a_clock_has_the_times_of_arrival():
    with http_camera.camera(lambda request, _: request.mjpeg([9] * 99, 0.1)) as url, watch(url) as items:
        first, *_, last = pictures(items, 4)
    assert last.time - first.time == pytest.approx(last.captured - first.captured, abs=0.05)


def test_a_slow_reader_gets_the_newest_picture():
    may_go_on, again = threading.Event(), threading.Event()

    def levels():
        yield from [50] * 5
        may_go_on.wait()
        yield from (100, 150, 200)

    def answer(request, _):
        request.mjpeg(levels(), 0)
        request.connection.shutdown(socket.SHUT_WR)
        request.rfile.read()  # Until the reader has read it all, and hung up.
        again.set()

    with http_camera.camera(answer) as url, watch(url) as items:
        assert shows(50)(next(items))
        may_go_on.set()
        again.wait()
        newest = next(items)
    assert shows(200)(newest) and newest.number == 7


def test_pictures_beyond_the_rate_are_not_even_decoded(monkeypatch):
    from tensord_daemon.cameras.sources.connection import SourceConnection

    taken, take = [], SourceConnection._take
    monkeypatch.setattr(
        SourceConnection, "_take", lambda *arguments: taken.append(take(*arguments)) or taken[-1]
    )
    with (
        http_camera.camera(lambda request, _: request.mjpeg([9] * 999, 0.005)) as url,
        watch(url, rate=10) as items,
    ):
        first, *_, last = pictures(items, 5)
        count, seconds = sum(packet.size > 0 for packet in taken), time.time() - first.captured
    assert last.time - first.time > 0.3 and count <= 3 + 10 * seconds and last.number > 5


@pytest.mark.parametrize("path", ["/snapshot.jpg", "/snapshot.cgi?channel=1"])
@pytest.mark.parametrize("with_length", [True, False])
def test_a_snapshot_url_is_asked_again_and_again(path, with_length):
    def answer(request, number):
        assert request.path == path
        request.snapshot(10 * number % 250, with_length)

    with (
        http_camera.camera(answer) as url,
        watch(url + path, rate=20) as items,
    ):
        taken = list(itertools.islice(items, 3))
    assert all(shows(10 * picture.number % 250)(picture) for picture in taken)


def test_a_clip_on_a_server_is_read_once_and_whole(tmp_path):
    data = write_clip(tmp_path / "clip.mkv", range(30)).read_bytes()

    def answer(request, _):
        request.send_response(200)
        request.send_header("Content-Length", str(len(data)))
        request.end_headers()
        request.wfile.write(data)

    with http_camera.camera(answer) as url, watch(url) as items:
        assert [picture.number for picture in itertools.islice(items, 99)] == list(range(30))


def test_a_wrong_password_is_named_but_not_shown():
    with http_camera.camera(lambda request, _: request.send_error(401)) as url:
        with watch(url.replace("//", "//me:sesame@")) as items:
            outage = next(items)
        assert outage.refused and isinstance(outage.error, PermissionDeniedError)
        assert "password" in str(outage.error) and "sesame" not in repr(outage)


def test_closing_ends_the_wait_for_a_silent_camera():
    def answer(request, _):
        source.close()
        request.hang()

    with http_camera.camera(answer) as url:
        source = sources.VideoSource(SourceAddress.parse(url))
        assert list(source) == []


WEBCAM_READER = """
import json
from tensord_daemon.cameras.address import SourceAddress
from tensord_daemon.cameras.sources import DecodedPicture, VideoSource, reader

reader.SHORTEST_STALL = 0.3
items = []
for item in VideoSource(SourceAddress.parse("/dev/zero")):
    items.append(item)
    if isinstance(item, DecodedPicture) and item.number == 11:
        break
# The pictures outlive the connections that they came from.
print(json.dumps([item.to_rgb().mean() if isinstance(item, DecodedPicture) else str(item.error) for item in items]))
"""


@pytest.mark.parametrize("format", ["YUYV", "MJPG"])
@pytest.mark.system
def test_a_usb_camera_keeps_its_format_and_outlives_bad_frames_a_stall_and_a_pulled_plug(tmp_path, format):
    library, jpeg = tmp_path / "webcam.so", io.BytesIO()
    flags = "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"
    subprocess.run([program("cc"), *flags, ROOT / "tests/support/webcam.c", "-o", library], check=True)
    Image.new("RGB", (64, 64), (130,) * 3).save(jpeg, "JPEG")
    (tmp_path / "frame").write_bytes(jpeg.getvalue() if format == "MJPG" else b"\x80" * 64 * 64 * 2)
    script = "ggbgsggg" + "xx" + "ggg" + "u" + "ggg"
    variables = {"LD_PRELOAD": str(library), "WEBCAM_FRAME": str(tmp_path / "frame"), "WEBCAM_SCRIPT": script}
    items = json.loads(
        subprocess.check_output([sys.executable, "-c", WEBCAM_READER], env=os.environ | variables)
    )
    *stalls, unplugged = [item for item in items if isinstance(item, str)]
    assert "no picture for" in stalls[0] and "No such device" in unplugged
    assert all(abs(item - 130) < 3 for item in items if not isinstance(item, str))
