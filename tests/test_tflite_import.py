"""`.tflite` sources, as TensorFlow's converter and other tools write them. LiteRT gives the expected values."""

import functools
import struct
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from support import (
    BUILTIN,
    FLOAT_DB,
    LITERT,
    REFERENCE,
    XNNPACK,
    Source,
    Tflite,
    assert_close,
    assert_matches,
    convert,
    float_tflite,
    quantize,
    random_samples,
    refusal,
    run,
    scratch,
    tf,
    weights,
)

IMAGE = (1, 6, 8, 4)
FLOAT32 = ("--scheme", "float32")


def layers(x):
    tall = tf.nn.conv2d_transpose(x, weights(3, 2, 5, 4), (1, 11, 8, 5), (2, 1), "SAME")
    return {
        "conv": tf.nn.relu6(tf.nn.conv2d(x, weights(3, 2, 4, 5), (2, 1), "SAME") + weights(5)),
        "dilated": tf.nn.conv2d(x, weights(2, 3, 4, 5), 1, "VALID", dilations=(2, 1)),
        "split_by_channel": tf.nn.depthwise_conv2d(x, weights(3, 2, 4, 2), (1, 2, 2, 1), "SAME"),
        "tall": tf.nn.relu(tall + weights(5)),
        "dense": tf.reshape(x, (6, 32)) @ weights(32, 3),
        "products": tf.matmul(x, x + 1, transpose_a=True),
        "largest": tf.nn.max_pool2d(x, (3, 2), (2, 1), "SAME"),
        "average": tf.nn.avg_pool2d(x, (2, 3), (1, 2), "VALID"),
        "local": tf.nn.local_response_normalization(x, 1, 1.5, 0.25, 0.75),
        "smooth": tf.compat.v1.image.resize_bilinear(x, (7, 13), align_corners=True),
        "blocky": tf.image.resize(x, (9, 5), "nearest"),
    }


def arithmetic(x):
    y = x[:, :1, :, ::-1] + 2
    unary = [tf.abs, tf.negative, tf.sign, tf.square, tf.exp, tf.sin, tf.cos, tf.floor, tf.math.ceil, tf.round]
    unary += [tf.sigmoid, tf.tanh, tf.nn.elu, tf.nn.gelu, tf.nn.leaky_relu, tf.nn.softmax, tf.nn.log_softmax]
    binary = [tf.subtract, tf.multiply, tf.divide, tf.maximum, tf.minimum, tf.math.squared_difference, tf.atan2]
    binary += [tf.math.floordiv, tf.math.floormod, tf.less, tf.less_equal, tf.greater, tf.equal, tf.not_equal]
    results = [op(3 * x) for op in unary] + [op(3 * x, tf.broadcast_to(y, IMAGE)) for op in binary]
    results += [op(y) for op in (tf.sqrt, tf.math.rsqrt, tf.math.log)] + [y**x, tf.add_n([x, x * x, tf.exp(x)])]
    results += [op(x, (1, -1)) for op in (tf.reduce_mean, tf.reduce_sum, tf.reduce_max, tf.reduce_min, tf.reduce_prod)]
    results += [tf.reduce_any(x > 0.5, 3), tf.reduce_all(x > -0.5, 3, keepdims=True), (x > 0) & ~(y > 2) | (x < -0.9)]
    results += [tf.argmax(x, 1), tf.argmin(x, -1, tf.int32), tf.cumsum(x, 2, exclusive=True, reverse=True)]
    results += [
        tf.nn.l2_normalize(x, -1),
        tf.clip_by_value(2 * x, 0, 1),
        tf.cast(9 * x, tf.int32),
        *tf.math.top_k(x, 2),
    ]
    return {f"y{index}": result for index, result in enumerate(results)}


