"""Opens the user's model, with the runtime that its format is made for."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tensord_daemon.quantize.formats.interface import FloatModel
from tensord_daemon.quantize.running import SampleRunner, open_driver
from tensord_daemon.worker.devices import source_of
from tensord_drivers import ModelSource
from tensord_drivers.formats.onnx import looks_like_onnx
from tensord_drivers.formats.tflite.reader import is_tflite
from tensord_shm.errors import DeviceUnavailableError, UnsupportedModelError
from tensord_shm.model_files import ModelFiles
from tensord_shm.protocol.metadata import Statement


class Original(NamedTuple):
    model: FloatModel
    runner: SampleRunner
    """Of the file as it is. The answers that a quantized model must give are this one's."""
    nbytes: int
    paths: list[Path]
    """Its file, and those of its external weights."""
    suffix: str
    device: str


def open_model(path: Path, statement: Statement) -> Original:
    source = source_of(ModelFiles.from_path(path))
    read: Callable[[ModelSource], FloatModel]
    if is_tflite(source.data):
        _require("ai_edge_litert", extra="litert")
        from tensord_daemon.quantize.formats.tflite_model import TfliteModel

        read, suffix, device = TfliteModel, ".tflite", "litert"
    elif looks_like_onnx(source):
        _require("onnx", extra="onnx-reader")
        from tensord_daemon.quantize.formats.onnx_model import OnnxModel

        read, suffix, device = OnnxModel, ".onnx", "onnxruntime"
    else:
        raise UnsupportedModelError(
            f"{path} is neither an ONNX nor a TFLite file; export it as one, as in "
            "`yolo export model=best.pt format=onnx`"
        )
    if companions := open_driver(device).companions(source):
        source = source_of(ModelFiles.from_path(path, companions))
    # The runtime comes first, because it refuses a damaged file, which our own rewriting takes on trust.
    runner = SampleRunner(device, source, statement)
    nbytes = len(source.data) + sum(map(len, source.companions.values()))
    return Original(
        read(source), runner, nbytes, [path, *(path.parent / name for name in companions)], suffix, device
    )


def _require(module: str, *, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise DeviceUnavailableError(
            f"quantizing this model needs {module}: pip install 'tensord[{extra}]', or 'tensord[quantize]' for all"
        )
