"""A step of the build: writes the Python module that describes a header to cffi.

Parsing the header in each process instead would take time at every start, and keep a C parser in memory.
"""

import re
import sys
from pathlib import Path

import cffi

header, module = map(Path, sys.argv[1:])
ffi = cffi.FFI()
ffi.cdef(re.sub(r"(?m)^#.*", "", header.read_text("utf-8")))
ffi.set_source(module.stem, None)
ffi.emit_python_code(str(module))
