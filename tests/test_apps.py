"""Raw pixels, metadata and class names, and the four tasks in MediaPipe itself."""

import json
import zipfile

import numpy as np
import pytest
from PIL import Image

from support import (
    FLOAT_DB,
    Tflite,
    convert,
    onnx_graph,
    quantize,
    refusal,
    run,
    run_in_mediapipe,
    saved_model,
    scratch,
    sqnr,
    tf,
    tinted_images,
    weights,
)
from support.detectors import SIDE, ssd

MEAN, STD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])
SCALING = ("--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD)))
PLANES = np.uint8(np.clip(128 + 100 * tinted_images(64, 1, 3, SIDE, SIDE), 0, 255))
PIXELS = PLANES[:, 0].transpose(0, 2, 3, 1)
NAMES = ["cat", "dog", "newt", "émeu"]
TRUNK = "c = Conv <pads = [1, 1, 1, 1]> (x, w)  r = Relu (c)  maps = Conv (r, v)"
POOLED = "p = GlobalAveragePool (maps)  y = Flatten (p)"


def network(head, is_bgr=False):
    """A channels-first model of scaled images, whose first convolution pads with zeros."""
    scaled = (PLANES[:, :, :: -1 if is_bgr else 1] - MEAN[:, None, None]) / STD[:, None, None]
    return onnx_graph(
        f"{TRUNK}  {head}", {"w": weights(8, 3, 3, 3, scale=0.2), "v": weights(4, 8, 1, 1, scale=0.4)}, x=scaled
    )


def photos(subfolders=None):
    folder = scratch("photos")
    for number, pixels in enumerate(PIXELS):
        path = folder / (subfolders[number] if subfolders else "") / f"{number:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return folder


def names_file(names=NAMES, separator="\n", encoding="utf-8"):
    path = scratch("names.txt")
    path.write_bytes((separator.join(names) + separator).encode(encoding))
    return path


def inspected(model):
    return json.loads(quantize("inspect", model.path, "--json").stdout)


def softmax(logits, axis=-1):
    return tf.nn.softmax(logits, axis).numpy()


# Raw input


@pytest.mark.parametrize("order", [(), ("--bgr",)])
def test_raw_pixels_give_what_scaled_ones_did_up_to_the_borders(order):
    source = network("y = Identity (maps)", bool(order))
    for flags, least in [(("--scheme", "float32"), FLOAT_DB), ((), 30), (("--target", "micro"), 30)]:
        model = convert(source, "--raw-input", *SCALING, *order, *flags, data=photos())
        assert model.inputs["x"].type == "uint8" and "REVERSE_V2" not in model.ops
        assert sqnr(source.expected["y"], run(model, {"x": PLANES})["y"]) > least


def test_samples_for_a_raw_input_may_be_pixels_or_scaled_already():
    source, flags = network(POOLED, is_bgr=True), ("--raw-input", *SCALING, "--bgr")
    kinds = [photos(), {"x": PLANES}, {"x": np.float32(PLANES)}, source.samples]
    assert len({convert(source, *flags, data=data).bytes for data in kinds}) == 1
    assert "stands for a pixel" in refusal(source, *flags, data={"x": 9 * source.samples["x"]})


def test_a_raw_input_needs_an_image_and_its_scaling():
    assert "nothing says how pixels are scaled" in refusal(network(POOLED), "--raw-input", data=photos())
    assert "has none" in refusal(onnx_graph("y = Sin (x)", x=(1, 4)), "--raw-input", "--std", "255")
    scaling_itself = saved_model(lambda x: tf.sin(x / 255), x=(1, SIDE, SIDE, 3))
    assert "scaled twice" in refusal(scaling_itself, "--raw-input", "--std", "255", data=photos())


def test_colours_are_not_swapped_twice():
    data = photos()
    model = convert(network(POOLED), "--raw-input", "--bgr", *SCALING, "--scheme", "float32", data=data)
    assert "leave out --bgr" in refusal(model.path, "--raw-input", "--bgr", data=data)
    assert "RGB" in convert(model.path, "--raw-input", data=data).stdout


def test_a_comparison_needs_the_same_options():
    source, data = network(POOLED), photos()
    model = convert(source, "--task", "classification", *SCALING, data=data)
    comparing = ("compare", source.path, model.path, "--data", data, *SCALING)
    assert "--raw-input or --task" in quantize(*comparing, status=1).stderr
    assert json.loads(quantize(*comparing, "--task", "classification", "--json").stdout)["outputs"][0]["sqnr"] > 25


# Metadata


def test_the_summary_says_what_to_feed():
    summary = convert(network(POOLED), *SCALING, "--bgr", "--class-names", names_file(), data=photos()).stdout
    assert "BGR, channels first, (pixel − [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]" in summary
    assert "4 class names: cat, dog, newt, …" in summary


@pytest.mark.parametrize(
    ("separator", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), (" \r\n", "utf-16"), ("\r", "utf-8")]
)
def test_class_names_are_read_as_editors_save_them(separator, encoding):
    model = convert(network(POOLED), "--scheme", "float32", "--class-names", names_file(NAMES, separator, encoding))
    assert inspected(model)["outputs"][0]["class_names"] == NAMES
    with zipfile.ZipFile(model.path) as archive:
        assert archive.read("labels_0.txt").decode().splitlines() == NAMES


