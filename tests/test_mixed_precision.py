"""`--min-sqnr` and a recipe's precisions, on networks in which one tensor cannot be int8."""

import functools
import json

import numpy as np
import pytest

from support import MICRO, XNNPACK, convert, onnx_graph, quantize, refusal, run, save_samples, scratch, sqnr, weights
from support.runtimes import vela_milliseconds

BODY = """
    [first] a = MatMul (x, w1)  b = Relu (a)
    [second] c = MatMul (b, w2)
    [lift] d = Add (c, offset)
    [third] e = MatMul (d, w3)  f = Tanh (e)
    [last] y = MatMul (f, w4)
"""


@functools.cache
def source():
    """`lift` adds a large offset that `third` cancels, so the signal between them is a few steps high."""
    third = weights(32, 32, seed=3, scale=0.1)
    third -= third.mean(axis=0)
    constants = {
        "w1": weights(32, 32, seed=1, scale=0.3),
        "w2": weights(32, 32, seed=2, scale=0.3),
        "offset": np.tile(np.linspace(-100, 100, 8, dtype=np.float32)[:, None], (1, 32)),
        "w3": third,
        "w4": weights(32, 32, seed=4),
    }
    return onnx_graph(BODY, constants, x=np.random.default_rng(0).uniform(-1, 1, (100, 8, 32)).astype(np.float32))


def reached(model, kernels=XNNPACK):
    return sqnr(source().expected["y"], run(model, source().samples, kernels)["y"])


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_only_the_layers_at_fault_rise_and_the_recipe_replays_them(effort):
    recipe = scratch("recipe.json")
    model = convert(source(), "--min-sqnr", 26, "--effort", effort, "--save-recipe", recipe, "--json")
    assert reached(model) > 25
    assert {layer["name"] for layer in json.loads(model.stdout)["process"]["raised"]} == {"lift", "third"}
    assert model.float_ops == ["ADD", "FULLY_CONNECTED"]
    assert convert(source(), "--recipe", recipe).bytes == model.bytes


def test_nothing_rises_when_int8_is_enough():
    assert convert(source(), "--min-sqnr", 1).bytes == convert(source(), "--allow-poor").bytes


def test_a_microcontroller_gets_int16_before_float():
    model = convert(source(), "--min-sqnr", 22, "--target", "micro")
    assert reached(model, MICRO) > 21
    assert model.float_ops == []
    assert "int16" in {tensor.type for tensor in model.tensors}


def test_a_figure_out_of_reach_fails_with_the_best_that_was_reached():
    message = refusal(source(), "--min-sqnr", 90, "--io", "int8")
    assert "90 dB is out of reach: the best is" in message


def test_a_layer_that_rises_takes_the_form_of_its_precision_and_the_recipe_replays_it():
    """One channel before the hard-swish is far larger than the others, and the next layer ignores it."""
    body = "[first] a = Conv (x, w1)  [swish] b = HardSwish (a)  [last] y = Conv (b, w2)"
    w1, w2 = weights(8, 8, 1, 1, seed=1), weights(8, 8, 1, 1, seed=2)
    w1[0], w2[:, 0] = 300 * w1[0], 0
    swish, recipe = onnx_graph(body, {"w1": w1, "w2": w2}, x=(1, 8, 16, 16)), scratch("recipe.json")
    assert "HARD_SWISH" not in convert(swish, "--effort", "fast", "--allow-poor").ops
    model = convert(swish, "--min-sqnr", 30, "--effort", "fast", "--save-recipe", recipe)
    assert "HARD_SWISH" in model.float_ops
    assert sqnr(swish.expected["y"], run(model, swish.samples)["y"]) > 29
    assert convert(swish, "--recipe", recipe).bytes == model.bytes


def test_a_float_layer_is_expanded_though_the_npu_has_its_integer_form():
    gelu = onnx_graph("[dense] t = MatMul (x, w)  [curve] y = Gelu (t)", {"w": weights(8, 8)}, x=(1, 8))
    assert "GELU" in convert(gelu, "--target", "ethos-u55").ops
    recipe = scratch("recipe.json")
    recipe.write_text(json.dumps({"version": 1, "rules": [{"name": "curve", "precision": "float32"}]}))
    model = convert(gelu, "--target", "ethos-u55", "--recipe", recipe)
    assert sqnr(gelu.expected["y"], run(model, gelu.samples, MICRO)["y"]) > 25


def recipe_of(*rules):
    path = scratch("recipe.json")
    path.write_text(json.dumps({"version": 1, "rules": rules}))
    return path


def weight_types(model):
    return [layer.inputs[1].type for layer in model.operators if layer.name in {"FULLY_CONNECTED", "CONV_2D"}]


@functools.cache
def two_layers():
    """The second has a few large weights in each row, beside which four bits lose the others."""
    second = weights(64, 64, seed=2)
    first = np.sign(weights(64, 64, seed=1))
    first[:, :2], second[:2] = 0, 30
    body = "[first] a = MatMul (x, w1)  b = Relu (a)  [second] y = MatMul (b, w2)"
    return onnx_graph(body, {"w1": first, "w2": second}, x=weights(40, 4, 64))


@pytest.mark.parametrize("scheme", ["int8", "dynamic"])
def test_a_rule_sets_the_bits_of_its_layers(scheme):
    flags = "--scheme", scheme, "--allow-poor", "--recipe"
    narrowed = convert(two_layers(), *flags, recipe_of({"name": "first", "weight_bits": 4}))
    widened = convert(two_layers(), *flags, recipe_of({"name": "second", "weight_bits": 8}), "--weight-bits", 4)
    for model in narrowed, widened:
        assert weight_types(model) == ["int4", "int8"]
        assert sqnr(two_layers().expected["y"], run(model, two_layers().samples)["y"]) > 20


