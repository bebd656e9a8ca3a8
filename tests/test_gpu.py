"""`--target gpu`: the forms that it writes, on the CPU and on the real accelerator."""

import functools
import os

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    assert_close,
    assert_matches,
    convert,
    onnx_graph,
    random_graph,
    random_samples,
    refusal,
    weights,
)
from support.gpu import run_on_gpu

GPU = ("--target", "gpu")
FLOAT16_DB = 45
ROWS, STEPS = {"x": (3, 7)}, {"x": (2, 3, 7)}
NORM = {"gain": weights(64), "offset": weights(64, seed=1)}
FAINT, LOUD = (random_samples({"x": (1, 5, 64)})["x"] * np.float32(size) for size in (1e-3, 3e3))
IDS = np.random.default_rng(0).integers(0, 3000, (8, 1, 6))

# The accelerator rejects each of these as it is, or takes it and computes something else.
CASES = {
    "constant column": ("y = Mul (x, c)", {"c": weights(3, 1)}, ROWS),
    "softmax of a vector": ("y = Softmax (x)", {}, {"x": (7,)}),
    "padded sequence": ("y = Pad (x, amounts)", {"amounts": [0, 1, 2, 0, 2, 1]}, STEPS),
    "top-k": ("y, places = TopK (x, k)", {"k": [6]}, ROWS),
    "reverse": ("y = Slice (x, last, far, last, last)", {"last": [-1], "far": [-99]}, STEPS),
    "cumulative sum": ("y = CumSum <exclusive = 1, reverse = 1> (x, axis)", {"axis": np.int64(0)}, ROWS),
    "log softmax": ("y = LogSoftmax (x)", {}, STEPS),
    "arg-min": ("i = ArgMin <axis = 1> (x)  y = Cast <to = 1> (i)", {}, STEPS),
    "one tensor twice": (
        "n = IsNaN (x)  z = Where (n, zero, x)  y = MatMul (z, z)",
        {"zero": np.float32(0)},
        {"x": (1, 4, 4)},
    ),
    "broadcast select": (
        "c = Less (k, zero)  y = Where (c, x, row)",
        {"zero": np.float32(0), "row": weights(7)},
        STEPS | {"k": (3, 1)},
    ),
    "broadcast product": ("y = MatMul (x, k)", {}, STEPS | {"k": (7, 5)}),
    "constant on the left": ("y = MatMul (w, x)", {"w": weights(5, 3)}, STEPS),
    "five axes": (
        """r = Reshape (x, parts)  t = Transpose <perm = [2, 0, 3, 1, 4]> (r)  q, k = Split <num_outputs = 2> (t)
        p = Mul (q, k)  y = ReduceMean <keepdims = 0> (p, first)""",
        {"parts": [2, 5, 2, 3, 4], "first": [0]},
        {"x": (2, 5, 24)},
    ),
    "transposed convolution": (
        "c = ConvTranspose <strides = [2, 2]> (x, w)  y = Relu (c)",
        {"w": weights(3, 4, 3, 3)},
        {"x": (1, 3, 4, 4)},
    ),
    "padded batch": ("y = Pad (x, amounts)", {"amounts": [1, 0, 0, 0, 0, 0, 0, 0]}, {"x": (1, 3, 2, 4)}),
    "zeros before a pool": (
        "p = Pad (x, amounts)  y = MaxPool <kernel_shape = [2, 2]> (p)",
        {"amounts": [0, 0, 1, 1, 0, 0, 1, 1]},
        {"x": (1, 3, 4, 4)},
    ),
    "zeros on one side of a pool": (
        "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], count_include_pad = 1> (x)",
        {},
        {"x": (1, 3, 8, 8)},
    ),
    "zeros joined before a pool": (
        "p = Concat <axis = 2> (x, zeros)  y = MaxPool <kernel_shape = [2]> (p)",
        {"zeros": np.zeros((1, 3, 1), "f")},
        {"x": (1, 3, 4)},
    ),
    "depth multiplier": ("y = Conv <group = 2> (x, w)", {"w": weights(4, 1, 1, 1)}, {"x": (2, 2, 5, 7)}),
    "steep leaky ReLU": ("y = LeakyRelu <alpha = -1.5> (x)", {}, ROWS),
    "embedding": ("y = Gather (table, x)", {"table": weights(3000, 8)}, {"x": IDS}),
    "loud layer norm": ("y = LayerNormalization (x, gain, offset)", NORM, {"x": LOUD}),
    "faint layer norm": ("y = LayerNormalization <epsilon = 1e-12> (x, gain, offset)", NORM, {"x": FAINT * 10}),
    "loud L2 norm": ("y = LpNormalization (x)", {}, {"x": LOUD}),
    "long mean": ("a = Add (x, ten)  y = GlobalAveragePool (a)", {"ten": np.float32(10)}, {"x": (1, 2, 128, 128)}),
    "mask": (
        "c = Less (k, zero)  m = Cast <to = 1> (c)  p = Mul (m, low)  s = Add (x, p)  y = Softmax (s)",
        {"zero": np.float32(-0.5), "low": np.float32(-1e9)},
        ROWS | {"k": (3, 7)},
    ),
    "recurrent layer": (
        "all, y = GRU <hidden_size = 4> (x, w, r)",
        {"w": weights(1, 12, 7), "r": weights(1, 12, 4)},
        STEPS,
    ),
}