def test_class_names_must_be_as_many_as_the_classes():
    assert "3 names, but the model has 4 classes" in refusal(network(POOLED), "--class-names", names_file(NAMES[:3]))


def test_subfolders_name_the_classes_in_the_order_of_the_labels():
    source, data, flags = network(POOLED), photos(NAMES * 16), ("--task", "classification", *SCALING)
    assert inspected(convert(source, *flags, data=data))["outputs"][0]["class_names"] == sorted(NAMES)
    model = convert(source, *flags, "--labels", names_file(NAMES[::-1]), data=data)
    assert inspected(model)["outputs"][0]["class_names"] == NAMES[::-1]


def described_float_model():
    flags = (
        "--scheme",
        "float32",
        "--channels-last",
        "--mean",
        "127.5",
        "--std",
        "127.5",
        "--class-names",
        names_file(),
    )
    return convert(network("p = GlobalAveragePool (maps)  l = Flatten (p)  y = Softmax (l)"), *flags, data=None)


def test_metadata_stays_true_of_the_converted_file():
    source = described_float_model()
    expected = run(source, {"x": (PIXELS[:, None] - np.float32(127.5)) / np.float32(127.5)})["y"]
    # Faint samples must not narrow the scale of an input that apps fill with pixels.
    faint = convert(source.path, "--io", "uint8", data={"x": (PIXELS - np.float32(127.5)) / 140})
    assert faint.inputs["x"].scales[0] == pytest.approx(1 / 127.5)
    raw = convert(source.path, "--raw-input", data=photos())
    for model, mean in [(faint, 127.5), (raw, 0)]:
        facts = inspected(model)
        assert (facts["inputs"][0]["pixels"]["mean"], facts["outputs"][0]["class_names"]) == ([mean], NAMES)
        assert sqnr(expected, run(model, {"x": PIXELS[:, None]})["y"]) > 25


def test_the_report_has_accuracy_by_class_and_the_samples_that_flipped():
    source, page, labels = network(POOLED), scratch("report.html"), scratch("labels.npy")
    truth = np.arange(len(PIXELS)) % 4
    np.save(labels, truth)
    flags = (
        "--weight-bits",
        "4",
        "--per-tensor",
        "--effort",
        "fast",
        "--allow-poor",
        "--class-names",
        names_file(["<b>", *NAMES[1:]]),
    )
    model = convert(source, *flags, *SCALING, "--labels", labels, "--json", "--report", page, data=photos())
    output = json.loads(model.stdout)["outputs"][0]
    before, after = (scores["y"][:, 0].argmax(-1) for scores in (source.expected, run(model, source.samples)))
    flipped = np.flatnonzero(before != after)
    assert len(flipped) > 0
    assert [(it["file"], it["source_class"], it["converted_class"]) for it in output["flips"]] == [
        (f"{at:02}.png", before[at], after[at]) for at in flipped
    ]
    for row in output["classes"]:
        assert row["converted_accuracy"] == np.mean(after[truth == row["label"]] == row["label"])
    assert (
        len(output["classes"]) == 4 and f"{flipped[0]:02}.png" in page.read_text() and "<b>\n" not in page.read_text()
    )


