"""A clip's pictures are what a player shows. The ffmpeg command is that player."""

import gc
import struct
import subprocess

import numpy as np
import pytest
from PIL import Image

from tensord_daemon.cameras.address import SourceAddress
from tensord_native.frames import Converter
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.protocol.frames import TensorFormat, pack_record
from tests.support.clips import write_clip
from tests.support.needs import program

av = pytest.importorskip("av")
sources = pytest.importorskip("tensord_daemon.cameras.sources")

COLOUR = (200, 40, 60)
LEVELS = range(20, 220, 10)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ffmpeg(words):
    subprocess.run([program("ffmpeg"), "-v", "error", "-y", *words.split()], check=True)


def read(path, **keywords):
    """The pictures, and the message of the error after them."""
    items = []
    try:
        items.extend(sources.VideoSource(SourceAddress.parse(str(path)), **keywords))
    except InvalidArgumentError as error:
        return items, str(error)
    return items, None


def seen(picture):
    """What a model of the picture's own size would be given."""
    layout = picture.layout
    frame, tensor = np.empty(layout.nbytes, np.uint8), np.empty((layout.height, layout.width, 3), np.uint8)
    picture.copy_to(frame)
    whole = 0, 0, layout.width, layout.height
    format = TensorFormat(
        width=layout.width, height=layout.height, channel_order="rgb", layout="nhwc", dtype="uint8",
        gain=(1, 1, 1), bias=(0, 0, 0),
    )  # fmt: skip
    record = pack_record(layout, whole, format, whole, filter="bilinear", pad=0)
    Converter().convert(record, frame.ctypes.data, frame.nbytes, tensor.ctypes.data, tensor.nbytes)
    return tensor.astype(int)


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv422p", "yuv444p10le"])
@pytest.mark.parametrize(
    ("matrix", "range"), [("bt709", "tv"), ("bt709", "pc"), ("smpte170m", "tv"), ("bt2020nc", "tv")]
)
def test_colours_are_as_tagged(pixels, matrix, range):
    Image.new("RGB", (34, 18), COLOUR).save("flat.png")
    conversion = f"scale=out_color_matrix={matrix.removesuffix('nc')}:out_range={range},format={pixels}"
    ffmpeg(f"-i flat.png -vf {conversion} -colorspace {matrix} -color_range {range} -c:v ffv1 flat.mkv")
    (picture,), _ = read("flat.mkv")
    assert np.abs(seen(picture) - COLOUR).max() <= 3
    assert np.abs(picture.to_rgb() - np.array(COLOUR)).max() <= 3


@pytest.mark.system
def test_hdr_is_brought_into_the_range_of_a_screen():
    Image.new("RGB", (64, 64), COLOUR).save("flat.png")
    conversion = "format=gbrp,zscale=tin=bt709:pin=bt709:min=gbr:t=smpte2084:p=bt2020:m=bt2020nc:npl=203"
    tags = "-color_trc smpte2084 -color_primaries bt2020 -colorspace bt2020nc"
    ffmpeg(f"-i flat.png -vf {conversion},format=yuv420p10le {tags} -c:v ffv1 hdr.mkv")
    (*notices, picture), _ = read("hdr.mkv")
    if av.__version__.startswith("17."):
        with pytest.raises(InvalidArgumentError, match="HDR colours need PyAV 18"):
            seen(picture)
    else:
        assert not notices and np.abs(seen(picture) - COLOUR).max() <= 15


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda stored: np.rot90(stored, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda stored: np.rot90(stored, 2)),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda stored: stored.swapaxes(0, 1)),
        ((0, -1, -1, 0), lambda stored: np.rot90(stored, 2).swapaxes(0, 1)),
    ],
)
def test_a_picture_is_turned_and_mirrored_as_tagged(tmp_path, matrix, shown):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :16] = 255
    clip = write_clip(tmp_path / "clip.mp4", [stored])
    data = bytearray(clip.read_bytes())
    struct.pack_into(">2i4x2i", data, data.index(b"tkhd") + 44, *(each << 16 for each in matrix))
    clip.write_bytes(data)
    ffmpeg("-i clip.mp4 played.png")
    (picture,), _ = read(clip)
    for expected in (shown(stored), np.asarray(Image.open("played.png"))):
        assert np.abs(seen(picture) - expected).mean() < 3


def test_pixels_that_are_not_square_are_stretched():
    ffmpeg(f"-i {write_clip('square.mp4', [128])} -c copy -aspect 2:1 wide.mkv")
    (picture,), _ = read("wide.mkv")
    assert seen(picture).shape == picture.to_rgb().shape == (64, 128, 3)


