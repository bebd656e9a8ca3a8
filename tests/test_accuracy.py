"""Each recovery technique on a model built to need it, judged in LiteRT on samples that the converter never saw."""

import json

import numpy as np
import pytest

from support import REPOSITORY, convert, onnx_graph, run, scratch, sqnr, weights

FITTED, UNSEEN = 160, 200
TECHNIQUES = ["equalization", "range-selection", "bias-correction", "weight-refit"]


class Trial:
    """A model with input `x` and output `y`. `draw(random, count)` makes its samples."""

    def __init__(self, body, constants, draw):
        x = draw(np.random.default_rng(1), FITTED + UNSEEN).astype(np.float32)
        self.source = onnx_graph(body, constants, x=x)
        self.fitted, self.unseen = {"x": x[:FITTED]}, {"x": x[FITTED:]}

    def convert(self, *flags):
        # A model that is ruined for lack of a technique would be mended by raising its layers.
        return convert(self.source, "--allow-poor", *flags, data=self.fitted)

    def score(self, *flags):
        return sqnr(self.source.expected["y"][FITTED:], run(self.convert(*flags), self.unseen)["y"])

    def gain(self, technique, *flags):
        """Decibels that a technique adds, with nothing else on that it does not build on."""
        needed = {technique, "bias-correction"} if technique == "weight-refit" else {technique}
        others = [word for other in TECHNIQUES if other not in needed for word in ("--without", other)]
        return self.score(*flags, *others) - self.score(*flags, *others, "--without", technique)


def uniform(*shape):
    return lambda random, count: random.uniform(-1, 1, (count, *shape))


def heavy_tailed(*shape):
    return lambda random, count: random.standard_t(4, (count, *shape))


def test_bias_correction_cancels_weight_errors_on_inputs_far_from_zero():
    kernel = weights(256, 16)
    kernel -= kernel.mean(axis=0)
    trial = Trial("y = MatMul (x, w)", {"w": kernel}, lambda random, count: random.uniform(3, 5, (count, 8, 256)))
    assert trial.gain("bias-correction", "--weight-bits", "4") > 10


def test_refitted_weights_cancel_each_others_errors_on_correlated_inputs():
    mixing = weights(6, 64, seed=2)
    trial = Trial("y = MatMul (x, w)", {"w": weights(64, 16)}, lambda *draw: uniform(8, 6)(*draw) @ mixing)
    assert trial.gain("weight-refit", "--weight-bits", "4") > 10


BETWEEN_LAYERS = {
    "relu": "u = Relu (t)",
    "pool and padding": "r = Relu (t)  p = Pad (r, pads)  u = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (p)",
    "concatenation": "s = Conv (x, other)  c = Concat <axis = 2> (t, s)  u = Relu (c)",
    "residual sum": "s = Conv (x, other)  r = Relu (s)  u = Add (t, r)",
}


@pytest.mark.parametrize("between", BETWEEN_LAYERS)
def test_equalization_gives_narrow_channels_the_whole_range(between):
    spread = np.geomspace(1, 0.02, 8, dtype=np.float32)
    constants = {
        "first": weights(8, 4, 1, 1) * spread[:, None, None, None],
        "other": weights(8, 4, 1, 1, seed=1) * spread[:, None, None, None],
        "last": weights(6, 8, 1, 1, seed=2) / spread[None, :, None, None],
        "pads": np.array([0, 0, 2, 2, 0, 0, 2, 2]),
    }
    trial = Trial(f"t = Conv (x, first)  {BETWEEN_LAYERS[between]}  y = Conv (u, last)", constants, uniform(1, 4, 8, 8))
    assert trial.gain("equalization") > 10


@pytest.mark.parametrize("swish", ["s = Sigmoid (t)  u = Mul (t, s)", "u = HardSwish (t)"])
def test_equalization_passes_a_swish_where_the_time_is_small_beside_the_rest(swish):
    spread = np.array([100, 2, 2, 2, 2, 2, 2, 2], np.float32)
    constants = {
        "first": weights(8, 4, 1, 1) * spread[:, None, None, None],
        "last": weights(64, 8, 3, 3, seed=2) / spread[None, :, None, None],
    }
    trial = Trial(f"t = Conv (x, first)  {swish}  y = Conv (u, last)", constants, uniform(1, 4, 16, 16))
    assert trial.gain("equalization") > 10
    assert trial.convert().ops.count("DEPTHWISE_CONV_2D") == 1
    assert "DEPTHWISE_CONV_2D" not in trial.convert("--effort", "fast").ops


