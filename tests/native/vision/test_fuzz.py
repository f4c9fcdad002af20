"""The decoders on random and damaged outputs: under sanitizers, and on an emulated Arm CPU."""

import subprocess
from pathlib import Path

import pytest

from tests.support.needs import ROOT, program

pytestmark = pytest.mark.system

SOURCES = ROOT / "native" / "vision"
FLAGS = ["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-ffp-contract=off", "-fno-trapping-math"]
SANITIZE = ["-O1", "-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def build(folder, compiler, flags):
    sources = [Path(__file__).with_name("fuzz.c"), *SOURCES.rglob("*.c")]
    command = [program(compiler), *FLAGS, *flags, f"-I{SOURCES}", f"-I{SOURCES / 'include'}", *sources]
    subprocess.run([*command, "-lm", "-ofuzz"], cwd=folder, check=True)
    return folder / "fuzz"


def fuzz(*command, rounds):
    """How often each decoder found something."""
    result = subprocess.run([*command, "7", str(rounds)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return list(map(int, result.stdout.split()))


def test_no_outputs_make_a_decoder_leave_its_memory_or_break_its_promises(tmp_path):
    answers = fuzz(build(tmp_path, "cc", SANITIZE), rounds=60_000)
    assert min(answers) >= 30, f"some decoder was hardly reached: {answers}"


def test_the_same_holds_when_it_is_vectorised_for_arm(tmp_path):
    fuzzer = build(tmp_path, "aarch64-linux-gnu-gcc", ["-O3", "-static"])
    assert sum(fuzz(program("qemu-aarch64"), "-cpu", "cortex-a53", fuzzer, rounds=5000)) > 100
