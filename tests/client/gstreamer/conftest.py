import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from tests.client.gstreamer.pipelines import Run
from tests.support import fake, gstreamer
from tests.support.c_library import call
from tests.support.daemon import Daemon


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    served = tmp_path_factory.mktemp("served") / "echo"
    served.write_bytes(fake.model(shape=(1, 4, 4, 3), dtype="uint8", commands=False, add=1))
    # Priorities are strict here: a floor would now and then let `low` go first.
    with Daemon(
        f"[service]\nthreads = 1\npriority_floor = 0\n[models.served]\nmodel_path = '{served}'"
    ) as started:
        yield started


@pytest.fixture(scope="session")
def release(request):
    """The variables that choose a GStreamer: none for the system's. A test asks for "newer" as a parameter."""
    return gstreamer.newer_release() if getattr(request, "param", None) == "newer" else {}


@pytest.fixture(scope="session")
def command(tmp_path_factory, release):
    build = gstreamer.build(tmp_path_factory, "address,undefined", release)
    packages = ["gstreamer-video-1.0", *["gstreamer-analytics-1.0"] * bool(release)]
    flags = call("pkg-config", "--cflags", "--libs", *packages, env=os.environ | release).split()
    program = build.compile(
        tmp_path_factory.mktemp("play") / "play",
        Path(__file__).with_name("play.c"),
        flags=[*flags, *["-DHAVE_ANALYTICS"] * bool(release)],
    )
    return [program, build.folder / "gstreamer" / "libgsttensord.so"]


@pytest.fixture
def start(command, release, daemon, tmp_path_factory, tmp_path):
    """The model echoes its input, so its tensors show what the daemon made of a frame."""
    extra = gstreamer.environment(tmp_path_factory, release) | {"GST_REGISTRY_UPDATE": "no"}
    with contextlib.ExitStack() as stack:

        def start(source, settings="", *options, sink="fakesink", env=daemon.env, **model):
            path = tmp_path / "echo"
            path.write_bytes(
                fake.model(**{"shape": (1, 4, 7, 3), "dtype": "uint8", "commands": False} | model)
            )
            settings += "" if "model=" in settings else f" model={path}"
            pipeline = f"{source} ! tensordinfer name=infer {settings} ! {sink}"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen([*command, pipeline, *options], env=env | extra, text=True, **pipes)
            stack.enter_context(process)
            return stack.enter_context(contextlib.closing(Run(process)))

        yield start
