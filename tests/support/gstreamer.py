"""Builds the GStreamer plugin, and reads the structures that pipelines print."""

import ast
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support import c_library
from tests.support.needs import ROOT, program


def newer_release():
    """The variables that lead a build and a pipeline to a GStreamer of 1.26 or later, in a prefix of its own."""
    prefix = Path(os.environ.get("TENSORD_NEWER_GSTREAMER", ROOT / "build/gstreamer"))
    if not (prefix / "lib/pkgconfig/gstreamer-analytics-1.0.pc").exists():
        pytest.skip(f"there is no newer GStreamer in {prefix}; .ci/run shows how to install one")
    return {
        "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig",
        "LD_LIBRARY_PATH": f"{prefix}/lib",
        "GST_PLUGIN_SYSTEM_PATH": f"{prefix}/lib/gstreamer-1.0",
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
    }


def build(tmp_path_factory, sanitize, release=None):
    if subprocess.run([program("pkg-config"), "--exists", "gstreamer-video-1.0"]).returncode:
        pytest.skip("libgstreamer-plugins-base1.0-dev is not installed")
    return c_library.build(
        tmp_path_factory,
        "TENSORD_GSTREAMER",
        sanitize=sanitize,
        packages=(release or {}).get("PKG_CONFIG_PATH"),
    )


def environment(tmp_path_factory, release=None):
    """With a registry of the release's plugins, made once, in which any GLib warning is fatal."""
    registry = tmp_path_factory.getbasetemp() / f"gstreamer-{'newer' if release else 'system'}.bin"
    env = (release or {}) | {"GST_REGISTRY": str(registry), "G_SLICE": "always-malloc"}
    elements = ("videotestsrc",) if release else ("videotestsrc", "qtdemux", "avdec_h264")
    program("gst-inspect-1.0")
    for element in elements * (not registry.exists()):
        if subprocess.run(["gst-inspect-1.0", "--exists", element], env=os.environ | env).returncode:
            registry.unlink()
            pytest.skip(f"GStreamer lacks {element}; install its base, good and libav plugins")
    return env | {"G_DEBUG": "fatal-warnings"}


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
