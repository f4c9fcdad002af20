"""Cameras that are badly configured, drop out or are reloaded, and the deaths of the processes around them."""

import contextlib
import itertools
import os
import signal
import subprocess
import threading
import time

import msgspec
import psutil
import pytest

import tensord
from tests.support import http_camera, needs, spots
from tests.support.clips import write_clip
from tests.support.ports import reserved_port
from tests.support.subjects import tflite_dense
from tests.support.waiting import wait_until

pytest.importorskip("av")
connection = pytest.importorskip("tensord_daemon.cameras.sources.connection")

PATIENCE = 60
PASSWORD = "hunter2"


def table(name, source, *lines):
    return "\n".join([f"[cameras.{name}]", f'source = "{source}"', *lines, ""])


def status(runtime, name):
    return next(camera for camera in runtime.cameras() if camera.name == name)


def checked(result):
    """Its objects must be those that its own frame shows."""
    frame = result.frame
    assert (
        spots.found(result.detections(), (frame.width, frame.height)) == spots.painted(frame.to_rgb()) != []
    )
    return result


def next_where(results, condition):
    while not condition(result := checked(results.get(PATIENCE))):
        pass
    return result


def fresh(results):
    now = time.time()
    return next_where(results, lambda result: result.time > now)


def await_kind(events, kind):
    return next(event for event in iter(lambda: events.get(PATIENCE), "never") if event.kind == kind)


@pytest.fixture
def models(tmp_path):
    return spots.served(tmp_path)


@pytest.fixture
def clip(tmp_path):
    return write_clip(tmp_path / "clip.mp4", [spots.numbered(number) for number in range(12)])


def test_each_bad_camera_says_why_while_the_others_go_on_and_a_reload_changes_only_what_it_names(
    start_daemon, models, clip, tmp_path
):
    (tmp_path / "notes.txt").write_text("no video\n" * 100)
    (tmp_path / "cut.mp4").write_bytes(clip.read_bytes()[:500])
    (tmp_path / "dense.tflite").write_bytes(tflite_dense("int8", batch=1))
    huge = write_clip(tmp_path / "huge.mp4", [spots.picture(size=(1280, 1280))])
    with http_camera.camera(lambda request, _: request.send_error(401)) as url:
        rest = (
            f'{models}[limits.client]\nshared_memory = "2MiB"\n'
            + table("good", clip, 'model = "spots"', "loop = true", "hardware_decoding = true")
            + table("unknown", clip, 'model = "sports"')
            + table("sorter", clip, 'model = "tints"', "lines = { gate = [[0, 0], [1, 1]] }")
            + f'[models.raw]\nmodel_path = "{tmp_path}/dense.tflite"\n'
            + table("blind", clip, 'model = "raw"')
            + table("mapper", clip, 'model = "spots"', 'then = { model = "patches" }')
            + table("text", tmp_path / "notes.txt")
            + table("cut", tmp_path / "cut.mp4")
            + table("huge", huge, 'model = "spots"', "loop = true", "rate = 1")
            + table("locked", url.replace("//", f"//me:{PASSWORD}@") + f"/video?pwd={PASSWORD}")
        )
        daemon = start_daemon(rest + table("typo", clip, 'model = "spots"', 'classes = ["gren"]'))
        runtime = daemon.connect()
        good = runtime.subscribe("good")
        causes = {
            "unknown": "did you mean 'spots'",
            "typo": "did you mean 'green'",
            "sorter": "lines needs a detector",
            "blind": "[models.raw] cannot serve it: ",
            "mapper": "then needs a classifier or a detector",
            "text": "notes.txt: ",
            "cut": "cut.mp4: ",
            "huge": "no room for its pictures of 1280x1280",
            "locked": "check the user name and the password",
        }
        for name, cause in causes.items():
            error = wait_until(lambda name=name: status(runtime, name).error)
            assert (
                error.startswith(f"camera {name}: ")
                and cause in error
                and error.splitlines()[0] in daemon.log()
            )
        fresh(good)
        assert (
            "camera good: decoding in software" in status(runtime, "good").notice or connection._accelerator()
        )
    for name in ("unknown", "typo"):
        with pytest.raises(tensord.ConfigError, match=f"camera {name}"):
            list(runtime.subscribe(name))
    process = psutil.Process(status(runtime, "good").pid)
    shown = [daemon.log(), msgspec.json.encode(runtime.status()), process.cmdline(), process.environ()]
    assert PASSWORD not in str(shown)

    everything, before = runtime.subscribe(frames=False), status(runtime, "good")
    gone = runtime.subscribe("huge")
    daemon.reload(
        rest.replace("cameras.huge", "cameras.new").replace(str(huge), str(clip))
        + table("typo", clip, 'model = "spots"', 'classes = ["green"]')
    )
    list(runtime.subscribe("typo"))  # It ends with the clip.
    assert status(runtime, "typo").results > 0
    assert (status(runtime, "typo").state, status(runtime, "typo").error) == ("ended", "")
    wait_until(lambda: everything.get(PATIENCE).camera == "new")
    with pytest.raises(tensord.NotFoundError, match="no camera 'huge'"):
        gone.get(PATIENCE)
    after = status(runtime, "good")
    assert (after.pid, after.outages, after.failed) == (before.pid, 0, 0) and after.results > before.results
    fresh(good)


