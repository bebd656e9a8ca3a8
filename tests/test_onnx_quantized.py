"""ONNX models that are already quantized keep the scales that they learned."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from support import INT8_DB, XNNPACK, assert_matches, convert, onnx_graph, onnx_source, scratch, weights

WEIGHT_SCALES = np.float32([0.003, 0.004, 0.005, 0.0061])
LEVELS = np.random.default_rng(0).integers(-100, 100, (4, 3, 3, 3), np.int8)
LEARNED = {
    "x_scale": np.float32(0.0081),
    "x_zero": np.uint8(125),
    "levels": LEVELS,
    "w_scale": WEIGHT_SCALES,
    "w_zero": np.zeros(4, np.int8),
    "b_levels": np.int32([4000, -300, 0, 9000]),
    "b_scale": np.float32(0.0081) * WEIGHT_SCALES,
    "y_scale": np.float32(0.023),
    "y_zero": np.uint8(120),
}
CONVOLUTION = """
    xq = QuantizeLinear (x, x_scale, x_zero)  xr = DequantizeLinear (xq, x_scale, x_zero)
    w = DequantizeLinear <axis = 0> (levels, w_scale, w_zero)  b = DequantizeLinear <axis = 0> (b_levels, b_scale)
    sum = Conv <pads = [1, 1, 1, 1]> (xr, w, b)
    yq = QuantizeLinear (sum, y_scale, y_zero)  y = DequantizeLinear (yq, y_scale, y_zero)"""


def assert_learned(convolution):
    x, kernel, _ = convolution.inputs
    assert (x.scales[0], x.zero_points[0]) == (LEARNED["x_scale"], 125 - 128)
    assert (convolution.outputs[0].scales[0], convolution.outputs[0].zero_points[0]) == (LEARNED["y_scale"], 120 - 128)
    np.testing.assert_array_equal(kernel.scales, WEIGHT_SCALES)
    np.testing.assert_array_equal(kernel.values, LEVELS.transpose(0, 2, 3, 1))


def test_learned_scales_are_kept_exactly_and_need_no_data():
    source = onnx_graph(CONVOLUTION, LEARNED, x=(1, 3, 6, 6))
    model = convert(source, data=None)
    assert_learned(model.only("CONV_2D"))
    assert model.float_ops == []
    assert_matches(model, source, 50)  # The same integers, but for ties.


def test_tensors_without_a_learned_scale_are_calibrated():
    body = f"{CONVOLUTION}  z = Conv (y, plain)"
    source = onnx_graph(body, LEARNED | {"plain": weights(2, 4, 1, 1)}, ("z",), x=(1, 3, 6, 6))
    model = convert(source)
    assert_learned(model.all("CONV_2D")[0])
    assert model.float_ops == []
    assert_matches(model, source, INT8_DB)


@pytest.mark.parametrize("scheme", ["int8", "int16x8", "dynamic", "weight-only"])
def test_recovery_works_around_learned_scales(scheme):
    body = f"{CONVOLUTION}  z = Conv (y, plain)"
    x = np.random.default_rng(0).uniform(-1, 1, (20, 1, 3, 6, 6)).astype(np.float32)
    source = onnx_graph(body, LEARNED | {"plain": weights(2, 4, 1, 1)}, ("z",), x=x)
    assert_matches(convert(source, "--scheme", scheme), source, INT8_DB)


def test_float32_keeps_the_rounding():
    source = onnx_graph(CONVOLUTION, LEARNED, x=(1, 3, 6, 6))
    assert_matches(convert(source, "--scheme", "float32"), source, 50)


@pytest.fixture(scope="module")
def classifier():
    body = """
        a = Conv <pads = [1, 1, 1, 1]> (x, w, bias)  b = Relu (a)  c = Conv <pads = [1, 1, 1, 1]> (b, w)  d = Add (b, c)
        e = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (d)  f = Flatten (e)
        y = Gemm <transB = 1> (f, dense, last)"""
    constants = {"w": weights(4, 4, 3, 3, scale=0.2), "bias": weights(4), "dense": weights(5, 36), "last": weights(5)}
    return onnx_graph(body, constants, x=(1, 4, 6, 6))


class Reader(quantization.CalibrationDataReader):
    def __init__(self, source):
        self.rows = ({"x": sample} for sample in source.samples["x"])

    def get_next(self):
        return next(self.rows, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("form", "activations"), [("QDQ", "QInt8"), ("QDQ", "QUInt8"), ("QOperator", "QUInt8")])
def test_what_onnx_runtime_quantized_converts_without_data(classifier, form, activations, per_channel):
    path = scratch("quantized.onnx")
    quantization.quantize_static(
        classifier.path,
        path,
        Reader(classifier),
        quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        per_channel=per_channel,
        reduce_range=True,  # Otherwise ONNX Runtime's own sums saturate on processors without VNNI.
    )
    source = onnx_source(onnx.load(path), classifier.samples)
    model = convert(source, data=None)
    assert model.float_ops == []
    assert_matches(model, source, 40)


def test_a_dynamically_quantized_model_converts_as_float(classifier):
    path = scratch("quantized.onnx")
    quantization.quantize_dynamic(classifier.path, path, weight_type=quantization.QuantType.QUInt8)
    source = onnx_source(onnx.load(path), classifier.samples)
    model = convert(source, "--scheme", "float32")
    assert "quantizes at run time" in model.stderr
    assert_matches(model, source, 40)


@pytest.mark.parametrize(("kind", "low", "high"), [(np.uint8, 0, 15), (np.int8, -7, 7), (np.int8, -2, None)])
def test_a_clip_between_the_pair_is_a_grid_of_fewer_levels(kind, low, high):
    bounds = {"low": kind(low)} | ({"high": kind(high)} if high else {})
    clipped = f"yc = Clip (yq, {', '.join(bounds)})  y = DequantizeLinear (yc,"
    body = CONVOLUTION.replace("y = DequantizeLinear (yq,", clipped)
    source = onnx_graph(body, LEARNED | bounds | {"y_scale": np.float32(0.0713), "y_zero": kind(0)}, x=(1, 3, 6, 6))
    model = convert(source, "--io", "int8", data=None)
    assert model.float_ops == [] and model.only("CONV_2D").outputs[0].scales[0] == np.float32(0.0713)
    assert_matches(model, source, 35, [XNNPACK])