def test_the_default_stream_is_read_and_no_cover():
    Image.new("RGB", (128, 128)).save("cover.png")
    inputs = f"-i cover.png -i {write_clip('dark.mp4', [50])} -i {write_clip('light.mp4', [200])}"
    marks = "-disposition:0 attached_pic -disposition:1 0 -disposition:2 default"
    ffmpeg(f"{inputs} -map 0 -map 1 -map 2 -c copy {marks} three.mp4")
    (picture,), _ = read("three.mp4")
    assert seen(picture).mean() == pytest.approx(200, abs=3)
    ffmpeg("-i cover.png -f lavfi -i sine=d=0.1 -map 0 -map 1 -c:v copy song.mp3")
    assert read("song.mp3") == ([], "it has no video stream")


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "flv", "h264"])
def test_every_frame_comes_with_its_time_from_the_start(suffix):
    pictures, error = read(write_clip(f"clip.{suffix}", LEVELS))
    assert error is None and [picture.number for picture in pictures] == list(range(20))
    assert [picture.time for picture in pictures] == pytest.approx(np.arange(20) / 10)
    assert [seen(picture).mean() for picture in pictures] == pytest.approx(list(LEVELS), abs=4)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "flv"])
def test_sound_that_lasts_longer_is_no_sign_of_a_cut(suffix):
    ffmpeg(f"-i {write_clip('silent.mp4', LEVELS)} -f lavfi -i sine=d=4 -c:v copy -c:a aac clip.{suffix}")
    pictures, error = read(f"clip.{suffix}")
    assert (len(pictures), error) == (20, None)


def test_an_edit_list_is_followed():
    ffmpeg(f"-ss 0.5 -i {write_clip('whole.mp4', LEVELS)} -c copy trimmed.mp4")
    pictures, error = read("trimmed.mp4")
    assert (len(pictures), pictures[0].time, error) == (15, 0, None)


def test_a_title_need_not_be_utf8(tmp_path):
    ffmpeg(f"-i {write_clip('plain.mp4', [9])} -c copy -metadata title=cafe clip.avi")
    (tmp_path / "clip.avi").write_bytes((tmp_path / "clip.avi").read_bytes().replace(b"cafe", b"caf\xe9"))
    assert len(read("clip.avi")[0]) == 1


def keyed_clip(path):
    """Every frame is a key frame. Gives the clip's bytes, and where each frame lies in them."""
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    write_clip(path, LEVELS, prepare=lambda stream: setattr(stream.codec_context, "gop_size", 1), **options)
    with av.open(str(path)) as container:
        return bytearray(path.read_bytes()), [(packet.pos, packet.size) for packet in container.demux()]


def test_a_damaged_frame_costs_that_frame_and_is_reported(tmp_path):
    data, places = keyed_clip(tmp_path / "clip.mp4")
    start, size = places[3]
    data[start : start + size] = b"\xff" * size
    (tmp_path / "clip.mp4").write_bytes(data)
    pictures, error = read("clip.mp4")
    assert [picture.number for picture in pictures] == [0, 1, 2, *range(4, 20)]
    assert (pictures[3].time, error) == (0.4, "the clip is damaged at frame 3")


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv"])
@pytest.mark.parametrize("into_frame", [0, 12])
def test_a_clip_that_is_cut_short_gives_what_it_has_and_says_so(tmp_path, suffix, into_frame):
    path = tmp_path / f"clip.{suffix}"
    data, places = keyed_clip(path)
    path.write_bytes(data[: places[15][0] + into_frame])
    pictures, error = read(path)
    assert len(pictures) in (15, 16) and "cut short" in error


def test_an_enormous_picture_is_refused_before_it_is_decoded(tmp_path):
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1\nFRAME\n")
    assert "16000x16000 are beyond the limit" in read("huge.y4m")[1]


def test_a_forgotten_picture_frees_its_pixels_without_the_collector():
    def frames_alive():
        return sum(type(each) is av.VideoFrame for each in gc.get_objects())

    clip = write_clip("clip.mp4", LEVELS)
    gc.disable()
    try:
        before = frames_alive()
        for picture in sources.VideoSource(SourceAddress.parse(clip)):
            seen(picture)
        assert frames_alive() - before <= 3
    finally:
        gc.enable()


def test_hardware_decoding_that_is_not_had_says_why():
    (notice, picture), _ = read(write_clip("clip.mkv", [77], codec="ffv1"), hardware_decoding=True)
    assert "decoding in software, since" in notice.text and seen(picture).mean() == pytest.approx(77, abs=2)
