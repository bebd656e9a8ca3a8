"""Small models on which a careless choice of scales overflows, fails to load or wastes most of its levels."""

import numpy as np
import pytest

from support import (
    INT8_DB,
    LITERT,
    MICRO,
    REPOSITORY,
    assert_matches,
    convert,
    frozen_graph,
    onnx_graph,
    random_samples,
    run,
    sqnr,
    tf,
    weights,
)

IMAGE = (1, 6, 6, 4)
FASHION = REPOSITORY / "testdata/fashion.pb"

# For each kind of layer with four outputs: input shape, kernel shape, the kernel's output axis, and the product.
PRODUCTS = {
    "conv": (IMAGE, (3, 3, 4, 4), 3, lambda x, kernel: conv(x, kernel)),
    "depthwise": (IMAGE, (3, 3, 4, 1), 2, lambda x, kernel: tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "SAME")),
    "dense": ((1, 16), (16, 4), 1, lambda x, kernel: tf.matmul(x, kernel)),
    "transposed": (IMAGE, (3, 3, 4, 4), 2, lambda x, kernel: tf.nn.conv2d_transpose(x, kernel, IMAGE, 1, "SAME")),
}


@pytest.fixture(params=["fast", "balanced"])
def quantized(request):
    """Converts with plain min/max, and again with accuracy recovery."""
    return lambda source, *flags: convert(source, "--effort", request.param, *flags, data=source.ample_data)


def conv(x, kernel):
    return tf.nn.conv2d(x, kernel, 1, "SAME")


def spanning(**spans):
    """Image samples for each named input, uniform within its span."""
    return {name: values * spans[name] for name, values in random_samples(dict.fromkeys(spans, IMAGE)).items()}


def with_first_channel_scaled(kind, factor, bias):
    shape, kernel_shape, axis, product = PRODUCTS[kind]
    kernel = weights(*kernel_shape)
    np.moveaxis(kernel, axis, 0)[0] *= factor
    return frozen_graph(lambda x: tf.nn.bias_add(product(x, kernel), [bias, 0.1, 0.2, 0.3]), x=shape)


def output_step(model, name="y"):
    (stored,) = model.producer(model.outputs[name]).inputs
    return stored.scales[0]


def assert_scales_are_normal(model):
    scales = np.concatenate([tensor.scales for tensor in model.tensors])
    assert scales.size and np.all(np.isfinite(scales) & (scales >= np.finfo(np.float32).tiny))


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize("kind", PRODUCTS)
def test_a_channel_of_tiny_weights_keeps_its_bias(quantized, kind, scheme):
    source = with_first_channel_scaled(kind, 1e-8, bias=3.0)
    model = quantized(source, "--scheme", scheme)
    assert model.float_ops == []
    for kernels in (*LITERT, MICRO):
        assert np.abs(run(model, source.samples, kernels)["y"][..., 0] - 3).max() <= output_step(model), kernels
    assert_matches(model, source, INT8_DB)


@pytest.mark.parametrize("kind", PRODUCTS)
def test_an_all_zero_channel_gets_a_real_scale(quantized, kind):
    source = with_first_channel_scaled(kind, 0, bias=0.0)
    model = quantized(source)
    assert_scales_are_normal(model)
    assert_matches(model, source, INT8_DB)


def test_a_relu_that_never_fires_is_named(quantized):
    def build(x):
        with tf.name_scope("never_fires"):
            dead = tf.nn.relu(conv(x, weights(1, 1, 4, 4)) - 100)
        return conv(dead, weights(3, 3, 4, 4)) + x

    source = frozen_graph(build, x=IMAGE)
    model = quantized(source)
    assert "warning" in model.stderr and "never_fires" in model.stderr
    assert_scales_are_normal(model)
    assert_matches(model, source, INT8_DB)


