"""LiteRT's C API, which unlike its Python classes can run on memory of ours with the GIL released."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cffi
from numpy.typing import NDArray

from tensord_drivers.adapters import reason
from tensord_shm.errors import RunFailedError
from tensord_shm.specs import Shape

RELEASES = ("2.4",)
"""Those that the declarations below are known to fit. Prototypes change between releases."""

MAX_RANK = 8

ffi = cffi.FFI()
ffi.cdef("""
    typedef struct { unsigned rank : 7, has_strides : 1; int32_t sizes[8]; uint32_t strides[8]; } Layout;
    typedef struct { int element_type; Layout layout; } TensorType;
    typedef struct { int tag; struct { int type; int64_t integer; } value; } EnvironmentOption;

    int LiteRtCreateEnvironment(int count, const EnvironmentOption *options, void **environment);
    int LiteRtCreateModelFromFile(void *environment, const char *path, void **model);
    void LiteRtDestroyModel(void *model);
    int LiteRtCreateOptions(void **options);
    void LiteRtDestroyOptions(void *options);
    int LiteRtSetOptionsHardwareAccelerators(void *options, int accelerators);
    int LiteRtCreateOpaqueOptions(const char *name, void *payload, void (*destroy)(void *), void **opaque);
    int LiteRtAddOpaqueOptions(void *options, void *opaque);
    int LiteRtCreateCompiledModel(void *environment, void *model, void *options, void **compiled);
    void LiteRtDestroyCompiledModel(void *compiled);
    int LiteRtCompiledModelResizeInputTensor(void *compiled, size_t signature, size_t input,
                                             const int *sizes, size_t rank);
    int LiteRtGetCompiledModelOutputTensorLayouts(void *compiled, size_t signature, size_t count,
                                                  Layout *layouts, bool update_allocation);
    int LiteRtRunCompiledModel(void *compiled, size_t signature, size_t input_count, void **inputs,
                               size_t output_count, void **outputs);
    int LiteRtCompiledModelGetErrorMessages(void *compiled, char **messages);
    int LiteRtCompiledModelClearErrors(void *compiled);
    int LiteRtCreateTensorBufferFromHostMemory(const TensorType *type, void *address, size_t size,
                                               void (*deallocate)(void *), void **buffer);
    void LiteRtDestroyTensorBuffer(void *buffer);

    char *strdup(const char *text);
    void free(void *memory);
""")
_libc: Any = ffi.dlopen(None)

_ELEMENT_TYPES = {
    "float32": 1,
    "int32": 2,
    "uint8": 3,
    "int64": 4,
    "bool": 6,
    "int16": 7,
    "complex64": 8,
    "int8": 9,
    "float16": 10,
    "float64": 11,
    "complex128": 12,
    "uint64": 13,
    "uint32": 16,
    "uint16": 17,
}
_CPU = 1
_INTEGER = 2
_REGISTER_ONLY = (24, (_INTEGER, _CPU))
_LOG_NOTHING = (25, (_INTEGER, 4))
_KEEP_ERRORS = "error_reporter_mode = 2\n"


class Library:
    """libLiteRt.so with its one environment. A call that fails raises RunFailedError."""

    def __init__(self, path: Path) -> None:
        self.lib: Any = ffi.dlopen(str(path))
        options = ffi.new("EnvironmentOption[]", [_REGISTER_ONLY, _LOG_NOTHING])
        self._environment = self._create("LiteRtCreateEnvironment", len(options), options)
        self._lock = threading.Lock()
        """An environment is not made for use by several threads, except to run."""

    def _create(self, function: str, *arguments: object) -> Any:
        handle = ffi.new("void **")
        self._call(function, *arguments, handle)
        return handle[0]

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.lib, function)(*arguments):
            raise RunFailedError(f"{function} failed with status {status}")

    def load(self, path: str) -> Any:
        """A model, which lives as long as the handle."""
        with self._lock:
            model = self._create("LiteRtCreateModelFromFile", self._environment, path.encode())
        return ffi.gc(model, self.lib.LiteRtDestroyModel)

    def compile(self, model: Any, cpu_options: str) -> Any:
        """A compiled model, to be given to `destroy`. `cpu_options` is in TOML."""
        options = self._create("LiteRtCreateOptions")
        try:
            self._call("LiteRtSetOptionsHardwareAccelerators", options, _CPU)
            for name, text in ((b"cpu_options", cpu_options), (b"runtime_options_string", _KEEP_ERRORS)):
                payload, free = _libc.strdup(text.encode()), ffi.addressof(_libc, "free")
                opaque = self._create("LiteRtCreateOpaqueOptions", name, payload, free)
                self._call("LiteRtAddOpaqueOptions", options, opaque)
            with self._lock:
                return self._create("LiteRtCreateCompiledModel", self._environment, model, options)
        finally:
            self.lib.LiteRtDestroyOptions(options)

    def destroy(self, compiled: Any) -> None:
        with self._lock:
            self.lib.LiteRtDestroyCompiledModel(compiled)

    def wrap(self, array: NDArray[Any]) -> Any:
        """A tensor buffer on the array's own memory, which must outlive the handle."""
        if array.ndim > MAX_RANK or not array.size:
            raise RunFailedError(f"LiteRT cannot run on a tensor of the shape {array.shape}")
        kind = ffi.new("TensorType *", (_ELEMENT_TYPES[array.dtype.name], (array.ndim, 0, array.shape)))
        address = ffi.cast("void *", array.ctypes.data)
        buffer = self._create("LiteRtCreateTensorBufferFromHostMemory", kind, address, array.nbytes, ffi.NULL)
        return ffi.gc(buffer, self.lib.LiteRtDestroyTensorBuffer)

    def resize(self, compiled: Any, signature: int, position: int, shape: Shape) -> None:
        if self.lib.LiteRtCompiledModelResizeInputTensor(compiled, signature, position, shape, len(shape)):
            raise self.failure(compiled, f"cannot resize input {position} to {shape}")

    def output_shapes(self, compiled: Any, signature: int, count: int) -> list[Shape]:
        """Allocates if need be. Fails also if an output has left the buffer that it was last run with."""
        # LiteRT fills in a rank above its limit unchecked, which the spare layouts absorb.
        layouts = ffi.new("Layout[]", count + 8)
        if self.lib.LiteRtGetCompiledModelOutputTensorLayouts(compiled, signature, count, layouts, True):
            raise self.failure(compiled, "cannot allocate the tensors")
        if any(layout.rank > MAX_RANK for layout in layouts[0:count]):
            raise RunFailedError(f"LiteRT cannot bind an output of more than {MAX_RANK} dimensions")
        return [tuple(layout.sizes[0 : layout.rank]) for layout in layouts[0:count]]

    def failure(self, compiled: Any, what: str) -> RunFailedError:
        """An error with the messages that the compiled model has collected since the last one."""
        messages = ffi.new("char **")
        text = b""
        if not self.lib.LiteRtCompiledModelGetErrorMessages(compiled, messages) and messages[0]:
            text = bytes(ffi.string(messages[0]))  # type: ignore[arg-type]
            _libc.free(messages[0])
        self.lib.LiteRtCompiledModelClearErrors(compiled)
        return RunFailedError(
            f"LiteRT {what}: {reason(text.decode(errors='replace')) or 'it gave no reason'}"
        )


def handle_array(handles: Sequence[Any]) -> Any:
    return ffi.new("void *[]", list(handles))
