"""Each Keras layer and op against Keras itself: versions 2 and 3, as `.keras` and as `.h5`."""

from dataclasses import dataclass

import numpy as np
import pytest

from support import FLOAT_DB, assert_matches, convert, tf
from support.keras_sources import SUFFIXES, functional, saved

# Some cases chain many layers in int8. A wrong padding, stride or axis scores under 15.
CHAIN_DB = 20

IMAGE, CUBE, SEQUENCE, VECTOR = (7, 8, 4), (4, 4, 4), (5, 4), (6,)
FIRST = {"data_format": "channels_first"}
# Token ids, with padding (0) at the end, at the start and in the middle.
TOKENS = np.array([[3, 1, 0, 0, 0], [0, 0, 2, 5, 4], [1, 0, 6, 0, 2], [6, 5, 4, 3, 2]], np.int32)[:, None]
PADDED = np.random.default_rng(0).uniform(-1, 1, (4, 1, 5, 4)).astype(np.float32) * (TOKENS[..., None] > 0)
BYTES = np.random.default_rng(0).integers(0, 256, (4, 1, 4, 8, 3), np.uint8)
SOUNDS = np.random.default_rng(0).integers(-20000, 20000, (4, 1, 6), np.int16)


@dataclass
class Case:
    build: object
    inputs: tuple
    versions: tuple = (2, 3)
    int8: bool = True
    suffixes: tuple = SUFFIXES
    float_ops: frozenset = frozenset()  # Those that have no exact integer kernel.
    traced: bool = False


def graph(build, *inputs, **options):
    return Case(build, inputs, **options)


def layer(shape, name, *arguments, versions=(2, 3), float_ops=frozenset(), **options):
    return Case(lambda k, x: getattr(k.layers, name)(*arguments, **options)(x), (shape,), versions, float_ops=float_ops)


def merging(name, *shapes, **options):
    return Case(lambda k, *xs: getattr(k.layers, name)(**options)(list(xs)), shapes)


def activations(names, **options):
    return graph(lambda k, x: [k.layers.Activation(name)(x * 4) for name in names.split()], VECTOR, **options)


def masked(build, *inputs, **options):
    def embedded(k, ids, *others):
        return build(k.layers, k.layers.Embedding(7, 4, mask_zero=True)(ids), *others)

    return graph(embedded, TOKENS, *inputs, **options)


def attention(*inputs, settings=(), **arguments):
    return graph(
        lambda k, *xs: k.layers.MultiHeadAttention(2, 3, **dict(settings))(xs[0], *xs[1:] or xs, **arguments), *inputs
    )


def float_model(k, build, shape):
    x = k.Input(shape)
    return k.Model(x, build(x))


def self_attention_block(n, x):
    return n.LayerNormalization()(n.Add()([x, n.MultiHeadAttention(2, 3)(x, x)]))


def masked_merges(n, x, y):
    y = n.Masking()(y)
    merged = [n.Multiply()([x, y]), n.Maximum()([x, y, x]), n.Minimum()([y, x]), n.Concatenate(1)([x, y])]
    return [*merged, *(n.GRU(2)(sequence) for sequence in merged)]


def keras_ops(build, *inputs, **options):
    return graph(lambda k, *xs: build(k.ops, *xs), *inputs, versions=(3,), **options)


def tensorflow_ops(build, *inputs, **options):
    return graph(lambda k, *xs: build(*xs), *inputs, versions=(2,), **options)


SEQUENCES = {"return_sequences": True}
STATE = {"return_state": True}

