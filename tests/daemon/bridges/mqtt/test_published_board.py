"""What is published for what the daemon says, with a dictionary in the broker's place."""

import json
import re
from types import SimpleNamespace

import pytest

import tensord
from tensord_daemon.bridges.mqtt.camera import PublishingOptions
from tensord_daemon.bridges.mqtt.outbox import BrokerOutbox
from tensord_daemon.bridges.mqtt.published_board import PublishedBoard
from tensord_daemon.bridges.mqtt.topics import BoardTopics
from tensord_daemon.cli.watch import _print_event

DOOR = "tensord/pi/cameras/door"


class Bench:
    """A bridge that starts on a broker with these retained messages."""

    def __init__(self, retained=(), *, name="pi", snapshots=True, discovery="homeassistant", max_events=100):
        self.retained, self.sent = dict(retained), []
        topics = BoardTopics("tensord", name)
        self.outbox = BrokerOutbox(max_events, topics.missed_events)
        self.board = PublishedBoard(topics, PublishingOptions(snapshots, discovery), self.outbox)
        for topic, payload in self.retained.items():
            if topic.endswith("/info"):
                self.board.note_retained(topic, payload)

    def flush(self):
        for message in iter(self.outbox.take, None):
            self.sent.append(message)
            if message.retain and message.payload:
                self.retained[message.topic] = message.payload
            elif message.retain:
                self.retained.pop(message.topic, None)
        return self.retained

    def listing(self, *cameras):
        self.board.note_listing(cameras)
        return self.flush()

    def event(self, kind, found=None, time=0):
        jpeg = found and kind.encode()
        self.board.note_event(tensord.Event(kind=kind, camera="door", time=time, detection=found, jpeg=jpeg))

    def results(self, *found, time=0, times=2):
        for _ in range(times):
            self.board.note_result(SimpleNamespace(camera="door", time=time, detections=lambda: found))

    def counts(self):
        counts = {topic: payload for topic, payload in self.flush().items() if "/count" in topic}
        return {topic.removeprefix(f"{DOOR}/"): int(payload) for topic, payload in counts.items()}

    def entities(self):
        return {topic: json.loads(each) for topic, each in self.flush().items() if topic.endswith("/config")}


def door(**fields):
    return tensord.Camera(**{"name": "door", "state": "connecting", "model": "m", "task": "detect"} | fields)


def thing(label, track, *zones):
    return tensord.Detection(0, label, 0.9, (0, 0, 1, 1), (), None, track, zones, ())


@pytest.fixture
def bench():
    """A dog is on the porch."""
    made = Bench()
    made.listing(door(zones={"porch": ()}))
    made.event("online")
    made.event("entered", thing("dog", 1, "porch"))
    made.flush()
    return made


def test_counts_follow_the_events_and_not_a_missed_picture(bench):
    bench.event("appeared", thing("cat", 2))
    bench.results(times=5)
    bench.results(thing("dog", 3), times=1)
    assert bench.counts() == {
        "count": 2,
        "count/cat": 1,
        "count/dog": 1,
        "zones/porch/count": 1,
        "zones/porch/count/cat": 0,
        "zones/porch/count/dog": 1,
    }
    bench.event("vanished", thing("dog", 1), time=5)
    bench.results(thing("dog", 1), time=4)
    assert {topic for topic, count in bench.counts().items() if count} == {"count", "count/cat"}
    assert bench.retained[f"{DOOR}/snapshot"] == b"appeared"
    bench.event("offline")
    assert set(bench.counts().values()) == {0} and bench.retained[f"{DOOR}/status"] == b"offline"


def test_an_event_comes_after_its_snapshot_its_counts_and_their_entities(bench):
    bench.sent.clear()
    bench.event("appeared", thing("cat", 2))
    bench.flush()
    *before, last = (message.topic for message in bench.sent)
    assert last == f"{DOOR}/events" and {f"{DOOR}/snapshot", f"{DOOR}/count/cat"} < set(before)


def test_an_event_is_what_watch_prints(bench, capsys):
    classes = (tensord.Classification(1, "pug", 0.5),)
    dog = tensord.Detection(
        0, "dog", 0.9, (0, 0, 1, 1), ((0.12, 0.34, 0.5678),), None, 1, ("porch",), classes
    )
    event = tensord.Event(kind="crossed", camera="door", time=1.5, detection=dog, name="gate", direction="up")
    bench.board.note_event(event)
    _print_event(event, SimpleNamespace(json=True))
    assert json.loads(list(iter(bench.outbox.take, None))[-1].payload) == json.loads(capsys.readouterr().out)


def test_a_new_bridge_finds_what_stands_there_without_a_dip_and_resets_what_has_gone(bench):
    bench.event("appeared", thing("cat", 2))
    later = Bench(bench.flush())
    later.listing(door(zones={"porch": ()}, state="streaming"))
    later.event("online")
    later.results(thing("dog", 1, "porch"))
    assert (later.counts()["count/cat"], later.counts()["zones/porch/count/dog"]) == (0, 1)
    assert [each.payload for each in later.sent if each.topic == f"{DOOR}/count/dog"] == [b"1"]
    assert later.entities() == bench.entities() and all(each.payload for each in later.sent)


