"""How Keras models are put together, saved and cut, and what is refused."""

import json
import zipfile
from collections import OrderedDict

import h5py
import numpy as np
import pytest

from support import FLOAT_DB, Source, assert_matches, convert, keras, random_samples, refusal, scratch
from support.keras_sources import SUFFIXES, functional, keras_module, randomized, save, saved

VECTOR = (4,)
FLOAT = ("--scheme", "float32")
TOKENS = np.array([[[3, 1, 0, 0]], [[0, 2, 5, 4]]], np.int32)

both_versions = pytest.mark.parametrize("version", [2, 3])


def check(sources, *flags):
    for source in sources:
        model = convert(source, *FLOAT, *flags, data=None)
        assert (list(model.inputs), list(model.outputs)) == (list(source.samples), list(source.expected))
        assert_matches(model, source, FLOAT_DB)


def block(k, name):
    """Its layers have equal shapes, so that weights in the wrong order would still fit."""
    x = k.Input(VECTOR, name=f"{name}_in")
    y = k.layers.Dense(4, name=f"{name}_a")(k.layers.BatchNormalization(name=f"{name}_norm")(x))
    return k.Model(x, k.layers.Dense(4, name=f"{name}_b")(y), name=name)


def nested(k, x):
    inner = k.Sequential([block(k, "deep"), k.layers.Dropout(0.5), k.layers.BatchNormalization(), k.layers.Dense(4)])
    return block(k, "last")(inner(k.layers.Dense(4)(x)))


def partly_frozen(k, x):
    first, second = block(k, "first"), block(k, "second")
    first.get_layer("first_a").trainable = False
    second.trainable = False
    second.get_layer("second_b").trainable = True
    frozen = block(k, "frozen")
    frozen.trainable = False
    frozen.get_layer("frozen_b").trainable = True
    return frozen(k.Sequential([second, first])(x), training=False)


def called_twice(k, x):
    dense, model = k.layers.Dense(4), block(k, "twice")
    return [model(dense(model(dense(x)))), dense(x)]


def shared_between_models(k, x):
    shared = k.layers.Dense(4)
    left, right = (k.Sequential([k.Input(VECTOR), shared, k.layers.Dense(4)]) for _ in range(2))
    return k.Sequential([left, right])(x)


def namesakes(k, x):
    return k.Sequential([block(k, "same")])(k.Sequential([block(k, "same")])(x))


def with_dicts(k, x):
    ends = {"z": k.Input(VECTOR), "a": k.Input(VECTOR)}
    inner = k.Model(ends, {"z": ends["z"] - k.layers.Dense(4)(ends["a"]), "b": k.layers.Dense(4)(ends["z"])})
    results = inner({"z": x, "a": k.layers.Dense(4)(x)})
    return k.layers.Subtract()([results["z"], results["b"]])


def heads(keys, container=dict):
    def build(k, x):
        inner = k.Input(VECTOR)
        results = k.Model(inner, container((key, k.layers.Dense(2)(inner)) for key in keys))(x)
        return k.layers.Concatenate()([results[key] for key in keys])

    return build


def pyramid(keys, widths):
    """Each output feeds the next, so only their shapes tell them apart."""

    def build(k, x):
        levels = [k.Input(VECTOR)]
        for width in widths:
            levels.append(k.layers.Dense(width)(levels[-1]))
        results = k.Model(levels[0], dict(zip(keys, levels[1:], strict=True)), name="backbone")(x)
        return k.layers.Concatenate()([results[key] for key in keys])

    return build


def distributed_model(k, x):
    return k.layers.TimeDistributed(block(k, "step"))(k.layers.Reshape((3, 4))(k.layers.Dense(12)(x)))


@both_versions
@pytest.mark.parametrize(
    "build", [nested, partly_frozen, called_twice, shared_between_models, namesakes, with_dicts, distributed_model]
)
def test_structure(build, version):
    check(saved(*functional(version, build, VECTOR)))


@both_versions
@pytest.mark.parametrize("build", [heads([10, 2, -1]), heads(["10", "2", "1"]), heads(["z", "a"], OrderedDict)])
def test_the_list_of_layers_orders_a_dict_of_outputs(build, version):
    check(saved(*functional(version, build, VECTOR)))


