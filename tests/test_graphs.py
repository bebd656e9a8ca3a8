"""TensorFlow graphs that converters are known to get wrong or leave clumsy."""

import inspect
import itertools
import math
from pathlib import Path

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    INT8_DB,
    assert_matches,
    convert,
    frozen_graph,
    keras,
    refusal,
    saved_model,
    tf,
    weights,
)
from support.layers import Layer, build

CUBE = (1, 20, 20, 20)  # Equal sizes let a mix-up of axes through every shape check.


def converted(source, *flags):
    """The float model, once it and the int8 model have matched the source."""
    model = convert(source, "--scheme", "float32", *flags)
    assert_matches(model, source, FLOAT_DB)
    assert_matches(convert(source, *flags), source, INT8_DB)
    return model


def normalized(x):
    gamma, beta, mean, variance = weights(4, x.shape[-1])
    return tf.nn.batch_normalization(x, mean, np.exp(variance), beta, gamma, 1e-3)


def variables(layer):
    """TensorFlow does not find them in a Keras layer by itself."""
    return [variable.value for variable in layer.variables]


def channel_shuffle(x):
    return tf.reshape(tf.transpose(tf.reshape(x, (1, 20, 20, 4, 5)), (0, 1, 2, 4, 3)), CUBE)


AFTER_A_TRANSPOSE = {
    "reshape": lambda x: tf.reshape(x, (1, 400, 20)),
    "softmax": lambda x: tf.nn.softmax(x * 4, axis=1),
    "slice": lambda x: x[:, 2:9, :, 5:],
    "broadcast": lambda x: x * weights(20, 1) + weights(20),
    "mean": lambda x: tf.reduce_max(x, 1) * tf.reduce_mean(x + weights(20, 20), 2),
    "shuffle": channel_shuffle,
}


@pytest.mark.parametrize("name", AFTER_A_TRANSPOSE)
def test_axes_of_equal_size_are_not_mixed_up(name):
    def network(x):
        features = tf.nn.conv2d(tf.transpose(x, (0, 2, 3, 1)), weights(1, 1, 20, 20, scale=0.2), 1, "VALID")
        return AFTER_A_TRANSPOSE[name](tf.transpose(features, (0, 3, 1, 2)))

    converted(frozen_graph(network, x=CUBE))


def through_space_to_batch(x, convolution, padding):
    return tf.nn.with_space_to_batch(x, [2] * (len(x.shape) - 2), padding, convolution, filter_shape=[3] * len(x.shape))


DILATED = {
    "CONV_2D": lambda x, _, padding: tf.nn.conv2d(x, weights(3, 3, 4, 5), 1, padding),
    "DEPTHWISE_CONV_2D": lambda x, _, padding: tf.nn.depthwise_conv2d(x, weights(3, 3, 4, 2), [1] * 4, padding),
}


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("op", DILATED)
def test_space_to_batch_becomes_one_dilated_convolution(op, padding):
    source = frozen_graph(
        lambda x: tf.nn.relu(normalized(through_space_to_batch(x, DILATED[op], padding))), x=(None, 9, 11, 4)
    )
    assert b"SpaceToBatchND" in source.path.read_bytes()
    model = converted(source)
    assert model.ops == [op]
    fused = model.only(op)
    assert (fused.options.dilationHFactor, fused.options.dilationWFactor) == (2, 2)
    assert (fused.padding, fused.activation) == (padding, "RELU")


def test_a_causal_dilated_convolution_is_one_convolution():
    def network(x):
        past = tf.pad(x, [(0, 0), (4, 0), (0, 0)])
        y = through_space_to_batch(past, lambda x, _, pad: tf.nn.conv1d(x, weights(3, 4, 5), 1, pad), "VALID")
        return tf.nn.relu(normalized(y))

    model = converted(frozen_graph(network, x=(None, 11, 4)))
    assert [op for op in model.ops if op != "RESHAPE"] == ["PAD", "CONV_2D"]
    fused = model.only("CONV_2D")
    assert (fused.options.dilationHFactor * fused.options.dilationWFactor, fused.activation) == (2, "RELU")


