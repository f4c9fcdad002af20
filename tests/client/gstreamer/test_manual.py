"""The installed plugin, with GStreamer's own tools."""

import re

import pytest

from tests.support import gstreamer
from tests.support.c_library import call
from tests.support.needs import ROOT, corpus, program

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("gstreamer")]

MANUAL = (ROOT / "docs/howto/gstreamer.md").read_text()


@pytest.fixture(scope="module")
def env(tmp_path_factory, shared_daemon):
    prefix = gstreamer.build(tmp_path_factory, sanitize="").install(tmp_path_factory.mktemp("prefix"))
    # The other tests load their own build, which a registry that lists this one would get in the way of.
    plugins = {
        "GST_PLUGIN_PATH": str(prefix / "lib" / "gstreamer-1.0"),
        "GST_REGISTRY": str(prefix / "registry"),
    }
    return shared_daemon.env | gstreamer.environment(tmp_path_factory) | plugins


def test_the_line_in_the_manual_reports_the_clips_people(env, tmp_path):
    for name in (
        "video/one-by-one-person-detection.mp4",
        "tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite",
    ):
        (tmp_path / corpus(name).name).symlink_to(corpus(name))
    program("gst-launch-1.0")
    line = re.search(r"```sh\n(gst-launch-1.0 .*?)```", MANUAL, re.S)[1]
    printed = call("bash", "-o", "pipefail", "-c", line, env=env, cwd=tmp_path)
    results = [gstreamer.parse(each.partition("(element): ")[2])[1] for each in printed.splitlines()]
    people = {each["timestamp"] // 10**9 for each in results if "person" in each["labels"]}
    assert len(people) == len(results)
    assert people >= {10, 30, 60, 80, 110, 130}
    assert people.isdisjoint({2, 48, 72, 90}), "the room is empty then"


def test_the_manual_lists_the_properties(env):
    inspected = call(program("gst-inspect-1.0"), "tensordinfer", env=env).partition("Element Properties")[2]
    properties = set(re.findall(r"^  ([\w-]+) +:", inspected, re.M)) - {"name", "parent", "qos"}
    table = MANUAL.partition("## Properties")[2].partition("\n## ")[0]
    assert properties == set(re.findall(r"`([\w-]+)`", "".join(re.findall(r"^\|[^|]*", table, re.M))))
