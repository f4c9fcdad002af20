"""Builds the GStreamer plugin, and reads the structures that pipelines print."""

import ast
import os
import re
import subprocess

import pytest

from tests.support import c_library
from tests.support.needs import program


def build(tmp_path_factory, sanitize):
    if subprocess.run([program("pkg-config"), "--exists", "gstreamer-video-1.0"]).returncode:
        pytest.skip("libgstreamer-plugins-base1.0-dev is not installed")
    return c_library.build(tmp_path_factory, "TENSORD_GSTREAMER", sanitize=sanitize)


def environment(tmp_path_factory):
    """With a registry of the system's plugins, made once, in which any GLib warning is fatal."""
    registry = tmp_path_factory.getbasetemp() / "gstreamer-registry.bin"
    env = {"GST_REGISTRY": str(registry), "G_DEBUG": "fatal-warnings", "G_SLICE": "always-malloc"}
    for element in ("videotestsrc", "qtdemux", "avdec_h264") * (not registry.exists()):
        if subprocess.run([program("gst-inspect-1.0"), "--exists", element], env=os.environ | env).returncode:
            registry.unlink()
            pytest.skip(f"GStreamer lacks {element}; install its base, good and libav plugins")
    return env


def parse(text):
    """The name and fields of a GstStructure as GStreamer prints it."""
    name, *fields = re.split(r", ([\w-]+)=\((\w+)\)", text.strip().removesuffix(";"))
    return name, {key: _value(*rest) for key, *rest in zip(*[iter(fields)] * 3, strict=True)}


def _value(kind, text):
    if kind in ("string", "buffer"):
        items = [
            re.sub(r"\\(.)", r"\1", a or b) for a, b in re.findall(r'"((?:\\.|[^"])*)"|([^\s<>,]+)', text)
        ]
        items = list(map(bytes.fromhex, items)) if kind == "buffer" else items
        return items if text.startswith("<") else items[0]
    return ast.literal_eval(re.sub(r"\(\w+\)", "", text).replace("<", "[").replace(">", "]"))
