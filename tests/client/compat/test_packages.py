"""Packages from PyPI, unchanged, give the same results under `tensord exec` as without it."""

import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support.twins import assert_same

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

PACKAGES = Path(sys.prefix, "programs")
RATE = 16000
OFFLINE = """
import socket, sys
def refuse_the_network(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and arguments[0].family != socket.AF_UNIX):
        raise RuntimeError("the package wants the network")
sys.addaudithook(refuse_the_network)
"""
SAVE = """
import pickle
loaded = open("/proc/self/maps").read()
with open(sys.argv[1], "wb") as file:
    pickle.dump((result, "libLiteRt" in loaded or "onnxruntime_pybind11" in loaded), file)
"""


@pytest.fixture
def both_ways(shared_daemon, tmp_path):
    """Runs code that sets `result`, and returns that once the two ways are seen to agree."""
    if not (PACKAGES / "rapidocr").exists():
        pytest.skip("the packages are not installed; `make everything` installs them")
    # tflite-runtime needs numpy 1, so where the program runs by itself, its successor goes by its name.
    (tmp_path / "tflite_runtime").mkdir()
    (tmp_path / "tflite_runtime" / "interpreter.py").write_text("from ai_edge_litert.interpreter import *")

    def run(code):
        (tmp_path / "app.py").write_text(OFFLINE + textwrap.dedent(code) + SAVE)
        environment = shared_daemon.env | {"PYTHONPATH": str(PACKAGES)}
        for prefix, file in (([], "real"), ([sys.executable, "-m", "tensord_daemon", "exec", "--"], "ours")):
            subprocess.run(
                [*prefix, sys.executable, "app.py", file], cwd=tmp_path, env=environment, check=True
            )
        (ours, loads_a_runtime), (real, real_loads_one) = (
            pickle.loads((tmp_path / file).read_bytes()) for file in ("ours", "real")
        )
        assert real_loads_one and not loads_a_runtime
        assert_same(ours, real)
        return real

    return run


def vowels():
    """Two seconds of a voice that says something like "a-i-u", between two silences."""
    time = np.arange(2 * RATE) / RATE
    pitch = 120 + 25 * np.sin(5 * time)
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    formants = np.array([[730, 1090, 2440], [270, 2290, 3010], [300, 870, 2240]])[(4 * time).astype(int) % 3]
    voice = sum(
        np.sin(n * phase) / n * (1 / (1 + ((n * pitch[:, None] - formants) / 80) ** 2)).sum(1)
        for n in range(1, 30)
    )
    voice *= np.abs(np.sin(4 * np.pi * time)) ** 0.5
    return np.pad(0.5 * voice / np.abs(voice).max(), RATE // 2).astype(np.float32)


def test_rapidocr(both_ways, tmp_path):
    picture = Image.new("RGB", (480, 160), "white")
    ImageDraw.Draw(picture).text((20, 20), "Shared devices\nZero copies", "black", ImageFont.load_default(44))
    picture.save(tmp_path / "sign.png")
    texts, _, _ = both_ways("""
        import pathlib, rapidocr
        models = pathlib.Path(rapidocr.__file__).with_name("models")
        params = {f"{step}.model_path": str(*models.glob(f"*_{step.lower()}_*")) for step in ("Det", "Cls", "Rec")}
        read = rapidocr.RapidOCR(params=params | {"Det.limit_side_len": 160})("sign.png")
        result = read.txts, read.scores, read.boxes
    """)
    assert texts == ("Shared devices", "Zero copies")


def test_silero_vad(both_ways, tmp_path):
    pytest.importorskip("torch")
    np.save(tmp_path / "sound.npy", vowels())
    stretches, probabilities = both_ways("""
        import numpy, silero_vad, torch
        model, sound = silero_vad.load_silero_vad(onnx=True), torch.from_numpy(numpy.load("sound.npy"))
        result = silero_vad.get_speech_timestamps(sound, model), model.audio_forward(sound, 16000).numpy()
    """)
    assert stretches and probabilities.min() < 0.1


@pytest.mark.parametrize("framework", ["tflite", "onnx"])
def test_openwakeword(both_ways, tmp_path, framework):
    np.save(tmp_path / "sound.npy", (vowels() * 32767).astype(np.int16))
    scores, features = both_ways(f"""
        import numpy, openwakeword
        numpy.random.seed(0)  # It starts from the features of random noise.
        model = openwakeword.Model(["alexa", "timer"], inference_framework="{framework}", vad_threshold=0.01)
        sound = numpy.load("sound.npy")
        scores = model.predict_clip(sound) + model.predict_clip(sound, chunk_size=2560)
        result = scores, model.preprocessor.feature_buffer
    """)
    assert len({each["alexa"] for each in scores}) > 10 and features.shape[1] == 96
