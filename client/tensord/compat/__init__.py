"""Stand-ins for LiteRT's and ONNX Runtime's classes, which run their models in the daemon.

`litert` takes the place of the module `ai_edge_litert.interpreter` or `tflite_runtime.interpreter`, and
`onnxruntime` that of the package. `tensord exec` makes a program import them under those names.
"""

from tensord.compat import litert, onnxruntime
from tensord.compat._unsupported import UnsupportedError
from tensord.compat.litert import Interpreter, load_delegate
from tensord.compat.onnxruntime import InferenceSession, SessionOptions

__all__ = [
    "InferenceSession",
    "Interpreter",
    "SessionOptions",
    "UnsupportedError",
    "litert",
    "load_delegate",
    "onnxruntime",
]
