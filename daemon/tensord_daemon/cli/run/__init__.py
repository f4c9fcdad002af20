"""`tensord run`: a model on photos, videos, cameras or arrays."""

from __future__ import annotations

import argparse
import os
import signal
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import tensord
from tensord_daemon.cameras.address import OTHER_CAMERA, is_url
from tensord_daemon.cli.common import connect_or_launch, open_served
from tensord_daemon.cli.model_options import METADATA, given
from tensord_daemon.cli.run import options
from tensord_daemon.cli.run.jobs import Jobs
from tensord_daemon.cli.run.options import add_arguments
from tensord_daemon.cli.run.report import RunReport
from tensord_daemon.cli.run.sources import Kind, RunSource, find_sources

__all__ = ["add_arguments", "main"]

_CLIPS_AT_ONCE = 4
_SIGNAL_CHECK_INTERVAL = 0.2


def main(arguments: argparse.Namespace) -> int:
    if is_url(arguments.model):
        raise tensord.InvalidArgumentError("the model comes first, and is a file or a served name, not a URL")
    sources = find_sources(arguments.sources, arguments.output)
    options.check_all_apply(arguments, {source.kind for source in sources})
    # So that `timeout` and systemd, too, leave a video that plays.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with connect_or_launch(arguments) as runtime, RunReport(as_json=arguments.json) as report:
            _check_none_is_the_daemons(runtime, sources)
            stated = given(arguments, METADATA)
            model = open_served(runtime, arguments, **stated) or runtime.compile(
                arguments.model, device=arguments.device or "auto", **stated
            )
            options.check_all_suit(arguments, model.metadata)
            _run_all(Jobs(runtime, model, arguments, report), sources, report)
    finally:
        signal.signal(signal.SIGTERM, handler)
    return 1 if report.failed else 0


def _check_none_is_the_daemons(runtime: tensord.Runtime, sources: list[RunSource]) -> None:
    absent = {each.name.removeprefix(OTHER_CAMERA) for each in sources if not os.path.lexists(each.name)}
    for camera in runtime.cameras() if absent else ():
        if camera.name in absent:
            raise tensord.InvalidArgumentError(
                f"{camera.name} is a camera of the daemon, and `tensord watch {camera.name}` prints its results. "
                f'To run another model on it, add a camera with source = "{OTHER_CAMERA}{camera.name}"'
            )


def _run_all(jobs: Jobs, sources: list[RunSource], report: RunReport) -> None:
    """Videos run side by side, while this thread takes the rest in order."""

    def attempt(job: Callable[[RunSource], None], source: RunSource) -> None:
        """A bad source does not stop the others. A model that cannot be read is bad for them all."""
        try:
            job(source)
        except tensord.UnsupportedModelError:
            raise
        except tensord.Error as error:
            report.failure(source.name, error)

    cameras, clips, photos, arrays = (
        [source for source in sources if source.kind is kind]
        for kind in (Kind.CAMERA, Kind.CLIP, Kind.PHOTO, Kind.ARRAY)
    )
    if cameras or clips or photos:
        jobs.check_takes_images()
    pool = ThreadPoolExecutor(len(cameras) + _CLIPS_AT_ONCE)
    try:
        videos = {pool.submit(attempt, jobs.video, source) for source in cameras + clips}
        with report.progress("photos", len(photos), shown=len(photos) > 1) as advance:
            for source in photos:
                attempt(jobs.photo, source)
                advance()
        for source in jobs.group_arrays(arrays):
            attempt(jobs.arrays, source)
        while videos:
            # Python acts on a signal only in this thread, and a wait without end can sleep through one.
            ended, videos = wait(videos, _SIGNAL_CHECK_INTERVAL, FIRST_COMPLETED)
            for video in ended:
                video.result()
    finally:
        jobs.stop()
        pool.shutdown(cancel_futures=True)
