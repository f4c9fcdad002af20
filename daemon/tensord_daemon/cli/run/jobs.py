"""Takes one source through the model."""

from __future__ import annotations

import argparse
import contextlib
import math
import threading
from collections.abc import Callable, Sequence

import msgspec
import numpy as np
from PIL import Image

import tensord
from tensord_daemon.cli.run import options
from tensord_daemon.cli.run.arrays import read_array, write_arrays
from tensord_daemon.cli.run.drawing import draw_findings
from tensord_daemon.cli.run.findings import Findings
from tensord_daemon.cli.run.photos import read_photo, write_photo
from tensord_daemon.cli.run.report import Report
from tensord_daemon.cli.run.sources import TENSOR_SUFFIXES, Kind, Source, readable_path
from tensord_shm.protocol.frames import MAX_SIDE
from tensord_shm.specs import DYNAMIC

_MAX_PHOTO_PIXELS = 16_000_000
"""A larger photo is shrunk first, so that it fits a small board's budget of shared memory."""


class Jobs:
    """`video` may run in many threads at once. Photos and arrays share one executor, and so one thread."""

    def __init__(
        self,
        runtime: tensord.Runtime,
        model: tensord.CompiledModel,
        labels: Sequence[str] | None,
        arguments: argparse.Namespace,
        report: Report,
    ) -> None:
        self._stopping = threading.Event()
        self._stoppers: list[Callable[[], None]] = []
        self._runtime = runtime
        self._model = model
        self._labels = labels
        self._arguments = arguments
        self._report = report
        self._executor = self._new_executor()
        self._conversion = {"filter": "area", **options.given(arguments, options.CONVERSION)}

    def check_takes_images(self) -> None:
        """Call it before `photo` or `video`."""
        inputs = self._executor.inputs
        if len(inputs) != 1:
            raise tensord.InvalidArgumentError(
                f"the model takes {len(inputs)} inputs, not one picture; give each as NAME=FILE.npy"
            )
        (port,) = inputs
        shape = self._executor.get_input().shape
        channels_first = len(shape) == 4 and port.shape[1] in (1, 3) and port.shape[3] not in (1, 3)
        rows, columns = (-2, -1) if channels_first else (-3, -2)
        resizable = len(shape) == 4 and DYNAMIC in (port.shape[rows], port.shape[columns])
        if self._arguments.size:
            if not resizable:
                raise tensord.InvalidArgumentError(f"--size cannot change the input's fixed shape {shape}")
            sizes = list(shape)
            sizes[columns], sizes[rows] = self._arguments.size
            self._conversion["shape"] = tuple(sizes)
        elif resizable and 1 in (shape[rows], shape[columns]):
            raise tensord.InvalidArgumentError(
                "the model takes pictures of any size; choose one with --size WxH"
            )
        # What is wrong with the input or the options is said once, and not for each source.
        with self._runtime.allocate_frame(1, 1, "rgb") as frame:
            self._executor.set_input_frame(frame, **self._conversion)

    def photo(self, source: Source) -> None:
        picture = read_photo(readable_path(source))
        excess = max(math.sqrt(math.prod(picture.size) / _MAX_PHOTO_PIXELS), max(picture.size) / MAX_SIDE)
        shrink = math.ceil(excess)
        sent = picture.reduce(shrink) if shrink > 1 else picture
        with self._runtime.allocate_frame(*sent.size, "rgb") as frame:
            frame.array[...] = np.asarray(sent)
            self._executor.set_input_frame(frame, **self._conversion)
            self._executor.reset_state()
            self._executor.run()
        raw = source.output is not None and source.output.suffix in TENSOR_SUFFIXES
        if raw and self._deliver_tensors(source):
            return
        findings = _enlarged(self._findings(self._executor), shrink, picture)
        self._report.picture(source.name, findings)
        if source.output and not raw:
            draw_findings(picture, findings)
            write_photo(source.output, picture)

    def video(self, source: Source) -> None:
        if source.kind is Kind.CLIP:
            readable_path(source)
        try:
            from tensord_daemon.cameras.sources import VideoSource
            from tensord_daemon.cli.run import videos
        except ImportError as error:
            raise tensord.InvalidArgumentError(
                f"it is no photo, and videos need PyAV ({error}): pip install 'tensord[video]'"
            ) from None
        video = VideoSource(source.address, hardware_decoding=bool(self._arguments.hardware_decoding))
        self._stoppers.append(video.close)
        feed = videos.Feed(self._runtime, self._new_executor(), self._conversion, self._findings)
        with contextlib.closing(video), contextlib.closing(feed):
            if not self._stopping.is_set():
                videos.play(source, video, feed, self._report, self._arguments.frames)

    def stop(self) -> None:
        """Ends every video after the picture that it is at."""
        self._stopping.set()
        for stop in self._stoppers:
            stop()

    def group_arrays(self, sources: list[Source]) -> list[Source]:
        """One source for each run: each array alone, or all together for a model with several inputs."""
        names = [port.name for port in self._executor.inputs]
        if len(names) == 1 or not sources:
            if len(sources) > 1 and sources[0].output and sources[0].output == sources[1].output:
                raise tensord.InvalidArgumentError(
                    f"--output {sources[0].output} is one file, but {len(sources)} runs need a folder"
                )
            return sources
        unnamed = (name for name in names if name not in {source.key for source in sources})
        keyed = [source._replace(key=source.key or next(unnamed, "")) for source in sources]
        if sorted(source.key or "" for source in keyed) != sorted(names):
            raise tensord.InvalidArgumentError(
                f"the model takes the inputs {', '.join(map(repr, names))}; "
                f"give one .npy file for each, in that order or as NAME=FILE.npy"
            )
        return [keyed[0]._replace(further=tuple(keyed[1:]))]

    def arrays(self, source: Source) -> None:
        for each in (source, *source.further):
            try:
                path = readable_path(each)
            except tensord.Error as error:
                self._report.failure(each.name, error)
                return
            self._executor.set_input(each.key, read_array(path))
        self._executor.reset_state()
        self._executor.run()
        if not self._deliver_tensors(source):
            self._report.picture(source.name, self._findings(self._executor))

    def _new_executor(self) -> tensord.Executor:
        return self._model.create_executor(
            priority=self._arguments.priority, signature=self._arguments.signature
        )

    def _deliver_tensors(self, source: Source) -> bool:
        """Write the raw outputs, and print them unless an option asks for answers. Says whether it printed."""
        outputs = {port.name: self._executor.get_output(port.index) for port in self._executor.outputs}
        if source.output:
            write_arrays(source.output, outputs)
        if options.given(self._arguments, options.ANSWERS):
            return False
        self._report.tensors(source.name, outputs)
        return True

    def _findings(self, executor: tensord.Executor) -> Findings:
        arguments = self._arguments
        if not arguments.decoder and arguments.iou is None:
            with contextlib.suppress(tensord.UnsupportedModelError):  # It is no classifier.
                best, *others = executor.top_k(arguments.top or options.DEFAULT_TOP, labels=self._labels)
                # A quantized model scores most classes 0, and those would come in the order of their indices.
                classes = [best, *(each for each in others if each.score > 0)]
                least = arguments.threshold or 0
                return Findings("classes", [each for each in classes if each.score >= least])
        try:
            found = executor.detections(labels=self._labels, **options.given(arguments, options.DETECTION))
        except tensord.UnsupportedModelError as error:
            raise tensord.UnsupportedModelError(
                f"{error}\n  --output FILE.npz writes a photo's raw outputs"
            ) from None
        return Findings("detections", found[: arguments.top])


def _enlarged(findings: Findings, factor: int, picture: Image.Image) -> Findings:
    """With the boxes in the pixels of the photo before it was shrunk."""
    answers = []
    for answer in findings.answers:
        if isinstance(answer, tensord.Detection):
            box = np.minimum(np.multiply(answer.box, factor), picture.size * 2)
            answer = msgspec.structs.replace(answer, box=tuple(box.tolist()))
        answers.append(answer)
    return findings._replace(answers=answers)