@pytest.mark.parametrize("between", ["v = Identity (u)", "d = Conv <group = 4> (u, each, lift)  v = Relu (d)"])
def test_dead_channels_give_live_ones_a_ninth_bit(between):
    """Two live channels, alike in range, whose small difference is the output."""
    first = np.zeros((4, 3, 1, 1), np.float32)
    first[:2, :, 0, 0] = [[0.3, 0.41, 0.23], [0.33, 0.37, 0.24]]
    constants = {
        "first": first,
        "bias": np.array([1, 1.03, -1, -1], np.float32),
        "each": np.ones((4, 1, 1, 1), np.float32),
        "lift": np.array([0, 0, 0.1, -1], np.float32),
        "last": np.array([1, -1, 0.5, 0.5], np.float32).reshape(1, 4, 1, 1),
    }
    body = f"t = Conv (x, first, bias)  u = Relu (t)  {between}  y = Conv (v, last)"
    assert Trial(body, constants, uniform(1, 3, 16, 16)).gain("equalization") > 3


def test_a_rule_for_an_op_meets_only_the_ops_of_the_source():
    spread = np.array([100, 2, 2, 2, 2, 2, 2, 2], np.float32)
    constants = {
        "first": weights(8, 4, 1, 1) * spread[:, None, None, None],
        "last": weights(64, 8, 3, 3, seed=2) / spread[None, :, None, None],
    }
    trial = Trial("t = Conv (x, first)  u = HardSwish (t)  y = Conv (u, last)", constants, uniform(1, 4, 16, 16))
    recipe = scratch("recipe.json")
    recipe.write_text(json.dumps({"version": 1, "rules": [{"op": "ADD", "precision": "float32"}]}))
    assert trial.convert("--recipe", recipe).float_ops == ["ADD"]


def test_equalization_does_not_store_a_shared_constant_for_each_channel():
    spread = np.geomspace(1, 0.02, 16, dtype=np.float32)
    constants = {
        "first": weights(16, 4, 1, 1) * spread[:, None, None, None],
        "map": weights(1, 1, 32, 32, scale=0.001),
        "last": weights(4, 16, 1, 1, seed=2) / spread[None, :, None, None],
    }
    trial = Trial("t = Conv (x, first)  u = Add (t, map)  y = Conv (u, last)", constants, uniform(1, 4, 32, 32))
    assert len(trial.convert().bytes) < 1.2 * len(trial.convert("--effort", "fast").bytes)


def test_a_product_with_zero_is_not_reported_as_dead():
    trial = Trial("z = Mul (x, zeros)  y = Add (z, x)", {"zeros": np.zeros(16, np.float32)}, uniform(8, 16))
    assert "zero on every sample" not in trial.convert().stderr


def test_a_narrow_slice_of_an_input_is_rounded_at_its_own_scale():
    constants = {"w": weights(8, 8), "zero": np.array([0]), "eight": np.array([8]), "last": np.array([-1])}
    spread = np.repeat([1, 100], 8)
    trial = Trial(
        "h = Slice (x, zero, eight, last)  y = MatMul (h, w)", constants, lambda *draw: uniform(4, 16)(*draw) * spread
    )
    assert trial.score("--effort", "fast") > 35


def test_a_term_ends_where_the_other_cannot_bring_the_sum_back():
    constants = {"wide": np.diag(np.geomspace(0.3, 200, 16, dtype=np.float32)), "narrow": weights(16, 16, scale=0.1)}
    trial = Trial(
        "a = MatMul (x, wide)  s = Sigmoid (x)  b = MatMul (s, narrow)  t = Add (a, b)  y = Tanh (t)",
        constants,
        uniform(8, 16),
    )
    assert max(op.outputs[0].scales[0] for op in trial.convert().all("FULLY_CONNECTED")) < 0.1


def test_a_range_ends_where_its_sigmoid_saturates():
    kernel = weights(16, 16) * np.geomspace(0.3, 30, 16, dtype=np.float32)
    kernel *= np.eye(16, dtype=np.float32)
    trial = Trial("t = MatMul (x, w)  y = Sigmoid (t)", {"w": kernel}, uniform(8, 16))
    assert trial.gain("range-selection") > 4


def test_outliers_are_clipped_where_the_output_does_not_need_them():
    trial = Trial("t = MatMul (x, w)  y = Tanh (t)", {"w": weights(32, 32, scale=0.1)}, heavy_tailed(256, 32))
    assert trial.gain("range-selection") > 2


