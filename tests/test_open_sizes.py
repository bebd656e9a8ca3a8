"""`--resizable`. The source's own framework gives the expected values, at sizes that the conversion never saw."""

import functools
import json

import numpy as np
import pytest

from support import (
    BUILTIN,
    FLOAT_DB,
    XNNPACK,
    assert_close,
    call,
    convert,
    keras,
    onnx_graph,
    pytorch_outputs,
    pytorch_source,
    quantize,
    random_samples,
    refusal,
    scratch,
    tf,
    tinted_images,
    weights,
)

FLOAT = ("--scheme", "float32")
SCHEMES = {
    "float32": FLOAT_DB,
    "float16": 50,
    "weight-only": 28,
    "dynamic": 25,
    "int16x8": 25,
    "int8": 20,
    "int8 --keep-qdq": 20,
    "int8 --effort best": 20,
    "int8 --weight-bits 4 --allow-poor": 6,
}
IMAGE_SIZES = [(1, 3, 32, 32), (3, 3, 47, 20), (2, 3, 16, 61), (1, 3, 9, 9), (5, 3, 96, 128)]


def opening(*dimensions):
    return [word for dimension in dimensions for word in ("--resizable", dimension)]


def sample(**shapes):
    return {name: values[0] for name, values in random_samples(shapes, 1, seed=1).items()}


def assert_follows(model, samples, expected, min_db=FLOAT_DB):
    for kernels in (XNNPACK, BUILTIN):
        for given, actual in zip(samples, call(model, samples, kernels=kernels), strict=True):
            shapes = [values.shape for values in given.values()]
            assert_close(actual, expected(given), min_db, f"{kernels} kernels at {shapes}")


def by_pytorch(code):
    def expected(sample):
        outputs = pytorch_outputs(code, {name: values[None] for name, values in sample.items()})
        return {name: values[0] for name, values in outputs.items()}

    return expected


def one_by_one(source):
    """Its samples without their batches, which PyTorch needs to leave a batch open."""
    return {name: np.concatenate(batches) for name, batches in source.samples.items()}


