"""`tensord run` on clips and cameras."""

import contextlib
import json
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
import threading
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tensord._preprocess import plan
from tensord_daemon.cli.demo.camera import MODEL as DIGITS
from tensord_native.frames import Converter
from tensord_shm.specs import Metadata, PortSpec
from tests.support import rtsp
from tests.support.findings import best, boxes, digit_pictures
from tests.support.needs import program
from tests.support.pictures import assert_two_dogs, photo


def write_clip(av, path, pictures, *, codec="libx264", pixels="yuv420p", rotation=0, **container_options):
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, Fraction(10))
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt = pixels
        if rotation:
            stream.set_display_rotation(rotation)
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")))
        container.mux(stream.encode())
    return path


def test_every_frame_of_several_clips_gets_its_own_answer(run, av):
    pictures, digits = digit_pictures(12)
    clips = [
        write_clip(av, "plain.mp4", pictures),
        write_clip(av, "phone.mov", [np.rot90(picture) for picture in pictures], rotation=-90),
        write_clip(av, "ten-bit.mkv", pictures, pixels="yuv422p10le"),
        write_clip(av, "webcam.avi", pictures, codec="mjpeg", pixels="yuvj420p"),
        write_clip(av, "odd.nut", [each[1:, 1:] for each in pictures], codec="rawvideo", pixels="nv12"),
        shutil.copy("plain.mp4", "12:30.mp4"),
    ]
    outcome = run(DIGITS, *clips, "--json", "--output=out")
    assert outcome.status == 0, outcome.err
    for clip in clips:
        lines = [line for line in outcome.lines if line["source"] == clip]
        assert [(line["frame"], best(line)) for line in lines] == list(enumerate(digits))
        assert lines[-1]["time"] == pytest.approx(1.1)
        assert f"{clip}: 12 frames done, 0 dropped" in outcome.err
        with av.open(f"./out/{clip[:-4]}.mp4") as written:
            assert [frame.time for frame in written.decode(video=0)] == pytest.approx(np.arange(12) / 10)


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p10le"])
@pytest.mark.parametrize("tags", ["bt709:out_range=tv", "bt709:out_range=pc", "bt601:out_range=tv"])
def test_a_clips_colors_reach_the_model_and_the_output(run, av, tmp_path, pixels, tags):
    from tensord_daemon.cli.run.video import VideoReader

    color = (200, 40, 60)
    Image.new("RGB", (64, 64), color).save("flat.png")
    matrix, _, range = tags.replace("bt601", "smpte170m").partition(":out_range=")
    encoding = [
        "-vf",
        f"scale=out_color_matrix={tags},format={pixels}",
        "-colorspace",
        matrix,
        "-color_range",
        range,
    ]
    subprocess.run([program("ffmpeg"), "-v", "error", "-i", "flat.png", *encoding, "flat.mp4"], check=True)
    assert run(DIGITS, "flat.mp4", "--output=out.mp4", "--threshold=1").status == 0

    port = PortSpec(name="image", dtype="uint8", shape=(1, 2, 2, 3), default_shape=(1, 2, 2, 3))
    for name in ("flat.mp4", "out.mp4"):
        with contextlib.closing(VideoReader(tmp_path / name)) as reader:
            (frame,) = reader
        source, tensor = np.empty(frame.layout.nbytes, np.uint8), np.empty(port.shape, np.uint8)
        frame.copy_to(source)
        record = plan(frame.layout, port, port.shape, Metadata()).record
        Converter().convert(record, source.ctypes.data, source.nbytes, tensor.ctypes.data, tensor.nbytes)
        assert np.abs(tensor[0, 1, 1] - np.array(color)).max() <= 5, name


@pytest.mark.parametrize("name", ["out.png", "out.gif", "out.wav", "out.xyz"])
def test_a_video_needs_a_videos_suffix(run, av, name):
    outcome = run(DIGITS, write_clip(av, "clip.mp4", digit_pictures(1)[0]), "--output", name)
    assert (outcome.status, outcome.out) == (1, "") and "such as .mp4" in outcome.err


@pytest.mark.parametrize("name", ["full.mp4", "full.mkv"])
def test_a_full_disk_is_reported(run, av, tmp_path, name):
    (tmp_path / name).symlink_to("/dev/full")
    outcome = run(DIGITS, write_clip(av, "clip.mp4", digit_pictures(1)[0]), "--output", name)
    assert outcome.status == 1 and f"cannot write {name}: No space left" in outcome.err


def test_without_pyav_it_says_what_to_install(shared_daemon, tmp_path):
    (tmp_path / "clip.mp4").touch()
    code = "import sys; sys.modules['av'] = None; from tensord_daemon.cli import main; main()"
    with shared_daemon.python(code, "run", DIGITS, tmp_path / "clip.mp4", stderr=subprocess.PIPE) as process:
        assert "pip install 'tensord[video]'" in process.communicate()[1]


