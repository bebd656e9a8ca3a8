"""SavedModels of TensorFlow 1 and 2: signatures, variables, control flow, source traces and damage."""

import dataclasses
import functools
import importlib
import re
import shutil

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    Source,
    assert_close,
    assert_matches,
    convert,
    keras,
    random_samples,
    refusal,
    run,
    saved_model,
    scratch,
    tf,
    weights,
)

FLOAT = ("--scheme", "float32")
DATA = "variables/variables.data-00000-of-00001"
INDEX = "variables/variables.index"


def traced(function):
    return tf.function(function, autograph=False)


def assert_converts(source):
    model = convert(source, *FLOAT)
    assert_matches(model, source, FLOAT_DB)
    return model


@pytest.fixture(scope="module")
def source():
    """Its variables share one name, and are saved under each other's."""
    first, second = (tf.Variable(weights(4, 4, seed=seed), name="w") for seed in range(2))
    inner = traced(lambda x: tf.nn.relu(x @ first, name="hidden"))
    return saved_model(lambda z, a: {"sum": inner(z) @ second + a, "echo": a}, [second, first], z=(None, 4), a=(1, 4))


def test_the_signature_names_the_ends_in_sorted_order(source):
    model = assert_converts(source)
    assert (list(model.inputs), list(model.outputs)) == (["a", "z"], ["echo", "sum"])


def test_the_protobuf_itself_may_be_given(source):
    assert convert(source.path / "saved_model.pb", *FLOAT).bytes == convert(source, *FLOAT).bytes


def test_the_text_form_is_read(source):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    folder = shutil.copytree(source.path, scratch("text"))
    (folder / "saved_model.pbtxt").write_text(str(SavedModel.FromString((folder / "saved_model.pb").read_bytes())))
    (folder / "saved_model.pb").unlink()
    assert convert(folder, *FLOAT).bytes == convert(source, *FLOAT).bytes


def test_cuts_reach_inside_functions(source):
    head = convert(source, *FLOAT, "--output", "hidden", data=None)
    tail = convert(source, *FLOAT, "--input", "hidden", data=None)
    assert (list(head.inputs), list(tail.inputs)) == (["z"], ["a", "hidden"])
    hidden = run(head, {"z": source.samples["z"]})
    assert_close(run(tail, {"a": source.samples["a"], **hidden}), source.expected, FLOAT_DB)


def test_a_signature_is_chosen_by_its_key():
    module, path = tf.Module(), scratch("saved_model")
    spec = tf.TensorSpec([1, 4], name="x")
    signatures = {
        "halve": traced(lambda x: {"half": x / 2}).get_concrete_function(spec),
        "rectify": traced(lambda x: {"magnitude": abs(x)}).get_concrete_function(spec),
    }
    tf.saved_model.save(module, str(path), signatures)
    model = convert(path, *FLOAT, "--signature", "rectify")
    assert (model.ops, list(model.outputs)) == (["ABS"], ["magnitude"])
    assert model.raw.signatureDefs[0].signatureKey == b"rectify"
    assert "no signature double" in refusal(path, *FLOAT, "--signature", "double")


def test_no_signature_is_dropped_unless_it_repeats_another():
    def saved(other):
        functions = {"serving_default": lambda x: {"y": x / 2}, "other": other}
        spec, path = tf.TensorSpec([1, 4], name="x"), scratch("saved_model")
        signatures = {key: traced(function).get_concrete_function(spec) for key, function in functions.items()}
        tf.saved_model.save(tf.Module(), str(path), signatures)
        return path

    differing = saved(lambda x: {"y": x / 4})
    assert convert(differing, *FLOAT).signature_keys == ["serving_default", "other"]
    assert convert(differing, *FLOAT, "--signature", "serving_default").stderr == ""
    repeated = convert(saved(lambda x: {"y": x / 2}), *FLOAT)
    assert (repeated.signature_keys, repeated.stderr) == (["serving_default"], "")


def test_a_model_without_a_signature_is_told_how_to_get_one():
    tf.saved_model.save(tf.Module(), str(path := scratch("saved_model")))
    assert "signatures=" in refusal(path, *FLOAT)


def test_named_outputs_of_an_op_in_a_function():
    def build(x):
        values, indices = tf.math.top_k(tf.split(x, 2, 1)[1], 2)
        return {"values": values, "indices": indices}

    assert_converts(saved_model(build, x=(2, 8)))


def test_variables_of_other_types_and_captured_constants():
    table, order = tf.Variable(weights(5, 4).astype("f2")), tf.Variable(np.array([3, 0, 4]))
    captured = tf.constant(weights(3, 4))
    assert_converts(
        saved_model(lambda x: x * tf.cast(tf.gather(table, order), tf.float32) + captured, [table, order], x=(3, 4))
    )


def test_a_checkpoint_in_shards():
    module, path = tf.Module(), scratch("saved_model")
    module.kernel = tf.Variable(weights(200, 90))
    function = traced(lambda x: {"y": x @ module.kernel}).get_concrete_function(tf.TensorSpec([1, 200], name="x"))
    policy = tf.train.experimental.MaxShardSizePolicy(30_000)
    tf.saved_model.save(module, str(path), function, tf.saved_model.SaveOptions(experimental_sharding_callback=policy))
    assert len(list(path.glob("variables/*.data-*"))) > 2
    samples = random_samples({"x": (1, 200)})
    assert_converts(Source(path, samples, {"y": samples["x"] @ weights(200, 90)}))


