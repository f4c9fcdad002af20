"""The C pass on random and damaged records: under sanitizers, and on emulated CPUs."""

import platform
import subprocess
from pathlib import Path

import pytest

from tests.support.needs import ROOT, program

pytestmark = pytest.mark.system

SOURCES = ROOT / "native" / "frames"
SANITIZE = ["-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
FLAGS = ["-std=c11", "-O2", "-Wall", "-Wextra", "-Werror", "-ffp-contract=off", f"-I{SOURCES}"]
ROUNDS = 6000


def build(folder, machine, flags):
    compiler = program(f"{machine}-linux-gnu-gcc")
    kernels, kernel_flags = ("avx2", ["-mavx2", "-mf16c"]) if machine == "x86_64" else ("neon", [])
    shared = [*SOURCES.glob("*.c"), SOURCES / "rows/plain.c"]
    command = [compiler, *FLAGS, *flags]
    subprocess.run([*command, *kernel_flags, "-c", SOURCES / f"rows/{kernels}.c"], cwd=folder, check=True)
    fuzzer = Path(__file__).with_name("fuzz.c")
    subprocess.run([*command, fuzzer, *shared, f"{kernels}.o", "-lm", "-ofuzz"], cwd=folder, check=True)
    return folder / "fuzz"


def fuzz(*command, rounds=ROUNDS):
    """The fastest instruction set, and a digest of what it made."""
    result = subprocess.run([*command, "7", str(rounds)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    instruction_set, refused, digest = result.stdout.split()
    assert rounds / 5 < int(refused) < rounds / 2
    return instruction_set, digest


def test_no_record_makes_it_leave_its_memory(tmp_path):
    fuzz(build(tmp_path, platform.machine(), SANITIZE), rounds=60_000)


def test_every_cpu_gives_the_same_bytes(tmp_path_factory):
    x86 = build(tmp_path_factory.mktemp("x86"), "x86_64", ["-static"])
    arm = build(tmp_path_factory.mktemp("arm"), "aarch64", ["-static"])
    digests = dict(
        [
            fuzz(program("qemu-x86_64"), "-cpu", "Haswell", x86),
            fuzz(program("qemu-x86_64"), "-cpu", "Nehalem", x86),
            fuzz(program("qemu-aarch64"), "-cpu", "cortex-a53", arm),
        ]
    )
    assert list(digests) == ["avx2", "plain", "neon"]
    assert len(set(digests.values())) == 1, digests
