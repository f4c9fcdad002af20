"""The arithmetic and the memory that one run of a PyTorch module takes. The module is code, so only a run tells."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tensord_drivers.model import products
from tensord_drivers.runtimes.torch.loading import LoadedModule
from tensord_shm.specs import Cost, Shape


def _attention_flops(queries: Shape, keys: Shape, *_: Any, out_shape: Sequence[Shape], **__: Any) -> int:
    return 2 * products.attention(queries, [keys], out_shape[0])


def _recurrence_flops(x: Shape, of_input: Shape, of_state: Shape, *_: Any, **__: Any) -> int:
    return 2 * products.recurrence(x, [of_input, of_state])


_CPU_KERNELS = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
    torch.ops.aten.mkldnn_rnn_layer: _recurrence_flops,
}
"""The fused kernels that PyTorch's counter has no formula for. A formula gets shapes in the place of tensors."""


def counted_run(loaded: LoadedModule, module: Any, shapes: Sequence[Shape], device: str) -> Cost:
    """`module` is the loaded one, or a copy of it whose state the run may change."""
    inputs = [
        torch.zeros(shape, dtype=getattr(torch, port.dtype), device=device)
        for port, shape in zip(loaded.inputs, shapes, strict=True)
    ]
    flops, memory = FlopCounterMode(display=False, custom_mapping=_CPU_KERNELS), _PeakMemory()
    # A model may refuse zeros or these shapes. What it did until then is the best figure there is.
    with suppress(Exception), torch.no_grad(), torch.jit.optimized_execution(False), flops, memory:
        loaded.call(module, inputs)
    return Cost(flops=flops.get_total_flops(), working_bytes=memory.peak)


class _PeakMemory(TorchDispatchMode):  # type: ignore[misc]
    """The most bytes that the results of operators held at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._live = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = function(*args, **(kwargs or {}))
        if not any(value.alias_info for value in function._schema.returns):
            for result in pytree.tree_leaves(results):
                if isinstance(result, torch.Tensor):
                    self._add(result.nbytes)
                    weakref.finalize(result, self._add, -result.nbytes)
        return results

    def _add(self, nbytes: int) -> None:
        self._live += nbytes
        self.peak = max(self.peak, self._live)
