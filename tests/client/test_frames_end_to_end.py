"""Frames in and answers out, through a daemon and real models, against OpenCV, LiteRT and the corpus."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import tensord
from tensord_shm.protocol.frames import FORMATS, FrameLayout
from tests.support import fake
from tests.support.needs import ROOT, corpus, program
from tests.support.pictures import assert_two_dogs, frame_bytes, opencv_rgb, overlap, padded_layout, photo

SSD = "tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite"
CLASSIFIER = "tflite/mobilenet_v1_0.25_224_uint8_metadata.tflite"


def shared_frame(runtime, rgb, layout):
    memory = runtime.allocate_memory(layout.nbytes)
    memory.array[...] = frame_bytes(rgb, layout)
    return runtime.import_frame(
        *(memory, layout.width, layout.height, layout.format),
        strides=layout.strides, offsets=layout.offsets, matrix=layout.matrix, full_range=layout.full_range,
    )  # fmt: skip


def detect(executor, frame, **options):
    executor.set_input_frame(frame, **options)
    executor.run()
    return [(found.label, found.box) for found in executor.detections()]


@pytest.fixture(scope="module")
def ssd_path():
    pytest.importorskip("ai_edge_litert")
    return corpus(SSD)


@pytest.fixture(scope="module")
def ssd(shared_daemon, ssd_path):
    with tensord.connect(shared_daemon.runtime_dir) as runtime:
        yield runtime, runtime.compile(ssd_path).create_executor()


@pytest.mark.parametrize("format", FORMATS)
def test_the_model_gets_what_opencv_would_give_it(runtime, format):
    cv2 = pytest.importorskip("cv2")
    rgb = photo("parrot.jpg")
    echo = runtime.compile(
        fake.model(shape=(1, 200, 224, 3), dtype="uint8", commands=False)
    ).create_executor()
    echo.set_input_frame(shared_frame(runtime, rgb, padded_layout(rgb, format)))
    echo.run()
    expected = cv2.resize(opencv_rgb(rgb, format), (224, 200))
    assert np.abs(echo.get_output()[0].astype(int) - expected).mean() < 1.5


@pytest.mark.parametrize("filter", ["bilinear", "area"])
@pytest.mark.parametrize("format", [format for format in FORMATS if format != "gray"])
def test_ssd_finds_the_two_dogs(ssd, format, filter):
    runtime, executor = ssd
    rgb = photo("pets.jpg")
    frame = shared_frame(runtime, rgb, padded_layout(rgb, format, matrix="bt709", full_range=True))
    assert_two_dogs(detect(executor, frame, filter=filter), rgb.shape[1::-1])


@pytest.mark.parametrize(
    ("fit", "size", "crop", "least_overlap"),
    [
        ("stretch", (500, 340), (101, 33, 601, 373), 0.9),
        ("center_crop", (400, 400), (21, 33, 581, 433), 0.9),
        # The dogs are smaller in a letterbox, and the model itself draws its boxes a little differently.
        ("letterbox", (500, 340), (101, 33, 601, 373), 0.8),
    ],
)
def test_boxes_are_in_the_frames_pixels_whatever_the_crop_and_fit(ssd, fit, size, crop, least_overlap):
    runtime, executor = ssd
    canvas = np.pad(Image.fromarray(photo("pets.jpg")).resize(size), [(33, 7), (101, 90), (0, 0)])
    frame = shared_frame(runtime, canvas, padded_layout(canvas, "nv12"))
    found = detect(executor, frame, crop=crop, fit=fit, filter="area")
    moved = [(label, tuple(np.subtract(box, (101, 33) * 2))) for label, box in found]
    assert_two_dogs(moved, size, least_overlap)


def test_ssd_finds_the_people_that_opencv_and_litert_find_in_the_clip(ssd, ssd_path):
    av, cv2 = pytest.importorskip("av"), pytest.importorskip("cv2")
    from ai_edge_litert.interpreter import Interpreter

    runtime, executor = ssd
    interpreter = Interpreter(str(ssd_path))
    interpreter.allocate_tensors()
    frame, people = runtime.allocate_frame(768, 432, "nv12"), 0
    with av.open(str(corpus("video/one-by-one-person-detection.mp4"))) as clip:
        for decoded in itertools.islice(clip.decode(video=0), 0, 800, 16):
            frame.array[...] = decoded.to_ndarray(format="nv12")
            pixels = cv2.resize(cv2.cvtColor(frame.array, cv2.COLOR_YUV2RGB_NV12), (300, 300))
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], pixels[None])
            interpreter.invoke()
            boxes, classes, scores, _ = (
                interpreter.get_tensor(d["index"])[0] for d in interpreter.get_output_details()
            )
            found = [box for label, box in detect(executor, frame) if label == "person"]
            for box in boxes[(classes == 0) & (scores > 0.65)]:
                expected = box[[1, 0, 3, 2]].clip(0, 1) * (768, 432, 768, 432)
                assert max(overlap(expected, ours) for ours in found) > 0.9
                people += 1
            assert len(found) <= np.count_nonzero((classes == 0) & (scores > 0.4))
    assert people >= 10


def test_a_float_onnx_detector_finds_the_faces_that_onnx_runtime_and_opencv_do(runtime):
    onnxruntime, cv2 = pytest.importorskip("onnxruntime"), pytest.importorskip("cv2")
    name, rgb = "onnx/ultraface_rfb_320.onnx", photo("face.jpg")
    pixels = np.asarray(Image.fromarray(rgb).resize((320, 240), Image.BILINEAR), np.float32)
    planes = (pixels.transpose(2, 0, 1)[None] - 127) / 128
    [scores], [boxes] = onnxruntime.InferenceSession(corpus(name)).run(None, {"input": planes})
    boxes = boxes * (rgb.shape[1::-1] * 2)
    faces = boxes[
        cv2.dnn.NMSBoxes(np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), scores[:, 1], 0.7, 0.3)
    ]
    assert len(faces) >= 2
    executor = runtime.compile(corpus(name)).create_executor()
    frame = shared_frame(runtime, rgb, padded_layout(rgb, "yuyv"))
    executor.set_input_frame(frame, filter="area", mean=127, scale=1 / 128)
    executor.run()
    found = executor.detections(threshold=0.7, iou=0.3)
    assert [each.index for each in found] == [1] * len(faces)
    for face in faces:
        assert max(overlap(each.box, face) for each in found) > 0.9


@pytest.mark.parametrize("name", [CLASSIFIER, "tflite/mobilenet_v1_0.25_224_float_metadata.tflite"])
@pytest.mark.filterwarnings("error")
def test_labels_and_normalisation_come_from_the_models_metadata(runtime, name):
    pytest.importorskip("ai_edge_litert")
    rgb = photo("parrot.jpg")
    executor = runtime.compile(corpus(name)).create_executor()
    executor.set_input_frame(shared_frame(runtime, rgb, padded_layout(rgb, "nv12")), filter="area")
    executor.run()
    assert executor.top_k(1)[0].label == "macaw"


def test_labels_are_names_and_not_the_name_of_a_file(runtime, tmp_path):
    executor = runtime.compile(fake.model(shape=(3,), dtype="float32", commands=False)).create_executor()
    executor.get_input()[...] = 0.1, 0.7, 0.2
    executor.run()
    assert executor.top_k(1, labels=np.array(["a", "b", "c"]))[0].label == "b"
    for labels in ("abc", tmp_path, [1, 2, 3], {0: "a", 1: "b", 2: "c"}):
        for answer in (executor.top_k, executor.detections):
            with pytest.raises(tensord.InvalidArgumentError, match="a list of the classes' names"):
                answer(labels=labels)


def test_an_int8_nchw_model_with_logits(runtime):
    rgb = photo("parrot.jpg")
    executor = runtime.compile(corpus("tflite/mobilenet_v2_1.0_224_int8_nchw.tflite")).create_executor()
    frame = shared_frame(runtime, rgb, padded_layout(rgb, "i420"))
    executor.set_input_frame(frame, mean=(123.7, 116.3, 103.5), scale=(1 / 58.4, 1 / 57.1, 1 / 57.4))
    executor.run()
    (best,) = executor.top_k(1)
    assert best.index == 88 and 0.5 < best.score <= 1


@pytest.mark.parametrize(
    "name",
    [
        "onnx/fastestdet_coco_352.onnx",
        "onnx/yunet_n_320.onnx",
        "tflite/blazeface_short_range_float16.tflite",
        "tflite/ssd_slim_face_120x160_int8.tflite",
        CLASSIFIER,
    ],
)
def test_a_model_that_needs_another_decoder_says_so(runtime, name):
    pytest.importorskip("onnxruntime"), pytest.importorskip("ai_edge_litert")
    rgb = photo("face.jpg")
    executor = runtime.compile(corpus(name)).create_executor()
    with pytest.raises(tensord.UnsupportedModelError):
        detect(executor, shared_frame(runtime, rgb, padded_layout(rgb, "rgb")), scale=1 / 255)


def test_bad_frames_are_refused_and_the_next_run_works(ssd):
    runtime, executor = ssd
    rgb = photo("pets.jpg")
    frame = shared_frame(runtime, rgb, FrameLayout.create(*rgb.shape[1::-1], "rgb"))
    with pytest.raises(tensord.BufferTooSmallError, match="takes 506880 bytes"):
        runtime.import_frame(runtime.allocate_memory(640 * 720), 640, 480, "nv12", strides=(704, 704))
    with pytest.raises(tensord.InvalidArgumentError, match="outside the frame"):
        executor.set_input_frame(frame, crop=(0, 0, 9999, 10))
    assert_two_dogs(detect(executor, frame), rgb.shape[1::-1])


def example(daemon, name, *arguments):
    command = [sys.executable, ROOT / "client" / "examples" / name, *arguments]
    return subprocess.check_output(command, env=daemon.env, text=True).splitlines()


def test_the_example_of_detect_then_classify(shared_daemon, ssd_path):
    lines = example(
        shared_daemon, "detect_then_classify.py", ssd_path, corpus(CLASSIFIER), corpus("images/cat.bmp")
    )
    (line,) = lines
    assert line.startswith("cat at (") and ("tabby" in line or " cat (" in line)


@pytest.mark.parametrize("name", ["camera_opencv.py", "camera_ffmpeg.py"])
def test_the_camera_examples(shared_daemon, ssd_path, tmp_path, name):
    pytest.importorskip("cv2")
    clip = tmp_path / "pets.mp4"
    still = ["-loop", "1", "-i", corpus("images/pets.jpg"), "-frames:v", "5", "-s", "640x480"]
    subprocess.run([program("ffmpeg"), "-v", "error", *still, "-pix_fmt", "yuv420p", clip], check=True)
    last = [line for line in example(shared_daemon, name, ssd_path, clip) if "Detection" in line][-1]
    assert last.startswith("4 ") and last.count("label='dog'") == 2
