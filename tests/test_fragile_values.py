"""Values that int8 cannot hold. Each model names its scheme, so no search can raise a layer: only the rules act."""

import functools
from dataclasses import dataclass, field

import numpy as np
import pytest

from support import (
    LITERT,
    MICRO,
    assert_matches,
    convert,
    keras,
    keras_source,
    onnx_graph,
    refusal,
    run,
    saved_model,
    sqnr,
    tf,
    vela,
    weights,
)

COUNT = 24
INT8 = ("--scheme", "int8")
FAST = (*INT8, "--effort", "fast")
SETTINGS = {
    "fast": (FAST, LITERT),
    "balanced": (INT8, LITERT),
    "int16x8": (("--scheme", "int16x8", "--effort", "fast"), LITERT),
    "micro": ((*FAST, "--target", "micro"), [MICRO]),
    "ethos": ((*FAST, "--target", "ethos-u85", "--io", "float32"), LITERT),
}
NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "tiny": 1e-6, "tinier": 1e-12, "huge": 1e9, "minus_huge": -1e9}
AXES = {"first": [1], "last": [-1], "both": [1, 2]}


def normal(*shape, seed=0):
    return weights(COUNT, *shape, seed=seed)


def uniform(low, high, *shape):
    return np.random.default_rng(shape).uniform(low, high, (COUNT, *shape)).astype(np.float32)


@dataclass
class Case:
    body: str
    inputs: dict
    constants: dict = field(default_factory=dict)
    min_db: float = 25

    @functools.cached_property
    def source(self):
        constants = {name: np.float32(value) for name, value in NUMBERS.items()}
        constants |= {name: np.int64(axes) for name, axes in AXES.items()} | self.constants
        words = self.body.translate(str.maketrans("(),", "   ")).split()
        return onnx_graph(self.body, {name: constants[name] for name in constants if name in words}, **self.inputs)


def readings(mean, deviation, body, *shape, size=None):
    """Readings along the second axis, which `body` normalizes to `n` for a dense layer."""
    mean, deviation = np.float32(mean), np.float32(deviation)
    along = (-1, *[1] * len(shape))
    x = normal(1, len(mean), *shape) * deviation.reshape(along) + mean.reshape(along)
    constants = {"mean": mean, "deviation": deviation, "variance": deviation**2, "w": weights(size or x[0].size, 4)}
    constants |= {"ones": np.ones_like(mean), "zeros": np.zeros_like(mean)}
    return Case(f"{body}  f = Flatten (n)  y = MatMul (f, w)", {"x": x}, constants)


WEATHER = ([101300, 21, 0.1, 50, 3.3], [900, 8, 0.02, 15, 0.4])
STANDARDIZE = "c = Sub (x, mean)  n = Div (c, deviation)"
BATCH_NORM = "n = BatchNormalization <epsilon = 1e-12> (x, ones, zeros, mean, variance)"
READINGS = {
    "of different sizes": readings(*WEATHER, STANDARDIZE),
    "with one large offset": readings([1013] * 5, [2] * 5, STANDARDIZE),
    "that a layer could have absorbed": readings([110, 7, 7, 7, 7], [15, 1, 1, 1, 1], STANDARDIZE),
    "under a batch norm, channels first": readings(*WEATHER, BATCH_NORM, 12),
    "under a layer norm": readings([1013] * 16, [2] * 16, "n = LayerNormalization (x, ones)"),
    "averaged over a window": readings(
        *WEATHER, "m = ReduceMean (x, last)  " + BATCH_NORM.replace("(x", "(m"), 4, size=5
    ),
    "under a batch norm and a ReLU": readings(*WEATHER, BATCH_NORM.replace("n =", "b =", 1) + "  n = Relu (b)"),
    "scaled to unit length": Case(
        "s = ReduceSumSquare (x, last)  e = Max (s, tinier)  r = Sqrt (e)  y = Div (x, r)",
        {"x": normal(1, 16) * np.exp(3 * normal(1, 1))},
    ),
    "under a logarithm": Case(
        "p = Add (x, one)  l = Log (p)  y = MatMul (l, w)", {"x": np.exp(3 + 3 * normal(1, 8))}, {"w": weights(8, 4)}
    ),
}