def test_a_clip_may_change_its_size(run, av, tmp_path):
    pictures, digits = digit_pictures(6)
    parts = pictures[:3], [picture[::2, ::2] for picture in pictures[3:]]
    data = [write_clip(av, tmp_path / "part.h264", part).read_bytes() for part in parts]
    (tmp_path / "both.h264").write_bytes(b"".join(data))
    assert list(map(best, run(DIGITS, "both.h264", "--json", "--output=out.mp4").lines)) == digits


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:20], "cannot open it"),
        (lambda data: data[: len(data) * 2 // 3], "damaged at frame"),
        (lambda data: data[:-9000] + bytes(5000) + data[-4000:], "damaged at frame"),
    ],
)
def test_a_corrupt_clip_is_an_error(run, av, tmp_path, damage, words):
    clip = write_clip(av, tmp_path / "clip.mp4", digit_pictures(30)[0], movflags="faststart")
    clip.write_bytes(damage(clip.read_bytes()))
    outcome = run(DIGITS, clip)
    assert outcome.status == 1 and words in outcome.err


def test_a_clip_that_is_cut_between_frames_is_an_error(run, av, tmp_path):
    clip = write_clip(av, tmp_path / "clip.mp4", digit_pictures(10)[0], movflags="faststart")
    with av.open(str(clip)) as container:
        end = list(container.demux())[6].pos
    clip.write_bytes(clip.read_bytes()[:end])
    assert "cut short: it ends after 6 of 10 frames" in run(DIGITS, clip).err


def test_an_rtsp_camera_runs_until_it_hangs_up(run, ssd, tmp_path):
    pets = np.ascontiguousarray(photo("pets.jpg"))
    with rtsp.camera(pets, 40) as address:
        outcome = run(ssd, f"rtsp://admin:s3cret@{address}/door?token=s3cret", "--json", "--output=out")
    *results, last = outcome.lines
    assert outcome.status == 1 and "s3cret" not in outcome.out + outcome.err
    assert last["source"] == f"rtsp://{address}/door" and "ended after 40 frames" in last["error"]["message"]
    assert f"{len(results)} frames done, {40 - len(results)} dropped" in outcome.err
    assert results[-1]["frame"] == 39 and (tmp_path / "out/door.mkv").stat().st_size
    assert_two_dogs(boxes(results[-1]), pets.shape[1::-1])


def test_a_slow_reader_gets_a_cameras_newest_frame(av):
    from tensord_daemon.cli.run.video import newest

    taken, all_sent = threading.Event(), threading.Event()

    def camera():
        yield "first"
        taken.wait()
        yield from ("second", "third", "fourth")
        all_sent.set()

    frames = newest(camera())
    assert next(frames) == "first"
    taken.set()
    all_sent.wait()
    assert list(frames) == ["fourth"]


def test_a_camera_outlives_a_crash_of_the_worker(start_daemon, av):
    daemon = start_daemon()
    (picture,), (digit,) = digit_pictures(1)
    with rtsp.camera(picture, 3000) as address:
        command = [sys.executable, "-m", "tensord_daemon", "run", DIGITS, f"rtsp://{address}/", "--json"]
        with subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            daemon.kill_worker()
            daemon.worker()
            os.set_blocking(process.stdout.fileno(), False)
            process.stdout.read()
            os.set_blocking(process.stdout.fileno(), True)
            process.stdout.readline()  # Perhaps only the end of one.
            results = (line for line in map(json.loads, process.stdout) if "error" not in line)
            assert [best(next(results)) for _ in range(3)] == [digit] * 3
            process.terminate()


def test_a_camera_that_stays_silent(run, av, monkeypatch):
    monkeypatch.setattr("tensord_daemon.cli.run.video.TIMEOUT", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        outcome = run(DIGITS, f"rtsp://127.0.0.1:{silent.getsockname()[1]}/")
    assert outcome.status == 1 and "no answer within 0.3 s" in outcome.err


def test_a_camera_that_refuses(run, av):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        outcome = run(DIGITS, f"rtsp://admin:s3cret@127.0.0.1:{closed.getsockname()[1]}/")
    assert outcome.status == 1 and "Connection refused" in outcome.err and "s3cret" not in outcome.err


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_video_that_plays(shared_daemon, av, tmp_path, signal_number):
    with rtsp.camera(digit_pictures(1)[0][0], 3000) as address:
        words = "run", DIGITS, f"rtsp://{address}/", "--output", tmp_path / "out.mp4"
        command = [sys.executable, "-m", "tensord_daemon", *words]
        with subprocess.Popen(command, env=shared_daemon.env, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            process.send_signal(signal_number)
            printed = 1 + len(process.stdout.readlines())
    with av.open(str(tmp_path / "out.mp4")) as written:
        assert (process.returncode, len(list(written.decode(video=0)))) == (130, printed)


def test_progress_goes_to_the_terminal_and_results_to_the_pipe(shared_daemon, av, tmp_path):
    write_clip(av, tmp_path / "clip.mp4", digit_pictures(9)[0])
    command = [sys.executable, "-m", "tensord_daemon", "run", DIGITS, "clip.mp4", "--json", "--frames=5"]
    terminal, device = pty.openpty()
    with os.fdopen(terminal, "rb", buffering=0) as screen, os.fdopen(device, "wb") as stderr:
        env = shared_daemon.env | {"TERM": "xterm"}
        out = subprocess.check_output(command, env=env, stderr=stderr, cwd=tmp_path)
        assert b"0/5" in screen.read(1 << 16)
    assert [json.loads(line)["frame"] for line in out.splitlines()] == [0, 1, 2, 3, 4]
