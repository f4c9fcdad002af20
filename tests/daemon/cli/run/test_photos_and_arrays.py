"""`tensord run` on photos and arrays."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from tensord_daemon.cli.demo.camera import MODEL as DIGITS
from tensord_daemon.media.photos import read_photo
from tests.support import fake
from tests.support.findings import best, boxes, digit_pictures
from tests.support.needs import corpus
from tests.support.pictures import assert_two_dogs


def test_it_prints_the_top_labels_of_each_photo(run):
    model, labels = corpus("tflite/mobilenet_v2_1.0_224_uint8.tflite"), corpus("labels/imagenet_1001.txt")
    parrot, hopper = corpus("images/parrot.jpg"), corpus("images/grace_hopper.bmp")
    status, out, err = run(model, parrot, hopper, "--labels", labels, "--top", 2)
    lines = out.splitlines()
    # All other classes score 0 for the parrot, and so are no answer.
    assert (status, err, len(lines)) == (0, "", 5)
    assert (lines[0], lines[2]) == (str(parrot), str(hopper))
    assert lines[1].endswith("% macaw") and lines[3].endswith("% military uniform")


def test_a_photos_raw_outputs_are_saved_and_answers_printed_if_asked_for(run):
    (picture,), (digit,) = digit_pictures(1)
    Image.fromarray(picture).save("digit.png")
    assert run(DIGITS, "digit.png", "--output=raw.npy", "--top=1").out.endswith(f"% class {digit}\n")
    assert np.load("raw.npy").argmax() == digit


def test_an_output_that_ends_in_a_slash_is_a_folder(run, tmp_path):
    Image.new("RGB", (8, 8)).save("a.png")
    assert run(DIGITS, "a.png", "--output=v1.2/").status == 0
    assert (tmp_path / "v1.2/a.jpg").exists()


def test_a_model_whose_name_cannot_be_looked_up(run):
    outcome = run("./" + "m" * 300, "a.png")
    assert outcome.status == 1 and "File name too long" in outcome.err


def test_normalisation_comes_from_the_options_or_is_asked_for(run):
    pytest.importorskip("onnxruntime")
    words = corpus("onnx/derived_squeezenet_float32.onnx"), corpus("images/parrot.jpg"), "--json"
    told = run(*words, "--mean", "104,117,123", "--channel-order", "bgr", "--threshold", 0.5)
    assert [each["index"] for each in told.lines[0]["classes"]] == [88] and told.err == ""
    assert "--mean 104,117,123 --channel-order bgr" in run(*words).err


def test_a_served_model_brings_its_labels(start_daemon, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(f"d\x1b{digit}" for digit in range(10)))
    daemon = start_daemon(f'[models.reader]\nmodel_path = "{DIGITS}"\nlabels = "{tmp_path}/names.txt"')
    (picture,), (digit,) = digit_pictures(1)
    Image.fromarray(picture).save(tmp_path / "digit.png")
    assert f"% d\\x1b{digit}\n" in daemon.cli("run", "reader", tmp_path / "digit.png").stdout
    assert "did you mean 'reader'" in daemon.cli("run", "raeder", tmp_path / "digit.png").stderr


def test_boxes_are_printed_and_drawn(run, ssd):
    pets = corpus("images/pets.jpg")
    (line,) = run(ssd, pets, "--json", "--output", "boxed.png").lines
    original = np.asarray(Image.open(pets))
    assert_two_dogs(boxes(line), original.shape[1::-1])
    changed = (np.asarray(Image.open("boxed.png")) != original).any(axis=2)
    for x0, y0, x1, y1 in (found["box"] for found in line["detections"]):
        assert changed[y1 - 1, x0:x1].all() and not changed[(y0 + y1) // 2, (x0 + x1) // 2]


def test_boxes_of_a_huge_photo_are_in_its_own_pixels(run, ssd):
    Image.open(corpus("images/pets.jpg")).resize((5001, 3333), Image.NEAREST).save("huge.jpg")
    assert_two_dogs(boxes(run(ssd, "huge.jpg", "--json").lines[0]), (5001, 3333))


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("gray.png", lambda image: image.convert("L")),
        ("palette.gif", lambda image: image.quantize()),
        ("alpha.png", lambda image: image.convert("RGBA")),
        ("gray-alpha.png", lambda image: image.convert("LA")),
        ("cmyk.JPG", lambda image: image.convert("CMYK")),
        ("16-bit.png", lambda image: Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 257)),
        ("16-bit.tif", lambda image: Image.fromarray(np.asarray(image)[..., 0].astype(">u2") * 257)),
        ("float.tif", lambda image: Image.fromarray(np.asarray(image)[..., 0] / np.float32(255))),
    ],
)
def test_photos_in_every_mode(run, tmp_path, name, convert):
    (picture,), (digit,) = digit_pictures(1)
    convert(Image.fromarray(picture)).save(name)
    assert np.abs(np.asarray(read_photo(tmp_path / name), int) - picture).mean() < 6
    assert best(run(DIGITS, name, "--json").lines[0]) == digit


def test_a_photo_is_turned_as_its_exif_says_and_needs_no_suffix(run):
    pictures, digits = digit_pictures(4)
    exif = Image.Exif()
    exif[0x0112] = 6
    for index, picture in enumerate(pictures):
        Image.fromarray(np.rot90(picture)).save(f"photo{index}", "JPEG", exif=exif)
    assert list(map(best, run(DIGITS, *(f"photo{index}" for index in range(4)), "--json").lines)) == digits


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_every_orientation_is_undone_once(tmp_path, name):
    stored, exif = Image.frombytes("RGB", (3, 2), bytes(range(0, 252, 14))), Image.Exif()
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        stored.save(tmp_path / name, exif=exif)
        with Image.open(tmp_path / name) as saved:
            assert np.array_equal(read_photo(tmp_path / name), ImageOps.exif_transpose(saved))


def test_a_photo_is_turned_although_another_tag_has_an_odd_type(tmp_path):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x011A: 72.0})
    # The resolution's fraction becomes the camera's make, which should be text.
    Image.new("RGB", (3, 2)).save(tmp_path / "a.jpg", exif=exif.tobytes().replace(b"\x01\x1a", b"\x01\x0f"))
    assert read_photo(tmp_path / "a.jpg").size == (2, 3)


def test_a_photo_with_damaged_exif_is_taken_as_it_lies(tmp_path):
    Image.new("RGB", (3, 2)).save(tmp_path / "a.png", exif=b"Exif\0\0garbage")
    assert read_photo(tmp_path / "a.png").size == (3, 2)


def test_a_photos_colour_profile_is_applied(tmp_path):
    """This profile is sRGB's with red and blue exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    for embedded, shown in ((swapped, (40, 60, 200)), (b"damaged", (200, 60, 40))):
        Image.new("RGB", (2, 2), (200, 60, 40)).save(tmp_path / "a.png", icc_profile=embedded)
        assert read_photo(tmp_path / "a.png").getpixel((0, 0)) == pytest.approx(shown, abs=1)


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    assert read_photo(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    Image.new("LA", (2, 2), (0, 51)).save(tmp_path / "faint.png")
    assert read_photo(tmp_path / "faint.png").getpixel((0, 0)) == (204, 204, 204)


def test_a_bad_source_is_reported_and_the_others_still_run(run, tmp_path, av):
    (picture,), (digit,) = digit_pictures(1)
    odd_name = os.fsdecode(b"caf\xe9\n.jpg")
    Image.fromarray(picture).save(odd_name)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / odd_name).read_bytes()[:900])
    (tmp_path / "empty.png").touch()
    (tmp_path / "notes.txt").write_text("no picture\n" * 999)
    (tmp_path / "album").mkdir()
    faults = {
        "cut.jpg": "truncated",
        "empty.png": "no photo",
        "absent.jpg": "No such file",
        "album": "is a folder",
        "notes.txt": "no video stream",
        "/dev/null": "cannot open it as a V4L2 camera",
    }
    outcome = run(DIGITS, *faults, odd_name, "--json")
    by_source = {line["source"]: line for line in outcome.lines}
    assert outcome.status == 1 and best(by_source["caf\\udce9\n.jpg"]) == digit
    for name, words in faults.items():
        assert words in by_source[name]["error"]["message"] and f"tensord: {name}: " in outcome.err


