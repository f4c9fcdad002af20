"""Build ResNet-18 operation by operation from its published weights, and classify a photo.

    pip install 'tensord[litert]' huggingface-hub safetensors
    python resnet18_from_graph.py parrot.jpg --labels imagenet.txt --save resnet18.tflite

It uses the running daemon, or else starts its own.
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import tensord

SIZE = 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ResNet18:
    """Takes PyTorch's weights by their names. The batch size is dynamic."""

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        self.weights = weights
        self.graph = tensord.Graph()
        image = self.graph.add_tensor("float32", [-1, SIZE, SIZE, 3], name="image")
        x = self.convolution(image, "conv1", "bn1", stride=2)
        x = self.apply("MAX_POOL", [x], kernel_size=3, stride=2, pad=1)
        for stage in (1, 2, 3, 4):
            x = self.block(x, f"layer{stage}.0", stride=1 if stage == 1 else 2)
            x = self.block(x, f"layer{stage}.1", stride=1)
        x = self.apply("AVG_POOL", [x], global_=True)
        classifier = [self.constant(weights["fc.weight"]), self.constant(weights["fc.bias"])]
        logits = self.apply("FULL_CONNECTION", [x, *classifier], rank=2)
        probabilities = self.graph.add_tensor("float32", [-1, 1000], name="probabilities")
        self.graph.add_operation("SOFTMAX", [logits], [probabilities])
        self.graph.specify_inputs_and_outputs([image], [probabilities])
        self.graph.finish()

    def block(self, x: int, name: str, stride: int) -> int:
        y = self.convolution(x, f"{name}.conv1", f"{name}.bn1", stride)
        y = self.convolution(y, f"{name}.conv2", f"{name}.bn2", 1, activation="none")
        if stride > 1:
            x = self.convolution(x, f"{name}.downsample.0", f"{name}.downsample.1", stride, activation="none")
        return self.apply("ADD", [x, y], activation_type="relu")

    def convolution(self, x: int, name: str, norm: str, stride: int, activation: str = "relu") -> int:
        """With the batch normalisation that follows it folded into its weights."""
        factor = self.weights[f"{norm}.weight"] / np.sqrt(self.weights[f"{norm}.running_var"] + 1e-5)
        bias = self.weights[f"{norm}.bias"] - self.weights[f"{norm}.running_mean"] * factor
        # PyTorch has [out, in, height, width], and a Graph [out, height, width, in].
        kernel = self.weights[f"{name}.weight"].transpose(0, 2, 3, 1) * factor[:, None, None, None]
        inputs = [x, self.constant(kernel), self.constant(bias)]
        return self.apply(
            "CONV2D", inputs, strides=stride, pad=kernel.shape[1] // 2, activation_type=activation
        )

    def constant(self, array: np.ndarray) -> int:
        return self.graph.add_tensor("float32", array.shape, data=array)

    def apply(self, op: str, inputs: list[int], rank: int = 4, **attributes: object) -> int:
        """Add an operation and its output, whose sizes are left to inference."""
        output = self.graph.add_tensor("float32", [-1] * rank)
        self.graph.add_operation(op, inputs, [output], **attributes)
        return output


def prepare(path: Path) -> np.ndarray:
    with Image.open(path) as photo:
        upright = ImageOps.exif_transpose(photo).convert("RGB")
    square = ImageOps.fit(upright, (SIZE, SIZE), Image.Resampling.BICUBIC)
    return ((np.asarray(square) / 255 - MEAN) / STD).astype(np.float32)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify a photo with a ResNet-18 that is built in code.")
    parser.add_argument("photo", type=Path)
    parser.add_argument("--labels", type=Path, help="ImageNet's 1,000 class names, one on each line")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the model as a TFLite file")
    arguments = parser.parse_args()
    labels = [f"class {index}" for index in range(1000)]
    if arguments.labels:
        # Many lists start with a background class, which this model lacks.
        labels = arguments.labels.read_text("utf-8-sig").strip().splitlines()[-1000:]

    graph = ResNet18(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))).graph
    try:
        runtime = tensord.connect()
    except tensord.DaemonUnavailableError:
        runtime = tensord.launch()
    with runtime:
        model = runtime.compile(graph)
        executor = model.create_executor()
        executor.set_input("image", prepare(arguments.photo))
        executor.run()
        (probabilities,) = executor.get_output()
        for index in probabilities.argsort()[:-4:-1]:
            print(f"{probabilities[index]:6.1%}  {labels[index]}")
        print(f"{executor.flops / 2e9:.3f} G multiply-adds on {model.device}")
        if arguments.save:
            arguments.save.write_bytes(runtime.lower(graph))


if __name__ == "__main__":
    main()