def test_a_camera_that_only_a_reload_can_mend_hangs_up_until_then(start_daemon, models, tmp_path):
    hung_up = threading.Event()

    def answer(request, _):
        try:
            request.mjpeg(itertools.repeat(200))
        finally:
            hung_up.set()

    with http_camera.camera(answer) as url:
        daemon = start_daemon(
            models + table("door", url, 'model = "tints"', 'classes = ["rouge"]', "rate = 2")
        )
        door = daemon.connect().subscribe("door")
        with pytest.raises(tensord.ConfigError, match="rouge"):
            door.get(PATIENCE)
        (tmp_path / "colours.txt").write_text("rouge\nvert\nbleu")
        daemon.reload()
        assert wait_until(lambda: door.get(1)).top_k()[0].label == "rouge"
        wait_until(lambda: (camera := daemon.status().cameras[0]).pictures > 3 * camera.results + 5)
        hung_up.clear()
        (tmp_path / "colours.txt").write_text("rot\ngruen\nblau")
        daemon.reload()
        assert hung_up.wait(PATIENCE)
        assert wait_until(lambda: daemon.status().cameras[0].state == "ended")


def test_frames_that_a_subscriber_leaves_with_count_until_it_lets_go(start_daemon, clip):
    nbytes = 128 * 128 * 3 // 2
    daemon = start_daemon(
        f"[limits.client]\nshared_memory = {10 * nbytes}\n" + table("door", clip, "loop = true")
    )
    runtime, hoard = daemon.connect(), []

    def gather():
        with runtime.subscribe("door") as door:
            hoard.extend(door.get(PATIENCE) for _ in range(4))

    with pytest.raises(tensord.BudgetExceededError, match=r"limits\.client\.shared_memory"):
        for _ in range(10):
            gather()
    wait_until(lambda: len(hoard) * nbytes <= daemon.used("shared_memory"))
    assert runtime.subscribe("door", frames=False).get(PATIENCE) and not status(runtime, "door").failed
    hoard.clear()
    wait_until(lambda: daemon.used("shared_memory") <= 8 * nbytes)
    gather()


def test_frames_that_a_camera_gives_up_to_their_holders_count_against_the_daemons_budget(start_daemon, clip):
    daemon = start_daemon(table("door", clip, "loop = true"))
    runtime, nbytes = daemon.connect(), 128 * 128 * 3 // 2
    subscriptions, held = [], []
    for _ in range(3):
        subscriptions.append(runtime.subscribe("door"))
        held += [subscriptions[-1].get(PATIENCE) for _ in range(4)]
    assert all(result.frame.zero_copy for result in held)
    wait_until(lambda: daemon.used("shared_memory") >= len(held) * nbytes)
    held.clear()
    wait_until(lambda: daemon.used("shared_memory") <= 8 * nbytes)


@pytest.mark.system
def test_subscriptions_and_feeds_outlive_the_death_of_every_process(start_daemon, models, clip):
    daemon = start_daemon(
        f"{models}[service]\nrun_timeout = 4\n"
        + table("clip", clip, 'model = "spots"', "loop = true")
        + table("fed", "program", 'model = "spots"', f"group = {os.getgid()}")
        + table("alone", clip, 'model = "spots"', "loop = true", "isolate = true")
    )
    runtime = daemon.connect(timeout=PATIENCE)
    results, fed, events = runtime.subscribe("clip"), runtime.subscribe("fed"), runtime.events("clip")
    feed, numbers = runtime.feed("fed", 128, 128, "rgb"), itertools.count()
    held, tracks = [], []

    def works():
        held.append(fresh(results))
        first = feed.submitted
        wait_until(
            lambda: (
                feed.put(spots.numbered(next(numbers)))
                and (got := fed.get(0.2))
                and checked(got).sequence >= first
            )
        )
        tracks.append(held[-1].detections()[0].track)

    def signal_process(number):
        os.kill(status(runtime, "clip").pid, number)
        await_kind(events, "offline"), await_kind(events, "online")
        works()

    works()
    daemon.kill_worker()
    works()
    signal_process(signal.SIGKILL)
    assert "died of signal 9" in status(runtime, "clip").last_error
    assert status(runtime, "alone").restarts == 0
    signal_process(signal.SIGSTOP)
    for _ in range(2):
        assert status(runtime, "clip").pid == status(runtime, "fed").pid
        signal_process(signal.SIGSEGV)
    assert len({camera.pid for camera in runtime.cameras()}) == 3
    daemon.restart()
    await_kind(events, "offline"), await_kind(events, "online")
    works()
    assert tracks[1:] == sorted(set(tracks[1:]))
    assert all(map(checked, held))

    held.clear()
    results.close(), fed.close()
    children = psutil.Process(daemon.process.pid).children()
    daemon.reload(models)
    wait_until(lambda: daemon.used("shared_memory") == daemon.used("subscriptions") == 0)
    wait_until(lambda: sum(child.is_running() for child in children) == 1)


