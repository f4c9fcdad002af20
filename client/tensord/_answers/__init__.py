"""From a model's outputs to classes and boxes. Pure functions: nothing here knows of the daemon."""

from tensord._answers.classes import Classification, top_k
from tensord._answers.detect import DECODERS, Detection, detections, recognize

__all__ = ["DECODERS", "Classification", "Detection", "detections", "recognize", "top_k"]
