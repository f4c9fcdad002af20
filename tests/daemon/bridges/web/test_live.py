"""What goes over a page's WebSocket."""

import asyncio
import contextlib
import io
import itertools
import time
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import tensord
from tensord_daemon.bridges.web.event_log import MAX_EVENTS, MAX_SNAPSHOT_BYTES, EventLog
from tensord_daemon.cli.demo.parcels.scenes import HEIGHT, WIDTH
from tests.support import spots
from tests.support.waiting import wait_until
from tests.support.web import PageClient, WebBridge, centre, parcel_at, parcel_models, unpack, where_is_red


@pytest.fixture
def own(watched_daemon):
    with tensord.connect(watched_daemon.runtime_dir) as runtime:
        wait_until(lambda: not subscribers(runtime, "door"))
        yield runtime


def subscribers(runtime, name):
    return next(camera.subscribers for camera in runtime.cameras() if camera.name == name)


def feed_of(runtime, name, size=(WIDTH, HEIGHT)):
    """Once the bridge has subscribed to the camera's events and to its pictures."""
    wait_until(lambda: subscribers(runtime, name) == 2)
    return runtime.feed(name, *size, "rgb")


def test_viewers_share_one_subscription_and_a_slow_one_skips_to_the_newest(bridge, own):
    with (
        PageClient(bridge, "door") as quick,
        PageClient(bridge, "door") as slow,
        feed_of(own, "door") as feed,
    ):
        sent = []
        for x in range(100, 900, 100):
            feed.put(parcel_at(x))
            sent.append(quick.picture())
            quick.shown("door")
            header, image = unpack(sent[-1])
            assert np.allclose(where_is_red(image), (x, HEIGHT / 2), atol=2)
            assert all(np.allclose(centre(found), (x, HEIGHT / 2), atol=6) for found in header["objects"])
            assert [found["label"] for found in header["objects"]] == ["parcel"]
        assert subscribers(own, "door") == 2
        assert slow.picture() in sent[:-1] and slow.picture() in sent[:-1]
        slow.shown("door")
        assert slow.picture() == sent[-1]


def test_pictures_are_not_encoded_while_no_viewer_has_room(bridge, own):
    with PageClient(bridge, "door") as slow, feed_of(own, "door") as feed:
        for x in (100, 200):
            feed.put(parcel_at(x))
            slow.picture()
        # A viewer that joins is handed the last picture that was encoded.
        with own.subscribe("door", frames=False) as results:
            feed.put(parcel_at(300))
            results.get(60)
        with PageClient(bridge, "door") as late:
            assert [round(where_is_red(unpack(late.picture())[1])[0], -2) for _ in range(2)] == [200, 300]


def test_without_a_viewer_the_bridge_leaves_the_daemon_alone(bridge, own):
    def is_connected():
        return any(client.pid == bridge.process.pid for client in own.status().clients)

    with PageClient(bridge, "door") as page:
        wait_until(lambda: subscribers(own, "door") == 2)
        assert is_connected() and subscribers(own, "plain") <= 1
        page.watch()
        wait_until(lambda: subscribers(own, "door") == 1)
    wait_until(lambda: not is_connected() and not subscribers(own, "door"))


def test_cameras_with_a_classifier_or_no_model_show_too_and_a_large_picture_is_shrunk(bridge, own):
    with PageClient(bridge, "plain", "reader") as page:
        with feed_of(own, "plain", (3840, 64)) as feed:
            feed.put(np.zeros((64, 3840, 3), np.uint8))
            header, image = unpack(page.picture())
        assert (header["width"], header["objects"], image.size) == (3840, [], (1920, 32))
        with feed_of(own, "reader") as feed:
            feed.put(parcel_at(400))
            assert unpack(page.picture())[0]["classes"]


def test_a_segmenters_classes_come_as_masks_of_the_picture(bridge, own):
    picture = spots.picture(("green", 1, 2), ("blue", 5, 6))
    with PageClient(bridge, "map") as page, feed_of(own, "map", (128, 128)) as feed:
        feed.put(picture)
        masks = {part["label"]: part["mask"] for part in unpack(page.picture())[0]["segments"]}
    for channel, colour in ((1, "green"), (2, "blue")):
        mask = np.repeat(np.arange(len(masks[colour])) % 2, masks[colour]).reshape(128, 128)
        assert np.mean(mask != (picture[..., channel] > 0)) < 0.005


def test_a_camera_of_a_group_that_the_bridge_is_not_in_stays_hidden(bridge, own):
    assert "private" in [camera.name for camera in own.status().cameras]
    with PageClient(bridge, "private", "no such camera") as page:
        status = page.overview()["status"]
    assert sorted(camera["name"] for camera in status["cameras"]) == ["door", "map", "plain", "reader"]


