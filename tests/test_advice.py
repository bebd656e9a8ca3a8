"""Each kind of advice is followed here, and gives a working model."""

import json
import re
import shlex

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    assert_close,
    assert_matches,
    convert,
    frozen_graph,
    keras,
    keras_source,
    onnx_graph,
    random_samples,
    refusal,
    run,
    scratch,
    sqnr,
    tf,
    weights,
)

FLOAT = ("--scheme", "float32")
FIRST, SECOND = weights(2, 2), weights(2, 2, seed=1)
SAMPLES = random_samples({"x": (2, 2)})


def flags_in(message, flag):
    return [word for value in re.findall(rf"{flag} (\S+?),?(?= |$)", message, re.MULTILINE) for word in (flag, value)]


def with_unsupported_op(framework, place):
    """Two layers, and a determinant before the one at `place`."""
    if framework == "onnx":
        steps = ["MatMul (@, first)", "MatMul (@, second)"]
        steps.insert(place, "Det (@)")
        steps.insert(place + 1, "Mul (@, x)")
        body = "  ".join(f"t{at + 1} = {step.replace('@', f't{at}')}" for at, step in enumerate(steps))
        return onnx_graph(
            f"t0 = Identity (x)  {body}  y = Identity (t4)", {"first": FIRST, "second": SECOND}, x=SAMPLES["x"]
        )

    def build(x):
        steps = [lambda it: it @ FIRST, lambda it: it @ SECOND]
        steps.insert(place, lambda it: tf.linalg.det(it) * x)
        y = tf.sin(tf.sin(x)) if place == 0 else x
        for step in steps:
            y = step(y)
        return y

    return frozen_graph(build, x=SAMPLES["x"])


@pytest.mark.parametrize("framework", ["onnx", "tensorflow"])
def test_a_cut_is_advised_only_where_it_keeps_the_network(framework):
    source = with_unsupported_op(framework, 2)
    model = convert(source, *FLOAT, *flags_in(refusal(source, *FLOAT), "--output"))
    (result,) = run(model, SAMPLES).values()
    assert sqnr(SAMPLES["x"] @ FIRST @ SECOND, result) > FLOAT_DB
    for place in (0, 1):
        assert "--output" not in refusal(with_unsupported_op(framework, place), *FLOAT)
    assert "--input" not in refusal(with_unsupported_op(framework, 1), *FLOAT)


def test_a_model_with_code_of_its_own_converts_once_exported():
    class Cube(keras.layers.Layer):
        def call(self, x):
            return x**3

    x = keras.Input((4,), name="x")
    model = keras.Model(x, Cube()(keras.layers.Lambda(lambda it: 2 * it)(keras.layers.Dense(3)(x))))
    source, folder = keras_source(model), scratch("export")
    assert "model.export" in refusal(source, *FLOAT)
    model.export(str(folder), verbose=False)
    (result,) = run(convert(folder, *FLOAT), source.samples).values()
    assert_close(dict.fromkeys(source.expected, result), source.expected, FLOAT_DB)


def test_no_export_is_advised_that_would_be_refused_too():
    x, path, folder = keras.Input((4,), dtype="int64"), scratch("model.keras"), scratch("export")
    model = keras.Model(x, keras.layers.Embedding(5, 3, name="vectors")(keras.layers.Hashing(5, name="hashes")(x)))
    model.save(path)
    model.export(str(folder), verbose=False)
    assert "export" not in refusal(path, *FLOAT) and refusal(folder, *FLOAT)


def test_a_classifier_with_text_labels_converts_for_its_scores():
    body = """label, y = ai.onnx.ml.LinearClassifier <classlabels_strings = ["a", "b"], intercepts = [0.2, -0.2],
        coefficients = [1.0, -2.0, 0.5, 2.0]> (x)"""
    source = onnx_graph(body, x=(1, 2))
    assert "name only the scores with --output" in refusal(source, *FLOAT, "--output", "label", "--output", "y")
    assert_matches(convert(source, *FLOAT, "--output", "y"), source, FLOAT_DB)


def coarse_model():
    constants = {"w": weights(32, 32, scale=6), "v": weights(32, 8), "offset": np.float32(200)}
    body = "h = MatMul (x, w)  e = Tanh (h)  s = MatMul (e, v)  y = Add (s, offset)"
    return onnx_graph(body, constants, x=random_samples({"x": (1, 32)}, count=128)["x"])


def report_of(source, *flags):
    return json.loads(convert(source, *flags, "--json").stdout)


@pytest.mark.parametrize(
    "flags",
    [("--effort", "fast"), ("--per-tensor", "--weight-bits", "4"), ("--scheme", "weight-only", "--weight-bits", "4")],
)
def test_each_option_that_the_report_advises_lowers_the_error(flags):
    source, flags = coarse_model(), (*flags, "--allow-poor")
    report = report_of(source, *flags)
    advised = [shlex.split(it[1]) for line in report["advice"] if (it := re.match("`(--.*?)`", line))]
    assert any(option == "--min-sqnr" for option, _ in advised)
    for option, value in advised:
        at = flags.index(option) if option in flags else len(flags)
        if option != "--effort":  # It promises only to try.
            better = report_of(source, *flags[:at], option, value, *flags[at + 2 :])
            assert better["outputs"][0]["judged_sqnr"] > report["outputs"][0]["judged_sqnr"], option
