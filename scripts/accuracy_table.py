"""Prints the table of docs/accuracy.md: what each recovery method adds.

The models are the example in testdata/ and timm's ResNet-18 from Hugging Face. The ResNet's samples are random
112-pixel crops of the photos that come with scikit-image. Run it in the tests' environment, after a release build and

    pip install huggingface_hub safetensors scikit-image
"""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file
from skimage import data as photos

REPOSITORY = Path(__file__).resolve().parents[1]
QUANTIZE = os.environ.get("QUANTIZE", str(REPOSITORY / "target/release/quantize"))
FITTED, UNSEEN, CROP = 200, 100, 112
METHODS = ["bias-correction", "equalization", "weight-refit", "range-selection"]


@dataclass
class Case:
    title: str
    model: Path
    samples: np.ndarray
    expected: np.ndarray
    flags: tuple[str, ...] = ()


def fashion() -> list[Case]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    model, images = REPOSITORY / "testdata/fashion.pb", np.load(REPOSITORY / "testdata/fashion.npz")["image"]
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(model.read_bytes()), name="")
    logits = tf.compat.v1.Session(graph=graph).run("head/BiasAdd:0", {"image:0": images[FITTED:]})
    flags = ("--output", "head/BiasAdd")
    return [
        Case("Fashion", model, images, logits, flags),
        Case("Fashion, 4-bit", model, images, logits, (*flags, "--weight-bits", "4")),
    ]


def resnet(folder: Path) -> list[Case]:
    model, images = folder / "resnet18.onnx", crops()
    onnx.save(resnet_as_onnx(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))), model)
    session = onnxruntime.InferenceSession(model)
    logits = np.concatenate([session.run(None, {"image": image[None]})[0] for image in images[FITTED:]])
    return [Case("ResNet-18", model, images, logits)]


def resnet_as_onnx(weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: int | list[int]) -> str:
        nodes.append(onnx.helper.make_node(op, inputs, [f"t{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    def layer(x: str, conv: str, norm: str, stride: int) -> str:
        margin = weights[f"{conv}.weight"].shape[-1] // 2
        x = add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[margin] * 4)
        statistics = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return add("BatchNormalization", x, *statistics)

    x = add("Relu", layer("image", "conv1", "bn1", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = add("Relu", layer(x, f"{block}.conv1", f"{block}.bn1", stride))
        shortcut = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        x = add("Relu", add("Add", layer(y, f"{block}.conv2", f"{block}.bn2", 1), shortcut))
    logits = add("Gemm", add("Flatten", add("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)

    ports = [("image", [1, 3, CROP, CROP]), (logits, [1, 1000])]
    image, output = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in ports)
    constants = [onnx.numpy_helper.from_array(values, name) for name, values in weights.items() if values.ndim]
    graph = onnx.helper.make_graph(nodes, "resnet18", [image], [output], constants)
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 18)])


def crops() -> np.ndarray:
    random = np.random.default_rng(0)
    pictures = [Image.fromarray(load()) for load in (photos.astronaut, photos.chelsea, photos.coffee, photos.rocket)]

    def crop(picture: Image.Image) -> np.ndarray:
        side = int(random.integers(CROP, min(picture.size)))
        left, top = (int(random.integers(0, size - side)) for size in picture.size)
        return np.asarray(picture.crop((left, top, left + side, top + side)).resize((CROP, CROP)))

    pixels = np.stack([crop(pictures[random.integers(len(pictures))]) for _ in range(FITTED + UNSEEN)])
    return ((pixels - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]).transpose(0, 3, 1, 2).astype(np.float32)


def sqnr(case: Case, flags: list[str], folder: Path) -> float:
    data, output = folder / "samples.npy", folder / "model.tflite"
    np.save(data, case.samples[:FITTED])
    command = [QUANTIZE, str(case.model), "--data", str(data), "-o", str(output), *case.flags, *flags]
    subprocess.run(command, check=True, capture_output=True)
    interpreter = Interpreter(model_content=output.read_bytes())
    run = interpreter.get_signature_runner()
    logits = np.concatenate([next(iter(run(image=image[None]).values())) for image in case.samples[FITTED:]])
    return float(10 * np.log10(np.square(case.expected).sum() / np.square(logits - case.expected).sum()))


def main() -> None:
    rows = {"Min/max (`--effort fast`)": ["--effort", "fast"]}
    for count, method in enumerate(METHODS, 1):
        rows[f"`{method}`"] = [word for later in METHODS[count:] for word in ("--without", later)]
    rows["`--effort best`"] = ["--effort", "best"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cases = fashion() + resnet(folder)
        print(f"| | {' | '.join(case.title for case in cases)} |\n|{'---|' * (len(cases) + 1)}")
        for title, flags in rows.items():
            print(f"| {title} | {' | '.join(f'{sqnr(case, flags, folder):.1f}' for case in cases)} |", flush=True)


if __name__ == "__main__":
    main()