class Publisher:
    """Sends numbered pictures through FFmpeg, twenty a second."""

    def __init__(self, size, *output):
        source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "{}x{}".format(*size), "-r", "20", "-i", "-"]
        command = [needs.program("ffmpeg"), "-v", "fatal", "-probesize", "32", *source, *output]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
        self.thread = threading.Thread(target=self._write, args=(size,))
        self.thread.start()

    def close(self):
        self.process.kill()
        self.process.wait()
        self.thread.join()

    def _write(self, size):
        with contextlib.suppress(BrokenPipeError), self.process.stdin as pipe:
            for number in itertools.count():
                pipe.write(spots.numbered(number, size).tobytes())
                time.sleep(0.05)


@contextlib.contextmanager
def rtsp_server(folder, port):
    """MediaMTX. Gives the URL, and a function that starts the camera at a size."""
    off = "".join(f"{protocol}: no\n" for protocol in ("rtmp", "hls", "webrtc", "srt"))
    user = f"- {{user: me, pass: {PASSWORD}, permissions: [{{action: publish}}, {{action: read}}]}}"
    (folder / "mediamtx.yml").write_text(
        f"logLevel: error\nrtspAddress: 127.0.0.1:{port}\nrtspTransports: [tcp]\n{off}"
        f"authInternalUsers:\n{user}\npaths:\n  all_others:\n"
    )
    url = f"rtsp://me:{PASSWORD}@127.0.0.1:{port}/door"
    encoding = (
        "-pix_fmt yuv420p -c:v libx264 -preset ultrafast -tune zerolatency -g 10 -f rtsp -rtsp_transport tcp"
    )

    def listens():
        return any(each.status == "LISTEN" for each in psutil.Process(server.pid).net_connections())

    with subprocess.Popen([needs.program("mediamtx"), folder / "mediamtx.yml"], cwd=folder) as server:
        try:
            wait_until(listens)
            yield url, lambda size: Publisher(size, *encoding.split(), url)
        finally:
            server.kill()


@contextlib.contextmanager
def mjpeg_server(_, port):
    """FFmpeg's own HTTP server, which serves one client and then ends."""
    url = f"http://127.0.0.1:{port}/video"
    content_type = "multipart/x-mixed-replace;boundary=ffmpeg"
    yield (
        url,
        lambda size: Publisher(
            size, "-q:v", "2", "-f", "mpjpeg", "-listen", "1", "-content_type", content_type, url
        ),
    )


@pytest.mark.system
@pytest.mark.parametrize("server", [rtsp_server, mjpeg_server])
def test_a_real_server_may_be_absent_drop_stall_and_change_its_size(
    server, start_daemon, models, clip, tmp_path
):
    with (
        reserved_port() as port,
        server(tmp_path, port) as (url, start_camera),
        contextlib.ExitStack() as publishers,
    ):
        daemon = start_daemon(
            models
            + table("door", url, 'model = "spots"')
            + table("steady", clip, 'model = "spots"', "loop = true")
        )
        runtime = daemon.connect()
        door, events, steady = runtime.subscribe("door"), runtime.events("door"), runtime.subscribe("steady")
        assert "127.0.0.1" in wait_until(lambda: status(runtime, "door").error)
        held = []

        def comes_back(size):
            began = time.monotonic()
            publisher = publishers.enter_context(contextlib.closing(start_camera(size)))
            await_kind(events, "online")
            print(f"results resumed {time.monotonic() - began:.1f} s after FFmpeg was started")
            held.append(next_where(door, lambda result: (result.frame.width, result.frame.height) == size))
            sequences = [checked(door.get(PATIENCE)).sequence for _ in range(20)]
            assert sequences == sorted(set(sequences))
            return publisher

        comes_back((320, 240)).close()
        await_kind(events, "offline")
        publisher = comes_back((640, 368))
        publisher.process.send_signal(signal.SIGSTOP)
        await_kind(events, "offline")
        assert status(runtime, "door").state == "connecting"
        fresh(steady)
        publisher.close()
        comes_back((160, 128))
        assert all(map(checked, held))
        assert (status(runtime, "door").outages, status(runtime, "steady").outages) == (2, 0)
        assert PASSWORD not in daemon.log() + str(runtime.status())
