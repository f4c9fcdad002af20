"""Making a device's delegate objects. All of one device must reach the same piece of hardware."""

import ctypes
import re
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

from tensord_drivers.adapters import reason
from tensord_shm.errors import DeviceUnavailableError

_ADVICE = "check that the hardware is plugged in and that no other process has it open"
_EDGE_TPU_BUSES = ("pci", "usb")
"""In the order of libedgetpu's `edgetpu_device_type`."""


class DelegateLibrary:
    """An external delegate, by the name or path of its library."""

    def __init__(self, module: ModuleType, name: str) -> None:
        """`module` is the runtime's `interpreter`."""
        self.name = name
        self._module = module
        self._edge_tpu: _EdgeTpu | None = None

    def open_hardware(self, options: Mapping[str, str]) -> Any:
        """The first object. It decides which hardware the options mean."""
        try:
            library = ctypes.CDLL(self.name)
            # Checked here because a half-built Delegate raises again when it is collected.
            library.tflite_plugin_destroy_delegate  # noqa: B018
        except (OSError, AttributeError) as error:
            raise DeviceUnavailableError(
                f"cannot load the delegate {self.name} ({reason(error)}); install its package or give its full path"
            ) from error
        if hasattr(library, "edgetpu_list_devices"):
            self._edge_tpu = _choose_edge_tpu(library, options.get("device", ""))
        return self.new_object(options)

    def new_object(self, options: Mapping[str, str]) -> Any:
        if self._edge_tpu:
            return _EdgeTpuDelegate(ctypes.CDLL(self.name), self._edge_tpu, options)
        try:
            return self._module.load_delegate(self.name, dict(options))
        except ValueError as error:
            raise DeviceUnavailableError(f"{reason(error)}; {_ADVICE}") from error


# libedgetpu's plug-in interface takes a stick by its place in a list, which has those without firmware first. Opening
# a stick loads its firmware and so renumbers them all: the next "usb:0" is the other stick. Its own C interface
# takes a path, which names the USB port and does not change.


class _EdgeTpu(NamedTuple):
    bus: int
    path: bytes


class _ListedDevice(ctypes.Structure):
    _fields_ = (("bus", ctypes.c_int), ("path", ctypes.c_char_p))


def _edge_tpus(library: ctypes.CDLL) -> list[_EdgeTpu]:
    library.edgetpu_list_devices.restype = ctypes.POINTER(_ListedDevice)
    count = ctypes.c_size_t()
    listed = library.edgetpu_list_devices(ctypes.byref(count))
    found = sorted(_EdgeTpu(listed[index].bus, listed[index].path) for index in range(count.value))
    library.edgetpu_free_devices(listed)
    return found


def _choose_edge_tpu(library: ctypes.CDLL, wanted: str) -> _EdgeTpu:
    """`wanted` is a path, or as libedgetpu has it a bus, a colon and a number, of which any may be left out."""
    present = _edge_tpus(library)
    if match := re.fullmatch(r"(pci|usb|)(?::(\d+))?", wanted):
        on_bus = [tpu for tpu in present if not match[1] or tpu.bus == _EDGE_TPU_BUSES.index(match[1])]
        suitable = on_bus[int(match[2] or 0) :]
    else:
        suitable = [tpu for tpu in present if tpu.path == wanted.encode()]
    if not suitable:
        paths = ", ".join(tpu.path.decode() for tpu in present) or "none"
        raise DeviceUnavailableError(
            f"there is no Edge TPU {wanted!r}; libedgetpu finds {paths}. Check that it is plugged in"
        )
    return suitable[0]


class _EdgeTpuDelegate:
    """As much of the runtime's `Delegate` as an Interpreter uses."""

    def __init__(self, library: ctypes.CDLL, tpu: _EdgeTpu, options: Mapping[str, str]) -> None:
        words = [word.encode() for option in options.items() if option[0] != "device" for word in option]
        pairs = (ctypes.c_char_p * len(words))(*words)
        library.edgetpu_create_delegate.restype = ctypes.c_void_p
        self._pointer: int = tpu in _edge_tpus(library) and library.edgetpu_create_delegate(
            tpu.bus, tpu.path, pairs, ctypes.c_size_t(len(words) // 2)
        )
        if not self._pointer:
            raise DeviceUnavailableError(
                f"cannot open the Edge TPU at {tpu.path.decode()}; {_ADVICE}, and that no other device of the "
                "configuration names it"
            )
        weakref.finalize(self, library.edgetpu_free_delegate, ctypes.c_void_p(self._pointer)).atexit = False

    def _get_native_delegate_pointer(self) -> int:
        return self._pointer
