"""Functions whose textbook formula cancels or overflows. Each element is judged by its own size, since a ratio in dB
would hide the small ones."""

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    INT8_DB,
    LITERT,
    MICRO,
    assert_matches,
    convert,
    frozen_graph,
    keras,
    keras_source,
    onnx_graph,
    run,
    tf,
    weights,
)

FLOAT = ("--scheme", "float32")


def both_signs(magnitudes):
    return np.concatenate([magnitudes, -magnitudes])


MAGNITUDES = np.concatenate([np.logspace(-30, 37, 135), np.linspace(0, 80, 641)])
ANY = both_signs(MAGNITUDES)
MODERATE = ANY[abs(ANY) <= 80]
BELOW_ONE = both_signs(np.concatenate([np.logspace(-30, -0.01, 300), 1 - np.logspace(-7, -1, 20)]))
ABOVE_MINUS_ONE = np.concatenate([MAGNITUDES, BELOW_ONE])
ABOVE_ONE = 1 + MAGNITUDES


def sample(values):
    return np.float32(values)[None, None]


def assert_each_matches(source, *flags, kernels=LITERT):
    model = convert(source, *FLOAT, *flags)
    for kernel_set in kernels:
        for name, got in run(model, source.samples, kernel_set).items():
            np.testing.assert_allclose(got, source.expected[name], rtol=1e-4, atol=1e-35, err_msg=kernel_set)


def mish(x):
    return x * tf.tanh(tf.nn.softplus(x))


TENSORFLOW = {
    "softplus": ANY,
    "log_sigmoid": ANY,
    "erfc": ANY,
    "asinh": ANY,
    "expm1": ANY[ANY <= 80],
    "sinh": MODERATE,
    "cosh": MODERATE,
    "log1p": ABOVE_MINUS_ONE,
    "acosh": ABOVE_ONE,
    "atanh": BELOW_ONE,
}


@pytest.mark.parametrize("name", TENSORFLOW)
def test_a_tensorflow_function_keeps_its_tails(name):
    source = frozen_graph(lambda x: getattr(tf.math, name)(x), x=sample(TENSORFLOW[name]))
    assert_each_matches(source)
    assert_each_matches(source, "--target", "micro", kernels=[MICRO])


@pytest.mark.parametrize("name", ["asin", "acos"])
def test_an_inverse_sine_keeps_its_ends(name):
    assert_each_matches(frozen_graph(lambda x: getattr(tf.math, name)(x), x=sample(BELOW_ONE)))


@pytest.mark.parametrize("name", ["xlogy", "xlog1py"])
def test_a_product_with_a_logarithm_is_zero_where_its_factor_is(name):
    x, z = sample([0, 0, 0, 2, -3, 1e6]), sample([0, -1, -5, 1e-20, 7, 1e-7])
    assert_each_matches(frozen_graph(lambda x, z: getattr(tf.math, name)(x, z), x=x, z=z))


ONNX = {"Softplus": ANY, "Mish": ANY, "Asinh": ANY, "Sinh": MODERATE, "Acosh": ABOVE_ONE, "Atanh": BELOW_ONE}


@pytest.mark.parametrize("op", ONNX)
def test_an_onnx_function_keeps_its_tails(op):
    assert_each_matches(onnx_graph(f"y = {op} (x)", x=sample(ONNX[op])))


def keras_function(function, x):
    given = keras.Input(x.shape[2:], name="x")
    return keras_source(keras.Model(given, function(given)), x=x)


KERAS_NAMES = {"asinh": "arcsinh", "acosh": "arccosh", "atanh": "arctanh"}


@pytest.mark.parametrize("name", TENSORFLOW)
def test_a_keras_op_keeps_its_tails(name):
    assert_each_matches(keras_function(getattr(keras.ops, KERAS_NAMES.get(name, name)), sample(TENSORFLOW[name])))


@pytest.mark.parametrize("name", ["softplus", "mish", "log_sigmoid"])
def test_a_keras_activation_keeps_its_tails(name):
    assert_each_matches(keras_function(keras.layers.Activation(name), sample(ANY)))


@pytest.mark.parametrize("scale", [1, 1e3, 1e30])
def test_a_logarithm_of_a_sum_of_powers_does_not_overflow(scale):
    x = weights(8, 1, 3, 5, scale=scale)
    for function in (lambda x: keras.ops.logsumexp(x, -1), lambda x: keras.ops.logaddexp(x, x[:, :1])):
        source = keras_function(function, x)
        assert_matches(convert(source, *FLOAT), source, FLOAT_DB)


def fading(*shape):
    """Samples from silence to 1e12."""
    scales = np.float32([0, 1e-15, 1e-12, 1e-9, 1e-7, 1e-5, 1, 1e12])
    return weights(8, *shape) * scales.reshape(-1, *[1] * len(shape))


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("p", [1, 2])
def test_an_onnx_norm_has_no_floor(p, axis):
    assert_each_matches(onnx_graph(f"y = LpNormalization <p = {p}, axis = {axis}> (x)", x=fading(1, 4, 6)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: keras.layers.UnitNormalization()(x),
        lambda x: keras.layers.UnitNormalization([1, 2])(x),
        lambda x: keras.ops.normalize(x),
        lambda x: keras.ops.normalize(x, 1, epsilon=1e-3),
    ],
    ids=["layer", "layer on two axes", "op", "op with an epsilon"],
)
def test_a_keras_norm_has_its_own_floor(function):
    assert_each_matches(keras_function(function, fading(1, 4, 6)))


def test_a_norm_along_another_axis_takes_the_builtin_in_int8():
    source = onnx_graph("n = LpNormalization <axis = 1> (x)  y = Tanh (n)", x=(1, 4, 6))
    model = convert(source)
    assert "L2_NORMALIZATION" in model.ops
    assert_matches(model, source, INT8_DB)


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        (lambda x: tf.nn.softplus(x), ["ABS", "LOGISTIC", "LOG", "RELU", "SUB"]),
        (mish, ["ABS", "LOGISTIC", "LOG", "RELU", "SUB", "TANH", "MUL"]),
        (lambda x: 0.5 * x * tf.math.erfc(x * -(0.5**0.5)), ["GELU"]),
        (lambda x: tf.math.log1p(x * x), ["MUL", "ADD", "LOG"]),
    ],
    ids=["softplus", "mish", "gelu", "log1p"],
)
def test_ordinary_values_take_the_short_form_in_int8(function, ops):
    source = frozen_graph(lambda x: function(x @ weights(16, 32, scale=0.4)), x=(1, 16))
    model = convert(source)
    assert sorted(model.ops) == sorted(["QUANTIZE", "FULLY_CONNECTED", *ops, "DEQUANTIZE"])
    assert_matches(model, source, INT8_DB)


FAINT = {
    "log1p": (lambda x: tf.math.log1p(x), 0, 1e-7),
    "expm1": (lambda x: tf.math.expm1(x), 0, 1e-7),
    "erfc": (lambda x: tf.math.erfc(x), 4.5, 0.05),
    "softplus": (lambda x: tf.nn.softplus(x), -20, 0.3),
    "mish": (mish, -20, 0.3),
    "gelu": (lambda x: tf.nn.gelu(x), -6, 0.05),
}


@pytest.mark.parametrize("name", FAINT)
def test_samples_in_a_tail_get_the_full_form(name):
    function, centre, spread = FAINT[name]
    source = frozen_graph(function, x=weights(32, 1, 16, scale=spread) + np.float32(centre))
    assert_each_matches(source)
    assert_matches(convert(source), source, min_db=20)  # One step of the input moves such a tail by a sixth.