def test_events_come_with_their_snapshots_and_stay_for_the_next_page(bridge, own):
    def crossings(page):
        return [event for event in page.events() if event["kind"] == "crossed"]

    with PageClient(bridge, "door") as page, feed_of(own, "door") as feed:
        page.overview()
        before = len(crossings(page))
        for x, captured in zip(range(400, 600, 25), itertools.count(time.monotonic(), 0.1)):
            feed.put(parcel_at(x, 100), captured=captured)
            page.picture()
            page.shown("door")
        (event,) = page.read_until(lambda: crossings(page)[before:])
    assert (event["camera"], event["name"], event["direction"]) == ("door", "gate", "right")
    snapshot, thumbnail = (
        Image.open(io.BytesIO(bridge.request(f"/api/events/{event['number']}/{kind}")[2]))
        for kind in ("snapshot", "thumbnail")
    )
    assert np.allclose(where_is_red(snapshot), centre(event["found"]), atol=6)
    assert np.allclose(where_is_red(thumbnail), np.divide(thumbnail.size, 2), atol=6)
    assert bridge.refusal("/api/events/1/snapshot") == (404, "the bridge no longer has this event's snapshot")
    with PageClient(bridge) as page:
        page.read_until(lambda: event in page.events())
        assert page.texts[0]["samples"][-1]["rates"].keys() >= {"parcels", "digits"}


@pytest.mark.parametrize(
    "nonsense", ["{", '{"type": "watch", "cameras": [1]}', "[" * 50_000, "x" * 200_000], ids=len
)
def test_nonsense_ends_only_its_own_connection(bridge, nonsense):
    with PageClient(bridge) as page:
        page.run(page.socket.send_str(nonsense))
        while not page.socket.closed:
            page.run(page.socket.receive())
        assert page.socket.close_code in (1003, 1009, 1006)
    assert bridge.request("/api/hello")[0] == 200 and "Traceback" not in bridge.log()


def test_there_is_a_limit_to_the_number_of_pages(bridge, own):
    with contextlib.ExitStack() as stack:
        for _ in range(64):
            stack.enter_context(PageClient(bridge))
        assert bridge.refusal("/api/hello") == (503, "the bridge already serves 64 pages; close one")
    wait_until(lambda: bridge.request("/api/hello")[0] == 200)


def test_a_failure_in_the_bridge_is_logged_and_the_pictures_go_on(watched_daemon, own, monkeypatch, caplog):
    pytest.importorskip("aiohttp")
    from tensord_daemon.bridges.web import channel, hub

    def fail_once(module, name):
        outcomes = itertools.chain([MemoryError], itertools.repeat(mock.DEFAULT))
        monkeypatch.setattr(module, name, mock.Mock(wraps=getattr(module, name), side_effect=outcomes))

    fail_once(hub, "_sample")
    fail_once(channel, "encode_result")
    monkeypatch.setattr(hub, "_STATUS_SECONDS", 0.05)
    monkeypatch.setattr(channel, "_RETRY_SECONDS", 0.05)

    async def watch():
        viewer = mock.Mock(cameras={"plain"})
        with hub.Hub(watched_daemon.runtime_dir, rate=1000, always_listen=False).admit(viewer):
            while not viewer.offer_picture.called:
                feed.put(np.zeros((8, 8, 3), np.uint8))
                await asyncio.sleep(0.02)

    with own.feed("plain", 8, 8, "rgb") as feed:
        asyncio.run(asyncio.wait_for(watch(), 60))
    assert caplog.messages == ["cannot follow the daemon", "cannot show the camera plain"]


def test_the_log_of_events_is_bounded_and_leaves_out_the_greeting_of_each_new_subscription():
    log = EventLog()

    def add(kind, jpeg=None):
        log.add(tensord.Event(kind=kind, camera="door", time=0, jpeg=jpeg))

    for kind in ("online", "offline", "online", "online"):
        add(kind)
    assert [event.kind for event in log.since(0).added] == ["offline", "online"]
    for _ in range(2 * MAX_EVENTS):
        add("appeared")
    assert len(log.numbers) == MAX_EVENTS
    for _ in range(3):
        add("appeared", bytes(MAX_SNAPSHOT_BYTES // 2))
    assert len(log.numbers) == 2


@pytest.mark.system
@pytest.mark.parametrize("options", [[], ["--always-listen"]], ids=["while a page is open", "always"])
def test_snapshots_go_when_their_camera_becomes_private(start_daemon, stack, tmp_path, options):
    config = parcel_models(tmp_path) + '[cameras.door]\nsource = "program"\nmodel = "parcels"\n'
    daemon = start_daemon(config)
    bridge, runtime = stack.enter_context(WebBridge(daemon, *options)), daemon.connect()
    with contextlib.nullcontext() if options else PageClient(bridge):
        wait_until(lambda: subscribers(runtime, "door"))
        with runtime.events("door") as events, runtime.feed("door", WIDTH, HEIGHT, "rgb") as feed:
            wait_until(lambda: (feed.put(parcel_at(200)), getattr(events.get(0.05), "jpeg", None))[1])
        with PageClient(bridge) as page:
            (event,) = page.read_until(lambda: [each for each in page.events() if each["kind"] == "appeared"])
    path = f"/api/events/{event['number']}/snapshot"
    assert bridge.request(path)[0] == 200
    daemon.reload(config + "group = 54321\n")
    wait_until(lambda: bridge.request(path)[0] == 404)