@pytest.mark.parametrize("resource", [False, True], ids=["reference", "resource"])
def test_tensorflow_1_with_a_partitioned_variable(resource):
    v1, path, samples = tf.compat.v1, scratch("saved_model"), random_samples({"features": (1, 4)})
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 4))
        parts = v1.fixed_size_partitioner(3, axis=1)
        kernel = v1.get_variable("kernel", (4, 200), partitioner=parts, use_resource=resource)
        y = x @ kernel + v1.get_variable("bias", (200,), use_resource=resource)
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(path), {"features": x}, {"scores": y})
        expected = session.run(y, {x: samples["features"][:, 0]})[:, None]
    assert_converts(Source(path, samples, {"scores": expected}))


def test_conditions_on_constants_fold():
    is_training = tf.Variable(False)

    def build(x):
        x = tf.cond(is_training, lambda: tf.nn.dropout(x, 0.5), lambda: x * x)
        return tf.switch_case(tf.shape(x)[0], [lambda: tf.math.lgamma(x), lambda: -x, lambda: x + 1])

    assert_converts(saved_model(build, [is_training], x=(None, 4)))


def test_a_loop_stores_its_weights_once():
    kernel = tf.Variable(weights(64, 64, scale=0.1))
    source = saved_model(lambda x: tf.scan(lambda state, row: tf.tanh(state @ kernel + row), x), [kernel], x=(9, 1, 64))
    model = assert_converts(source)
    assert [op for graph in model.subgraphs for op in graph.ops].count("FULLY_CONNECTED") == 1
    assert len(model.bytes) < 2 * kernel.numpy().nbytes


RECURRENT = {
    "lstm": lambda layers: [layers.Embedding(9, 6, "he_normal"), layers.LSTM(4)],
    "masked gru": lambda layers: [
        layers.Embedding(9, 6, "he_normal", mask_zero=True),
        layers.GRU(4, return_sequences=True),
    ],
    "bidirectional": lambda layers: [
        layers.Embedding(9, 6, "he_normal"),
        layers.Bidirectional(layers.SimpleRNN(4, return_sequences=True)),
        layers.LayerNormalization(),
    ],
}


@functools.cache
def recurrent_source(package, name):
    package = importlib.import_module(package)
    package.utils.set_random_seed(0)
    model = package.Sequential([package.Input((5,), dtype="int32"), *RECURRENT[name](package.layers)])
    tokens = np.random.default_rng(0).integers(0, 9, (8, 1, 5), np.int32)
    variables = [variable if isinstance(variable, tf.Variable) else variable.value for variable in model.variables]
    return saved_model(lambda tokens: model(tokens), variables, tokens=tokens)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers(package, name):
    assert_converts(recurrent_source(package, name))


def test_an_lstm_runs_in_integers():
    source = recurrent_source("keras", "lstm")
    model = convert(source)
    assert not model.float_ops
    assert_matches(model, source, 25)  # Five steps, each of several layers.


def test_a_keras_export_with_attention():
    keras.utils.set_random_seed(0)
    x = keras.Input((5, 8), name="x")
    attended = keras.layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    model = keras.Model(x, keras.layers.Dense(3, "gelu")(keras.layers.LayerNormalization()(x + attended)))
    model.export(path := scratch("saved_model"), verbose=False)
    samples = random_samples({"x": (1, 5, 8)})
    assert_converts(Source(path, samples, {"output_0": model(samples["x"][:, 0]).numpy()[:, None]}))


def test_a_counter_and_an_assertion_are_left_out():
    calls = tf.Variable(0)

    def build(x):
        calls.assign_add(1, read_value=False)
        tf.debugging.assert_less(x, 9.0)
        return abs(x)

    assert assert_converts(saved_model(build, [calls], x=(4,))).ops == ["ABS"]


def test_unsupported_ops_cite_their_own_lines():
    def build(x):
        x = tf.math.lgamma(x)
        x = tf.nn.relu(x) + 1
        return tf.math.digamma(x)

    message, line = refusal(saved_model(build, x=(4,)), *FLOAT), build.__code__.co_firstlineno
    assert re.search(rf"Lgamma .*test_saved_model.py:{line + 1}\n +Digamma .*test_saved_model.py:{line + 3}\n", message)


def edit(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def flip_first_byte(content):
    return bytes([content[0] ^ 1]) + content[1:]


DAMAGE = {
    "variables folder, .* is missing": lambda folder: shutil.rmtree(folder / "variables"),
    "there is no file .*data-00000": lambda folder: (folder / DATA).unlink(),
    "data-00000-of-00001 is damaged: .* bad checksum": edit(DATA, flip_first_byte),
    "data-00000-of-00001 is truncated": edit(DATA, lambda content: content[:70]),
    "Git LFS pointer": edit(DATA, lambda _: b"version https://git-lfs.github.com/spec/v1\n"),
    "variables.index: it has a bad checksum": edit(INDEX, flip_first_byte),
    "variables.index: it is truncated": edit(INDEX, lambda content: content[:-1]),
    "saved_model.pb is truncated": edit("saved_model.pb", lambda content: content[:-9]),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(source, cause):
    folder = shutil.copytree(source.path, scratch("damaged"))
    DAMAGE[cause](folder)
    assert re.search(cause, refusal(dataclasses.replace(source, path=folder), *FLOAT))