def test_shape_arithmetic_on_an_unknown_batch_folds_away():
    layers = keras.layers
    network = keras.Sequential(
        [keras.Input((24,)), layers.Reshape((3, 2, 4)), layers.UpSampling2D(), layers.Conv2DTranspose(3, 3, 2, "same")]
    )
    network.set_weights([weights(*variable.shape) for variable in network.weights])
    model = converted(saved_model(lambda x: network(x), variables(network), x=(None, 24)))
    assert not {"SHAPE", "PACK", "STRIDED_SLICE"} & set(model.ops)


@pytest.mark.parametrize(
    ("size", "stride", "pads", "is_same"),
    [
        (7, 1, (1, 1), True),
        (8, 1, (1, 1), True),
        (7, 2, (1, 1), True),
        (8, 2, (1, 1), False),
        (8, 2, (0, 1), True),
        (7, 2, (0, 2), False),
        (8, 1, (0, 1), False),
    ],
)
def test_padding_becomes_same_only_where_that_is_equivalent(size, stride, pads, is_same):
    def network(x):
        return tf.nn.conv2d(tf.pad(x, [(0, 0), pads, pads, (0, 0)]), weights(3, 3, 2, 4), stride, "VALID")

    model = converted(frozen_graph(network, x=(1, size, size, 2)))
    assert model.ops == (["CONV_2D"] if is_same else ["PAD", "CONV_2D"])


def ramp(height, width):
    return np.arange(-9, height * width - 9, dtype=np.float32).reshape(1, 1, height, width, 1)


@pytest.mark.parametrize("padding", ["SAME", "VALID", "zeros"])
@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 1), (3, 2)])
@pytest.mark.parametrize("pool", ["avg_pool2d", "max_pool2d"])
def test_pools_keep_their_edge_values(pool, size, stride, padding):
    """Explicit zeros count in an average and can win a maximum. SAME padding does neither."""

    def network(x):
        if padding == "zeros":
            return getattr(tf.nn, pool)(tf.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), size, stride, "VALID")
        return getattr(tf.nn, pool)(x, size, stride, padding)

    converted(frozen_graph(network, x=ramp(5, 6)))


@pytest.mark.parametrize("output_padding", [0, 1])
@pytest.mark.parametrize("stride", [2, 3])
@pytest.mark.parametrize("kernel", [3, 4])
@pytest.mark.parametrize("padding", [0, 1])
def test_transposed_convolutions_keep_their_geometry(padding, kernel, stride, output_padding):
    sizes = [(size - 1) * stride + kernel - 2 * padding + output_padding for size in (4, 5)]
    pads = [(0, 0), (1, 1), (1, 1), (0, 0)] if padding else "VALID"

    def network(x):
        y = tf.nn.conv2d_transpose(x, weights(kernel, kernel, 3, 2), (1, *sizes, 3), stride, pads)
        return tf.nn.bias_add(y, weights(3))

    converted(frozen_graph(network, x=(1, 4, 5, 2)))


def test_groups_stay_one_convolution():
    model = converted(frozen_graph(lambda x: tf.nn.conv2d(x, weights(3, 3, 4, 6), 1, "SAME"), x=(1, 5, 5, 8)))
    assert model.ops == ["CONV_2D"]


@pytest.mark.parametrize("mode", ["asymmetric", "align_corners", "half_pixel_centers"])
@pytest.mark.parametrize(("before", "after"), [(3, 7), (7, 3), (4, 1)])
@pytest.mark.parametrize("op", ["ResizeBilinear", "ResizeNearestNeighbor"])
def test_resizes_sample_the_same_points(op, before, after, mode):
    options = {} if mode == "asymmetric" else {mode: True}
    resize = getattr(tf.raw_ops, op)
    converted(frozen_graph(lambda x: resize(images=x, size=(after, after), **options), x=ramp(before, before)))


