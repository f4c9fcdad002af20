"""A pipeline that play.c plays, as a test sees it."""

import queue
import threading

import numpy as np

from tests.support import gstreamer
from tests.support.pictures import photo

TINY = "video/x-raw,format=RGB,width=16,height=16"
CAMERA = f"videotestsrc is-live=true ! {TINY},framerate=100/1"


def photo_source(folder, name):
    """A photo of the corpus, as one frame."""
    rgb = photo(name)
    height, width = rgb.shape[:2]
    (folder / f"{name}.raw").write_bytes(np.dstack([rgb, rgb[..., 0]]).tobytes())
    return f"filesrc location={folder}/{name}.raw ! rawvideoparse format=rgbx width={width} height={height}"


class Run:
    def __init__(self, process):
        self.process = process
        self.events = []
        # A pipeline prints from its streaming threads, so a full pipe would stall it while a test is busy.
        self._lines = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(line)
        self._lines.put(None)

    def close(self):
        self.process.kill()
        self._reader.join()

    def until(self, wanted, times=1):
        """Read on until that many more events of this name have come."""
        for line in iter(self._lines.get, None):
            self.events.append(gstreamer.parse(line))
            if not (times := times - (self.events[-1][0] == wanted)):
                return self
        raise AssertionError(f"the pipeline ended with {self.process.wait()} after {self.events[-3:]}")

    def command(self, word):
        print(word, file=self.process.stdin, flush=True)
        return self.until("obeyed")

    def end(self):
        self.until("counts")
        assert self.process.wait() == 0
        return self

    def __getitem__(self, name):
        return [fields for each, fields in self.events if each == name]

    def times(self, name):
        return [fields["timestamp"] for fields in self[name]]

    def images(self):
        return [
            np.frombuffer(r["tensors"][0], r["dtypes"][0]).reshape(r["shapes"][0])[0]
            for r in self["tensordinfer"]
        ]

    def counts(self):
        return {name: count for name, count in self["counts"][0].items() if count}
