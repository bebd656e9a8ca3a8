"""Graphs on which a rewrite that is right on paper gives a wrong answer, in float32 or in LiteRT."""

import json

import numpy as np
import pytest

from support import (
    BUILTIN,
    FLOAT_DB,
    INT8_DB,
    LITERT,
    MICRO,
    XNNPACK,
    assert_close,
    assert_matches,
    convert,
    onnx_graph,
    quantize,
    run,
    scratch,
    weights,
)

EXACT = np.inf
GREATEST = np.finfo(np.float32).max


def floats(**numbers):
    return {name: np.float32(value) for name, value in numbers.items()}


def as_float(source, *flags, min_db=FLOAT_DB, kernels=LITERT):
    model = convert(source, "--scheme", "float32", *flags)
    assert_matches(model, source, min_db, kernels)
    return model


# Of x · (1 / 41), many fall just short of the whole number that x / 41 is.
STEPS = {
    "floor": "q = Div (x, c)  y = Floor (q)",
    "gather": "q = Div (x, c)  g = Gather <axis = 1> (q, order)  y = Floor (g)",
    "concat": "q = Div (x, c)  j = Concat <axis = 1> (q, x)  y = Floor (j)",
    "maximum": "q = Div (x, c)  m = ReduceMax (q, axes)  y = Floor (m)",
    "far": "q0 = Div (x, c) "
    + " ".join(f"q{step + 1} = Gather <axis = 1> (q{step}, order)" for step in range(20))
    + " y = Floor (q20)",
    "cast": "q = Div (x, c)  a = Abs (q)  y = Cast <to = 6> (a)",
    "comparison": "q = Div (x, c)  s = Gather <axis = 1> (q, order)  y = GreaterOrEqual (s, one)",
    "sign": "q = Div (x, c)  d = Sub (q, one)  y = Sign (d)",
    "chain": "a = Add (x, c)  q = Div (a, c)  s = Sub (q, one)  y = Floor (s)",
    "root": "k = Mul (x, zero)  s = Add (k, square)  r = Sqrt (s)  q = Div (x, r)  y = Floor (q)",
    "layer": "s = MatMul (x, ones)  q = Div (s, c)  y = Floor (q)",
}


@pytest.mark.parametrize("name", STEPS)
def test_a_quotient_is_exact_before_a_step(name):
    constants = floats(c=41, square=41 * 41, zero=0, one=1, ones=np.triu(np.ones((4, 4))))
    constants |= {"order": np.int64([2, 0, 3, 1]), "axes": np.int64([1])}
    multiples = 41 * np.arange(1, 33, dtype=np.float32).reshape(8, 1, 4)
    as_float(onnx_graph(STEPS[name], constants, x=multiples), min_db=EXACT)


CENTRINGS = {
    "gain and offset": "a = Sub (x, mean)  b = Div (a, std)  c = Mul (b, gain)  y = Add (c, gain)",
    "after a gather": "g = Gather <axis = 1> (x, order)  a = Sub (g, mean)  b = Div (a, std)  y = Mul (b, gain)",
    "before a layer": "a = Sub (x, mean)  b = Div (a, std)  y = MatMul (b, w)",
    "scale in the layer": "a = Sub (x, mean)  y = MatMul (a, large)",
    "two shifts": "a = Sub (x, mean)  b = Add (a, std)  y = Div (b, std)",
}


@pytest.mark.parametrize("mean", [5.137, 48.137])
@pytest.mark.parametrize("name", CENTRINGS)
def test_centring_comes_before_scaling(name, mean):
    constants = floats(mean=mean, std=1e-4, gain=[1.3, 0.7], w=weights(2, 3), large=weights(2, 3, scale=1e4))
    source = onnx_graph(CENTRINGS[name], constants | {"order": np.int64([1, 0])}, x=mean + weights(8, 1, 2, scale=1e-4))
    as_float(source)


