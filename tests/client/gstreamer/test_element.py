"""What tensordinfer makes of frames and settings, in real pipelines under the sanitizers."""

import numpy as np
import pytest

from tests.client.gstreamer.pipelines import TINY
from tests.support import fake
from tests.support.needs import corpus
from tests.support.pictures import frame_bytes, padded_layout, photo

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("gstreamer")]

SSD = "tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite"
FORMATS = [
    "NV12",
    "NV21",
    "I420",
    "YV12",
    "YUY2",
    "UYVY",
    "RGB",
    "BGR",
    "RGBA",
    "BGRA",
    "RGBx",
    "BGRx",
    "GRAY8",
]
BARS = 191 * np.array([[1, 1, 1], [1, 1, 0], [0, 1, 1], [0, 1, 0], [1, 0, 1], [1, 0, 0], [0, 0, 1]])
"""The colours of videotestsrc's smpte75."""


def raw_file(tmp_path, rgb, format, **color):
    """A source that pads its rows and takes no pool, with its layout and its bytes."""
    layout = padded_layout(rgb, format, **color)
    colorimetry = "1:3:0:0" if color else "bt601"
    data = frame_bytes(rgb, layout)
    (tmp_path / "raw").write_bytes(data)
    strides, offsets = (",".join(map(str, each)) for each in (layout.strides, layout.offsets))
    source = (
        f"filesrc location={tmp_path}/raw ! rawvideoparse format={format} width={layout.width} height={layout.height} "
        f"frame-size={len(data)} plane-strides=<{strides}> plane-offsets=<{offsets}> colorimetry={colorimetry}"
    )
    return source, layout, data


@pytest.mark.parametrize("format", [*FORMATS, "YUY2,width=141", "NV12,colorimetry=bt709"])
def test_frames_from_videotestsrc_are_not_copied(start, format):
    """Rows of 142 pixels are padded in most formats."""
    caps = f"video/x-raw,width=142,height=50,format={format}"
    run = start(f"videotestsrc pattern=smpte75 num-buffers=5 ! {caps}", "", "protect").end()
    assert run.counts() == {"done": 5}
    expected = np.repeat(BARS @ [[0.299], [0.587], [0.114]], 3, 1) if format == "GRAY8" else BARS
    np.testing.assert_allclose(run.images()[-1][1], expected, atol=17 if format == "GRAY8" else 3)


def test_that_test_would_notice_a_copy(start):
    run = start(f"videotestsrc num-buffers=1 ! {TINY} ! identity drop-allocation=true", "", "protect")
    assert run.process.wait() != 0


@pytest.mark.parametrize(
    ("format", "color"), [("nv12", {}), ("i420", {"matrix": "bt709", "full_range": True}), ("bgr", {})]
)
def test_a_padded_frame_from_elsewhere_is_copied_and_read_as_python_reads_it(
    start, daemon, tmp_path, format, color
):
    rgb = np.random.default_rng(1).integers(0, 256, (30, 50, 3), np.uint8)
    source, layout, data = raw_file(tmp_path, rgb, format, **color)
    model = {"shape": (1, 3, -1, -1), "dtype": "float32"}
    settings = "fit=letterbox mean=1,2,3 scale=0.5 channel-order=bgr shape=1,3,12,12"
    run = start(source, settings, "strides", **model).end()
    assert run.counts() == {"done": 1, "copied": 1}
    assert run["frame"][0]["stride"] == layout.strides[0]
    with daemon.connect() as runtime:
        memory = runtime.allocate_memory(len(data))
        memory.array[:] = data
        frame = runtime.import_frame(
            memory, 50, 30, format, strides=layout.strides, offsets=layout.offsets, **color
        )
        executor = runtime.compile(fake.model(commands=False, **model)).create_executor()
        options = {"fit": "letterbox", "mean": (1, 2, 3), "scale": 0.5, "channel_order": "bgr"}
        executor.set_input_frame(frame, shape=(1, 3, 12, 12), **options)
        executor.run()
        np.testing.assert_array_equal(run.images()[0], executor.get_output()[0])


def test_a_decoders_frames_arrive_in_shared_memory_with_or_without_padding(start):
    clip = corpus("video/car-detection.mp4")
    source = f"filesrc location={clip} ! qtdemux ! avdec_h264 max-threads=1 ! identity eos-after=50"
    padded, plain = start(source, "", "strides").end(), start(source).end()
    assert plain.counts() == {"done": len(plain["frame"])}
    assert padded.counts() == plain.counts()
    assert padded.counts()["done"] >= 49
    np.testing.assert_array_equal(padded.images(), plain.images())


def test_the_model_sees_the_cropped_picture(start):
    """videocrop would only mark its crop if it were allowed to, and the model would then see all the bars."""
    source = "videotestsrc pattern=smpte75 num-buffers=3 ! video/x-raw,format=RGB,width=140,height=50"
    run = start(f"{source} ! videocrop left=101 right=21", "", "strides", "protect").end()
    assert run.counts() == {"done": 3}
    np.testing.assert_allclose(run.images()[-1].reshape(-1, 3), [BARS[5]] * 28, atol=1)


