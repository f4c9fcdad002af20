"""`tensord run` on clips and cameras."""

import itertools
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import tensord
from tensord_daemon import cli
from tensord_daemon.cli.demo.camera import MODEL as DIGITS
from tests.support import http_camera, rtsp
from tests.support.clips import write_clip, write_phone_clip
from tests.support.findings import best, boxes, digit_pictures
from tests.support.pictures import assert_two_dogs, photo


def test_every_frame_of_several_clips_gets_its_own_answer(run, av):
    pictures, digits = digit_pictures(12)
    clips = [
        write_clip("plain.mp4", pictures),
        write_phone_clip("phone.mov", pictures),
        write_clip("ten-bit.mkv", pictures, pixels="yuv422p10le"),
        write_clip("webcam.avi", pictures, codec="mjpeg", pixels="yuvj420p"),
        write_clip("odd.nut", [each[1:, 1:] for each in pictures], codec="rawvideo", pixels="nv12"),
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


@pytest.mark.parametrize("name", ["out.mp4", "out.avi"])
def test_the_output_keeps_colours_and_times_when_the_rate_changes(run, av, name):
    colour, times = (200, 40, 60), [*range(0, 3000, 200), *range(3000, 4000, 40)]
    with av.open("night.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, width=64, height=64, time_base=Fraction(1, 1000))
        frame = av.VideoFrame.from_image(Image.new("RGB", (64, 64), colour))
        frame.time_base = Fraction(1, 1000)
        for frame.pts in times:
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    assert run(DIGITS, "night.mp4", "--output", name, "--threshold=1").status == 0
    with av.open(name) as written:
        *_, last = written.decode(video=0)
    assert last.time == pytest.approx(4, abs=0.25)
    assert np.abs(last.to_ndarray(format="rgb24") - np.array(colour)).max() <= 6


@pytest.mark.parametrize("name", ["moving.gif", "moving.png"])
def test_an_animation_is_a_clip(run, av, name):
    pictures, digits = digit_pictures(3)
    first, *others = map(Image.fromarray, pictures)
    first.save(name, save_all=True, append_images=others, duration=100)
    assert list(map(best, run(DIGITS, name, "--json").lines)) == digits


@pytest.mark.parametrize("name", ["out.png", "out.gif", "out.wav", "out.xyz"])
def test_a_video_needs_a_videos_suffix(run, av, name):
    outcome = run(DIGITS, write_clip("clip.mp4", digit_pictures(1)[0]), "--output", name)
    assert (outcome.status, outcome.out) == (1, "") and "such as .mp4" in outcome.err


@pytest.mark.parametrize("name", ["full.mp4", "full.mkv"])
def test_a_full_disk_is_reported(run, av, tmp_path, name):
    (tmp_path / name).symlink_to("/dev/full")
    outcome = run(DIGITS, write_clip("clip.mp4", digit_pictures(1)[0]), "--output", name)
    assert outcome.status == 1 and f"cannot write {name}: No space left" in outcome.err


def test_without_pyav_it_says_what_to_install(shared_daemon, tmp_path):
    (tmp_path / "clip.mp4").touch()
    code = "import sys; sys.modules['av'] = None; from tensord_daemon.cli import main; main()"
    with shared_daemon.python(code, "run", DIGITS, tmp_path / "clip.mp4", stderr=subprocess.PIPE) as process:
        assert "pip install 'tensord[video]'" in process.communicate()[1]


def test_a_clip_may_change_its_size(run, av, tmp_path):
    pictures, digits = digit_pictures(6)
    parts = pictures[:3], [picture[::2, ::2] for picture in pictures[3:]]
    data = [write_clip(tmp_path / "part.h264", part).read_bytes() for part in parts]
    (tmp_path / "both.h264").write_bytes(b"".join(data))
    assert list(map(best, run(DIGITS, "both.h264", "--json", "--output=out.mp4").lines)) == digits


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:20], "cannot open it"),
        (lambda data: data[: len(data) * 2 // 3], "cut short"),
        (lambda data: data[:-9000] + bytes(5000) + data[-4000:], "damaged at frame"),
    ],
)
def test_a_corrupt_clip_is_an_error(run, av, tmp_path, damage, words):
    clip = write_clip(tmp_path / "clip.mp4", digit_pictures(30)[0], movflags="faststart")
    clip.write_bytes(damage(clip.read_bytes()))
    outcome = run(DIGITS, clip)
    assert outcome.status == 1 and words in outcome.err


def test_an_rtsp_camera_that_hangs_up_is_reported_and_called_again(run, ssd, tmp_path):
    pets = np.ascontiguousarray(photo("pets.jpg"))
    with rtsp.camera(pets, 10) as address:
        url = f"rtsp://admin:s3cret@{address}/door?token=s3cret"
        outcome = run(ssd, url, "--json", "--output=out", "--frames=11")
    assert outcome.status == 0 and "s3cret" not in outcome.out + outcome.err
    outage, last = next(line for line in outcome.lines if "error" in line), outcome.lines[-1]
    assert (
        outage["source"] == f"rtsp://{address}/door" and "ended after 10 frames" in outage["error"]["message"]
    )
    assert f"11 frames done, {last['frame'] - 10} dropped" in outcome.err and "trying again" in outcome.err
    assert (tmp_path / "out/door.mkv").stat().st_size
    assert_two_dogs(boxes(last), pets.shape[1::-1])