def normalization(guard, scale):
    body = f"q = Mul (x, x)  s = ReduceSum (q, axes)  {guard}  r = Sqrt (g)  y = Div (x, r)"
    return onnx_graph(body, floats(tiny=1e-24, usual=1e-12) | {"axes": np.int64([1])}, x=weights(32, 1, 8, scale=scale))


@pytest.mark.parametrize("guard", ["g = Identity (s)", "g = Max (s, tiny)", "g = Add (s, usual)", "g = Max (s, usual)"])
@pytest.mark.parametrize("scale", [4e-9, 4e-7])
def test_a_normalization_keeps_its_own_epsilon(guard, scale):
    as_float(normalization(guard, scale))


def test_integers_take_the_builtin_normalization_unless_the_vectors_are_faint():
    source = normalization("g = Max (s, tiny)", 1)
    model = convert(source)
    assert "L2_NORMALIZATION" in model.ops
    assert_matches(model, source, INT8_DB)
    assert "L2_NORMALIZATION" not in convert(normalization("g = Max (s, tiny)", 4e-9), "--allow-poor").ops


def large_integers(seed):
    """Of both signs, and of every size up to 2^62."""
    rng = np.random.default_rng(seed)
    return (rng.integers(1, 2**62, (8, 2, 16)) >> rng.integers(0, 62, (8, 2, 16)) | 1) * rng.choice([-1, 1], (8, 2, 16))


@pytest.mark.parametrize(
    "body",
    [
        "y = Div (x, thousand)",
        "y = Div (x, z)",
        "y = Div (thousand, x)",
        "y = ArgMax <axis = 1> (x)",
        "y = ArgMin <axis = 0, keepdims = 0> (x)",
        "b = Mod (x, thousand)  y = Pow (b, five)",
        "b = Mod (x, thousand)  e = Mod (z, five)  y = Pow (b, e)",
    ],
)
def test_int64_keeps_all_its_bits(body):
    constants = {"thousand": np.int64(1000), "five": np.int64(5)}
    model = as_float(onnx_graph(body, constants, x=large_integers(0), z=large_integers(1)))
    assert "warning" not in model.stderr


def test_an_int64_index_is_divided_in_int32():
    source = onnx_graph("i = ArgMax <axis = 1> (x)  y = Div (i, seven)", {"seven": np.int64(7)}, x=(2, 49))
    assert "DIV" in as_float(source).ops


def test_large_integers_survive_a_resize():
    ids = np.random.default_rng(0).integers(2**24, 2**31, (2, 1, 2, 3, 4), np.int32)
    as_float(onnx_graph("y = Resize (x, , , sizes)", {"sizes": np.int64([1, 2, 6, 8])}, x=ids))


INFINITIES = {
    "either": "q = Div (one, x)  i = IsInf (q)  y = Where (i, one, q)",
    "negative": "q = Div (minus, x)  i = IsInf <detect_positive = 0> (q)  y = Where (i, one, q)",
    "less": "q = Div (one, x)  i = Less (q, infinity)  y = Where (i, q, one)",
    "mirrored": "q = Div (one, x)  i = Greater (infinity, q)  y = Where (i, q, one)",
    "clipped": "l = Log (x)  c = Clip (l, least, greatest)  y = Mul (c, x)",
    "clipped below": "l = Log (x)  c = Max (l, least)  y = Mul (c, x)",
}


@pytest.mark.parametrize("name", INFINITIES)
def test_every_kernel_set_sees_an_infinity(name):
    constants = floats(one=1, minus=-1, infinity=np.inf, least=-GREATEST, greatest=GREATEST)
    as_float(onnx_graph(INFINITIES[name], constants, x=np.float32([[[0, 2, 0.25]]])))


def test_a_mask_of_the_greatest_float_is_not_infinite():
    body = "m = Add (x, mask)  i = IsInf (m)  y = Cast <to = 1> (i)"
    as_float(onnx_graph(body, floats(mask=[0, -GREATEST]), x=(1, 2)), min_db=EXACT)


