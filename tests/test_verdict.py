"""A model that int8 ruins is mended or refused, however well its pooled SQNR hides the ruin."""

import functools
import json

import numpy as np
import pytest

from support import (
    MICRO,
    REFERENCE,
    XNNPACK,
    convert,
    onnx_graph,
    quantize,
    refusal,
    run,
    save_samples,
    scratch,
    sqnr,
    weights,
)

LIFTED = """
    [first] a = MatMul (x, w1)  b = Relu (a)
    [second] c = MatMul (b, w2)
    [lift] d = Add (c, offset)
    [third] e = MatMul (d, w3)  f = Tanh (e)
    [last] scores = MatMul (f, w4)
"""


RARE = {"w": np.eye(16, 1, dtype=np.float32), "threshold": np.float32(0.997)}


def uniform(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


@functools.cache
def lifted(ending="y = Identity (scores)", height=300):
    """`lift` adds a large offset that `third` cancels, so the signal between them is about a step high."""
    third = weights(32, 32, seed=3, scale=0.1)
    constants = {
        "w1": weights(32, 32, seed=1, scale=0.3),
        "w2": weights(32, 32, seed=2, scale=0.3),
        "offset": np.tile(np.linspace(-height, height, 8, dtype=np.float32)[:, None], (1, 32)),
        "w3": third - third.mean(axis=0),
        "w4": weights(32, 32, seed=4),
    }
    return onnx_graph(LIFTED + ending, constants, x=uniform(100, 8, 32))


def result(model, source, kernels=XNNPACK):
    return run(model, source.samples, kernels)["y"]


def centred_sqnr(expected, actual):
    return sqnr(expected - expected.mean(axis=0), actual - expected.mean(axis=0))


def raised(model):
    return {layer["name"] for layer in json.loads(model.stdout)["process"]["raised"]}


def test_the_fewest_layers_rise_and_the_recipe_replays_them():
    recipe = scratch("recipe.json")
    model = convert(lifted(), "--save-recipe", recipe, "--json")
    assert sqnr(lifted().expected["y"], result(model, lifted())) > 20
    assert raised(model) == {"lift", "third"}
    assert convert(lifted(), "--recipe", recipe).bytes == model.bytes


def test_the_summary_lists_what_rose():
    model = convert(lifted())
    assert "lift" in model.stdout and "third" in model.stdout
    assert "was raised" in model.stderr


@pytest.mark.parametrize("flags, kernels", [(("--io", "int8"), XNNPACK), (("--target", "micro"), MICRO)])
def test_a_model_for_integer_hardware_is_mended_in_integers(flags, kernels):
    source = lifted(height=150)
    poor, model = convert(source, *flags, "--allow-poor"), convert(source, *flags)
    assert sqnr(source.expected["y"], result(poor, source, kernels)) < 14
    assert sqnr(source.expected["y"], result(model, source, kernels)) > 16
    assert model.float_ops == []
    assert model.outputs["y"].type == poor.outputs["y"].type


@pytest.mark.parametrize("flags", [("--scheme", "int8"), ("--effort", "fast")])
def test_a_ruined_model_leaves_the_old_file_and_a_report(flags):
    output, report = scratch("model.tflite"), scratch("report.html")
    output.write_bytes(b"old")
    command = lifted().path, "--data", lifted().data, "-o", output, *flags
    message = quantize(*command, "--report", report, status=1).stderr
    assert output.read_bytes() == b"old"
    assert "lift" in report.read_text()
    assert "lift" in message and "--allow-poor" in message and "--min-sqnr 20" in message

    quantize(*command, "--min-sqnr", 20)
    assert sqnr(lifted().expected["y"], result(output, lifted())) > 19


def test_allow_poor_raises_nothing_and_blames_the_layer_that_matters():
    model = convert(lifted(), "--allow-poor")
    assert model.float_ops == []
    assert sqnr(lifted().expected["y"], result(model, lifted())) < 14
    suspects = model.stderr.split("accuracy is poor")[1].splitlines()
    assert "lift" in suspects[1] or "third" in suspects[1]


def test_an_offset_hides_no_ruin():
    constants = {"w": weights(16, 1, scale=20), "pressure": np.float32([101300])}
    source = onnx_graph("t = Tanh (x)  d = MatMul (t, w)  y = Add (d, pressure)", constants, x=uniform(100, 1, 16))
    poor = result(convert(source, "--allow-poor"), source)
    assert sqnr(source.expected["y"], poor) > 50 and centred_sqnr(source.expected["y"], poor) < 6
    assert centred_sqnr(source.expected["y"], result(convert(source), source)) > 20
    assert "ruins" in refusal(source, "--scheme", "int8")


def test_an_arg_max_is_judged_by_its_scores():
    source = lifted("y = ArgMax <axis = 1> (scores)")
    assert np.mean(result(convert(source, "--allow-poor"), source) == source.expected["y"]) < 0.6
    assert np.mean(result(convert(source), source) == source.expected["y"]) > 0.85


def test_near_ties_of_a_sound_arg_max_are_no_ruin():
    source = onnx_graph("s = MatMul (x, w)  y = ArgMax <axis = 1> (s)", {"w": weights(32, 100)}, x=uniform(100, 4, 32))
    model = convert(source, "--json")
    assert raised(model) == set()
    assert 0.9 < np.mean(result(model, source) == source.expected["y"]) < 1


@functools.cache
def detector():
    body = """
        [boxes] b = MatMul (x, wb)  [logits] l = MatMul (x, ws)  [scores] s = Sigmoid (l)
        [join] y = Concat <axis = 2> (b, s)
    """
    return onnx_graph(body, {"wb": weights(16, 4, scale=100), "ws": weights(16, 3)}, x=uniform(60, 1, 20, 16))


def test_scores_beside_coordinates_are_refused_with_a_split_that_works():
    message = refusal(detector(), "--io", "int8")
    assert "--output boxes --output scores" in message
    model = convert(detector(), "--io", "int8", "--output", "boxes", "--output", "scores")
    _, scores = run(model, detector().samples).values()
    assert sqnr(detector().expected["y"][..., 4:], scores) > 30


def test_compare_sees_lost_scores_too():
    poor = convert(detector(), "--io", "int8", "--allow-poor")
    process = quantize("compare", detector().path, poor.path, "--data", detector().data, "--json")
    (output,) = json.loads(process.stdout)["outputs"]
    assert output["sqnr"] == pytest.approx(sqnr(detector().expected["y"], result(poor, detector())), abs=1)
    assert output["sqnr"] > 30 and output["judged_sqnr"] < 14
    assert "accuracy is poor" in process.stderr


def test_a_few_large_samples_do_not_speak_for_the_rest():
    x = uniform(100, 1, 32)
    x[::8] *= 300
    source = onnx_graph("y = MatMul (x, w)", {"w": weights(32, 8)}, x=x)
    is_usual = np.arange(100) % 8 != 0
    poor, mended = (result(convert(source, *flags), source) for flags in (["--allow-poor"], []))
    assert sqnr(source.expected["y"], poor) > 25
    assert sqnr(source.expected["y"][is_usual], poor[is_usual]) < 6
    assert sqnr(source.expected["y"][is_usual], mended[is_usual]) > 20


@pytest.mark.parametrize(
    "ending, name, has_classes",
    [("Identity", "embedding", False), ("Identity", "logits", True), ("Softmax", "y", True)],
)
def test_top_1_is_only_for_class_scores(ending, name, has_classes):
    source = onnx_graph(
        f"t = MatMul (x, w)  {name} = {ending} (t)", {"w": weights(16, 10, scale=0.5)}, [name], x=(1, 16)
    )
    (output,) = json.loads(convert(source, "--json").stdout)["outputs"]
    assert (output["top1_agreement"] is not None) == has_classes


def test_validation_samples_give_the_verdict():
    source = onnx_graph("y = MatMul (x, w)", {"w": weights(32, 8)}, x=uniform(60, 1, 32))
    louder = save_samples({"x": 6 * uniform(20, 1, 32)})
    assert "ruins" in refusal(source, "--validation", louder, "--scheme", "int8")


def test_without_samples_to_fit_to_the_remedy_asks_for_them():
    source, stats = lifted(), scratch("all.stats")
    samples = save_samples(source.samples)
    quantize("calibrate", source.path, "--data", samples, "-o", stats)
    flags = "--stats", stats, "--validation", samples
    assert "with samples as --data, --min-sqnr 20" in refusal(source.path, *flags)
    model = convert(source, *flags, "--min-sqnr", 20)
    assert sqnr(source.expected["y"], result(model, source)) > 19


def claims(model):
    report = json.loads(model.stdout)
    return report["outputs"][0], " ".join(warning["message"] for warning in report["warnings"])


def test_errors_that_the_held_out_samples_miss_still_count():
    """The output is zero but for a few samples, which lie less than a step above the threshold."""
    x = np.full((60, 1, 16), 0.5, np.float32) * uniform(60, 1, 16)
    x[:, 0, 0] = 1
    source = onnx_graph("y = Identity (x)", x=x)
    held_out = json.loads(convert(source, "--json").stdout)["checked_indices"]
    fitted = [index for index in range(60) if index not in held_out]
    x[:, 0, 0] = 0.9
    x[fitted[:8], 0, 0] = np.linspace(0.998, 1, 8)
    source = onnx_graph("a = MatMul (x, w)  b = Sub (a, threshold)  y = Relu (b)", RARE, x=x)
    model = convert(source, "--scheme", "int8", "--allow-poor", "--json")
    output, warnings = claims(model)
    assert json.loads(model.stdout)["checked_indices"] == held_out
    assert output["sqnr"] == pytest.approx(sqnr(source.expected["y"], result(model, source)), abs=1)
    assert output["judged_sqnr"] < output["sqnr"] + 1 and "missed some large errors" in warnings


def test_a_figure_holds_on_kernels_that_round_twice():
    """Most sums are 1⅓ steps of their output. XNNPACK rounds that to 1, and the reference kernels to 1½ and then 2."""
    x = np.zeros((20, 256, 3), np.float32)
    x[:, :, 0], x[:, 0], x[:, 1] = 4 / 255, 1, np.abs(uniform(20, 3))
    source = onnx_graph("y = ReduceSum (x, axes)", {"axes": np.int64([1])}, x=x)
    model = convert(source, "--effort", "fast", "--json")
    once, twice = (sqnr(source.expected["y"], result(model, source, kernels)) for kernels in (XNNPACK, REFERENCE))
    output, warnings = claims(model)
    assert twice < once - 5 and output["sqnr"] == pytest.approx(twice, abs=0.5)
    assert "reference kernels" in warnings


def test_a_figure_holds_under_the_coarse_ratios_of_xnnpack():
    """The slope is 51.6 / 256 output steps for each input step, and XNNPACK keeps only whole 256ths of it."""
    x = np.full((20, 1, 4096), -254 / 255, np.float32)
    x[..., 0], x[..., 1], x[..., 2] = -1, 0, -np.abs(uniform(20, 1))
    recipe = scratch("recipe.json")
    rule = {"op": "LEAKY_RELU", "range": [-0.5 * 256 / 51.6, 0]}
    recipe.write_text(json.dumps({"version": 1, "rules": [rule]}))
    source = onnx_graph("y = LeakyRelu <alpha = 0.5> (x)", x=x)
    model = convert(source, "--effort", "fast", "--recipe", recipe, "--allow-poor", "--json")
    coarse, fine = (sqnr(source.expected["y"], result(model, source, kernels)) for kernels in (XNNPACK, REFERENCE))
    assert coarse < fine - 5 and claims(model)[0]["sqnr"] == pytest.approx(coarse, abs=0.5)
