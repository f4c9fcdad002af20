"""Takes one source through the model."""

from __future__ import annotations

import argparse
import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

import tensord
from tensord_daemon.cli.model_options import given
from tensord_daemon.cli.run import options
from tensord_daemon.cli.run.drawing import draw_findings
from tensord_daemon.cli.run.findings import Findings, enlarged, find
from tensord_daemon.cli.run.report import RunReport
from tensord_daemon.cli.run.sources import TENSOR_SUFFIXES, Kind, RunSource, readable_path
from tensord_daemon.media.arrays import read_array, write_arrays
from tensord_daemon.media.photos import read_photo, shrink_factor, usual_filter, write_photo
from tensord_shm.specs import DYNAMIC, image_sides, sized_shape


class Jobs:
    """`video` may run in many threads at once. Photos and arrays share one executor, and so one thread."""

    def __init__(
        self,
        runtime: tensord.Runtime,
        model: tensord.CompiledModel,
        arguments: argparse.Namespace,
        report: RunReport,
    ) -> None:
        self._stopping = threading.Event()
        self._stoppers: list[Callable[[], None]] = []
        self._runtime = runtime
        self._model = model
        self._arguments = arguments
        self._report = report
        self._executor = self._new_executor()
        self._conversion: dict[str, Any] = {"filter": arguments.filter or usual_filter(model.metadata.task)}

    def check_takes_images(self) -> None:
        """Call it before `photo` or `video`."""
        inputs, shape = self._executor.inputs, self._model.metadata.input_shape
        if self._arguments.signature is not None and len(inputs) == 1 and len(inputs[0].shape) in (3, 4):
            shape = inputs[0].shape  # The metadata speaks of the first signature.
        if len(inputs) != 1 and self._executor._meaning.head.size_input is None:
            raise tensord.InvalidArgumentError(
                f"the model takes {len(inputs)} inputs, not one picture; give each as NAME=FILE.npy"
            )
        if shape and self._arguments.size:
            if DYNAMIC not in shape and any(port.shape[1:] == shape[1:] for port in inputs):
                raise tensord.InvalidArgumentError(f"--size cannot change the input's fixed shape {shape}")
            self._conversion["shape"] = sized_shape(shape, *self._arguments.size)
        elif shape and DYNAMIC in image_sides(shape):
            raise tensord.InvalidArgumentError(
                "the model takes pictures of any size; choose one with --size WxH"
            )
        # What is wrong with the input or the options is said once, and not for each source.
        with self._runtime.allocate_frame(1, 1, "rgb") as frame:
            self._executor.set_input_frame(frame, **self._conversion)

    def photo(self, source: RunSource) -> None:
        picture = read_photo(readable_path(source))
        shrink = shrink_factor(picture)
        sent = picture.reduce(shrink) if shrink > 1 else picture
        with self._runtime.allocate_frame(*sent.size, "rgb") as frame:
            frame.array[...] = np.asarray(sent)
            self._executor.set_input_frame(frame, **self._conversion)
            self._run(self._executor, source, afresh=True)
        raw = source.output is not None and source.output.suffix in TENSOR_SUFFIXES
        if raw and self._deliver_tensors(source):
            return
        findings = enlarged(self._findings(self._executor), shrink, *picture.size)
        self._report.picture(source.name, findings)
        if source.output and not raw:
            draw_findings(picture, findings)
            write_photo(source.output, picture)

    def video(self, source: RunSource) -> None:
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
        executor = self._new_executor()

        def answer() -> Findings:
            self._run(executor, source, afresh=False)
            return self._findings(executor)

        feed = videos.VideoRunner(self._runtime, executor, self._conversion, answer)
        with contextlib.closing(video), contextlib.closing(feed):
            if not self._stopping.is_set():
                videos.play(source, video, feed, self._report, self._arguments.frames)

    def stop(self) -> None:
        """Ends every video after the picture that it is at."""
        self._stopping.set()
        for stop in self._stoppers:
            stop()

    def group_arrays(self, sources: list[RunSource]) -> list[RunSource]:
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

    def arrays(self, source: RunSource) -> None:
        for each in (source, *source.further):
            try:
                path = readable_path(each)
            except tensord.Error as error:
                self._report.failure(each.name, error)
                return
            self._executor.set_input(each.key, read_array(path))
        self._run(self._executor, source, afresh=True)
        if not self._deliver_tensors(source):
            self._report.picture(source.name, self._findings(self._executor))

    def _new_executor(self) -> tensord.Executor:
        return self._model.create_executor(
            priority=self._arguments.priority, burst=True, signature=self._arguments.signature
        )

    def _run(self, executor: tensord.Executor, source: RunSource, *, afresh: bool) -> None:
        """`afresh` resets the model's state first.

        A run that a restart cuts off is repeated, but only once, since its input may be what ends the worker.
        """

        def attempt() -> None:
            if afresh:
                executor.reset_state()
            executor.run()

        try:
            attempt()
        except tensord.WorkerLostError:
            self._report.note(
                f"tensord: {source.name}: the daemon or its worker ended during a run; repeating it"
            )
            attempt()

    def _deliver_tensors(self, source: RunSource) -> bool:
        """Write the raw outputs, and print them unless an option asks for answers. Says whether it printed."""
        outputs = {port.name: self._executor.get_output(port.index) for port in self._executor.outputs}
        if source.output:
            write_arrays(source.output, outputs)
        if given(self._arguments, options.ANSWERS):
            return False
        self._report.tensors(source.name, outputs)
        return True

    def _findings(self, executor: tensord.Executor) -> Findings:
        return find(executor, self._model.metadata, self._arguments)
