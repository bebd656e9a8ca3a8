"""Samples and models from which no right result can come are refused, unless `--allow-poor`."""

import flatbuffers
import numpy as np
import pytest
from PIL import Image

from support import (
    INT8_DB,
    REPOSITORY,
    assert_matches,
    convert,
    float_tflite,
    keras,
    keras_source,
    onnx_graph,
    refusal,
    save_samples,
    saved_model,
    scratch,
    tf,
    weights,
    with_metadata,
)

FASHION = REPOSITORY / "testdata/fashion.pb"
IMAGES = np.load(REPOSITORY / "testdata/fashion.npz")["image"][:40]
PIXELS = np.random.default_rng(0).integers(0, 256, (16, 1, 6, 6, 3), np.uint8)
FAST = "--effort", "fast"


def photos():
    folder = scratch("photos")
    folder.mkdir()
    for index, (pixels,) in enumerate(PIXELS):
        Image.fromarray(pixels).save(folder / f"{index:02}.png")
    return folder


def convolution(x):
    return tf.nn.conv2d(x, weights(3, 3, 3, 4), 1, "VALID")


def test_photos_need_a_scaling_where_something_is_fitted_to_them():
    source = float_tflite(convolution, x=PIXELS.astype(np.float32))
    message = refusal(source, data=photos())
    assert "--mean 127.5 --std 127.5" in message and "--std 1" in message
    assert_matches(convert(source, "--std", 1, data=photos()), source, INT8_DB)
    assert convert(source, "--allow-poor", data=photos()).bytes == convert(source, "--std", 1, data=photos()).bytes
    assert convert(source, "--scheme", "float16", data=photos()).ops


def test_a_scaling_is_for_the_pixels_among_samples_and_validation_samples():
    scaled = (PIXELS / np.float32(127.5) - 1).astype(np.float32)
    source, flags = float_tflite(convolution, x=scaled), ("--mean", 127.5, "--std", 127.5)
    arrays = save_samples({"x": scaled})
    assert_matches(convert(source, *flags, "--validation", arrays, data=photos()), source, INT8_DB)
    assert_matches(convert(source, *flags, "--validation", photos(), data=arrays), source, INT8_DB)
    raw = save_samples({"x": PIXELS.astype(np.float32)})
    assert "look like pixels" in refusal(source, *flags, "--data", raw, data=photos())


def test_validation_samples_that_cannot_be_right_give_no_verdict():
    source = float_tflite(convolution, x=PIXELS.astype(np.float32))
    assert "all zero" in refusal(source, "--validation", save_samples({"x": np.zeros_like(PIXELS)}))
    assert "how pixels are scaled" in refusal(source, "--validation", photos())


def test_a_model_that_scales_its_own_pixels_takes_them_raw():
    x = keras.Input((6, 6, 3), name="x")
    network = keras.Model(x, keras.layers.Conv2D(4, 3)(keras.layers.Rescaling(1 / 127.5, -1)(x)))
    source = keras_source(network, x=PIXELS.astype(np.float32))
    assert_matches(convert(source, data=photos()), source, INT8_DB)
    assert "scaled twice" in refusal(source, "--std", 255, data=photos())


def normalization_metadata(mean, std):
    """A `ModelMetadata` in which the first input has `NormalizationOptions`."""
    builder = flatbuffers.Builder()

    def table(slot, offset):
        builder.StartObject(slot + 1)
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        return builder.EndObject()

    def list_of(offset):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    means, stds = (builder.CreateNumpyVector(np.float32([number])) for number in (mean, std))
    builder.StartObject(2)
    builder.PrependUOffsetTRelativeSlot(0, means, 0)
    builder.PrependUOffsetTRelativeSlot(1, stds, 0)
    options = builder.EndObject()
    builder.StartObject(2)
    builder.PrependUint8Slot(0, 1, 0)
    builder.PrependUOffsetTRelativeSlot(1, options, 0)
    tensor = table(4, list_of(builder.EndObject()))
    builder.Finish(table(3, list_of(table(2, list_of(tensor)))), b"M001")
    return bytes(builder.Output())


def test_metadata_gives_the_scaling():
    source = float_tflite(convolution, x=(PIXELS.astype(np.float32) - 100) / 50)
    described = with_metadata(source.path, normalization_metadata(mean=100, std=50))
    assert_matches(convert(described, data=photos()), source, INT8_DB)


def test_arrays_that_are_scaled_already_are_not_scaled_again():
    assert "look scaled already" in refusal(FASHION, "--std", 255, data={"image": IMAGES})


@pytest.mark.parametrize("factor", [255, 1 / 255])
def test_batch_norms_show_samples_to_be_wrongly_scaled(factor):
    assert "scaled" not in convert(FASHION, *FAST, data={"image": IMAGES}).stderr
    data = {"image": IMAGES * np.float32(factor)}
    assert "wrongly scaled" in refusal(FASHION, *FAST, data=data)
    assert "wrongly scaled" in convert(FASHION, *FAST, "--allow-poor", data=data).stderr


def test_a_batch_norm_that_tensorflow_spelled_out_counts_too():
    norm = keras.layers.BatchNormalization()
    norm.build((1, 8))
    norm.moving_variance.assign(np.linspace(0.2, 0.5, 8))
    source = saved_model(lambda x: norm(x), [weight.value for weight in norm.weights], x=(1, 8))
    assert_matches(convert(source), source, INT8_DB)
    assert "wrongly scaled" in refusal(source, data={"x": 255 * source.samples["x"]})


@pytest.mark.parametrize("cause, images", [("all zero", 0 * IMAGES), ("all the same", IMAGES[[0] * 20])])
def test_samples_that_say_nothing_are_refused(cause, images):
    assert cause in refusal(FASHION, data={"image": images})


def test_one_constant_input_among_others_is_no_fault():
    source = onnx_graph("y = Mul (x, mask)", x=(1, 8), mask=np.ones((8, 1, 8), np.float32))
    assert_matches(convert(source), source, INT8_DB)


def test_a_model_of_constants_is_refused():
    source = saved_model(lambda x: tf.zeros((1, 4)), x=(1, 4))
    assert "depend on no input" in refusal(source, "--scheme", "float32")
