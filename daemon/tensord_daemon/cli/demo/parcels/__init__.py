"""`tensord demo --web`: the page, with cameras that watch numbered parcels go by."""

import argparse
import contextlib
import itertools
import logging
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

import tensord
from tensord_daemon import logs
from tensord_daemon.bridges.access import ListenAddress
from tensord_daemon.bridges.web.tokens import new_token, page_addresses
from tensord_daemon.cli import bridge_web
from tensord_daemon.cli.demo.camera import MODEL as DIGITS
from tensord_daemon.cli.demo.parcels.scenes import HEIGHT, WIDTH, Belt, ParcelScene, Turntable

log = logging.getLogger(__name__)

DETECTOR = Path(__file__).with_name("parcels.tflite")


def show_page(arguments: argparse.Namespace) -> int:
    bridge_web.check_installed()
    logs.configure("warning")
    listen = arguments.listen or bridge_web.DEFAULT_ADDRESS
    token, scenes = new_token(), _scenes(arguments.cameras)

    def announce(bound: ListenAddress) -> None:
        bridge_web.print_addresses(page_addresses(bound, token))
        if not arguments.listen:
            print("To open it on another machine, add --listen 0.0.0.0:8642.")
        print("Press Ctrl-C to stop. For your own cameras: tensord bridge web", flush=True)
        if arguments.seconds:
            signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGTERM))
            signal.setitimer(signal.ITIMER_REAL, arguments.seconds)

    with (
        ListenAddress.parse(listen).listen() as listener,
        tempfile.TemporaryDirectory(prefix="tensord-") as folder,
    ):
        config = _configure(Path(folder), scenes, arguments.device)
        with tensord.launch(config=config) as runtime:
            runtime.open("parcels").close()  # Raises if the device cannot run it.
            with _filming(runtime, scenes, arguments.rate):
                bridge_web.serve_page(
                    listener,
                    token,
                    runtime.runtime_dir,
                    announce,
                    host_names=[bridge_web.host_of(listen)],
                    rate=arguments.rate,
                    always_listen=True,
                )
    return 0


def _scenes(count: int) -> dict[str, ParcelScene]:
    """By camera: belt, turntable, belt2 and so on."""
    kinds: tuple[type[ParcelScene], ...] = (Belt, Turntable)
    return {
        f"{kind.__name__.lower()}{number // 2 + 1 if number > 1 else ''}": kind(number)
        for number, kind in zip(range(count), itertools.cycle(kinds))
    }


def _configure(folder: Path, scenes: dict[str, ParcelScene], device: str) -> Path:
    def toml(value: object) -> str:
        """JSON's strings and arrays are TOML too."""
        return msgspec.json.encode(value).decode()

    (folder / "parcels.txt").write_text("parcel\n")
    lines = ["[models.parcels]", f"model_path = {toml(str(DETECTOR))}", f"device = {toml(device)}"]
    lines += ['labels = "parcels.txt"', 'decoder = "yolov8"', 'fit = "stretch"']
    lines += ["[models.digits]", f"model_path = {toml(str(DIGITS))}", f"device = {toml(device)}"]
    lines += ['fit = "center_crop"']
    for name, scene in scenes.items():
        lines += [
            f"[cameras.{name}]",
            'source = "program"',
            'model = "parcels"',
            'then = { model = "digits" }',
        ]
        lines += [f"zones.{key} = {toml(points)}" for key, points in scene.zones.items()]
        lines += [f"lines.{key} = {toml(points)}" for key, points in scene.lines.items()]
    (folder / "tensord.toml").write_text("\n".join(lines), encoding="utf-8")
    return folder / "tensord.toml"


@contextlib.contextmanager
def _filming(runtime: tensord.Runtime, scenes: dict[str, ParcelScene], rate: float) -> Iterator[None]:
    """One thread draws the pictures of all cameras."""
    feeds = {name: runtime.feed(name, WIDTH, HEIGHT, "rgb") for name in scenes}
    stopping = threading.Event()

    def film() -> None:
        started = due = time.monotonic()
        while not stopping.wait(due - time.monotonic()):
            due = max(due + 1 / rate, time.monotonic())
            for name, feed in feeds.items():
                try:
                    feed.put(np.asarray(scenes[name].draw(time.monotonic() - started)))
                except tensord.Error as error:
                    log.warning("the camera %s took no picture: %s", name, error)

    thread = threading.Thread(target=film)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
