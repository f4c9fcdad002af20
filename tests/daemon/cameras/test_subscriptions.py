"""Results, frames and events, through a real daemon. Programs feed its cameras, so every picture is known."""

import asyncio
import contextlib
import io
import itertools
import mmap
import os
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tensord
from tensord_shm import memory
from tensord_shm.protocol import cameras, control, framing
from tensord_shm.protocol.frames import FrameLayout
from tests.support import spots
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

CAMERAS = """
[cameras]
plain = { source = "program" }
door = { source = "program", model = "spots" }
tint = { source = "camera:door", model = "tints" }
slow = { source = "program", rate = 2 }
parked = { source = "program", model = "spots", motion = true }
private = { source = "program", group = 54321 }
areas = { source = "program", model = "patches", crop = [0, 0, 1, 0.5], threshold = 0.2, motion = true }
peek = { source = "camera:private" }

[cameras.yard]
source = "program"
model = "spots"
zones = { porch = [[0.3, 0], [0.6, 0], [0.6, 1], [0.3, 1]] }
lines = { gate = [[0.5, 0], [0.5, 1]] }
then = { model = "tints", classes = ["red"] }

[cameras.picky]
source = "program"
model = "spots"
classes = { Red = 0.3, green = 0.9 }
ignore = [[[0, 0], [0.5, 0], [0.5, 0.25], [0, 0.25]]]

[cameras.cropped]
source = "program"
model = "spots"
crop = [0.5, 0.5, 1, 1]

[cameras.large]
source = "camera:cropped"
model = "spots"
min_size = 0.2
"""
PATIENCE = 60


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(spots.served(tmp_path_factory.mktemp("models")) + CAMERAS) as started:
        wait_until(
            lambda: all(camera.error for camera in started.status().cameras)
        )  # Each waits for its feed.
        yield started


@pytest.fixture
def runtime(daemon):
    with tensord.connect(daemon.runtime_dir) as connected:
        yield connected
    with tensord.connect(daemon.runtime_dir) as later:
        wait_until(
            lambda: all(each.state == "connecting" and not each.subscribers for each in later.cameras())
        )


def status(runtime, name):
    return next(camera for camera in runtime.cameras() if camera.name == name)


class Show:
    """Feeds a camera one picture at a time, half a second apart by the camera's clock, and gives each one's result."""

    def __init__(self, runtime, name, **options):
        self.feed = runtime.feed(name, 128, 128, "rgb")
        self.results = runtime.subscribe(name, **options)
        self.clock = itertools.count(time.monotonic(), 0.5)

    def __call__(self, picture):
        sequence = self.feed.put(picture, captured=next(self.clock))
        result = self.results.get(PATIENCE)
        assert result.sequence == sequence
        return result


def test_a_result_has_its_camera_its_time_its_objects_and_its_frame(runtime):
    picture = spots.picture(("red", 2, 3), ("blue", 6, 6))
    with runtime.subscribe("door") as door, runtime.feed("door", 128, 128, "rgb") as feed:
        before = time.time()
        frame = feed.acquire()
        frame.array[...] = picture
        sequence = feed.submit(frame)
        result = door.get(PATIENCE)
        camera = status(runtime, "door")
    assert (result.camera, result.sequence) == ("door", sequence)
    assert before - 0.01 < result.time < time.time()
    assert spots.found(result.detections()) == [("blue", 6, 6), ("red", 2, 3)]
    assert len({each.track for each in result.detections()}) == 2
    assert np.array_equal(result.frame.array, picture) and result.frame.zero_copy
    assert (camera.state, camera.error, camera.width, camera.height) == ("streaming", "", 128, 128)
    result.close()
    assert len(result.detections()) == 2
    with pytest.raises(tensord.InvalidStateError, match="closed"):
        _ = result.frame


def test_another_camera_runs_its_model_on_the_same_memory_on_its_own_account(runtime):
    with runtime.subscribe("tint") as tint:
        first = Show(runtime, "door")(spots.picture(("green", 1, 1)))
        second = next(each for each in tint if each.time == first.time)  # And not an earlier test's last.
    assert (second.camera, second.sequence, second.top_k(1)[0].label) == ("tint", first.sequence, "green")
    assert len({os.fstat(each.frame._memory._file.fileno()).st_ino for each in (first, second)}) == 1
    runs = {client.name: client.activity.runs for client in runtime.status().clients}
    assert runs["camera door"] and runs["camera tint"] and not runs["camera plain"]
    with pytest.raises(tensord.UnsupportedModelError, match="top_k"):
        second.detections()