def front_end(compress, **constants):
    """Tones from faint to loud, their power in eight bands, and a dense layer on what `compress` makes of that."""
    rng = np.random.default_rng(0)
    tones = np.sin(np.arange(256) * rng.uniform(0.1, 3, (COUNT, 1))) * np.exp(rng.uniform(-6, 0, (COUNT, 1)))
    x = (tones + rng.normal(0, 1e-3, tones.shape)).astype(np.float32).reshape(COUNT, 1, 1, 256)
    angles = (2 * np.pi / 64 * np.outer(np.arange(32), np.arange(64)))[:, None]
    constants |= {
        "cos": np.float32(np.cos(angles) * np.hanning(64)),
        "sin": np.float32(np.sin(angles) * np.hanning(64)),
    }
    constants |= {"bands": np.float32(np.repeat(np.eye(8), 4, 1) * rng.uniform(0.5, 1, 32)), "w": weights(56, 8)}
    body = f"""re = Conv <strides = [32]> (x, cos)  im = Conv <strides = [32]> (x, sin)
        a = Pow (re, two)  b = Mul (im, im)  power = Add (a, b)  {compress}  f = Flatten (l)  y = MatMul (f, w)"""
    return Case(body, {"x": x}, constants, 28)


POLES = {
    "log-mel": front_end("m = MatMul (bands, power)  e = Add (m, tiny)  l = Log (e)"),
    "clipped decibels of magnitudes": front_end(
        "s = Sqrt (power)  m = MatMul (bands, s)  e = Clip (m, tiny)  g = Log (e)  l = Mul (g, decibels)",
        decibels=np.float32(8.686),
    ),
    "log-odds": Case(
        """u = MatMul (x, w)  box = Sigmoid (u)  rest = Sub (one, box)  p = Clip (box, tiny)  q = Clip (rest, tiny)
        odds = Div (p, q)  y = Log (odds)""",
        {"x": normal(1, 32, 16)},
        {"w": weights(16, 4, scale=0.6)},
    ),
    "logarithm of a softmax": Case(
        "u = MatMul (x, w)  p = Softmax (u)  e = Add (p, tinier)  y = Log (e)",
        {"x": normal(1, 4, 16)},
        {"w": weights(16, 12)},
    ),
    "unit pixels, some of which are zero": Case(
        "r = Relu (x)  n = ReduceL2 (r, first)  d = Clip (n, tinier)  y = Div (r, d)",
        {"x": normal(1, 6, 6, 6)},
        min_db=18,
    ),
    "a reciprocal as a factor": Case(
        "a = Abs (x)  n = ReduceSum (a, last)  e = Add (n, tiny)  r = Reciprocal (e)  y = Mul (x, r)",
        {"x": normal(1, 8, 16) * np.exp(2 * normal(1, 8, 1))},
    ),
    "an infinite bound": Case(
        "a = MatMul (x, w)  b = Min (a, top)  y = Tanh (b)",
        {"x": normal(1, 16)},
        {"w": weights(16, 8, scale=0.2), "top": np.float32([np.inf] * 7 + [0.5])},
    ),
}


def attention(masking, mask=None, **constants):
    """`masking` makes `t` of the scores `s`. The mask is 1 for the tokens that count."""
    visible = np.float32(np.arange(6) < np.random.default_rng(0).integers(2, 7, (COUNT, 1, 1, 1)))
    body = f"""q = MatMul (x, w)  k = Transpose <perm = [0, 2, 1]> (x)  s = MatMul (q, k)  {masking}
        p = Softmax (t)  y = MatMul (p, x)"""
    inputs = {"x": normal(1, 6, 8)} | ({"mask": mask(visible) if mask else visible} if "mask" in masking else {})
    return Case(body, inputs, constants | {"w": weights(8, 8, scale=0.15)}, 22)


