"""Both of PyTorch's formats as one thing: a module, and what is known about its arguments."""

import io
import warnings
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from tensord_drivers.adapters import reason
from tensord_drivers.interface import ModelSource
from tensord_drivers.runtimes.torch.archive import open_program
from tensord_shm.errors import InvalidModelError, UnsupportedModelError
from tensord_shm.specs import DYNAMIC, PortSpec, Shape


@dataclass(frozen=True)
class LoadedModule:
    module: Any
    inputs: list[PortSpec]
    arguments: Callable[[Sequence[torch.Tensor]], tuple[Any, Any]]
    """From the inputs to the positional and keyword arguments of the module."""
    examples: list[torch.Tensor] | None
    """Inputs on which the module runs. A scripted module that was not traced has none."""
    output_shapes: list[Shape] | None
    """None where only a run can tell."""
    operations: list[str]
    output_count: int = 0
    """Of a module without examples."""
    sets_attributes: bool = False

    def call(self, module: Any, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`module` is this one, or a copy or an optimised form of it."""
        positional, keywords = self.arguments(inputs)
        results = pytree.tree_leaves(module(*positional, **keywords))
        return [result for result in results if isinstance(result, torch.Tensor)]


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def load(source: ModelSource, device: str) -> LoadedModule:
    file = io.BytesIO(source.data)
    try:
        members = [name.rpartition("/")[2] for name in zipfile.ZipFile(file).namelist()]
    except zipfile.BadZipFile as error:
        raise InvalidModelError(f"the PyTorch file is truncated or damaged: {error}") from error
    file.seek(0)
    scripted = "constants.pkl" in members
    if "data.pkl" in members and not scripted:
        raise InvalidModelError(
            "the file is a checkpoint from torch.save, not a program; save one with torch.export.save"
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That TorchScript is deprecated, which is no news for the log.
            if scripted:
                return _load_script(file, device, traced="traced_inputs.pkl" in members)
            return _load_export(file, device)
    except UnsupportedModelError:
        raise
    except Exception as error:  # Loading unpickles, and so can raise anything.
        raise UnsupportedModelError(f"PyTorch cannot load the model: {reason(error)}") from error


def _sizes(tensor: torch.Tensor) -> Shape:
    return tuple(size if isinstance(size, int) else DYNAMIC for size in tensor.shape)


def _load_export(file: io.BytesIO, device: str) -> LoadedModule:
    program = move_to_device_pass(open_program(file), device)
    if program.example_inputs is None:
        raise UnsupportedModelError("the exported program has no example inputs; export it again with them")
    layout = program.call_spec.in_spec
    positional, keywords = program.example_inputs
    _, in_order = pytree.tree_unflatten([None] * layout.num_leaves, layout)
    keywords = {name: keywords[name] for name in in_order}
    leaves = pytree.tree_leaves((positional, keywords))
    nodes = {node.name: node for node in program.graph.nodes}
    names = [spec.arg.name for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    tensors = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}

    def arguments(inputs: Sequence[torch.Tensor]) -> Any:
        """What is no tensor keeps the value that it was exported with."""
        given = dict(zip(tensors, inputs, strict=True))
        return pytree.tree_unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], layout)

    results = [nodes[name].meta.get("val") for name in program.graph_signature.user_outputs if name in nodes]
    return LoadedModule(
        module=program.module(),
        inputs=[
            PortSpec(
                name=names[place],
                dtype=dtype_name(example),
                shape=_sizes(nodes[names[place]].meta["val"]),
                default_shape=tuple(example.shape),
            )
            for place, example in tensors.items()
        ],
        arguments=arguments,
        examples=list(tensors.values()),
        output_shapes=[_sizes(result) for result in results if isinstance(result, torch.Tensor)],
        operations=[
            str(getattr(node.target, "__name__", node.target)).removesuffix(".default")
            for node in program.graph.nodes
            if node.op == "call_function"
        ],
    )


def _load_script(file: io.BytesIO, device: str, *, traced: bool) -> LoadedModule:
    module = torch.jit.load(file, map_location=device, _restore_shapes=traced).eval()
    schema = module.forward.schema
    parameters = [argument for argument in schema.arguments[1:] if not argument.has_default_value()]
    if any(str(argument.type) != "Tensor" for argument in parameters):
        raise UnsupportedModelError(f"every argument must be a tensor, but the model has {schema}")
    types = [value.type() for value in module.graph.inputs()][1 : 1 + len(parameters)]
    shaped = all(kind.sizes() is not None for kind in types)
    examples = [torch.zeros(kind.sizes(), dtype=kind.dtype()) for kind in types] if shaped else None
    inputs = []
    for place, argument in enumerate(parameters):
        if examples:
            # A trace fixes no size, but is seldom right for others than the batch's.
            default = tuple(examples[place].shape)
            shape, dtype = (DYNAMIC, *default[1:])[: len(default)], dtype_name(examples[place])
        else:
            default, shape, dtype = (1,), (DYNAMIC,), "float32"
        inputs.append(
            PortSpec(
                name=argument.name, dtype=dtype, shape=shape, default_shape=default, any_rank=not examples
            )
        )
    graph = module.inlined_graph
    return LoadedModule(
        module=module,
        inputs=inputs,
        arguments=lambda tensors: (tensors, {}),
        examples=examples,
        output_shapes=None,
        output_count=_count_tensors(schema.returns[0].type) if examples is None else 0,
        operations=[node.kind() for node in graph.nodes() if not node.kind().startswith("prim::")],
        sets_attributes=bool(graph.findAllNodes("prim::SetAttr")),
    )


def _count_tensors(returned: Any) -> int:
    if returned.kind() == "TupleType":
        return sum(map(_count_tensors, returned.elements()))
    if returned.kind() != "TensorType" and "Tensor" in str(returned):
        raise UnsupportedModelError(
            f"the model returns {returned}, so only a run tells how many outputs it has; trace or export it"
        )
    return int(returned.kind() == "TensorType")
