"""The command, between a real daemon and a real mosquitto."""

import io
import json
import signal
import time

import numpy as np
import pytest
from PIL import Image

from tests.support import spots
from tests.support.bridges import SSD, serving
from tests.support.mosquitto import Mosquitto, MqttBridge, Subscriber
from tests.support.needs import corpus
from tests.support.waiting import wait_until

pytest.importorskip("paho.mqtt")

STATUS, YARD = "tensord/pi/status", "tensord/pi/cameras/yard"
CAMERAS = """
[cameras.tint]
source = "camera:yard"
model = "tints"

[cameras.yard]
source = "program"
model = "spots"
classes = ["RED", "green"]
zones = { "porch/#" = [[0.3, 0], [0.6, 0], [0.6, 1], [0.3, 1]] }
lines = { gate = [[0.5, 0], [0.5, 1]] }
"""


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path) as started:
        yield started


@pytest.fixture
def heard(broker):
    with Subscriber(broker.port) as subscriber:
        yield subscriber


def showing(runtime):
    """A function that shows the yard a red spot in each of these columns in turn."""
    results, feed = runtime.subscribe("yard"), runtime.feed("yard", 128, 128, "rgb")
    start = time.monotonic()

    def show(*columns):
        for column in columns:
            feed.put(spots.picture(("red", column, 4)), captured=start + feed.submitted / 10)
            assert results.get(60)

    return show


def test_a_walk_gives_events_counts_a_snapshot_and_entities(start_daemon, tmp_path, broker, heard):
    daemon = start_daemon(spots.served(tmp_path) + CAMERAS)
    runtime, porch = daemon.connect(), f"{YARD}/zones/porch%2F%23/count"
    with MqttBridge(daemon.env, tmp_path, broker.port, "--name", "pi") as bridge:
        heard.await_latest({STATUS: b"online", f"{YARD}/status": b"offline", f"{porch}/red": b"0"})
        events, show = runtime.events("yard"), showing(runtime)
        show(1, 1, 2, 3)
        heard.await_latest({f"{porch}/red": b"1", f"{porch}/green": b"0", f"{YARD}/status": b"online"})
        show(4, 5, 6)
        wait_until(lambda: len(heard.payloads(f"{YARD}/events")) == 5)
        heard.await_latest({porch: b"0", f"{YARD}/count": b"1", "tensord/pi/cameras/tint/class": b"red"})

        gate = f"{YARD}/lines/gate/crossings"
        heard.await_latest({f"{gate}/right": b"1", f"{gate}/left": b"0"})
        heard.await_latest({f"{gate}/right/red": b"1", f"{gate}/right/green": b"0"})

        told = heard.events(f"{YARD}/events")
        assert [each["kind"] for each in told] == ["online", "appeared", "entered", "crossed", "exited"]
        crossing = [events.get(60) for _ in told][3]
        assert (told[3]["time"], told[3]["name"], told[3]["direction"]) == (crossing.time, "gate", "right")
        assert told[3]["detection"]["track"] == crossing.detection.track
        snapshot = np.array(Image.open(io.BytesIO(heard.latest()[f"{YARD}/snapshot"])))
        assert spots.painted(snapshot) == spots.found([crossing.detection])
        entities = [json.loads(each) for topic, each in heard.latest().items() if topic.endswith("/config")]
        assert len(entities) == 20
        assert all((each.get("state_topic") or each["image_topic"]) in heard.latest() for each in entities)

        bridge.stop(signal.SIGKILL)
        heard.await_latest({STATUS: b"offline"})
        daemon.reload(spots.served(tmp_path))
        bridge.start()
        left = {STATUS, "tensord/pi/missed_events", f"{YARD}/events", "tensord/pi/cameras/tint/events"}
        wait_until(lambda: set(heard.latest()) <= left)
        heard.await_latest({STATUS: b"online"})
        assert bridge.stop() == 0
        heard.await_latest({STATUS: b"offline"})


