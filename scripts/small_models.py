"""Writes small models of every format into a folder, for `damage.py` and the fuzz targets to start from.

They have few weights and many kinds of op, so that most of their bytes are structure.
"""

import argparse
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

IMAGE = (1, 8, 8, 3)
PYTORCH_ARCHIVES = [Path(__file__).resolve().parents[1] / f"testdata/pytorch/{it}.pt2" for it in ("2.9", "2.16")]
ONNX_TEXT = """
<ir_version: 10, opset_import: ["" : 21, "local" : 1]>
model (float[1, 3, 8, 8] x) => (float[1, 4] y, float[1, 4, 8, 8] map)
<int64[8] margins = {0, 0, 1, 1, 0, 0, 1, 1}, float[4] scales = {1, 1, 2, 2}, int64[3] steps = {4, 1, -1},
 int64[2] row = {1, 4}, int64[1] zero = {0}, int64[1] two = {2}, int64[2] twice = {1, 2}, int64 trips = {3}> {
    padded = Pad (x, margins)
    convolved = Conv <strides = [2, 2], kernel_shape = [3, 3]> (padded, kernel, bias)
    normal = BatchNormalization (convolved, gain, bias, bias, gain)
    active = local.Swish (normal)
    mixed = Conv <group = 4, pads = [2, 2, 2, 2], dilations = [2, 2]> (active, depthwise)
    resized = Resize <mode = "linear"> (mixed, , scales)
    spread = ConvTranspose <strides = [2, 2]> (mixed, upward)
    map = Add (resized, spread)
    pooled = MaxPool <kernel_shape = [4, 4], strides = [4, 4]> (map)
    turned = Transpose <perm = [2, 3, 0, 1]> (pooled)
    sequence = Reshape (turned, steps)
    states, last = LSTM <hidden_size = 4> (sequence, gates, gates)
    state = Reshape (last, row)
    looped = Loop (trips, , state) <body = step (int64 i, bool go, float[1, 4] h) => (bool on, float[1, 4] next) {
        on = Identity (go)
        product = Gemm (h, matrix, bias)
        next = Tanh (product)
    }>
    half = Slice (looped, zero, two, trailing)
    tiled = Tile (half, twice)
    y = Softmax (tiled)
}
<domain: "local", opset_import: ["" : 21]>
Swish (x) => (y) { gate = Sigmoid (x)  y = Mul (x, gate) }
"""
ONNX_WEIGHTS = {
    "kernel": (4, 3, 3, 3),
    "bias": (4,),
    "depthwise": (4, 1, 3, 3),
    "upward": (4, 4, 2, 2),
    "gates": (1, 16, 4),
    "matrix": (4, 4),
}


def write_onnx(folder: Path) -> list[Path]:
    import onnx

    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(ONNX_TEXT)
    constants = {name: rng.normal(0, 0.4, shape).astype(np.float32) for name, shape in ONNX_WEIGHTS.items()}
    others: dict[str, np.ndarray] = {"gain": np.full(4, 0.5, np.float32), "trailing": np.array([-1], np.int64)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in (constants | others).items())
    whole, split = folder / "model.onnx", folder / "external/model.onnx"
    onnx.save(model, whole)
    split.parent.mkdir()
    onnx.save(model, split, save_as_external_data=True, location="weights.bin", size_threshold=128)
    return [whole, split]


def keras_model() -> Any:
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    image = keras.Input(IMAGE[1:], batch_size=1, name="x")
    stem = keras.Sequential([layers.ZeroPadding2D(1), layers.Conv2D(4, 3, 2), layers.BatchNormalization()])
    mixed = layers.DepthwiseConv2D(3, padding="same", activation="relu6")(stem(image))
    spread = layers.UpSampling2D(2, interpolation="bilinear")(mixed), layers.Conv2DTranspose(4, 2, 2)(mixed)
    large = layers.Add(name="map")(spread)
    sequence = layers.Reshape((2, 8))(layers.MaxPooling2D(4)(large))
    state = layers.GRU(4)(layers.LayerNormalization()(sequence))
    return keras.Model(image, [layers.Dense(4, "softmax", name="y")(state), large])


def write_keras(folder: Path) -> list[Path]:
    model, paths = keras_model(), [folder / "model.keras", folder / "model.h5"]
    with warnings.catch_warnings(action="ignore"):  # That `.h5` is a legacy format.
        for path in paths:
            model.save(path)
    return paths


def write_tensorflow(folder: Path) -> list[Path]:
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    rng = np.random.default_rng(0)
    module = tf.Module()
    shapes = (3, 3, 3, 4), (4,), (3, 3, 4, 1), (2, 2, 4, 4), (8, 8)
    module.weights = [tf.Variable(rng.normal(0, 0.4, shape).astype(np.float32)) for shape in shapes]
    kernel, bias, depthwise, upward, matrix = module.weights

    def network(x: Any, loops: bool) -> dict[str, Any]:
        x = tf.nn.conv2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), kernel, 2, "VALID")
        x = tf.nn.depthwise_conv2d(tf.nn.relu6(tf.nn.bias_add(x, bias)), depthwise, [1, 1, 1, 1], "SAME")
        large = tf.image.resize(x, (8, 8)) + tf.nn.conv2d_transpose(x, upward, (1, 8, 8, 4), 2)
        rows = tf.reshape(tf.transpose(tf.nn.max_pool2d(large, 4, 4, "VALID"), [0, 2, 1, 3]), [-1, 8])
        if loops:
            _, rows = tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.tanh(h @ matrix)), (0, rows))
        left, right = tf.split(tf.reduce_mean(rows @ matrix, 0, keepdims=True), 2, 1)
        return {"y": tf.nn.softmax(tf.concat([tf.tile(left[:, :2], [1, 2]), right], 1)), "map": large}

    def traced(loops: bool) -> Any:
        function = tf.function(lambda x: network(x, loops), autograph=False)
        return function.get_concrete_function(tf.TensorSpec(IMAGE, name="x"))

    saved, binary, text, lite = (folder / name for name in ("saved_model", "model.pb", "model.pbtxt", "model.tflite"))
    tf.saved_model.save(module, str(saved), traced(True), tf.saved_model.SaveOptions(save_debug_info=True))
    graph = convert_variables_to_constants_v2(traced(True), lower_control_flow=False).graph.as_graph_def()
    binary.write_bytes(graph.SerializeToString(deterministic=True))
    text.write_text(str(graph))
    lite.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([traced(False)], module).convert())
    return [binary, text, saved, lite]


def write_pytorch(folder: Path) -> list[Path]:
    """Uncompressed, as PyTorch saves it."""
    with zipfile.ZipFile(PYTORCH_ARCHIVES[-1]) as packed, zipfile.ZipFile(folder / "model.pt2", "w") as plain:
        for name in packed.namelist():
            plain.writestr(zipfile.ZipInfo(name), packed.read(name))
    return [folder / "model.pt2"]


def write_all(folder: Path) -> list[Path]:
    return [*write_tensorflow(folder), *write_keras(folder), *write_onnx(folder), *write_pytorch(folder)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    target = parser.parse_args().folder
    target.mkdir()
    write_all(target)
