"""`quantize run` gives exactly what LiteRT's reference kernels and TFLite Micro give, op by op.

The models are written with LiteRT's own schema classes, so that scales are arbitrary and no converter is involved.
"""

import zlib
from dataclasses import dataclass, replace

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from support import MICRO, REFERENCE, quantize, run, save_samples, scratch

COPIES = 6  # Of the op in each model, each with scales of its own.
SAMPLES = 4
IMAGE = (1, 9, 8, 11)
SAME = schema.Padding.SAME
RELU6 = schema.ActivationFunctionType.RELU6
BOTH = (REFERENCE, MICRO)
EVERYWHERE = {"int8": BOTH, "int16": BOTH}
BYTES_ONLY = {"int8": BOTH}
LITERT_ONLY = {"int8": [REFERENCE], "int16": [REFERENCE]}
WIDE_IN_LITERT = {"int8": BOTH, "int16": [REFERENCE]}


@dataclass
class Operand:
    type: str
    shape: tuple
    scales: tuple = ()
    zero: int = 0
    axis: int = 0
    values: np.ndarray = None
    is_constant: bool = False


class Builder:
    """A model of unconnected ops, whose activations have one type."""

    def __init__(self, dtype, seed):
        self.dtype, self.limits, self.random = dtype, np.iinfo(dtype), np.random.default_rng(seed)
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.graph.outputs = [], [], [], []
        self.buffers, self.samples, self.code = [schema.BufferT()], {}, None

    def output(self, shape, spread=4.0):
        scale = spread * self.random.uniform(0.5, 1.5) / self.limits.max
        return Operand(self.dtype, shape, (scale,), int(self.random.integers(-60, 60)) if self.dtype == "int8" else 0)

    def input(self, shape, spread=4.0, positive=False):
        operand = self.output(shape, spread)
        least = operand.zero + 1 if positive else self.limits.min
        return replace(operand, values=self.random.integers(least, self.limits.max + 1, (SAMPLES, *shape), self.dtype))

    def fixed(self, shape, narrow):
        """An output whose parameters the runtimes dictate; `narrow` are those of int8."""
        scale, zero = narrow if self.dtype == "int8" else (1 / 32768, 0)
        return Operand(self.dtype, shape, (scale,), zero)

    def weights_and_bias(self, x, shape, axis, per_channel=True, stored="int8"):
        limit, channels = 127 if stored == "int8" else 7, shape[axis]
        scales = (
            self.random.uniform(0.5, 2, channels if per_channel else 1) / limit / np.sqrt(np.prod(shape) / channels)
        )
        levels = self.random.integers(-limit, limit + 1, shape, "int8")
        bias_type = "int32" if self.dtype == "int8" else "int64"
        bias = (self.random.normal(size=channels) / scales / x.scales[0]).astype(bias_type)
        return [
            Operand(stored, shape, tuple(scales), 0, axis, levels, True),
            Operand(bias_type, (channels,), tuple(scales * x.scales[0]), 0, 0, bias, True),
        ]

    def add(self, op, inputs, output, table=None, **options):
        self.code, operator = getattr(schema.BuiltinOperator, op), schema.OperatorT()
        operator.inputs = [self._tensor(operand) for operand in inputs]
        operator.outputs = [self._tensor(replace(output, values=None))]
        if table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")()
            assert set(options) <= set(vars(operator.builtinOptions))
            vars(operator.builtinOptions).update(options)
        self.graph.operators.append(operator)
        self.graph.outputs += operator.outputs

    def save(self):
        model, code, builder = schema.ModelT(), schema.OperatorCodeT(), flatbuffers.Builder()
        code.builtinCode, code.deprecatedBuiltinCode = self.code, min(self.code, 127)
        model.version, model.operatorCodes, model.subgraphs, model.buffers = 3, [code], [self.graph], self.buffers
        builder.Finish(model.Pack(builder), b"TFL3")
        path = scratch("ops.tflite")
        path.write_bytes(builder.Output())
        return path

    def _tensor(self, operand):
        tensor, index = schema.TensorT(), len(self.graph.tensors)
        tensor.name, tensor.shape = f"t{index}", list(operand.shape)
        tensor.type = getattr(schema.TensorType, operand.type.upper())
        if operand.scales:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale, tensor.quantization.quantizedDimension = list(operand.scales), operand.axis
            tensor.quantization.zeroPoint = [operand.zero] * len(operand.scales)
        if operand.is_constant:
            data = operand.values.reshape(-1).view("uint8")
            tensor.buffer = len(self.buffers)
            self.buffers.append(schema.BufferT())
            self.buffers[-1].data = (data[::2] & 15) | (data[1::2] << 4) if operand.type == "int4" else data
        elif operand.values is not None:
            self.graph.inputs.append(index)
            self.samples[tensor.name] = operand.values
        self.graph.tensors.append(tensor)
        return index


def integers(*values):
    return Operand("int32", (len(values),), values=np.array(values, "int32"), is_constant=True)


