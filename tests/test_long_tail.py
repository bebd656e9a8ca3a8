"""Layers and ops that few models have, each against its own framework."""

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    assert_matches,
    convert,
    frozen_graph,
    keras,
    keras_source,
    onnx_graph,
    random_samples,
    run,
    saved_model,
    tf,
    weights,
)
from support.keras_sources import functional, saved

FLOAT = ("--scheme", "float32")
TOKENS = np.random.default_rng(0).choice([0, 10, 25, 300, 7, 99, -4], (8, 1, 5))
IMAGE, VOLUME, VIDEO = (9, 7, 3), (5, 6, 4, 2), (3, 6, 5, 2)

KERAS_LAYERS = {
    "Conv3D": (lambda L: L.Conv3D(3, (2, 3, 2), (2, 1, 2), "same", activation="relu"), VOLUME),
    "dilated Conv3D": (lambda L: L.Conv3D(3, 2, dilation_rate=2), VOLUME),
    "Conv3DTranspose": (lambda L: L.Conv3DTranspose(3, (3, 2, 3), (2, 3, 1), "same"), VOLUME),
    "valid Conv3DTranspose": (lambda L: L.Conv3DTranspose(3, 3, 2), VOLUME),
    "MaxPooling3D": (lambda L: L.MaxPooling3D((2, 3, 2), padding="same"), VOLUME),
    "AveragePooling3D": (lambda L: L.AveragePooling3D(2, 1, "same"), VOLUME),
    "UpSampling3D": (lambda L: L.UpSampling3D((2, 1, 3)), VOLUME),
    "ConvLSTM2D": (lambda L: L.ConvLSTM2D(3, 3, 2, return_sequences=True, return_state=True), VIDEO),
    "ConvLSTM1D": (lambda L: L.ConvLSTM1D(3, 2, padding="same", go_backwards=True), IMAGE),
    "bicubic": (lambda L: L.Resizing(13, 5, "bicubic"), IMAGE),
    "lanczos5": (lambda L: L.Resizing(5, 12, "lanczos5"), IMAGE),
    "Discretization": (lambda L: L.Discretization([-0.5, 0.0, 0.4]), (6,)),
    "one-hot Discretization": (lambda L: L.Discretization([-0.5, 0.4], output_mode="one_hot"), (1,)),
    "IntegerLookup": (lambda L: L.IntegerLookup(vocabulary=[10, 300, 25]), TOKENS),
    "masked IntegerLookup": (lambda L: L.IntegerLookup(vocabulary=[10, 300], mask_token=0, num_oov_indices=3), TOKENS),
    "padded IntegerLookup": (
        lambda L: L.IntegerLookup(max_tokens=6, vocabulary=[10, 7], output_mode="multi_hot", pad_to_max_tokens=True),
        TOKENS,
    ),
    "counting IntegerLookup": (
        lambda L: L.IntegerLookup(vocabulary=[10, 7], mask_token=0, output_mode="count"),
        TOKENS,
    ),
    "CategoryEncoding": (lambda L: L.CategoryEncoding(4), TOKENS % 4),
}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", KERAS_LAYERS)
def test_keras_layer(name, version):
    layer, given = KERAS_LAYERS[name]
    model, samples = functional(version, lambda keras, x: layer(keras.layers)(x), given)
    for source in saved(model, samples, [".keras"] if "Lookup" in name else [".keras", ".h5"]):
        assert_matches(convert(source, *FLOAT), source, FLOAT_DB)


def test_an_adapted_vocabulary_is_read_from_the_archive():
    first, second, x = (
        keras.layers.IntegerLookup(),
        keras.layers.IntegerLookup(),
        keras.Input((5,), dtype="int64", name="x"),
    )
    first.adapt(TOKENS[:2, 0])
    second.adapt(TOKENS[5:6, 0])
    source = keras_source(keras.Model(x, [first(x), second(x)]), x=TOKENS)
    assert_matches(convert(source, *FLOAT), source, FLOAT_DB)


def test_a_batch_norm_in_training_mode_uses_each_image_s_statistics():
    model, samples = functional(2, lambda keras, x: keras.layers.BatchNormalization()(x, training=True), IMAGE)
    for source in saved(model, samples):
        assert_matches(convert(source, *FLOAT), source, FLOAT_DB)


