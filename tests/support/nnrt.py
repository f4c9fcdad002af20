"""Programs on NNRt's C API, and what its headers declare."""

import functools
import re
from typing import NamedTuple

from tests.support import c_library
from tests.support.needs import ROOT

SOURCE = c_library.SOURCE / "nnrt"
INCLUDE = SOURCE / "include"
TESTS = ROOT / "tests" / "client" / "nnrt"


class Function(NamedTuple):
    result: str
    name: str
    parameters: list
    """Pairs of type and name."""


def header(name):
    """Without its comments."""
    return re.sub(r"//.*", "", (INCLUDE / "neural_network_runtime" / name).read_text())


@functools.cache
def declared_functions():
    text = header("neural_network_core.h") + header("neural_network_runtime.h")
    return [
        Function(result.strip(), name, [_parameter(part) for part in inside.split(",") if part != "void"])
        for result, name, inside in re.findall(r"^(\w+ \*?)(OH_NN\w+)\((.*?)\);", text, re.M | re.S)
    ]


def _parameter(text):
    kind, name = re.fullmatch(r"\s*(.*?) ?(\w+)(?:\[\])?", text).groups()
    return kind, name


def constants():
    return {
        name: int(n)
        for name, n in re.findall(r"OH_NN_(\w+) = (\d+)", header("neural_network_runtime_type.h"))
    }


def build(tmp_path_factory, sanitize="address,undefined"):
    return c_library.build(tmp_path_factory, "TENSORD_NNRT", sanitize=sanitize)


def program(tmp_path_factory, *sources, flags=(), sanitize="address,undefined"):
    """Linked as programs for OpenHarmony are, against both libraries."""
    flags = [*flags, f"-I{INCLUDE}", "-D_GNU_SOURCE", "-lneural_network_runtime", "-lneural_network_core"]
    output = tmp_path_factory.mktemp("nnrt") / sources[0].stem
    return build(tmp_path_factory, sanitize).compile(output, *sources, flags=flags)
