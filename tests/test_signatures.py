"""Several signatures in one file: those of a SavedModel or a `.tflite`, and those of `--size`."""

import functools
import json

import numpy as np
import pytest

import quantize as library
from support import (
    BUILTIN,
    FLOAT_DB,
    XNNPACK,
    Tflite,
    assert_close,
    call,
    convert,
    quantize,
    random_samples,
    refusal,
    save_samples,
    scratch,
    tf,
    weights,
)

FLOAT = ("--scheme", "float32")
SCHEMES = {"float32": FLOAT_DB, "float16": 55, "weight-only": 33, "dynamic": 30, "int16x8": 30, "int8": 27}
WIDTH = 256
SHAPES = {"classify": {"x": (1, WIDTH)}, "embed": {"rows": (1, 3, WIDTH)}}
KEYS = list(SHAPES)


def encoded(x):
    return tf.nn.relu(x @ weights(WIDTH, WIDTH, scale=0.1) + weights(WIDTH)) @ weights(WIDTH, WIDTH, seed=1, scale=0.1)


FUNCTIONS = {
    "classify": lambda x: {"y": tf.nn.relu(encoded(x)) @ weights(WIDTH, 4)},
    "embed": lambda rows: {"y": encoded(rows * 3)},
}


def saved(functions, shapes):
    def traced(key):
        specs = {name: tf.TensorSpec(shape, name=name) for name, shape in shapes[key].items()}
        return tf.function(functions[key], autograph=False).get_concrete_function(**specs)

    tf.saved_model.save(tf.Module(), str(path := scratch("saved_model")), {key: traced(key) for key in functions})
    return path


@functools.cache
def two_signatures():
    return saved(FUNCTIONS, SHAPES)


def samples_of(key):
    return random_samples(SHAPES[key], 32)


def all_samples():
    return samples_of("classify") | samples_of("embed")


def assert_signature(model, key, function, shapes, min_db):
    given = {name: values[0] for name, values in random_samples(shapes, 1, seed=1).items()}
    expected = {name: y.numpy() for name, y in function(**{name: tf.constant(x) for name, x in given.items()}).items()}
    for kernels in (XNNPACK, BUILTIN):
        assert_close(call(model, [given], key, kernels)[0], expected, min_db, f"{key} on {kernels} kernels")


def assert_both(model, min_db):
    assert model.signature_keys == KEYS
    for key in KEYS:
        assert_signature(model, key, FUNCTIONS[key], SHAPES[key], min_db)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_all_signatures_convert_and_share_their_weights(scheme):
    flags = ("--scheme", scheme, "--strip-traces")
    model = convert(two_signatures(), *flags, data=all_samples())
    assert_both(model, SCHEMES[scheme])
    alone = convert(two_signatures(), *flags, "--signature", "classify", data=samples_of("classify"))
    assert alone.signature_keys == ["classify"]
    assert len(model.bytes) < 1.15 * len(alone.bytes)


def test_signatures_are_chosen_in_order_and_reported():
    model = convert(two_signatures(), *FLOAT, "--signature", "embed", "--signature", "classify", "--json")
    assert model.signature_keys == ["embed", "classify"]
    for described in (
        json.loads(model.stdout)["converted"],
        json.loads(quantize("inspect", model.path, "--json").stdout),
    ):
        assert [port["name"] for port in described["inputs"]] == ["rows"]
        assert [(it["key"], it["inputs"][0]["name"]) for it in described["signatures"]] == [
            ("embed", "rows"),
            ("classify", "x"),
        ]


def test_each_signature_has_a_figure_and_a_place_in_the_report():
    page = scratch("report.html")
    report = json.loads(convert(two_signatures(), "--json", "--report", page, data=all_samples()).stdout)
    assert [output["name"] for output in report["outputs"]] == ["y", "embed:y"]
    assert all(25 < output["sqnr"] < 60 for output in report["outputs"])
    assert "<h2>Signatures</h2>" in page.read_text()


def test_the_signatures_of_a_tflite_are_kept():
    path = scratch("model.tflite")
    path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(two_signatures()), KEYS).convert())
    assert_both(convert(path, *FLOAT), FLOAT_DB)
    assert_both(convert(convert(two_signatures(), *FLOAT).path, data=all_samples()), SCHEMES["int8"])


def test_samples_are_given_to_one_signature_by_its_key():
    functions = {"small": lambda x: {"y": x * 2}, "large": lambda x: {"y": x * 3}}
    path, small = saved(functions, dict.fromkeys(functions, {"x": (1, 4)})), random_samples({"x": (1, 4)}, 16)
    files = {"small": save_samples(small), "large": save_samples({"x": small["x"] * 100})}
    model = convert(path, "--io", "int8", *(word for key in files for word in ("--data", f"{key}:x={files[key]}")))
    scales = {key: Tflite(model.path, place).inputs["x"].scales[0] for place, key in enumerate(model.signature_keys)}
    assert scales["large"] == pytest.approx(100 * scales["small"], rel=0.05)


def test_a_representative_dataset_names_its_signatures():
    def representative_dataset():
        for key in KEYS:
            ((name, samples),) = samples_of(key).items()
            yield from ((key, {name: sample}) for sample in samples)

    result = library.convert(two_signatures(), data=representative_dataset)
    assert result.model == convert(two_signatures(), data=all_samples()).bytes
    assert list(library.inspect(result).signatures) == KEYS


