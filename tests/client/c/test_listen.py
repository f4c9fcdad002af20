"""The manual's audio example, in both languages, on synthesised speech and openWakeWord's published models."""

import io
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

from tests.support import c_library, needs

pytestmark = pytest.mark.system
RATE = 16000


def spoken(text):
    command = [needs.program("espeak-ng"), "-v", "en-us", "-s", "140", "--stdout", text]
    with wave.open(io.BytesIO(subprocess.check_output(command))) as file:
        samples, rate = np.frombuffer(file.readframes(10**7), "<i2"), file.getframerate()
    return np.interp(np.arange(0, len(samples), rate / RATE), np.arange(len(samples)), samples)


def test_both_hear_the_speech_and_only_the_wake_word(shared_daemon, tmp_path, tmp_path_factory):
    for runtime in ("ai_edge_litert", "onnxruntime"):
        pytest.importorskip(runtime)
    folder = Path(sys.prefix, "programs/openwakeword/resources/models")
    if not folder.exists():
        pytest.skip("openwakeword is not installed; `make everything` installs it")
    models = [
        needs.corpus("onnx/silero_vad_multi_io_stateful.onnx"),
        *(folder / f"{name}.tflite" for name in ("melspectrogram", "embedding_model", "hey_jarvis_v0.1")),
    ]
    pause = np.zeros(5 * RATE // 2)
    parts = [pause, spoken("good morning"), pause, spoken("hey jarvis"), pause]
    ends = np.cumsum([len(part) for part in parts]) / RATE
    sound = np.concatenate(parts)
    sound = (0.5 * sound + np.random.default_rng(0).normal(0, 20, len(sound))).astype("<i2").tobytes()

    program = c_library.build(tmp_path_factory).compile(
        tmp_path / "listen", c_library.SOURCE / "examples/listen.c"
    )
    python, c = (
        subprocess.check_output([*command, *models], input=sound, env=shared_daemon.env).decode()
        for command in ([sys.executable, needs.ROOT / "client/examples/listen.py"], [program])
    )
    assert python == c
    events = [(float(time), what) for time, what in (line.split(" ", 1) for line in python.splitlines())]
    starts = [time for time, what in events if what == "speech"]
    assert starts == pytest.approx([ends[0], ends[2]], abs=0.3)
    assert [what for _, what in events].count("silence") == 2
    assert [time for time, what in events if what == "wake word"] == pytest.approx([ends[3]], abs=0.6)
