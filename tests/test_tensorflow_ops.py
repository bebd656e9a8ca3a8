"""Each TensorFlow op that we read gives TensorFlow's own results in LiteRT."""

import functools
import inspect

import numpy as np
import pytest

from support import BUILTIN, FLOAT_DB, LITERT, XNNPACK, assert_matches, convert, frozen_graph, refusal, tf, weights

IMAGE = (2, 7, 6, 4)
CUBE = (1, 6, 6, 6)  # Equal sizes hide no layout mistake behind a shape error.
VOLUME = (2, 5, 6, 4, 3)
MATRIX = (3, 8)
# Chains of several ops, or steep functions, lose more in int8 than one layer does.
INT8_DB = 22

CASES = {}
FLOAT_ONLY = set()


def case(name, build, shape=IMAGE, int8=True, **more):
    """`int8=False` is for results that jump or diverge, where a rounded input rightly changes them altogether."""
    assert name not in CASES
    CASES[name] = functools.cache(lambda: frozen_graph(build, x=shape, **more))
    if not int8:
        FLOAT_ONLY.add(name)


def integers(low, high, *shape, dtype=np.int32):
    return np.random.default_rng(high).integers(low, high, (8, *shape)).astype(dtype)


def numbered(tensors):
    return {f"y{index}": tensor for index, tensor in enumerate(tensors)}


def raw(op, *operands, **attributes):
    """The op itself, where the Python API would emit a newer one."""
    function = getattr(tf.raw_ops, op)
    return function(**dict(zip(inspect.signature(function).parameters, operands, strict=False)), **attributes)


def statistics(channels):
    return [weights(channels, seed=seed) for seed in range(3)] + [weights(channels) ** 2 + 0.1]


for op in (
    "Abs Neg Square Exp Sin Cos Tan Atan Sinh Cosh Erf Erfc Expm1 Relu LeakyRelu Sigmoid Tanh Elu Selu Softplus "
    "Softsign Softmax LogSoftmax Snapshot StopGradient PreventGradient"
).split():
    case(op, lambda x, op=op: raw(op, x), MATRIX)
for op in "Sqrt Rsqrt Log Log1p Reciprocal Inv".split():
    case(op, lambda x, op=op: raw(op, x + 1.5), MATRIX)
for op in "Sign Floor Ceil Round Rint".split():
    case(op, lambda x, op=op: raw(op, x * 4), MATRIX, int8=False)
for op in "IsNan IsInf IsFinite".split():
    case(op, lambda x, op=op: raw(op, x), np.array([[0, np.nan, np.inf, -np.inf, 3e38]], np.float32), int8=False)
for op in "Add AddV2 Sub Mul Div RealDiv Maximum Minimum SquaredDifference Atan2".split():
    case(op, lambda x, z, op=op: raw(op, x, z + 1.5), (3, 1, 8), z=(4, 1))
for op in "FloorDiv FloorMod Mod TruncateMod Equal NotEqual Less LessEqual Greater GreaterEqual".split():
    case(op, lambda x, op=op: raw(op, tf.round(x * 5), [[2.0], [-3.0], [1.0]]), MATRIX, int8=False)
for op in "AddV2 Mul Div FloorDiv FloorMod TruncateMod Maximum".split():
    case(f"{op} of integers", lambda x, op=op: raw(op, x, [[2], [-3], [5]]), integers(-9, 9, *MATRIX))
for op in "Mean Sum Max Min Prod".split():
    case(op, lambda x, op=op: numbered([raw(op, x, [-1, 1]), raw(op, x, 2, keep_dims=True)]), (2, 2, 3, 1))
for op in "Any All".split():
    case(op, lambda x, op=op: raw(op, x > 0, 0), MATRIX, int8=False)
for op in "ArgMax ArgMin".split():
    case(op, lambda x, op=op: numbered([raw(op, x, 1), raw(op, x, -1, output_type=tf.int32)]), int8=False)