def test_totals_are_the_daemons_and_outlast_a_fault_but_not_their_line(bench):
    gate = f"{DOOR}/lines/a%2Fb/crossings"
    porch = f"{DOOR}/zones/porch/entries"
    bench.listing(
        door(
            zones={"porch": ()},
            entries={"porch": 7},
            entries_by_class={"dog": {"porch": 7}},
            crossings={"a/b": {"up": 3, "down": 0}},
            crossings_by_class={"dog": {"a/b": {"up": 1, "down": 0}}, "car": {"a/b": {"up": 2, "down": 0}}},
        )
    )
    totals = {porch: b"7", f"{porch}/dog": b"7", f"{porch}/car": b"0"}
    totals |= {f"{gate}/up": b"3", f"{gate}/up/dog": b"1", f"{gate}/up/car": b"2"}
    totals |= dict.fromkeys([f"{gate}/down", f"{gate}/down/dog", f"{gate}/down/car"], b"0")
    sensors = [each for each in bench.entities().values() if each.get("state_class") == "total_increasing"]
    assert {each["state_topic"]: bench.retained[each["state_topic"]] for each in sensors} == totals
    assert totals.items() <= bench.listing(door(state="ended", model="", task="")).items()
    assert not totals.keys() & Bench(bench.retained).listing(door()).keys()


def test_missed_events_are_reported_and_leave_no_object_behind(bench):
    bench.board.note_missed_events(3)
    bench.results(thing("cat", 2))
    assert (bench.counts()["count/dog"], bench.counts()["count/cat"]) == (0, 1)
    assert bench.retained["tensord/pi/missed_events"] == b"3"


@pytest.mark.parametrize("while_down", [False, True])
@pytest.mark.parametrize(
    "cameras", [[], [door(classes=("cat",))], [door(model="other")], [door(task="classify")]]
)
def test_after_a_change_the_broker_has_only_what_a_first_start_would_give(bench, cameras, while_down):
    bench.event("offline")
    if while_down:
        bench = Bench(bench.flush())
    kept = set(bench.listing(*cameras))
    if cameras and cameras[0].task == "detect":
        kept.remove(f"{DOOR}/snapshot")
    assert kept == set(Bench().listing(*cameras))


@pytest.mark.parametrize("cameras", [None, [door(task="")], [door(task="", model="", state="ended")]])
def test_no_entity_goes_for_an_absent_daemon_a_loading_model_or_a_mistake(bench, cameras):
    later = Bench(bench.retained)
    if cameras:
        later.listing(*cameras)
    assert later.entities() == bench.entities()
    assert later.retained[f"{DOOR}/status" if cameras else "tensord/pi/status"] == b"offline"


def test_a_semantic_segmenter_has_a_class_and_only_one_of_instances_has_counts():
    assert set(Bench().listing(door(task="segment"))) == set(Bench().listing(door()))
    semantic = Bench().listing(door(task="segment", decoder="class_map"))
    assert f"{DOOR}/class" in semantic and f"{DOOR}/count" not in semantic


def test_turning_off_pictures_and_discovery_removes_them(bench):
    later = Bench(bench.retained, snapshots=False, discovery=None)
    later.listing(door())
    later.event("appeared", thing("dog", 1))
    assert not later.entities() and f"{DOOR}/snapshot" not in later.retained


def test_another_board_with_the_same_camera_shares_no_topic_and_no_id(bench):
    other = Bench(name="pi/cameras")
    assert set(other.listing(door(zones={"porch": ()}))).isdisjoint(bench.retained)
    ids = [set(re.findall("tensord_[0-9a-f]+", str(each.entities()))) for each in (bench, other)]
    assert ids[0] and ids[0].isdisjoint(ids[1])
    assert bench.retained.items() <= Bench(bench.retained, name="second").listing().items()


def test_names_that_look_alike_get_entities_of_their_own_and_stay_out_of_templates():
    names = ("a/b", "a_b", "a b", "A b", "#", "+", "count", "{{ 1 }}")
    bench = Bench()
    bench.listing(door(classes=names, zones=dict.fromkeys(names, ())))
    sensors = {topic: each for topic, each in bench.entities().items() if "/sensor/" in topic}
    topics = {each["state_topic"] for each in sensors.values()}
    assert len(sensors) == len(topics) == (len(names) + 1) * (2 * len(names) + 1)
    assert all(re.fullmatch(r"homeassistant/sensor/[a-zA-Z0-9_-]+/config", topic) for topic in sensors)
    assert all(bench.retained[each["state_topic"]] == b"0" for each in sensors.values())
    assert not any("{{ 1 }}" in each.get("value_template", "") for each in bench.entities().values())


@pytest.mark.parametrize(
    "payload",
    [b"\xff", b'{"camera": "door", "version": 2}', b'{"camera": "door", "discovery_prefix": "#"}'],
)
def test_an_info_that_no_bridge_of_this_release_wrote_is_left_alone(payload):
    assert Bench({f"{DOOR}/info": payload}).listing()[f"{DOOR}/info"] == payload


def test_an_info_of_version_1_leads_to_all_that_its_bridge_left():
    info = {"version": 1, "camera": "door", "model": "m", "task": "detect", "classes": ["dog"], "zones": []}
    info |= {"snapshots": True, "discovery_prefix": "ha"}
    left = [f"{DOOR}/snapshot", f"{DOOR}/count/dog", "ha/sensor/tensord_338a6a0733fd32c8a0465fbd/config"]
    bench = Bench({f"{DOOR}/info": json.dumps(info).encode(), **dict.fromkeys(left, b"1")})
    assert set(bench.listing()) == {"tensord/pi/status", "tensord/pi/missed_events"}


def test_a_full_queue_drops_the_oldest_events_and_says_so(caplog):
    bench = Bench(max_events=3)
    for time in range(10):
        bench.event("crossed", thing("dog", 1), time)
    bench.outbox.repeat_retained()
    assert bench.flush()["tensord/pi/missed_events"] == b"7"
    assert [json.loads(each.payload)["time"] for each in bench.sent if not each.retain] == [7, 8, 9]
    assert ["dropping the oldest" in caplog.messages[0], ": 7;" in caplog.messages[1]] == [True, True]
