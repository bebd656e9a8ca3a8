"""Values at the ends of their types, and at the poles of functions, where a builtin and its framework part ways."""

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    LITERT,
    assert_matches,
    convert,
    float_tflite,
    frozen_graph,
    onnx_graph,
    quantize,
    run,
    scratch,
    tf,
)

FLOAT = ("--scheme", "float32")
EXACT = np.inf


def check(source, min_db=EXACT):
    model = convert(source, *FLOAT)
    assert_matches(model, source, min_db)
    return model


def ends(dtype):
    limits = np.iinfo(dtype)
    return np.array([[limits.min, limits.min + 1, 0, 1, 5, 100, limits.max - 1, limits.max]], dtype)


TENTHS = np.float32([[0.3, 0.5, 0.7, 1, 2, -1, 255]])


def test_tensorflow_rounds_a_quotient_before_its_floor():
    check(frozen_graph(lambda x: x // 0.1, x=TENTHS))


def test_tflite_takes_the_floor_of_the_exact_quotient():
    source = float_tflite(lambda x: x // 0.1, x=TENTHS)
    check(source)
    outputs = scratch("outputs.npz")
    quantize("run", source.path, "--data", source.data, "-o", outputs)
    np.testing.assert_array_equal(np.load(outputs)["y"].ravel(), source.expected["y"].ravel())


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_least_integer_has_a_remainder(dtype):
    divisors = np.array([[7], [-7], [np.iinfo(dtype).min], [np.iinfo(dtype).max]], dtype)
    check(frozen_graph(lambda x: tf.truncatemod(x, divisors), x=ends(dtype)))
    check(onnx_graph("y = Mod <fmod = 1> (x, d)", {"d": divisors}, x=ends(dtype)))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_least_integer_is_the_smallest(dtype):
    check(onnx_graph("y, at = TopK <largest = 0> (x, k)", {"k": np.int64([3])}, ("y", "at"), x=ends(dtype)))


def test_a_whole_power_of_an_integer_keeps_its_last_digits():
    check(onnx_graph("y = Pow (x, two)", {"two": np.float32(2)}, x=np.int64([[-3, 4097, 46339]])))


def test_a_range_of_nanoseconds_keeps_its_last_digits():
    start = 1_700_000_000_000_000_001
    check(frozen_graph(lambda x: tf.range(start, start + 8, 2, tf.int64) - x, x=np.int64([[0, 1, 2, start]])))


def test_a_cast_to_float64_gets_a_warning():
    source = onnx_graph("wide = Cast <to = 11> (x)  root = Sqrt (wide)  y = Cast <to = 1> (root)", x=TENTHS**2)
    assert "casts to double" in check(source, FLOAT_DB).stderr


@pytest.mark.parametrize("mask", [np.finfo(np.float32).min, 1e30])
def test_the_sigmoid_of_a_mask_is_a_number(mask):
    body = "is_kept = Less (x, half)  masked = Where (is_kept, x, mask)  y = Sigmoid (masked)"
    check(onnx_graph(body, {"half": np.float32(0.5), "mask": np.float32(mask)}, x=(2, 8)), FLOAT_DB)


@pytest.mark.parametrize(
    "ending", ["is_alone = IsInf (r)  y = Where (is_alone, zero, r)", "y = Min (r, ten)"], ids=["tested", "capped"]
)
def test_the_inverse_root_of_zero_is_infinite(ending):
    constants = {"power": np.float32(-0.5), "zero": np.float32(0), "ten": np.float32(10)}
    check(onnx_graph(f"r = Pow (x, power)  {ending}", constants, x=np.float32([[0, 1, 4, 0, 9]])), FLOAT_DB)


@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("size", [(4, 5), (14, 18)])
def test_bytes_are_interpolated_to_within_a_level(size, antialias):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 1, 3, 7, 9), np.uint8)
    body = f'y = Resize <mode = "linear", antialias = {antialias}> (x, , , sizes)'
    source = onnx_graph(body, {"sizes": np.int64([1, 3, *size])}, x=pixels)
    model = convert(source, *FLOAT)
    for kernels in LITERT:
        errors = run(model, source.samples, kernels)["y"].astype(int) - source.expected["y"]
        assert abs(errors).max() <= 1
        # Rounding in place of truncating, or the reverse, would be half a level off on average.
        assert abs(errors.mean()) < 0.25