@functools.cache
def keras_network():
    """With SAME padding at a stride of 2, which differs between odd and even sizes."""
    keras.utils.set_random_seed(0)
    layers, image = keras.layers, keras.Input((None, None, 3), name="x")
    y = layers.Conv2D(16, 3, 2, "same", activation="relu")(image)
    y = layers.DepthwiseConv2D(3, padding="same")(layers.ZeroPadding2D(1)(y))
    gate = layers.Conv2D(16, 1, activation="sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(y))
    y = layers.MaxPooling2D(2, padding="same")(y * gate)
    large = layers.Conv2DTranspose(64, 3, 2, "same", name="map")(layers.UpSampling2D(interpolation="bilinear")(y))
    model = keras.Model(image, [layers.Dense(32, name="y")(layers.GlobalMaxPooling2D()(large)), large])
    model.save(path := scratch("model.keras"))
    return path, lambda sample: dict(zip(["y", "map"], map(np.asarray, model(sample["x"])), strict=True))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_batch_and_an_image_stay_open_under_every_scheme(scheme):
    path, expected = keras_network()
    data = random_samples({"x": (1, 32, 32, 3)}, 32)
    model = convert(path, "--scheme", *scheme.split(), *opening("batch", "x:1", "x:2"), data=data)
    assert model.inputs["x"].shape == (1, 32, 32, 3)
    samples = [sample(x=(batch, height, width, 3)) for batch, _, height, width in IMAGE_SIZES]
    assert_follows(model, samples, expected, SCHEMES[scheme])


def test_only_the_named_sizes_are_open_and_the_report_says_which():
    path, _ = keras_network()
    model = convert(path, *FLOAT, "--input", "x=1,32,24,3", *opening("x:1"), "--json")
    for described in (
        json.loads(model.stdout)["converted"],
        json.loads(quantize("inspect", model.path, "--json").stdout),
    ):
        assert described["inputs"][0]["shape"] == [1, 32, 24, 3]
        assert described["inputs"][0]["shape_signature"] == [1, -1, 24, 3]
        assert [port["shape_signature"] for port in described["outputs"]][1] == [1, -1, 28, 64]


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda x: tf.transpose(x, [1, 0, 2]) * 2, id="a transpose that moves nothing in a batch of 1"),
        pytest.param(lambda x: tf.reduce_mean(x, 0), id="a mean of one sample"),
        pytest.param(lambda x: tf.nn.softmax(x, 0), id="a softmax of one sample"),
        pytest.param(lambda x: x[:, :8] + 1, id="a slice that is whole in the example"),
        pytest.param(lambda x: x[:, :512] + 1, id="a slice that only long sequences meet"),
        pytest.param(lambda x: x[:, -4:] + 1, id="a slice that only short sequences miss"),
        pytest.param(lambda x: x[:, -1] + x[:, 0], id="the last step"),
        pytest.param(lambda x: x[:, 1::2] * 2, id="a strided slice"),
        pytest.param(lambda x: tf.reverse(x, [1]), id="a reversal"),
        pytest.param(lambda x: tf.reshape(x, [-1, 4]) @ weights(4, 3), id="a joined axis"),
        pytest.param(lambda x: x / tf.cast(tf.shape(x)[1], tf.float32), id="a count"),
        pytest.param(lambda x: x + tf.cast(tf.range(tf.shape(x)[1]), tf.float32)[:, None], id="positions"),
        pytest.param(lambda x: x + tf.sin(tf.cast(tf.range(tf.shape(x)[1]), tf.float32))[:, None], id="waves"),
        pytest.param(lambda x: x + tf.constant(weights(640, 4))[: tf.shape(x)[1]], id="a table of positions"),
        pytest.param(lambda x: tf.concat([tf.tile(weights(1, 1, 4), [tf.shape(x)[0], 1, 1]), x], 1), id="a token"),
        pytest.param(lambda x: tf.pad(x, [[0, 0], [0, -tf.shape(x)[1] % 4], [0, 0]]), id="padding to a multiple"),
        pytest.param(lambda x: tf.linalg.band_part(tf.matmul(x, x, transpose_b=True), -1, 0), id="a causal mask"),
        pytest.param(lambda x: tf.cumsum(x, 1) + tf.reduce_sum(x, 1, keepdims=True), id="sums"),
        pytest.param(
            lambda x: tf.nn.conv1d(tf.pad(x, [[0, 0], [0, 1], [0, 0]]), weights(3, 4, 2), 2, "VALID"), id="pad"
        ),
    ],
)
def test_no_rewrite_bakes_in_the_example(build):
    source = open_saved_model(build)
    model = convert(source, *FLOAT, "--input", "x=1,8,4", *opening("batch", "x:1"))
    samples = [sample(x=(batch, length, 4)) for batch, length in [(1, 8), (2, 9), (3, 3), (1, 4), (8, 8), (2, 601)]]
    assert_follows(model, samples, lambda sample: {"y": build(tf.constant(sample["x"])).numpy()})


def open_saved_model(build):
    function = tf.function(lambda x: {"y": build(x)}, autograph=False)
    spec, path = tf.TensorSpec((None, None, 4), name="x"), scratch("saved_model")
    tf.saved_model.save(tf.Module(), str(path), function.get_concrete_function(spec))
    return path


def attention(x):
    return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 4) @ x