def test_a_model_that_takes_no_image(run):
    outcome = run(corpus("tflite/hello_world_sine_int8.tflite"), corpus("images/parrot.jpg"))
    assert outcome.status == 1 and "takes no image" in outcome.err


def test_outputs_that_no_decoder_knows_are_an_error_but_can_be_saved(run):
    pytest.importorskip("onnxruntime")
    words = corpus("onnx/yunet_n_dynamic.onnx"), corpus("images/face.jpg"), "--scale=1"
    assert "--size" in run(*words).err
    outcome = run(*words, "--size=96x64")
    assert (outcome.status, outcome.out) == (1, "") and "no decoder recognises" in outcome.err
    assert run(*words, "--size=96x64", "--output=raw.npz").status == 0
    assert np.load("raw.npz")["bbox_8"].shape == (1, 12 * 8, 4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.png", "--output=a.png"], "would overwrite the source"),
        (["a.png", "a.png", "--output=out.png"], "need a folder"),
        (["a.png", "--output=out.xyz"], "use a suffix such as .jpg"),
        (["a.png", "--frames=3"], "--frames is for videos"),
        (["a.png", "--pad=114"], "--pad is for --fit letterbox"),
        (["0"], "/dev/video0"),
        (["a.png", "--size=64x64"], "fixed shape"),
        (["a.png", "--decoder=ssd"], "'ssd' takes boxes"),
        (["a.npy", "--fit=letterbox"], "--fit is for pictures"),
        (["a.npy", "--output=out.png"], ".npy or .npz"),
        (["a.npy", "a.npy", "--output=out.npy"], "need a folder"),
        (["a.npy"], "takes the shape (1, 32, 32, 1)"),
        (["objects.npy"], "no .npy file of numbers"),
        (["torn.npy"], "no .npy file of numbers"),
    ],
)
def test_what_cannot_work_is_refused(run, words, message):
    Image.new("RGB", (8, 8)).save("a.png")
    np.save("a.npy", np.zeros(3, np.int8))
    np.save("objects.npy", np.array([{}]))
    Path("torn.npy").write_bytes(Path("a.npy").read_bytes().replace(b"}", b"("))
    outcome = run(DIGITS, *words)
    assert outcome.status == 1 and message in outcome.err


