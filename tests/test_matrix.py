"""The conversion matrix: every kind of weighted layer, from every format, to every scheme.

Frozen graphs get the full cross with float, Q/DQ and int8. The other formats, schemes and efforts get cases in which
every pair of settings meets at least once.
"""

import functools
import itertools
from dataclasses import astuple, dataclass, replace

import numpy as np
import pytest

from support import BUILTIN, FLOAT_DB, INT8_DB, LITERT, XNNPACK, Source, assert_matches, convert
from support.layers import all_layers, build

LAYERS = list(all_layers())
MAIN_OPS = {
    "conv": "CONV_2D",
    "depthwise": "DEPTHWISE_CONV_2D",
    "dense": "FULLY_CONNECTED",
    "transposed": "TRANSPOSE_CONV",
}
WIDE = 128  # Input channels that give every kind of layer enough weights to be worth compressing.


@dataclass(frozen=True)
class Scheme:
    name: str
    flags: str
    min_db: float
    activations: str  # The types that the layer reads and writes,
    weights: str  # that its weights are stored in,
    bias: str  # and of its bias.
    per_channel: bool = True
    dequantized_weights: bool = False

    def __str__(self):
        return self.name


FLOAT = Scheme("float32", "--scheme float32", FLOAT_DB, "float32", "float32", "float32")
INT8 = Scheme("int8", "", INT8_DB, "int8", "int8", "int32")
QDQ = Scheme("qdq", "--keep-qdq", INT8_DB, "float32", "int8", "float32", dequantized_weights=True)


def per_tensor(scheme):
    return replace(scheme, name=f"{scheme}-per-tensor", flags=f"{scheme.flags} --per-tensor", per_channel=False)


MAIN_SCHEMES = [FLOAT, QDQ, per_tensor(QDQ), INT8, per_tensor(INT8)]

# Rounding normally distributed weights costs about 43 dB at 8 bits, 18 dB at 4 and 73 dB in float16. A clamp then
# takes away up to 6 dB of signal.
INT4_DB = 11
OTHER_SCHEMES = [
    Scheme("int16x8", "--scheme int16x8", 36, "int16", "int8", "int64"),
    Scheme("dynamic", "--scheme dynamic", INT8_DB, "float32", "int8", "float32"),
    Scheme("weight-only", "--scheme weight-only", 36, "float32", "int8", "float32", dequantized_weights=True),
    Scheme("float16", "--scheme float16", 65, "float32", "float16", "float32", dequantized_weights=True),
    Scheme("int4", "--weight-bits 4", INT4_DB, "int8", "int4", "int32"),
    Scheme(
        "weight-only-int4",
        "--scheme weight-only --weight-bits 4",
        INT4_DB,
        "float32",
        "int4",
        "float32",
        dequantized_weights=True,
    ),
]

source_of = functools.cache(build)


def pairwise(layers, schemes):
    """A few (layer, scheme) cases, chosen greedily until every pair of settings that can occur together does."""
    pairs = {
        (layer, scheme): set(itertools.combinations(enumerate((*astuple(layer), scheme.name)), 2))
        for layer, scheme in itertools.product(layers, schemes)
    }
    missing = set().union(*pairs.values())
    cases = []
    while missing:
        cases.append(max(pairs, key=lambda case: len(pairs[case] & missing)))
        missing -= pairs[cases[-1]]
    return cases


def expected_ops(layer):
    main = MAIN_OPS[layer.kind]
    if layer.padding != "explicit":
        return [main]
    return [main, "SLICE"] if layer.kind == "transposed" else ["PAD", main]