FUTURE = np.float32(np.triu(np.ones((6, 6)), 1))
REWRITTEN_MASKS = {
    "subtracted": attention("h = Sub (one, mask)  m = Mul (h, huge)  t = Sub (s, m)"),
    "less one": attention("h = Sub (mask, one)  m = Mul (h, huge)  t = Add (s, m)"),
    "of two terms that cancel": attention("h = Mul (mask, huge)  m = Sub (h, huge)  t = Add (s, m)"),
    "before a scaling": attention("h = Sub (one, mask)  m = Mul (h, minus_huge)  u = Add (m, s)  t = Div (u, two)"),
    "two in turn": attention(
        "h = Sub (one, mask)  m = Mul (h, huge)  u = Add (s, future)  n = Neg (m)  t = Add (u, n)", future=FUTURE * -1e9
    ),
    "of only −100": attention("t = Add (s, future)", future=FUTURE * -100),
    "constant and subtracted": attention("t = Sub (s, future)", future=FUTURE * 1e4),
    "with a subtracted bias": attention("t = Sub (s, future)", future=FUTURE * 1e30 + weights(6, 6)),
}
ANCHORS = np.where(np.arange(16)[:, None] % 4, weights(16, 4), np.inf).astype(np.float32)
SENTINELS = {
    "an additive mask as an input": attention("t = Add (s, mask)", lambda visible: (1 - visible) * -1e4),
    "the logarithm of a mask": attention("m = Log (mask)  t = Add (s, m)"),
    "a subtracted mask before a maximum": Case(
        "m = Mul (hidden, large)  t = Sub (x, m)  y = ReduceMax (t, last)",
        {"x": normal(1, 4, 6), "hidden": np.float32(uniform(-1, 1, 1, 4, 6) * np.arange(6) > 0)},
        {"large": np.float32(1e4)},
    ),
    "a mask as an upper bound": attention("h = Sub (mask, half)  m = Mul (h, huge)  t = Min (s, m)"),
    "a moderate mask before a maximum": Case(
        "t = Add (x, future)  y = ReduceMax (t, last)", {"x": normal(1, 6, 6)}, {"future": FUTURE * -1000}
    ),
    "classes that a bias masks": Case(
        "l = MatMul (x, w)  t = Add (l, banned)  y = Sigmoid (t)",
        {"x": normal(1, 4, 8)},
        {"w": weights(8, 6, scale=0.4), "banned": FUTURE[2] * -1e4},
    ),
    "huge anchors from a table": Case(
        "i = ArgMax <axis = 2, keepdims = 0> (s)  a = Gather (anchors, i)  u = Add (x, a)  y = Sigmoid (u)",
        {"x": normal(1, 8, 4), "s": np.float32(np.floor(uniform(0, 16, 1, 8, 1)) == np.arange(16))},
        {"anchors": np.minimum(ANCHORS, 1e8)},
    ),
    "infinite anchors": Case("u = Add (x, anchors)  y = Sigmoid (u)", {"x": normal(1, 16, 4)}, {"anchors": ANCHORS}),
    "huge anchors that are gathered": Case(
        "u = Sub (x, anchors)  g = Gather <axis = 1> (u, rows)  y = Tanh (g)",
        {"x": normal(1, 16, 4)},
        {"anchors": np.minimum(ANCHORS, 1e8), "rows": np.int64([4, 1, 7, 0, 2])},
    ),
    "a discarded logarithm": Case(
        "h = MatMul (x, w)  c = Greater (h, one)  d = Sub (h, half)  l = Log (d)  y = Where (c, l, zero)",
        {"x": normal(1, 32, 8)},
        {"w": weights(8, 8)},
        min_db=22,
    ),
    "a discarded division by zero": Case(
        "c = Greater (d, zero)  q = Div (x, d)  s = Where (c, q, zero)  y = MatMul (s, w)",
        {"x": uniform(-1, 1, 1, 16, 8), "d": np.round(uniform(0, 4, 1, 16, 8)[::-1])},
        {"w": weights(8, 4)},
    ),
    "a discarded exponential": Case(
        "c = Less (x, two)  e = Exp (x)  y = Where (c, e, x)", {"x": normal(1, 64) * 8}, min_db=28
    ),
}