def test_a_semantic_segmenters_class_map_reaches_subscribers_with_each_classs_share(runtime):
    cells = np.full((8, 8), 2)
    cells[:2, :4], cells[3, 7] = 1, 0
    picture = spots.picture(*((spots.COLOURS[index], x, y) for (y, x), index in np.ndenumerate(cells)))
    expected = cells.repeat(16, 0).repeat(16, 1)
    expected[64:] = -1
    show = Show(runtime, "areas")
    for result in show(picture), show(picture):
        assert np.array_equal(result.class_map(), expected)
        assert [(each.label, each.score) for each in result.top_k()] == [("blue", 23 / 32), ("green", 8 / 32)]
    assert (status(runtime, "areas").still, status(runtime, "areas").decoder) == (1, "class_map")
    with pytest.raises(tensord.UnsupportedModelError, match="class_map"):
        result.detections()
    with pytest.raises(tensord.UnsupportedModelError, match="no semantic segmenter"):
        Show(runtime, "door")(picture).class_map()


def test_a_subscriber_runs_its_own_model_on_the_frame(runtime):
    result = Show(runtime, "plain")(spots.picture(("blue", 4, 4)))
    executor = runtime.open("tints").create_executor()
    executor.set_input_frame(result.frame)
    executor.run()
    assert (executor.top_k(1)[0].label, result.detections()) == ("blue", [])


def test_a_subscriber_cannot_write_to_a_frame(runtime):
    result = Show(runtime, "plain")(spots.numbered(1))
    with pytest.raises(ValueError, match="read-only"):
        result.frame.array[0] = 1
    with Path(f"/proc/self/fd/{result.frame._memory._file.fileno()}").open("r+b") as reopened:
        with pytest.raises(PermissionError):
            mmap.mmap(reopened.fileno(), 4096)
        with pytest.raises(PermissionError):
            os.pwrite(reopened.fileno(), b"x", 0)


def test_frames_never_change_however_many_are_held_and_for_however_long(runtime):
    show = Show(runtime, "door")
    arrays = [show(spots.numbered(number)).frame.array[:] for number in range(20)]
    show.results.close()
    show.results = runtime.subscribe("door")
    for number in range(20, 40):
        assert show(spots.numbered(number)).frame.zero_copy
    assert all(np.array_equal(array, spots.numbered(number)) for number, array in enumerate(arrays))


def test_the_newest_results_win_and_the_others_are_counted(runtime):
    lazy, bare = runtime.subscribe("plain", backlog=2), runtime.subscribe("plain", frames=False)
    show = Show(runtime, "plain")
    for number in range(10):
        show(spots.numbered(number))
        # If their threads fell behind, the camera would drop other results than they do.
        wait_until(lambda number=number: (lazy.dropped, bare.dropped) == (max(number - 1, 0), number))
    assert [lazy.get(0).sequence, lazy.get(0).sequence, lazy.get(0)] == [8, 9, None]
    with pytest.raises(tensord.InvalidStateError, match="frames=True"):
        _ = bare.get(0).frame


def test_rate_goes_by_the_pictures_own_times(runtime):
    with runtime.subscribe("slow", backlog=100) as slow, runtime.feed("slow", 128, 128, "rgb") as feed:
        before = status(runtime, "slow")
        for number in range(41):
            feed.put(spots.numbered(0), captured=1000 + number / 10)
            wait_until(lambda: status(runtime, "slow").pictures == before.pictures + feed.submitted)
        while slow.get(PATIENCE).sequence < 38:
            pass
    after = status(runtime, "slow")
    assert after.results + after.dropped - before.results - before.dropped == 9


HOLDER = """
import sys, tensord
results = tensord.connect().subscribe("door")
print(flush=True)
held = [results.get() for _ in range(3)]
print(flush=True)
sys.stdin.read()
"""


