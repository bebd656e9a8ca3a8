"""The conversion matrix of recurrent layers: each kind, from each format, to each scheme and target.

Every model runs on consecutive samples in one interpreter, so state that leaks from call to call shows, as does state
that is lost.
"""

import functools
import json

import numpy as np
import pytest

from support import (
    FLOAT_DB,
    LITERT,
    MICRO,
    XNNPACK,
    Source,
    Tflite,
    assert_close,
    assert_matches,
    convert,
    keras_source,
    micro_arena,
    onnx_graph,
    quantize,
    random_samples,
    run,
    saved_model,
    scratch,
    tf,
    vela,
    weights,
)
from support.keras_sources import keras_module, randomized, save
from support.source import map_samples

STEPS, FEATURES, UNITS = 12, 5, 8
FUSED = "UNIDIRECTIONAL_SEQUENCE_LSTM"

LAYERS = {
    "lstm": lambda layers: layers.LSTM(UNITS, return_sequences=True),
    "gru": lambda layers: layers.GRU(UNITS, return_sequences=True),
    "bidirectional": lambda layers: layers.Bidirectional(layers.LSTM(UNITS, return_sequences=True)),
    "stateful lstm": lambda layers: layers.LSTM(UNITS, stateful=True),
    "stateful gru": lambda layers: layers.GRU(UNITS, stateful=True),
}
# The flags, the least SQNR, and the kernels that run the result.
SETTINGS = {
    "float32": ("--scheme float32", 80, LITERT),
    "float16": ("--scheme float16", 55, LITERT),
    "dynamic": ("--scheme dynamic", 30, LITERT),
    "weight-only": ("--scheme weight-only", 33, LITERT),
    "int8": ("--scheme int8", 24, LITERT),
    "int8 io": ("--scheme int8 --io int8", 24, LITERT),
    "int16x8": ("--scheme int16x8", 33, LITERT),
    "qdq": ("--scheme int8 --keep-qdq", 24, LITERT),
    "micro float32": ("--scheme float32 --target micro", 80, [MICRO]),
    "micro int8": ("--scheme int8 --target micro --io int8", 24, [MICRO]),
    "micro int16x8": ("--scheme int16x8 --target micro", 33, [MICRO]),
    "ethos": ("--scheme int8 --target ethos-u55", 24, [MICRO]),
}


def keras_model(version, layer, steps=STEPS):
    keras = keras_module(version)
    x = keras.Input((steps, FEATURES), batch_size=1, name="x")
    return randomized(keras.Model(x, keras.layers.Dense(3, name="y")(LAYERS[layer](keras.layers)(x))))


def as_saved_model(model):
    module, path = tf.Module(), scratch("saved_model")
    module.tracked = [getattr(variable, "value", variable) for variable in model.variables]
    if not isinstance(module.tracked[0], tf.Variable):
        module.tracked = list(model.variables)
    for layer in model.layers:
        states = getattr(layer, "states", None) if getattr(layer, "stateful", False) else []
        module.tracked += [state if isinstance(state, tf.Variable) else state.value for state in states]
    function = tf.function(lambda x: {"y": model(x)}, autograph=False)
    tf.saved_model.save(module, str(path), function.get_concrete_function(tf.TensorSpec(model.input.shape, name="x")))
    return path


def as_tflite(model):
    path = scratch("model.tflite")
    path.write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    return path


def onnx_layer(layer, steps=STEPS):
    op, gates = ("GRU", 3) if layer == "gru" else ("LSTM", 4)
    count, direction = (2, "bidirectional") if layer == "bidirectional" else (1, "forward")
    shapes = {
        "w": (count, gates * UNITS, FEATURES),
        "r": (count, gates * UNITS, UNITS),
        "b": (count, 2 * gates * UNITS),
    }
    constants = {name: weights(*shape, scale=0.4) for name, shape in shapes.items()} | {"head": weights(UNITS, 3)}
    body = f'h = {op} <hidden_size = {UNITS}, direction = "{direction}"> (x, w, r, b)  y = MatMul (h, head)'
    return onnx_graph(body, constants, x=random_samples({"x": (steps, 1, FEATURES)}, 40)["x"])


@functools.cache
def source_of(layer, form):
    if form == "onnx":
        return onnx_layer(layer)
    model = keras_model(3 if form in ("keras 3", "saved model 3") else 2, layer)
    path = as_saved_model(model) if form.startswith("saved") else save(model, ".keras" if form == "keras 3" else ".h5")
    samples = random_samples({"x": (1, STEPS, FEATURES)}, 40)
    call = tf.function(model, autograph=False)
    return Source(path, samples, map_samples(lambda sample: {"y": call(sample["x"])}, samples))


