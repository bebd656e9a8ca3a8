"""timm's trained ResNets from Hugging Face, rebuilt as Keras or ONNX models."""

from collections.abc import Callable
from itertools import count, takewhile
from typing import Any

import keras
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

Weights = dict[str, np.ndarray]
NORM_PARTS = ("weight", "bias", "running_mean", "running_var")


def download(depth: int) -> Weights:
    return load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))


def normalize(pixels: np.ndarray) -> np.ndarray:
    return (pixels - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]


def stages(weights: Weights, x: Any, layer: Callable, add: Callable, relu: Callable) -> Any:
    """The residual blocks, in any framework. `layer(x, conv, norm, stride)` is a convolution and its batch norm."""
    for stage in range(1, 5):
        blocks = (f"layer{stage}.{index}" for index in count())
        for index, block in enumerate(takewhile(lambda block: f"{block}.conv1.weight" in weights, blocks)):
            stride = 2 if stage > 1 and index == 0 else 1
            last = 3 if f"{block}.conv3.weight" in weights else 2
            y = x
            for n in range(1, last):
                y = relu(layer(y, f"{block}.conv{n}", f"{block}.bn{n}", stride if n == last - 1 else 1))
            if f"{block}.downsample.0.weight" in weights:
                x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = relu(add(layer(y, f"{block}.conv{last}", f"{block}.bn{last}", 1), x))
    return x


def as_keras(weights: Weights, size: int) -> keras.Model:
    layers = keras.layers

    def trained(layer: keras.Layer, x: Any, *values: np.ndarray) -> Any:
        y = layer(x)
        layer.set_weights(values)
        return y

    def layer(x: Any, conv: str, norm: str, stride: int) -> Any:
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        # With a stride, Keras's "same" pads one side more than the other, and PyTorch does not.
        if stride > 1 and len(kernel) > 1:
            x = layers.ZeroPadding2D(len(kernel) // 2)(x)
        padding = "valid" if stride > 1 else "same"
        x = trained(layers.Conv2D(kernel.shape[3], len(kernel), stride, padding, use_bias=False), x, kernel)
        return trained(layers.BatchNormalization(epsilon=1e-5), x, *(weights[f"{norm}.{part}"] for part in NORM_PARTS))

    def relu(x: Any) -> Any:
        return layers.ReLU()(x)

    image = keras.Input((size, size, 3), batch_size=1, name="image")
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(relu(layer(image, "conv1", "bn1", 2))))
    x = layers.GlobalAveragePooling2D()(stages(weights, x, layer, lambda *both: layers.Add()(both), relu))
    return keras.Model(image, trained(layers.Dense(1000), x, weights["fc.weight"].T, weights["fc.bias"]))


def as_onnx(weights: Weights, size: int) -> onnx.ModelProto:
    nodes: list[onnx.NodeProto] = []

    def node(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(onnx.helper.make_node(op, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def layer(x: str, conv: str, norm: str, stride: int) -> str:
        margin = weights[f"{conv}.weight"].shape[-1] // 2
        x = node("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[margin] * 4)
        return node("BatchNormalization", x, *(f"{norm}.{part}" for part in NORM_PARTS))

    x = node("Relu", layer("image", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = stages(weights, x, layer, lambda *both: node("Add", *both), lambda x: node("Relu", x))
    logits = node("Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)

    ports = [("image", [1, 3, size, size]), (logits, [1, 1000])]
    image, output = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in ports)
    constants = [onnx.numpy_helper.from_array(values, name) for name, values in weights.items() if values.ndim]
    graph = onnx.helper.make_graph(nodes, "resnet", [image], [output], constants)
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 18)])
