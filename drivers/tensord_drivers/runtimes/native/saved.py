"""A program's export: the plans of a model whose shapes are fixed, with their packed weights.

A worker runs it where it lies. So it neither imports the compiler nor reads the model's file a second time.

The export is the size of a table of contents, that table in MessagePack, and then the arrays, each aligned.
"""

import struct
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from tensord_drivers.interface import Program
from tensord_drivers.runtimes.native.instance import NativeInstance
from tensord_drivers.runtimes.native.runnable import Bytes, RunnablePlan
from tensord_native.packing import round_up
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.specs import ALIGNMENT, Cost, Shape, Signature

_TABLE_SIZE = struct.Struct("<Q")


class SavedPlans(msgspec.Struct, frozen=True, kw_only=True):
    signatures: Sequence[Signature]
    plans: Sequence[RunnablePlan]
    costs: Sequence[Cost]
    """Like `plans`, one for each signature."""
    initial_state: Sequence[Bytes]
    backend: str
    may_be_slower: bool
    warnings: Sequence[str]

    def size_inputs(self, signature: int, shapes: Sequence[Shape]) -> Sequence[int]:
        return ()

    def runnable(self, signature: int, shapes: Sequence[Shape], sizes: Mapping[int, Shape]) -> RunnablePlan:
        if list(shapes) != [port.shape for port in self.signatures[signature].inputs]:
            raise InvalidArgumentError(f"native cannot run the model on inputs of shapes {list(shapes)}")
        return self.plans[signature]

    def pack(self) -> bytes:
        arrays: list[bytes | memoryview] = []
        starts: dict[int, int] = {}  # By identity, since plans share their weights.
        end = 0

        def append(array: Bytes) -> tuple[int, int]:
            nonlocal end
            if id(array) not in starts:
                starts[id(array)] = end
                arrays.extend((array.data, _padding(len(array))))
                end += round_up(len(array), ALIGNMENT)
            return starts[id(array)], len(array)

        table = msgspec.msgpack.encode(self, enc_hook=append)
        head = _TABLE_SIZE.pack(len(table)) + table
        return b"".join([head, _padding(len(head)), *arrays])

    @classmethod
    def unpack(cls, exported: memoryview) -> "SavedPlans":
        """Its arrays are views of `exported`."""
        end = _TABLE_SIZE.size + _TABLE_SIZE.unpack_from(exported)[0]
        arrays = np.frombuffer(exported, np.uint8, offset=round_up(end, ALIGNMENT))
        return msgspec.msgpack.decode(
            exported[_TABLE_SIZE.size : end], type=cls, dec_hook=lambda _, span: arrays[span[0] :][: span[1]]
        )


def _padding(nbytes: int) -> bytes:
    return bytes(-nbytes % ALIGNMENT)


class SavedProgram(Program):
    defines_outputs = True
    copies_weights = True

    def __init__(self, exported: memoryview) -> None:
        saved = SavedPlans.unpack(exported)
        self._saved: SavedPlans | None = saved
        """None once closed, since it holds views of the export."""
        self.signatures = saved.signatures
        self.backend = saved.backend
        self.weight_bytes = len(exported)
        self.stateful = bool(saved.initial_state)
        self.may_be_slower = saved.may_be_slower
        self.warnings = saved.warnings

    @property
    def saved(self) -> SavedPlans:
        assert self._saved is not None
        return self._saved

    def instantiate(self, signature: int) -> NativeInstance:
        return NativeInstance(self.saved, signature)

    def cost(self, signature: int, shapes: Sequence[Shape]) -> Cost:
        return self.saved.costs[signature]

    def export(self) -> bytes:
        return self.saved.pack()

    def close(self) -> None:
        self._saved = None