def assert_lowered(model, layer, scheme):
    """Everything is fused into one op, whose tensors have the scheme's types."""
    if scheme.activations != "float32":
        assert model.ops == ["QUANTIZE", *expected_ops(layer), "DEQUANTIZE"]
    else:
        assert (model.compute_ops if scheme.dequantized_weights else model.ops) == expected_ops(layer)
    op = model.only(MAIN_OPS[layer.kind])
    assert op.activation == layer.activation.upper()
    x, kernel, bias = (op.inputs[position] for position in ((2, 1, 3) if layer.kind == "transposed" else (0, 1, 2)))
    if scheme.dequantized_weights:
        (kernel,) = model.producer(kernel).inputs
    assert [tensor.type for tensor in (x, *op.outputs)] == [scheme.activations] * 2
    assert (kernel.type, bias.type) == (scheme.weights, scheme.bias)
    if scheme.weights.startswith("int"):
        assert len(kernel.scales) == (layer.output_channels if scheme.per_channel else 1)
        assert not kernel.zero_points.any()
    if "--keep-qdq" in scheme.flags:
        assert (model.ops[:2], model.ops[-2:]) == (["QUANTIZE", "DEQUANTIZE"],) * 2


def channels_last(source):
    """The source as a model converted with `--channels-last` should behave."""
    samples, expected = (
        {name: np.moveaxis(values, 2, -1) for name, values in tensors.items()}
        for tensors in (source.samples, source.expected)
    )
    return Source(source.path, samples, expected)


def check(layer, scheme, source_format, effort="fast"):
    source = source_of(layer, source_format)
    flags = ["--effort", effort, *scheme.flags.split()]
    if source_format in ("onnx", "pt2"):
        model, source = convert(source, "--channels-last", *flags, data=source.ample_data), channels_last(source)
    else:
        model = convert(source, *flags, data=source.ample_data)
    assert_lowered(model, layer, scheme)
    assert_matches(model, source, scheme.min_db, LITERT)


@pytest.mark.parametrize("scheme", MAIN_SCHEMES, ids=str)
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_frozen_graph(layer, scheme):
    check(layer, scheme, "frozen")


@pytest.mark.parametrize(
    "source_format", ["tflite", "savedmodel", "keras", "h5", "onnx", pytest.param("pt2", marks=pytest.mark.pytorch)]
)
@pytest.mark.parametrize(("layer", "scheme"), pairwise(LAYERS, MAIN_SCHEMES), ids=str)
def test_other_formats(layer, scheme, source_format):
    check(layer, scheme, source_format, "balanced")


@pytest.mark.parametrize(("layer", "scheme"), pairwise(LAYERS, [INT8, per_tensor(INT8)]), ids=str)
def test_best_effort(layer, scheme):
    check(layer, scheme, "frozen", "best")


@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.parametrize(("layer", "scheme"), pairwise(LAYERS, OTHER_SCHEMES), ids=str)
def test_other_schemes(layer, scheme, effort):
    if (layer.kind, scheme.weights) == ("transposed", "int4"):  # It has no 4-bit kernel, and keeps 8 in every scheme.
        scheme = replace(scheme, weights="int8", min_db=INT8_DB)
    if (layer.kind, scheme.name) == ("depthwise", "dynamic"):  # XNNPACK would not take the hybrid form.
        scheme = replace(scheme, dequantized_weights=True)
    check(replace(layer, channels=WIDE), scheme, "frozen", effort)


@pytest.mark.parametrize("block_size", [32, 64])
@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer.kind == "dense"], ids=str)
def test_blockwise(layer, block_size):
    source = source_of(replace(layer, channels=WIDE), "frozen")
    model = convert(source, "--scheme", "dynamic", "--weight-bits", 4, "--block-size", block_size)
    assert model.ops == ["FULLY_CONNECTED"]
    kernel = model.operators[0].inputs[1]
    blocks = model.raw.subgraphs[0].tensors[model.tensors.index(kernel)].quantization.details
    scales = model.tensors[blocks.scales]
    assert (kernel.type, blocks.blockSize) == ("int4", block_size)
    assert (scales.type, scales.shape) == ("float16", (layer.output_channels, WIDE // block_size))
    assert_matches(model, source, INT4_DB, (XNNPACK, BUILTIN))  # The reference kernels have no blockwise form.


@pytest.mark.parametrize("kind", MAIN_OPS)
def test_the_layers_reach_both_ends_of_relu6(kind):
    layer = next(layer for layer in LAYERS if (layer.kind, layer.activation) == (kind, "relu6"))
    expected = source_of(layer, "frozen").expected["y"]
    assert (expected.min(), expected.max()) == (0, 6)
