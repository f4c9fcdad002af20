"""What cameras cost in the daemon: beside OpenCV and LiteRT, with many subscribers, with `motion`, and sixteen."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import tensord
from tests.benchmarks.measure import table
from tests.support import needs, rtsp
from tests.support.waiting import wait_until

MODEL = needs.CORPUS / "detectors/yolo11n_416_int8.tflite"
CLIP = needs.CORPUS / "video/one-by-one-person-detection.mp4"
FIRST_FRAME, FRAMES, FRAME_RATE = 60, 30, 15
CAMERAS, RATE = 4, 5
NOISE = 2
"""The standard deviation of a still scene's, in gray levels."""


def encoded(still):
    """For a process of its own, so that this one shares no pages of FFmpeg's with those that it measures."""
    import av

    with av.open(str(CLIP)) as container:
        frames = itertools.islice(container.decode(video=0), FIRST_FRAME, FIRST_FRAME + FRAMES)
        pictures = [frame.to_ndarray(width=1280, height=720, format="rgb24") for frame in frames]
    if still:
        random = np.random.default_rng(1)
        noises = (random.normal(0, NOISE, (720, 1280, 1)) for _ in pictures)
        pictures = [(pictures[-1] + noise).clip(0, 255).astype(np.uint8) for noise in noises]
    return rtsp.encode(pictures, FRAME_RATE, preset="veryfast", key_interval=FRAMES)


