"""libtensord through cffi, so that a test can give it and the Python client the same work."""

import contextlib
import os
import re

import cffi
import numpy as np

from tensord_shm.errors import error_from_code
from tests.support import c_library

HEADER = (c_library.SOURCE / "include" / "tensord.h").read_text()
FUNCTIONS = re.findall(r"^TENSORD_API .*?(tensord_\w+)\(", HEADER, re.MULTILINE)


class Library:
    """`c.executor_run(...)` calls tensord_executor_run, and raises its status as the Python client would."""

    def __init__(self, path):
        self.ffi = cffi.FFI()
        declarations = re.sub(r"#ifdef __cplusplus.*?#endif", "", HEADER, flags=re.DOTALL)
        declarations = re.sub(
            r"^#(?!define TENSORD_MAX_RANK).*|^TENSORD_API", "", declarations, flags=re.MULTILINE
        )
        self.ffi.cdef(declarations)
        self.raw = self.ffi.dlopen(path)

    def __getattr__(self, name):
        function = getattr(self.raw, f"tensord_{name}")

        def call(*arguments):
            if status := function(*(self.ffi.NULL if each is None else each for each in arguments)):
                code, message = self.raw.tensord_status_name(status), self.raw.tensord_last_error()
                raise error_from_code(self.text(code), self.text(message))

        return call

    def text(self, pointer):
        return self.ffi.string(pointer).decode(errors="replace")

    def constant(self, name):
        return getattr(self.raw, f"TENSORD_{name.upper()}")

    def struct(self, name, **fields):
        return self.ffi.new(
            f"tensord_{name} *", {"struct_size": self.ffi.sizeof(f"tensord_{name}"), **fields}
        )

    @contextlib.contextmanager
    def handle(self, kind, function, *arguments):
        """What a function hands back in its last argument."""
        slot = self.ffi.new(f"tensord_{kind} **")
        getattr(self, function)(*arguments, slot)
        try:
            yield slot[0]
        finally:
            getattr(self.raw, f"tensord_{kind}_close")(slot[0])

    @contextlib.contextmanager
    def runtime(self, runtime_dir):
        folder = self.ffi.new("char[]", os.fsencode(runtime_dir))
        with self.handle("runtime", "connect", self.struct("connect_options", runtime_dir=folder)) as runtime:
            yield runtime

    @contextlib.contextmanager
    def executor(self, runtime, source, compile_options=None, **options):
        """A burst, for a model's bytes or its path."""
        how = (
            ("compile_bytes", source, len(source))
            if isinstance(source, bytes)
            else ("compile_file", bytes(source))
        )
        with (
            self.handle("model", how[0], runtime, *how[1:], compile_options) as model,
            self.handle(
                "executor", "create_executor", model, self.struct("executor_options", burst=True, **options)
            ) as executor,
        ):
            yield executor

    def array(self, executor, side, index=0):
        tensor = self.ffi.new("tensord_tensor *")
        getattr(self, f"executor_get_{side}")(executor, index, tensor)
        dtype = self.text(self.raw.tensord_dtype_name(tensor.dtype))
        shape = list(tensor.shape.sizes)[: tensor.shape.rank]
        return np.frombuffer(self.ffi.buffer(tensor.data, tensor.nbytes), dtype).reshape(shape)

    def answers(self, kind, function, executor, *arguments, capacity):
        """Classifications or detections as tuples. A missing label is the index, as in Python."""
        found, count = self.ffi.new(f"tensord_{kind}[]", capacity), self.ffi.new("size_t *")
        getattr(self, function)(executor, *arguments, found, capacity, count)
        return [
            (each.index, self.text(each.label) or str(each.index), each.score)
            + (((each.box.x0, each.box.y0, each.box.x1, each.box.y1),) if kind == "detection" else ())
            for each in found[0 : count[0]]
        ]
