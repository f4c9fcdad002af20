"""A step of the build: writes the Python module that describes a library's headers to cffi.

Parsing them in each process instead would take time at every start, and keep a C parser in memory.
"""

import re
import sys
from pathlib import Path

import cffi

*headers, module = map(Path, sys.argv[1:])
ffi = cffi.FFI()
for header in headers:
    ffi.cdef(re.sub(r"(?m)^#.*", "", header.read_text("utf-8")))
ffi.set_source(module.stem, None)
ffi.emit_python_code(str(module))