def test_cameras_that_differ_only_in_their_query_are_told_apart(run, av):
    with http_camera.camera(lambda request, _: request.snapshot(9)) as url:
        outcome = run(DIGITS, f"{url}/snap?channel=1", f"{url}/snap?channel=2", "--json", "--frames=1")
    assert {line["source"] for line in outcome.lines} == {f"{url}/snap", f"{url}/snap (2)"}


@pytest.mark.system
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


@pytest.mark.system
def test_a_clip_loses_no_frame_to_a_restart_of_the_daemon(start_daemon, av, tmp_path, monkeypatch, capsys):
    daemon = start_daemon(f'[models.digits]\nmodel_path = "{DIGITS}"')
    pictures, digits = digit_pictures(6)
    clip = write_clip(str(tmp_path / "clip.mp4"), pictures)
    real_run, numbers = tensord.Executor.run, itertools.count()

    def run_and_be_cut_off_once(executor):
        if next(numbers) != 3:
            return real_run(executor)
        daemon.restart()
        raise tensord.WorkerLostError("the daemon died")

    monkeypatch.setattr(tensord.Executor, "run", run_and_be_cut_off_once)
    monkeypatch.setenv("TENSORD_RUNTIME_DIR", str(daemon.runtime_dir))
    assert cli.main(["run", "digits", str(clip), "--json"]) == 0
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(line["frame"], best(line)) for line in lines] == list(enumerate(digits))


@pytest.fixture
def failing_runs(monkeypatch):
    """The next runs raise the errors that are put in this list."""
    errors, real_run = [], tensord.Executor.run

    def run(executor):
        if errors:
            raise errors.pop(0)
        real_run(executor)

    monkeypatch.setattr(tensord.Executor, "run", run)
    return errors


@pytest.mark.parametrize(
    ("errors", "frames"),
    [
        ([tensord.WorkerLostError], 2),
        ([tensord.WorkerLostError] * 2, 0),
        ([tensord.WorkerLostError, tensord.StateLostError], 0),
    ],
)
def test_a_clips_frame_is_run_again_once_unless_state_was_lost(run, av, failing_runs, errors, frames):
    failing_runs += [kind("gone") for kind in errors]
    outcome = run(DIGITS, write_clip("a.mp4", digit_pictures(2)[0]))
    assert (outcome.status, len(outcome.out.splitlines())) == (0 if frames else 1, frames)


def test_a_camera_waits_for_an_absent_daemon_and_says_so_once(run, av, failing_runs):
    failing_runs += [tensord.DaemonUnavailableError("no daemon") for _ in range(2)]
    with http_camera.camera(lambda request, _: request.snapshot(9)) as url:
        outcome = run(DIGITS, url, "--frames=1")
    assert outcome.status == 0 and outcome.err.count("no daemon; trying again") == 1


def test_a_camera_that_is_silent_at_first_is_waited_for(run, av, monkeypatch):
    monkeypatch.setattr("tensord_daemon.cameras.sources.connection.OPEN_TIMEOUT", 0.3)
    with http_camera.camera(lambda request, number: request.snapshot(9) if number else request.hang()) as url:
        outcome = run(DIGITS, url, "--frames=1")
    assert outcome.status == 0 and "no answer within 0.3 s; trying again" in outcome.err


def test_a_camera_that_turns_the_first_request_down_is_a_failure(run, av):
    with http_camera.camera(lambda request, _: request.send_error(404)) as url:
        outcome = run(DIGITS, f"{url}/user=admin&password=s3cret")
    assert outcome.status == 1 and "404" in outcome.err and "s3cret" not in outcome.err


def test_a_misplaced_url_is_not_quoted(run, capsys):
    url = "rtsp://admin:s3cret@127.0.0.1/door"
    for words in ((url, DIGITS), (DIGITS, "a.mp4", "--output", url)):
        outcome = run(*words)
        assert outcome.status == 1 and "URL" in outcome.err and "s3cret" not in outcome.err
    with pytest.raises(SystemExit):
        run(DIGITS, "a.mp4", "--frames", url)
    assert "not 'rtsp://127.0.0.1/door'" in capsys.readouterr().err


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
    write_clip(tmp_path / "clip.mp4", digit_pictures(9)[0])
    command = [sys.executable, "-m", "tensord_daemon", "run", DIGITS, "clip.mp4", "--json", "--frames=5"]
    terminal, device = pty.openpty()
    with os.fdopen(terminal, "rb", buffering=0) as screen, os.fdopen(device, "wb") as stderr:
        env = shared_daemon.env | {"TERM": "xterm"}
        out = subprocess.check_output(command, env=env, stderr=stderr, cwd=tmp_path)
        assert b"0/5" in screen.read(1 << 16)
    assert [json.loads(line)["frame"] for line in out.splitlines()] == [0, 1, 2, 3, 4]
