"""Models that take a picture and give the same outputs for any."""

import numpy as np
import pytest

from tests.support.heads import HEIGHT, WIDTH, stored


def constant_onnx(
    outputs, shape=(1, 3, HEIGHT, WIDTH), *, dtype="float32", properties=None, takes_size=False
):
    onnx = pytest.importorskip("onnx")
    helper = onnx.helper

    def port(name, dtype, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    nodes = [
        helper.make_node("Cast", ["image"], ["real"], to=onnx.TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["real"], ["mean"], keepdims=0),
        helper.make_node("Sub", ["mean", "mean"], ["zero"]),
    ]
    ports, constants = [], []
    for name, array in zip(outputs, stored(outputs), strict=True):
        ports.append(port(name, array.dtype, array.shape))
        constants.append(onnx.numpy_helper.from_array(array.astype(np.float32), f"{name}.values"))
        nodes.append(helper.make_node("Add", ["zero", f"{name}.values"], [f"{name}.real"]))
        nodes.append(
            helper.make_node("Cast", [f"{name}.real"], [name], to=ports[-1].type.tensor_type.elem_type)
        )
    inputs = [port("image", dtype, shape), *[port("orig_target_sizes", "int64", (1, 2))] * takes_size]
    graph = helper.make_graph(nodes, "constant", inputs, ports, constants)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    helper.set_model_props(model, properties or {})
    return model.SerializeToString()