# MediaPipe


def for_task(task, source, *flags):
    return run_in_mediapipe(task, convert(source, "--task", task, *flags, data=photos()).path, PIXELS[:6])


@pytest.mark.mediapipe
@pytest.mark.parametrize(
    "head", [POOLED, "p = GlobalAveragePool (maps)  e = Exp (p)  s = ReduceSum (e)  y = Div (e, s)"]
)
def test_a_classifier_in_mediapipe(head):
    results = for_task("classification", network(head), *SCALING, "--class-names", names_file())
    expected = softmax(network(POOLED).expected["y"][:6, 0])
    assert sqnr(expected, [[scores[name] for name in NAMES] for scores in results]) > 30


@pytest.mark.mediapipe
def test_a_classifier_of_grey_images_in_mediapipe():
    grey = np.float32(PIXELS @ [0.299, 0.587, 0.114] / 255)[:, None]
    source = saved_model(lambda x: tf.reshape(x, (1, -1)) @ weights(SIDE * SIDE, 4, scale=0.1), x=grey)
    results = for_task("classification", source, "--std", "255", "--class-names", names_file())
    assert sqnr(softmax(source.expected["y"][:6, 0]), [[scores[name] for name in NAMES] for scores in results]) > 30


@pytest.mark.mediapipe
def test_a_segmenter_in_mediapipe():
    source = network("y = Identity (maps)")
    results = for_task("segmentation", source, *SCALING, "--class-names", names_file())
    assert sqnr(softmax(source.expected["y"][:6, 0], 1), [[masks[name] for name in NAMES] for masks in results]) > 30


@pytest.mark.mediapipe
def test_an_embedder_in_mediapipe():
    source = network("y = GlobalAveragePool (maps)")
    assert sqnr(source.expected["y"][:6].reshape(6, -1), for_task("embedding", source, *SCALING)) > 30


@pytest.mark.mediapipe
def test_a_detector_in_mediapipe():
    folder, file = ssd()
    peer = Tflite(file)
    results = run(peer, {next(iter(peer.inputs)): np.float32(PIXELS[:6, None] / 127.5 - 1)})
    boxes, classes, scores, counts = (results[tensor.name][:, 0] for tensor in peer.operators[-1].outputs)
    flags = ("--mean", "127.5", "--std", "127.5", "--class-names", names_file(NAMES[:3]))
    for image, found in enumerate(for_task("detection", folder, *flags, "--scheme", "float16")):
        assert len(found) == counts[image] > 0
        for (name, score, *box), (top, left, bottom, right), wanted in zip(
            found, boxes[image] * SIDE, zip(classes[image], scores[image], strict=True), strict=False
        ):
            assert (name, score) == (NAMES[int(wanted[0])], pytest.approx(wanted[1], abs=0.005))
            assert box == pytest.approx([left, top, right - left, bottom - top], abs=1.01)
    best = [found[0][1] for found in for_task("detection", folder, *flags)]
    assert best == pytest.approx(scores[:, 0], abs=0.03)


@pytest.mark.parametrize(
    ("task", "head", "wanted"),
    [
        ("classification", "y = Identity (maps)", "one vector"),
        ("segmentation", POOLED, "each pixel"),
        ("detection", POOLED, "PostProcess"),
    ],
)
def test_a_model_that_does_not_suit_its_task_is_refused(task, head, wanted):
    assert wanted in refusal(network(head), "--task", task, *SCALING, data=photos())
