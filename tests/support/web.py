"""`tensord bridge web` as a real process, a client that speaks as its page does, and pictures with known answers."""

import asyncio
import contextlib
import http.client
import io
import json
import struct

import numpy as np
import pytest
from PIL import Image

from tensord_daemon.cli.demo import parcels
from tensord_daemon.cli.demo.parcels.scenes import COLOURS, HEIGHT, PARCEL_SIDE, WIDTH
from tests.support.bridges import Bridge


def parcel_models(folder, label="parcel"):
    """The configuration that serves the demo's two models, which need no optional runtime."""
    (folder / "labels.txt").write_text(label, encoding="utf-8")
    return (
        f'[models.parcels]\nmodel_path = "{parcels.DETECTOR}"\nlabels = "{folder}/labels.txt"\n'
        f'decoder = "yolov8"\nfit = "stretch"\n'
        f'[models.digits]\nmodel_path = "{parcels.DIGITS}"\nfit = "center_crop"\n'
    )


def parcel_at(x, y=HEIGHT // 2):
    """A gray picture with a red parcel around this centre."""
    picture, half = np.full((HEIGHT, WIDTH, 3), 90, np.uint8), PARCEL_SIDE // 2
    picture[y - half : y + half, x - half : x + half] = COLOURS[0]
    return picture


def where_is_red(image):
    """The centre of the red pixels."""
    pixels = np.asarray(image, int)
    return np.argwhere(pixels[..., 0] - pixels[..., 1] > 50).mean(axis=0)[::-1]


def centre(found):
    return np.reshape(found["box"], (2, 2)).mean(axis=0)


def saved(picture, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(file, format, **options)
    return file.getvalue()


def unpack(message):
    """The header and the picture."""
    end = 4 + struct.unpack_from("<I", message)[0]
    return json.loads(message[4:end]), Image.open(io.BytesIO(message[end:]))


class WebBridge(Bridge):
    def __init__(self, daemon, *options, **keywords):
        pytest.importorskip("aiohttp")
        super().__init__(daemon, "web", *options, **keywords)

    def start(self):
        super().start()
        self.url = (self.folder / "web/address").read_text().split()[0]
        self.token = self.url.partition("#token=")[2]

    def request(self, path, body=None, **headers):
        """The status, headers and body of the reply. A header that is None is left out."""
        headers = {"Authorization": f"Bearer {self.token}"} | {
            name.replace("_", "-"): value for name, value in headers.items()
        }
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            given = {name: value for name, value in headers.items() if value is not None}
            connection.request("GET" if body is None else "POST", path, body, given)
            reply = connection.getresponse()
            return reply.status, reply.headers, reply.read()

    def refusal(self, *arguments, **headers):
        status, _, body = self.request(*arguments, **headers)
        return status, json.loads(body)["error"]


class PageClient(contextlib.AbstractContextManager):
    """It reads only while a method waits, and acknowledges only what it is told to."""

    def __init__(self, bridge, *cameras):
        import aiohttp

        async def connect():
            self._session = aiohttp.ClientSession()
            protocols = ["tensord", f"token.{bridge.token.encode().hex()}"]
            self.socket = await self._session.ws_connect(
                f"http://{bridge.address}/api/live", protocols=protocols
            )

        self._loop = asyncio.new_event_loop()
        self.run(connect())
        self.pictures, self.texts = [], []
        """The messages that have come."""
        self.watch(*cameras)

    def __exit__(self, *_):
        self.run(self.socket.close())
        self.run(self._session.close())
        self._loop.close()

    def run(self, work):
        return self._loop.run_until_complete(asyncio.wait_for(work, 60))

    def watch(self, *cameras):
        self.run(self.socket.send_json({"type": "watch", "cameras": cameras}))

    def shown(self, camera):
        self.run(self.socket.send_json({"type": "shown", "camera": camera}))

    def receive(self):
        data = self.run(self.socket.receive()).data
        assert isinstance(data, bytes | str), data
        if isinstance(data, bytes):
            self.pictures.append(data)
        else:
            self.texts.append(json.loads(data))

    def read_until(self, condition):
        deadline = self._loop.time() + 60
        while not (value := condition()):
            assert self._loop.time() < deadline, "the condition never came true"
            self.receive()
        return value

    def picture(self):
        """The next one's message."""
        self.read_until(lambda: self.pictures)
        return self.pictures.pop(0)

    def overview(self, condition=lambda overview: overview["status"]):
        """The latest, once it meets the condition."""

        def latest():
            overviews = [text for text in self.texts if text["type"] == "overview"]
            return overviews and condition(overviews[-1]) and overviews[-1]

        return self.read_until(latest)

    def events(self):
        """Those that the page would list by now, oldest first."""
        news = [text for text in self.texts if text["type"] == "events"]
        return [event for text in news for event in text["added"] if event["number"] in news[-1]["kept"]]
