import itertools
import json
import math
import subprocess
import sys

import numpy as np
import psutil
import pytest

from tensord_daemon.cli import main
from tensord_daemon.cli.demo import train
from tensord_daemon.cli.demo.parcels import detector
from tensord_daemon.cli.demo.parcels.scenes import HEIGHT, WIDTH, Belt, Turntable
from tests.support.processes import has_ended
from tests.support.waiting import wait_until

DEMO = [sys.executable, "-m", "tensord_daemon", "demo"]


@pytest.mark.parametrize("daemon", ["running", pytest.param("its own", marks=pytest.mark.system)])
def test_every_camera_reads_its_own_digits(daemon, shared_daemon):
    command = [*DEMO, "--json", "--cameras=3", "--seconds=1", "--rate=100"]
    env = shared_daemon.env if daemon == "running" else None
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert report["device"] == "native"
    assert [camera["camera"] for camera in report["cameras"]] == [1, 2, 3]
    for camera in report["cameras"]:
        # Another frame's answer would be right one time in ten.
        assert camera["done"] > 0 and camera["right"] >= 0.95 * camera["done"] - 1
        assert camera["done"] + camera["dropped"] <= 101
        assert 0 < camera["latency_ms"] <= camera["latency_p99_ms"]


def test_without_a_daemon_it_starts_its_own_and_prints_a_table():
    result = subprocess.run([*DEMO, "--cameras=1", "--seconds=0.2"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "frames/s" in result.stdout and "%" in result.stdout and "tensord watch" in result.stdout


@pytest.mark.parametrize(
    "options", ["--web --json", "--web --runtime-dir=/run/tensord", "--listen=127.0.0.1:0"]
)
def test_options_that_do_not_go_together_are_refused(options, capsys):
    assert main(["demo", *options.split()]) == 1
    assert "--web" in capsys.readouterr().err


def test_the_script_makes_a_detector_that_finds_each_whole_parcel_once(runtime):
    model = runtime.compile(detector.build(), device="native", decoder="yolov8", fit="stretch")
    executor, frame = model.create_executor(), runtime.allocate_frame(WIDTH, HEIGHT, "rgb")
    for scene, seconds in itertools.product((Belt(0), Turntable(1)), (0, 7.3, 19, 33)):
        frame.array[...] = scene.draw(seconds)
        executor.set_input_frame(frame)
        executor.run()
        centres = [np.reshape(found.box, (2, 2)).mean(axis=0) for found in executor.detections()]
        drawn = [(x, y) for _, x, y in scene.parcels(seconds) if 0 < x < WIDTH]
        assert len(centres) == len(drawn) == 3
        assert all(min(math.dist(place, centre) for centre in centres) < 8 for place in drawn)


def test_cameras_end_when_the_demo_is_killed(shared_daemon):
    command = [*DEMO, "--cameras=1", "--seconds=600"]
    with subprocess.Popen(command, env=shared_daemon.env, stdout=subprocess.PIPE) as demo:
        demo.stdout.readline()
        children = psutil.Process(demo.pid).children()
        demo.kill()
    assert children
    wait_until(lambda: all(map(has_ended, children)))


@pytest.mark.system
def test_the_training_script_makes_a_model_that_reads_new_frames(runtime, tmp_path):
    train.main([str(tmp_path / "digits.tflite"), "--samples=3000", "--epochs=6"])
    model = runtime.compile(tmp_path / "digits.tflite", device="native")
    images, digits = train.draw_samples(200, seed=5)
    assert (
        sum(model(image[None])[0].argmax() == digit for image, digit in zip(images, digits, strict=True))
        > 170
    )