PLACES = [[0, 1], [2, 3], [0, 1]]
REGIONS = np.float32([[0.1, 0.2, 0.8, 0.9], [-0.2, 0.5, 0.6, 1.3]])
TENSORFLOW_OPS = {
    **{
        f"{method} {antialias}": (
            lambda x, it=(method, False, antialias): tf.image.resize(x, (5, 11), *it),
            (1, *IMAGE),
        )
        for method in ("bilinear", "bicubic", "area", "lanczos3", "gaussian", "mitchellcubic")
        for antialias in (False, True)
    },
    "update": (lambda x: tf.tensor_scatter_nd_update(x, PLACES[:2], x[1, :2]), (3, 4)),
    "add": (lambda x: tf.tensor_scatter_nd_add(x, PLACES, x[1, :3]), (3, 4)),
    "max": (lambda x: tf.tensor_scatter_nd_max(x, PLACES, x[1, :3]), (3, 4)),
    "cumprod": (lambda x: tf.math.cumprod(x, 1, exclusive=True, reverse=True), (2, 7)),
    "crops": (lambda x: tf.image.crop_and_resize(x, REGIONS, [1, 0], (3, 4), extrapolation_value=2), (2, *IMAGE)),
    "conv3d_transpose": (
        lambda x: tf.nn.conv3d_transpose(x, weights(3, 2, 3, 4, 2), (1, 10, 12, 8, 4), 2),
        (1, *VOLUME),
    ),
}


@pytest.mark.parametrize("name", TENSORFLOW_OPS)
def test_tensorflow_op(name):
    function, shape = TENSORFLOW_OPS[name]
    source = saved_model(function, x=shape)
    assert_matches(convert(source, *FLOAT), source, FLOAT_DB)


def test_an_exported_lookup_has_its_table():
    layer = keras.layers.IntegerLookup(vocabulary=[10, 300, 25], num_oov_indices=2)
    source = saved_model(lambda x: layer(x), [layer.lookup_table], x=TOKENS)
    assert_matches(convert(source, *FLOAT), source, FLOAT_DB)


def test_a_pruning_wrapper_s_weights_are_constant():
    kernel, mask = tf.Variable(weights(6, 4)), tf.Variable(np.float32(weights(6, 4, seed=1) > 0))
    source = saved_model(lambda x: x @ kernel.assign(kernel * mask), [kernel, mask], x=(1, 6))
    model = convert(source)
    assert model.compute_ops == ["FULLY_CONNECTED"] and not model.float_ops
    assert_matches(model, source, 30)


FOREST = """nodes_treeids = [0, 0, 0, 0, 0, 1, 1, 1], nodes_nodeids = [0, 1, 2, 3, 4, 0, 1, 2],
    nodes_featureids = [0, 0, 2, 0, 0, 1, 0, 0], nodes_values = [0.1, 0.0, -0.2, 0.0, 0.0, 0.3, 0.0, 0.0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "BRANCH_LEQ", "LEAF", "LEAF", "BRANCH_LEQ", "LEAF", "LEAF"],
    nodes_truenodeids = [1, 0, 3, 0, 0, 1, 0, 0], nodes_falsenodeids = [2, 0, 4, 0, 0, 2, 0, 0]"""


def leaves(prefix, ids, values):
    places = f"{prefix}_treeids = [0, 0, 0, 1, 1], {prefix}_nodeids = [1, 3, 4, 1, 2]"
    return f"{FOREST}, {places}, {prefix}_ids = {ids}, {prefix}_weights = {values}"


