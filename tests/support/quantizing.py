"""Small float models, and a way to quantize them in the test's own process."""

import warnings

import numpy as np
import pytest

from tensord._statement import KEYWORDS, statement_of
from tensord_daemon.quantize.job import QuantizeRequest, quantize


def quantized(model, *samples, output, **options):
    """The report. The keywords are the command's options."""
    for module in ("ai_edge_litert", "onnx"):
        pytest.importorskip(module)
    statement = statement_of({key: options.pop(key) for key in KEYWORDS if key in options})
    request = QuantizeRequest(model=model, samples=samples, output=output, statement=statement, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the agreement rests on|on this machine")
        return quantize(request, lambda items, *_: items)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def saved(path, array):
    np.save(path, array)
    return path


def onnx_file(path, nodes, inputs, outputs, **constants):
    """`nodes` are in ONNX's text syntax, as are the ports: "float[1,8] x"."""
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 13]> model ({inputs}) => ({outputs}) {{ {nodes} }}'
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in constants.items()
    )
    onnx.save(model, path)
    return path


def perceptron(path, between="Relu"):
    nodes = f"a = MatMul(x, v) b = {between}(a) y = MatMul(b, w)"
    return onnx_file(path, nodes, "float[1,8] x", "float[1,4] y", v=noise(8, 16), w=noise(16, 4, seed=1))
