"""What a configuration's cameras come to, before any process runs them."""

import grp
import itertools
import os

import pytest

from tensord_daemon import config
from tensord_daemon.cameras.plans import CameraPlan, plan_cameras
from tensord_shm.errors import ConfigError

URL = "rtsp://me:hunter2@127.0.0.1:1/door"
MODEL = 'source = "program"\nmodel = "yolo"\n'


def plans(folder, door):
    path = folder / "tensord.toml"
    path.write_text(
        f'[models.yolo]\nmodel_path = "y"\n[cameras.good]\nsource = "program"\n[cameras.door]\n{door}'
    )
    return plan_cameras(config.load(path))


@pytest.mark.parametrize(
    ("door", "words"),
    [
        ("", "either source or source_file"),
        ('source = "program"\nmodel = "yolov"', "did you mean 'yolo'"),
        (MODEL + 'then = { model = "breeds" }', "no model 'breeds'"),
        (
            MODEL + "zones = { porch = [[0, 0], [640, 0], [1, 1]] }",
            "[640, 0] of zones.porch is outside the picture",
        ),
        (MODEL + "zones = { porch = [[0, 0], [nan, 0], [1, 1]] }", "outside the picture"),
        (MODEL + "ignore = [[[0, 0], [0.5, 0.5], [1, 1]]]", "not all in one line"),
        (
            MODEL + "zones = { porch = [[0, 0], [1, 0], [0, 1], [1, 1]] }",
            "zones.porch crosses itself: the edge from [1, 0] to [0, 1] crosses the one from [1, 1] to [0, 0]",
        ),
        (MODEL + "ignore = [[[0, 0], [0.3, 0.3], [1, 1], [0.6, 0], [0, 0.6]]]", "1 of ignore crosses itself"),
        (
            'source = "rstp://me:hunter2@camera/1"',
            "unknown scheme 'rstp'; did you mean 'rtsp'?",
        ),
        ('source = "htps://camera/1?pwd=hunter2"', "did you mean 'https'?"),
        ('source = "rtsp:/camera/1"', "begin it with rtsp://"),
        ('source = "rtsp//camera/1"', "begin it with rtsp://"),
        ('source = "rstp//me:hunter2@camera/1"', "begin it with rtsp://"),
        ("source = 'rtsp:\\\\camera'", "begin it with rtsp://"),
        ('source = "127.0.0.1:554/1"', "begin it with rtsp://"),
        ('source = "rtsp:///me:hunter2@camera/1"', "no host"),
        ('source = "rtsp://me:hunter2@camera:85544/1"', "over 65535"),
        (MODEL + "lines = { gate = [[0, 0], [0, 0]] }", "two different points"),
        (MODEL + 'lines = { "a\\nb" = [[0, 0], [1, 1]] }', "printable"),
        (MODEL + "crop = [0.5, 0, 0.5, 1]", "crop is empty"),
        (MODEL + "classes = []", "classes is empty"),
        ('source = "program"\nmotion = true', "motion does nothing without a model"),
        ('source = "program"\nloop = true', "loop is for a video file"),
        ('source = "program"\nhardware_decoding = true', "not decoded here"),
        ('source = "program"\ngroup = "no such group"', "no group 'no such group'"),
        ('source = "camera:god"', "did you mean 'good'"),
        ('source = "camera:door"', "from each other"),
        ('source = "camera:good"\nisolate = true', "put isolate there"),
        ('source = "me:hunter2@camera/1"', "begin it with rtsp://"),
        ('source = "rtsp://me:hunter2#@camera/1"', "percent-encode"),
        ('source = "rtsp://me:hunter2@camera/1\\r\\nHeader: x"', "control character"),
        ('source_file = "tensord.toml"', "must hold one line"),
        ('source_file = "absent"', "cannot read the source_file"),
    ],
)
def test_a_fault_names_its_camera_and_spares_the_others(tmp_path, door, words):
    made = plans(tmp_path, door)
    assert isinstance(made["good"], CameraPlan) and isinstance(made["door"], ConfigError)
    assert str(made["door"]).startswith("camera door: ") and words in str(made["door"])
    assert "hunter2" not in str(made["door"])


@pytest.mark.parametrize(
    "zone",
    [
        [[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]],
        [[0, 0], [0.5, 0], [0.5, 0], [1, 0], [1, 1], [0.5, 0.2], [0, 1]],
        [[0.1, 0.1], [0.7, 0.7], [0.1, 0.9], [0.3, 0.3], [0, 0.3]],
        [[0, 0], [1, 0], [1, 1], [0, 1], [0, 0], [0.3, 0.3], [0.3, 0.7], [0.7, 0.7], [0.3, 0.3]],
    ],
    ids=["closed", "concave", "touching", "with a hole"],
)
def test_a_polygon_whose_edges_only_touch_is_taken_from_any_corner_and_either_way(tmp_path, zone):
    turned = [way[at:] + way[:at] for way in (zone, zone[::-1]) for at in range(len(zone))]
    assert isinstance(plans(tmp_path, f"{MODEL}ignore = {turned}")["door"], CameraPlan)


def test_of_all_orders_of_a_convex_polygons_corners_only_those_that_go_round_it_are_taken(tmp_path):
    first, *others = [[0.5, 0], [1, 0.4], [0.8, 1], [0.2, 1], [0, 0.4]]
    taken = [
        list(order)
        for order in itertools.permutations(others)
        if isinstance(plans(tmp_path, f"{MODEL}zones.a = {[first, *order]}")["door"], CameraPlan)
    ]
    assert taken == [others, others[::-1]]


@pytest.mark.parametrize(
    "door",
    [
        f'source = "{URL}\\u0000"',
        f'source = ["{URL}"]',
        f'priority = "{URL}"',
        f'source = "{URL}',
        f"source = {URL}",
    ],
)
def test_a_file_that_is_refused_whole_shows_no_password(tmp_path, door):
    with pytest.raises(ConfigError) as refusal:
        plans(tmp_path, door)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("content", [URL, f"\ufeff\r\n# The door\r\n  {URL} \r\n\r\n"])
def test_a_source_file_is_read_as_people_save_it(tmp_path, content):
    (tmp_path / "url").write_text(content, newline="")
    plan = plans(tmp_path, 'source_file = "url"')["door"]
    assert (plan.source, plan.shown_source) == (URL, "rtsp://127.0.0.1:1/door")
    assert "hunter2" not in repr(plan)


def test_a_path_is_relative_to_the_file_and_a_group_is_looked_up(tmp_path):
    plan = plans(tmp_path, f'source = "clip.mp4"\ngroup = "{grp.getgrgid(os.getgid()).gr_name}"')["door"]
    assert (plan.source, plan.groups) == (str(tmp_path / "clip.mp4"), (os.getgid(),))
