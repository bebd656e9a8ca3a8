"""The Python package, as installed."""

import fcntl
import itertools
import json
import os
import pickle
import pty
import shutil
import signal
import struct
import subprocess
import sys
import termios
import threading
import typing
from html.parser import HTMLParser

import numpy as np
import pytest

import quantize
import support
from quantize._options import Options
from support import (
    FLOAT_DB,
    REFERENCE,
    REPOSITORY,
    assert_close,
    frozen_graph,
    keras,
    onnx_graph,
    random_samples,
    tf,
    weights,
)

MODEL = REPOSITORY / "testdata/fashion.pb"
ALL_SAMPLES = REPOSITORY / "testdata/fashion.npz"
IMAGES = np.load(ALL_SAMPLES)["image"][:24]
LABELS = np.loadtxt(REPOSITORY / "testdata/fashion-labels.txt", int)[:24]

pytestmark = pytest.mark.filterwarnings("ignore::quantize.QuantizeWarning")


@pytest.fixture(scope="module")
def from_command_line():
    return support.convert(MODEL, data={"image": IMAGES})


@pytest.fixture(scope="module")
def result():
    return quantize.convert(MODEL, IMAGES)


class Tensor:
    """Like a framework's tensor: iterable, but to be read through `__array__`."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __iter__(self):
        raise AssertionError("read element by element")


def reusing_one_buffer():
    buffer = np.empty_like(IMAGES[:1])
    for image in IMAGES:
        buffer[:] = image
        yield [buffer]


DATA_FORMS = {
    "array": lambda: IMAGES,
    "dict": lambda: {"image": IMAGES},
    "path": lambda: support.save_samples({"image": IMAGES}),
    "path as text": lambda: str(support.save_samples({"image": IMAGES})),
    "list of paths": lambda: [support.save_samples({"image": half}) for half in np.split(IMAGES, 2)],
    "open npz": lambda: np.load(support.save_samples({"image": IMAGES})),
    "float64, big-endian, Fortran order": lambda: np.asfortranarray(IMAGES.astype(">f8")),
    "nested lists": lambda: IMAGES.tolist(),
    "__array__": lambda: Tensor(IMAGES),
    "list of samples": lambda: list(IMAGES),
    "generator of uneven batches": lambda: (batch for batch in np.split(IMAGES, [1, 10])),
    "generator of dicts": lambda: ({"image": Tensor(image)} for image in IMAGES),
    "dict of generators": lambda: {"image": iter(IMAGES)},
    "representative_dataset": lambda: reusing_one_buffer,
    "representative_dataset with signatures": lambda: lambda: (("serve", {"image": x[None]}) for x in IMAGES),
    "tf.data with labels": lambda: tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(5),
}


@pytest.mark.parametrize("form", DATA_FORMS)
def test_every_form_of_data_gives_the_bytes_of_the_command_line(form, from_command_line):
    assert quantize.convert(MODEL, data=DATA_FORMS[form]()).model == from_command_line.bytes


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"scheme": "float16", "strip_traces": True}, "--scheme float16 --strip-traces"),
        ({"io": "uint8", "per_tensor": True, "effort": "fast"}, "--io uint8 --per-tensor --effort fast"),
        ({"input": {"image": (2, 28, 28, 1)}, "samples": np.int64(8)}, "--input image=2,28,28,1 --samples 8"),
        ({"output": "head/BiasAdd", "min_sqnr": None}, "--output head/BiasAdd"),
    ],
)
def test_keywords_are_the_options_of_the_command_line(options, flags):
    expected = support.convert(MODEL, *flags.split(), data={"image": IMAGES})
    assert quantize.convert(MODEL, IMAGES, **options).model == expected.bytes


def test_the_typed_options_are_those_of_the_command_line():
    words = support.quantize("--help").stdout.replace(",", " ").split()
    flags = {word[2:].replace("-", "_") for word in words if word.startswith("--")}
    keywords = set(typing.get_type_hints(Options)) | set(typing.get_type_hints(quantize.convert))
    assert flags - keywords == {"help", "json", "out", "version"}
    assert keywords - flags == {"metric", "model", "options", "return", "rules"}


def test_a_model_can_be_bytes():
    expected = support.convert(MODEL, "--scheme", "float32", "--strip-traces")
    assert quantize.convert(MODEL.read_bytes(), scheme="float32", strip_traces=True).model == expected.bytes


def keras_classifier(*extra):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(16, "relu"), keras.layers.Dropout(0.5), *extra, keras.layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((4,)), *layers])


@pytest.mark.parametrize("has_code", [False, True], ids=["layers", "a lambda"])
def test_a_keras_model_and_its_data_set_are_taken_as_they_are(has_code):
    model = keras_classifier(*[keras.layers.Lambda(lambda x: x * x)] * has_code)
    features = weights(40, 4)
    expected = model.predict(features, verbose=0)
    classes = np.where(np.arange(40) < 30, expected.argmax(1), expected.argmin(1))
    batches = tf.data.Dataset.from_tensor_slices((features, classes)).batch(16)
    result = quantize.convert(model, batches, validation=batches)
    (figures,) = result.report.outputs.values()
    assert figures.source_accuracy == 0.75
    (actual,) = quantize.run(result, features).values()
    assert support.sqnr(expected, actual) > 30


def test_statistics_of_a_keras_model_in_memory_fit_it_when_it_is_loaded_again(tmp_path):
    keras_classifier().save(path := tmp_path / "model.keras")
    model, copy, features = keras.saving.load_model(path), keras.saving.load_model(path), weights(40, 4)
    assert quantize.convert(copy, stats=quantize.calibrate(model, features)).report.process.samples == 40


def test_lists_from_a_representative_dataset_bind_in_the_order_of_the_inputs():
    z, a = random_samples({"z": (1, 4), "a": (1, 4)}).values()
    source = frozen_graph(lambda z, a: z - a / 100, z=z, a=a * 100)
    converted = quantize.convert(source.path, lambda: ([*pair] for pair in zip(z, a * 100, strict=True)))
    assert converted.model == support.convert(source).bytes


def test_an_endless_stream_stops_at_the_number_of_samples(from_command_line):
    assert quantize.convert(MODEL, itertools.cycle(IMAGES), samples=len(IMAGES)).model == from_command_line.bytes


def test_run_gives_what_the_reference_kernels_do(result, from_command_line):
    expected = support.run(from_command_line, {"image": IMAGES[:, None]}, REFERENCE)["probabilities"][:, 0]
    outputs = quantize.run(result, {"image": IMAGES})
    np.testing.assert_array_equal(outputs["probabilities"], expected)
    assert outputs["probabilities"].flags.writeable


def test_run_takes_a_source_model():
    source = onnx_graph("y = Tanh (x)  best = ArgMax <axis = 1> (x)", None, ("y", "best"), x=(1, 4))
    outputs = quantize.run(source.path, source.samples)
    assert_close({name: values[:, None] for name, values in outputs.items()}, source.expected, FLOAT_DB)


def test_inspect_has_the_facts_and_the_summary_of_the_command():
    inspection = quantize.inspect(MODEL)
    assert {"version": 1, **inspection.to_dict()} == json.loads(support.quantize("inspect", MODEL, "--json").stdout)
    assert f"{inspection}\n" == support.quantize("inspect", MODEL).stdout
    assert inspection.inputs["image"].shape == [1, 28, 28, 1]
    assert inspection.ops["DEPTHWISE_CONV_2D"] == 3


def test_compare_takes_labels_as_an_array(result, tmp_path):
    report = quantize.compare(MODEL, result, IMAGES, labels=LABELS, report=tmp_path / "report.html")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(MODEL.read_bytes()), name="")
        correct = session.run("probabilities:0", {"image:0": IMAGES}).argmax(axis=1) == LABELS
    assert report.outputs["probabilities"].source_accuracy == pytest.approx(correct.mean())
    assert (tmp_path / "report.html").read_text() == report.to_html()


NAMES = np.array(list("abcdefghij"))[LABELS]
LABELLED = {
    "tf.data": lambda: {"data": tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(5)},
    "one-hot, unbatched": lambda: {"data": tf.data.Dataset.from_tensor_slices((IMAGES, np.eye(10)[LABELS]))},
    "dict of features": lambda: {"data": tf.data.Dataset.from_tensor_slices(({"image": IMAGES}, LABELS)).batch(5)},
    "tuple of features": lambda: {"data": tf.data.Dataset.from_tensor_slices(((IMAGES,), LABELS)).batch(5)},
    "pairs": lambda: {"data": [(Tensor(image), int(label)) for image, label in zip(IMAGES, LABELS, strict=True)]},
    "rows": lambda: {"data": ({"image": x, "label": y, "text": "a b"} for x, y in zip(IMAGES, LABELS, strict=True))},
    "pairs with names": lambda: {"data": zip(IMAGES, NAMES.tolist(), strict=True)},
    "tf.data with names": lambda: {"data": tf.data.Dataset.from_tensor_slices((IMAGES, NAMES)).batch(5)},
    "list of names": lambda: {"data": IMAGES, "labels": NAMES.tolist()},
    "objects": lambda: {"data": IMAGES, "labels": NAMES.astype(object)},
    "labels over the data set's": lambda: {"data": zip(IMAGES, 9 - LABELS, strict=True), "labels": LABELS},
}


@pytest.mark.parametrize("form", LABELLED)
def test_labels_of_any_form_give_the_same_accuracy(form, result):
    expected = np.mean(quantize.run(MODEL, IMAGES)["probabilities"].argmax(1) == LABELS)
    assert quantize.compare(MODEL, result, **LABELLED[form]()).outputs["probabilities"].source_accuracy == expected


def test_a_conversion_takes_the_labels_of_its_validation_set():
    expected = np.mean(quantize.run(MODEL, IMAGES)["probabilities"].argmax(1) == LABELS)
    report = quantize.convert(MODEL, scheme="float16", validation=zip(IMAGES, LABELS, strict=True)).report
    assert report.outputs["probabilities"].source_accuracy == expected


def test_masks_and_measurements_are_no_labels(result):
    for targets in (IMAGES > 0.5, LABELS + 0.5):
        assert quantize.compare(MODEL, result, zip(IMAGES, targets, strict=True)).labelled_samples == 0


def test_class_names_number_the_subfolders(tmp_path):
    for place, name in enumerate(["zebra", "ant", "moth"]):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "a.npy", np.eye(3)[[place, place]])
    model = onnx_graph("y = Relu (x)", x=(1, 3)).path
    assert quantize.compare(model, model, tmp_path, labels=["zebra", "ant", "moth"]).outputs["y"].source_accuracy == 1


def test_columns_are_headings_or_numbers(tmp_path):
    (table := tmp_path / "table.csv").write_text("a,b,c\n1,2,4\n")
    model = onnx_graph("y = Relu (x)", x=(1, 2)).path
    for columns in (["c", "a"], [3, 1], "c,1"):
        assert quantize.run(model, table, columns=columns)["y"].tolist() == [[4, 1]]


def test_a_call_that_fails_writes_no_file(tmp_path):
    for recipe in (tmp_path / "absent/recipe.json", "/dev/full"):
        with pytest.raises(quantize.FileError):
            quantize.convert(MODEL, scheme="float32", report=tmp_path / "report.html", save_recipe=recipe)
        assert not list(tmp_path.iterdir())


def test_ctrl_c_ends_a_save_that_waits_on_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    larger_than_a_pipe = onnx_graph("y = MatMul (x, w)", {"w": weights(512, 512)}, x=(1, 512)).path
    save = f"quantize.convert({str(larger_than_a_pipe)!r}, scheme='float32').save({str(pipe)!r})"
    with subprocess.Popen([sys.executable, "-c", f"import quantize; {save}"], stderr=subprocess.PIPE) as process:
        with pipe.open("rb"):
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=support.command.HANG_SECONDS)[1]


def test_pickled_shards_merge_into_the_model_of_one_run(tmp_path):
    first, second = (pickle.loads(pickle.dumps(quantize.calibrate(MODEL, IMAGES, shard=s))) for s in ((0, 2), "1/2"))
    second.save(tmp_path / "second.stats")
    merged = quantize.merge(first, tmp_path / "second.stats")
    assert (first.samples, merged.samples) == (12, 24)
    merged.save(tmp_path / "merged.stats")
    expected = quantize.convert(MODEL, IMAGES, effort="fast").model
    for stats in (merged, tmp_path / "merged.stats"):
        assert quantize.convert(MODEL, stats=stats, effort="fast").model == expected


def test_a_report_from_before_the_verdict_still_shows(result):
    facts = result.report.to_dict()
    del facts["checked_indices"], facts["judged_samples"], facts["process"]["validated"]
    for output in facts["outputs"]:
        del output["judged_sqnr"], output["judged_by"]
    report = quantize.Report(json.dumps(facts))
    figure = f"{facts['outputs'][0]['sqnr']:.1f} dB"
    assert figure in repr(report) and figure in report.to_html()


def test_results_and_errors_can_be_pickled(result, tmp_path):
    copy, report, error = pickle.loads(pickle.dumps((result, result.report, quantize.DataError("no samples"))))
    copy.save(tmp_path / "model.tflite")
    assert (tmp_path / "model.tflite").read_bytes() == result.model
    assert copy.recipe == result.recipe
    assert copy.report.outputs == report.outputs == result.report.outputs
    assert (type(error), str(error)) == (quantize.DataError, "no samples")


def test_a_notebook_shows_the_report_in_a_frame(result):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(result._repr_html_())
    ((tag, attributes),) = tags
    assert (tag, attributes["srcdoc"]) == ("iframe", result.report.to_html())
    assert "block2/depthwise" in attributes["srcdoc"]


def test_a_saved_recipe_gives_the_same_model(tmp_path):
    first = quantize.convert(MODEL, IMAGES, per_tensor=True, save_recipe=tmp_path / "recipe.json")
    assert quantize.convert(MODEL, IMAGES, recipe=tmp_path / "recipe.json").model == first.model


def test_nothing_is_written_over_an_input(tmp_path):
    model = shutil.copy(MODEL, tmp_path)
    with pytest.raises(quantize.Error, match="input"):
        quantize.convert(model, scheme="float32").save(model)
    with pytest.raises(quantize.Error, match="input"):
        quantize.convert(model, scheme="float32", report=model)
    assert (tmp_path / MODEL.name).read_bytes() == MODEL.read_bytes()


@pytest.mark.parametrize(
    ("model", "keywords", "error", "message"),
    [
        ("missing.onnx", {}, quantize.FileError, "missing.onnx"),
        (MODEL.read_bytes()[:5000], {}, quantize.ModelError, "help"),
        (object(), {}, quantize.ModelError, "save it first"),
        (MODEL, {}, quantize.DataError, "samples"),
        (MODEL, {"data": IMAGES[:, :20]}, quantize.DataError, "shape"),
        (MODEL, {"data": IMAGES * np.nan}, quantize.DataError, "NaN"),
        (MODEL, {"data": IMAGES.astype(object)}, quantize.DataError, "object"),
        (MODEL, {"data": iter([])}, quantize.DataError, "only once"),
        (MODEL, {"data": object()}, quantize.DataError, "give a path"),
        (MODEL, {"data": {"image": [[1], [2, 3]]}}, quantize.DataError, "array"),
        (MODEL, {"data": IMAGES, "sceme": "int8"}, quantize.OptionsError, "scheme"),
        (MODEL, {"data": IMAGES, "scheme": "int7"}, quantize.OptionsError, "int8"),
        (MODEL, {"data": IMAGES, "io": np.int8}, quantize.OptionsError, "io="),
        (MODEL, {"data": IMAGES, "min_sqnr": float("nan")}, quantize.OptionsError, "min_sqnr"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failures_raise_their_own_kind_of_error(model, keywords, error, message):
    with pytest.raises(error, match=message):
        quantize.convert(model, **keywords)


def test_an_exception_in_a_generator_comes_back_as_itself():
    failure = ValueError("mine")

    def samples():
        yield [IMAGES[:1]]
        raise failure

    with pytest.raises(ValueError) as raised:
        quantize.convert(MODEL, samples)
    assert raised.value is failure


def test_warnings_point_at_the_caller():
    with pytest.warns(quantize.QuantizeWarning, match="scaled") as caught:
        quantize.convert(MODEL, IMAGES * 255, effort="fast", allow_poor=True)
    assert {warning.filename for warning in caught} == {__file__}


def test_validation_samples_judge_and_a_refusal_has_its_report():
    report = quantize.convert(MODEL, IMAGES[:14], validation=iter(IMAGES[14:24]), effort="fast").report
    assert report.checked_indices == list(range(10))
    with pytest.raises(quantize.AccuracyError, match="ruins") as raised:
        quantize.convert(MODEL, IMAGES, effort="fast", rules=[{"name": "image", "range": [0, 1000]}])
    assert raised.value.report.outputs["probabilities"].sqnr < 14


def test_other_threads_run_during_a_job(tmp_path):
    """The job blocks on its recipe, which only another Python thread can supply."""
    script = """if True:
        import pathlib, sys, threading, quantize
        threading.Timer(0.2, pathlib.Path(sys.argv[2]).write_text, ['{"version": 1, "scheme": "float16"}']).start()
        print(quantize.convert(sys.argv[1], recipe=sys.argv[2]).report.process.scheme)"""
    os.mkfifo(tmp_path / "recipe.json")
    command = [sys.executable, "-c", script, MODEL, tmp_path / "recipe.json"]
    assert subprocess.run(command, capture_output=True, text=True, timeout=120).stdout == "float16\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import sys, quantize; quantize.convert(sys.argv[1], sys.argv[3], threads=1).save('model.tflite')"],
        ["-m", "quantize", "--threads=1"],
    ],
    ids=["library", "command"],
)
def test_a_terminal_shows_progress_and_ctrl_c_stops_the_job(arguments, tmp_path):
    """Left alone, the job would take minutes."""
    kernels = {"widen": weights(128, 1, 1, 1), "mix": weights(128, 128, 5, 5)}
    source = onnx_graph(
        "wide = Conv (x, widen)  active = Relu (wide)  y = Conv (active, mix)", kernels, x=(1, 1, 64, 64)
    )
    samples = support.scratch("sparse.npy")
    np.lib.format.open_memmap(samples, "w+", np.float32, (50_000, 1, 64, 64))[:5000, 0, 0, 0] = np.linspace(1, 2, 5000)
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with subprocess.Popen(
        [sys.executable, *arguments, source.path, "--data", samples],
        stderr=terminal,
        cwd=tmp_path,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
    ) as process:
        os.close(terminal)
        watchdog = threading.Timer(60, process.kill)
        watchdog.start()
        try:
            shown = b""
            while b"calibrating" not in shown.lower():
                shown += os.read(screen, 4096)
            process.send_signal(signal.SIGINT)
            assert process.wait() == -signal.SIGINT
        finally:
            watchdog.cancel()
            process.kill()
            os.close(screen)
    assert not list(tmp_path.iterdir())


def test_the_command_is_installed_with_the_package(from_command_line, tmp_path):
    program = shutil.which("quantize", path=os.path.dirname(sys.executable))
    data = support.save_samples({"image": IMAGES})
    subprocess.run([program, MODEL, "--data", data, "-o", tmp_path / "model.tflite"], check=True)
    assert (tmp_path / "model.tflite").read_bytes() == from_command_line.bytes
    assert subprocess.run([program, "--no-such-flag"]).returncode == 2
    assert quantize.__version__ in subprocess.check_output([program, "--version"], text=True)


def test_the_ray_example_gives_the_model_of_one_run(tmp_path):
    example = REPOSITORY / "examples/calibrate_with_ray.py"
    subprocess.run([sys.executable, example, MODEL, ALL_SAMPLES, tmp_path / "model.tflite"], check=True, timeout=600)
    assert (tmp_path / "model.tflite").read_bytes() == support.convert(MODEL, "--effort=fast", data=ALL_SAMPLES).bytes