case("Relu6", lambda x: tf.nn.relu6(x * 8))
case("Pow", lambda x, z: tf.pow(x + 1.5, z), z=IMAGE)
case("AddN", lambda x: tf.add_n([x, x * x, tf.tanh(x), weights(*IMAGE), x]))
case("ClipByValue", lambda x: raw("ClipByValue", x, -0.25, 0.5))
case("DivNoNan", lambda x: tf.math.divide_no_nan(x, tf.round(x * 2)), int8=False)
case("Logical", lambda x: ((x > 0.5) | (x < -0.5)) & ~(x > 0.75), int8=False)
case("Select", lambda x: raw("Select", [True, False, True], x, -x), (3, 3))
case("SelectV2", lambda x: tf.where([True, False, True], x, -x), (3, 3))
case("Cast", lambda x: numbered([tf.cast(x * 9, tf.int32), tf.cast(x > 0, tf.float32)]), int8=False)
case("Cast of pixels", lambda x: tf.cast(x, tf.float32) / 255, integers(0, 256, *IMAGE, dtype=np.uint8))
case("Cumsum", lambda x: numbered([tf.cumsum(x, 1), tf.cumsum(x, -1, exclusive=True, reverse=True)]), MATRIX)
case("gelu", lambda x: numbered([tf.nn.gelu(x), tf.nn.gelu(x, approximate=True)]))
case("swish", lambda x: tf.nn.silu(x))
case("l2_normalize", lambda x: tf.nn.l2_normalize(x, -1), MATRIX)

for padding in ("SAME", "VALID"):
    for stride in (1, 2):
        at = f"{padding} by {stride}"
        window = {"strides": [1, stride, stride, 1], "padding": padding}
        deep = {"strides": [1, stride, 1, stride, 1], "padding": padding}
        case(f"Conv2D {at}", lambda x, w=window: tf.nn.conv2d(x, weights(3, 2, 4, 5), **w))
        case(f"depthwise {at}", lambda x, w=window: tf.nn.depthwise_conv2d(x, weights(3, 2, 4, 2), **w))
        case(f"MaxPool {at}", lambda x, w=window: raw("MaxPool", x, ksize=[1, 3, 2, 1], **w))
        case(f"AvgPool {at}", lambda x, w=window: raw("AvgPool", x, ksize=[1, 3, 2, 1], **w))
        case(f"patches {at}", lambda x, w=window: tf.image.extract_patches(x, [1, 2, 2, 1], rates=[1] * 4, **w))
        case(f"Conv3D {at}", lambda x, w=deep: tf.nn.conv3d(x, weights(2, 3, 2, 3, 5), **w), VOLUME)
        case(f"MaxPool3D {at}", lambda x, w=deep: tf.nn.max_pool3d(x, [1, 3, 2, 2, 1], **w), VOLUME)
        case(f"AvgPool3D {at}", lambda x, w=deep: tf.nn.avg_pool3d(x, [1, 3, 2, 2, 1], **w), VOLUME)
    case(f"atrous {padding}", lambda x, p=padding: tf.nn.atrous_conv2d(x, weights(3, 2, 4, 5), 2, p))
    case(f"dilated {padding}", lambda x, p=padding: tf.nn.conv2d(x, weights(3, 2, 4, 5), 1, p, dilations=[2, 3]))
    case(f"conv1d {padding}", lambda x, p=padding: tf.nn.conv1d(x, weights(3, 4, 5), 2, p), (2, 9, 4))

MARGINS = [[0, 0], [2, 0], [1, 1], [0, 0]]
case("Conv2D explicit", lambda x: tf.nn.conv2d(x, weights(3, 3, 4, 5), 2, MARGINS))
case("Conv2D in groups", lambda x: tf.nn.conv2d(x, weights(3, 3, 2, 6), 1, "SAME"))
case("Conv2D by computed weights", lambda x, z: tf.nn.conv2d(x, z, 1, "SAME"), z=(3, 3, 4, 5))
case("MaxPool explicit", lambda x: tf.nn.max_pool2d(x - 2, 3, 2, MARGINS))
case("MaxPoolV2", lambda x: raw("MaxPoolV2", x, [1, 2, 3, 1], [1, 2, 1, 1], padding="SAME"))
case("dilated patches", lambda x: tf.image.extract_patches(x, [1, 3, 2, 1], [1, 1, 2, 1], [1, 2, 1, 1], "SAME"))
for size, padding in [((14, 11), "SAME"), ((13, 12), "SAME"), ((15, 14), "VALID"), ((16, 15), "VALID")]:
    case(
        f"Conv2DBackpropInput {padding} to {size}",
        lambda x, s=size, p=padding: tf.nn.conv2d_transpose(x, weights(3, 4, 5, 4), [2, *s, 5], 2, p),
    )
case(
    "Conv2DBackpropInput explicit", lambda x: tf.nn.conv2d_transpose(x, weights(3, 3, 5, 4), [2, 13, 12, 5], 2, MARGINS)
)

