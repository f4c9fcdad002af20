"""A program's export: the plans of a model whose shapes are fixed, with their packed weights.

A worker runs it where it lies. So it neither imports the compiler nor reads the model's file a second time.

The export is the size of a table of contents, that table in MessagePack, and then the blocks, each aligned.
"""

import struct
from collections.abc import Mapping, Sequence

import msgspec

from tensord_drivers.interface import Program
from tensord_drivers.runtimes.native.instance import NativeInstance
from tensord_drivers.runtimes.native.runnable import Block, RunnablePlan, padding_after
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.specs import Cost, Shape, Signature

_TABLE_SIZE = struct.Struct("<Q")


class SavedPlans(msgspec.Struct, frozen=True, kw_only=True):
    signatures: Sequence[Signature]
    plans: Sequence[RunnablePlan]
    costs: Sequence[Cost]
    """Like `plans`, one for each signature."""
    initial_state: Sequence[Block]
    backend: str
    may_be_slower: bool
    warnings: Sequence[str]

    def only_plan(self, signature: int) -> RunnablePlan | None:
        # The engine would write past the buffer of an output that is larger than an ONNX file says.
        plan, declared = self.plans[signature], self.signatures[signature]
        ports = (
            *zip(declared.inputs, plan.inputs, strict=False),
            *zip(declared.outputs, plan.outputs, strict=False),
        )
        agree = (
            not spec.dynamic and (spec.dtype, spec.shape) == (port.dtype, port.shape) for spec, port in ports
        )
        return plan if all(agree) else None

    def size_inputs(self, signature: int, shapes: Sequence[Shape]) -> Sequence[int]:
        return ()

    def runnable(self, signature: int, shapes: Sequence[Shape], sizes: Mapping[int, Shape]) -> RunnablePlan:
        if list(shapes) != [port.shape for port in self.signatures[signature].inputs]:
            raise InvalidArgumentError(f"native cannot run the model on inputs of shapes {list(shapes)}")
        return self.plans[signature]

    def pack(self) -> bytes:
        parts: list[bytes | memoryview] = []
        # By address and size, since plans share their weights.
        spans: dict[tuple[int, int], tuple[int, int]] = {}
        end = 0

        def append(block: Block) -> tuple[int, int]:
            nonlocal end
            if (key := (block.address, len(block))) not in spans:
                spans[key] = end, len(block)
                parts.extend((block.data, padding := bytes(padding_after(len(block)))))
                end += len(block) + len(padding)
            return spans[key]

        table = msgspec.msgpack.encode(self, enc_hook=append)
        head = _TABLE_SIZE.pack(len(table)) + table
        return b"".join([head, bytes(padding_after(len(head))), *parts])

    @classmethod
    def unpack(cls, exported: memoryview) -> "SavedPlans":
        """Its blocks are views of `exported`."""
        end = _TABLE_SIZE.size + _TABLE_SIZE.unpack_from(exported)[0]
        table, blocks = exported[_TABLE_SIZE.size : end], exported[end + padding_after(end) :]
        return msgspec.msgpack.decode(
            table, type=cls, dec_hook=lambda _, span: Block(blocks[span[0] :][: span[1]])
        )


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
