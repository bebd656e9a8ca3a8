"""The judges themselves: a harness that cannot fail would pass any model."""

import os

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    LITERT,
    MICRO,
    RuntimeCrash,
    Tflite,
    assert_close,
    assert_matches,
    float_tflite,
    frozen_graph,
    keras,
    keras_source,
    onnx_graph,
    saved_model,
    sqnr,
    tf,
    undelegated_ops,
    weights,
)
from support.runtimes import in_child

KERNEL = weights(4, 3)


def dense(x):
    return tf.nn.relu(tf.matmul(x, KERNEL))


def test_every_builder_and_runtime_agrees_on_a_dense_layer():
    x = keras.Input((4,), name="x")
    layer = keras.layers.Dense(3, "relu", use_bias=False, name="y")
    network = keras.Model(x, layer(x))
    layer.set_weights([KERNEL])
    model = Tflite(float_tflite(dense, x=(1, 4)).path)
    assert model.ops == model.float_ops == ["FULLY_CONNECTED"]
    assert model.only("FULLY_CONNECTED").activation == "RELU"
    for source in (
        frozen_graph(dense, x=(None, 4)),
        saved_model(dense, x=(None, 4)),
        keras_source(network),
        onnx_graph("t = MatMul (x, w)  y = Relu (t)", {"w": KERNEL}, x=(1, 4)),
    ):
        assert_matches(model, source, FLOAT_DB, (*LITERT, MICRO))


def test_ops_that_xnnpack_leaves_are_listed():
    source = float_tflite(lambda x: tf.tanh(tf.cumsum(dense(x), axis=1)), x=(1, 4))
    assert undelegated_ops(Tflite(source.path)) == ["CUMSUM"]


def test_a_tenth_of_the_signal_in_noise_is_20_db():
    assert sqnr([10.0, -10.0], [11.0, -9.0]) == pytest.approx(20)


@pytest.mark.parametrize("actual", [[1.0, 2.1], [1.0, np.nan], [1.0, np.inf], [[1.0, 2.0]]])
def test_wrong_outputs_fail(actual):
    with pytest.raises(AssertionError):
        assert_close({"y": np.array(actual)}, {"y": np.array([1.0, 2.0])}, FLOAT_DB)


def test_a_child_that_dies_is_reported_and_replaced():
    with pytest.raises(RuntimeCrash):
        in_child("doomed", os._exit, 1)
    assert in_child("doomed", abs, -1) == 1
