"""Weights that training clustered to a few values stay so, since that is what makes them compress."""

import numpy as np
import pytest

from support import assert_matches, convert, onnx_graph, weights

CLUSTERS = 12


def clustered(*shape):
    return np.random.default_rng(shape).choice(weights(CLUSTERS, scale=0.2), shape)


def uneven(*shape):
    """Samples whose channels differ in size, which invites equalization."""
    return weights(40, 1, *shape) * np.exp(weights(shape[0], *[1] * (len(shape) - 1)) / 2)


def dense():
    body = "h = MatMul (x, a)  r = Relu (h)  g = Mul (r, gains)  y = MatMul (g, b)"
    constants = {"a": clustered(64, 48), "gains": weights(48) / 8 - 1, "b": clustered(48, 16)}
    return onnx_graph(body, constants, x=uneven(64))


def convolutions():
    body = "h = Conv (x, a)  n = BatchNormalization (h, gains, shifts, shifts, gains)  r = Relu (n)  y = Conv (r, b)"
    constants = {"a": clustered(16, 8, 3, 3), "b": clustered(8, 16, 3, 3)}
    return onnx_graph(body, constants | {"gains": np.exp(weights(16)), "shifts": weights(16) / 4}, x=uneven(8, 8, 8))


@pytest.mark.parametrize("scheme", ["int8", "dynamic"])
@pytest.mark.parametrize("build", [dense, convolutions])
def test_no_channel_gains_a_value(build, scheme):
    source = build()
    model = convert(source, "--scheme", scheme)
    layers = model.all("FULLY_CONNECTED") + model.all("CONV_2D")
    assert len(layers) == 2
    assert max(len(np.unique(channel)) for layer in layers for channel in layer.inputs[1].values) <= CLUSTERS
    assert_matches(model, source, 25)