@functools.cache
def case(name):
    body, constants, inputs = CASES[name]
    source = onnx_graph(body, constants, **inputs)
    return source, convert(source, *GPU, "--scheme", "float32")


def assert_suits_the_gpu(model):
    newest = {"FULLY_CONNECTED": 9, "DEQUANTIZE": 3, "TRANSPOSE_CONV": 3}
    for operator in model.operators:
        computed = [tensor for tensor in operator.inputs if tensor and not tensor.data]
        assert len(set(computed)) == len(computed) and operator.version <= newest.get(operator.name, 99)
        assert all(len(tensor.shape) <= 4 and tensor.type != "int64" for tensor in computed + operator.outputs)


@pytest.mark.parametrize("name", CASES)
def test_the_rewritten_form_is_the_same_function(name):
    source, model = case(name)
    assert_suits_the_gpu(model)
    samples = {key: source.samples[key].astype(tensor.type) for key, tensor in model.inputs.items()}
    assert_matches(model, type(source)(source.path, samples, source.expected), FLOAT_DB)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_accelerator_runs_all_of_it(name):
    source, model = case(name)
    assert_close(run_on_gpu(model, source.samples), source.expected, FLOAT16_DB)


@functools.cache
def dense_layers(scheme):
    constants = {
        "w": weights(64, 48, scale=0.2) * np.geomspace(0.02, 1, 48, dtype="f"),
        "v": weights(48, 32, scale=0.2),
        "table": weights(3000, 64),
    }
    source = onnx_graph(
        "e = Gather (table, x)  h = MatMul (e, w)  r = Relu (h)  y = MatMul (r, v)", constants, x=IDS.astype("int32")
    )
    return source, convert(source, *GPU, "--scheme", scheme, "--effort", "fast")


@functools.cache
def convolutions(scheme):
    constants = {"w": weights(128, 8, 3, 3), "d": weights(128, 1, 3, 3), "t": weights(128, 8, 2, 2)}
    body = "c = Conv (x, w)  r = Relu (c)  e = Conv <group = 128> (r, d)  y = ConvTranspose <strides = [2, 2]> (e, t)"
    source = onnx_graph(body, constants, x=(1, 8, 8, 8))
    return source, convert(source, *GPU, "--scheme", scheme, "--effort", "fast", data=source.ample_data)


@pytest.mark.parametrize("scheme", ["int8", "dynamic", "float16"])
@pytest.mark.parametrize("layers", [dense_layers, convolutions])
def test_each_scheme_has_only_old_versions(layers, scheme):
    source, model = layers(scheme)
    assert_suits_the_gpu(model)
    assert_matches(model, source, 28)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["int8", "dynamic", "float16"])
@pytest.mark.parametrize("layers", [dense_layers, convolutions])
def test_the_accelerator_runs_each_scheme(layers, scheme):
    source, model = layers(scheme)
    assert_close(run_on_gpu(model, source.samples), source.expected, 28)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", 60))))
def test_the_accelerator_runs_random_graphs(seed):
    source = random_graph(seed)
    assert_close(run_on_gpu(convert(source, *GPU, "--scheme", "float16"), source.samples), source.expected, 20)


def test_an_op_that_the_gpu_lacks_is_named():
    message = refusal(onnx_graph('["norm"] y = LRN <size = 3> (x)', x=(1, 4, 3, 3)), *GPU, "--scheme", "float32")
    assert "LOCAL_RESPONSE_NORMALIZATION  norm  it has no such op" in message


@pytest.mark.parametrize(("size", "fault"), [(1e5, "overflow"), (1e-6, "vanish")])
@pytest.mark.parametrize("scheme", ["float32", "int8"])
def test_numbers_that_float16_cannot_hold_are_named(size, fault, scheme):
    constants = {"w": weights(8, 8) * np.float32(size), "v": weights(8, 4) / np.float32(size)}
    source = onnx_graph('["first"] h = MatMul (x, w)  r = Relu (h)  y = MatMul (r, v)', constants, x=(1, 8))
    message = refusal(source, *GPU, "--scheme", scheme, data=source.ample_data)
    assert "in float16" in message and "first" in message and fault in message


@pytest.mark.parametrize("flags", [("--scheme", "int16x8"), ("--scheme", "weight-only"), ("--resizable", "batch")])
def test_options_that_the_gpu_cannot_follow_are_refused(flags):
    assert "GPU" in refusal(case("top-k")[0], *GPU, *flags, status=2)