@pytest.mark.system
def test_without_snapshots_the_camera_keeps_no_picture_for_the_bridge(start_daemon, tmp_path, broker, heard):
    daemon = start_daemon(spots.served(tmp_path) + CAMERAS)
    runtime = daemon.connect()
    with MqttBridge(daemon.env, tmp_path, broker.port, "--name", "pi", "--no-snapshots"):
        heard.await_latest({STATUS: b"online"})
        wait_until(lambda: next(each for each in runtime.cameras() if each.name == "yard").subscribers == 2)
        show = showing(runtime)
        show(1, 1)
        wait_until(lambda: "appeared" in [each["kind"] for each in heard.events(f"{YARD}/events")])
        # Had the spot's picture been kept, this listener would hear of its vanishing.
        pictured = daemon.connect().events("yard")
        assert pictured.get(60).kind == "online"
        runtime.close()
        assert pictured.get(60).kind == "offline"
        wait_until(lambda: "vanished" in [each["kind"] for each in heard.events(f"{YARD}/events")])
        assert f"{YARD}/snapshot" not in heard.latest()


@pytest.mark.system
def test_it_starts_before_the_daemon_and_outlives_its_restart(start_daemon, tmp_path, broker, heard):
    daemon = start_daemon(spots.served(tmp_path) + CAMERAS)
    daemon.stop()
    with MqttBridge(daemon.env, tmp_path, broker.port, "--name", "pi") as bridge:
        bridge.await_log("tensord serve")
        heard.await_latest({STATUS: b"offline"})
        for _ in range(2):
            daemon.start()
            heard.await_latest({STATUS: b"online", f"{YARD}/count/red": b"0"})
            with daemon.connect() as runtime:
                show = showing(runtime)
                wait_until(lambda show=show: show(1) or heard.latest().get(f"{YARD}/count/red") == b"1")
                daemon.stop(signal.SIGKILL)
            heard.await_latest({f"{YARD}/status": b"offline", f"{YARD}/count": b"0"})
        heard.await_latest({STATUS: b"offline"})
        assert all(message.payload for message in heard.messages), "an entity was removed"


@pytest.mark.system
def test_the_crossings_of_a_clip_arrive_once_and_in_order_across_a_restart_of_the_broker(
    start_daemon, tmp_path, broker, heard
):
    av = pytest.importorskip("av")
    with av.open(corpus("video/one-by-one-person-detection.mp4")) as clip:
        frames = zip(range(450), clip.decode(video=0), strict=False)
        pictures = [frame.to_ndarray(width=384, height=216, format="rgb24") for n, frame in frames if n % 2]
    camera = (
        'source = "program"\nmodel = "ssd"\nclasses = ["person"]\nlines = { exit = [[0.75, 0], [0.75, 1]] }'
    )
    daemon = start_daemon(f"{serving(ssd=corpus(SSD))}[cameras.yard]\n{camera}")
    runtime = daemon.connect()
    with MqttBridge(daemon.env, tmp_path, broker.port, "--name", "pi"):
        heard.await_latest({f"{YARD}/count/person": b"0"})
        events, results, happened = runtime.events("yard"), runtime.subscribe("yard", frames=False), []
        with runtime.feed("yard", 384, 216, "rgb") as feed:
            for number, picture in enumerate(pictures):
                feed.put(picture, captured=number / 5)
                assert results.get(60)
                happened.extend(iter(lambda: events.get(0), None))
                crossings = [each.kind for each in happened].count("crossed")
                if crossings and broker.process.poll() is None:
                    wait_until(lambda: len(heard.payloads(f"{YARD}/events")) >= len(happened))
                    heard.flush()
                    before = crossings
                    broker.stop()
        while happened[-1].kind != "offline":
            happened.append(events.get(60))
        broker.start()
        wait_until(lambda: heard.events(f"{YARD}/events")[-1]["kind"] == "offline")
    told = [(each["kind"], each["time"], each.get("direction")) for each in heard.events(f"{YARD}/events")]
    assert told[1:-1] == [(each.kind, each.time, each.direction) for each in happened[1:-1]]
    assert 0 < before < crossings and heard.latest()["tensord/pi/missed_events"] == b"0"