def test_a_signature_without_samples_is_named():
    message = refusal(two_signatures(), data=samples_of("classify"))
    assert "no samples fit the signature embed" in message and "--data embed:INPUT=PATH" in message
    model = convert(two_signatures(), "--scheme", "dynamic", data=samples_of("classify"))
    assert "embed, so it was not checked" in model.stderr
    assert_both(model, SCHEMES["dynamic"])


def test_statistics_cover_every_signature():
    statistics = scratch("statistics.json")
    quantize("calibrate", two_signatures(), "--data", save_samples(all_samples()), "-o", statistics)
    assert_both(convert(two_signatures(), "--stats", statistics), SCHEMES["int8"])


def test_run_and_compare_take_one_signature():
    model, data, outputs = convert(two_signatures(), *FLOAT), save_samples(samples_of("embed")), scratch("outputs.npz")
    quantize("run", model.path, "--signature", "embed", "--data", data, "-o", outputs)
    expected = FUNCTIONS["embed"](samples_of("embed")["rows"][:, 0])["y"].numpy()
    assert_close({"y": np.load(outputs)["y"].reshape(expected.shape)}, {"y": expected}, FLOAT_DB)
    first = quantize("compare", two_signatures(), model.path, "--data", save_samples(samples_of("classify")))
    assert "only the signature classify was read" in first.stderr


def test_a_signature_that_cannot_convert_is_named_with_the_way_around_it():
    functions = {"fine": lambda x: {"y": x * 2}, "odd": lambda x: {"y": tf.math.lgamma(x)}}
    path = saved(functions, dict.fromkeys(functions, {"x": (1, 4)}))
    message = refusal(path, *FLOAT)
    assert "signature odd" in message and "--signature fine" in message
    assert convert(path, *FLOAT, "--signature", "fine").ops == ["MUL"]


def test_a_microcontroller_takes_one_signature():
    assert "--signature and one of: classify, embed" in refusal(
        two_signatures(), "--target", "micro", data=all_samples()
    )


def attended(rows):
    rows = encoded(rows)
    return {"y": tf.nn.softmax(tf.matmul(rows, rows, transpose_b=True) / WIDTH) @ rows}


@functools.cache
def any_length():
    return saved({"serving_default": attended}, {"serving_default": {"rows": (None, None, WIDTH)}})


@pytest.mark.parametrize("scheme", ["float32", "dynamic", "int8"])
def test_a_signature_for_each_length(scheme):
    flags, data = ("--scheme", scheme, "--strip-traces"), random_samples({"rows": (1, 16, WIDTH)}, 32)
    model = convert(any_length(), *flags, "--size", "rows:1=4,8,16", data=data)
    assert model.signature_keys == ["size_4", "size_8", "size_16"]
    for length in (4, 8, 16):
        assert_signature(model, f"size_{length}", attended, {"rows": (1, length, WIDTH)}, SCHEMES[scheme])
    assert len(model.bytes) < 1.2 * len(convert(any_length(), *flags, "--size", "rows:1=16", data=data).bytes)


def test_lengths_and_an_open_batch_go_together():
    model = convert(any_length(), *FLOAT, "--size", "rows:1=4,8", "--resizable", "batch")
    assert_signature(model, "size_8", attended, {"rows": (3, 8, WIDTH)}, FLOAT_DB)


@pytest.mark.parametrize(
    ("sizes", "cause", "status"),
    [
        (["rows:1=0"], "is not DIM=N", 2),
        (["rows:1=4,4"], "a value twice", 2),
        (["rows:1=4,8", "batch=1,2,3"], "differ in length", 2),
        (["rows:1=4", "length=4"], "--size names length", 1),
    ],
)
def test_sizes_that_make_no_sense_are_refused(sizes, cause, status):
    assert cause in refusal(any_length(), *FLOAT, *(word for size in sizes for word in ("--size", size)), status=status)


def test_compare_finds_a_signature_among_those_of_each_length():
    functions = {"double": lambda x: {"y": x * 2}, "triple": lambda x: {"y": x * 3}}
    path, data = saved(functions, dict.fromkeys(functions, {"x": (1, None)})), random_samples({"x": (1, 4)})
    model = convert(path, *FLOAT, "--size", "x:1=4,8")
    done = quantize("compare", path, model.path, "--signature", "triple", "--data", save_samples(data), "--json")
    assert json.loads(done.stdout)["outputs"][0]["sqnr"] >= FLOAT_DB


def test_the_scaling_of_photos_leaves_the_arrays_of_other_signatures_alone(tmp_path):
    from PIL import Image

    functions = {"see": lambda image: {"y": image * 3}, "think": lambda x: {"y": x * 3}}
    path = saved(functions, {"see": {"image": (1, 4, 4, 3)}, "think": {"x": (1, 4)}})
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(8, 4, 4, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    features = save_samples(random_samples({"x": (1, 4)}, 32))
    model = convert(path, "--data", f"see:image={tmp_path}", "--data", f"think:x={features}", "--std", "255")
    assert_signature(model, "think", functions["think"], {"x": (1, 4)}, 30)
