"""Running the native engine's plans in a C program: under sanitizers, or on an emulated CPU."""

import contextlib
import struct
import subprocess
from pathlib import Path

import numpy as np

from tensord_drivers.runtimes.native.planner import Planner
from tests.support.needs import ROOT, program


def build_replay(folder, machine, flags="", *, emulate_x86=False):
    """The program's path, and the folder in which an emulator finds its C library."""
    compiler = program(f"{machine}-linux-gnu-gcc")
    settings = {"SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": machine, "C_COMPILER": compiler, "C_FLAGS": flags}
    options = [f"-DCMAKE_{name}={value}" for name, value in settings.items()]
    options.append(f"-DEMULATE_X86={emulate_x86}")
    cmake = program("cmake")
    subprocess.run([cmake, "-S", ROOT / "tests/native/engine", "-B", folder, *options], check=True)
    subprocess.run([cmake, "--build", folder, "--parallel", "2"], check=True)
    libc = subprocess.check_output([compiler, "-print-file-name=libc.so.6"], text=True).strip()
    root = Path(libc).resolve().parents[1]
    return folder / "replay", root if root.name.startswith(machine) else Path("/")


class Replayer(contextlib.AbstractContextManager):
    """One process, which runs plan after plan."""

    def __init__(self, *command):
        self.instruction_sets = subprocess.check_output([*command, "--list"], text=True).split()[::-1]
        """Slowest first."""
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run(self, model, inputs, instruction_set, threads=1):
        planner = Planner(memoryview(model), instruction_set, threads)
        planner.check()
        return self.run_plan(
            planner.plan(planner.model.entry_points[0].subgraph, [x.shape for x in inputs]), inputs
        )

    def run_plan(self, plan, inputs):
        steps = plan.runnable.steps
        sizes = (plan.threads, plan.scratch_bytes, len(plan.steps), len(steps), len(plan.buffers))
        parts = [struct.pack("5I", *sizes), steps]
        for slot, buffer in enumerate(plan.buffers):
            data = inputs[slot] if slot < len(inputs) else buffer.data
            returned = 0 <= slot - len(inputs) < len(plan.outputs)
            parts.append(struct.pack("3I", buffer.nbytes, data is not None, returned))
            parts.append(b"" if data is None else data.tobytes())
        self._process.stdin.write(b"".join(parts))
        self._process.stdin.flush()
        outputs = []
        for value in plan.outputs:
            data = self._process.stdout.read(value.buffer.nbytes)
            assert len(data) == value.buffer.nbytes, f"the engine ended with status {self._process.wait()}"
            outputs.append(np.frombuffer(data, value.dtype).reshape(value.shape))
        return outputs

    def __exit__(self, *exception):
        self._process.communicate()
        assert self._process.returncode == 0