def movement(x):
    at = tf.argmax(x[0, :2], -1, tf.int32)
    results = [tf.transpose(x, (3, 0, 2, 1)), tf.squeeze(x), x[..., 1, tf.newaxis, ::-2], x[0, 1:5:2, -3:]]
    results += [tf.slice(x, (0, 1, 2, 0), (1, -1, 3, 2)), tf.reverse(x, [2]), tf.tile(x, (2, 1, 1, 3))]
    results += [tf.concat([x, -x], -2), tf.stack([x, -x], 2), *tf.unstack(x, axis=3), *tf.split(x, 2, 1)]
    results += [*tf.split(x, [1, -1, 2], 2), tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]], constant_values=1.5)]
    results += [tf.pad(x, [[0, 0], [1, 2], [2, 0], [0, 0]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")]
    results += [tf.gather(x, at, axis=2), tf.gather(x[0, :2], at, batch_dims=1), tf.gather_nd(x[0], at[:, :2])]
    results += [tf.one_hot(at, 4, 2.0, -1.0, axis=1), tf.scatter_nd(at[:, :1], x[0, :2], (5, 8, 4))]
    results += [tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(x, 2), tf.where(x > 0, x, x[..., :1])]
    results += [tf.compat.v1.where(x[0, :, 0, 0] > 0, x[0], -x[0])]
    batched = tf.space_to_batch(x, (2, 3), [[0, 0], [1, 0]])
    results += [batched, tf.batch_to_space(batched, (3, 2), [[1, 0], [0, 2]])]
    return {f"y{index}": result for index, result in enumerate(results)}


def shape_arithmetic(x):
    batch, height = tf.shape(x)[0], tf.shape(x)[1]
    ramp = tf.cast(tf.range(batch + 3), tf.float32) + tf.fill([batch, 1], 2.0)
    return tf.reshape(x + tf.zeros_like(x), [batch, height, -1, 4]) * ramp


@pytest.mark.parametrize("build", [layers, arithmetic, movement])
def test_builtins_keep_their_values(build):
    source = float_tflite(build, x=IMAGE)
    model = convert(source, *FLOAT32, data=None)
    # LiteRT's kernel sets differ among themselves on local response normalization.
    for kernels in LITERT:
        assert_close(run(model, source.samples, kernels), run(source.path, source.samples, kernels), FLOAT_DB)


def test_shape_arithmetic_of_an_open_batch_folds():
    source = float_tflite(shape_arithmetic, x=(None, *IMAGE[1:]))
    assert "SHAPE" in Tflite(source.path).ops
    model = convert(source, *FLOAT32)
    assert set(model.ops) <= {"MUL", "ADD"}
    assert_matches(model, source, FLOAT_DB)


def save(content):
    path = scratch("model.tflite")
    path.write_bytes(content)
    return path


def pack(raw):
    builder = flatbuffers.Builder()
    builder.Finish(raw.Pack(builder), b"TFL3")
    return bytes(builder.Output())


SAMPLES = random_samples({"serving_default_image:0": IMAGE})
PRUNED = weights(32, 96, scale=0.1) * (weights(32, 24) > 1).repeat(4, 1)


def network(image):
    x = tf.nn.relu(tf.nn.conv2d(image, weights(3, 3, 4, 32), 2, "SAME", name="conv") + weights(32))
    x = tf.nn.depthwise_conv2d(x, weights(3, 3, 32, 1), (1, 1, 1, 1), "SAME")
    return {"scores": tf.matmul(tf.reshape(x, (-1, 96)), PRUNED, transpose_b=True)}


@functools.cache
def exported():
    path, module = scratch("saved_model"), tf.Module()
    function = tf.function(network, autograph=False).get_concrete_function(tf.TensorSpec((None, *IMAGE[1:])))
    tf.saved_model.save(module, str(path), function, tf.saved_model.SaveOptions(save_debug_info=True))
    return str(path)


@functools.cache
def by_tensorflow(form="float32"):
    converter = tf.lite.TFLiteConverter.from_saved_model(exported())
    converter.serialize_debug_metadata = True
    converter._experimental_use_buffer_offset = form == "offsets"
    if form not in ("float32", "offsets"):
        converter.optimizations = [
            tf.lite.Optimize.EXPERIMENTAL_SPARSITY if form == "sparse" else tf.lite.Optimize.DEFAULT
        ]
    if form == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if form in ("int8", "int16x8"):
        converter.representative_dataset = lambda: ([sample] for sample in SAMPLES["serving_default_image:0"])
    if form == "int16x8":
        converter.target_spec.supported_ops = [
            tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        ]
    path = save(converter.convert())
    return Source(path, SAMPLES, run(path, SAMPLES, REFERENCE))


@pytest.mark.parametrize("form", ["float32", "float16", "offsets", "sparse"])
def test_weights_are_read_however_they_are_stored(form):
    source = by_tensorflow(form)
    stored = Tflite(source.path)
    marks = {"float16": "DEQUANTIZE" in stored.ops, "sparse": any(t.sparsity for t in stored.raw.subgraphs[0].tensors)}
    assert (marks | {"offsets": any(buffer.offset for buffer in stored.raw.buffers), "float32": True})[form]
    model = convert(source, *FLOAT32)
    assert model.ops == ["CONV_2D", "DEPTHWISE_CONV_2D", "RESHAPE", "FULLY_CONNECTED"]
    assert [list(names) for names in model.signature] == [["image"], ["scores"]]
    assert_matches(model, source, FLOAT_DB)


@pytest.mark.parametrize(("form", "min_db"), [("int8", np.inf), ("int16x8", np.inf), ("dynamic", 35)])
def test_another_converters_quantized_model_runs_but_is_not_converted(form, min_db):
    source, results = by_tensorflow(form), scratch("results.npz")
    quantize("run", source.path, "--data", source.data, "-o", results)
    assert_close(dict(np.load(results)), source.expected, min_db)
    assert "already quantized" in refusal(source)


def test_tensorflows_debug_metadata_gives_the_users_lines():
    model = convert(by_tensorflow(), *FLOAT32)
    assert model.only("CONV_2D").outputs[0].name.split(";").count("conv") == 1
    name = Path(__file__).name
    assert name.encode() in model.metadata["debug_metadata"]
    line = network.__code__.co_firstlineno + 1
    assert f"{name}:{line} " in refusal(model.path, *FLOAT32, "--runtime-version", "1.4")


def test_input_gives_a_new_shape_by_its_signature_name():
    model = convert(by_tensorflow(), *FLOAT32, "--input", "image=2,6,8,4", data=None)
    pairs = {name: samples.reshape(-1, 2, *IMAGE[1:]) for name, samples in SAMPLES.items()}
    expected = {name: values.reshape(4, -1, 32) for name, values in by_tensorflow().expected.items()}
    assert_close(run(model, pairs), expected, FLOAT_DB)


def test_a_model_cut_in_two_gives_the_same_results():
    source = by_tensorflow()
    middle = Tflite(source.path).only("CONV_2D").outputs[0].name
    head, tail = (convert(source, *FLOAT32, option, middle, data=None) for option in ("--output", "--input"))
    assert (head.ops, list(tail.inputs)) == (["CONV_2D"], [middle])
    assert_close(run(tail, run(head, SAMPLES)), source.expected, FLOAT_DB)
    assert "did you mean scores?" in refusal(source, "--output", "score")


def test_codes_from_before_the_builtin_field_are_read():
    source = by_tensorflow()
    raw = Tflite(source.path).raw
    for code in raw.operatorCodes:
        code.builtinCode = 0
    assert_matches(convert(save(pack(raw)), *FLOAT32), source, FLOAT_DB)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_mediapipes_transposed_convolution_becomes_the_builtin(padding):
    size = (1, 12, 8, 5) if padding == "SAME" else (1, 13, 9, 5)
    source = float_tflite(
        lambda x: tf.nn.conv2d_transpose(x, weights(3, 2, 5, 4), size, (2, 1), padding) + weights(5), x=IMAGE
    )
    raw = Tflite(source.path).raw
    (operator,), (code,) = raw.subgraphs[0].operators, raw.operatorCodes
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    code.customCode, code.version = "Convolution2DTransposeBias", 1
    operator.inputs, operator.builtinOptions, operator.builtinOptionsType = operator.inputs[[2, 1, 3]], None, 0
    operator.customOptions = list(struct.pack("<3i", 1 if padding == "SAME" else 2, 1, 2))
    path = save(pack(raw))
    assert_close(run(path, source.samples, XNNPACK), source.expected, FLOAT_DB)
    model = convert(path, *FLOAT32)
    assert model.ops == ["TRANSPOSE_CONV"]
    assert_matches(model, source, FLOAT_DB)


def test_the_fused_lstm_keeps_its_cell_clip():
    import tf_keras

    # Open gates make the cell's state grow past the converter's clip of 10, and then come back.
    bias = tf_keras.initializers.Constant([9] * 6 + [0] * 3 + [9] * 3)
    x = tf_keras.Input((30, 2), batch_size=1)
    layer = tf_keras.layers.LSTM(3, return_sequences=True, unit_forget_bias=False, bias_initializer=bias)
    network = tf_keras.Model(x, layer(x))
    layer.set_weights(
        [
            np.tile([0] * 6 + [3] * 3 + [0] * 3, (2, 1)) + weights(2, 12, scale=0.1),
            weights(3, 12, scale=0.1),
            layer.get_weights()[2],
        ]
    )
    stored = Tflite(save(tf.lite.TFLiteConverter.from_keras_model(network).convert()))
    assert stored.only("UNIDIRECTIONAL_SEQUENCE_LSTM").options.cellClip == 10
    samples = dict.fromkeys(stored.inputs, np.repeat(np.float32([1, -1]), 30).reshape(1, 1, 30, 2))
    model = convert(stored.path, *FLOAT32)
    assert_close(run(model, samples), run(stored, samples, BUILTIN), FLOAT_DB)


def test_every_operator_that_we_lack_is_reported_at_once():
    source = float_tflite(
        lambda x: tf.cast(tf.where(tf.linalg.diag(tf.tanh(x)) > 0), tf.float32), x=np.ones((1, 3), np.float32)
    )
    message = refusal(source.path, *FLOAT32)
    assert "2 operators are not supported" in message
    assert all(name in message for name in ("MATRIX_DIAG", "WHERE"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda graph: setattr(graph.operators[0], "inputs", [0, 99, -1]), "no tensor 99"),
        (lambda graph: setattr(graph, "outputs", [-2]), "no tensor -2"),
        (
            lambda graph: setattr(graph.operators[0], "inputs", [graph.outputs[0], 1, 2]),
            "before any operator computes it",
        ),
        (
            lambda graph: setattr(graph.tensors[graph.operators[0].inputs[1]], "shape", [99, 3, 3, 4]),
            "needs 14256 bytes",
        ),
        (
            lambda graph: setattr(graph.tensors[graph.inputs[0]], "shape", [1 << 30] * 4),
            "more than 2147483647 elements",
        ),
    ],
)
def test_damage_is_named(damage, cause):
    raw = Tflite(by_tensorflow().path).raw
    damage(raw.subgraphs[0])
    assert cause in refusal(save(pack(raw)), *FLOAT32)
