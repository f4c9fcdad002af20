"""From the user's files to a model's inputs."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

import tensord
from tensord._statement import statement_of
from tensord_daemon.quantize.feeding import Feeder
from tensord_daemon.quantize.formats.opening import open_model
from tensord_daemon.quantize.sources import find_sources, pick
from tests.support.clips import write_clip
from tests.support.quantizing import noise, onnx_file, perceptron, quantized, saved

WISHES = {"mean": (1, 2, 3), "scale": 1 / 64, "channel_order": "bgr", "fit": "letterbox", "pad": 9}


@pytest.fixture
def convolution(tmp_path):
    pytest.importorskip("onnx")
    ports = "float[1,3,16,16] x", "float[1,2,16,16] y"
    return onnx_file(tmp_path / "conv.onnx", "y = Conv(x, w)", *ports, w=noise(2, 3, 1, 1))


def read(model, *paths, limit=100, **wishes):
    feeder = Feeder(open_model(model, statement_of(wishes)).runner, "bilinear", None)
    samples = []
    for source, indices in pick(find_sources(paths, feeder, model.parent), limit):
        with source.blamed():
            samples += source.read(indices)
    return samples


def test_a_photo_becomes_the_same_input_as_in_serving(convolution, runtime, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (31, 57, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photo.png")
    [[ours]] = read(convolution, tmp_path / "photo.png", **WISHES)
    model, frame = runtime.compile(convolution, **WISHES), runtime.allocate_frame(57, 31, "rgb")
    frame.array[...] = pixels
    executor = model.create_executor()
    executor.set_input_frame(frame)
    executor.run()
    np.testing.assert_array_equal(model(ours)[0], executor.get_output())


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_long_clip_is_sampled_all_along_and_leaves_the_photos_their_place(convolution, tmp_path, suffix):
    (folder := tmp_path / "data" / "deeper").mkdir(parents=True)
    write_clip(folder / f"a.{suffix}", range(0, 200, 4))
    Image.new("RGB", (8, 8), "white").save(folder / "b.JPG")
    for name in ("labels.txt", "._b.jpg"):
        (folder / name).write_text("no picture")
    *frames, photo = (inputs[0].mean() for inputs in read(convolution, folder.parent, limit=6, scale=1))
    assert [(level + 2) // 40 for level in frames] == [0, 1, 2, 3, 4]
    assert photo == 255


def test_a_bad_file_in_a_folder_is_passed_over_but_a_named_one_is_an_error(convolution, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "good.png")
    (tmp_path / "bad.jpg").write_text("no picture")
    with pytest.warns(UserWarning, match=r"passing over .*bad.jpg: it is no photo"):
        assert len(read(convolution, tmp_path, scale=1)) == 1
    with pytest.raises(tensord.InvalidArgumentError, match=r"bad.jpg: it is no photo"):
        read(convolution, tmp_path / "bad.jpg", scale=1)


@pytest.mark.parametrize(("shape", "count"), [((8,), 1), ((1, 8), 1), ((8, 8), 8), ((5, 1, 8), 5)])
def test_an_array_holds_one_sample_or_many(tmp_path, shape, count):
    array = np.asfortranarray(noise(*shape), np.float64)
    samples = read(perceptron(tmp_path / "m.onnx"), saved(tmp_path / "x.npy", array))
    np.testing.assert_array_equal(np.array(samples), array.reshape(count, 1, 1, 8))


def test_an_archive_has_an_array_for_each_input_and_may_hold_more(tmp_path):
    ports = "float[1,8] a, float[1,4] b", "float[1,4] y"
    two = onnx_file(tmp_path / "two.onnx", "c = MatMul(a, w) y = Add(c, b)", *ports, w=noise(8, 4))
    np.savez_compressed(tmp_path / "x.npz", b=noise(9, 4), a=noise(9, 8), names=np.array([{}] * 9))
    np.testing.assert_array_equal([b[0] for _, b in read(two, tmp_path / "x.npz")], noise(9, 4))
    assert len(read(perceptron(tmp_path / "one.onnx"), tmp_path / "x.npz")) == 9
    with pytest.raises(tensord.InvalidArgumentError, match="one array for each"):
        read(two, saved(tmp_path / "a.npy", noise(9, 8)))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (noise(9, 7), r"shape \(9, 7\) is neither one nor several"),
        (np.ones((9, 8), np.uint8), "it holds uint8, but the input 'x' takes float32"),
        (np.full((9, 8), np.nan), "holds NaN"),
        (noise(7, 8), "too few samples: there are 7"),
        (np.ones((50, 8)), "too few samples: there are 1 different"),
        (noise(0, 8), "too few samples: there are 0"),
    ],
)
def test_unfit_arrays_are_refused(tmp_path, array, message):
    with pytest.raises(tensord.InvalidArgumentError, match=message):
        quantized(
            perceptron(tmp_path / "m.onnx"), saved(tmp_path / "x.npy", array), output=tmp_path / "q.onnx"
        )


def test_what_holds_no_samples_is_named(convolution, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.npz").write_bytes(b"PK")
    Image.new("RGB", (8, 8)).save(tmp_path / "photo.png")
    for model, name, message in (
        (convolution, "empty", "there are no samples"),
        (convolution, "absent.jpg", "absent.jpg is no file or folder"),
        (convolution, "cut.npz", "cut.npz: cannot unpack it"),
        (convolution, "photo.png", "nothing says how to normalise"),
        (perceptron(tmp_path / "m.onnx"), "photo.png", "not one picture; give .npy or .npz"),
    ):
        with pytest.raises(tensord.Error, match=message):
            read(model, tmp_path / name)


def test_the_memory_does_not_grow_with_the_samples(tmp_path):
    ports = "float[1,1,128,128] x", "float[1,1,128,128] y"
    model = onnx_file(tmp_path / "m.onnx", "y = Conv(x, w)", *ports, w=noise(1, 1, 1, 1))
    samples, peaks = saved(tmp_path / "x.npy", noise(32, 1, 128, 128)), []
    quantized(
        model, samples, output=tmp_path / "q.onnx", max_samples=8, agreement=0
    )  # It imports what it needs.
    for count in (8, 32):
        tracemalloc.start()
        quantized(model, samples, output=tmp_path / "q.onnx", max_samples=count, agreement=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < samples.stat().st_size / 4