def soft_argmax(side):
    centres = uniform(4, side - 4, 1, 1, 2)
    grid = np.float32(np.indices((side, side)).reshape(2, -1).T)
    x = 8 * np.exp(-np.square(grid - centres).sum(-1) / side**2 * 8)
    return Case("p = Softmax (x)  y = MatMul (p, grid)", {"x": x}, {"grid": grid}, 35)


TAILS = {
    "log-probabilities below −16": Case("y = LogSoftmax (x)", {"x": normal(1, 4, 30) * 8}, min_db=30),
    "a soft arg-max of 400 cells": soft_argmax(20),
    "a soft arg-max of 6,400 cells": soft_argmax(80),
    "a soft arg-max over two axes": Case(
        "e = Exp (x)  s = ReduceSum (e, both)  p = Div (e, s)  f = Flatten (p)  y = MatMul (f, grid)",
        {"x": soft_argmax(48).inputs["x"].reshape(COUNT, 1, 48, 48)},
        soft_argmax(48).constants,
        35,
    ),
    "a flat map of probabilities": Case("y = Softmax (x)", {"x": uniform(-1, 1, 1, 900)}),
    "attention over 600 tokens": Case(
        "p = Softmax (x)  y = MatMul (p, v)", {"x": normal(1, 2, 600), "v": normal(1, 600, 4) + 1}
    ),
}

CASES = READINGS | POLES | REWRITTEN_MASKS | SENTINELS | TAILS


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", CASES)
def test_the_answer_survives(name, setting):
    case, (flags, kernels) = CASES[name], SETTINGS[setting]
    assert_matches(convert(case.source, *flags), case.source, case.min_db, kernels)


@pytest.mark.parametrize("name", REWRITTEN_MASKS)
def test_a_mask_before_a_softmax_needs_no_floats(name):
    assert convert(REWRITTEN_MASKS[name].source, *FAST).float_ops == []


def test_a_huge_factor_of_a_distance_is_no_mask():
    body = "d = Mul (x, factor)  e = Mul (d, d)  m = Mul (e, huge)  t = Sub (s, m)  y = Softmax (t)"
    source = Case(body, {"x": normal(4, 6), "s": normal(4, 6, seed=1)}, {"factor": np.float32(2e-5)}).source
    assert_matches(convert(source, *FAST), source, 22)


def test_the_layers_after_a_front_end_are_integers():
    for case in (POLES["log-mel"], READINGS["of different sizes"]):
        assert convert(case.source, *FAST).all("FULLY_CONNECTED")[-1].inputs[0].type == "int8"


def test_a_long_softmax_stays_on_the_npu():
    model = convert(soft_argmax(24).source, *FAST, "--target", "ethos-u55")
    assert model.float_ops == [] and model.only("SOFTMAX").outputs[0].type == "int16"
    assert vela(model, "ethos-u55") == 0


def test_a_classifier_of_many_classes_stays_int8():
    source = Case("y = Softmax (x)", {"x": normal(1, 1000) * 4}).source
    assert convert(source, *FAST).float_ops == []


SILENT = {
    "an added epsilon": "n = ReduceL2 (h, last)  d = Add (n, tiny)  y = Div (h, d)",
    "a floor": "a = Abs (h)  n = ReduceMax (a, last)  d = Max (n, tiny)  y = Div (h, d)",
    "a power": "s = Mul (h, h)  n = ReduceMean (s, last)  d = Add (n, tiny)  r = Pow (d, power)  y = Mul (h, r)",
}


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize("guard", SILENT)
def test_an_epsilon_holds_on_silence_that_no_sample_had(guard, scheme):
    constants = {"w": weights(16, 16), "power": np.float32(-0.75)}
    source = Case(f"h = MatMul (x, w)  {SILENT[guard]}", {"x": normal(1, 16)}, constants).source
    model = convert(source, "--scheme", scheme, "--effort", "fast")
    for kernels in LITERT:
        assert not run(model, {"x": np.zeros((1, 1, 16), np.float32)}, kernels)["y"].any()
    assert_matches(model, source, 25)


def test_an_int16_root_takes_negative_inputs_that_no_sample_had():
    body = "c = Greater (x, zero)  r = Sqrt (x)  y = Where (c, r, x)"
    model = convert(Case(body, {"x": uniform(0.5, 1, 1, 8)}).source, "--scheme", "int16x8")
    signed = Case(body, {"x": uniform(-1, 1, 1, 8)}).source
    assert_matches(model, signed, 40)


