"""A photo that is dropped on a model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

import tensord
from tensord_daemon.bridges.web.messages import Found
from tensord_daemon.cli.demo.scene import HEIGHT, WIDTH, DigitScene
from tests.support.web import centre, parcel_at, saved, unpack, where_is_red


def answer(bridge, model, file):
    status, _, body = bridge.request(f"/api/answer?model={model}", file)
    assert status == 200, body
    return unpack(body)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF"])
def test_a_detector_finds_the_object_on_the_picture_that_comes_back(bridge, format):
    header, image = answer(bridge, "parcels", saved(parcel_at(300, 200), format))
    (found,) = header["objects"]
    assert np.allclose([centre(found), where_is_red(image)], (300, 200), atol=6)


def test_a_phones_photo_is_turned_upright_and_shrunk(bridge):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = Image.fromarray(np.rot90(parcel_at(300, 200))).resize((2160, 3840), Image.Resampling.NEAREST)
    header, image = answer(bridge, "parcels", saved(photo, "JPEG", exif=exif))
    assert image.size == (header["width"], header["height"]) == (1920, 1080) and not image.getexif()
    assert np.allclose([centre(header["objects"][0]), where_is_red(image)], (600, 400), atol=12)


def test_a_panorama_past_the_limit_of_pixels_is_decoded_at_a_fraction_of_its_size(bridge):
    assert answer(bridge, "parcels", saved(Image.new("L", (16_384, 2000)), "JPEG"))[1].size == (2048, 250)


def test_a_classifier_gives_its_best_classes(bridge):
    frame = np.empty((HEIGHT * 3 // 2, WIDTH), np.uint8)
    digit = DigitScene(3).draw(frame)
    assert answer(bridge, "digits", saved(frame[:HEIGHT]))[0]["classes"][0]["index"] == digit


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "it is no photo"),
        (lambda: b"Dear diary,", "it is no photo"),
        (lambda: saved(Image.new("L", (8, 8)), "EPS"), "it is no photo"),
        (lambda: saved(parcel_at(300), "JPEG")[:2000], "cannot read the photo"),
        pytest.param(
            lambda: saved(Image.new("RGB", (8, 8)), "AVIF").replace(b"iloc", b"free"),
            "cannot read the photo",
            marks=pytest.mark.skipif(
                ".avif" not in Image.registered_extensions(), reason="Pillow lacks AVIF"
            ),
        ),
        (lambda: saved(Image.new("1", (8000, 5000))), "8000x5000 pixels, and the limit is 32 million"),
    ],
    ids=["empty", "text", "PostScript", "cut short", "damaged", "too many pixels"],
)
def test_a_file_that_is_no_usable_photo_is_refused_with_the_cause(bridge, make, message):
    status, error = bridge.refusal("/api/answer?model=parcels", make())
    assert status == 400 and message in error
    assert answer(bridge, "parcels", saved(parcel_at(300), "BMP"))[0]["objects"]


def test_a_file_that_is_too_large_is_refused_whether_or_not_it_says_so(bridge):
    expected = (413, "the file is over the limit of 32.0 MiB")
    assert bridge.refusal("/api/answer?model=parcels", b"", Content_Length=str(10**12)) == expected
    assert bridge.refusal("/api/answer?model=parcels", iter([bytes(1 << 20)] * 33)) == expected


def test_a_model_that_is_unknown_or_takes_no_picture_is_named(bridge):
    photo = saved(parcel_at(300), "BMP")
    status, error = bridge.refusal("/api/answer?model=parcel", photo)
    assert status == 404 and "did you mean 'parcels'" in error
    assert bridge.refusal("/api/answer?model=dense", photo) == (400, "the model dense takes no picture")


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2)))
def test_a_mask_is_whole_in_its_run_lengths(mask):
    runs = Found.of_segment(tensord.Classification(1, "cat", 0.5), mask.astype(int)).mask
    pixels = [bool(run % 2) for run, length in enumerate(runs) for _ in range(length)]
    assert pixels == mask.ravel().tolist()
