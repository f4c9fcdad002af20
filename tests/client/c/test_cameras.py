"""A subscriber in C gets what one in Python does. scenarios/cameras.c has the rest."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support import c_library, needs, pictures, spots
from tests.support.waiting import wait_until

pytestmark = pytest.mark.system

PERSON = 15


def test_keypoints_masks_and_classes_are_pythons(c, start_daemon):
    models = {
        "pose": "detectors/yolov8n_pose_256_int8.tflite",
        "masks": "detectors/yolov8n_seg_256_int8.tflite",
        "classes": "tflite/mobilenet_v1_0.25_224_uint8_metadata.tflite",
        "map": "tflite/deeplabv3_mnv2_dm05_pascal_uint8.tflite",
    }
    config = '[cameras.door]\nsource = "program"\n' + "".join(
        f'[models.{name}]\nmodel_path = "{needs.corpus(path)}"\n'
        f'[cameras.{name}]\nsource = "camera:door"\nmodel = "{name}"\n'
        for name, path in models.items()
    )
    daemon = start_daemon(config)
    runtime = daemon.connect()
    photo = np.asarray(Image.fromarray(pictures.photo("grace_hopper.bmp")).resize((322, 400)))
    pixels = np.vstack(pictures.encode(photo, "nv12"))
    frame = c.struct("frame", format=c.constant("nv12"), width=322, height=400)

    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(c.runtime(daemon.runtime_dir))
        in_c = stack.enter_context(c.handle("subscription", "subscribe", ours, None, 0, None))
        in_python = runtime.subscribe()
        feed = stack.enter_context(c.handle("feed", "create_feed", ours, b"door", frame))
        c.feed_put(feed, c.ffi.from_buffer(pixels), pixels.nbytes, 0, None)
        expected = {(result := in_python.get(60)).camera: result for _ in range(5)}
        assert expected["pose"].detections()[0].keypoints
        assert expected["masks"].detections()[0].mask.any()

        for _ in range(5):
            with c.handle("result", "subscription_next_result", in_c, 60_000) as result:
                name = c.text(result.camera)
                theirs = expected.pop(name)
                assert (result.time, result.captured) == (theirs.time, theirs.captured)
                assert c.ffi.buffer(result.pixels, pixels.nbytes)[:] == pixels.tobytes()
                if name == "map":
                    classes = np.empty((400, 322), np.int32)
                    c.result_class_map(result, c.ffi.from_buffer("int32_t[]", classes), classes.size)
                    assert np.array_equal(classes, theirs.class_map()) and classes[300, 160] == PERSON
                if name in ("classes", "map"):
                    found = [
                        (each.index, c.text(each.label)) for each in result.classes[0 : result.class_count]
                    ]
                    assert found == [(each.index, each.label) for each in theirs.top_k()]
                    continue
                for found, detection in zip(
                    result.objects[0 : result.object_count], theirs.detections(), strict=True
                ):
                    check_object(c, found, detection)

        with c.handle("camera_list", "list_cameras", ours) as listed:
            names = listed.cameras[1].keypoint_names[0 : listed.cameras[1].keypoint_name_count]
            assert tuple(map(c.text, names)) == runtime.cameras()[1].keypoint_names


def check_object(c, found, expected):
    box = found.detection.box
    assert (c.text(found.detection.label), found.track) == (expected.label, expected.track)
    assert ((box.x0, box.y0, box.x1, box.y1), found.detection.score) == (expected.box, expected.score)
    points = found.keypoints[0 : found.keypoint_count]
    assert tuple((each.x, each.y, each.score) for each in points) == expected.keypoints
    if expected.mask is None:
        assert found.mask == c.ffi.NULL
    else:
        assert c.ffi.buffer(found.mask, expected.mask.size)[:] == expected.mask.tobytes()


@pytest.mark.parametrize("feeder", ["c", "python"])
def test_the_examples_in_both_languages_do_the_same(feeder, start_daemon, tmp_path, tmp_path_factory):
    build = c_library.build(tmp_path_factory, sanitize="address,undefined")
    models = spots.served(tmp_path)
    daemon = start_daemon(f'{models}[cameras.door]\nsource = "program"\nmodel = "spots"')
    pixels = np.vstack(pictures.encode(spots.picture(("green", 2, 3), size=(1280, 720)), "nv12"))

    with contextlib.ExitStack() as stack:

        def start(name, language, **pipes):
            if language == "c":
                command = [build.compile(tmp_path / name, c_library.SOURCE / "examples" / f"{name}.c")]
            else:
                command = [sys.executable, c_library.SOURCE.parent / "examples" / f"{name}.py"]
            process = stack.enter_context(subprocess.Popen([*command, "door"], env=daemon.env, **pipes))
            stack.callback(process.kill)
            return process

        subscribers = [
            start("subscribe", each, stdout=subprocess.PIPE, text=True) for each in ("c", "python")
        ]
        feed = start("feed", feeder, stdin=subprocess.PIPE)
        wait_until(lambda: daemon.status().cameras[0].subscribers == 4)
        printed = [[], []]

        def read_until(start):
            for subscriber, lines in zip(subscribers, printed, strict=True):
                while not any(line.startswith(start) for line in lines):
                    lines.append(subscriber.stdout.readline())
                    assert lines[-1], "it has died"

        for number in range(4):
            feed.stdin.write(pixels.tobytes())
            feed.stdin.flush()
            read_until(f"frame {number} of 1280x720 begins with 16: green #")
        feed.stdin.close()
        assert feed.wait() == 0
        read_until("event offline")
    assert sorted(printed[0]) == sorted(printed[1])
    assert any(line.startswith("event appeared #") for line in printed[0])