def test_a_stopped_subscriber_holds_up_nobody_and_its_death_frees_what_it_held(daemon, runtime):
    show = Show(runtime, "door")
    with daemon.python(HOLDER) as holder, contextlib.ExitStack() as ending:
        ending.callback(holder.kill)
        holder.stdout.readline()
        for number in range(40):
            assert spots.found(show(spots.numbered(number)).detections()) == spots.painted(
                spots.numbered(number)
            )
            if number == 10:
                holder.send_signal(signal.SIGSTOP)
        frames = next(client for client in runtime.status().clients if client.name == "camera door")
        assert frames.shared_memory_bytes < 12 * 128 * 128 * 3
    wait_until(lambda: status(runtime, "door").subscribers == 1 and daemon.used("subscriptions") == 2)


def test_a_listener_without_jpegs_hears_the_same_events_and_makes_the_camera_keep_no_picture(runtime):
    bare, show = runtime.events("door", jpegs=False), Show(runtime, "door")
    for _ in range(2):
        show(spots.picture(("red", 1, 4)))
    assert [bare.get(PATIENCE).kind for _ in range(2)] == ["online", "appeared"]
    pictured = runtime.events("door")
    assert pictured.get(PATIENCE).kind == "online"
    for _ in range(2):
        show(spots.picture(("green", 6, 1)))
    show.feed.close()

    def until_offline(events):
        heard = itertools.takewhile(
            lambda event: event.kind != "offline", iter(lambda: events.get(PATIENCE), None)
        )
        return sorted((event.detection.label, event.kind, event.jpeg is not None) for event in heard)

    green = [("green", "appeared"), ("green", "vanished")]
    assert until_offline(bare) == [(*each, False) for each in (*green, ("red", "vanished"))]
    # The red one was last seen before anybody wanted its picture.
    assert until_offline(pictured) == [(*each, True) for each in green]


def test_an_object_that_walks_through_gives_its_events_in_order_with_their_pictures(runtime):
    events, show = runtime.events("yard"), Show(runtime, "yard")
    results = [show(spots.picture(("red", column, 4))).detections() for column in (1, 1, 2, 3, 4, 5, 6, 6, 6)]
    show.feed.close()
    heard = [events.get(PATIENCE) for _ in range(7)]
    assert [(event.kind, event.name, event.direction) for event in heard] == [
        ("online", None, None),
        ("appeared", None, None),
        ("entered", "porch", None),
        ("crossed", "gate", "right"),
        ("exited", "porch", None),
        ("vanished", None, None),
        ("offline", None, None),
    ]
    assert len({each.track for (each,) in results} | {event.detection.track for event in heard[1:-1]}) == 1
    assert [each.zones for (each,) in results][1:4] == [(), ("porch",), ("porch",)]
    for event in heard[1:-1]:
        assert spots.painted(np.array(Image.open(io.BytesIO(event.jpeg)))) == spots.found([event.detection])
        assert (event.camera, event.detection.classes[0].label) == ("yard", "red")
    assert status(runtime, "yard").lines == {"gate": ((0.5, 0), (0.5, 1))}
    assert events.dropped == 0


def test_the_first_listener_hears_only_of_objects_that_were_seen_since_it_came(runtime):
    show, red, blue = Show(runtime, "door"), ("red", 1, 1), ("blue", 6, 6)
    show(spots.picture(red, blue)), show(spots.picture(red, blue))
    events = runtime.events("door")
    show(spots.picture(red))
    show.feed.close()
    online, vanished, offline = (events.get(PATIENCE) for _ in range(3))
    assert (online.kind, vanished.kind, offline.kind) == ("online", "vanished", "offline")
    assert vanished.detection.label == "red" and vanished.jpeg


def runs_of(runtime, name):
    return next(model.activity.runs for model in runtime.status().models if model.name == name)


def test_the_second_model_looks_three_times_at_each_object_of_its_classes(runtime):
    show, before = Show(runtime, "yard"), runs_of(runtime, "tints")
    for _ in range(8):
        result = show(spots.picture(("red", 1, 1), ("green", 6, 6)))
    assert {each.label: len(each.classes) for each in result.detections()} == {"red": 3, "green": 0}
    assert runs_of(runtime, "tints") - before == 3