case("MatMul", lambda x: numbered([x @ weights(8, 5), tf.matmul(x, weights(5, 8), transpose_b=True)]), MATRIX)
case("MatMul transposed", lambda x: tf.matmul(x, weights(3, 5), transpose_a=True), MATRIX)
case("MatMul of inputs", lambda x, z: tf.matmul(x, z, transpose_b=True), MATRIX, z=(5, 8))
case("BatchMatMulV2", lambda x, z: tf.matmul(x, z, adjoint_a=True), z=(7, 6, 3))
case("BatchMatMulV2 by weights", lambda x: raw("BatchMatMulV2", x, weights(4, 5)))
case("Einsum by weights", lambda x: tf.einsum("abcd,cde->abe", x, weights(6, 4, 5)))
case("Einsum of inputs", lambda x, z: tf.einsum("aecd,abcd->acbe", x, z), z=(2, 3, 6, 4))
case("tensordot", lambda x: tf.tensordot(x, weights(4, 7, 3), [[1, 3], [1, 0]]))
for layout in ("NHWC", "NCHW"):
    case(f"BiasAdd {layout}", lambda x, f=layout: tf.nn.bias_add(x, weights(6), f), CUBE)
    for op in ("FusedBatchNorm", "FusedBatchNormV3"):
        for training in (False, True):
            case(
                f"{op} {layout} training={training}",
                lambda x, op=op, f=layout, t=training: raw(op, x, *statistics(6), data_format=f, is_training=t)[0],
                CUBE,
            )
case("LRN", lambda x: numbered([tf.nn.lrn(x), tf.nn.lrn(x, 1, 2.0, 0.5, 0.75)]))

for op in ("ResizeBilinear", "ResizeNearestNeighbor"):
    for mode in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
        case(" ".join([op, *mode]), lambda x, op=op, mode=mode: raw(op, x, [3, 11], **mode))
case("DepthToSpace", lambda x: tf.nn.depth_to_space(x, 2), (1, 3, 2, 8))
case("SpaceToDepth", lambda x: tf.nn.space_to_depth(x, 2), CUBE)
case("SpaceToBatchND", lambda x: tf.space_to_batch(x, [2, 3], [[1, 0], [2, 1]]))
case("BatchToSpaceND", lambda x: tf.batch_to_space(x, [1, 2], [[1, 0], [2, 1]]))
case("SpaceToBatch", lambda x: raw("SpaceToBatch", x, [[1, 0], [0, 2]], block_size=2))
case("BatchToSpace", lambda x: raw("BatchToSpace", x, [[1, 0], [0, 2]], block_size=2), (4, 2, 3, 2))

