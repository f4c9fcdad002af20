"""One camera of the demo: a process of its own, and an ordinary client of the daemon."""

from __future__ import annotations

import statistics
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

import tensord
from tensord_daemon.cli.demo.fed import FedCamera
from tensord_daemon.cli.demo.scene import HEIGHT, WIDTH, DigitScene

MODEL = Path(__file__).with_name("digits.tflite")
_REPORT_INTERVAL = 0.25

Pipeline = FedCamera | tensord.Stream
Shown = deque[tuple[int, int]]
"""The sequence number and the digit of each frame that is yet to be answered."""


class CameraTally(msgspec.Struct, frozen=True):
    """How a camera has done so far."""

    camera: int
    done: int = 0
    dropped: int = 0
    right: int = 0
    rate: float = 0
    """Results per second."""
    latency_ms: float = 0
    """The median time from a finished frame to its answer."""
    latency_p99_ms: float = 0


def run(
    number: int, runtime_dir: Path, device: str | None, rate: float, seconds: float, parent: Connection
) -> None:
    """Says when it is ready, waits for the word to start, sends tallies, and last None or its error.

    Without a `device`, it feeds the daemon's camera of this number. With one, it runs a stream of its own there.
    """
    try:
        with tensord.connect(runtime_dir) as runtime:
            stream: Pipeline
            if device:
                model = runtime.compile(MODEL, device=device)
                stream = model.create_stream(WIDTH, HEIGHT, "nv12", fit="center_crop", filter="area")
            else:
                stream = FedCamera(runtime, number)
            tally, scene = CameraTally(number), DigitScene(number)
            parent.send(tally)
            parent.recv()
            shown: Shown = deque()
            with ThreadPoolExecutor(1) as pool:
                filming = pool.submit(_film, stream, scene, shown, rate, seconds)
                try:
                    _check_answers(stream, shown, tally, parent)
                finally:
                    stream.close()
            filming.result()
        parent.send(None)
    except tensord.Error as error:
        parent.send(error)
    except (EOFError, ConnectionError):
        pass  # The parent is gone, and with it anyone to tell.


def _film(stream: Pipeline, scene: DigitScene, shown: Shown, rate: float, seconds: float) -> None:
    """Draws straight into the stream's shared frames, and notes each one's digit."""
    due = time.monotonic()
    end = due + seconds
    try:
        while due < end:
            time.sleep(max(0, due - time.monotonic()))
            frame = stream.acquire()
            shown.append((stream.submitted, scene.draw(frame.array)))
            stream.submit(frame)
            due = max(due + 1 / rate, time.monotonic())
        time.sleep(max(0, end - time.monotonic()))
    finally:
        stream.finish()


def _check_answers(stream: Pipeline, shown: Shown, tally: CameraTally, parent: Connection) -> None:
    started = reported = time.monotonic()
    latencies: list[float] = []
    right = dropped = 0

    def report() -> None:
        latencies.sort()
        parent.send(
            msgspec.structs.replace(
                tally,
                done=len(latencies),
                dropped=dropped,
                right=right,
                rate=len(latencies) / (time.monotonic() - started),
                latency_ms=statistics.median(latencies) * 1e3,
                latency_p99_ms=latencies[len(latencies) * 99 // 100] * 1e3,
            )
        )

    for result in stream:
        while shown[0][0] < result.sequence:
            shown.popleft()
            dropped += 1
        right += result.top_k(1)[0].index == shown.popleft()[1]
        now = time.monotonic()
        latencies.append(now - result.captured)
        if now - reported > _REPORT_INTERVAL:
            reported = now
            report()
    if latencies:
        report()