def test_a_still_scene_keeps_its_objects_without_the_model_and_is_looked_at_again(runtime):
    show, before = Show(runtime, "parked"), runs_of(runtime, "spots")
    results = [show(spots.picture(("blue", 3, 3))).detections() for _ in range(30)]
    assert all(each == results[0] for each in results) and len(results[0]) == 1
    assert runs_of(runtime, "spots") - before == 3  # Two to be sure of it, and one after ten seconds.
    assert len(show(spots.picture(("blue", 3, 3), ("red", 6, 6))).detections()) == 2
    assert status(runtime, "parked").still == 27


def test_classes_their_thresholds_and_ignore_select_the_objects(runtime):
    picture = spots.picture(("red", 1, 1), ("red", 6, 1), ("green", 1, 6), ("blue", 6, 6), level=100)
    show = Show(runtime, "picky")
    assert spots.found(show(picture).detections()) == [("red", 6, 1)]
    assert show(picture).detections(threshold=0.5) == []


def test_the_model_sees_only_the_crop_and_min_size_leaves_out_small_boxes(runtime):
    picture = spots.picture(("green", 1, 1), ("blue", 0, 7))
    picture[64:, 64:] = spots.picture(("red", 3, 3), size=(64, 64))
    picture[:16, :16] = (255, 0, 0)  # The picture's corner cuts its box down.
    with runtime.subscribe("large") as large:
        assert [each.box for each in Show(runtime, "cropped")(picture).detections()] == [(84, 84, 100, 100)]
        assert spots.found(large.get(PATIENCE).detections()) == [("green", 1, 1)]


def test_async_for_hears_all_cameras_and_ends_with_the_subscription(runtime):
    async def listen(everything):
        names = set()
        async for result in everything:
            names.add(result.camera)
            if names == {"plain", "door", "tint"}:
                asyncio.get_running_loop().call_soon(everything.close)
        return names

    everything, feeds = (
        runtime.subscribe(),
        [runtime.feed(name, 128, 128, "rgb") for name in ("plain", "door")],
    )
    for feed in feeds:
        feed.put(spots.numbered(0))
    assert len(asyncio.run(asyncio.wait_for(listen(everything), PATIENCE))) == 3


def test_a_group_keeps_others_from_a_camera_and_from_those_that_share_its_frames(runtime):
    assert not {"private", "peek"} & {camera.name for camera in runtime.cameras()}
    for attempt in (runtime.subscribe, runtime.events, lambda name: runtime.feed(name, 8, 8, "rgb")):
        for name in ("private", "peek"):
            with pytest.raises(tensord.PermissionDeniedError, match=name):
                attempt(name)


@pytest.mark.system
@pytest.mark.skipif(os.getuid() != 0, reason="only root can join a group at will")
def test_a_member_of_the_group_may_subscribe(daemon):
    code = "import tensord; runtime = tensord.connect(); runtime.subscribe('peek'); print(len(runtime.cameras()))"
    with daemon.python(code, extra_groups=[*range(1000, 1400), 54321]) as member:
        assert int(member.stdout.read()) == len(daemon.status().cameras)


def test_a_feed_that_floods_and_closes_at_once_still_delivers_its_last_picture(runtime, monkeypatch):
    monkeypatch.setattr("tensord._cameras.feed._CLOSING_SECONDS", PATIENCE)
    with runtime.subscribe("door") as door:
        with runtime.feed("door", 128, 128, "rgb") as feed:
            for number in range(100):
                feed.put(spots.numbered(number))
        for result in iter(lambda: door.get(PATIENCE), "never"):
            assert np.array_equal(result.frame.array, spots.numbered(result.sequence))
            assert spots.found(result.detections()) == spots.painted(result.frame.array)
            if result.sequence == 99:
                break


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (lambda runtime: runtime.subscribe("dor"), tensord.NotFoundError, "did you mean 'door'"),
        (lambda runtime: runtime.subscribe(["door"]), tensord.InvalidArgumentError, "camera's name"),
        (lambda runtime: runtime.subscribe("door", backlog=0), tensord.InvalidArgumentError, "backlog"),
        (lambda runtime: runtime.feed("tint", 8, 8, "rgb"), tensord.InvalidArgumentError, "takes no feed"),
        (lambda runtime: [runtime.feed("door", 8, 8, "rgb") for _ in range(2)], tensord.BusyError, "door"),
        (
            lambda runtime: runtime.feed("door", 8, 8, "rgb").put(np.zeros(3)),
            tensord.InvalidArgumentError,
            "uint8",
        ),
    ],
)
def test_a_wrong_call_is_refused(runtime, attempt, error, words):
    with pytest.raises(error, match=words):
        attempt(runtime)


