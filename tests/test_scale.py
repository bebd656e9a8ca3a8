"""Graphs that are deep or wide, and weights that are handled in pieces. The benchmark has their time and memory."""

import numpy as np
import pytest

from support import FLOAT_DB, INT8_DB, REFERENCE, assert_matches, convert, frozen_graph, onnx_graph, tf, weights

DEPTH = 3000


@pytest.fixture(scope="module")
def onnx_chain():
    steps = "\n".join(f"s{i} = Tanh (t{i})  m{i} = Mul (s{i}, k)  t{i + 1} = Add (t{i}, m{i})" for i in range(DEPTH))
    body = f"t0 = Identity (x)  {steps}  y = Identity (t{DEPTH})"
    return onnx_graph(body, {"k": weights(4, scale=1 / DEPTH)}, x=(1, 4))


def test_a_deep_onnx_chain_converts_and_so_does_the_result(onnx_chain):
    model = convert(onnx_chain, "--scheme", "float32")
    assert len(model.ops) == 3 * DEPTH
    assert_matches(model, onnx_chain, FLOAT_DB, [REFERENCE])
    assert_matches(convert(model.path, "--scheme", "float32"), onnx_chain, FLOAT_DB, [REFERENCE])


def test_a_deep_frozen_graph_converts():
    def chain(x):
        for _ in range(DEPTH):
            x = tf.raw_ops.AddV2(x=tf.raw_ops.Tanh(x=x), y=x)
        return x

    source = frozen_graph(chain, x=(1, 4))
    assert_matches(convert(source, "--scheme", "float32"), source, FLOAT_DB, [REFERENCE])


def test_a_value_with_many_readers_and_many_outputs_quantizes():
    count = 300
    body = "\n".join(f"p{i} = MatMul (x, w{i})  y{i} = Identity (p{i})" for i in range(count))
    constants = {f"w{i}": weights(8, 8, seed=i % 200) for i in range(count)}
    source = onnx_graph(body, constants, [f"y{i}" for i in range(count)], x=(1, 8))
    assert_matches(convert(source), source, INT8_DB, [REFERENCE])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_weights_that_are_converted_transposed_and_scaled_in_pieces_keep_their_places(dtype):
    constants = {
        "before": np.exp(weights(301, scale=0.2)),
        "w1": weights(301, 523),
        "after": weights(523),
        "w2": weights(523, 411),
    }
    source = onnx_graph(
        f"""c = Cast <to = {1 if dtype is np.float32 else 11}> (x)  a = Mul (c, before)  b = MatMul (a, w1)
        d = Mul (b, after)  e = Gemm (d, w2)  y = Cast <to = 1> (e)""",
        {name: values.astype(dtype) for name, values in constants.items()},
        x=(2, 301),
    )
    model = convert(source, "--scheme", "float32")
    assert model.ops == ["FULLY_CONNECTED"] * 2
    assert_matches(model, source, FLOAT_DB)
