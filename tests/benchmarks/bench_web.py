"""What the live page costs with no viewer, with one, and with five."""

import contextlib
import sys
import threading
import time

import numpy as np
import psutil

from tests.benchmarks.bench_cameras import CLIP, FRAME_RATE, cpu_seconds, encoded
from tests.benchmarks.measure import table
from tests.support import needs, rtsp
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until
from tests.support.web import PageClient, WebBridge

MODEL = needs.CORPUS / "detectors/yolo11n_person_256_int8.tflite"
VIEWERS = (0, 1, 5)
ROUNDS, SECONDS = 3, 3


class Viewer(threading.Thread):
    """It acknowledges every picture, as a page does that keeps up."""

    def __init__(self, bridge):
        super().__init__()
        self.pictures, self.is_watching, self._bridge = 0, True, bridge
        self.start()

    def run(self):
        with PageClient(self._bridge, "camera") as page:
            while self.is_watching:
                page.picture()
                page.shown("camera")
                self.pictures += 1


def observe(daemon, bridge, count):
    """The share of a core that the bridge and the daemon take, and the pictures that a viewer gets in a second."""
    supervisor = psutil.Process(daemon.process.pid)
    processes = [supervisor, *supervisor.children(recursive=True)]
    viewers = [Viewer(bridge) for _ in range(count)]
    wait_until(lambda: all(viewer.pictures > 1 for viewer in viewers))
    time.sleep(0.2)

    def readings():
        pictures = sum(viewer.pictures for viewer in viewers) / max(count, 1)
        cpu = cpu_seconds(bridge.process), sum(map(cpu_seconds, processes))
        return np.array([*cpu, pictures, time.monotonic()])

    before = readings()
    time.sleep(SECONDS)
    *amounts, elapsed = readings() - before
    for viewer in viewers:
        viewer.is_watching = False
    for viewer in viewers:
        viewer.join()
    return np.divide(amounts, elapsed)


def with_viewers(title, source):
    camera = f'[cameras.camera]\n{source}\nmodel = "yolo"\n'
    with (
        contextlib.redirect_stdout(sys.stderr),
        Daemon(f'[models.yolo]\nmodel_path = "{MODEL}"\n{camera}') as daemon,
        WebBridge(daemon) as bridge,
    ):
        wait_until(lambda: daemon.status().cameras[0].results > 5)
        means = np.mean(
            [[observe(daemon, bridge, count) for count in VIEWERS] for _ in range(ROUNDS)], axis=0
        )
    one = means[VIEWERS.index(1), 0]
    rows = [
        [count, f"{pictures:.1f}", f"{bridge_cpu:.2%}", f"{bridge_cpu / one:.2f}", f"{daemon_cpu:.1%}"]
        for count, (bridge_cpu, daemon_cpu, pictures) in zip(VIEWERS, means, strict=True)
    ]
    return table(
        [f"viewers of {title}", "pictures/s for each", "the bridge's CPU", "×", "the daemon's CPU"], rows
    )


def main():
    with rtsp.serving(encoded(still=False), FRAME_RATE, loop=True) as address:
        print(with_viewers("1280×720", f'source = "rtsp://{address}/"'), end="\n\n")
    print(with_viewers("768×432", f'source = "{CLIP}"\nloop = true'))


if __name__ == "__main__":
    main()