class Wire:
    """A camera's socket, spoken by hand."""

    def __init__(self, runtime, request):
        _, (end,) = runtime._session.request(request, control.Done)
        self.socket = socket.socket(fileno=os.dup(end.fileno()))
        self.socket.settimeout(PATIENCE)
        self.reader = framing.EnvelopeReader(1 << 20)

    def receive(self, decoder=cameras.TO_SUBSCRIBER):
        while not (envelope := self.reader.pop()):
            self.reader.receive(self.socket)
        return envelope.id, envelope.open(decoder)

    def close(self):
        self.socket.close()

    def after_states(self):
        return next(pair for pair in iter(self.receive, None) if not isinstance(pair[1], cameras.State))


def test_a_frame_that_is_let_go_returns_to_the_camera_before_the_next_picture(runtime):
    show = Show(runtime, "plain")
    (listener,) = show.results._receiver._listeners.values()
    held = [show(spots.numbered(number)) for number in range(3)]
    assert listener.holds_older_frames
    del held[:2]
    wait_until(lambda: not listener.holds_older_frames)


def test_the_camera_bounds_the_holds_and_then_sends_the_newest(runtime):
    request = control.Subscribe(subscription=1000, camera="plain", holds=2)
    with contextlib.closing(Wire(runtime, request)) as wire:
        show = Show(runtime, "plain")
        for number in range(6):
            show(spots.numbered(number))
        (first_id, first), (_, second) = wire.after_states(), wire.receive()
        framing.send(wire.socket, first_id, control.Done())
        assert (first.sequence, second.sequence, wire.receive()[1]) == (0, 1, cameras.Missed(3))
        assert wire.receive()[1].sequence == 5
        framing.send(wire.socket, first_id, control.Done())  # It holds that no more.
        assert wire.socket.recv(1) == b""


def test_a_listener_that_falls_too_far_behind_is_told_how_many_it_missed(runtime):
    crowd = spots.picture(*(("green", column, row) for column in range(8) for row in range(8)))
    before, behind = status(runtime, "door").events, runtime.events("door")
    with contextlib.closing(
        Wire(runtime, control.Subscribe(subscription=1000, camera="door", to="events"))
    ) as wire:
        for _ in range(9):
            show = Show(runtime, "door", frames=False)
            show(crowd), show(crowd)
            show.feed.close()
            wait_until(lambda: status(runtime, "door").state == "connecting")
        total = status(runtime, "door").events - before
        assert total == 9 * 2 * 64
        framing.send(wire.socket, wire.after_states()[0], control.Done())
        assert total - 1001 <= wire.after_states()[1].count <= total + 18 - 1001
    wait_until(lambda: behind.dropped)  # Its thread may still be receiving, and taking any would make room.
    heard = []
    while len(heard) + behind.dropped < total + 18:
        heard.append(behind.get(PATIENCE))
    assert heard[-1].kind == "offline"


def test_a_feed_whose_memory_subscribers_could_change_is_refused_and_goes_on(runtime):
    layout = FrameLayout.create(64, 64, "rgb")
    sealed, _ = memory.for_one_writer(layout.nbytes - 1)
    with contextlib.closing(Wire(runtime, control.Feed(feed=1000, camera="plain"))) as wire:
        for files, code in [
            ([memory.allocate(layout.nbytes)], "permission_denied"),
            ([sealed], "buffer_too_small"),
            ([], "protocol"),
        ]:
            framing.send(wire.socket, 1, cameras.Picture(0, time.monotonic(), layout), files)
            assert wire.receive(cameras.TO_FEED)[1].code == code