def conv(b, stored="int8", per_channel=True):
    x = b.input(IMAGE)
    operands = [x, *b.weights_and_bias(x, (20, 3, 3, 11), 0, per_channel, stored)]
    options = {"padding": SAME, "strideH": 2, "strideW": 1, "dilationWFactor": 2, "fusedActivationFunction": RELU6}
    b.add("CONV_2D", operands, b.output((1, 5, 8, 20), 8), "Conv2D", **options)


def depthwise(b, stored="int8"):
    x = b.input(IMAGE)
    operands = [x, *b.weights_and_bias(x, (1, 3, 3, 22), 3, stored=stored)]
    options = {"padding": SAME, "strideH": 1, "strideW": 2, "depthMultiplier": 2}
    b.add("DEPTHWISE_CONV_2D", operands, b.output((1, 9, 4, 22)), "DepthwiseConv2D", **options)


def transposed(b):
    x, shape = b.input(IMAGE), (1, 18, 16, 6)
    weights, bias = b.weights_and_bias(x, (6, 3, 4, 11), 0)
    options = {"padding": SAME, "strideH": 2, "strideW": 2}
    b.add("TRANSPOSE_CONV", [integers(*shape), weights, x, bias], b.output(shape), "TransposeConv", **options)


def dense(b, stored="int8", per_channel=True):
    x = b.input((40, 300))
    operands = [x, *b.weights_and_bias(x, (50, 300), 0, per_channel, stored)]
    b.add("FULLY_CONNECTED", operands, b.output((40, 50)), "FullyConnected")


def matmul(b):
    operands = [b.input((2, 30, 33), 1), b.input((1, 20, 33), 1)]
    b.add("BATCH_MATMUL", operands, b.output((2, 30, 20)), "BatchMatMul", adjY=True)


def unary(op, table=None, positive=False, narrow=None, spread=4.0, **options):
    def build(b):
        shape = (32, 100)
        output = b.fixed(shape, narrow) if narrow else b.output(shape)
        b.add(op, [b.input(shape, spread, positive)], output, table, **options)

    return build


def binary(op, table=None, second=(8, 1), positive=False, **options):
    def build(b):
        b.add(op, [b.input(IMAGE), b.input(second, 2, positive)], b.output(IMAGE, 8), table, **options)

    return build


def keeping_scale(op, shape, table=None, extra=(), **options):
    def build(b):
        x = b.input(IMAGE)
        b.add(op, [x, *extra], replace(x, shape=shape), table, **options)

    return build


def pool(op):
    options = {"padding": SAME, "strideH": 2, "strideW": 2, "filterHeight": 3, "filterWidth": 4}
    return keeping_scale(op, (1, 5, 4, 11), "Pool2D", fusedActivationFunction=RELU6, **options)


def resize(**options):
    return keeping_scale("RESIZE_BILINEAR", (1, 20, 5, 11), "ResizeBilinear", [integers(20, 5)], **options)


def reduce(op, axes, spread):
    def build(b):
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(IMAGE))
        b.add(op, [b.input(IMAGE), integers(*axes)], b.output(shape, spread), "Reducer", keepDims=True)

    return build


def maximum(b):
    x = b.input(IMAGE)
    b.add("MAXIMUM", [x, replace(x, values=b.input(IMAGE).values)], x)


def greater(b):
    b.add("GREATER", [b.input(IMAGE, 0.05), b.input(IMAGE, 0.05)], Operand("bool", IMAGE))


def requantize(dtype):
    return lambda b: b.add("QUANTIZE", [b.input(IMAGE)], Builder(dtype, b.random).output(IMAGE))


def from_floats(b):
    output = b.output(IMAGE)
    half_steps = b.random.integers(-300, 300, (SAMPLES, *IMAGE)) * output.scales[0] / 2
    b.add("QUANTIZE", [Operand("float32", IMAGE, values=half_steps.astype("float32"))], output)


