"""Quantized forms that a runtime computes wrongly, or aborts on, and that are therefore never written."""

import json

import numpy as np
import pytest

from support import LITERT, MICRO, assert_matches, convert, onnx_graph, run, scratch, undelegated_ops, vela, weights

FAST = ("--scheme", "int8", "--effort", "fast")


def levels(*shape):
    """Rows that each lie near one level, as the worst case of a sum does."""
    rng = np.random.default_rng(0)
    return np.float32(rng.uniform(0.9, 1, (6, *shape)) * rng.uniform(0.05, 1, (6, *shape[:2], *[1] * (len(shape) - 2))))


LONG = {
    "one axis": ((1, 4, 16000), [2]),
    "a prime length": ((1, 4, 16001), [2]),
    "several axes": ((1, 2, 80, 80, 3), [2, 3, 4]),
    "and an outer axis": ((2, 3, 12000), [0, 2]),
}


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceSum"])
@pytest.mark.parametrize("name", LONG)
def test_a_long_int8_sum_is_right_and_stays_in_xnnpack(name, op):
    shape, axes = LONG[name]
    source = onnx_graph(f"y = {op} (x, axes)", {"axes": np.int64(axes)}, x=levels(*shape))
    model = convert(source, *FAST)
    assert model.float_ops == [] and not undelegated_ops(model)
    assert_matches(model, source, 38, [*LITERT, MICRO])


def test_a_long_mean_stays_on_the_npu():
    source = onnx_graph("y = ReduceMean (x, axes)", {"axes": np.int64([2])}, x=levels(1, 4, 16000))
    assert vela(convert(source, *FAST, "--target", "ethos-u55"), "ethos-u55") == 0


def test_a_long_mean_is_right_where_only_a_rule_asks_for_int8():
    source = onnx_graph("y = ReduceMean (x, axes)", {"axes": np.int64([2])}, x=levels(1, 4, 16000))
    recipe = scratch("recipe.json")
    recipe.write_text(json.dumps({"version": 1, "rules": [{"op": "MEAN", "precision": "int8"}]}))
    assert_matches(convert(source, "--scheme", "dynamic", "--recipe", recipe), source, 38)


@pytest.mark.parametrize("inputs", [2560, 100_000])
@pytest.mark.parametrize("layer", ["dense", "conv"])
def test_a_dynamic_layer_of_one_sign_does_not_overflow(layer, inputs):
    rng, pixel = np.random.default_rng(0), (1, 1) if layer == "conv" else ()
    w = rng.uniform(0.9, 1, (4, inputs, *pixel)).astype(np.float32)
    x = rng.uniform(0.5, 1, (3, 1, inputs, *pixel)).astype(np.float32)
    source = onnx_graph("y = Conv (x, w)" if pixel else "y = Gemm <transB = 1> (x, w)", {"w": w}, x=x)
    model = convert(source, "--scheme", "dynamic", data=None)
    assert model.path.stat().st_size < 2 * w.size + 4096
    assert_matches(model, source, 40)


def test_a_wide_dynamic_layer_of_both_signs_stays_dynamic():
    w = np.random.default_rng(0).normal(size=(8192, 4)).astype(np.float32)
    source = onnx_graph("y = MatMul (x, w)", {"w": w}, x=(1, 8192))
    model = convert(source, "--scheme", "dynamic", data=None)
    assert model.only("FULLY_CONNECTED").inputs[1].type == "int8"
    assert_matches(model, source, 35)


def resized(size, wanted, mode):
    body = f'y = Resize <mode = "linear", coordinate_transformation_mode = "{mode}"> (x, "", "", sizes)'
    return onnx_graph(body, {"sizes": np.int64([1, 2, *wanted])}, x=(1, 2, *size))


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize("mode", ["half_pixel", "align_corners", "asymmetric"])
def test_a_bilinear_resize_by_an_odd_ratio_does_not_drift(mode, scheme):
    source = resized((3, 65), (3, 1000), mode)
    assert_matches(convert(source, "--scheme", scheme), source, 35, [*LITERT, MICRO])


@pytest.mark.parametrize(("wanted", "mode"), [((66, 264), "half_pixel"), ((257, 257), "align_corners")])
def test_a_bilinear_resize_by_a_simple_ratio_stays_int8(wanted, mode):
    source = resized((33, 33), wanted, mode)
    model = convert(source, *FAST)
    assert model.float_ops == []
    assert_matches(model, source, 35)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Sigmoid"])
def test_an_input_range_of_nearly_nothing_aborts_no_kernel(op):
    source = onnx_graph(f"y = {op} (x)", x=np.random.default_rng(0).normal(0, 1e-8, (8, 1, 3)).astype(np.float32))
    assert_matches(convert(source, *FAST), source, 28, [*LITERT, MICRO])


def test_a_wide_softmax_does_not_abort_micro_on_a_blank_input():
    x = np.random.default_rng(0).normal(0, 4, (8, 1, 1000)).astype(np.float32)
    source = onnx_graph("y = Softmax (x)", x=x)
    model = convert(source, *FAST, "--target", "micro", "--io", "int8")
    assert model.float_ops == [] and "aborts" not in model.stderr
    assert_matches(model, source, 20, [MICRO])
    np.testing.assert_allclose(run(model, {"x": np.zeros_like(x[:1])}, MICRO)["y"], 1 / 1000, atol=1 / 256)


def test_a_long_product_of_two_activations_does_not_overflow():
    source = onnx_graph("y = MatMul (a, b)", a=levels(1, 1, 50_000), b=levels(1, 1, 50_000).transpose(0, 1, 3, 2))
    assert_matches(convert(source, *FAST), source, 35)


def test_a_pruned_channel_keeps_its_bias_beside_four_bit_weights():
    kernel = weights(8, 4, scale=0.05)
    kernel[:, 1] = 0
    constants = {"w": kernel, "b": np.float32([-0.4, 0.35, 0.45, -0.7])}
    source = onnx_graph("y = Gemm (x, w, b)", constants, x=levels(4, 8))
    model = convert(source, *FAST, "--weight-bits", 4)
    for kernels in LITERT:
        assert np.allclose(run(model, source.samples, kernels)["y"][..., 1], 0.35, atol=0.01)
