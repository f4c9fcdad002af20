"""What a run came to, and how a driver's results reach the client's memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from tensord_daemon.worker.buffers import RunBuffers
from tensord_shm.errors import DeadlineExceededError, Error, RunCancelledError, RunFailedError
from tensord_shm.protocol import runs
from tensord_shm.protocol.control import Failure
from tensord_shm.specs import MAX_RANK, Signature

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(slots=True)
class Outcome:
    status: int
    tail: bytes
    """What follows the header of the reply."""
    copies: int = 0
    uncollected: list[NDArray[Any]] | None = None
    """Outputs that did not fit their memory, and wait for the client to collect them."""
    dropped: bool = False
    """The run never reached the runtime."""


def failed(error: Error, *, dropped: bool = False) -> Outcome:
    return Outcome(runs.FAILED, msgspec.json.encode(Failure.of(error)), dropped=dropped)


EXPIRED = failed(
    DeadlineExceededError("the deadline passed while the run was waiting; it was not executed"), dropped=True
)
CANCELLED = failed(RunCancelledError("the run was cancelled before it started"), dropped=True)


def deliver(results: Sequence[NDArray[Any]], buffers: RunBuffers, signature: Signature) -> Outcome:
    """Copy into the output buffers whichever results are not there already."""
    for spec, result in zip(signature.outputs, results, strict=True):
        if (
            result.dtype != spec.dtype
            or result.ndim > MAX_RANK
            or not (spec.dynamic or result.shape == spec.shape)
        ):
            raise RunFailedError(
                f"output {spec.name!r} came out as {result.dtype} {result.shape}, "
                f"but the model declares {spec.dtype} {spec.shape}"
            )
    shapes = runs.encode_shapes(result.shape for result in results)
    if any(result.nbytes > buffer.nbytes for result, buffer in zip(results, buffers.outputs, strict=True)):
        return Outcome(runs.TOO_SMALL, shapes, len(results), [result.copy() for result in results])
    copies = 0
    for result, buffer in zip(results, buffers.outputs, strict=True):
        if result.nbytes and not (result.ctypes.data == buffer.address and result.flags.c_contiguous):
            buffer.array[: result.nbytes].view(result.dtype).reshape(result.shape)[...] = result
            copies += 1
    return Outcome(runs.OK, shapes, copies)
