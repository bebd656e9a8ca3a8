"""A model for TFLite Micro holds no form that a vendor's kernels get wrong, and keeps its accuracy without them."""

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    INT8_DB,
    MICRO,
    assert_close,
    assert_matches,
    convert,
    frozen_graph,
    onnx_graph,
    refusal,
    run,
    tf,
    weights,
)

ON_MICRO = "--target", "micro", "--effort", "fast"


@pytest.mark.parametrize("shape", [(1, 16), (2, 5, 16)])
@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
def test_dense_layers_keep_their_scales_as_convolutions(scheme, shape):
    # With one scale for all, the faint channels of the first layer would round to zero.
    gains = np.logspace(-3, 0, 8, dtype=np.float32)
    constants = {"w": weights(16, 8) * gains, "v": weights(8, 4)}
    source = onnx_graph("faint = MatMul (x, w)  t = Relu (faint)  y = MatMul (t, v)", constants, x=shape)
    model = convert(source, *ON_MICRO, "--scheme", scheme)
    assert model.ops == ["QUANTIZE", "RESHAPE", "CONV_2D", "CONV_2D", "RESHAPE", "DEQUANTIZE"]
    assert [op.inputs[1].scales.size for op in model.operators if op.name == "CONV_2D"] == [8, 4]
    assert_matches(model, source, INT8_DB, [MICRO])


def test_a_dense_layer_with_one_scale_stays_one():
    source = onnx_graph("y = MatMul (x, w)", {"w": weights(16, 8)}, x=(1, 16))
    assert "FULLY_CONNECTED" in convert(source, *ON_MICRO, "--per-tensor").ops


@pytest.mark.parametrize(("channels", "expected"), [(3, "int8"), (4, "int4")])
def test_a_depthwise_layer_that_multiplies_an_odd_depth_has_8_bits(channels, expected):
    source = frozen_graph(
        lambda x: tf.nn.depthwise_conv2d(x, weights(3, 3, channels, 2), (1, 1, 1, 1), "SAME"), x=(1, 8, 8, channels)
    )
    assert convert(source, *ON_MICRO, "--weight-bits", 4).only("DEPTHWISE_CONV_2D").inputs[1].type == expected


def transposed(x, kernel, stride):
    size = np.multiply(x.shape[1:3], stride)
    return tf.nn.conv2d_transpose(x, weights(*kernel, 4, x.shape[3], scale=0.3), (1, *size, 4), stride, "SAME")


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize("activation", [tf.nn.relu, tf.nn.relu6, lambda x: tf.clip_by_value(x, -1, 1)])
def test_a_transposed_convolution_leaves_its_activation_to_another_op(activation, scheme):
    source = frozen_graph(lambda x: activation(transposed(x, (2, 2), (2, 2))), x=(1, 6, 6, 4))
    model = convert(source, *ON_MICRO, "--scheme", scheme)
    assert model.only("TRANSPOSE_CONV").options.fusedActivationFunction == 0
    assert_matches(model, source, INT8_DB, [MICRO])


@pytest.mark.parametrize(
    ("height", "kernel", "stride"), [(5, (3, 1), (1, 3)), (1, (1, 2), (1, 3)), (5, (1, 1), (3, 3)), (1, (5, 3), (1, 1))]
)
def test_a_transposed_convolution_that_overruns_cmsis_becomes_a_convolution(height, kernel, stride):
    source = frozen_graph(lambda x: transposed(x, kernel, stride), x=(1, height, 6, 4))
    model = convert(source, *ON_MICRO)
    assert "TRANSPOSE_CONV" not in model.ops
    assert_matches(model, source, INT8_DB, [MICRO])


def test_no_transpose_or_product_has_five_axes():
    def build(x):
        return {"moved": tf.transpose(x, (0, 2, 1, 4, 3)), "product": x @ weights(2, 3, 4, 6, 3)}

    source = frozen_graph(build, x=(2, 3, 4, 5, 6))
    model = convert(source, *ON_MICRO)
    assert max(len(op.inputs[0].shape) for op in model.operators if op.name in ("TRANSPOSE", "BATCH_MATMUL")) == 4
    assert_matches(model, source, INT8_DB, [MICRO])


def test_an_arg_max_that_keeps_its_axis_is_int32():
    source = onnx_graph("y = ArgMax <axis = 1> (x)", x=(1, 10))
    model = convert(source, "--target", "micro", "--scheme", "float32")
    assert model.outputs["y"].type == "int32"
    assert_matches(model, source, FLOAT_DB, [MICRO])


@pytest.mark.parametrize(("scheme", "min_db"), [("int8", INT8_DB), ("int16x8", INT8_DB), ("float32", FLOAT_DB)])
def test_an_input_of_bytes_takes_them_as_they_are(scheme, min_db):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 1, 3, 6, 6), np.uint8)
    body = "real = Cast <to = 1> (x)  scaled = Mul (real, gain)  y = Conv (scaled, w)"
    source = onnx_graph(body, {"gain": np.float32(1 / 255), "w": weights(4, 3, 3, 3)}, x=pixels)
    model = convert(source, *ON_MICRO, "--scheme", scheme)
    assert model.inputs["x"].type == "uint8" and (scheme != "int8" or model.ops.count("DEQUANTIZE") == 1)
    assert_close(run(model, source.samples, MICRO), source.expected, min_db)


def test_a_float_result_reaches_a_uint8_output():
    source = onnx_graph("y = Sin (x)", x=(1, 16))
    assert_matches(convert(source, *ON_MICRO, "--io", "uint8"), source, INT8_DB, [MICRO])


def test_an_empty_output_is_refused():
    source = frozen_graph(lambda x: {"none": x[:, :0], "y": tf.tanh(x)}, x=(1, 4))
    assert "output none is empty" in refusal(source, *ON_MICRO)


def test_a_constant_stays_small_where_five_axes_become_four():
    source = onnx_graph("y = Mul (x, w)", {"w": weights(1, 8, 1, 16, 1)}, x=(4, 8, 16, 16, 8))
    model = convert(source, "--scheme", "float32")
    assert model.only("MUL").inputs[1].shape == (32, 1, 16, 1)
    assert_matches(model, source, FLOAT_DB)


def test_space_to_batch_pads_with_zeros_in_micro():
    source = frozen_graph(lambda x: tf.space_to_batch(x + 2.0, [2, 2], [[1, 1], [2, 0]]), x=(1, 6, 6, 3))
    assert_matches(convert(source, "--target", "micro"), source, INT8_DB, [MICRO])