def positions(x):
    return tf.cast(tf.range(tf.shape(x)[1]), tf.float32)[:, None]


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda x: x + tf.sin(positions(x) * weights(4)), id="waves"),
        pytest.param(lambda x: x - positions(x) / 8, id="a slope"),
        pytest.param(lambda x: tf.reduce_sum(x + 1, 1) / tf.reduce_sum(abs(x), 1), id="a weighted mean"),
        pytest.param(lambda x: tf.cumsum(abs(x), 1), id="a running sum"),
        pytest.param(lambda x: attention(abs(x)), id="attention"),
    ],
)
def test_integers_hold_where_values_change_with_the_size(build, scheme):
    def network(x):
        return build(x @ weights(4, 4)) @ weights(4, 4, seed=1)

    data = random_samples({"x": (1, 8, 4)}, 32)
    model = convert(open_saved_model(network), "--scheme", scheme, *opening("x:1"), data=data)
    assert model.all("FULLY_CONNECTED")[0].inputs[1].type == "int8"
    samples = [sample(x=(1, length, 4)) for length in (8, 40, 700)]
    assert_follows(model, samples, lambda sample: {"y": network(tf.constant(sample["x"])).numpy()}, 25)


def test_an_int16_mean_of_a_large_image_does_not_overflow():
    path = open_saved_model(lambda x: tf.reduce_mean(abs(x), 1))
    model = convert(path, "--scheme", "int16x8", *opening("x:1"), data=random_samples({"x": (1, 64, 4)}, 16))
    assert_follows(model, [sample(x=(1, 400_000, 4))], lambda sample: {"y": abs(sample["x"].astype("f8")).mean(1)}, 40)


def test_limits_far_from_the_example_are_kept():
    def build(x):
        return tf.math.top_k(x[:, :160_000, 0], tf.minimum(5, tf.shape(x)[1])).values + tf.reduce_sum(x[:, -3000:, 1])

    model = convert(open_saved_model(build), *FLOAT, "--input", "x=1,100,4", *opening("x:1"))
    samples = [sample(x=(1, length, 4)) for length in (3, 4000, 200_000)]
    samples[-1]["x"][:, 170_000] = 9
    assert_follows(model, samples, lambda sample: {"y": build(tf.constant(sample["x"])).numpy()}, 70)


def tied_onnx():
    import onnx

    text = """<ir_version: 10, opset_import: ["" : 21]>
        model (float[B, T] x, float[T] position) => (float[B, T] y) { y = Add (x, position) }"""
    onnx.save(onnx.parser.parse_model(text), path := scratch("model.onnx"))
    return path


def test_sizes_that_the_source_ties_follow_each_other():
    fixed = convert(tied_onnx(), *FLOAT, "--input", "x=1,8")
    assert fixed.inputs["position"].shape == (8,)
    for dimension in ("T", "x:1", "position:0"):
        model = convert(tied_onnx(), *FLOAT, "--size", "T=8", *opening(dimension))
        samples = [sample(x=(1, length), position=(length,)) for length in (8, 1, 13)]
        assert_follows(model, samples, lambda sample: {"y": sample["x"] + sample["position"]})


def test_a_batch_that_the_source_fixes_opens_unless_its_shapes_hold_it():
    source = onnx_graph("y = MatMul (x, w)", {"w": weights(4, 3)}, x=(1, 4))
    model = convert(source, *FLOAT, *opening("batch"))
    assert_follows(model, [sample(x=(5, 4))], lambda sample: {"y": sample["x"] @ weights(4, 3)})
    mixing = onnx_graph("y = Reshape (x, shape)", {"shape": np.array([1, -1])}, x=(1, 2, 2))
    assert "cannot stay open" in refusal(mixing, *FLOAT, *opening("batch"))


def test_a_resizable_file_is_read_at_any_size_and_stays_resizable():
    path, expected = keras_network()
    first = convert(path, *FLOAT, "--input", "x=1,32,32,3", *opening("batch", "x:1"))
    fixed = convert(first.path, *FLOAT, "--input", "x=2,21,32,3")
    assert_follows(fixed, [sample(x=(2, 21, 32, 3))], expected)
    again = convert(first.path, "--scheme", "float16", *opening("batch", "x:1"))
    assert_follows(again, [sample(x=(3, 45, 32, 3))], expected, SCHEMES["float16"])


