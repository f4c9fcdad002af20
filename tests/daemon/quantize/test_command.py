"""`tensord quantize` as a user runs it."""

import itertools
import json
import re
import shlex

import numpy as np
import pytest

from tensord_daemon.media.photos import read_photo
from tests.support.needs import ROOT, corpus
from tests.support.pictures import overlap
from tests.support.quantizing import noise, perceptron, quantized, saved


def test_the_example_of_the_manual_gives_a_model_that_needs_no_options(shared_daemon, tmp_path):
    pytest.importorskip("ai_edge_litert")
    for name, original in {
        "person_float.tflite": "tflite/mlperf_vww_96_float.tflite",
        "names.txt": "labels/person_2.txt",
        "photos": "images",
        "visitor.jpg": "images/astronaut.png",
    }.items():
        (tmp_path / name).symlink_to(corpus(original))
    page = (ROOT / "docs/guide/quantizing.md").read_text()
    lines = re.findall(r"^tensord (.*person\.tflite.*)", page, re.MULTILINE)
    made, ran = (shared_daemon.cli(*shlex.split(line), cwd=tmp_path) for line in lines)
    assert "calibrating (10)" in made.stderr
    assert re.search(r"(?s)person.tflite .* native .*speed-up: .*agreement: .*top-1", made.stdout), (
        made.stderr
    )
    assert re.search(r"\bperson\b", ran.stdout), ran.stderr


def test_the_report_is_also_json(shared_daemon, tmp_path):
    model, samples = perceptron(tmp_path / "m.onnx"), saved(tmp_path / "x.npy", noise(60, 8))
    done = shared_daemon.cli(
        "quantize", model, samples, "--output", tmp_path / "q", "--agreement", "99%", "--json"
    )
    report = json.loads(done.stdout)
    assert report["held_out"] == {
        "measure": "cosine similarity",
        "samples": 30,
        "agreement": pytest.approx(1, 0.01),
    }
    assert report["after"]["bytes"] == (tmp_path / "q").stat().st_size
    assert report["speed_up"] == report["before"]["median_ms"] / report["after"]["median_ms"]


def test_bench_points_the_owner_of_a_float_model_to_it(shared_daemon):
    pytest.importorskip("ai_edge_litert")
    model, devices = corpus("tflite/mlperf_kws_dscnn_float_io.tflite"), ("--device=native", "--device=litert")
    assert "`tensord quantize" in shared_daemon.cli("bench", model, *devices, "--seconds=0.01").stdout


def unseen_pictures():
    """The other half of the photos, and six frames of each clip."""
    av = pytest.importorskip("av")
    yield from (np.asarray(read_photo(path)) for path in sorted(corpus("images").iterdir())[1::2])
    for path in sorted(corpus("video").glob("*.mp4")):
        with av.open(path) as clip:
            frames = itertools.islice(clip.decode(video=0), 60, 360, 50)
            yield from (frame.to_ndarray(format="rgb24") for frame in frames)


@pytest.mark.system
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "name",
    ["derived_yolov8n_640_float.onnx", "yolov8n_320_dynamic_range.tflite", "yolox_nano_416_float.onnx"],
)
def test_a_detector_still_finds_the_objects_in_pictures_that_it_never_saw(runtime, tmp_path, name):
    """YOLOX nano does so only with its worst layers left in float."""
    model, output = corpus(f"detectors/{name}"), tmp_path / name
    quantized(model, *sorted(corpus("images").iterdir())[::2], output=output)
    models = runtime.compile(model), runtime.compile(output)
    assert (models[1].device, models[1].metadata) == ("native", models[0].metadata)
    before, after = (each.create_executor() for each in models)
    kept = []
    for pixels in unseen_pictures():
        with runtime.allocate_frame(*pixels.shape[1::-1], "rgb") as frame:
            frame.array[...] = pixels
            for executor in (before, after):
                executor.set_input_frame(frame)
                executor.run()
        found = after.detections(threshold=0.4)
        kept += [
            any(new.label == old.label and overlap(new.box, old.box) > 0.5 for new in found)
            for old in before.detections(threshold=0.5)
        ]
    print(f"{sum(kept)} of {len(kept)} objects are kept")
    assert len(kept) > 15
    assert np.mean(kept) >= 0.9