SPELLED_OUT = {
    "gelu-erf": ("GELU", lambda x: 0.5 * x * (1 + tf.math.erf(x / math.sqrt(2)))),
    "gelu-tanh": ("GELU", lambda x: 0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    "gelu-library": ("GELU", lambda x: tf.nn.gelu(x)),
    "gelu-library-tanh": ("GELU", lambda x: tf.nn.gelu(x, approximate=True)),
    "hard-swish-clip": ("HARD_SWISH", lambda x: x * tf.clip_by_value(x + 3, 0, 6) / 6),
    "hard-swish-relu6": ("HARD_SWISH", lambda x: x * (tf.nn.relu6(x + 3) * (1 / 6))),
    "prelu-abs": ("PRELU", lambda x: tf.nn.relu(x) + weights(4) * (x - tf.abs(x)) * 0.5),
    "prelu-relu": ("PRELU", lambda x: tf.nn.relu(x) + -weights(4) * tf.nn.relu(-x)),
}


@pytest.mark.parametrize("name", SPELLED_OUT)
def test_spelled_out_activations_become_the_builtin(name):
    op, activation = SPELLED_OUT[name]
    assert converted(frozen_graph(activation, x=weights(8, 1, 5, 5, 4, scale=2))).ops == [op]


def test_adding_zeros_that_broadcast_is_kept():
    assert converted(frozen_graph(lambda x: x + np.zeros((2, 2), np.float32), x=(1, 2))).ops == ["ADD"]


def test_neutral_arithmetic_goes():
    zeros, ones = np.zeros((2, 2), np.float32), np.ones((2, 2), np.float32)
    assert converted(frozen_graph(lambda x: (tf.tanh(x) + zeros - zeros) * ones / ones, x=(2, 2))).ops == ["TANH"]


def test_a_constant_tiled_to_a_gigabyte_is_not_folded(tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (1, 1), "x")
        tf.add(x, tf.tile(weights(4, 4), (4096, 4096)), "y")
    path = tmp_path / "tiled.pb"
    path.write_bytes(graph.as_graph_def().SerializeToString())
    model = convert(path, "--scheme", "float32")
    assert model.ops == ["TILE", "ADD"]
    assert len(model.bytes) < 4096


@pytest.mark.parametrize(("cell", "states"), [("GRU", ["h"]), ("LSTM", ["h", "c"])])
def test_a_recurrent_layer_is_integer_and_can_be_fed_its_own_state(cell, states):
    layer = getattr(keras.layers, cell)(4, return_state=True)
    layer.build((1, 3, 5))
    layer.set_weights([weights(*variable.shape, scale=0.5) for variable in layer.weights])

    def network(x, **initial):
        _, *final = layer(x, initial_state=[initial[state] for state in states])
        return {f"next_{state}": value for state, value in zip(states, final, strict=True)}

    source = saved_model(network, variables(layer), x=(1, 3, 5), **dict.fromkeys(states, (1, 4)))
    assert_matches(convert(source, "--scheme", "float32"), source, FLOAT_DB)
    model = convert(source, "--io", "int8")
    assert [op for graph in model.subgraphs for op in graph.float_ops] == []
    kernels = {op.inputs[1].buffer for graph in model.subgraphs for op in graph.all("FULLY_CONNECTED")}
    assert sum(len(model.buffers[buffer]) for buffer in kernels) == sum(math.prod(w.shape) for w in layer.weights[:2])
    for state in states:
        before, after = model.inputs[state], model.outputs[f"next_{state}"]
        assert (before.scales, before.zero_points) == (after.scales, after.zero_points)
    assert_matches(model, source, 25)  # Three steps of about eight int8 ops each.


def test_every_format_gives_the_same_graph():
    layer = Layer("conv", "relu", bias=True, batch_norm=True, padding="same", stride=2)
    formats = ("h5", "keras", "savedmodel", "frozen")
    models = [convert(build(layer, source_format), "--scheme", "float32") for source_format in formats]
    for one, other in itertools.pairwise(models):
        assert one.ops == other.ops == ["CONV_2D"]
        assert vars(one.operators[0].options) == vars(other.operators[0].options)
        for ours, theirs in zip(one.operators[0].inputs[1:], other.operators[0].inputs[1:], strict=True):
            np.testing.assert_allclose(ours.values, theirs.values, rtol=1e-6)


def test_unsupported_ops_are_reported_together_with_their_lines():
    lines = []

    def network(x):
        x, line = tf.math.digamma(x + 2), inspect.currentframe().f_lineno
        lines.append(line)
        for seed in range(5):
            x = tf.tanh(tf.matmul(x, weights(4, 4, seed=seed)))
        x, line = tf.linalg.inv(x), inspect.currentframe().f_lineno
        lines.append(line)
        return x

    message = refusal(saved_model(network, x=(4, 4)))
    assert "Digamma" in message and "MatrixInverse" in message
    for line in lines:
        assert f"{Path(__file__).name}:{line}" in message