def test_pixels_are_quantized_without_noise():
    def pixels(random, count):
        return random.integers(0, 180, (count, 1, 1, 16, 16)) / 255

    model = Trial("y = Conv (x, w)", {"w": weights(4, 1, 3, 3)}, pixels).convert()
    assert model.only("CONV_2D").inputs[0].scales[0] == pytest.approx(1 / 255, rel=1e-4)


def test_the_guard_rejects_clipping_that_hurts():
    """The output is made of the rare large inputs, which a histogram alone takes for outliers."""

    def spiky(random, count):
        x = random.normal(0, 1, (count, 1, 8192))
        x[..., 0] = random.uniform(8, 12, (count, 1))
        return x

    body = "m = ReduceMax (x, last)  y = Mul (m, m)"
    trial = Trial(body, {"last": np.array([-1])}, spiky)
    plain = trial.score("--effort", "fast")
    assert trial.score("--method", "percentile") < plain - 0.5
    assert trial.score() > plain - 0.5


def test_min_max_stays_when_nothing_helps():
    trial = Trial("y = Abs (x)", {}, uniform(1, 4096))
    report = json.loads(trial.convert("--json").stdout)
    assert report["process"]["steps"] == []
    assert report["outputs"][0]["sqnr"] == pytest.approx(report["outputs"][0]["minmax_sqnr"], abs=0.01)


def test_logits_are_never_clipped():
    kernel = np.eye(64, dtype=np.float32) * 2
    trial = Trial("y = MatMul (x, w)", {"w": kernel}, heavy_tailed(16, 64))

    def scale(method):
        return trial.convert("--effort", "fast", "--method", method).only("FULLY_CONNECTED").outputs[0].scales[0]

    assert scale("percentile") == scale("mse") == scale("entropy") == scale("minmax")


@pytest.mark.parametrize("method", ["percentile", "mse", "entropy"])
def test_each_method_narrows_a_heavy_tailed_range(method):
    trial = Trial("t = MatMul (x, w)  y = Tanh (t)", {"w": weights(32, 32, scale=0.1)}, heavy_tailed(256, 32))
    assert trial.score("--effort", "fast", "--method", method) > trial.score("--effort", "fast") + 1


FASHION = REPOSITORY / "testdata/fashion.pb"
FASHION_SAMPLES = REPOSITORY / "testdata/fashion.npz"


@pytest.mark.parametrize("effort", ["balanced", "best"])
def test_a_trained_model_beats_min_max_with_the_same_ops_on_any_number_of_threads(effort):
    # The logits, since the softmax's own steps of 1/256 are most of the error in the probabilities.
    flags = ["--output", "head/BiasAdd", "--json", "--effort"]
    one, three = (convert(FASHION, *flags, effort, "--threads", count, data=FASHION_SAMPLES) for count in (1, 3))
    assert one.bytes == three.bytes
    assert one.ops == convert(FASHION, *flags, "fast", data=FASHION_SAMPLES).ops
    report = json.loads(one.stdout)
    assert report["process"]["held_out"]
    assert report["outputs"][0]["sqnr"] > report["outputs"][0]["minmax_sqnr"] + 1


def test_too_few_samples_to_hold_out_are_reported():
    model = convert(FASHION, "--samples", 8, "--json", data=FASHION_SAMPLES)
    assert "too few samples" in model.stderr
    assert not json.loads(model.stdout)["process"]["held_out"]


def test_the_best_effort_keeps_the_usual_result_unless_it_does_better():
    body = "a = MatMul (x, w1)  b = Relu (a)  y = MatMul (b, w2)"
    for seed in range(3):
        trial = Trial(body, {"w1": weights(16, 32, seed=seed), "w2": weights(32, 4, seed=seed)}, heavy_tailed(16))
        usual, best = (trial.convert("--effort", effort, "--json") for effort in ("balanced", "best"))
        figures = [json.loads(model.stdout)["outputs"][0]["sqnr"] for model in (usual, best)]
        assert best.bytes == usual.bytes or figures[1] > figures[0]


def test_a_slow_model_stops_calibrating_but_sees_the_unusual_samples():
    x = weights(160, 1, 64, 40, 40)
    x[137] *= 2
    constants = {"w": weights(64, 64, 7, 7, scale=0.02)}
    source = onnx_graph("a = Conv <pads = [3, 3, 3, 3]> (x, w)  y = Relu (a)", constants, x=x)
    model = convert(source, "--json")
    assert json.loads(model.stdout)["process"]["settled_after"] < len(x)
    assert sqnr(source.expected["y"][137:138], run(model, {"x": x[137:138]})["y"]) > 25