def cases():
    """Keras 3 meets every setting, and the other formats those that differ most."""
    for layer in LAYERS:
        yield from ((layer, "keras 3", setting) for setting in SETTINGS)
        forms = ["keras 2", "saved model 2", "saved model 3"] + ["onnx"] * ("stateful" not in layer)
        yield from ((layer, form, setting) for form in forms for setting in ("float32", "int8", "micro int8"))


@pytest.mark.parametrize(("layer", "form", "setting"), list(cases()))
def test_a_recurrent_layer_matches_its_framework_call_after_call(layer, form, setting):
    source, (flags, min_db, kernels) = source_of(layer, form), SETTINGS[setting]
    model = convert(source, *flags.split())
    assert_matches(model, source, min_db, kernels)

    is_fused = "gru" not in layer and setting.removeprefix("micro ") in ("float32", "float16", "int8", "int8 io", "qdq")
    assert (FUSED in model.ops) == is_fused
    assert ("WHILE" in model.ops) == (not is_fused and setting != "ethos")
    assert ("READ_VARIABLE" in model.ops) == ("stateful" in layer and not is_fused)
    if setting == "micro int8":
        assert {tensor.type for graph in model.subgraphs for op in graph.operators for tensor in op.outputs}.isdisjoint(
            {"float32"}
        )


@pytest.mark.parametrize(("form", "npu"), [("keras 3", "ethos-u85"), ("onnx", "ethos-u55")])
@pytest.mark.parametrize("layer", ["lstm", "gru", "bidirectional"])
def test_an_npu_takes_every_op_of_an_unrolled_layer_whose_weights_are_stored_once(layer, form, npu):
    model = convert(source_of(layer, form), "--target", npu, "--io", "int8")
    assert vela(model, npu) == 0
    stored = {op.inputs[1].buffer for op in model.operators if op.name in ("FULLY_CONNECTED", "CONV_2D")}
    assert len(stored) <= 6


@pytest.mark.parametrize("layer", ["lstm", "gru"])
def test_a_file_does_not_grow_with_the_steps(layer):
    short, long = (convert(onnx_layer(layer, steps), "--effort", "fast") for steps in (100, 1000))
    assert abs(len(long.bytes) - len(short.bytes)) <= 16  # Buffers are aligned to that.


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("scheme", ["int8", "float32"])
def test_the_stated_arena_and_resolver_suffice(layer, scheme):
    model = convert(source_of(layer, "keras 3"), "--target", "micro", "--scheme", scheme, "--json")
    needs = json.loads(model.stdout)["process"]["microcontroller"]
    assert 1 <= needs["arena_bytes"] / micro_arena(model) < 1.6
    used = {op.name.replace("_", "") for graph in model.subgraphs for op in graph.operators}
    assert used == {method.removeprefix("Add").upper() for method in needs["resolver"]}


@pytest.mark.parametrize("layer", ["lstm", "gru", "stateful gru"])
@pytest.mark.parametrize("scheme", ["int8", "float32"])
def test_run_gives_what_litert_gives_for_our_own_files(layer, scheme):
    source, out = source_of(layer, "keras 3"), scratch("out.npz")
    model = convert(source, "--scheme", scheme)
    quantize("run", model.path, "--data", source.data, "-o", out)
    ours = {"y": np.load(out)["y"][:, None]}
    assert_close(ours, run(model, source.samples), 80 if scheme == "float32" else 30)


@pytest.mark.parametrize("layer", ["lstm", "gru"])
def test_what_tflite_converter_wrote_converts_and_keeps_its_meaning(layer):
    """It writes a fused LSTM, which keeps its state, and a WHILE for a GRU."""
    path = as_tflite(keras_model(2, layer))
    theirs = Tflite(path)
    samples = random_samples({name: tensor.shape for name, tensor in theirs.inputs.items()}, 40)
    source = Source(path, samples, run(theirs, samples))
    assert_matches(convert(source, "--scheme", "float32"), source, FLOAT_DB - 10)
    assert_matches(convert(source, "--scheme", "int8"), source, 24)
    assert_matches(convert(source, "--scheme", "int16x8"), source, 33, [XNNPACK])


def test_a_rule_for_one_name_raises_the_whole_lstm():
    source, recipe = source_of("lstm", "saved model 2"), scratch("recipe.json")
    recipe.write_text(json.dumps({"version": 1, "rules": [{"op": "Sigmoid", "precision": "float32"}]}))
    assert FUSED in convert(source, "--recipe", recipe).float_ops