class Programs(contextlib.ExitStack):
    """Some processes of camera_programs."""

    def __init__(self, count, name, *arguments, threads=1):
        super().__init__()
        command = [sys.executable, Path(__file__).with_name("camera_programs.py"), name, threads, *arguments]
        env = os.environ | {"OPENCV_FFMPEG_CAPTURE_OPTIONS": "rtsp_transport;tcp"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._children = []
        for _ in range(count):
            child = self.enter_context(subprocess.Popen(list(map(str, command)), env=env, text=True, **pipes))
            self.callback(child.kill)
            self._children.append(child)
        assert all(child.stdout.readline() == "ready\n" for child in self._children)

    def processes(self):
        return [psutil.Process(child.pid) for child in self._children]

    def handled(self):
        for child in self._children:
            print(file=child.stdin, flush=True)
        return sum(int(child.stdout.readline()) for child in self._children)


class Daemon(contextlib.ExitStack):
    def __init__(self, url, cameras, settings):
        super().__init__()
        self._url, self._settings = url, settings
        self._config = Path(self.enter_context(tempfile.TemporaryDirectory()), "tensord.toml")
        self._configure(cameras)
        self.runtime = self.enter_context(tensord.launch(config=self._config))
        self._supervisor = psutil.Process(self.runtime.status().pid)
        self._await_results(cameras)

    def grow(self, cameras):
        self._configure(cameras)
        self._supervisor.send_signal(signal.SIGHUP)
        self._await_results(cameras)

    def subscribers(self, count):
        return Programs(count, "subscriber", self.runtime.runtime_dir)

    def processes(self):
        return [self._supervisor, *self._supervisor.children(recursive=True)]

    def handled(self):
        return sum(camera.results for camera in self.runtime.cameras())

    def _configure(self, cameras):
        camera = f'source = "{self._url}"\nmodel = "yolo"\n{self._settings}\n'
        tables = "".join(f"[cameras.camera{number}]\n{camera}" for number in range(cameras))
        self._config.write_text(f'[models.yolo]\nmodel_path = "{MODEL}"\n{tables}')

    def _await_results(self, cameras):
        wait_until(
            lambda: time.sleep(0.1) or sum(each.results > 1 for each in self.runtime.cameras()) == cameras
        )


def megabytes(group):
    return sum(process.memory_full_info().pss for process in group.processes()) / 1e6


def cpu_seconds(process):
    """To the nanosecond. This is the clock that clock_getcpuclockid(3) names."""
    return time.clock_gettime(~process.pid << 3 | 2)


def observe(seconds, *groups):
    """For each group: the share of a core that it takes, the pictures that it handles in a second, and its memory."""
    processes = [group.processes() for group in groups]

    def cpu():
        return np.array([sum(map(cpu_seconds, each)) for each in processes])

    before, start, used = [group.handled() for group in groups], time.monotonic(), cpu()
    time.sleep(seconds)
    used, elapsed = cpu() - used, time.monotonic() - start
    rates = [(group.handled() - first) / elapsed for group, first in zip(groups, before, strict=True)]
    return np.column_stack([used / elapsed, rates, list(map(megabytes, groups))])


def beside_opencv(url):
    rounds = []
    for _ in range(2):
        with Programs(CAMERAS, "opencv_and_litert", url, MODEL, RATE) as peers:
            time.sleep(1)  # For the frames that FFmpeg read ahead.
            (theirs,) = observe(6, peers)
        with Daemon(url, CAMERAS, f"rate = {RATE}") as daemon, daemon.subscribers(1) as subscriber:
            ours, listening = observe(6, daemon, subscriber)
            device = daemon.runtime.status().models[0].device
        rounds.append([theirs, ours, ours + listening * (1, 0, 1)])
    names = "OpenCV and LiteRT in four processes", f"tensord, {device}", "the same, with its subscriber"
    means = np.mean(rounds, axis=0)
    their_cpu, their_rate, their_memory = means[0]
    rows = [
        [
            *(name, f"{rate:.1f}", f"{cpu:.1%}", f"{cpu / rate / (their_cpu / their_rate):.2f}"),
            *(f"{memory:.0f}", f"{memory / their_memory:.2f}"),
        ]
        for name, (cpu, rate, memory) in zip(names, means, strict=True)
    ]
    return table(["four cameras", "results/s", "CPU", "× for each result", "MB", "×"], rows)


def with_subscribers(url):
    with Daemon(url, CAMERAS, f"rate = {RATE}") as daemon, daemon.subscribers(1):
        rounds = []
        for _ in range(3):
            (one,) = observe(3, daemon)
            with daemon.subscribers(9):
                rounds.append([one, *observe(3, daemon)])
    one, ten = (cpu / rate for cpu, rate, _ in np.mean(rounds, axis=0))
    return table(
        ["subscribers", "the daemon's CPU for each result, × that with one"], [[10, f"{ten / one:.2f}"]]
    )


def with_motion(url):
    with (
        Daemon(url, CAMERAS, f"rate = {RATE}\nmotion = true") as daemon,
        daemon.subscribers(1),
        Programs(1, "decoder", url, threads=CAMERAS) as decoder,
    ):
        wait_until(lambda: time.sleep(0.1) or all(camera.still for camera in daemon.runtime.cameras()))
        (alone, _, _), (ours, _, _) = observe(20, decoder, daemon)
    rows = [
        ["decoding alone", f"{alone:.1%}", "1.00"],
        ["tensord with `motion`", f"{ours:.1%}", f"{ours / alone:.2f}"],
    ]
    return table(["four still scenes", "CPU", "×"], rows)


def up_to_sixteen(url):
    sizes = {}
    with Daemon(url, 1, "rate = 1") as daemon, daemon.subscribers(1):
        for count in (1, 4, 8, 16):
            daemon.grow(count)
            ((_, _, sizes[count]),) = observe(4, daemon)
    rows = [
        [f"{fewer} to {more}", f"{(sizes[more] - sizes[fewer]) / (more - fewer):.1f}"]
        for fewer, more in itertools.pairwise(sizes)
    ]
    return table(["cameras", "MB for each further one"], rows)


def main():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        moving, still = pool.map(encoded, (False, True))
    for part, frames in (
        (beside_opencv, moving),
        (with_subscribers, moving),
        (with_motion, still),
        (up_to_sixteen, moving),
    ):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with rtsp.serving(frames, FRAME_RATE, loop=True) as address:
                print(part(f"rtsp://{address}/"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