def test_a_nan_that_nothing_discards_is_an_error():
    source = Case("r = Log (x)  m = Max (r, zero)  y = Tanh (m)", {"x": normal(1, 8)}).source
    assert "NaN or infinity" in refusal(source, *FAST)


IDS = np.round(uniform(1, 3000, 1, 6))
TABLE = {"table": weights(3002, 8)}
LOOK_UP = "i = Cast <to = 6> (ids)  y = Gather (table, i)"
INDICES = {
    "ids": Case(f"ids = Identity (x)  {LOOK_UP}", {"x": IDS}, TABLE),
    "shifted and clipped ids": Case(
        f"s = Add (x, one)  ids = Clip (s, two, most)  {LOOK_UP}", {"x": IDS}, TABLE | {"most": np.float32(2900)}
    ),
    "an id among features": Case(
        """ids, rest = Split <axis = 1, num_outputs = 2> (x)  i = Cast <to = 6> (ids)  e = Gather (table, i)
        f = Flatten (e)  c = Concat <axis = 1> (f, rest)  y = MatMul (c, w)""",
        {"x": np.concatenate([IDS[..., :2], normal(1, 2)], -1)},
        TABLE | {"w": weights(18, 4)},
    ),
    "an id beside more features": Case(
        """ids, rest = Split <axis = 1> (x, sizes)  i = Cast <to = 6> (ids)  e = Gather (table, i)
        f = Flatten (e)  c = Concat <axis = 1> (f, rest)  y = MatMul (c, w)""",
        {"x": np.concatenate([IDS[..., :1], normal(1, 5)], -1)},
        TABLE | {"w": weights(13, 4), "sizes": np.int64([1, 5])},
    ),
}


@pytest.mark.parametrize("target", ["litert", "micro"])
@pytest.mark.parametrize("name", INDICES)
def test_an_input_of_ids_is_exempt_from_io(name, target):
    source = INDICES[name].source
    model = convert(source, *FAST, "--io", "int8", "--target", target)
    assert (model.inputs["x"].type, model.outputs["y"].type) == ("float32", "int8")
    assert "despite --io\n  x" in model.stderr
    assert_matches(model, source, 28, SETTINGS["micro" if target == "micro" else "fast"][1])


def test_keras_ids_are_exempt_and_other_inputs_are_not():
    ids, features = keras.Input((6,), name="ids"), keras.Input((4,), name="features")
    words = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(3002, 4, mask_zero=True)(ids))
    source = keras_source(keras.Model([ids, features], words * 20 + features), ids=IDS[:8])
    model = convert(source, *FAST, "--io", "uint8")
    assert {name: tensor.type for name, tensor in model.inputs.items()} == {"ids": "float32", "features": "uint8"}
    assert_matches(model, source, 28)


PEAKS = np.float32(np.arange(2000) == np.random.default_rng(0).integers(0, 2000, (COUNT, 1, 1)))


@pytest.mark.parametrize("io", ["float32", "int8"])
def test_the_place_of_a_peak_is_exact(io):
    def build(x):
        index = tf.cast(tf.math.top_k(x, 1).indices, tf.float32)
        row = tf.floor(index / 50)
        return {"index": index, "place": tf.concat([row, index - row * 50], 1)}

    source = saved_model(build, x=PEAKS)
    results = run(convert(source, *FAST, "--io", io), source.samples)
    for name, expected in source.expected.items():
        np.testing.assert_array_equal(np.round(results[name]), expected)


def test_a_log_mel_front_end_from_tensorflow_keeps_faint_sounds():
    def build(x):
        bands = tf.signal.linear_to_mel_weight_matrix(8, 33, 16000, 80.0, 7600.0)
        return tf.math.log(tf.abs(tf.signal.stft(x[:, 0], 64, 32)) @ bands + 1e-6)

    source = saved_model(build, **POLES["log-mel"].inputs)
    results = run(convert(source, *INT8), source.samples)
    assert min(map(sqnr, source.expected["y"], results["y"])) > 25