def test_an_infinite_bound_is_no_op():
    source = onnx_graph("a = Tanh (x)  b = Min (a, top)  y = Max (low, b)", floats(top=np.inf, low=-np.inf), x=(1, 8))
    assert as_float(source).ops == ["TANH"]


@pytest.mark.parametrize("scheme", ["float32", "int8"])
def test_a_transposed_matrix_times_itself(scheme):
    source = onnx_graph("a = Tanh (x)  t = Transpose <perm = [0, 2, 1, 3]> (a)  y = MatMul (t, t)", x=(1, 4, 4, 4))
    assert_matches(convert(source, "--scheme", scheme), source, FLOAT_DB if scheme == "float32" else INT8_DB)


@pytest.mark.parametrize("scheme", ["float32", "int8", "int16x8"])
@pytest.mark.parametrize("op", ["Add (r, c)", "Sub (c, r)", "Mul (r, c)", "Softmax (r)"])
def test_a_tensor_is_not_overwritten_through_its_reshape(op, scheme):
    body = f"u = MatMul (x, w)  t = Add (u, x)  r = Reshape (t, rows)  a = {op}  k = Reshape (a, flat)  y = Add (t, k)"
    constants = {"w": weights(16, 16) / 4, "c": weights(4, 4), "rows": np.int64([1, 4, 4]), "flat": np.int64([1, 16])}
    source = onnx_graph(body, constants, x=(1, 16))
    model = convert(source, "--scheme", scheme)
    assert_matches(model, source, FLOAT_DB if scheme == "float32" else INT8_DB, [XNNPACK, BUILTIN])


def test_a_float_conversion_reports_what_its_rewrites_cost():
    """TFLite Micro has no GELU, and its stand-in is near, not exact."""
    source = onnx_graph("y = Gelu (x)", x=weights(4, 1, 256))
    model = convert(source, "--scheme", "float32", "--target", "micro", "--json")
    claimed = json.loads(model.stdout)["outputs"][0]["sqnr"]
    results = run(model, source.samples, MICRO)
    assert_close(results, source.expected, claimed - 1)
    with pytest.raises(AssertionError):
        assert_close(results, source.expected, claimed + 1)


def test_a_rewrite_that_loses_the_signal_is_refused_by_name():
    """Nothing in this graph shows that its inputs hardly vary, so the shift is folded into the layer."""
    constants = floats(mean=5.137) | {"w": weights(8, 4)}
    source = onnx_graph("a = Sub (x, mean)  y = MatMul (a, w)", constants, x=5.137 + weights(8, 1, 8, scale=2e-5))
    samples, floats_only = ("--data", source.data), ("--scheme", "float32")
    converted = convert(source, *floats_only, "--allow-poor")
    assert "fold_into_layer_after" in converted.stderr
    for command in (
        [source.path, *floats_only, "-o", scratch("model.tflite")],
        ["run", source.path, "-o", scratch("outputs.npz")],
        ["compare", source.path, converted.path],
        ["calibrate", source.path, "-o", scratch("statistics")],
    ):
        message = quantize(*command, *samples, status=1).stderr
        assert "scales/fold_into_layer_after changes output y" in message
        # Those two have no such option.
        assert ("--allow-poor" in message) == (command[0] not in ("run", "compare"))


def test_erf_reaches_its_limits():
    x = np.float32([[[-30, -6, -4.2, 4.2, 6, 30]]] * 4)
    source = onnx_graph("y = Erf (x)", x=x)
    model = convert(source, "--scheme", "float32")
    for kernels in LITERT:
        assert np.abs(run(model, source.samples, kernels)["y"] - source.expected["y"]).max() < 2e-7


@pytest.mark.parametrize("ending", ["y = Log (s)", "t = ReduceSum (s, last)  y = Div (s, t)"])
def test_the_tail_of_a_softplus_is_kept_where_it_is_magnified(ending):
    x = weights(8, 1, 8) + np.linspace(-30, 4, 8, dtype=np.float32)[:, None, None]
    as_float(onnx_graph(f"s = Softplus (x)  {ending}", {"last": np.int64([-1])} if "last" in ending else {}, x=x))