def test_what_cannot_stay_open_is_refused_by_name():
    flat = onnx_graph("flat = Flatten (x)  y = MatMul (flat, w)", {"w": weights(12, 3)}, x=(1, 3, 4))
    assert "cannot stay open" in refusal(flat, *FLOAT, *opening("x:1"))
    scales = {"scales": np.array([1, 1, 2, 2], np.float32)}
    cubic = onnx_graph('y = Resize <mode = "cubic"> (x, , scales)', scales, x=(1, 1, 8, 8))
    message = refusal(cubic, *FLOAT, *opening("x:2"))
    assert "layer y cannot follow an open size" in message and "--size" in message
    assert convert(cubic, *FLOAT, "--size", "x:2=8,16").signature_keys == ["size_8", "size_16"]


def test_an_unknown_size_is_refused_with_those_that_there_are():
    message = refusal(tied_onnx(), *FLOAT, "--size", "T=8", *opening("length"))
    assert "--resizable names length" in message and "B, T" in message


@pytest.mark.parametrize("target", ["micro", "ethos-u55"])
def test_microcontrollers_refuse_open_sizes(target):
    source = onnx_graph("y = Relu (x)", x=(1, 4))
    assert "plans its memory once" in refusal(source, "--target", target, *opening("batch"), status=2)


@pytest.mark.pytorch
@pytest.mark.parametrize("scheme", ["float32", "dynamic", "int8"])
@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_pytorch_classifier(scheme, layout):
    code = "lively(small_classifier(), w(4, 3, 32, 32))"
    source = pytorch_source(code, open_axes={"input": [0, 2, 3]}, input=tinted_images(32, 2, 3, 32, 32))
    flags = [*opening("batch", "input:2", "input:3"), *["--channels-last"] * (layout == "last")]
    model = convert(source, "--scheme", scheme, *flags, data=one_by_one(source))
    there, back = ((0, 2, 3, 1), (0, 3, 1, 2)) if layout == "last" else ((0, 1, 2, 3),) * 2
    samples = [{"input": tinted_images(1, *shape, seed=1)[0].transpose(there)} for shape in IMAGE_SIZES]
    assert_follows(model, samples, lambda it: by_pytorch(code)({"input": it["input"].transpose(back)}), SCHEMES[scheme])


@pytest.mark.pytorch
def test_causal_attention_and_the_conditions_of_an_export():
    code = "lambda x: F.scaled_dot_product_attention(x, x, x + w(900, 4)[: x.shape[1]], is_causal=True)"
    model = convert(pytorch_source(code, open_axes={"x": [1]}, x=(1, 8, 4)), *FLOAT, *opening("x:1"))
    assert_follows(model, [sample(x=(1, length, 4)) for length in (1, 5, 900)], by_pytorch(code))
    assert "holds only for some sizes" in model.stderr and "900" in model.stderr


def tokens(count, batch, length):
    rng = np.random.default_rng(length)
    mask = np.arange(length) < rng.integers(length // 2 + 1, length + 1, (count, batch, 1))
    return {"input_ids": rng.integers(1, 100, (count, batch, length)), "attention_mask": mask.astype(np.int64)}


@pytest.mark.pytorch
@pytest.mark.parametrize("scheme", ["float32", "dynamic", "int16x8", "int8"])
@pytest.mark.parametrize("code", ["Text('bert')", "Text('roberta')", "Text('llama', num_key_value_heads=2)"])
def test_a_pytorch_transformer(code, scheme):
    source = pytorch_source(code, open_axes={"input_ids": [0, 1], "attention_mask": [0, 1]}, **tokens(16, 2, 24))
    model = convert(source, "--scheme", scheme, *opening("batch", "input_ids:1"), data=one_by_one(source))
    sizes = [(2, 24), (1, 7), (3, 16), (4, 4), (1, 64)]
    samples = [{name: values[0] for name, values in tokens(1, *size).items()} for size in sizes]
    assert_follows(model, samples, by_pytorch(code), SCHEMES[scheme])