case("Shape", lambda x: tf.reshape(x, [raw("Shape", x)[1] * raw("Rank", x), raw("Size", x) // 28]))
case("shape in float64", lambda x: x[:, : tf.cast(raw("Shape", x)[1] / 2, tf.int32)])
case("Reshape", lambda x: tf.reshape(x, [3, -1, 2]))
case("Squeeze", lambda x: numbered([tf.squeeze(x), tf.squeeze(x, -2), tf.expand_dims(x, -1)]), (1, 3, 1, 2))
case("Transpose", lambda x: tf.transpose(x, raw("InvertPermutation", [0, 2, 3, 1])), CUBE)
case("ReverseV2", lambda x: tf.reverse(x, [1, -1]), CUBE)
case("Roll", lambda x: tf.roll(x, [2, -7], [1, 2]), CUBE)
case("Pack", lambda x: numbered([tf.stack([x, -x], axis) for axis in (0, 1, -1)]), MATRIX)
case("Unpack", lambda x: numbered(tf.unstack(x, axis=-1)))
case("ConcatV2", lambda x: tf.concat([x, x[:, :0], weights(2, 3, 6, 4) / 3], -3))
case("Concat", lambda x: raw("Concat", 1, [x, -x]))
case("Split", lambda x: numbered(tf.split(x, 3, 2)))
case("SplitV", lambda x: numbered(tf.split(x, [2, -1, 1], -3)))
case("Pad", lambda x: numbered([tf.pad(x, MARGINS), tf.pad(x, MARGINS[::-1], constant_values=0.5)]))
case("MirrorPad", lambda x: numbered([tf.pad(x, MARGINS, mode) for mode in ("REFLECT", "SYMMETRIC")]))
case("Tile", lambda x: tf.tile(x, [2, 3]), MATRIX)
case("BroadcastTo", lambda x: tf.broadcast_to(x, raw("BroadcastArgs", [3, 8], [2, 1, 1])), MATRIX)
case("Fill", lambda x: tf.fill([2, 3], x[0, 0]), MATRIX)
case("ZerosLike", lambda x: tf.concat([x, raw("ZerosLike", x), raw("OnesLike", x)], 0), MATRIX)
case("Range", lambda x: x * tf.range(1, -1, -0.25), MATRIX)
case("linspace", lambda x: x * tf.linspace(-1.0, 1.0, 8), MATRIX)
case("Slice", lambda x: tf.slice(x, [1, 2, 0, 1], [-1, 3, -1, 2]))
case("StridedSlice", lambda x: numbered([x[1, ::2, -2:], x[..., None, 1], x[:, 5:1:-2, None, ::-1]]))
case("GatherV2", lambda x: tf.gather(x, [[3, 0], [1, 1]], axis=-2))
case("GatherV2 in batches", lambda x, i: tf.gather(x, i, axis=2, batch_dims=1), i=integers(0, 6, 2, 3))
case("embedding", lambda x: tf.nn.embedding_lookup(weights(9, 8), x), integers(0, 9, 2, 5, dtype=np.int64))
case("GatherNd", lambda x, i: tf.gather_nd(x, i), i=integers(0, 2, 3, 2))
case("ScatterNd", lambda x: tf.scatter_nd([[4], [0], [4]], x, [5, 8]), MATRIX)
case("OneHot", lambda x: numbered([tf.one_hot(x, 4), tf.one_hot(x, 3, 2.0, -1.0, axis=0)]), integers(-1, 5, 2, 3))
case("TopKV2", lambda x: numbered(tf.math.top_k(x, 3)), MATRIX, int8=False)
case("MatrixBandPart", lambda x: numbered([tf.linalg.band_part(x, -1, 0), tf.linalg.band_part(x, 1, 2)]))
case("spectrogram", lambda x: tf.abs(tf.signal.stft(x, 24, 8, 32)), (1, 96))
case("RFFT", lambda x: numbered(part(tf.signal.rfft(x, [6])) for part in (tf.math.real, tf.math.imag)), MATRIX)

case("FakeQuant by attributes", lambda x: raw("FakeQuantWithMinMaxArgs", x, min=-1.0, max=1.0))
case("FakeQuant that slides", lambda x: raw("FakeQuantWithMinMaxVars", x, 0.25, 1.0, narrow_range=True))
case("FakeQuant in 4 bits", lambda x: raw("FakeQuantWithMinMaxVars", x, -0.5, 1.0, num_bits=4), int8=False)
case(
    "FakeQuant by channel",
    lambda x: x @ raw("FakeQuantWithMinMaxVarsPerChannel", weights(8, 3), [-2, 0, -1], [2, 0, 1], narrow_range=True),
    MATRIX,
)
case("QuantizeAndDequantizeV2", lambda x: raw("QuantizeAndDequantizeV2", x, -0.5, 0.75, range_given=True))
case("QuantizeAndDequantizeV3", lambda x: raw("QuantizeAndDequantizeV3", x, 0.0, 0.75, 8, signed_input=False))
case(
    "QuantizeAndDequantizeV4",
    lambda x: x @ raw("QuantizeAndDequantizeV4", weights(8, 3), [0.0] * 3, [0.0] * 3, axis=1),
    MATRIX,
)


def ends(source):
    return [f"--output={name}" for name in source.expected]


@pytest.mark.parametrize("name", CASES)
def test_float(name):
    source = CASES[name]()
    # LiteRT's reference LRN leaves the last neighbour out of its sum, unlike TensorFlow and its other kernels.
    kernels = [XNNPACK, BUILTIN] if name == "LRN" else LITERT
    assert_matches(convert(source, "--scheme", "float32", *ends(source), data=None), source, FLOAT_DB, kernels)


@pytest.mark.parametrize("name", [name for name in CASES if name not in FLOAT_ONLY])
def test_int8(name):
    source = CASES[name]()
    # One of the random scales of these norms leaves its channel too faint for int8.
    poor = ["--allow-poor"] * name.endswith("NHWC training=True")
    assert_matches(convert(source, "--effort", "fast", *poor, *ends(source)), source, INT8_DB, [XNNPACK])


@pytest.mark.parametrize(
    "build, reason",
    [
        (lambda x: tf.reshape(x, tf.cast(x[0, 0, 0, :2] * 0 + [-1, 2], tf.int32)), "its shape must be constant"),
        (lambda x: raw("MaxPool", x, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID"), "the channels"),
        (lambda x: raw("QuantizeAndDequantizeV2", x, 0.0, 0.0), "finds its range at run time"),
        (lambda x: tf.nn.dropout(x, 0.5), "training=False"),
        (lambda x: tf.cast(tf.cast(x * x, tf.uint16), tf.float32), "uint16"),
    ],
)
def test_a_partly_supported_op_is_refused(build, reason):
    assert reason in refusal(frozen_graph(build, x=IMAGE), "--scheme", "float32")
