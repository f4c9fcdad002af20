"""A model of 1 ms that is run every 30 ms, while runs of 300 ms keep every lane busy."""

import sys

import numpy as np
from onnx import numpy_helper

import tensord
from tensord_drivers import QuantParams
from tensord_drivers.model.description import Tensor
from tests.benchmarks.crowd import Member, drive, gathered
from tests.benchmarks.measure import interleave, table
from tests.support.subjects import onnx_model, tflite_model

LAYERS = 8


def convolutions():
    unit, shape = QuantParams((1.0,), (0,)), (-1, 8, 8, 64)
    tensors = [
        Tensor.constant(np.ones((64, 3, 3, 64), np.int8), unit),
        Tensor.constant(np.zeros(64, np.int32), unit),
        *(
            Tensor(name="x" * (n == 0), dtype="int8", shape=shape, quantization=unit)
            for n in range(LAYERS + 1)
        ),
    ]
    window = {"padding": "SAME", "stride_h": 1, "stride_w": 1}
    layers = [("CONV_2D", [n, 0, 1], [n + 1], window) for n in range(2, LAYERS + 2)]
    return tflite_model(tensors, layers, (2,), (LAYERS + 2,)), shape[1:]


def products():
    layers = " ".join(f"x{n + 1} = MatMul(x{n or ''}, w)" for n in range(LAYERS))
    model = onnx_model(f"(float[N, 16, 256] x) => (float[N, 16, 256] x{LAYERS}) {{ {layers} }}")
    model.graph.initializer.append(numpy_helper.from_array(np.eye(256, dtype=np.float32), "w"))
    return model.SerializeToString(), (16, 256)


MODELS = {"native": convolutions, "onnxruntime": products}


def compiled(runtime, device, batch):
    data, shape = MODELS[device]()
    return runtime.compile(data, device=device, shapes={"x": (batch, *shape)})


def client(runtime_dir, device, batch, priority):
    return compiled(tensord.connect(runtime_dir), device, batch).create_executor(priority=priority).run


def beside(device, seconds):
    with tensord.launch() as runtime:
        sample = compiled(runtime, device, 32).create_executor()
        per_row = interleave({"": sample.run}, rounds=1, calls=10)[""].median / 32
        short, long = (max(round(duration / per_row), 1) for duration in (0.001, 0.3))
        where, lanes = (runtime.runtime_dir, device), runtime.status().workers[0].lanes
        floods = [Member(client, *where, long, "low") for _ in range(lanes + 1)]
        high, medium = (Member(client, *where, short, level, period=0.03) for level in ("high", "medium"))
        with gathered([*floods, high, medium]):
            (alone,), (long_run,) = drive([high], seconds / 8), drive(floods[:1], 0.5)
            undisturbed = drive(floods, seconds / 4)
            urgent, *disturbed = drive([high, *floods], seconds)
            ordinary = drive([medium, *floods], seconds / 4)[0]
    kept = np.mean(np.concatenate(undisturbed)) / np.mean(np.concatenate(disturbed))
    times = [
        np.median(long_run),
        np.median(alone),
        *np.percentile(urgent, [50, 99]),
        np.percentile(ordinary, 99),
    ]
    return [device, *(f"{1e3 * each:.1f}" for each in times), f"{kept:.0%}"]


def main(seconds=15):
    header = [
        "device",
        "low run, ms",
        "alone: median",
        "`high`: median",
        "p99",
        "`medium`: p99",
        "low runs keep",
    ]
    print(table(header, [beside(device, float(seconds)) for device in MODELS]))


if __name__ == "__main__":
    main(*sys.argv[1:])
