"""What the daemon settles for real models when nothing is said, against what their publishers state."""

import numpy as np
import pytest

from tensord import UnsupportedModelError
from tests.support.needs import corpus

pytestmark = pytest.mark.system

# Each is the first channel's mean, its divisor, the channel order and the fit.
UNSAID = (None, None, None, None)
SYMMETRIC = (127.5, 127.5, "rgb", None)
YOLO = (None, 255, "rgb", "letterbox")

# The task, the decoder, how many labels the file has, and how the model is fed.
READ = {
    "detectors/derived_yolov8n_640_float.onnx": ("detect", "yolov8", 80, YOLO),
    "detectors/nanodet_320_float.onnx": ("detect", "nanodet", 0, (103.53, 57.375, "bgr", "letterbox")),
    "detectors/yolo11n_416_int8.tflite": ("detect", "yolov8", 80, YOLO),
    "detectors/yolo11n_person_256_int8.tflite": ("detect", "yolov8", 0, YOLO),
    "detectors/yolo26n_640_dynamic_range.tflite": ("detect", "yolov10", 80, YOLO),
    "detectors/yolo26n_person_256_qdq.onnx": ("detect", "yolov8", 1, YOLO),
    "detectors/yolo26n_pose_256_qdq.onnx": ("pose", "yolov8", 1, YOLO),
    "detectors/yolov5n_640_int8.tflite": ("detect", "yolov5", 0, YOLO),
    "detectors/yolov8n_320_dynamic_range.tflite": ("detect", "yolov8", 80, YOLO),
    "detectors/yolov8n_416_int8.tflite": ("detect", "yolov8", 80, YOLO),
    "detectors/yolov8n_640_dynamic_int8.onnx": ("detect", "yolov8", 80, YOLO),
    "detectors/yolov8n_pose_256_int8.tflite": ("pose", "yolov8", 0, YOLO),
    "detectors/yolov8n_seg_256_int8.tflite": ("segment", "yolov8", 80, YOLO),
    "detectors/yolox_nano_416_float.onnx": ("detect", "yolox", 0, (None, 1, "bgr", "top_left")),
    "onnx/derived_squeezenet_qdq_int8.onnx": ("classify", None, 0, UNSAID),
    "onnx/mnist_float.onnx": ("classify", None, 0, UNSAID),
    "onnx/ppocr_text_angle_dynamic.onnx": ("classify", None, 0, UNSAID),
    "onnx/squeezenet_float16.onnx": ("classify", None, 0, UNSAID),
    "onnx/ultraface_rfb_320.onnx": ("detect", "boxes", 0, UNSAID),
    "tflite/deeplabv3_mnv2_dm05_pascal_uint8.tflite": ("segment", "class_map", 0, UNSAID),
    "tflite/lstm_mnist_float.tflite": ("classify", None, 0, UNSAID),
    "tflite/micro_speech_int8.tflite": ("classify", None, 0, UNSAID),
    "tflite/mlperf_vww_96_float.tflite": ("classify", None, 0, UNSAID),
    "tflite/mobilenet_v1_0.25_128_uint8.tflite": ("classify", None, 1001, SYMMETRIC),
    "tflite/mobilenet_v1_0.25_224_float_metadata.tflite": ("classify", None, 1001, SYMMETRIC),
    "tflite/mobilenet_v2_1.0_224_int8_nchw.tflite": ("classify", None, 0, UNSAID),
    "tflite/movenet_lightning_int8.tflite": ("pose", "movenet", 0, (None, 1, "rgb", "letterbox")),
    "tflite/person_detect_int8.tflite": ("classify", None, 0, UNSAID),
    "tflite/selfie_segmentation_float16_customop.tflite": ("segment", "class_map", 2, (0, 255, "rgb", None)),
    "tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite": ("detect", "ssd", 90, SYMMETRIC),
}

# The task that they get, and the cause that `detections` gives.
NOT_READ = {
    "detectors/yolo26n_640_int8_spoiled.tflite": ("detect", "too coarse for scores"),
    "onnx/fastestdet_coco_352.onnx": (None, "no decoder recognises"),
    "onnx/yunet_n_320.onnx": (None, "no decoder recognises"),
    "onnx/yunet_n_dynamic.onnx": (None, "no decoder recognises"),
    "tflite/blazeface_short_range_float16.tflite": (None, "no decoder recognises"),
    "tflite/hello_world_sine_int8.tflite": (None, "no decoder recognises"),
    "tflite/mlperf_ad_autoencoder_float.tflite": (None, "no decoder recognises"),
    "tflite/mlperf_ad_autoencoder_int8.tflite": (None, "no decoder recognises"),
    "tflite/multi_signature_float.tflite": (None, "takes no picture"),
    "tflite/ssd_slim_face_120x160_int8.tflite": ("detect", "offsets from anchors"),
}


@pytest.fixture(autouse=True)
def runtimes():
    for name in ("ai_edge_litert", "onnxruntime"):
        pytest.importorskip(name)


@pytest.mark.parametrize("name", READ)
def test_a_model_is_read_and_fed_as_its_publisher_says(runtime, name):
    with runtime.compile(corpus(name)) as model:
        said = model.metadata
    fed = said.mean and said.mean[0], said.scale and round(1 / said.scale[0], 3), said.channel_order, said.fit
    assert (said.task, said.decoder, len(said.labels), fed) == READ[name]


@pytest.mark.parametrize("name", NOT_READ)
def test_a_model_whose_head_cannot_be_read_still_runs_and_gives_no_boxes(runtime, name):
    task, cause = NOT_READ[name]
    with runtime.compile(corpus(name)) as model, model.create_executor() as executor:
        assert model.metadata.task == task
        executor.run()
        assert np.isfinite(executor.get_output(0)).all()
        with pytest.raises(UnsupportedModelError, match=cause):
            executor.detections()
