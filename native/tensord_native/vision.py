"""The rules for fitting frames and reading outputs: the binding of native/vision/include/vision.h."""

import re
from importlib import resources
from typing import Any

import cffi

_FILES = resources.files("tensord_native")

ffi: Any = cffi.FFI()
ffi.cdef(re.sub(r"^#.*", "", (_FILES / "vision.h").read_text("utf-8"), flags=re.MULTILINE))
library: Any = ffi.dlopen(str(_FILES / "libtensord_vision.so"))
