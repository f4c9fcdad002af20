"""The members of LiteRT's Interpreter and SignatureRunner."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike, NDArray

from tensord.compat._daemon import place, raising
from tensord.compat._unsupported import StandIn, unsupported
from tensord.compat.litert._delegate import DRIVER, Delegate
from tensord.compat.litert._file import ModelFile
from tensord.compat.litert._tensors import InterpreterTensors
from tensord.compat.litert._variants import Variants

Details = dict[str, Any]


class OpResolverType(enum.Enum):
    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


_LEVELS = {OpResolverType.BUILTIN_REF: 0, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES: 1}
"""The optimization levels at which the driver takes the same kernels."""


class Interpreter(StandIn):
    """LiteRT's Interpreter, with the model in the daemon. `device` names one of the daemon's, or "auto"."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        *,
        device: str | None = None,
        **experimental: bool,
    ) -> None:
        experimental["experimental_preserve_all_tensors"] = experimental_preserve_all_tensors
        for name, wanted in experimental.items():
            if not name.startswith("experimental_"):
                raise TypeError(f"Interpreter() got an unexpected keyword argument {name!r}")
            if wanted:
                raise unsupported(name)
        if not isinstance(experimental_op_resolver_type, OpResolverType):
            raise ValueError(f"{experimental_op_resolver_type!r} is no OpResolverType")
        if num_threads is not None and not (isinstance(num_threads, int) and num_threads >= 1):
            raise ValueError(f"num_threads is a whole number from 1, not {num_threads!r}")
        if bool(model_path) == bool(model_content):
            raise ValueError("give either model_path or model_content")
        delegates = list(experimental_delegates or ())
        if len(delegates) > 1 or not all(isinstance(delegate, Delegate) for delegate in delegates):
            raise unsupported("several delegates, or one that is not from tensord.compat.load_delegate")

        self._file = file = ModelFile(Path(model_path) if model_path else bytes(model_content or b""))
        accelerator = delegates[0].device if delegates else None
        with raising(RuntimeError):
            placement = place(
                DRIVER, accelerator, device, num_threads, _LEVELS.get(experimental_op_resolver_type)
            )
        variants = Variants(file, placement)
        self._subgraphs = [InterpreterTensors(file, index, variants) for index in range(len(file.subgraphs))]
        self._main = self._subgraphs[0]
        self._signatures = {each.key: each for each in sorted(file.signatures, key=lambda each: each.key)}
        if accelerator:
            self._main.allocate()  # LiteRT applies a delegate at once, so this is where programs expect a refusal.

    def allocate_tensors(self) -> None:
        self._main.allocate()

    def get_input_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.graph.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.graph.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        """Of the tensors in the file. Those that are no ports have the shapes that the file gives them."""
        tensors = self._subgraph(subgraph_index)
        return [tensors.details(index) for index in range(len(tensors.graph.tensors))]

    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def resize_tensor_input(self, input_index: int, tensor_size: ArrayLike, strict: bool = False) -> None:
        self._main.resize(input_index, tensor_size, strict)

    def set_tensor(self, tensor_index: int, value: ArrayLike) -> None:
        self._main.set(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> NDArray[Any]:
        return self._subgraph(subgraph_index).view(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], NDArray[Any]]:
        """A function that gives the tensor's shared memory, with no copy."""
        return lambda: self._main.view(tensor_index).view()

    def invoke(self) -> None:
        self._main.invoke()

    def reset_all_variables(self) -> None:
        self._main.reset_variables()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": list(signature.inputs), "outputs": list(signature.outputs)}
            for key, signature in self._signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        if signature_key is None and len(self._signatures) == 1:
            (signature_key,) = self._signatures
        return SignatureRunner(self, signature_key)

    def _subgraph(self, index: int) -> InterpreterTensors:
        if not 0 <= index < len(self._subgraphs):
            raise ValueError(f"the model has no subgraph {index}: it has {len(self._subgraphs)}")
        return self._subgraphs[index]


class SignatureRunner(StandIn):
    """Runs one of a model's signatures, on inputs that are given by name."""

    def __init__(self, interpreter: Interpreter, signature_key: str | None) -> None:
        if signature_key not in interpreter._signatures:
            raise ValueError(
                f"signature_key is one of {list(interpreter._signatures)}, not {signature_key!r}"
            )
        self._signature = interpreter._signatures[signature_key]
        self._tensors = interpreter._subgraph(self._signature.subgraph)

    def __call__(self, /, **arrays: NDArray[Any]) -> dict[str, NDArray[Any]]:
        inputs, tensors = self._signature.inputs, self._tensors
        if arrays.keys() != inputs.keys():
            raise ValueError(f"the signature takes the inputs {list(inputs)}, not {list(arrays)}")
        for name, array in arrays.items():
            tensors.resize(inputs[name], array.shape, strict=False)
        tensors.allocate()
        for name, array in arrays.items():
            tensors.set(inputs[name], array)
        tensors.invoke()
        return {name: tensors.view(index).copy() for name, index in self._signature.outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._tensors.details(index) for name, index in self._signature.inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._tensors.details(index) for name, index in self._signature.outputs.items()}