@pytest.mark.parametrize("keys", [(8, 16, 32), ("8", "16", "32")])
def test_shapes_order_a_dict_of_outputs(keys):
    check(saved(*functional(3, pyramid(keys, (2, 3, 4)), VECTOR)))


@both_versions
def test_outputs_that_nothing_orders_are_refused(version):
    model, _ = functional(version, pyramid((8, 16, 32), (2, 2, 2)), VECTOR)
    assert "in which order backbone gives its outputs" in refusal(save(model, ".h5"), *FLOAT)


@pytest.fixture
def channels_first():
    keras.config.set_image_data_format("channels_first")
    yield
    keras.config.set_image_data_format("channels_last")


@pytest.mark.parametrize(
    "build",
    [
        lambda k, x: k.layers.Activation("tanh")(k.ops.image.resize(x, (4, 9))),
        lambda k, x: k.ops.image.resize(k.layers.Conv2D(2, 1)(x), (4, 9)),
        lambda k, x: k.layers.Rescaling([1.0, 2.0, 3.0])(x),
    ],
)
def test_the_global_data_format_is_read_from_the_model(channels_first, build):
    check(saved(*functional(3, build, (3, 5, 6))))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda k, x: k.ops.image.resize(x, (4, 9)), (3, 5, 6)),
        (lambda k, x: k.layers.Rescaling([1.0, 2.0, 3.0])(k.layers.Conv2D(3, 1)(x)), (3, 3, 3)),
    ],
)
def test_a_global_data_format_that_nothing_shows_is_refused(channels_first, build, shape):
    assert "image_data_format" in refusal(save(functional(3, build, shape)[0], ".keras"), *FLOAT)


def test_pooled_bytes_are_cast_once():
    pictures = np.random.default_rng(0).integers(0, 256, (2, 1, 4, 4, 3), np.uint8)
    model, _ = functional(3, lambda k, x: k.layers.Rescaling(0.5)(k.layers.MaxPooling2D()(x)), pictures)
    assert convert(save(model, ".keras"), *FLOAT).ops.count("CAST") == 1


@both_versions
def test_a_mask_enters_and_leaves_nested_models(version):
    def build(k, ids):
        embedded = k.Sequential([k.layers.Embedding(6, 3, mask_zero=True), k.layers.Dense(3)])(ids)
        return k.Sequential([k.layers.Dense(3), k.layers.GRU(2)])(embedded)

    check(saved(*functional(version, build, TOKENS)))


@both_versions
def test_sequential(version):
    k = keras_module(version)
    model = randomized(k.Sequential([k.Input(VECTOR, name="x"), k.layers.Dense(3), k.layers.Dense(2, name="y")]))
    check(saved(model, random_samples({"x": (1, 4)}), names=["y"]))


@pytest.fixture(scope="module")
def chain():
    def build(k, x):
        return k.layers.Dense(2, name="head")(block(k, "body")(k.layers.Dense(4, name="stem")(x)))

    return functional(3, build, VECTOR)


@pytest.fixture(scope="module")
def files(chain):
    return dict(zip(SUFFIXES, saved(*chain), strict=True))