SHARES, MARGINS = [0.1, 0.45, 0.3, 0.15, 0.35], [0.1, -0.9, 0.3, -0.2, 0.8]
ROWS, STEPS = {"x": (4, 3)}, {"x": (2, 5, 8)}
MASK = np.int32([[[1, 1, 1, 0, 0], [1] * 5]] * 8)
NORM = {"g": weights(8), "b": weights(8, seed=1)}
ONNX_OPS = {
    "regressor": (
        f"""y = ai.onnx.ml.TreeEnsembleRegressor <{leaves("target", [0] * 5, MARGINS)},
            n_targets = 1, base_values = [2.0]> (x)""",
        {},
        ROWS,
    ),
    **{
        f"{name} classifier": (
            f"""label, y = ai.onnx.ml.TreeEnsembleClassifier <{leaves("class", ids, values)},
                classlabels_int64s = {labels}, post_transform = "{transform}"> (x)""",
            {},
            ROWS,
        )
        for name, ids, values, labels, transform in [
            ("forest", [0] * 5, SHARES, [0, 1], "NONE"),
            ("boosted", [0] * 5, MARGINS, [0, 1], "LOGISTIC"),
            ("multiclass", [0, 1, 2, 1, 0], SHARES, [3, 7, 9], "SOFTMAX"),
        ]
    },
    "linear classifier": (
        """s = ai.onnx.ml.Scaler <offset = [0.1, 0.2, 0.3], scale = [2.0, 3.0, 0.5]> (x)
        label, p = ai.onnx.ml.LinearClassifier <classlabels_ints = [4, 6], intercepts = [0.2, -0.2],
            coefficients = [1.0, -2.0, 0.5, -1.0, 2.0, -0.5], post_transform = "LOGISTIC"> (s)
        y = ai.onnx.ml.Normalizer <norm = "L1"> (p)""",
        {},
        ROWS,
    ),
    "encoders": (
        """l = ai.onnx.ml.LabelEncoder <keys_int64s = [300, 7, 10], values_int64s = [1, 2, 3], default_int64 = 5> (x)
        y = ai.onnx.ml.OneHotEncoder <cats_int64s = [5, 3, 1]> (l)""",
        {},
        {"x": TOKENS},
    ),
    "FusedMatMul": ("y = com.microsoft.FusedMatMul <alpha = 0.3, transA = 1> (x, x)", {}, STEPS),
    "FusedConv": (
        'y = com.microsoft.FusedConv <activation = "Clip", activation_params = [-0.5, 1.0]> (x, w)',
        {"w": weights(4, 3, 2, 2)},
        {"x": (1, 3, 5, 5)},
    ),
    "FusedGemm": (
        'y = com.microsoft.FusedGemm <activation = "LeakyRelu", activation_alpha = 0.3> (x, w)',
        {"w": weights(3, 4)},
        ROWS,
    ),
    "gelus": (
        "p = com.microsoft.BiasGelu (x, g)  q = com.microsoft.FastGelu (p, b)  y = com.microsoft.QuickGelu (q)",
        NORM,
        STEPS,
    ),
    "SkipLayerNormalization": (
        "s = Sin (x)  y = com.microsoft.SkipLayerNormalization <epsilon = 1e-3> (x, s, g, b, g)",
        NORM,
        STEPS,
    ),
    "SkipSimplifiedLayerNormalization": (
        "s = Sin (x)  y = com.microsoft.SkipSimplifiedLayerNormalization (x, s, g, b)",
        NORM,
        STEPS,
    ),
    "EmbedLayerNormalization": (
        "y, lengths = com.microsoft.EmbedLayerNormalization (x, x, words, places, words, g, b, x)",
        NORM | {"words": weights(2, 8), "places": weights(9, 8)},
        {"x": MASK},
    ),
    "Attention": (
        "y = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (x, w, b, mask)",
        {"w": weights(8, 24, scale=0.5), "b": weights(24)},
        STEPS | {"mask": MASK},
    ),
    "MultiHeadAttention": (
        "k = Sin (x)  y = com.microsoft.MultiHeadAttention <num_heads = 4> (x, k, x, b, lengths)",
        {"b": weights(24)},
        STEPS | {"lengths": MASK.sum(-1, "int32")},
    ),
    "RoiAlign": (
        "y = RoiAlign <output_height = 2, output_width = 3, spatial_scale = 0.5> (x, regions, images)",
        {"regions": np.float32([[1, 2, 13, 9], [-3, 4, 8, 19]]), "images": [1, 0]},
        {"x": (2, 3, 9, 7)},
    ),
    "Col2Im": (
        "y = Col2Im <strides = [2, 1], pads = [1, 0, 1, 0]> (x, size, block)",
        {"size": [5, 4], "block": [3, 2]},
        {"x": (1, 12, 9)},
    ),
}


@pytest.mark.parametrize("name", ONNX_OPS)
def test_onnx_op(name):
    body, constants, inputs = ONNX_OPS[name]
    source = onnx_graph(body, constants, ("y", "label") if "label," in body else ("y",), **inputs)
    assert_matches(convert(source, *FLOAT), source, FLOAT_DB)


def test_a_tree_s_thresholds_are_not_rounded_to_one_scale():
    body, constants, _ = ONNX_OPS["regressor"]
    x = np.random.default_rng(0).normal([0, 0, 3000], [0.2, 0.2, 1000], (64, 4, 3)).astype("f")
    source = onnx_graph(body.replace("-0.2, 0.0", "3000.0, 0.0"), constants, x=x)
    assert_matches(convert(source, data=source.data), source, 40)


@pytest.mark.parametrize("flags", [FLOAT, (), ("--io", "int8")])
def test_noise_is_drawn_anew_with_the_source_s_spread(flags):
    source = saved_model(lambda x: x @ weights(4, 500) + tf.random.normal((1, 500), 1, 2), x=(1, 4))
    model = convert(source, *flags, data=random_samples({"x": (1, 4)}, count=64))
    noise = run(model, source.samples)["y"] - source.samples["x"] @ weights(4, 500)
    assert "random numbers" in model.stderr and not np.allclose(noise[0], noise[1], atol=0.5)
    assert (noise.mean(), noise.std()) == pytest.approx((1, 2), abs=0.15)


def test_noise_may_come_before_the_input():
    source = frozen_graph(lambda x: tf.random.uniform((1, 500)) + x, x=(1, 500))
    noise = run(convert(source, *FLOAT), source.samples)["y"] - source.samples["x"]
    assert (noise.mean(), noise.std()) == pytest.approx((0.5, 12**-0.5), abs=0.03)


def test_a_bernoulli_draw_has_its_chance():
    chances = np.float32([0, 0.2, 0.7, 1])
    source = onnx_graph("y = Bernoulli (x)", x=np.tile(chances, (8, 500, 1)))
    assert run(convert(source, *FLOAT), source.samples)["y"].mean((0, 1)) == pytest.approx(chances, abs=0.04)
