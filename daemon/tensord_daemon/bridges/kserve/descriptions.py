"""A model's metadata and configuration, as the protocol has them."""

import tensord
from tensord_daemon.bridges.kserve import wire
from tensord_shm.specs import DYNAMIC, Shape


def metadata(name: str, model: tensord.CompiledModel) -> dict[str, object]:
    def tensor(port: tensord.Port, shape: Shape) -> dict[str, object]:
        return {"name": port.name, "datatype": wire.datatype_of(port), "shape": shape}

    first_axis = 1 if picture_format(model) else 0
    return {
        "name": name,
        "versions": [wire.VERSION],
        "platform": _platform(model),
        "inputs": [tensor(port, port.shape[first_axis:]) for port in model.inputs],
        "outputs": [tensor(port, port.shape) for port in model.outputs],
    }


def configuration(name: str, model: tensord.CompiledModel) -> dict[str, object]:
    def tensor(port: tensord.Port) -> dict[str, object]:
        return {"name": port.name, "data_type": f"TYPE_{wire.datatype_of(port)}", "dims": port.shape}

    inputs = [tensor(port) | {"format": "FORMAT_NONE"} for port in model.inputs]
    if layout := picture_format(model):
        picture = model.inputs[0].shape[1:]
        inputs[0] |= {"format": layout, "dims": picture, "reshape": {"shape": (1, *picture)}}
    return {
        "name": name,
        "platform": _platform(model),
        "backend": "tensord",
        "max_batch_size": 0,  # To Triton's clients, this means that they are to add no axis to the shapes.
        "input": inputs,
        "output": [tensor(port) for port in model.outputs],
    }


def picture_format(model: tensord.CompiledModel) -> str | None:
    """The layout of the input, if the model is a classifier of the kind that Triton's image client runs.

    That client wants a picture with three axes. So such a model is described without its batch axis, as
    Triton describes one whose configuration has a `reshape`, and takes its input with or without it.
    """
    if len(model.inputs) != 1 or len(model.outputs) != 1:
        return None
    shape, scores = model.inputs[0].shape, model.outputs[0]
    takes_picture = len(shape) == 4 and shape[0] in (1, DYNAMIC) and min(shape[1:]) > 0
    if not takes_picture or scores.dtype != "float32" or sum(side > 1 for side in scores.shape) > 1:
        return None
    return "FORMAT_NHWC" if shape[3] in (1, 3) else "FORMAT_NCHW" if shape[1] in (1, 3) else None


def _platform(model: tensord.CompiledModel) -> str:
    """The specification wants a project and, after an underscore, which of its kinds of model this is."""
    return f"tensord_{model.device}"