def test_a_nearly_constant_output_after_large_weights_loads(quantized):
    twins = np.repeat(random_samples({"x": (1, 6, 6, 1)})["x"], 2, axis=-1)
    opposed = np.float32([1000, -1000]).reshape(1, 1, 2, 1)
    source = frozen_graph(lambda x: tf.nn.bias_add(conv(x, opposed), [1e-4]), x=twins)
    model = quantized(source, "--allow-poor")
    assert_scales_are_normal(model)
    for kernels in LITERT:
        error = run(model, source.samples, kernels)["y"] - source.expected["y"]
        assert np.abs(error).max() <= output_step(model), kernels


@pytest.mark.parametrize(("gammas", "weight_buffers"), [(None, 1), (([1, 2, 3, 4], [-4, 3, -2, 1]), 2)])
def test_shared_weights_are_stored_once_until_they_differ(quantized, gammas, weight_buffers):
    def build(small, large):
        kernel, bias = tf.constant(weights(3, 3, 4, 4)), tf.constant(weights(4))
        outputs = [tf.nn.bias_add(conv(x, kernel), bias) for x in (small, large)]
        if gammas:
            outputs = [
                tf.nn.batch_normalization(y, 0.5, 2.0, 0.1, np.float32(gamma), 1e-3)
                for y, gamma in zip(outputs, gammas, strict=True)
            ]
        return dict(zip("ab", outputs, strict=True))

    source = frozen_graph(build, **spanning(small=1, large=100))
    model = quantized(source)
    assert model.compute_ops == ["CONV_2D"] * 2
    assert len({op.inputs[1].buffer for op in model.all("CONV_2D")}) == weight_buffers
    for x, kernel, bias in (op.inputs for op in model.all("CONV_2D")):
        np.testing.assert_allclose(bias.scales, x.scales * kernel.scales, rtol=1e-6)
    assert_matches(model, source, INT8_DB)


def detector():
    def build(x):
        boxes = tf.sigmoid(conv(x, weights(1, 1, 4, 4))) * 640
        scores = tf.sigmoid(conv(x, weights(1, 1, 4, 2)))
        return tf.concat([boxes, scores], axis=3, name="detections")

    return frozen_graph(build, x=IMAGE)


def test_scores_joined_to_pixel_boxes_keep_their_steps(quantized):
    source = detector()
    model = quantized(source)
    assert model.float_ops == ["CONCATENATION"]
    (scores,) = model.producer(model.only("CONCATENATION").inputs[1]).inputs
    assert scores.scales == [1 / 256]
    for kernels in LITERT:
        assert sqnr(source.expected["y"][..., 4:], run(model, source.samples, kernels)["y"][..., 4:]) >= INT8_DB


def test_an_integer_output_that_crushes_the_scores_is_named(quantized):
    source = detector()
    model = quantized(source, "--io", "int8", "--allow-poor")
    assert model.float_ops == []
    assert "detections" in model.stderr and "level" in model.stderr
    assert_matches(model, source, INT8_DB)


@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min])
def test_the_padding_of_a_max_pool_enters_no_range(quantized, lowest):
    def build(x):
        padded = tf.pad(x - 2, [(0, 0), (2, 1), (1, 2), (0, 0)], constant_values=lowest)
        return tf.nn.max_pool2d(padded, 3, 2, "VALID")

    source = frozen_graph(build, x=IMAGE)
    model = quantized(source)
    assert model.float_ops == []
    assert_matches(model, source, INT8_DB)


@pytest.mark.parametrize("mask", ["constant", "input", "select"])
def test_an_attention_mask_enters_no_range(quantized, mask):
    causal = np.tril(np.ones((1, 6, 6), np.float32))

    def build(x, visible=causal):
        scores = tf.matmul(x, x, transpose_b=True)
        return tf.nn.softmax(tf.where(visible > 0, scores, -1e9) if mask == "select" else scores + (1 - visible) * -1e9)

    masks = {"visible": np.stack([causal] * 8)} if mask == "input" else {}
    source = frozen_graph(build, x=(1, 6, 4), **masks)
    model = quantized(source)
    assert model.only("SOFTMAX").inputs[0].type == "int8"
    assert_matches(model, source, INT8_DB)


