"""A driver that echoes, sleeps, hangs and crashes on command. tests/support/fake.py writes its models.

A device's options can be `journal` (a file that gets a line when it is opened), `present` (a file without
which it is unplugged), `version`, `delay_ms` and `error` (added to every output).
"""

import ctypes
import json
import os
import resource
import threading
import time
from pathlib import Path

import numpy as np

from tensord_drivers import (
    Binding,
    Cost,
    DeviceUnavailableError,
    Driver,
    Instance,
    PortSpec,
    Program,
    RunFailedError,
    Signature,
    UnsupportedModelError,
)


def note(journal, line):
    if journal:
        with Path(journal).open("a") as file:
            print(line, file=file)


def plugged_in(options):
    return Path(options.get("present", "/")).exists()


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.001)


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def hang():
    ctypes.PyDLL(None).sleep(3600)  # With the GIL held.


class FakeBinding(Binding):
    def __init__(self, instance, inputs, outputs):
        self.instance = instance
        self.program = instance.program
        self.data = inputs[0]
        self.command = inputs[1] if len(inputs) > 1 else None
        fits = self.data.nbytes <= outputs[0].nbytes
        room = outputs[0] if fits else np.empty(self.data.nbytes, np.uint8)
        self.results = [room[: self.data.nbytes].view(self.data.dtype).reshape(self.data.shape)]

    def run(self):
        model, options = self.program.model, self.program.options
        verb, argument = (0, 0) if self.command is None else self.command.tolist()
        if not plugged_in(options) and not self.program.on_fallback:
            raise DeviceUnavailableError("the fake device was unplugged")
        if model["journal"] and self.data.any():
            note(model["journal"], f"run {self.data.ravel()[0]} of {len(self.data)}")
        if delay := model["delay_ms"] + options.get("delay_ms", 0) + (argument if verb == 1 else 0):
            time.sleep(delay / 1e3)
        if verb == 2:
            wait_for(f"{model['journal']}.gate{argument}")
        elif verb == 3:
            hang()
        elif verb == 4:
            crash()
        elif verb == 7:
            threading.Thread(target=crash).start()
            time.sleep(3600)
        elif verb == 5 or (model["refuses_zeros"] and not self.data.any()):
            raise RunFailedError("the fake model refuses these inputs")
        if model.get("careless"):
            return [self.run_carelessly(model["careless"])]
        self.instance.runs += model["stateful"]
        offset = model["add"] + self.instance.runs + options.get("error", 0)
        if verb == 6:
            return [np.arange(argument).astype(self.data.dtype) + offset]
        self.results[0][...] = self.data + offset if offset else self.data
        return self.results

    def run_carelessly(self, how):
        if how == "from a table":
            return self.program.table[self.data[0]]
        output = self.results[0] if how == "in place" else self.instance.own_array
        np.copyto(output, self.data, where=self.data != 0)
        return output


class FakeInstance(Instance):
    def __init__(self, program):
        self.program = program
        self.runs = 0
        self.own_array = np.zeros(4, program.model["dtype"])

    def bind(self, inputs, outputs):
        return FakeBinding(self, inputs, outputs)


class FakeProgram(Program):
    backend = "a fake"

    def __init__(self, model, options):
        self.model = model
        self.options = options
        self.on_fallback = not plugged_in(options)
        self.defines_outputs = not model.get("careless")
        self.table = np.repeat(np.arange(4).astype(model["dtype"]), 4).reshape(4, 4)
        self.stateful = model["stateful"]
        self.weight_bytes = model["weight_bytes"]
        shape = tuple(model["shape"])
        ports = {
            "dtype": model["dtype"],
            "shape": shape,
            "default_shape": tuple(map(abs, shape)),
            "zero_copy": True,
        }
        inputs = [PortSpec(name="data", **ports)]
        if model["commands"]:
            inputs.append(
                PortSpec(name="command", dtype="int64", shape=(2,), default_shape=(2,), zero_copy=True)
            )
        self.signatures = [Signature(inputs=tuple(inputs), outputs=(PortSpec(name="echo", **ports),))]

    def instantiate(self, signature):
        return FakeInstance(self)

    def cost(self, signature, shapes):
        elements = int(np.prod(shapes[0]))
        return Cost(flops=2 * elements, working_bytes=16 * elements)

    def export(self):
        return b"compiled"


class FakeDriver(Driver):
    auto_rank = 1000
    estimate_loads_model = True
    magic = b"FAKE"

    def __init__(self, settings):
        self.options = settings.options
        self.version = self.options.get("version") or os.environ.get("FAKE_VERSION", "1")
        if not plugged_in(self.options) and not settings.cpu_fallback:
            raise DeviceUnavailableError("the fake device is not plugged in")
        note(self.options.get("journal"), f"open {os.getpid()}")

    @classmethod
    def recognizes(cls, source):
        return source.data[:4] == cls.magic

    def operations(self, source):
        return [("ECHO", json.loads(bytes(source.data[4:]))["on_load"] != "refuse")]

    def compile(self, source, options, exported):
        model = json.loads(bytes(source.data[4:]))
        note(model["journal"], "load" if exported else "compile")
        match model["on_load"]:
            case "crash":
                crash()
            case "crash in the worker" if exported:
                crash()
            case "gate":
                wait_for(f"{model['journal']}.gate0")
            case "swell":
                self.ballast = [b"x" * (1 << 20) for _ in range(400) if not time.sleep(0.001)]
                hang()
            case "hang":
                hang()
            case "slow":
                time.sleep(0.2)
            case "refuse":
                raise UnsupportedModelError("the fake device lacks ECHO")
        return FakeProgram(model, self.options)


class CodeDriver(FakeDriver):
    executes_code = True
    magic = b"CODE"