def repacked(source, change=lambda members: None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source.path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    path = scratch("model.keras")
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return Source(path, source.samples, source.expected)


def reconfigured(source, change):
    """`change` edits the configs of the outermost layers, which it gets by name."""

    def edit(members):
        config = json.loads(members["config.json"])
        change({layer["name"]: layer for layer in config["config"]["layers"]})
        members["config.json"] = json.dumps(config)

    return repacked(source, edit)


def test_a_folder_and_a_compressed_archive(files):
    source, folder = files[".keras"], scratch("unzipped")
    with zipfile.ZipFile(source.path) as archive:
        archive.extractall(folder)
    check([Source(folder, source.samples, source.expected), repacked(source, compression=zipfile.ZIP_DEFLATED)])


def test_an_early_sequential_has_a_bare_list_of_layers():
    k = keras_module(2)
    model = randomized(k.Sequential([k.layers.Dense(3, input_shape=VECTOR, name="first"), k.layers.Dense(2)]))
    (source,) = saved(model, random_samples({"first_input": (1, 4)}), [".h5"])
    with h5py.File(source.path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"] = config["config"]["layers"][1:]
        file.attrs["model_config"] = np.bytes_(json.dumps(config))
    check([source])


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_weights_of_other_widths(dtype):
    model, samples = functional(3, lambda k, x: k.layers.Dense(3, dtype=dtype, name="y")(x), VECTOR)
    kernel, bias = (weight.astype(np.float32) for weight in model.get_weights())
    check(Source(save(model, suffix), samples, {"y": samples["x0"] @ kernel + bias}) for suffix in SUFFIXES)


@pytest.mark.parametrize("name", ["body_a", "body/body_a"])
def test_cut_by_layer_name(chain, files, name):
    body, samples = chain[0].get_layer("body"), random_samples({"stem": (3, 4)})
    middle = keras.Model(body.input, body.get_layer("body_a").output)
    expected = {name: np.stack([middle(sample) for sample in samples["stem"]])}
    check([Source(files[".h5"].path, samples, expected)], "--input", "stem=3,4", "--output", name)


def test_a_cut_finds_its_own_shape_and_a_misspelling_gets_a_hint(files):
    assert convert(files[".keras"], *FLOAT, "--input", "body", data=None).inputs["body"].shape == (1, 4)
    assert "did you mean stem?" in refusal(files[".keras"].path, *FLOAT, "--output", "stemm")


def test_unknown_sizes_come_from_the_option():
    x = keras.Input((None, None, 2), name="x")
    model = keras.Model(x, keras.layers.GlobalMaxPooling2D()(keras.layers.Conv2D(3, 2)(x)))
    sources = saved(model, random_samples({"x": (2, 5, 6, 2)}))
    check(sources, "--input", "x=2,5,6,2")
    assert "--input x=1,?,?,2" in refusal(sources[0].path, *FLOAT)


@both_versions
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_all_code_is_refused_at_once_and_can_be_cut_off(version, suffix):
    class Mine(keras_module(version).layers.Layer):
        def call(self, x):
            return x * 2

    def build(k, x):
        x = k.layers.Lambda(lambda x: x + 1, name="plus")(k.layers.Dense(4, name="stem")(x))
        return k.Sequential([k.layers.Dense(4), Mine(name="double")], name="inner")(x)

    path = save(functional(version, build, VECTOR)[0], suffix)
    message = refusal(path, *FLOAT)
    assert all(part in message for part in ("2 operators", "plus", "Mine", "inner/double", "SavedModel"))
    assert convert(path, *FLOAT, "--output", "stem").ops == ["FULLY_CONNECTED"]


def test_a_custom_class_is_not_taken_for_its_namesake():
    class Dense(keras.layers.Dense):
        pass

    assert "SavedModel" in refusal(save(functional(3, lambda k, x: Dense(2)(x), VECTOR)[0], ".keras"), *FLOAT)


def test_a_subclassed_model_is_refused():
    class Net(keras.Model):
        def call(self, x):
            return x

    model = Net()
    model(np.zeros((1, 2)))
    assert "Net, whose code is not in the file" in refusal(save(model, ".keras"), *FLOAT)


def beside_attention(layers, x):
    """Whether the GRU gets the mask depends on whether Keras runs it before the attention."""
    return [layers.MultiHeadAttention(1, 2)(x, x), layers.GRU(2)(x)]


def relu(x):
    return x * x


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda n, x: n.Dropout(0.5)(x, training=True), "training=True"),
        (lambda n, x: n.Dense(2, relu)(x), "activation=relu is Python code"),
        (lambda n, x: n.RandomFlip()(x, training=True), "training=True"),
        (lambda n, x: n.Rescaling(2.5, dtype="int32")(x), "dtype='int32'"),
        (lambda n, x: n.Average(dtype="int32")([x, x]), "dtype='int32'"),
        (lambda n, x: n.Dot(-1)([n.Flatten(dtype="int16")(x)] * 2), "computing in int16"),
        (lambda n, x: n.MultiHeadAttention(1, 2, attention_axes=2)(x, x), "attention_axes=[2]"),
        (lambda n, x: n.MultiHeadAttention(1, 2, sliding_window=2)(x[:, 0], x[:, 0]), "sliding_window=2"),
        (lambda n, x: beside_attention(n, n.Masking()(x[:, 0])), "mask cannot be followed"),
        (lambda n, x: n.Softmax()(n.Masking()(x)), "masked input"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(build, reason):
    model, _ = functional(3, lambda k, x: build(k.layers, x), (3, 3, 3))
    assert reason in refusal(save(model, ".keras"), *FLOAT)


def test_a_quantized_model_is_refused():
    model, _ = functional(3, lambda k, x: k.layers.Dense(4)(x), VECTOR)
    model.quantize("int8")
    assert "already quantized" in refusal(save(model, ".keras"), *FLOAT)


@both_versions
@pytest.mark.parametrize("name", ["model.weights.h5", "weights.h5"])
def test_a_weights_file_says_so(version, name):
    model, _ = functional(version, lambda k, x: k.layers.Dense(4)(x), VECTOR)
    path = scratch(name if version == 2 else "model.weights.h5")
    model.save_weights(str(path))
    assert "holds only weights" in refusal(path, *FLOAT)


def feed(layer, history):
    layer["inbound_nodes"][0]["args"][0]["config"]["keras_history"] = history


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda layers: layers["head"]["config"].update(novelty=3), "novelty=3 is not supported"),
        (lambda layers: layers["head"]["config"].update(units=3), "a weight has the shape [4, 2]"),
        (lambda layers: layers["head"]["config"].update(use_bias=False), "holds 2 weights"),
        (lambda layers: layers["x0"]["config"].update(batch_shape=[2**30, 2**30]), "elements"),
        (lambda layers: feed(layers["stem"], ["head", 0, 0]), "cycle"),
        (lambda layers: feed(layers["stem"], ["nowhere", 0, 0]), "nowhere"),
        (lambda layers: feed(layers["head"], ["stem", -1, 0]), "call -1"),
        (lambda layers: feed(layers["head"], ["stem", 0, 7]), "outputs"),
    ],
)
def test_a_bad_config_names_its_fault(files, change, reason):
    assert reason in refusal(reconfigured(files[".keras"], change).path, *FLOAT)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda members: members.pop("model.weights.h5"), "no model.weights.h5"),
        (lambda members: members.pop("config.json"), "holds only weights"),
        (lambda members: members.update({"config.json": b"{"}), "config is damaged"),
        (
            lambda members: members.update({"config.json": bytes(65 << 20)}),
            "68157440 bytes, over the limit of 67108864",
        ),
        (lambda members: members.update({"config.json": b"[" * 200}), "limit of 128 levels"),
        (lambda members: members.update({"model.weights.h5": members["model.weights.h5"][:3000]}), "cut short"),
    ],
)
def test_a_bad_archive_names_its_fault(files, change, reason):
    assert reason in refusal(repacked(files[".keras"], change, zipfile.ZIP_DEFLATED).path, *FLOAT)