def test_arrays_in_and_out(run, tmp_path):
    (tmp_path / "add.fake").write_bytes(fake.model(add=10))
    np.save("x.npy", np.array([1, 2, 3, 4], np.int32))
    np.save("echo.npy", np.zeros(2, np.int64))
    for sources in (["x.npy", "echo.npy"], ["command=echo.npy", "x.npy"]):
        (line,) = run("add.fake", *sources, "--json", "--output=y.npy").lines
        assert line["outputs"][0]["values"] == np.load("y.npy").tolist() == [11, 12, 13, 14]
    assert "int32 (4,) [11 12 13 14]" in run("add.fake", "x.npy", "echo.npy").out
    assert "takes the inputs 'data', 'command'" in run("add.fake", "x.npy").err


def test_each_array_is_a_run_from_the_initial_state(run, tmp_path):
    (tmp_path / "count.fake").write_bytes(fake.model(commands=False, stateful=True))
    for folder in "ab":
        (tmp_path / folder).mkdir()
        np.save(f"{folder}/x.npy", np.full(4, 5, np.int32))
    assert run("count.fake", "a/x.npy", "b/x.npy", "--output=out").status == 0
    first, second = (next(iter(np.load(f"out/{name}.npz").values())) for name in ("x", "x-2"))
    assert np.array_equal(first, second)