@pytest.mark.parametrize("layer", LAYERS)
def test_a_search_for_precisions_raises_a_recurrent_layer_and_the_recipe_replays_it(layer):
    source, recipe, page = source_of(layer, "keras 3"), scratch("recipe.json"), scratch("report.html")
    model = convert(source, "--min-sqnr", 45, "--save-recipe", recipe, "--report", page)
    assert_matches(model, source, 42, [XNNPACK])
    assert convert(source, "--recipe", recipe).bytes == model.bytes


@pytest.mark.parametrize("layer", LAYERS)
def test_saved_statistics_give_the_same_bytes(layer):
    source, statistics = source_of(layer, "keras 3"), scratch("stats.json")
    quantize("calibrate", source.path, "--data", source.data, "-o", statistics)
    saved = convert(source.path, "--stats", statistics, "--effort", "fast")
    assert saved.bytes == convert(source, "--effort", "fast").bytes


def test_the_report_has_the_layers_inside_a_loop():
    source = source_of("gru", "keras 3")
    report = json.loads(quantize("compare", source.path, convert(source).path, "--data", source.data, "--json").stdout)
    figures = {layer["op"]: layer["sqnr"] for layer in report["layers"]}
    assert 20 < figures["LOGISTIC"] < 60
    assert 20 < figures["TANH"] < 60


def test_a_wide_cell_of_a_loop_is_int16():
    """Its forget gate stays open, and an initial state keeps it from being fused."""
    biases = np.zeros((1, 8 * UNITS), np.float32)
    biases[0, : 4 * UNITS] = np.repeat([1, 0, 5, 0.5], UNITS)
    constants = {
        "w": weights(1, 4 * UNITS, FEATURES, scale=0.4),
        "r": weights(1, 4 * UNITS, UNITS, scale=0.4),
        "b": biases,
    }
    body = f'y = LSTM <hidden_size = {UNITS}> (x, w, r, b, "", h)'
    source = onnx_graph(body, constants, **random_samples({"x": (60, 1, FEATURES), "h": (1, 1, UNITS)}, 40))
    model = convert(source, "--scheme", "int8")
    assert [tensor.type for tensor in model.only("WHILE").outputs if tensor.shape == (1, UNITS)] == ["int8", "int16"]
    assert_matches(model, source, 24)


def test_a_microcontroller_takes_the_last_step_in_one_op_and_an_even_dense_layer_as_it_is():
    keras = keras_module(3)
    x = keras.Input((STEPS, FEATURES), batch_size=1, name="x")
    head = keras.layers.Dense(3, name="y")
    network = randomized(keras.Model(x, head(keras.layers.LSTM(UNITS)(x))))
    head.kernel.assign(head.kernel / np.abs(head.kernel).max(0))
    source = keras_source(network, x=random_samples({"x": x.shape}, 40)["x"])
    model = convert(source, "--target", "micro", "--io", "int8")
    assert model.ops == ["SPLIT", "SPLIT", FUSED, "GATHER", "FULLY_CONNECTED"]
    assert_matches(model, source, 24, [MICRO, *LITERT])


@pytest.mark.parametrize("scheme", ["float32", "int8"])
def test_sequence_lengths_stay_a_loop_on_a_microcontroller_and_an_empty_one_leaves_zeros(scheme):
    constants = {"w": weights(1, 3 * UNITS, FEATURES, scale=0.4), "r": weights(1, 3 * UNITS, UNITS, scale=0.4)}
    inputs = random_samples({"x": (STEPS, 2, FEATURES), "h": (1, 2, UNITS)}, 40)
    lengths = np.arange(80, dtype=np.int32).reshape(40, 2) % (STEPS + 1)
    body = f'y, last = GRU <hidden_size = {UNITS}> (x, w, r, "", n, h)'
    source = onnx_graph(body, constants, ("y", "last"), n=lengths, **inputs)
    model = convert(source, "--scheme", scheme, "--target", "micro")
    assert "WHILE" in model.ops
    assert_matches(model, source, 80 if scheme == "float32" else 24, [MICRO, XNNPACK])


def test_an_lstm_whose_sequence_is_made_inside_its_loop_is_not_fused():
    kernel = weights(FEATURES + UNITS, 4 * UNITS, scale=0.4)

    def build(x):
        def step(t, h, c):
            i, f, g, o = tf.split(tf.concat([tf.gather(x * tf.cast(t, tf.float32), t), h], 1) @ kernel, 4, 1)
            c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
            return t + 1, tf.sigmoid(o) * tf.tanh(c), c

        return tf.while_loop(lambda t, *_: t < STEPS, step, (0, tf.zeros((1, UNITS)), tf.zeros((1, UNITS))))[1]

    source = saved_model(build, x=(STEPS, 1, FEATURES))
    assert_matches(convert(source, "--scheme", "float32"), source, 80)