def test_four_bit_weights_rise_to_eight_before_any_float():
    recipe, flags = scratch("recipe.json"), ("--scheme", "dynamic", "--weight-bits", 4)
    model = convert(two_layers(), *flags, "--min-sqnr", 20, "--save-recipe", recipe)
    assert weight_types(model) == ["int4", "int8"]
    assert convert(two_layers(), "--recipe", recipe).bytes == model.bytes


@pytest.mark.parametrize("rule", [{"weight_bits": 3}, {"weight_bits": 4, "precision": "float16"}])
def test_bits_that_cannot_be_are_refused(rule):
    assert "bit" in refusal(two_layers(), "--recipe", recipe_of({"name": "first", **rule}))


@functools.cache
def slow_network():
    """Too slow for a run of each layer. One pixel in the middle layer's input is far above the others."""
    body = """
        [first] a = Conv <pads = [1, 1, 1, 1]> (x, w1)  b = Relu (a)
        [second] c = Conv <pads = [1, 1, 1, 1]> (b, w2)  d = Relu (c)
        [lift] e = Add (d, offset)  [third] f = Conv (e, w3)  g = Tanh (f)
        [last] y = Conv <pads = [1, 1, 1, 1]> (g, w4)
    """
    constants = {name: weights(32, 32, 3, 3, seed=int(name[1]), scale=0.06) for name in ("w1", "w2", "w4")}
    third = weights(32, 32, 1, 1, scale=0.2)
    constants |= {"w3": third - third.mean(axis=1, keepdims=True), "offset": 60 * weights(1, 1, 32, 32)}
    return onnx_graph(body, constants, x=weights(24, 1, 32, 32, 32))


def test_gradients_find_the_layers_at_fault_in_a_slow_model():
    model = convert(slow_network(), "--min-sqnr", 22, "--io", "int8", "--json")
    assert {layer["name"] for layer in json.loads(model.stdout)["process"]["raised"]} == {"lift", "third"}
    assert sqnr(slow_network().expected["y"], run(model, slow_network().samples)["y"]) > 21


def test_dynamic_serves_where_it_is_accurate_and_no_slower():
    x = weights(40, 64, 512) * np.exp(weights(40, 64, 1, scale=2))
    constants = {"w1": weights(512, 512, scale=0.05), "w2": weights(512, 512, seed=1, scale=0.05)}
    uneven, recipe = (
        onnx_graph("a = MatMul (x, w1)  b = Relu (a)  y = MatMul (b, w2)", constants, x=x),
        scratch("r.json"),
    )
    model = convert(uneven, "--min-sqnr", 30, "--save-recipe", recipe)
    assert {(layer.inputs[0].type, layer.inputs[1].type) for layer in model.operators} == {("float32", "int8")}
    assert sqnr(uneven.expected["y"], run(model, uneven.samples)["y"]) > 29
    assert convert(uneven, "--recipe", recipe).bytes == model.bytes


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
def test_the_cost_model_is_within_twice_velas_estimate(scheme):
    flags = "--scheme", scheme, "--target", "ethos-u55", "--channels-last", "--effort", "fast", "--allow-poor"
    model = convert(slow_network(), *flags, "--json", data={"x": slow_network().samples["x"].transpose(0, 1, 3, 4, 2)})
    assert 1 / 2 < json.loads(model.stdout)["process"]["estimated_milliseconds"] / vela_milliseconds(model) < 2


def hard_swish():
    body = "[first] a = Conv (x, w1)  [swish] b = HardSwish (a)  [last] y = Conv (b, w2)"
    return onnx_graph(body, {"w1": weights(8, 8, 1, 1, seed=1), "w2": weights(8, 8, 1, 1, seed=2)}, x=(1, 8, 16, 16))


def test_the_ops_that_a_builtin_becomes_have_the_precision_of_its_rule():
    rules = recipe_of({"op": "CONV_2D", "precision": "int8"}, {"op": "HARD_SWISH", "precision": "int8"})
    model = convert(hard_swish(), "--scheme", "float32", "--recipe", rules)
    assert "HARD_SWISH" not in model.ops
    assert set(model.float_ops) == {"TRANSPOSE"}


def test_a_rule_for_an_op_of_the_int8_form_is_no_error_once_the_layer_is_float():
    rules = recipe_of({"name": "swish", "precision": "float32"}, {"op": "MUL", "precision": "float32"})
    assert convert(hard_swish(), "--recipe", rules).float_ops == ["HARD_SWISH"]
    raised = convert(hard_swish(), "--recipe", recipe_of({"op": "ADD", "range": [0, 6]}), "--min-sqnr", 60)
    assert sqnr(hard_swish().expected["y"], run(raised, hard_swish().samples)["y"]) > 59


def test_statistics_serve_integer_rules_under_a_float_scheme():
    swish, statistics = hard_swish(), scratch("stats.json")
    data = save_samples(swish.samples)
    options = "--scheme", "float32", "--recipe", recipe_of({"name": "*", "precision": "int8"})
    quantize("calibrate", swish.path, "--data", data, "-o", statistics, *options)
    saved = convert(swish.path, "--stats", statistics, "--effort", "fast", *options)
    assert saved.bytes == convert(swish.path, "--effort", "fast", *options, data=data).bytes
