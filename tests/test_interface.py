"""The converted model keeps the source's names, order and extras, and samples reach the inputs they are meant for."""

import zipfile

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    INT8_DB,
    assert_matches,
    convert,
    float_tflite,
    frozen_graph,
    random_samples,
    refusal,
    saved_model,
    tf,
    weights,
    with_metadata,
)

SCHEMES = pytest.mark.parametrize(("scheme", "min_db"), [("float32", FLOAT_DB), ("int8", INT8_DB)])
BUILDERS = pytest.mark.parametrize("builder", [frozen_graph, float_tflite, saved_model])
SPANS = {
    "letters": {"z": 1, "a": 100, "m": 0.01},
    "numbers": {f"input_{number}": 3.0 ** (number - 5) for number in range(11)},
}


def weighted_sum(builder, spans):
    """Each input counts equally if, and only if, it gets its own samples and range."""
    samples = {name: x * spans[name] for name, x in random_samples(dict.fromkeys(spans, (1, 16))).items()}
    return builder(lambda **inputs: tf.add_n([x / spans[name] for name, x in inputs.items()]), **samples)


def in_order(builder, names):
    return sorted(names) if builder is saved_model else list(names)


def assert_signature_agrees(model):
    assert [list(ends.items()) for ends in model.signature] == [list(model.inputs.items()), list(model.outputs.items())]


@SCHEMES
@BUILDERS
@pytest.mark.parametrize("names", SPANS)
def test_inputs_keep_their_order_and_bind_by_name(names, builder, scheme, min_db):
    source = weighted_sum(builder, SPANS[names])
    model = convert(source, "--scheme", scheme, data=dict(reversed(source.samples.items())))
    assert list(model.inputs) == in_order(builder, SPANS[names])
    assert_signature_agrees(model)
    assert_matches(model, source, min_db)


def test_samples_without_one_of_the_inputs_are_refused():
    source = weighted_sum(frozen_graph, {"left": 1, "right": 2})
    message = refusal(source, data={"left": source.samples["left"], "other": source.samples["right"]})
    assert "right" in message


@SCHEMES
@pytest.mark.parametrize("builder", [frozen_graph, saved_model])
def test_outputs_are_all_there_in_order(builder, scheme, min_db):
    def build(x):
        results = [tf.matmul(x, weights(8, 8, seed=seed)) for seed in range(9)]
        results += [results[0], tf.nn.relu(results[1]), x]
        return {f"output_{number}": result for number, result in enumerate(results)}

    source = builder(build, x=(1, 8))
    model = convert(source, "--scheme", scheme)
    assert list(model.outputs) == in_order(builder, [f"output_{number}" for number in range(12)])
    assert list(model.inputs) == ["x"]
    assert_signature_agrees(model)
    assert_matches(model, source, min_db)


def with_metadata_and_labels(source, metadata, labels):
    path = with_metadata(source.path, metadata)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", labels)
    return path


def test_weights_that_look_like_the_end_of_an_archive_are_none():
    matrix = weights(8, 3)
    matrix.flat[4] = np.frombuffer(b"PK\x05\x06", np.float32)[0]
    source = float_tflite(lambda x: tf.matmul(x, matrix), x=(1, 8))
    model = convert(source, "--scheme", "float32")
    assert_matches(model, source, FLOAT_DB)


@SCHEMES
def test_metadata_and_appended_labels_survive(scheme, min_db):
    source = float_tflite(lambda x: tf.matmul(x, weights(8, 3)), x=(1, 8))
    metadata, labels = b"\x08\0\0\0M001 describes the model", b"cat\ndog\nbird\n"
    model = convert(with_metadata_and_labels(source, metadata, labels), "--scheme", scheme, data=source.data)
    assert model.metadata["TFLITE_METADATA"] == metadata
    with zipfile.ZipFile(model.path) as archive:
        assert archive.read("labels.txt") == labels
    assert_matches(model, source, min_db)