def test_the_video_passes_unchanged_and_each_frame_carries_its_own_results(start, tmp_path):
    frames = np.repeat(np.arange(20, dtype=np.uint8), 16 * 16 * 3)
    (tmp_path / "in").write_bytes(frames)
    source = f"filesrc location={tmp_path}/in ! rawvideoparse format=rgb width=16 height=16 framerate=10/1"
    run = start(source, sink=f"filesink location={tmp_path}/out").end()
    assert (tmp_path / "out").read_bytes() == frames.tobytes()
    assert run.times("frame") == run.times("tensordinfer") == [n * 10**8 for n in range(20)]
    assert run["attached"] == run["tensordinfer"]
    assert [image.max() for image in run.images()] == list(range(20))
    assert {each["duration"] for each in run["attached"]} == {10**8}


def test_detections_are_pythons_and_become_regions_with_ids_of_their_own(start, daemon, tmp_path):
    rgb = photo("pets.jpg")
    settings = f"model={corpus(SSD)} threshold=0.4 fit=letterbox"
    run = start(f"{raw_file(tmp_path, rgb, 'rgb')[0]} ! tensordinfer {settings}", settings).end()
    with daemon.connect() as runtime:
        frame = runtime.allocate_frame(rgb.shape[1], rgb.shape[0], "rgb")
        frame.array[...] = rgb
        executor = runtime.compile(corpus(SSD)).create_executor()
        executor.set_input_frame(frame, fit="letterbox")
        executor.run()
        expected = executor.detections(threshold=0.4)
    assert "dog" in [each.label for each in expected]
    _, found = run["tensordinfer"]
    assert found["labels"] == [each.label for each in expected]
    assert found["indices"] == [each.index for each in expected]
    assert found["boxes"] == [list(each.box) for each in expected]
    assert found["scores"] == pytest.approx([each.score for each in expected])
    regions = [(r["label"], [r["x"], r["y"], r["x"] + r["w"], r["y"] + r["h"]]) for r in run["region"]]
    assert regions == list(zip(found["labels"], found["boxes"], strict=True)) * 2
    assert [each["score"] for each in run["detection"]] == found["scores"] * 2
    assert [each["id"] for each in run["region"]] == list(range(len(regions)))


def test_a_classifier_reports_its_best_classes(start, tmp_path):
    model = corpus("tflite/mobilenet_v1_0.25_224_uint8_metadata.tflite")
    run = start(
        raw_file(tmp_path, photo("parrot.jpg"), "rgb")[0], f"model={model} device=native top-k=2"
    ).end()
    (found,) = run["tensordinfer"]
    assert found["labels"][0] == "macaw"
    assert len(found["scores"]) == 2
    assert "boxes" not in found


def test_a_served_model_is_opened_by_name(start):
    run = start(f"videotestsrc pattern=black num-buffers=1 ! {TINY}", "model=served").end()
    assert run.images()[0].tolist() == np.ones((4, 4, 3)).tolist()


def test_two_elements_in_a_row_share_one_pool(start):
    source = f"videotestsrc num-buffers=3 ! {TINY} ! tensordinfer name=first model=served"
    run = start(source, "", "protect").end()
    assert run.counts() == {"done": 3}
    assert [each["element"] for each in run["attached"]] == ["first", "infer"] * 3
    assert run["attached"] == run["tensordinfer"]


def test_the_size_and_format_can_change_while_playing(start):
    sources = [
        f"videotestsrc pattern={colour} num-buffers=2 ! video/x-raw,format={format},width={side},height={side} {tail}"
        for colour, format, side, tail in [
            ("red", "RGB", 16, "! identity drop-allocation=true"),
            ("blue", "BGRA", 64, "! identity drop-allocation=true"),
            ("green", "BGR", 30, ""),
        ]
    ]
    run = start("".join(f"{each} ! joined. " for each in sources) + "concat name=joined").end()
    assert [image[0, 0].argmax() for image in run.images()] == [0, 0, 2, 2, 1, 1]


@pytest.mark.parametrize(
    ("settings", "model", "says"),
    [
        ("model=./missing.tflite", {}, "missing.tflite"),
        ("model=missing", {}, "no such file"),
        ("model=served device=native", {}, "leave device unset"),
        ("device=nowhere", {}, "nowhere"),
        ("", {"magic": b"junk"}, "format"),
        ("", {"commands": True}, "2 inputs"),
        ("", {"shape": (1, 100)}, "no image"),
        ("drop=always", {"shape": (1, 100)}, "no image"),
        ("results=detections", {}, "output"),
        ("labels=missing.txt", {}, "missing.txt"),
        ("decoder=yolo99", {}, "yolo99"),
        ("pad=3", {}, "pad is for"),
        ("mean=grey", {}, "mean must be"),
        ("scale=1,2,3,4", {}, "scale must be"),
        ("mean=1,2", {}, "mean"),
        ("shape=1,0.5", {}, "whole numbers"),
    ],
)
def test_a_mistake_ends_the_pipeline_with_its_reason(start, settings, model, says):
    run = start(f"videotestsrc ! {TINY}", settings, **model).end()
    assert says in run["error"][0]["text"]


def test_a_short_buffer_is_an_error(start):
    run = start(f"fakesrc sizetype=fixed sizemax=100 filltype=zero ! {TINY},framerate=1/1").end()
    assert "100 bytes" in run["error"][0]["text"]


def test_without_a_daemon_the_error_says_where_it_looked(start):
    run = start("videotestsrc", env={"TENSORD_RUNTIME_DIR": "/nonexistent"}).end()
    assert "/nonexistent" in run["error"][0]["text"]