CASES = {
    "dense": layer(SEQUENCE, "Dense", 3, "relu"),
    "dense without bias": layer(VECTOR, "Dense", 3, "softmax", use_bias=False),
    "dense with a layer as activation": graph(lambda k, x: k.layers.Dense(3, k.layers.LeakyReLU(0.1))(x), VECTOR),
    "einsum dense": layer(SEQUENCE, "EinsumDense", "abc,cde->abde", (5, 2, 3), "tanh", "de"),
    "einsum dense with an ellipsis": layer(SEQUENCE, "EinsumDense", "...x,xy->...y", 3),
    "lora": graph(
        lambda k, x: k.layers.Dense(3, lora_rank=2, lora_alpha=5)(
            k.Sequential([k.layers.Conv1D(3, 2, lora_rank=2), k.layers.Dense(4)])(
                k.layers.EinsumDense("abc,cd->abd", (5, 4), lora_rank=1)(k.layers.Embedding(7, 4, lora_rank=3)(x))
            )
        ),
        TOKENS,
        versions=(3,),
    ),
    "integer dtypes": graph(
        lambda k, x: [
            k.layers.Identity(dtype="uint8")(abs(x) * 200),
            k.layers.Activation("relu", dtype="int32")(x * 9),
            k.layers.Add(dtype="int32")([x * 9, x * 5]),
            k.layers.Flatten(dtype="bool")(k.layers.ReLU()(x)),
        ],
        VECTOR,
        int8=False,
    ),
    "integers into a float model": graph(
        lambda k, x: float_model(k, lambda sound: sound * sound, VECTOR)(x), SOUNDS, int8=False
    ),
    "ids into a float model": graph(
        lambda k, x: float_model(k, lambda ids: k.layers.Embedding(7, 4)(k.layers.Flatten()(ids)), (5,))(x), TOKENS
    ),
    "embedding": layer(TOKENS, "Embedding", 7, 4),
    "embedding of float ids": layer(TOKENS.astype(np.float32), "Embedding", 7, 4, float_ops={"CAST"}),
    "conv": layer(IMAGE, "Conv2D", 5, (3, 2), (2, 1), "same", activation="relu"),
    "conv dilated and grouped": layer(IMAGE, "Conv2D", 6, 3, dilation_rate=(2, 1), groups=2, use_bias=False),
    "conv 1d": layer(SEQUENCE, "Conv1D", 3, 2, 2, "same", activation="relu"),
    "conv causal": layer(SEQUENCE, "Conv1D", 3, 3, padding="causal", dilation_rate=2),
    "depthwise": layer(IMAGE, "DepthwiseConv2D", 3, 2, "same", 2),
    "depthwise 1d": layer(SEQUENCE, "DepthwiseConv1D", 3, depth_multiplier=2),
    "separable": layer(IMAGE, "SeparableConv2D", 5, (2, 3), padding="same", dilation_rate=2, depth_multiplier=2),
    "separable 1d": layer(SEQUENCE, "SeparableConv1D", 3, 2, 2, activation="tanh"),
    "transposed": layer(IMAGE, "Conv2DTranspose", 3, (3, 4), (2, 3), "same"),
    "transposed with gaps": layer(IMAGE, "Conv2DTranspose", 3, (2, 3), (3, 2)),
    "transposed with output padding": layer(IMAGE, "Conv2DTranspose", 3, (3, 4), 2, "same", output_padding=(0, 1)),
    "transposed valid with output padding": layer(IMAGE, "Conv2DTranspose", 3, 3, 2, output_padding=1),
    "transposed 1d": layer(SEQUENCE, "Conv1DTranspose", 3, 3, 2, "same"),
    "max pool": layer(IMAGE, "MaxPooling2D", 3, 2, "same"),
    "average pool": layer(IMAGE, "AveragePooling2D", (3, 2), (2, 1), "same"),
    "pools 1d": graph(lambda k, x: [k.layers.MaxPooling1D()(x), k.layers.AveragePooling1D(3, 1, "same")(x)], SEQUENCE),
    "global average": layer(IMAGE, "GlobalAveragePooling2D", keepdims=True),
    "global max": layer(SEQUENCE, "GlobalMaxPooling1D"),
    "upsampling": layer(IMAGE, "UpSampling2D", (2, 3)),
    "upsampling bilinear": layer(IMAGE, "UpSampling2D", (3, 2), interpolation="bilinear"),
    "upsampling 1d": layer(SEQUENCE, "UpSampling1D", 3),
    "resizing": layer(IMAGE, "Resizing", 3, 11),
    "resizing nearest": layer(IMAGE, "Resizing", 10, 3, "nearest"),
    "center crop": layer(IMAGE, "CenterCrop", 4, 5),
    "center crop of a smaller image": layer(IMAGE, "CenterCrop", 9, 5),
    "resizing with a crop": layer(IMAGE, "Resizing", 3, 11, crop_to_aspect_ratio=True),
    "resizing with margins": layer(IMAGE, "Resizing", 9, 4, pad_to_aspect_ratio=True, fill_value=0.5, versions=(3,)),
    "resizing bytes": graph(lambda k, x: k.layers.Resizing(3, 5)(x), BYTES, int8=False, traced=True),
    "resizing to bytes": graph(lambda k, x: k.layers.Resizing(8, 16, dtype="uint8")(x), BYTES, int8=False, traced=True),
    "upsampling bytes": graph(
        lambda k, x: [k.layers.UpSampling2D(interpolation=method)(x) for method in ("nearest", "bilinear")],
        BYTES,
        int8=False,
    ),
    # On its processor, TensorFlow convolves and pools channels-first images only for Keras 3.
    "first conv": layer(CUBE, "Conv2D", 4, 3, padding="same", activation="softmax", versions=(3,), **FIRST),
    "first conv 1d": layer((4, 4), "Conv1D", 4, 2, versions=(3,), **FIRST),
    "first pool": layer(CUBE, "AveragePooling2D", (2, 1), versions=(3,), **FIRST),
    "first global pool": layer(CUBE, "GlobalMaxPooling2D", keepdims=True, **FIRST),
    "first upsampling": layer(CUBE, "UpSampling2D", (1, 2), **FIRST),
    "first padding": layer(CUBE, "ZeroPadding2D", ((1, 0), (2, 3)), **FIRST),
    "first flatten": layer(CUBE, "Flatten", **FIRST),
    "batch norm": layer(IMAGE, "BatchNormalization"),
    "batch norm without scale": layer(CUBE, "BatchNormalization", 1, scale=False),
    "batch norm without center": layer(VECTOR, "BatchNormalization", center=False),
    "batch renormalization": graph(
        lambda k, x: k.Sequential([k.layers.BatchNormalization(renorm=True), k.layers.Dense(3)])(x), VECTOR
    ),
    "layer norm": layer(SEQUENCE, "LayerNormalization"),
    "layer norm over two axes": layer(CUBE, "LayerNormalization", [1, 3], center=False),
    "group norm": layer(CUBE, "GroupNormalization", 2),
    "first group norm": layer(CUBE, "GroupNormalization", 2, axis=1, scale=False),
    "rms norm": layer(SEQUENCE, "RMSNormalization", versions=(3,)),
    "unit norm": layer(CUBE, "UnitNormalization", 2),
    "adapted normalization": layer(CUBE, "Normalization", axis=1),
    "stated normalization": layer(CUBE, "Normalization", mean=[1, 2, 3, 4], variance=[4, 3, 2, 1], invert=True),
    "rescaling": layer(CUBE, "Rescaling", [1.0, 2.0, 3.0, 4.0], -1),
    "activations": activations("relu sigmoid hard_sigmoid tanh elu selu gelu swish softplus mish"),
    "keras functions as activations": graph(
        lambda k, x: [k.layers.Dense(3, f)(x) for f in (k.ops.silu, k.ops.gelu, k.ops.softmax, k.ops.exp)],
        VECTOR,
        versions=(3,),
    ),
    "tensorflow functions as activations": graph(
        lambda k, x: [k.layers.Dense(3, f)(x) for f in (tf.nn.silu, tf.nn.gelu, tf.nn.softmax, tf.nn.leaky_relu)],
        VECTOR,
    ),
    "functions in a cell": graph(
        lambda k, x: k.layers.GRU(3, k.ops.silu, k.ops.hard_sigmoid)(x), SEQUENCE, versions=(3,)
    ),
    "softsign": layer(VECTOR, "Activation", "softsign", float_ops={"DIV"}),
    "more activations": activations("relu6 leaky_relu hard_silu hard_tanh celu log_softmax", versions=(3,)),
    "exponential": layer(VECTOR, "Activation", "exponential"),
    "relu": layer(VECTOR, "ReLU", 0.5, 0.1),
    "relu with a threshold": layer(VECTOR, "ReLU", 0.8, 0.2, 0.3, float_ops={"GREATER"}),
    "thresholded relu": layer(VECTOR, "ThresholdedReLU", 0.3, versions=(2,), float_ops={"GREATER"}),
    "leaky relu": layer(VECTOR, "LeakyReLU"),
    "elu": layer(VECTOR, "ELU", 0.5),
    "prelu": layer(CUBE, "PReLU", shared_axes=[1, 2]),
    "softmax": layer(CUBE, "Softmax", 1),
    "reshape": layer(IMAGE, "Reshape", (-1, 2)),
    "permute": layer(CUBE, "Permute", (2, 3, 1)),
    "repeat": layer(VECTOR, "RepeatVector", 3),
    "padding 1d": layer(SEQUENCE, "ZeroPadding1D", (1, 2)),
    "cropping": layer(IMAGE, "Cropping2D", ((1, 2), (3, 0))),
    "training only": graph(
        lambda k, x: k.layers.RandomFlip()(k.layers.RandomRotation(0.2)(k.layers.SpatialDropout2D(0.5)(x * 2))), IMAGE
    ),
    "add": merging("Add", CUBE, CUBE, (4,)),
    "subtract": merging("Subtract", CUBE, CUBE),
    "multiply": merging("Multiply", CUBE, (4, 4)),
    "average": merging("Average", VECTOR, VECTOR, VECTOR),
    "maximum": merging("Maximum", VECTOR, VECTOR),
    "minimum": merging("Minimum", VECTOR, VECTOR),
    "concatenate": merging("Concatenate", CUBE, CUBE, axis=2),
    "dot": merging("Dot", (4, 4), (4, 4), axes=(1, 2)),
    "cosine": merging("Dot", VECTOR, VECTOR, axes=-1, normalize=True),
    "self attention": attention(SEQUENCE),
    "causal attention": attention(SEQUENCE, use_causal_mask=True, return_attention_scores=True),
    "cross attention": attention(SEQUENCE, (3, 6), (3, 2), settings={"value_dim": 5, "output_shape": (2, 3)}),
    "attention over an image": attention((2, 3, 4), settings={"use_bias": False}, return_attention_scores=True),
    "dot attention": merging("Attention", SEQUENCE, (3, 4), use_scale=True),
    "additive attention": merging("AdditiveAttention", SEQUENCE, (3, 4), (3, 4)),
    "lstm": layer(SEQUENCE, "LSTM", 3, **SEQUENCES, **STATE),
    "lstm backwards": layer(SEQUENCE, "LSTM", 3, "relu", "hard_sigmoid", use_bias=False, go_backwards=True),
    "gru": layer(SEQUENCE, "GRU", 3, go_backwards=True, **SEQUENCES),
    "gru reset before": layer(SEQUENCE, "GRU", 3, reset_after=False),
    "simple rnn": layer(SEQUENCE, "SimpleRNN", 3, **STATE),
    "rnn of a cell": graph(lambda k, x: k.layers.RNN(k.layers.GRUCell(3))(x), SEQUENCE),
    "lstm with a state": graph(
        lambda k, x, *state: k.layers.LSTM(3)(x, initial_state=list(state)), SEQUENCE, (3,), (3,)
    ),
    "bidirectional": graph(lambda k, x: k.layers.Bidirectional(k.layers.LSTM(3, **SEQUENCES, **STATE))(x), SEQUENCE),
    "bidirectional with a state": graph(
        lambda k, x, *state: k.layers.Bidirectional(k.layers.GRU(3), "ave")(x, initial_state=list(state)),
        *(SEQUENCE, (3,), (3,)),
    ),
    "bidirectional unmerged": graph(lambda k, x: k.layers.Bidirectional(k.layers.SimpleRNN(3), None)(x), SEQUENCE),
    "time distributed": graph(lambda k, x: k.layers.TimeDistributed(k.layers.Conv1D(3, 2))(x), CUBE),
    "masked lstm": masked(lambda n, x: n.GRU(3)(n.Dropout(0.1)(n.Dense(4)(n.LSTM(3, **SEQUENCES)(x))))),
    "masked with a state": masked(lambda n, x, h: n.GRU(3, **SEQUENCES)(x, initial_state=h), PADDED[:, :, 2, :3]),
    "masked bidirectional": masked(lambda n, x: n.Bidirectional(n.LSTM(3, **SEQUENCES))(x)),
    "masked average": masked(
        lambda n, x: n.GlobalAveragePooling1D()(n.LayerNormalization()(x)), float_ops={"CAST", "DIV"}
    ),
    "masked attention": masked(lambda n, x: n.MultiHeadAttention(2, 3)(x, x)),
    "masked attention with dropout": masked(lambda n, x: n.MultiHeadAttention(2, 3, dropout=0.1)(x, x)),
    "masked time distributed": masked(lambda n, x: n.GRU(3)(n.TimeDistributed(n.Dense(3))(x))),
    "masked stack": masked(lambda n, x: n.GRU(3)(n.Bidirectional(n.GRU(2, **SEQUENCES))(x))),
    "masked residual": masked(lambda n, x: n.Add()([x, n.MultiHeadAttention(2, 3)(x, x)])),
    "masked transformer": masked(lambda n, x: n.GRU(3)(self_attention_block(n, self_attention_block(n, x)))),
    "masked values with a mask of their own": masked(
        lambda n, x, kept: n.MultiHeadAttention(2, 3)(x, x, value_mask=kept), TOKENS[::-1] > 0, versions=(3,)
    ),
    "masked single heads": masked(
        lambda n, x, y: [
            n.GRU(3)(n.Attention()([x, n.Masking()(y)])),
            n.AdditiveAttention()([x, n.Masking()(y)], use_causal_mask=True),
        ],
        PADDED[::-1],
        int8=False,
    ),
    "masked merges": masked(masked_merges, PADDED[::-1], int8=False),
    "masked preprocessing": masked(
        lambda n, x: n.GRU(3)(n.GroupNormalization(2)(n.Identity()(n.Rescaling(2.0)(n.Normalization()(x))))),
        versions=(3,),
    ),
    "masked sum": masked(lambda n, x, y: n.GRU(3)(n.Add()([x, y])), PADDED[::-1]),
    "two masks": masked(
        lambda n, x, y: n.GRU(3)(n.Concatenate()([x, n.Masking()(y)])), PADDED[::-1], float_ops={"NOT_EQUAL"}
    ),
    "mask dropped by a convolution": masked(lambda n, x: n.GRU(3)(n.Conv1D(3, 1)(x))),
    "masking": graph(lambda k, x: k.layers.LSTM(3)(k.layers.Masking()(x)), PADDED, float_ops={"NOT_EQUAL"}),
    "arithmetic": graph(lambda k, x, y: [(2 - x) * y / 3 + np.arange(6, dtype=np.float32), -abs(x)], VECTOR, VECTOR),
    "indexing": graph(lambda k, x: [x[:, 1:, None, ::-2, 0], x[:, -1]], IMAGE),
    "indexing with an ellipsis": graph(lambda k, x: x[..., 1:3], IMAGE, suffixes=(".h5",)),
    "keras reductions": keras_ops(lambda o, x: [o.mean(x, (1, 2)), o.max(x, -1, True), o.sum(x), o.std(x, 1)], CUBE),
    "keras shapes": keras_ops(
        lambda o, x: [
            o.squeeze(o.expand_dims(o.transpose(x, (0, 3, 1, 2)), 2), 2),
            o.concatenate(o.split(o.swapaxes(x, 1, 2), [1, 3], 2)[::-1], 2),
            o.stack(o.unstack(o.reshape(x, (-1, 2, 32)), axis=1), -1),
            o.pad(o.flip(x, 1), ((0, 0), (1, 2), (0, 1), (0, 0)), "reflect"),
            o.tile(o.take(x, [3, -2], 2), (1, 2, 1, 1)),
        ],
        CUBE,
    ),
    "keras functions": keras_ops(
        lambda o, x: [o.gelu(x), o.relu6(x), o.silu(x), o.softmax(x, 1), o.clip(x, -0.5, np.inf), o.sqrt(o.exp(x))],
        CUBE,
    ),
    "keras products": keras_ops(lambda o, x, y: [x @ y, o.einsum("bij,bik->bkj", x, y)], (4, 4), (4, 4)),
    "keras images": keras_ops(lambda o, x: [o.image.resize(x, (3, 9)), o.max_pool(x, 2), o.normalize(x)], CUBE),
    "keras resizing": keras_ops(
        lambda o, x: [
            o.image.resize(x, (8, 16)),
            o.image.resize(x, (5, 5), "nearest", crop_to_aspect_ratio=True),
            o.image.resize(x, (16, 16), pad_to_aspect_ratio=True, fill_value=7),
        ],
        BYTES,
        int8=False,
    ),
    "keras logic": keras_ops(
        lambda o, x, y: [abs(x) ** y, o.where(x > y, x, 0), o.argmax(x, -1), o.cast(x * 9, "int32") // 2],
        VECTOR,
        VECTOR,
        int8=False,
    ),
    "tensorflow reductions": tensorflow_ops(lambda x: [tf.reduce_mean(x, (1, 2)), tf.reduce_max(x, -1, True)], CUBE),
    "tensorflow shapes": tensorflow_ops(
        lambda x: [
            tf.squeeze(tf.expand_dims(tf.transpose(x, (0, 3, 1, 2)), 2), 2),
            tf.concat(tf.split(x, [1, -1], 2)[::-1], 2),
            tf.stack(tf.unstack(tf.reshape(x, (tf.shape(x)[0], 2, 32)), axis=1), -1),
            tf.pad(tf.reverse(x, [1]), ((0, 0), (1, 2), (0, 1), (0, 0)), "SYMMETRIC"),
            tf.tile(tf.gather(x, [3, 2], axis=2), (1, 2, 1, 1)),
        ],
        CUBE,
    ),
    "tensorflow functions": tensorflow_ops(
        lambda x: [
            *(tf.nn.gelu(x), tf.nn.relu6(x), tf.nn.silu(x), tf.nn.softmax(x), tf.nn.leaky_relu(x), tf.sigmoid(x)),
            *(tf.clip_by_value(x, -0.5, 0.2), tf.matmul(x, x, transpose_b=True), tf.math.l2_normalize(x, -1)),
            *(tf.image.resize(x, (3, 9)), tf.nn.depth_to_space(x, 2)),
            tf.image.resize(x[:, 1:], (7, 7), preserve_aspect_ratio=True),
        ],
        CUBE,
    ),
    "tensorflow logic": tensorflow_ops(
        lambda x, y: [tf.where(x > y, x, 0.0), tf.argmax(x, -1), tf.cast(x * 9, tf.int32) // 2],
        VECTOR,
        VECTOR,
        int8=False,
    ),
}


@pytest.mark.parametrize(("name", "version"), [(name, version) for name in CASES for version in CASES[name].versions])
def test_layer_matches_keras(name, version):
    case = CASES[name]
    sources = saved(*functional(version, case.build, *case.inputs), case.suffixes, traced=case.traced)
    for source in sources:
        assert_matches(convert(source, "--scheme", "float32", data=None), source, FLOAT_DB)
    if case.int8 and version == case.versions[-1]:
        io = "float32" if "CAST" in case.float_ops else "int8"
        # Random weights can leave one channel too faint for int8.
        model = convert(sources[0], "--effort", "fast", "--io", io, "--allow-poor")
        assert set(model.float_ops) <= case.float_ops
        assert_matches(model, sources[0], CHAIN_DB)
