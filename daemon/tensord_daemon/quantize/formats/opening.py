"""Opens the user's model, with the runtime that its format is made for."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

from tensord_daemon.quantize.formats.interface import FloatModel
from tensord_daemon.quantize.running import Runner
from tensord_daemon.worker.devices import driver_class, source_of
from tensord_drivers import Driver, ModelSource
from tensord_drivers.formats.onnx import looks_like_onnx
from tensord_drivers.formats.tflite.reader import is_tflite, read_model
from tensord_shm.errors import DeviceUnavailableError, UnsupportedModelError
from tensord_shm.model_files import ModelFiles
from tensord_shm.protocol.metadata import Statement
from tensord_shm.specs import DeviceSettings


class Original(NamedTuple):
    model: FloatModel
    source: ModelSource
    paths: list[Path]
    """Its file, and those of its external weights."""
    suffix: str
    device: str
    driver: Driver

    @property
    def nbytes(self) -> int:
        return len(self.source.data) + sum(map(len, self.source.companions.values()))

    def runner(self, statement: Statement) -> Runner:
        return Runner(self.driver, self.source, statement)


def open_model(path: Path) -> Original:
    source = source_of(ModelFiles.from_path(path))
    if is_tflite(source.data):
        _require("ai_edge_litert")
        from tensord_daemon.quantize.formats.tflite_model import TfliteModel

        read_model(
            source.data
        )  # It checks every offset and index, which LiteRT's schema objects take on trust.
        return Original(TfliteModel(source), source, [path], ".tflite", "litert", open_driver("litert"))
    if looks_like_onnx(source):
        _require("onnx")
        from tensord_daemon.quantize.formats.onnx_model import OnnxModel

        driver = open_driver("onnxruntime")
        if companions := driver.companions(source):
            source = source_of(ModelFiles.from_path(path, companions))
        paths = [path, *(path.parent / name for name in companions)]
        return Original(OnnxModel(source), source, paths, ".onnx", "onnxruntime", driver)
    raise UnsupportedModelError(
        f"{path} is neither an ONNX nor a TFLite file; export it as one, as in `yolo export model=best.pt format=onnx`"
    )


def open_driver(name: str) -> Driver:
    return driver_class(name)(DeviceSettings())


def _require(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise DeviceUnavailableError(f"quantizing this model needs {module}: pip install 'tensord[quantize]'")