def test_learned_scales_are_kept_and_the_others_calibrated(quantized):
    def build(x):
        fake_quant = tf.quantization.fake_quant_with_min_max_args
        learned = fake_quant(conv(x, fake_quant(weights(3, 3, 4, 4), -4, 4, narrow_range=True)), -16, 15.875)
        return conv(tf.tanh(learned / 8), weights(1, 1, 4, 4))

    source = frozen_graph(build, x=IMAGE)
    model = quantized(source)
    assert "FAKE_QUANT" not in model.ops and model.float_ops == []
    first = model.all("CONV_2D")[0]
    assert set(first.inputs[1].scales) == {np.float32(8) / np.float32(254)}
    assert (first.outputs[0].scales, first.outputs[0].zero_points) == ([0.125], [0])
    assert "calibrated" in model.stdout + model.stderr
    assert_matches(model, source, INT8_DB)


def outlier_block():
    """The outlier is gone from the output, as it is after a transformer's next projection, but its noise is not."""

    def build(x):
        kernel, gamma = weights(16, 16, scale=0.25), np.ones(16, np.float32)
        bias = np.float32([300] + [0] * 15)
        gamma[0] = 0
        with tf.name_scope("outlier"):
            hidden = tf.nn.bias_add(tf.matmul(x, kernel), bias) + x
            mean, variance = tf.nn.moments(hidden, [1], keepdims=True)
            normalized = (hidden - mean) * tf.math.rsqrt(variance + 1e-5) * gamma
            return normalized - tf.reduce_sum(normalized, 1, keepdims=True) / 15 * gamma

    return frozen_graph(build, **random_samples({"x": (4, 16)}, count=32))


def test_int16_activations_absorb_an_outlier_channel(quantized):
    source = outlier_block()
    assert_matches(quantized(source, "--scheme", "int16x8"), source, INT8_DB)


def test_an_int16_stream_absorbs_an_outlier_channel():
    source = outlier_block()
    assert_matches(convert(source, "--scheme", "int8", data=source.ample_data), source, 25)  # 3 dB in int8 alone.


def test_int8_names_the_layer_with_an_outlier_channel(quantized):
    message = quantized(outlier_block(), "--allow-poor", "--without", "int16-stream").stderr
    assert "warning" in message and "outlier/" in message


def test_sample_order_does_not_change_min_max_calibration():
    images = np.load(FASHION.with_suffix(".npz"))["image"][:40]
    forward, backward = (convert(FASHION, "--effort", "fast", data={"image": x}) for x in (images, images[::-1]))
    assert forward.bytes == backward.bytes


@pytest.mark.parametrize("effort", ["fast", "balanced", "best"])
def test_thread_count_changes_nothing(effort):
    flags = ("--effort", effort, "--samples", 40, "--threads")
    one, three = (convert(FASHION, *flags, threads, data=FASHION.with_suffix(".npz")) for threads in (1, 3))
    assert one.bytes == three.bytes


def test_int16_with_four_bit_weights_spares_the_depthwise_layer_that_litert_gets_wrong():
    constants = {"spatial": weights(8, 1, 3, 3), "mixing": weights(8, 8, 1, 1, seed=1)}
    source = onnx_graph("t = Conv <group = 8> (x, spatial)  y = Conv (t, mixing)", constants, x=(1, 8, 6, 6))
    model = convert(source, "--scheme", "int16x8", "--weight-bits", 4, "--effort", "fast")
    assert [model.only(op).inputs[1].type for op in ("DEPTHWISE_CONV_2D", "CONV_2D")] == ["int8", "int4"]
    assert_matches(model, source, 15)
