"""How close a model's outputs are to the expected ones."""

import numpy as np

from .runtimes import LITERT, run

FLOAT_DB = 90  # Float arithmetic in another order.
INT8_DB = 30  # A layer or two in int8. A wrong padding, stride or axis scores under 15.


def sqnr(expected, actual):
    """Signal to quantization noise ratio in dB: infinite for equal arrays, and NaN if either has a NaN."""
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    assert actual.shape == expected.shape
    noise = np.sum(np.square(np.where(expected == actual, 0, expected - actual)))
    if noise == 0:
        return np.inf
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(np.sum(np.square(expected[np.isfinite(expected)])) / noise))


def assert_close(actual, expected, min_db, label="the model"):
    """The same names and shapes; float outputs reach `min_db`, and the others are equal."""
    assert set(actual) == set(expected)
    for name, values in expected.items():
        assert actual[name].shape == values.shape, f"{name} from {label}"
        if values.dtype.kind == "f":
            score = sqnr(values, actual[name])
            assert score >= min_db, f"{name} from {label} scores {score:.1f} dB"
        else:
            np.testing.assert_array_equal(actual[name], values, f"{name} from {label}")


def assert_matches(model, source, min_db, kernels=LITERT):
    """On each kernel set, the model turns the source's samples into what the source's own framework did."""
    for kernel_set in kernels:
        assert_close(run(model, source.samples, kernel_set), source.expected, min_db, f"{kernel_set} kernels")
