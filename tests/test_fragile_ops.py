"""Graphs whose straightforward integer form loads, and then fails, crawls or gives the wrong answer."""

import numpy as np
import pytest

from support import assert_matches, convert, onnx_graph, refusal, undelegated_ops, weights

FAST = ("--effort", "fast")
LAST = np.array([-1])
FUTURE = np.triu(np.ones((8, 8), bool), 1)


def learned(x, y, scale):
    return f"q{y} = QuantizeLinear ({x}, {scale}, zero)  {y} = DequantizeLinear (q{y}, {scale}, zero)"


def test_a_position_bias_survives_the_mask_that_it_was_folded_into():
    mask = np.where(FUTURE, -1e9, weights(8, 8)).astype(np.float32)
    source = onnx_graph("t = Add (x, mask)  y = Softmax (t)", {"mask": mask}, x=(4, 8, 8))
    model = convert(source, *FAST)
    assert model.float_ops == []
    assert_matches(model, source, 28)


@pytest.mark.parametrize("filler", [-1e9, -np.inf])
def test_a_mask_before_a_maximum_enters_no_scale(filler):
    constants = {"mask": np.where(FUTURE, filler, 0).astype(np.float32), "last": LAST}
    source = onnx_graph("t = Add (x, mask)  y = ReduceMax (t, last)", constants, x=(4, 8, 8))
    assert_matches(convert(source, *FAST), source, 35)


def test_a_large_factor_of_the_scores_is_no_mask():
    x = np.random.default_rng(0).uniform(0, 3e-4, (8, 4, 8)).astype(np.float32)
    source = onnx_graph("t = Mul (x, factor)  y = Softmax (t)", {"factor": np.float32(-1e4)}, x=x)
    assert_matches(convert(source, *FAST), source, 28)


def test_an_int16_mean_of_a_large_image_does_not_wrap():
    x = np.random.default_rng(0).uniform(0.5, 1, (2, 1, 1, 384, 384)).astype(np.float32)
    x[1] *= 0.8
    source = onnx_graph("y = GlobalAveragePool (x)", x=x)
    assert_matches(convert(source, *FAST, "--scheme", "int16x8"), source, 50)


def test_a_root_of_what_rounding_makes_negative_still_runs():
    x = np.random.default_rng(0).uniform(1, 2, (8, 1, 256)).astype(np.float32)
    x[..., :64] = 1
    source = onnx_graph("s = Mul (x, x)  d = Sub (s, x)  y = Sqrt (d)", x=x)
    assert_matches(convert(source, *FAST), source, 20)


def test_a_divisor_near_zero_is_not_rounded_to_it():
    x = np.random.default_rng(0).uniform(0.5, 1, (8, 2, 16)).astype(np.float32) * np.float32([[1], [0.05]])
    source = onnx_graph("s = Mul (x, x)  n = ReduceSum (s, last)  y = Div (x, n)", {"last": LAST}, x=x)
    assert_matches(convert(source, *FAST), source, 20)


def test_a_grouped_dynamic_convolution_loads_under_per_tensor():
    source = onnx_graph("y = Conv <group = 2> (x, w)", {"w": weights(32, 16, 3, 3)}, x=(1, 32, 6, 6))
    assert_matches(convert(source, *FAST, "--scheme", "dynamic", "--per-tensor"), source, 30)


def test_a_learned_scale_after_an_average_does_not_clip_what_is_averaged():
    body = f"t = Conv (x, w)  p = AveragePool <kernel_shape = [4, 4], strides = [4, 4]> (t)  {learned('p', 'y', 's')}"
    constants = {"w": weights(4, 4, 1, 1), "s": np.float32(0.007), "zero": np.int8(0)}
    source = onnx_graph(body, constants, x=(1, 4, 8, 8))
    assert_matches(convert(source, *FAST), source, 25)


def test_a_tensor_with_no_scale_does_not_borrow_its_neighbours():
    body = f"{learned('x', 'a', 's')}  b = MatMul (a, w)  c = Concat <axis = 1> (a, b)  y = Tanh (c)"
    source = onnx_graph(body, {"w": weights(8, 8), "s": np.float32(0.01), "zero": np.int8(0)}, x=(1, 8))
    assert "need samples" in refusal(source, data=None)


def test_a_large_hard_swish_stays_in_xnnpack():
    body = "a = Conv (x, w)  b = HardSwish (a)  c = Conv (b, v)  y = HardSwish (c)"
    constants = {"w": weights(8, 4, 1, 1, scale=2), "v": weights(8, 8, 1, 1, seed=1, scale=0.4)}
    source = onnx_graph(body, constants, x=(1, 4, 16, 16))
    model = convert(source, *FAST)
    assert not undelegated_ops(model)
    assert_matches(model, source, 28)
