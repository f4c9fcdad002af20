"""What a driver implements: Driver compiles a Program, whose Instances bind memory and run.

Drivers live in worker processes. A method that fails raises one of tensord's errors.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from tensord_shm.errors import UnsupportedModelError
from tensord_shm.specs import CompileOptions, Cost, DeviceSettings, Metadata, Shape, Signature

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class ModelSource:
    """A model's files: untrusted, immutable, page-aligned, and valid until its Program is closed."""

    name: str
    """The file's name without its folder, or "" for a model that came as bytes."""
    data: memoryview
    path: str
    """Opens as `data`, for a runtime that wants a file. Only for a model without companions."""
    companions: Mapping[str, memoryview] = field(default_factory=dict)
    """The files that `Driver.companions` named."""


CostAtShapes = tuple[Sequence[Shape], Cost]


class Binding(ABC):
    """An instance joined to one set of buffers. An instance can have many, and they may alternate."""

    @abstractmethod
    def run(self) -> Sequence[NDArray[Any]]:
        """Run once, with the GIL released, and return the outputs in their real shapes.

        An output that the runtime wrote in place is a view of the start of its bound buffer. Any other
        array, such as one too large for that buffer, is copied out by the worker before the instance is
        used again. Returning the same sequence object as last time says that nothing in it has moved or
        changed shape, and is the fast path.

        Every byte of every output must depend on this run's inputs alone, and on the state of a model that
        has any: the run before may have been another client's. See `Program.defines_outputs`.

        Raise RunFailedError for these inputs, or DeviceUnavailableError if the hardware is lost. The worker
        then ends, and a new one opens the device again.
        """

    def close(self) -> None:  # noqa: B027
        """Forget the buffers. They are unmapped afterwards, and other bindings must keep working."""


class Instance(ABC):
    """Working memory, and the state of a model that has any. One thread at a time uses it, not always the same."""

    @abstractmethod
    def bind(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> Binding:
        """Prepare to run on these buffers, resizing to the inputs' shapes.

        Inputs have their port's dtype and a shape that it accepts. Outputs are flat bytes, enough for a
        static shape, but perhaps too few for a dynamic one. Every buffer is C-contiguous, starts at a
        multiple of 64 and is followed by at least a page that may be read. The client can change the
        bytes at any time, even during a run.
        """

    def bind_optional(
        self,
        inputs: Sequence[NDArray[Any]],
        outputs: Sequence[NDArray[np.uint8]],
        optional_inputs: Mapping[str, NDArray[Any]],
    ) -> Binding:
        """`bind`, with some of `Signature.optional_inputs` too, by name. Only for a driver that lists any."""
        raise NotImplementedError

    def sibling(self, signature: int) -> Instance:
        """An instance of another signature that shares this one's state.

        One thread at a time uses the two. They are closed together, the sibling first.
        """
        raise UnsupportedModelError("this device cannot share a model's state between signatures")

    def close(self) -> None:  # noqa: B027
        """Free the instance and its working memory. Its bindings are already closed."""


NO_ARRAYS: Sequence[NDArray[Any]] = []
"""What the runs of a binding to addresses return."""


class AddressInstance(Instance):
    """One that can do without arrays, and so spare its worker the memory of numpy. This is not public."""

    @abstractmethod
    def bind_addresses(self, inputs: Sequence[int], outputs: Sequence[int]) -> Binding | None:
        """Like `bind`, if no port is dynamic and every run fills every output in place. Otherwise None.

        The caller keeps the memory mapped until the binding is closed.
        """


class Program(ABC):
    """A compiled model, whose weights all its instances share as far as the runtime allows."""

    signatures: Sequence[Signature]
    """The first is the default."""
    backend: str
    """What really runs the model, for people to read."""
    weight_bytes: int
    """Memory held for weights beyond the source."""
    stateful: bool = False
    """Whether a run depends on earlier ones. Each executor then has its own instance."""
    defines_outputs: bool = False
    """A promise that each run writes every byte of its outputs, also the rows after a detector's count.

    Without it the worker clears the output buffers before each run, and any other returned array afterwards.
    """
    copies_weights: bool = False
    """A run needs nothing of the source, and `weight_bytes` covers whatever the program keeps of `exported`.

    The daemon then keeps a large source on disk and not in RAM, and lets go of the export once it is loaded.
    """
    on_fallback: bool = False
    """Whether the CPU stands in for the configured target."""
    may_be_slower: bool = False
    """Makes `auto` time this model here and on the next device that runs it, and take the faster."""
    metadata: Metadata = Metadata()
    warnings: Sequence[str] = ()
    """Shown to the caller: options that the device could not honour, for instance."""

    @abstractmethod
    def instantiate(self, signature: int) -> Instance:
        """Make an instance in its initial state. May be called while other instances are running."""

    @abstractmethod
    def cost(self, signature: int, shapes: Sequence[Shape]) -> Cost:
        """What a run takes with inputs of these shapes."""

    def export(self) -> bytes | None:
        """What would make the next `Driver.compile` of this source faster, if anything."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free the program. Its instances are already closed."""


class Driver(ABC):
    """A runtime, found through the entry-point group "tensord.drivers".

    Importing a driver's module must be cheap and must work without the runtime: import that in `__init__`.
    """

    auto_rank: ClassVar[int | None] = None
    """`auto` tries drivers from the lowest rank up, and never those without one."""
    executes_code: ClassVar[bool] = False
    """Whether a model file can run code of its own. Such models come only from the configuration."""
    checked_against: ClassVar[Sequence[str]] = ()
    """For a runtime that reads formats of others: their own drivers. A new model's answers on sample inputs
    are compared with those of the first that is installed and runs it, and it is refused if they differ."""
    compiles_quickly: ClassVar[bool] = False
    """What `Program.export` returns then serves only the cache and the worker, and no user's export holds it."""
    estimate_loads_model: ClassVar[bool] = False
    """Whether `estimate_cost` is as dear as a load. The trial then finds out how the cost grows with the batch."""

    version: str
    """Of the runtime, and of anything else that an exported program depends on."""

    @abstractmethod
    def __init__(self, settings: DeviceSettings) -> None:
        """Probe and open the device, or raise DeviceUnavailableError saying why not and what to install."""

    @classmethod
    @abstractmethod
    def recognizes(cls, source: ModelSource) -> bool:
        """Whether the file looks like a format of this driver. A quick look that needs no runtime."""

    def companions(self, source: ModelSource) -> Sequence[str]:
        """Other files that the model refers to, by paths relative to its folder."""
        return ()

    @abstractmethod
    def operations(self, source: ModelSource) -> Sequence[tuple[str, bool]]:
        """Each operation's name, in the file's order, and whether this device runs it.

        `compile` succeeds exactly when all are supported.
        """

    @abstractmethod
    def compile(self, source: ModelSource, options: CompileOptions, exported: ModelSource | None) -> Program:
        """Build a program, or raise InvalidModelError or UnsupportedModelError.

        `exported` is what `Program.export` returned for the same source, settings, options and version,
        on this machine. Unlike the source, it can be trusted.
        """

    @classmethod
    def estimate_cost(
        cls, source: ModelSource, signature: int, shapes: Sequence[Shape], usual: CostAtShapes
    ) -> Cost | None:
        """`Program.cost` from the file alone, in a throwaway process where no device is open.

        `usual` is what the program gave for its default shapes. With None, the model is compiled again to ask.
        """
        return None
