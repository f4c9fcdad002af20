"""Stands in for `ai_edge_litert.interpreter` and `tflite_runtime.interpreter`."""

from tensord.compat._daemon import version_of
from tensord.compat._unsupported import absent_class, missing
from tensord.compat.litert._delegate import DRIVER, Delegate, load_delegate
from tensord.compat.litert._interpreter import Interpreter, OpResolverType, SignatureRunner

InterpreterWithCustomOps = absent_class("InterpreterWithCustomOps")

__all__ = [
    "Delegate",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "load_delegate",
]


def __getattr__(name: str) -> str:
    if name == "__version__":
        return version_of(DRIVER)
    raise missing("LiteRT's interpreter", name)
