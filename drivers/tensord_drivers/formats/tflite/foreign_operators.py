"""Custom operators that say which accelerator or runtime a file was made for."""

from tensord_drivers.formats.tflite.reader import is_tflite, read_model
from tensord_drivers.formats.tflite.schema import CUSTOM_PREFIX

_NEEDS = {
    "edgetpu-custom-op": (
        'the model was compiled for a Coral Edge TPU. Name a device that has driver = "litert" and '
        'target = "libedgetpu.so.1" in the daemon\'s configuration, or use the file from before edgetpu_compiler'
    ),
    "ethos-u": (
        'the model was compiled by Vela for an Ethos-U. Name a device that has driver = "litert" and '
        "libethosu_delegate.so as its target in the daemon's configuration, or use the file from before Vela"
    ),
    "Flex": (
        "the model has operators of TensorFlow itself (Flex), which LiteRT lacks. Convert it again without "
        "SELECT_TF_OPS, or export it to ONNX"
    ),
}
"""By how the operator's name begins."""
_DELEGATES = {"edgetpu-custom-op": "edgetpu", "ethos-u": "ethosu"}
"""A part of the name of the library that runs the operator."""


def what_it_needs(data: memoryview, target: str) -> str | None:
    """Why a device with this target, or with none, cannot run the file, if one of its operators tells."""
    graphs = read_model(data).subgraphs if is_tflite(data) else ()
    kinds = {operation.origin.kind for graph in graphs for operation in graph.operations}
    for start, need in _NEEDS.items():
        is_the_target = start in _DELEGATES and _DELEGATES[start] in target
        if not is_the_target and any(kind.startswith(CUSTOM_PREFIX + start) for kind in kinds):
            return need
    return None
