"""Stops a worker just before and just after the call that runs a model in the runtime's own library.

While the socket $SPY_SOCKET exists, each run connects to it and sends the addresses that the runtime has been
given, as a line of JSON. It waits for a byte, runs, sends an empty line, and waits for a byte again.
"""

import json
import os
import socket
from pathlib import Path

import cffi

SOCKET = os.environ["SPY_SOCKET"]


def observed(run, addresses):
    if not Path(SOCKET).exists():
        return run()
    with socket.socket(socket.AF_UNIX) as test:
        test.connect(SOCKET)
        test.sendall(json.dumps(addresses).encode() + b"\n")
        test.recv(1)
        result = run()
        test.sendall(b"\n")
        test.recv(1)
    return result


class Library:
    def __init__(self, ffi, library):
        self.ffi, self.library, self.host_memory = ffi, library, {}

    def __getattr__(self, name):
        return getattr(self.library, name)

    def number(self, pointer):
        return int(self.ffi.cast("uintptr_t", pointer))

    def LiteRtCreateTensorBufferFromHostMemory(self, kind, address, size, deallocate, buffer):
        status = self.library.LiteRtCreateTensorBufferFromHostMemory(kind, address, size, deallocate, buffer)
        self.host_memory[self.number(buffer[0])] = self.number(address)
        return status

    def LiteRtRunCompiledModel(self, *arguments):
        _, _, input_count, inputs, output_count, outputs = arguments
        buffers = [*inputs[0:input_count], *outputs[0:output_count]]
        addresses = [self.host_memory[self.number(buffer)] for buffer in buffers]
        return observed(lambda: self.library.LiteRtRunCompiledModel(*arguments), addresses)

    def td_run(self, job):
        addresses = [self.number(buffer) for buffer in job.buffers[0 : job.scratch - job.buffers]]
        return observed(lambda: self.library.td_run(job), addresses)


def spy_on_native():
    from tensord_native import libraries

    load = libraries.load

    def spying(name):
        ffi, library = load(name)
        return ffi, Library(ffi, library)

    libraries.load = spying


def spy_on_litert():
    dlopen = cffi.FFI.dlopen

    def spying(ffi, name, *flags):
        library = dlopen(ffi, name, *flags)
        return Library(ffi, library) if str(name).endswith("libLiteRt.so") else library

    cffi.FFI.dlopen = spying


def spy_on_onnxruntime():
    from onnxruntime import InferenceSession, IOBinding

    def recording(bind):
        def method(binding, name, *arguments):
            vars(binding).setdefault("addresses", {})[name] = arguments[-1] if len(arguments) == 5 else 0
            bind(binding, name, *arguments)

        return method

    run = InferenceSession.run_with_iobinding
    IOBinding.bind_input = recording(IOBinding.bind_input)
    IOBinding.bind_output = recording(IOBinding.bind_output)
    InferenceSession.run_with_iobinding = lambda session, binding: observed(
        lambda: run(session, binding), list(binding.addresses.values())
    )


{"native": spy_on_native, "litert": spy_on_litert, "onnxruntime": spy_on_onnxruntime}[os.environ["SPY_ON"]]()