def test_a_changed_weight_fails_the_checksum(chain, files):
    content, path = bytearray(files[".keras"].path.read_bytes()), scratch("model.keras")
    content[content.index(chain[0].get_weights()[0].tobytes())] ^= 1
    path.write_bytes(content)
    assert "checksum" in refusal(path, *FLOAT)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda file: file.update(loop=file["model_weights"]), "cycle"),
        (lambda file: file.create_dataset("huge", (2**20, 2**20), "f4", chunks=(8, 8)), "over the limit of 67108864"),
        (lambda file: file.create_group("g" * 5000), "5001 bytes, over the limit of 4096"),
        (lambda file: file.pop("model_weights/head"), "does not hold the weights"),
        (lambda file: [file.attrs.pop("model_config"), file.pop("model_weights")], "no Keras model"),
    ],
)
def test_a_bad_hdf5_file_names_its_fault(files, change, reason):
    path = scratch("model.h5")
    path.write_bytes(files[".h5"].path.read_bytes())
    with h5py.File(path, "r+") as file:
        change(file)
    assert reason in refusal(path, *FLOAT)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_truncated_file_is_refused(files, suffix):
    content, path = files[suffix].path.read_bytes(), scratch("model" + suffix)
    for length in range(8, len(content) * 9 // 10, len(content) // 12):
        path.write_bytes(content[:length])
        assert "cut short" in refusal(path, *FLOAT)