CASES = {
    "conv": (conv, EVERYWHERE),
    "conv_per_tensor": (lambda b: conv(b, per_channel=False), EVERYWHERE),
    "conv_int4": (lambda b: conv(b, "int4"), BYTES_ONLY),
    "depthwise": (depthwise, EVERYWHERE),
    "depthwise_int4": (lambda b: depthwise(b, "int4"), BYTES_ONLY),
    "transposed": (transposed, EVERYWHERE),
    "dense": (dense, EVERYWHERE),
    "dense_per_tensor": (lambda b: dense(b, per_channel=False), EVERYWHERE),
    "dense_int4": (lambda b: dense(b, "int4", per_channel=False), BYTES_ONLY),
    "matmul": (matmul, EVERYWHERE),
    "add": (binary("ADD", "Add", IMAGE, potScaleInt16=False), EVERYWHERE),
    "add_broadcast": (binary("ADD", "Add", (11,), potScaleInt16=False, fusedActivationFunction=RELU6), EVERYWHERE),
    "sub": (binary("SUB", "Sub", potScaleInt16=False), EVERYWHERE),
    "mul": (binary("MUL", "Mul"), EVERYWHERE),
    "div": (binary("DIV", "Div", IMAGE, positive=True), WIDE_IN_LITERT),
    "prelu": (binary("PRELU", second=(1, 1, 11)), BYTES_ONLY),
    "squared_difference": (binary("SQUARED_DIFFERENCE"), {"int8": BOTH, "int16": [MICRO]}),
    "maximum": (maximum, EVERYWHERE),
    "greater": (greater, BYTES_ONLY),
    "relu": (unary("RELU"), EVERYWHERE),
    "relu6": (keeping_scale("RELU6", IMAGE), EVERYWHERE),
    "relu6_rescaling": (unary("RELU6", spread=8), LITERT_ONLY),
    "leaky_relu": (unary("LEAKY_RELU", "LeakyRelu", alpha=0.3), EVERYWHERE),
    "abs": (unary("ABS"), EVERYWHERE),
    "hard_swish": (unary("HARD_SWISH"), BYTES_ONLY),
    "hard_swish_small": (unary("HARD_SWISH", spread=1), BYTES_ONLY),
    "hard_swish_large": (unary("HARD_SWISH", spread=40), BYTES_ONLY),
    "rsqrt": (unary("RSQRT", positive=True), EVERYWHERE),
    "sqrt": (unary("SQRT", positive=True), LITERT_ONLY),
    "logistic": (unary("LOGISTIC", narrow=(1 / 256, -128), spread=12), EVERYWHERE),
    "tanh": (unary("TANH", narrow=(1 / 128, 0), spread=6), EVERYWHERE),
    "elu": (unary("ELU"), BYTES_ONLY),
    "exp": (unary("EXP", spread=2), LITERT_ONLY),
    "log": (unary("LOG"), LITERT_ONLY),
    "gelu": (unary("GELU", "Gelu"), LITERT_ONLY),
    "gelu_tanh": (unary("GELU", "Gelu", approximate=True), LITERT_ONLY),
    "softmax": (unary("SOFTMAX", "Softmax", narrow=(1 / 256, -128), spread=20, beta=0.7), EVERYWHERE),
    "l2_normalization": (unary("L2_NORMALIZATION", "L2Norm", narrow=(1 / 128, 0)), BYTES_ONLY),
    "max_pool": (pool("MAX_POOL_2D"), EVERYWHERE),
    "average_pool": (pool("AVERAGE_POOL_2D"), EVERYWHERE),
    "resize": (resize(), WIDE_IN_LITERT),
    "resize_corners": (resize(alignCorners=True), WIDE_IN_LITERT),
    "resize_half_pixel": (resize(halfPixelCenters=True), WIDE_IN_LITERT),
    "mean_of_image": (reduce("MEAN", (1, 2), 4), EVERYWHERE),
    "mean_of_channels": (reduce("MEAN", (3,), 2), EVERYWHERE),
    "mean_keeping_scale": (keeping_scale("MEAN", (1, 11), "Reducer", [integers(1, 2)]), EVERYWHERE),
    "sum": (reduce("SUM", (1, 3), 300), EVERYWHERE),
    "to_int8": (requantize("int8"), EVERYWHERE),
    "to_uint8": (requantize("uint8"), BYTES_ONLY),
    "to_int16": (requantize("int16"), EVERYWHERE),
    "from_floats": (from_floats, EVERYWHERE),
    "to_floats": (lambda b: b.add("DEQUANTIZE", [b.input(IMAGE)], Operand("float32", IMAGE)), EVERYWHERE),
}


def run_ours(path, samples, kernels):
    """The outputs by name, and what was printed to standard error."""
    output = scratch("outputs.npz")
    process = quantize("run", path, "--data", save_samples(samples), "-o", output, "--kernels", kernels)
    return dict(np.load(output)), process.stderr


@pytest.mark.parametrize(
    ("name", "dtype", "kernels"),
    [(name, dtype, kernels) for name, (_, where) in CASES.items() for dtype in where for kernels in where[dtype]],
)
def test_run_equals_the_runtime(name, dtype, kernels):
    builder = Builder(dtype, zlib.crc32(name.encode()))
    for _ in range(COPIES):
        CASES[name][0](builder)
    path = builder.save()
    actual, warnings = run_ours(path, builder.samples, kernels)
    for output, expected in run(path, builder.samples, kernels, raw=True).items():
        assert len(np.unique(expected)) > 1
        np.testing.assert_array_equal(actual[output].reshape(expected.shape), expected, strict=True)
    assert "warning" not in warnings


def test_an_op_that_is_only_approximated_is_close_and_named():
    builder = Builder("int8", 0)
    unary("LOG_SOFTMAX", narrow=(1 / 16, 127))(builder)
    path = builder.save()
    actual, warnings = run_ours(path, builder.samples, REFERENCE)
    [(output, expected)] = run(path, builder.samples, REFERENCE, raw=True).items()
    assert np.abs(actual[output].reshape(expected.shape).astype(int) - expected).max() <= 1
    assert "warning" in warnings
    assert "LOG_SOFTMAX" in warnings
